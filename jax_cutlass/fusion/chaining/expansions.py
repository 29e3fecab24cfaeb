"""Rewrites steps in terms of the few that a chain knows. Each expansion makes the step's own results."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutlass.chains import steps as chained
from jax_cutlass.chains.weights import STRIP
from jax_cutlass.fusion.chaining.constants import Constants
from jax_cutlass.ir.program import DOTS, PRODUCTS, Program, Step, Value, emit, holds
from jax_cutlass.plan import ceil_div

_CALLS = ("custom_jvp_call", "custom_vjp_call")
_LONG_ROW = 16 * STRIP


def expanded(step: Step, constants: Constants) -> list[Step] | None:
    """Returns the steps to take in place of this one, or None if it is to stay."""
    found: list[Step] = []
    if step.name in ("split", "unstack"):
        results = _parts(step, found)
    elif step.name == "stack":
        axis = step.params["axis"]
        results = emit(lambda *xs: [lax.concatenate([lax.expand_dims(x, [axis]) for x in xs], axis)], *_of(step, found))
    elif step.name == "tile":
        results = emit(functools.partial(_tiled, step.params["reps"]), *_of(step, found))
    elif step.name == "dynamic_slice" and all(constants.of(x) is not None for x in step.inputs[1:]):
        results = [_at_known_starts(step, [constants.of(x) for x in step.inputs[1:]], found)]
    elif step.name in ("argmax", "argmin") and _ends_long_rows(step):
        results = emit(
            functools.partial(_by_strips, step.name == "argmax", step.outputs[0].aval.dtype), *_of(step, found)
        )
    elif step.name == "pow" and _is_two(step.inputs[1]) and step.inputs[0].aval == step.outputs[0].aval:
        results = emit(lambda x: [lax.square(x)], step.inputs[:1], step, found)
    elif step.name in _CALLS and not holds([step.params["call_jaxpr"].jaxpr], (*DOTS, *PRODUCTS)):
        inner = Program(step.inputs, [step], step.outputs).undifferentiable()
        found, results = list(inner.steps), list(inner.outputs)
    else:
        return None
    assert step.origin
    for each in found:
        each.origin = (each.origin or step.origin).replace(source_info=step.origin.source_info)
    return [*found, *(Step(lax.copy_p, {}, [x], [y], step.origin) for x, y in zip(results, step.outputs))]


def _of(step: Step, found: list[Step]) -> tuple[Sequence[Value], Step, list[Step]]:
    return step.inputs, step, found


def sliced(source: Value, starts: Sequence[int], shape: Sequence[int], like: Any, found: list[Step]) -> Value:
    """Appends a static slice of the source, whose origin is the equation `like`. Returns its result."""
    limits = tuple(start + extent for start, extent in zip(starts, shape))
    params = {"start_indices": tuple(starts), "limit_indices": limits, "strides": None}
    found.append(Step(lax.slice_p, params, [source], [Value(source.aval.update(shape=tuple(shape)))], like))
    return found[-1].outputs[0]


def squeezed(source: Value, axis: int, aval: Any, like: Any, found: list[Step]) -> Value:
    found.append(Step(lax.squeeze_p, {"dimensions": (axis,)}, [source], [Value(aval)], like))
    return found[-1].outputs[0]


def _parts(step: Step, found: list[Step]) -> list[Value]:
    (source,), axis, start, results = step.inputs, step.params["axis"], 0, []
    for result in step.outputs:
        extent = int(result.aval.shape[axis]) if step.name == "split" else 1
        shape = [extent if other == axis else size for other, size in enumerate(source.aval.shape)]
        part = sliced(source, [start if other == axis else 0 for other in range(len(shape))], shape, step.origin, found)
        results.append(part if step.name == "split" else squeezed(part, axis, result.aval, step.origin, found))
        start += extent
    return results


def _at_known_starts(step: Step, starts: Sequence[Any], found: list[Step]) -> Value:
    source, shape = step.inputs[0], step.outputs[0].aval.shape
    clamped = [min(max(int(x), 0), whole - part) for x, whole, part in zip(starts, source.aval.shape, shape)]
    return sliced(source, clamped, shape, step.origin, found)


def _tiled(counts: Sequence[int], array: jax.Array) -> list[jax.Array]:
    shape = [extent for pair in zip(counts, array.shape) for extent in pair]
    return [lax.broadcast_in_dim(array, shape, range(1, len(shape), 2)).reshape(np.multiply(counts, array.shape))]


def _is_two(value: Value) -> bool:
    return value.constant is not None and not value.aval.ndim and bool(value.constant == 2)


def _ends_long_rows(step: Step) -> bool:
    aval = step.inputs[0].aval
    return step.params["axes"] == (aval.ndim - 1,) and aval.dtype.name in chained.FLOATS and aval.shape[-1] >= _LONG_ROW


def _by_strips(is_greatest: bool, dtype: np.dtype, rows: jax.Array) -> list[jax.Array]:
    """Finds the extreme of each strip, which an epilogue can do, and then the first of the best among those."""
    *outer, length = rows.shape
    strips, worst = ceil_div(length, STRIP), -np.inf if is_greatest else np.inf
    padding = [*[(0, 0, 0)] * len(outer), (0, strips * STRIP - length, 0)]
    rows = lax.pad(rows, np.array(worst, rows.dtype), padding) if length % STRIP else rows
    rows, axis = rows.reshape(*outer, strips, STRIP), len(outer) + 1
    extremes = (lax.reduce_max if is_greatest else lax.reduce_min)(rows, (axis,))
    places = (lax.argmax if is_greatest else lax.argmin)(rows, axis, np.int32)
    places += STRIP * lax.broadcasted_iota(np.int32, places.shape, axis - 1)

    def beats(x: jax.Array, y: jax.Array) -> jax.Array:
        return (x > y if is_greatest else x < y) | (jnp.isnan(x) & ~jnp.isnan(y))

    def better(one: Any, other: Any) -> Any:
        is_first = beats(one[0], other[0]) | (~beats(other[0], one[0]) & (one[1] < other[1]))
        return tuple(lax.select(is_first, *pair) for pair in zip(one, other))

    none = np.array(worst, rows.dtype), np.int32(length)
    return [lax.reduce((extremes, places), none, better, (axis - 1,))[1].astype(dtype)]
