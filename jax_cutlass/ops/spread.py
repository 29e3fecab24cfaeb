"""The primitive that gives each ragged row its group's values, such as its expert's bias.

An epilogue reads those values where they lie. The transpose, a sum over each group, is a ragged product with ones, so
it gives the same bits each time.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jax_cutlass.epilogue.graph import Graph
from jax_cutlass.epilogue.program import Step, Value
from jax_cutlass.epilogue.views import Axes, label
from jax_cutlass.ops import arguments, groups
from jax_cutlass.ops.product import Product, for_gradient, product, vary_alike
from jax_cutlass.plan.layout import RUNS, Ragged

# The values have the sizes' leading axes, then the groups, and then any others. Rows in no group get 0.
spread_p = core.Primitive("jax_cutlass_spread")


def spread(values: jax.Array, sizes: jax.Array, rows: int, implementation: str) -> jax.Array:
    return spread_p.bind(*vary_alike(values, sizes), rows=rows, implementation=implementation)


def _gathered(values: jax.Array, sizes: jax.Array, *, rows: int, **_: Any) -> jax.Array:
    axis = sizes.ndim - 1
    values = groups.unsharded(values, axis)

    def gather(values: jax.Array, sizes: jax.Array) -> jax.Array:
        if sizes.ndim > 1:
            return jax.vmap(gather)(values, sizes)
        padded = jnp.pad(values, [(0, 1)] + [(0, 0)] * (values.ndim - 1))
        return padded[groups.of_rows(sizes, len(values), rows)]

    sharding = jax.typeof(values).sharding
    if not any(sharding.spec) and not any(jax.typeof(sizes).sharding.spec):
        return gather(values, sizes)
    return jax.sharding.auto_axes(gather, out_sharding=sharding)(values, sizes)


@spread_p.def_abstract_eval
def _abstract_eval(*avals: Any, **params: Any) -> Any:
    return jax.make_jaxpr(lambda *arrays: _gathered(*arrays, **params))(*avals).out_avals[0]


def _jvp(primals: Any, tangents: Any, **params: Any) -> tuple[jax.Array, jax.Array]:
    return spread_p.bind(*primals, **params), spread_p.bind(tangents[0], primals[1], **params)


def _transpose(cotangent: Any, values: Any, sizes: jax.Array, *, rows: int, implementation: str) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    labels, axis, group = tuple(range(cotangent.ndim)), sizes.ndim - 1, cotangent.ndim
    ones = jnp.ones(cotangent.shape[: axis + 1], cotangent.dtype)
    spec = Product(
        labels[: axis + 1],
        labels,
        (*labels[:axis], group, *labels[axis + 1 :]),
        cotangent.dtype,
        arguments.precision("highest"),
        implementation,
        ragged=Ragged(axis, group, (*labels[:axis], RUNS), summed=True),
        groups=values.aval.shape[axis],
    )
    return [product(ones, cotangent, for_gradient(spec, ones, cotangent, values.aval), sizes), None]


def _batch(operands: Any, axes: Any, **params: Any) -> tuple[jax.Array, int]:
    values, sizes = operands
    if axes[1] is None:
        return spread_p.bind(jnp.moveaxis(values, axes[0], sizes.ndim), sizes, **params), sizes.ndim
    sizes = jnp.moveaxis(sizes, axes[1], 0)
    values = lax.broadcast(values, sizes.shape[:1]) if axes[0] is None else jnp.moveaxis(values, axes[0], 0)
    return spread_p.bind(values, sizes, **params), 0


spread_p.def_impl(_gathered)
mlir.register_lowering(spread_p, mlir.lower_fun(_gathered, multiple_results=False))
ad.primitive_jvps[spread_p] = _jvp
ad.primitive_transposes[spread_p] = _transpose
batching.primitive_batchers[spread_p] = _batch


@dataclass(frozen=True)
class Unspreading:
    """Finds the arrays that the epilogue of a product can read by its tiles' groups."""

    step: Step
    makers: Mapping[Value, Step]

    def __call__(self, value: Value, axes: Axes) -> tuple[Value, Axes]:
        maker, spec = self.makers.get(value), self.step.params["spec"]
        if not (maker and maker.primitive is spread_p and spec.ragged and not spec.ragged.summed):
            return value, axes
        (values, sizes), axis = maker.inputs, len(spec.ragged.sizes) - 1
        leading = (*label(sizes, spec.ragged.sizes)[:-1], spec.ragged.axis)
        # With one group there is no label by which a kernel could tell that the array has groups.
        if (
            sizes is not self.step.inputs[2]
            or axes[: axis + 1] != leading
            or not 1 < spec.groups == values.aval.shape[axis]
        ):
            return value, axes
        return values, (*axes[:axis], spec.ragged.group, *axes[axis + 1 :])


def by_rows(graph: Graph, inputs: list[jax.Array], sizes: jax.Array, ragged: Ragged, shape: Any) -> tuple[Graph, Any]:
    """The graph and its inputs, with rows in place of groups. `shape` is that of the sums."""
    arrays, inputs = list(graph.inputs), list(inputs)
    for index, array in enumerate(arrays):
        if ragged.group in array.labels and not ragged.summed:
            inputs[index] = _gathered(inputs[index], sizes, rows=shape[graph.labels.index(ragged.axis)])
            arrays[index] = replace(array, labels=tuple(ragged.axis if x == ragged.group else x for x in array.labels))
    return replace(graph, inputs=tuple(arrays)), inputs
