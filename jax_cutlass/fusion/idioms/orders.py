"""Finds indices that are a fixed function of a permutation, such as `argsort(experts) // top_k`.

The function is not matched by its steps, which people write in many ways. NumPy applies it to every index instead.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jax_cutlass.fusion.absorbing import upstream
from jax_cutlass.ir import views
from jax_cutlass.ir.program import IDENTITIES, Step, Value, enclose

_MAX_STEPS, _MAX_ITEMS = 48, 2**21  # These bound the host's time and memory.
_POINTWISE: dict[str, Callable[..., Any]] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "rem": np.fmod, "sign": np.sign, "and": np.bitwise_and},
    **{"lt": np.less, "ne": np.not_equal, "eq": np.equal, "max": np.maximum, "min": np.minimum},
    **dict.fromkeys(("convert_element_type", *IDENTITIES), np.asarray),
    "div": lambda x, y: (x - np.fmod(x, y)) // y,
    "select_n": lambda which, *cases: np.choose(which, cases, mode="clip"),
}
_MOVES = ("iota", "broadcast_in_dim", "reshape", "squeeze", "gather")
_LOOKUP, _PLACING = lax.GatherDimensionNumbers((), (0,), (0,)), lax.ScatterDimensionNumbers((), (0,), (0,))


def from_order(
    indices: Value, makers: Mapping[Value, Step], positions: Mapping[Step, int], inversions: int = 1
) -> tuple[Value, np.ndarray] | None:
    """Returns a permutation and a table such that the indices are `table[permutation]`, if there are such.

    The permutation is the order of a sort, or that order inverted up to `inversions` times.
    """
    count = indices.aval.size
    steps = sorted(upstream([indices], makers, _is_known), key=positions.__getitem__)
    inputs = enclose(steps, ()).inputs if len(steps) <= _MAX_STEPS else ()
    if len(inputs) != 1 or inputs[0].aval.shape != (count,) or not (maker := makers.get(inputs[0])):
        return None
    (order,) = inputs
    if maker.name == "sort":
        is_order = _counts_up(maker.inputs[maker.outputs.index(order)], makers, positions)
    else:  # This is `zeros.at[order].set(arange(count))`, which inverts another permutation.
        sets_all = maker.name == "scatter" and maker.params["dimension_numbers"] == _PLACING
        inner = from_order(maker.inputs[1], makers, positions, inversions - 1) if sets_all and inversions else None
        is_order = (
            inner is not None
            and np.array_equal(inner[1], np.arange(count))
            and _counts_up(maker.inputs[2], makers, positions)
        )
    table = _evaluated(steps, indices, order) if is_order else None
    return None if table is None else (order, table.reshape(-1))


def _counts_up(value: Value, makers: Mapping[Value, Step], positions: Mapping[Step, int]) -> bool:
    """Returns whether the value is the vector 0, 1, 2 and so on."""
    steps = sorted(upstream([value], makers, _is_known), key=positions.__getitem__)
    found = _evaluated(steps, value, None) if len(steps) <= _MAX_STEPS else None
    return found is not None and np.array_equal(found, np.arange(value.aval.size))


def _is_known(step: Step) -> bool:
    """Returns whether `_evaluated` has a rule for the step."""
    if step.name not in _POINTWISE and step.name not in _MOVES:
        return False
    avals = [value.aval for value in (*step.inputs, *step.outputs)]
    are_integers = all(getattr(x.dtype, "kind", "") in ("i", "u", "b") for x in avals)
    return are_integers and all(isinstance(x.size, int) and x.size <= _MAX_ITEMS for x in avals)


@np.errstate(all="ignore")
def _evaluated(steps: Sequence[Step], result: Value, order: Value | None) -> np.ndarray | None:
    """Returns the result for the identity as the order, or None unless each entry follows from the order's own."""
    known = {order: np.arange(order.aval.size).astype(order.aval.dtype)} if order else {}
    varying = set(known)

    def read(value: Value) -> np.ndarray | None:
        is_constant = value.constant is not None and not isinstance(value.constant, jax.core.Tracer)
        return np.asarray(value.constant, value.aval.dtype) if is_constant else known.get(value)

    for step in steps:
        arrays, (output,) = [x for x in map(read, step.inputs) if x is not None], step.outputs
        if len(arrays) < len(step.inputs):
            return None
        if order and not varying.isdisjoint(step.inputs):
            # A constant that varied along the order, or a table that did, would tie an entry to its place.
            tables, others = (step.inputs[:1], ()) if step.name == "gather" else ((), zip(step.inputs, arrays))
            is_tied = not varying.isdisjoint(tables) or any(
                x not in varying and (y != y.flat[0]).any() for x, y in others
            )
            if is_tied or output.aval.size != order.aval.size or max(output.aval.shape, default=1) != order.aval.size:
                return None
            varying.add(output)
        if (found := _computed(step, arrays)) is None:
            return None
        known[output] = np.broadcast_to(found, output.aval.shape).astype(output.aval.dtype)
    return read(result)


def _computed(step: Step, arrays: Sequence[np.ndarray]) -> Any:
    """Returns an array that broadcasts to the step's result, or None where NumPy may not do as XLA does."""
    shape = step.outputs[0].aval.shape
    if step.params.get("out_dtype") or (step.name in ("div", "rem") and (arrays[1] <= 0).any()):
        return None
    if step.name in _POINTWISE:
        return _POINTWISE[step.name](*arrays)
    if step.name == "iota":
        return np.indices(shape, sparse=True)[step.params["dimension"]]
    if step.name == "broadcast_in_dim":
        axes = step.params["broadcast_dimensions"]
        lacking = [axis for axis in range(len(shape)) if axis not in axes]
        return np.expand_dims(arrays[0], lacking) if list(axes) == sorted(axes) else None
    if step.name == "gather":
        table, indices = arrays
        is_lookup = step.params["dimension_numbers"] == _LOOKUP and table.ndim == 1 and indices.shape == (*shape, 1)
        return table[indices[..., 0]] if is_lookup and ((indices >= 0) & (indices < len(table))).all() else None
    return arrays[0].reshape(shape) if step.name == "squeeze" or views.is_reshape(step) else None
