"""Folds a product of arrays of any rank into rows, columns, a sum and outer coordinates.

Axes carry labels, as in einsum. Labels that are neighbours in every array merge into one role. Each array
is then a stride for each role, so transposes and broadcasts cost nothing. An array is copied only where
strides cannot describe it, or where the kernel cannot take them.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from jax_cutlass.plan.operand import Labels
from jax_cutlass.plan.problem import GroupMode, Needs, ceil_div

OUTER = ("z0", "z1", "z2")  # There are kOuterRank of these roles in scheduler.cuh.
PAIR = "p"  # This is the role of an axis that holds the two halves of a gate.
SIZES = "s"  # This is the role of the last axis of group sizes.
TMA_ALIGNMENT = 16

# Labels that no product has: for gate halves that only the epilogue has, the parts of a reduction, and group sizes.
NEW_PAIR, PARTS, RUNS = -1, {"m": -2, "n": -3}, -4
GROUP, CHANNEL = -5, -6  # These label a convolution's groups, and its channels where it has only one.


class Array(NamedTuple):
    labels: Labels  # The labels in memory order, without axes of extent 1.
    item_size: int


class Pad(NamedTuple):
    """The zeros that XLA puts around and between an operand's entries along one label. A negative count cuts."""

    label: int
    low: int = 0
    high: int = 0
    interior: int = 0
    reverses: bool = False

    def grown(self, extent: int) -> int:
        return self.low + extent + (extent - 1) * self.interior + self.high


@dataclass(frozen=True)
class Placement:
    """An array as the kernel sees it."""

    labels: Labels  # The labels in memory order.
    shape: tuple[int, ...]  # One extent for each role, of which the last includes its padding.
    roles: tuple[str, ...]
    item_size: int
    rearranged: bool = False  # Whether `labels` differ from the caller's.
    padding: int = 0
    pads: tuple[Pad, ...] = ()
    packing: int = 1  # How many items share one `item_size`.

    @property
    def copied(self) -> bool:
        return bool(self.rearranged or self.padding or self.pads)

    def stride(self, role: str) -> int:
        """Returns the role's stride in items, which is 0 for a role that the array does not vary with."""
        return math.prod(self.shape[self.roles.index(role) + 1 :]) if role in self.roles else 0

    def pitch(self, role: str) -> int:
        """Returns the role's stride in bytes."""
        return self.stride(role) * self.item_size // self.packing

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.item_size // self.packing


@dataclass(frozen=True)
class Layout:
    """The assignment of a product's axis labels to the roles of a GEMM: M, N, K and the outer coordinates."""

    sizes: Mapping[int, int]
    groups: Mapping[str, Labels]  # The labels of "m", "n", "k", the pair and each outer role.
    swapped: bool  # Whether the left operand supplies the columns, since they are the result's contiguous axis.
    sums_outer: bool  # Whether the first outer role is summed over.
    gated: bool  # Whether a tile has two accumulators for each row and column.
    group_mode: GroupMode | None = None  # If it is ragged, a work tile's first outer coordinate is its group.
    pads: tuple[Pad, ...] = ()
    phases: int = 1  # A strided dgrad has several phases. A tile's first outer coordinate is then its phase.
    scattered: bool = False  # Whether a tile's rows are other than those of the arrays.

    def extent(self, role: str) -> int:
        padded = {pad.label: pad.grown(self.sizes[pad.label]) for pad in self.pads}
        return math.prod(padded.get(label, self.sizes[label]) for label in self.groups[role])

    @property
    def batched(self) -> bool:
        return self.phases > 1 or any(self.groups[role] for role in OUTER)

    @property
    def result_roles(self) -> tuple[str, ...]:
        """The outer roles that results vary with."""
        return tuple(role for role in OUTER[self.sums_outer or self.group_mode == "m_grouped" :] if self.groups[role])

    def of_b(self, interleaved: bool) -> "Layout":
        """Returns the layout of B. If its columns alternate between the halves of a gate, both halves are columns."""
        groups = {**self.groups, "n": self.groups["n"] + self.groups[PAIR], PAIR: ()}
        return replace(self, groups=groups) if interleaved else self

    def place(self, array: Array) -> Placement:
        """Places the array as it lies, or else transposed and broadcast so that each role is one axis."""
        role_of = {label: role for role, labels in self.groups.items() for label in labels}
        return self.arrange(array, tuple(dict.fromkeys(role_of[label] for label in array.labels)))

    def place_operand(self, array: Array, free: str, needs: Needs) -> tuple[Placement, bool]:
        """Returns a placement that meets a kernel's needs, and whether K is contiguous in it. `free` is "m" or "n"."""
        placement = self.place(array)
        for role in ("k", free)[needs.k_minor : 2 - needs.k_major]:
            if self.mappable(placement, role) if needs.aligned else self._is_contiguous(placement, role):
                return placement, role == "k"
        inner = free if needs.k_minor or (placement.roles[-1] == free and not needs.k_major) else "k"
        # Whole cache lines are faster to fetch, and cost little where rows are long.
        unit = (128 if self.extent(inner) > 512 else TMA_ALIGNMENT) // array.item_size
        needs_padding = self.extent(inner) * array.item_size % TMA_ALIGNMENT
        padding = ceil_div(self.extent(inner), unit) * unit - self.extent(inner) if needs_padding else 0
        roles = (*(role for role in placement.roles if role != inner), inner)
        return self.arrange(array, roles, padding), inner == "k"

    def mappable(self, placement: Placement, inner: str) -> bool:
        """Returns whether a tensor map with that contiguous role can describe the array."""
        pitches = (placement.stride(role) * placement.item_size for role in placement.roles if role != inner)
        return self._is_contiguous(placement, inner) and all(pitch % TMA_ALIGNMENT == 0 for pitch in pitches)

    def alignment(self, placement: Placement, inner: str) -> int:
        """Returns the alignment in bytes of the start and the end of each line along that contiguous role."""
        pitches = (placement.stride(role) for role in placement.roles if role != inner)
        return math.gcd(math.gcd(self.extent(inner) + placement.padding, *pitches) * placement.item_size, TMA_ALIGNMENT)

    def _is_contiguous(self, placement: Placement, role: str) -> bool:
        return placement.stride(role) == 1 or self.extent(role) == 1

    def arrange(self, array: Array, roles: tuple[str, ...], padding: int = 0) -> Placement:
        """Places the array with one axis for each of these roles, in order, and `padding` items added to the last."""
        labels = tuple(label for role in roles for label in self.groups[role])
        shape = tuple(self.extent(role) + padding * (role == roles[-1]) for role in roles)
        pads = tuple(pad for pad in self.pads if pad.label in labels)
        return Placement(labels, shape, roles, array.item_size, labels != array.labels, padding, pads)


def fold(
    sizes: Mapping[int, int],
    lhs: Labels,
    rhs: Labels,
    out: Labels,
    others: Sequence[Labels],
    pair: int | None,
    gated: bool,
    may_swap: bool = True,
    one_sum: bool = False,
    merges: bool = False,
) -> Layout:
    """Gives each label a role. `others` are the epilogue's arrays, whose labels are among those of `out`.

    With `one_sum`, the terms are added in the left operand's order whichever other axes there are. With
    `merges`, the rows and the columns are one role each too.
    """
    arrays = [lhs, rhs, out, *others]
    rhs, out = (tuple(label for label in array if label != pair) for array in (rhs, out))
    swapped = bool(out) and out[-1] not in rhs and not gated and may_swap
    a, b = (rhs, lhs) if swapped else (lhs, rhs)

    def among(order: Labels, test: set[int]) -> Labels:
        return tuple(label for label in order if label in test)

    rows, columns = among(out, {*a} - {*b}), among(out, {*b} - {*a})
    summed, shared = among(lhs if one_sum else a, {*a} - {*out}), among(out, {*a} & {*b})

    def choose(labels: Labels, *contiguous_in: Labels) -> tuple[Labels, list[Labels]]:
        """Returns the run that is some array's contiguous axis, or else the longest, and then the other runs."""
        runs = runs_of(labels, arrays)
        ends = [run for array in contiguous_in for run in runs if array[-1:] == run[-1:]]
        chosen = ends[0] if ends else max(runs, key=lambda run: math.prod(sizes[x] for x in run), default=())
        return chosen, [run for run in runs if run != chosen]

    (m, other_m), (n, other_n), (k, other_k) = choose(rows, a), choose(columns, out, b), choose(summed, a, b)
    outer = other_k + other_m + other_n + runs_of(shared, arrays)
    if merges or len(other_k) > (0 if one_sum else 1) or len(outer) > len(OUTER):
        m, n, k, other_k, outer = rows, columns, summed, [], [shared]
    groups = {"m": m, "n": n, "k": k, PAIR: () if pair is None else (pair,)}
    groups |= {role: outer[index] if index < len(outer) else () for index, role in enumerate(OUTER)}
    return Layout({**sizes, NEW_PAIR: 2}, groups, swapped, bool(other_k), gated)


def runs_of(labels: Labels, arrays: Sequence[Labels]) -> list[Labels]:
    """Splits `labels` wherever some array holds one of two neighbours without the other beside it."""

    def joined(x: int, y: int) -> bool:
        return all((x, y) in itertools.pairwise(array) for array in arrays if x in array or y in array)

    runs: list[Labels] = []
    for label in labels:
        if runs and joined(runs[-1][-1], label):
            runs[-1] += (label,)
        else:
            runs.append((label,))
    return runs
