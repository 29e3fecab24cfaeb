"""Recognises the end of a layer of experts: the rows of a ragged product, weighted and summed for each token.

The weights move before the product, as in `nn/moe.py`. Its result is then neither kept for their gradient, which an
epilogue sums, nor scaled in the backward pass, whose products gather the tokens' cotangents themselves.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutlass.fusion import scope
from jax_cutlass.fusion.idioms import permutations
from jax_cutlass.fusion.idioms.orders import from_order
from jax_cutlass.fusion.idioms.steps import emitted, is_local
from jax_cutlass.fusion.patterns.target import expected_gpu
from jax_cutlass.ir import views
from jax_cutlass.ir.program import Program, Step, Value
from jax_cutlass.runtime import environment
from jax_cutlass.variants.gathered.primitives import BY_ROWS, combine, gather, inverse_of
from jax_cutlass.variants.ragged import groups

_PLAIN = lax.RaggedDotDimensionNumbers((((1,), (1,)), ((), ())), (0,), (0,))
_CAST = "convert_element_type"


@dataclass(frozen=True)
class _Combine:
    """A weighted sum of each token's rows."""

    product: Step
    scales: Sequence[Value]  # Each of these has a factor for each sorted row.
    order: Value
    copies: int  # A token has so many rows.
    # In a scatter, the order leads from the sorted rows to the tokens' rows, which `adjacent` tells of. Otherwise it
    # leads back, and `weights` has a factor for each of the tokens' rows.
    start: Value | None = None
    adjacent: bool = True
    weights: Value | None = None


def with_combines(program: Program) -> Program:
    """Returns the program with the library's own combining pass in place of each such sum."""
    dots = [step for step in program.steps if _is_plain(step)]
    if not dots or environment.disabled() or not expected_gpu(dots[0].outputs[0].aval.sharding.mesh):
        return program
    reader = _Reader(program)
    found = {step.outputs[0]: each for step in program.steps if step.outputs and (each := reader.combine_of(step))}
    renamed: dict[Value, Value] = {}

    def replaced(step: Step, steps: list[Step]) -> list[Value] | None:
        if not (step.outputs and (own := found.get(step.outputs[0]))):
            return None
        (rows, *others), result, extras = own.product.inputs, step.outputs[0], [own.start or own.weights, *own.scales]
        inputs = [renamed.get(value, value) for value in (rows, others[1], own.order, *extras) if value]
        scaled, *routes = emitted(functools.partial(_weighted, own), inputs, step, steps)
        sums = Value(own.product.outputs[0].aval)
        steps.append(replace(own.product, inputs=[scaled, *(renamed.get(x, x) for x in others)], outputs=[sums]))
        finish = functools.partial(_combined, result.aval)
        (renamed[result],) = emitted(finish, [sums, *routes, *inputs[3:4] * (own.start is not None)], step, steps)
        return [renamed[result]]

    return program.substituted(replaced).pruned() if found else program


def _is_plain(step: Step) -> bool:
    """Returns whether the step is a large `lax.ragged_dot` in bfloat16, whose range the weights cannot leave."""
    if step.name != "ragged_dot_general" or step.params["ragged_dot_dimension_numbers"] != _PLAIN or not is_local(step):
        return False
    choice, result = scope.choice_of(step.origin), step.outputs[0].aval
    is_narrow = all(value.aval.dtype == jnp.bfloat16 for value in (*step.inputs[:2], *step.outputs))
    is_large = result.ndim == 2 and 2 * result.size >= permutations.MIN_BYTES
    return is_narrow and is_large and choice is not None and choice.implementation != "xla"


class _Reader:
    """Follows sums back to a ragged product, through values that nothing else reads."""

    def __init__(self, program: Program) -> None:
        self._makers, self._readers, self._consumers = program.makers(), program.readers(), program.consumers()
        self._positions: Mapping[Step, int] = {step: index for index, step in enumerate(program.steps)}

    def combine_of(self, step: Step) -> _Combine | None:
        if step.name not in ("scatter-add", "dot_general", "reduce_sum") or not is_local(step):
            return None
        if not self._ends_narrow(step.outputs[0]):
            return None
        if step.name == "scatter-add":
            return self._of_scatter(step)
        factors = _dot_factors(step) if step.name == "dot_general" else self._summed_factors(step)
        return factors and self._of_sum(*factors)

    def _ends_narrow(self, value: Value) -> bool:
        """Returns whether the value is only seen in bfloat16, to which the combining pass rounds it."""
        while value.aval.dtype != jnp.bfloat16:
            readers = self._consumers[value]
            if self._readers[value] != 1 or not readers or readers[0].name not in (_CAST, "reshape"):
                return False
            if not _is_float(value := readers[0].outputs[0]):
                return False
        return True

    def _private(self, value: Value) -> Step | None:
        step = self._makers.get(value)
        return step if step and self._readers[value] == 1 and is_local(step) else None

    def _unwidened(self, value: Value) -> Value:
        """Looks through casts between bfloat16 and float32, which round no more than the product's result is."""
        while (step := self._private(value)) and step.name == _CAST and _is_float(step.inputs[0]) and _is_float(value):
            value = step.inputs[0]
        return value

    def _factors(self, value: Value) -> tuple[Value, Value] | None:
        """Returns the rows and their factors, if the value is their product. The factors' last axis has extent 1."""
        step = self._private(self._unwidened(value))
        if not step or step.name != "mul" or step.params.get("out_dtype"):
            return None
        for rows, factors in (step.inputs, step.inputs[::-1]):
            if rows.aval.shape == value.aval.shape and factors.aval.shape == (*value.aval.shape[:-1], 1):
                return rows, factors
        return None

    def _scaled_product(self, value: Value) -> tuple[Step, list[Value]] | None:
        scales = []
        while factors := self._factors(value):
            value = factors[0]
            scales.append(factors[1])
        step = self._private(self._unwidened(value))
        return (step, scales) if step and _is_plain(step) else None

    def _of_scatter(self, scatter: Step) -> _Combine | None:
        found = self._scaled_product(scatter.inputs[2]) if permutations.adds_rows(scatter) else None
        spread = found and permutations.spread_of(scatter, self._makers, self._positions)
        if not (found and spread and found[1]):
            return None
        return _Combine(*found, spread.order, spread.copies, scatter.inputs[0], spread.adjacent)

    def _summed_factors(self, total: Step) -> tuple[Value, Value] | None:
        (terms,) = total.inputs
        return self._factors(terms) if tuple(total.params["axes"]) == (terms.aval.ndim - 2,) else None

    def _of_sum(self, rows: Value, weights: Value) -> _Combine | None:
        """Matches rows of `[..., copies, width]`, which a permutation has brought back to the tokens' order."""
        *_, copies, width = rows.aval.shape
        while (step := self._private(self._unwidened(rows))) and views.is_reshape(step):
            rows = step.inputs[0]
        if not step or step.name != "gather" or step.params["dimension_numbers"] != BY_ROWS:
            return None
        source, indices = step.inputs
        if source.aval.shape != step.outputs[0].aval.shape or source.aval.shape[1:] != (width,):
            return None
        found, order = self._scaled_product(source), from_order(indices, self._makers, self._positions)
        if not (found and order and _is_float(weights) and np.array_equal(order[1], np.arange(indices.aval.size))):
            return None
        return _Combine(*found, order[0], copies, weights=weights)


def _is_float(value: Value) -> bool:
    return value.aval.dtype.name in ("bfloat16", "float32")


def _dot_factors(dot: Step) -> tuple[Value, Value] | None:
    """Returns the rows and the weights of an einsum such as `tkd,tk->td`."""
    for rows, weights in (dot.inputs, dot.inputs[::-1]):
        last = weights.aval.ndim - 1
        numbers = tuple(tuple(map(tuple, each)) for each in dot.params["dimension_numbers"])
        if rows.aval.ndim == last + 2 and numbers == (((last,),) * 2, (tuple(range(last)),) * 2):
            return rows, weights
    return None


def _weighted(
    own: _Combine, rows: jax.Array, sizes: jax.Array, order: jax.Array, extra: jax.Array, *scales: jax.Array
) -> list[jax.Array]:
    """Returns the product's weighted rows, each one's token, and each token's places."""
    order, inverse = order.astype(jnp.int32), inverse_of(order)
    if own.weights:
        order, inverse = inverse, order
        scales = (*scales, gather(extra.reshape(-1, 1), order, inverse[:, None]))
    # A row in no group may hold a NaN, which must not reach the gradient of its weights.
    is_grouped = lax.broadcasted_iota(jnp.int32, (len(rows), 1), 0) < groups.bounds(sizes, len(sizes), len(rows))[-1]
    factors = (jnp.where(is_grouped, each.astype(jnp.float32), 0) for each in scales)
    weighted = rows.astype(jnp.float32) * functools.reduce(jnp.multiply, factors)
    indices = order // own.copies if own.adjacent else order % (len(order) // own.copies)
    return [weighted.astype(rows.dtype), indices, permutations.places_of(inverse, own.copies, own.adjacent)]


def _combined(
    result: jax.core.ShapedArray, rows: jax.Array, indices: jax.Array, places: jax.Array, *start: jax.Array
) -> jax.Array:
    return sum(start, combine(rows, indices, places).reshape(result.shape).astype(result.dtype))
