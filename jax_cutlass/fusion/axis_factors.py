"""Describes each axis of an array as a row-major sequence of factors, and follows those through a reshape.

Arrays that share a factor are indexed alike along it. A reshape may split a factor, which then is split in every array
that has it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(eq=False)
class Factor:
    """A range of indices whose extent is more than 1. It is the product of its `parts` once a reshape has split it."""

    extent: int
    may_split: bool = True
    parts: tuple["Factor", ...] = ()
    is_pair: bool = False  # Whether it indexes the two halves of a gate.
    is_repeat: bool = False  # Whether a broadcast made it, so that the array is constant along it.


Factors = tuple[Factor, ...]


def leaves(factors: Iterable[Factor]) -> Factors:
    """Returns the factors, with its parts in place of each one that has been split."""
    return tuple(leaf for factor in factors for leaf in (leaves(factor.parts) if factor.parts else (factor,)))


def flat(axes: Iterable[Iterable[Factor]]) -> Factors:
    """Returns an array's factors, in the order in which they lie in memory."""
    return leaves(factor for axis in axes for factor in axis)


def regrouped(axes: Iterable[Iterable[Factor]], shape: Sequence[int]) -> tuple[Factors, ...] | None:
    """Returns the factors of each axis after a reshape, and splits those that it must. Returns None if it cannot."""
    pending, found = list(flat(axes))[::-1], list[Factors]()
    for extent in shape:
        axis: list[Factor] = []
        while extent > 1:
            factor = pending.pop()
            if extent % factor.extent == 0:
                axis.append(factor)
                extent //= factor.extent
            elif factor.extent % extent == 0 and factor.may_split:
                factor.parts = tuple(Factor(x, is_repeat=factor.is_repeat) for x in (extent, factor.extent // extent))
                pending += factor.parts[::-1]
            else:
                return None
        found.append(tuple(axis))
    return tuple(found)
