"""Rewrites reductions into those that an epilogue has.

`argmax` becomes a maximum of complex numbers, which JAX orders by their real parts and then by their imaginary ones.
"""

import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutlass.epilogue.operations import NARROW_FLOATS, REDUCTIONS
from jax_cutlass.fusion.idioms.steps import emitted, is_fused, is_typed_whole, lineage
from jax_cutlass.ir.program import Program, Step, Value
from jax_cutlass.primitives import rules

_INDEXED = ("argmax", "argmin")
_MAX_INDEX = 2**24  # A float32 holds every integer up to this one.


def _max_of_pairs(pairs: jax.Array, *, axes: tuple[int, ...]) -> jax.Array:
    """Reduces the two parts side by side, as JAX's `argmax` does. XLA cannot take a complex maximum across devices."""

    def larger(x: Sequence[jax.Array], y: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
        is_first = lax.select(x[0] == y[0], x[1] > y[1], x[0] > y[0])
        return tuple(lax.select(is_first, *parts) for parts in zip(x, y))

    return lax.complex(*lax.reduce((lax.real(pairs), lax.imag(pairs)), (np.float32(-np.inf),) * 2, larger, axes))


# An epilogue knows it by the name of JAX's maximum, which it equals. Only its form in XLA differs.
_max_of_pairs_p = rules.composite("reduce_max", _max_of_pairs)


def with_plain_reductions(program: Program) -> Program:
    """Returns the program with maxima in place of `argmax` and `argmin`, where only reductions read their operand."""
    makers = program.makers()
    if not any(step.name in _INDEXED or _adds_zero_to_square(step, makers) for step in program.steps):
        return program
    products, consumers = lineage(program), program.consumers()
    indexed = {
        step.outputs[0]
        for step in program.steps
        if step.name in _INDEXED
        and step.inputs[0] in products
        and _fits(step)
        and step.inputs[0] not in program.outputs
        if all(each.name in (*_INDEXED, *REDUCTIONS) for each in consumers[step.inputs[0]])
    }

    def rewritten(step: Step, steps: list[Step]) -> Sequence[Value] | None:
        if not indexed.isdisjoint(step.outputs):
            return emitted(functools.partial(_index_of_extreme, step), step.inputs, step, steps)
        if _adds_zero_to_square(step, makers) and is_fused(step) and step.inputs[0] in products:
            return step.inputs[:1] if step.inputs[0].aval == step.outputs[0].aval else None
        return None

    return program.substituted(rewritten).pruned() if products else program


def _adds_zero_to_square(step: Step, makers: Mapping[Value, Step]) -> bool:
    """Returns whether the step is the sum in square(x.real) + square(x.imag), the squared norm of a real array."""
    first = makers.get(step.inputs[0]) if step.name == "add" else None
    return first is not None and first.name == "square" and _is_zero(step.inputs[1], makers)


def _fits(step: Step) -> bool:
    aval = step.inputs[0].aval
    is_float = aval.dtype.name in (*NARROW_FLOATS, "float32")
    most = min(_MAX_INDEX, np.iinfo(step.outputs[0].aval.dtype).max)
    return is_fused(step) and is_float and is_typed_whole(step) and aval.shape[step.params["axes"][0]] <= most


def _index_of_extreme(step: Step, values: jax.Array) -> jax.Array:
    """Returns the index of the first NaN, or else that of the first largest or smallest value, as JAX does."""
    (axis,) = step.params["axes"]
    count = np.float32(values.shape[axis])
    indices = lax.iota(jnp.float32, values.shape[axis])
    if values.dtype.name in NARROW_FLOATS:  # A comparison sees the rounded values, and so their ties.
        values = lax.reduce_precision(values, jnp.finfo(values.dtype).nexp, jnp.finfo(values.dtype).nmant)
    keys = lax.convert_element_type(values, jnp.float32)
    keys = lax.neg(keys) if step.name == "argmin" else keys
    # The imaginary part falls with the index, and is positive only for a NaN, which thereby beats an infinity.
    is_nan = lax.ne(keys, keys)
    ranks = lax.select(is_nan, *(lax.broadcast_in_dim(x, values.shape, [axis]) for x in (count - indices, -indices)))
    pairs = lax.complex(lax.select(is_nan, lax.full_like(keys, np.inf), keys), ranks)
    rank = lax.imag(_max_of_pairs_p.bind(pairs, axes=(axis,)))
    return lax.convert_element_type(lax.select(rank > 0, count - rank, -rank), step.outputs[0].aval.dtype)


def _is_zero(value: Value, makers: Mapping[Value, Step]) -> bool:
    while (step := makers.get(value)) and step.name in ("square", "broadcast_in_dim"):
        value = step.inputs[0]
    return value.constant is not None and not np.any(value.constant)
