"""Follows the tokens and the vocabulary of a head through reshapes, transposes and slices."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import jax
from jax import lax

from jax_cutlass.ir import views
from jax_cutlass.ir.program import Step

Shape = tuple[int, ...]
T = TypeVar("T")


def without(items: Sequence[T], axis: int | None) -> tuple[T, ...]:
    return tuple(item for index, item in enumerate(items) if index != axis)


@dataclass(frozen=True)
class Move:
    """A transpose or a slice of the tokens, when they are in this shape."""

    shape: Shape
    permutation: Shape | None = None
    bounds: tuple[tuple[int, int, int], ...] = ()  # A slice has a start, a limit and a stride for each axis.

    def apply(self, rows: jax.Array) -> jax.Array:
        """Moves an array that has the tokens in any shape, and then one more axis."""
        rows = rows.reshape(*self.shape, rows.shape[-1])
        if self.permutation:
            return rows.transpose(*self.permutation, len(self.shape))
        return lax.slice(rows, *zip(*self.bounds, (0, rows.shape[-1], 1)))


@dataclass(frozen=True)
class Layout:
    """Says which token and which column each element of an array belongs to.

    Without the vocabulary's axis, the elements are the head's tokens after the moves, in row-major order.
    """

    shape: Shape
    axis: int | None  # This is the vocabulary's axis. An array with one element for each token has none.
    moves: tuple[Move, ...] = ()

    @property
    def tokens(self) -> Shape:
        return without(self.shape, self.axis)

    def reduced(self, shape: Shape) -> "Layout":
        """Returns the layout of an array with this shape, and one element for each of the same tokens."""
        return Layout(shape, None, self.moves)

    def holds(self, other: "Layout") -> bool:
        """Returns whether an elementwise step pairs each element with the same token's in the other array."""
        column = tuple(1 if axis == self.axis else extent for axis, extent in enumerate(self.shape))
        return other in (self, self.reduced(column))


def keeps_order(step: Step) -> bool:
    """Returns whether the step has the elements of its one input as they are, in any shape."""
    if step.name == "broadcast_in_dim":
        axes = list(step.params["broadcast_dimensions"])
        return bool(axes == sorted(axes) and step.inputs[0].aval.size == step.outputs[0].aval.size)
    if step.name == "reshard":
        return bool(step.inputs[0].aval == step.outputs[0].aval)
    return views.is_reshape(step) or step.name in ("squeeze", "copy", "stage")


def viewed(step: Step, layout: Layout) -> Layout | None:
    """Returns the layout of the step's result, or None unless it only rearranges or drops whole tokens."""
    shape, axis = step.outputs[0].aval.shape, layout.axis
    if keeps_order(step):
        if axis is None:
            return layout.reduced(shape)
        place = math.prod(layout.shape[:axis]), layout.shape[axis]
        found = [index for index, extent in enumerate(shape) if (math.prod(shape[:index]), extent) == place]
        return Layout(shape, found[0], layout.moves) if found else None
    if axis is None:
        return None
    if step.name == "transpose":
        order = tuple(each - (each > axis) for each in step.params["permutation"] if each != axis)
        moving = [each for each in order if layout.tokens[each] != 1]
        moves = () if moving == sorted(moving) else (Move(layout.tokens, order),)
        return Layout(shape, step.params["permutation"].index(axis), layout.moves + moves)
    if step.name == "slice" and shape[axis] == layout.shape[axis] and 0 not in shape:
        strides = step.params["strides"] or (1,) * len(shape)
        bounds = without([*zip(step.params["start_indices"], step.params["limit_indices"], strides)], axis)
        moves = () if shape == layout.shape else (Move(layout.tokens, bounds=bounds),)
        return replace(layout, shape=shape, moves=layout.moves + moves)
    return None
