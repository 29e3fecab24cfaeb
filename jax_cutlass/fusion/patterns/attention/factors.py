"""Follows the axes of attention's arrays through transposes, reshapes and broadcasts.

Each axis is a row-major sequence of factors, and arrays that share a factor are indexed alike along it. A reshape may
split a factor, which then is split in every array that has it.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jax_cutlass.ir import views
from jax_cutlass.ir.program import Step, Value

_RESHAPES = ("squeeze", "copy", "pvary", "stage")


@dataclass(eq=False)
class Factor:
    """A range of indices whose extent is more than 1."""

    extent: int
    is_repeat: bool = False  # Whether a broadcast made it, so that the array is constant along it.
    parts: tuple["Factor", ...] = ()


Factors = tuple[Factor, ...]
Axes = tuple[Factors, ...]


class Placed(NamedTuple):
    """An array, with the factors of each of its axes."""

    value: Value
    axes: Axes

    @property
    def factors(self) -> Factors:
        return flat(self.axes)


def fresh(extent: int, is_repeat: bool = False) -> Factors:
    """Returns the factors of a new axis."""
    return () if extent == 1 else (Factor(extent, is_repeat),)


def leaves(factors: Iterable[Factor]) -> Factors:
    """Returns the factors, with its parts in place of each one that has been split."""
    return tuple(leaf for factor in factors for leaf in (leaves(factor.parts) if factor.parts else (factor,)))


def flat(axes: Iterable[Factors]) -> Factors:
    """Returns an array's factors, in the order in which they lie in memory."""
    return leaves(factor for axis in axes for factor in axis)


def regrouped(axes: Axes, shape: Sequence[int]) -> Axes | None:
    """Returns the axes after a reshape, or None if an axis would end where no factor can be split."""
    pending, found = list(flat(axes))[::-1], list[Factors]()
    for extent in shape:
        axis: list[Factor] = []
        while extent > 1:
            factor = pending.pop()
            if extent % factor.extent == 0:
                axis.append(factor)
                extent //= factor.extent
            elif factor.extent % extent == 0:
                factor.parts = Factor(extent, factor.is_repeat), Factor(factor.extent // extent, factor.is_repeat)
                pending += factor.parts[::-1]
            else:
                return None
        found.append(tuple(axis))
    return tuple(found)


def keeps_order(step: Step) -> bool:
    """Returns whether the step has the elements of its input as they are, in any shape."""
    is_still = step.name == "reshard" and step.inputs[0].aval == step.outputs[0].aval
    return is_still or views.is_reshape(step) or step.name in _RESHAPES


def after(step: Step, axes: Axes) -> Axes | None:
    """Returns the axes of a view, given those of its source, or None for any other step."""
    if len(step.inputs) != 1:
        return None
    if step.name == "transpose":
        return tuple(axes[axis] for axis in step.params["permutation"])
    if step.name == "broadcast_in_dim":
        kept = dict(zip(step.params["broadcast_dimensions"], axes))
        return tuple(kept.get(axis) or fresh(extent, True) for axis, extent in enumerate(step.outputs[0].aval.shape))
    return regrouped(axes, step.outputs[0].aval.shape) if keeps_order(step) else None


def before(step: Step, axes: Axes) -> Axes | None:
    """Returns the axes of a view's source, without the factors along which it is repeated, or None for another step."""
    if len(step.inputs) != 1:
        return None
    if step.name == "transpose":
        return tuple(axes[step.params["permutation"].index(axis)] for axis in range(len(axes)))
    if step.name == "broadcast_in_dim":
        return of_operand(step.inputs[0], tuple(axes[axis] for axis in step.params["broadcast_dimensions"]))
    if step.name == "tile":
        pairs = zip(step.params["reps"], step.inputs[0].aval.shape, strict=True)
        split = regrouped(axes, [extent for pair in pairs for extent in pair])
        return split and split[1::2]
    return regrouped(axes, step.inputs[0].aval.shape) if keeps_order(step) else None


def of_operand(value: Value, axes: Axes) -> Axes:
    """Returns the axes of an operand of an elementwise step whose result has these."""
    return tuple(() if extent == 1 else axis for extent, axis in zip(value.aval.shape, axes))


def joined(operands: Sequence[Axes]) -> Axes | None:
    """Returns the axes of an elementwise step's result, or None unless it pairs the same indices of its operands."""
    found = []
    for each in zip(*filter(None, operands)):
        axes = {axis for axis in map(leaves, each) if axis}
        varying = {axis for axis in axes if not all(factor.is_repeat for factor in axis)}
        if len(varying) > 1:
            return None
        found.append(next(iter(varying or axes), ()))
    return tuple(found)


def source(array: Placed, makers: Mapping[Value, Step]) -> Placed:
    """Returns the array that this one is a view of. Reshapes that precede every other view are left as they are."""
    found = array
    while (step := makers.get(array.value)) and (axes := before(step, array.axes)) is not None:
        array = Placed(step.inputs[0], axes)
        found = found if keeps_order(step) else array
    return found
