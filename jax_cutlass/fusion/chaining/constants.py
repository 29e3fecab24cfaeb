"""Works out the small integers of a program that do not depend on its inputs, such as an unrolled loop's counter."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jax_cutlass.chains import steps
from jax_cutlass.ir.program import Step, Value

_MAX_SIZE = 1024
_RULES: dict[str, Callable[..., Any]] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "lt": np.less, "convert_element_type": np.asarray},
    "select_n": lambda which, *cases: np.choose(which, cases, mode="clip"),
}


class Constants:
    """The known integers and bools among the values of the steps that it has been shown, in order."""

    def __init__(self) -> None:
        self._known: dict[Value, np.ndarray] = {}

    def of(self, value: Value) -> np.ndarray | None:
        if value.constant is not None and _is_small_integer(value):
            return np.asarray(value.constant, value.aval.dtype)
        return self._known.get(value)

    def add(self, step: Step) -> None:
        if len(step.outputs) != 1 or not _is_small_integer(result := step.outputs[0]):
            return
        known = [found for found in map(self.of, step.inputs) if found is not None]
        if len(known) == len(step.inputs) and (found := _computed(step, known)) is not None:
            self._known[result] = np.broadcast_to(found, result.aval.shape).astype(result.aval.dtype)


def _is_small_integer(value: Value) -> bool:
    dtype, size = getattr(value.aval, "dtype", None), getattr(value.aval, "size", None)
    return isinstance(dtype, np.dtype) and dtype.kind in "iub" and isinstance(size, int) and size <= _MAX_SIZE


def _computed(step: Step, known: list[np.ndarray]) -> Any:
    shape = step.outputs[0].aval.shape
    if step.name in _RULES:
        return None if step.params.get("out_dtype") else _RULES[step.name](*known)
    if step.name == "iota":
        return np.indices(shape)[step.params["dimension"]]
    if step.name == "slice":
        return known[0][slices_of(step)]
    if step.name == "concatenate":
        return np.concatenate(known, step.params["dimension"])
    return known[0].reshape(shape) if steps.keeps_order(step) else None


def slices_of(step: Step) -> tuple[slice, ...]:
    """Returns the index that takes a `slice` step's result from a NumPy array."""
    starts = step.params["start_indices"]
    return tuple(map(slice, starts, step.params["limit_indices"], step.params["strides"] or (1,) * len(starts)))
