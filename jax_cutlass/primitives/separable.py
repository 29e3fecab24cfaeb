"""Defines the primitive for a function that may run on any blocks of its arrays, as devices hold them under Auto axes.

Each axis has a positive label, or None if it must stay whole. The function maps along a label that a result has, and
sums along one that it lacks. Its derivatives and batched forms then do so too.

Nothing is saved for a derivative but the inputs, since a later call may be divided in another way.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, partial_eval

from jax_cutlass.ir import scopes
from jax_cutlass.primitives import rules
from jax_cutlass.runtime import jax_internals

Axes = tuple[int | None, ...]

# `jaxpr` is the work on whole arrays.
separable_p = core.Primitive("jax_cutlass_separable")
separable_p.multiple_results = True


@dataclass(frozen=True, eq=False)
class Separable:
    """A function of arrays that returns a list of them, with the labels of each."""

    function: Callable[..., Sequence[jax.Array]]
    inputs: tuple[Axes, ...]
    results: tuple[Axes, ...]

    def __repr__(self) -> str:
        return f"Separable({self.inputs} -> {self.results})"

    def traced(self, avals: Sequence[Any]) -> core.ClosedJaxpr:
        """Returns the steps that the results need, for arrays of these types."""
        with scopes.keeping_dtypes(avals):
            closed = jax.make_jaxpr(self.function)(*avals)
        live, _ = partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(self.results), instantiate=True)
        return core.ClosedJaxpr(live, closed.consts)

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        """Calls the function. One that has effects or captures traced arrays is left for XLA to divide."""
        jaxpr = self.traced(list(map(jax.typeof, arrays)))
        if jaxpr.effects or any(isinstance(each, jax.core.Tracer) for each in jaxpr.consts):
            return whole(*arrays, work=self, jaxpr=jaxpr)
        return separable_p.bind(*arrays, work=self, jaxpr=jaxpr)


def whole(*arrays: Any, work: Separable, jaxpr: core.ClosedJaxpr) -> list[jax.Array]:
    return core.jaxpr_as_fun(jaxpr)(*arrays)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, work: Separable, jaxpr: core.ClosedJaxpr) -> Any:
    moving, count = [index for index, each in enumerate(tangents) if not isinstance(each, ad.Zero)], len(primals)

    def changes(*arrays: jax.Array) -> Sequence[jax.Array]:
        fixed, varied = arrays[:count], tuple(arrays[index] for index in moving)
        return jax.jvp(lambda *own: work.function(*rules.substituted(fixed, moving, own)), varied, arrays[count:])[1]

    linear = Separable(changes, (*work.inputs, *(work.inputs[index] for index in moving)), work.results)
    return separable_p.bind(*primals, work=work, jaxpr=jaxpr), linear(*primals, *(tangents[x] for x in moving))


def _transpose(cotangents: Sequence[Any], *operands: Any, work: Separable, jaxpr: core.ClosedJaxpr) -> list[Any]:
    is_known = [not ad.is_undefined_primal(each) for each in operands]
    known, linear = ([index for index, each in enumerate(is_known) if each is kind] for kind in (True, False))
    avals, labels = jaxpr.in_avals, (*itertools.compress(work.inputs, is_known), *work.results)

    def pulled_back(*arrays: jax.Array) -> Sequence[jax.Array]:
        extents: Any = {label: size for own, x in zip(labels, arrays) for label, size in zip(own, x.shape) if label}
        shapes = (tuple(map(extents.get, work.inputs[index], avals[index].shape)) for index in linear)
        types = [jax.ShapeDtypeStruct(shape, avals[index].dtype) for index, shape in zip(linear, shapes)]
        given = rules.substituted(avals, known, arrays[: len(known)])

        def of_linear(*own: jax.Array) -> list[jax.Array]:
            return list(work.function(*rules.substituted(given, linear, own)))

        return list(jax.linear_transpose(of_linear, *types)(list(arrays[len(known) :])))

    transposed = Separable(pulled_back, labels, tuple(work.inputs[index] for index in linear))
    results = transposed(*itertools.compress(operands, is_known), *map(ad.instantiate_zeros, cotangents))
    return rules.substituted([None] * len(operands), linear, results)


def _batch(operands: Sequence[Any], axes: Sequence[int | None], *, work: Separable, jaxpr: core.ClosedJaxpr) -> Any:
    label = 1 + max(each or 0 for own in (*work.inputs, *work.results) for each in own)
    mapped = jax.vmap(work.function, tuple(None if axis is None else 0 for axis in axes))
    inputs = tuple(own if axis is None else (label, *own) for own, axis in zip(work.inputs, axes))
    batched = Separable(mapped, inputs, tuple((label, *own) for own in work.results))
    results = batched(*(x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, axes)))
    return results, [0] * len(results)


separable_p.def_abstract_eval(lambda *_, work, jaxpr: jaxpr.out_avals)
separable_p.def_impl(whole)
jax_internals.expand_for_other_interpreters(separable_p, whole)
ad.primitive_jvps[separable_p] = _jvp
ad.primitive_transposes[separable_p] = _transpose
batching.primitive_batchers[separable_p] = _batch
