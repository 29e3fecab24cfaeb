"""Describes a `dynamic_update_slice` and a scatter that overwrites in one way, as a kernel writes either in place."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from jax import lax

from jax_cutlass.ir.program import Step, Value


class Start(NamedTuple):
    """Where a window starts along one axis: at a scalar, or at this entry of a vector of indices."""

    value: Value
    entry: int | None = None


@dataclass(frozen=True, eq=False)
class Update:
    """Writes each element of `source` into `target`. The tuples have an entry for each axis of the target."""

    step: Step
    target: Value
    source: Value
    windows: tuple[int | None, ...]  # This is the source's axis that runs along it, if one does.
    starts: tuple[Start | None, ...]
    index_axes: tuple[int, ...]  # These axes of the source choose the vector of indices.
    clips: bool  # A window that does not fit is moved until it does. Otherwise it is dropped.

    @property
    def extents(self) -> list[int]:
        """The extents of what is written from one start."""
        return [1 if axis is None else self.source.aval.shape[axis] for axis in self.windows]

    @property
    def strides(self) -> list[int]:
        shape = self.target.aval.shape
        return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]

    @property
    def run(self) -> int:
        """The source's elements stay together in runs of this length, which start at its multiples in the target."""
        last = self.source.aval.ndim - 1
        has_one_start = self.windows[-1:] == (last,) and last not in self.index_axes
        return self.extents[-1] if has_one_start and self.extents[-1] == self.target.aval.shape[-1] else 1

    @property
    def indices(self) -> list[Value]:
        return list(dict.fromkeys(start.value for start in self.starts if start))


def update_of(step: Step) -> Update | None:
    """Returns the step as an update, if it is one."""
    if step.name == "dynamic_update_slice":
        target, source, *starts = step.inputs
        return Update(step, target, source, tuple(range(len(starts))), tuple(map(Start, starts)), (), clips=True)
    if step.name != "scatter" or step.params["update_jaxpr"] is not None:  # That one applies a function.
        return None
    (target, indices, source), numbers = step.inputs, step.params["dimension_numbers"]
    axes = range(target.aval.ndim)
    index_axes = tuple(axis for axis in range(source.aval.ndim) if axis not in numbers.update_window_dims)
    spanned = (x for x in axes if x not in (*numbers.inserted_window_dims, *numbers.operand_batching_dims))
    windows = dict(zip(spanned, numbers.update_window_dims))
    windows.update(zip(numbers.operand_batching_dims, (index_axes[x] for x in numbers.scatter_indices_batching_dims)))
    entries = {axis: Start(indices, entry) for entry, axis in enumerate(numbers.scatter_dims_to_operand_dims)}
    clips = step.params["mode"] == lax.GatherScatterMode.CLIP
    return Update(step, target, source, tuple(map(windows.get, axes)), tuple(map(entries.get, axes)), index_axes, clips)
