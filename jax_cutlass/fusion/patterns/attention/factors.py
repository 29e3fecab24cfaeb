"""Follows the axes of attention's arrays through transposes, reshapes and broadcasts."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jax_cutlass.fusion.axis_factors import Factor, Factors, flat, leaves, regrouped
from jax_cutlass.ir import views
from jax_cutlass.ir.program import Step, Value

_RESHAPES = ("squeeze", "copy", "pvary", "stage")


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
    return () if extent == 1 else (Factor(extent, is_repeat=is_repeat),)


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
