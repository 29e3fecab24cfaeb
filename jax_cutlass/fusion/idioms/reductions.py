"""Rewrites reductions into those that an epilogue has.

`argmax` becomes a maximum of complex numbers, which JAX orders by their real parts and then by their imaginary ones.
One more step turns that maximum into an index. If no kernel takes the maximum, XLA gets the `argmax` back.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutlass.epilogue.operations import NARROW_FLOATS, REDUCTIONS
from jax_cutlass.fusion.idioms.steps import emitted, is_fused, is_typed_whole, lineage
from jax_cutlass.ir import scopes
from jax_cutlass.ir.program import Program, Step, Value
from jax_cutlass.primitives import rules
from jax_cutlass.primitives.region import region_p

_INDEXED = ("argmax", "argmin")
_MAX_INDEX = 2**24  # A float32 holds every integer up to this one.
_TO_KEYS = ("reduce_max", 0), ("complex", 0), ("select_n", 1)  # This leads from the largest pair back to all keys.
_MAX_LISTED = 2**15  # The ranks of so many indices are constants. XLA launches two kernels to compute longer lists.


def _max_of_pairs(pairs: jax.Array, *, axes: tuple[int, ...]) -> jax.Array:
    """Reduces the two parts side by side, as JAX's `argmax` does. XLA cannot take a complex maximum across devices."""

    def larger(x: Sequence[jax.Array], y: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
        is_first = lax.select(x[0] == y[0], x[1] > y[1], x[0] > y[0])
        return tuple(lax.select(is_first, *parts) for parts in zip(x, y))

    return lax.complex(*lax.reduce((lax.real(pairs), lax.imag(pairs)), (np.float32(-np.inf),) * 2, larger, axes))


# An epilogue knows it by the name of JAX's maximum, which it equals. Only its form in XLA differs.
_max_of_pairs_p = rules.composite("reduce_max", _max_of_pairs)


def _index_of_pair(pair: jax.Array, *, count: int, dtype: np.dtype, reduction: str, rounded: bool) -> jax.Array:
    """Returns the index that the largest of `count` pairs stands for. The last two parameters describe the original."""
    rank = lax.imag(pair)
    return lax.convert_element_type(lax.select(rank > 0, np.float32(count) - rank, -rank), dtype)


_index_of_pair_p = rules.composite("jax_cutlass_index_of_pair", _index_of_pair)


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
        and is_fused(step)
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


def with_plain_reductions_in_regions(program: Program) -> Program:
    """Does the same inside the regions that a fused function has from the library's operations, such as its loss."""

    def as_maximum(step: Step, steps: list[Step]) -> Sequence[Value] | None:
        is_indexed = step.name in _INDEXED and _fits(step)
        return emitted(functools.partial(_index_of_extreme, step), step.inputs, step, steps) if is_indexed else None

    def rewritten(step: Step) -> Step:
        body = step.params["program"] if step.primitive is region_p and is_fused(step) else None
        if body is None or not any(each.name in _INDEXED for each in body.steps):
            return step
        return replace(step, params={**step.params, "program": body.substituted(as_maximum)})

    return replace(program, steps=[*map(rewritten, program.steps)])


def with_indices_in_regions(program: Program) -> Program:
    """Moves each step that turns a region's maximum into an index into that region, so that partition sees both."""
    if not any(step.primitive is _index_of_pair_p for step in program.steps):
        return program
    makers, readers = program.makers(), program.readers()
    moved = {
        pair: step
        for step in program.steps
        if step.primitive is _index_of_pair_p
        and readers[pair := step.inputs[0]] == 1
        and pair in makers
        and makers[pair].primitive is region_p
    }

    def extended(step: Step) -> Step:
        if moved.keys().isdisjoint(step.outputs):
            return step
        body: Program = step.params["program"]
        steps, results, outputs = list(body.steps), list(body.outputs), list(step.outputs)
        for position, pair in enumerate(step.outputs):
            if pair in moved:
                steps.append(moved[pair].reading([results[position]]))
                results[position] = outputs[position] = moved[pair].outputs[0]
        return replace(step, params={**step.params, "program": Program(body.inputs, steps, results)}, outputs=outputs)

    taken = set(moved.values())
    return with_original_reductions(replace(program, steps=[extended(x) for x in program.steps if x not in taken]))


def with_original_reductions(program: Program) -> Program:
    """Returns the program with `argmax` or `argmin` again wherever XLA would compute the whole maximum of pairs.

    XLA needs one kernel for those, and two for the maximum and its index.
    """
    if not any(step.primitive is _index_of_pair_p for step in program.steps):
        return program
    makers = program.makers()

    def restored(step: Step, steps: list[Step]) -> Sequence[Value] | None:
        keys = _source(step.inputs[0], _TO_KEYS, makers) if step.primitive is _index_of_pair_p else None
        if keys is None or len(axes := makers[step.inputs[0]].params["axes"]) > 1:  # The axis may have been split.
            return None
        path = [("neg", 0)] if step.params["reduction"] == "argmin" else []
        path += [("convert_element_type", 0), ("reduce_precision", 0)] if step.params["rounded"] else []
        values = _source(keys, path, makers)  # It is None if a region has taken some of those steps.
        reduce = getattr(lax, step.params["reduction"]) if values else lax.argmax
        return emitted(lambda x: reduce(x, axes[0], step.params["dtype"]), [values or keys], step, steps)

    return program.substituted(restored).pruned()


def _source(value: Value, path: Sequence[tuple[str, int]], makers: Mapping[Value, Step]) -> Value | None:
    """Walks back through steps of these names, by the input at each position. Returns None if it meets another."""
    for name, position in path:
        if value not in makers or makers[value].name != name:
            return None
        value = makers[value].inputs[position]
    return value


def _adds_zero_to_square(step: Step, makers: Mapping[Value, Step]) -> bool:
    """Returns whether the step is the sum in square(x.real) + square(x.imag), the squared norm of a real array."""
    first = makers.get(step.inputs[0]) if step.name == "add" else None
    return first is not None and first.name == "square" and _is_zero(step.inputs[1], makers)


def _fits(step: Step) -> bool:
    aval = step.inputs[0].aval
    is_float = aval.dtype.name in (*NARROW_FLOATS, "float32")
    most = min(_MAX_INDEX, np.iinfo(step.outputs[0].aval.dtype).max)
    return is_float and is_typed_whole(step) and aval.shape[step.params["axes"][0]] <= most


def _index_of_extreme(step: Step, values: jax.Array) -> jax.Array:
    """Returns the index of the first NaN, or else that of the first largest or smallest value, as JAX does."""
    (axis,) = step.params["axes"]
    count, rounded = values.shape[axis], values.dtype.name in NARROW_FLOATS
    indices = np.arange(count, dtype=np.float32) if count <= _MAX_LISTED else lax.iota(jnp.float32, count)
    if rounded:  # A comparison sees the rounded values, and so their ties.
        values = lax.reduce_precision(values, jnp.finfo(values.dtype).nexp, jnp.finfo(values.dtype).nmant)
    keys = lax.convert_element_type(values, jnp.float32)
    keys = lax.neg(keys) if step.name == "argmin" else keys
    # The imaginary part falls with the index, and is positive only for a NaN, which thereby beats an infinity.
    is_nan = lax.ne(keys, keys)
    choices = np.float32(count) - indices, -indices
    ranks = lax.select(is_nan, *(lax.broadcast_in_dim(x, values.shape, [axis]) for x in choices))
    pairs = lax.complex(lax.select(is_nan, lax.full_like(keys, np.inf), keys), ranks)
    largest, dtype = _max_of_pairs_p.bind(pairs, axes=(axis,)), step.outputs[0].aval.dtype
    narrow = dtype if dtype.itemsize <= 4 else np.dtype(np.int32)  # The step may be lowered outside `enable_x64`.
    index = _index_of_pair_p.bind(largest, count=count, dtype=narrow, reduction=step.name, rounded=rounded)
    with scopes.keeping_dtypes([step.outputs[0].aval]):
        return lax.convert_element_type(index, dtype)


def _is_zero(value: Value, makers: Mapping[Value, Step]) -> bool:
    while (step := makers.get(value)) and step.name in ("square", "broadcast_in_dim"):
        value = step.inputs[0]
    return value.constant is not None and not np.any(value.constant)
