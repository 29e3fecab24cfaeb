"""Tracks the arrays that a chain reads and updates in place, and checks that every reader sees the right version."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from jax_cutlass.chains import steps
from jax_cutlass.chains.updates import Update
from jax_cutlass.fusion.chaining.constants import Constants
from jax_cutlass.ir.program import Step, Value


class Write(NamedTuple):
    """An update by one stage, which changes no element outside a range of its array."""

    update: Update
    stage: int
    span: range


class Region(NamedTuple):
    """A value as a range of one of the chain's operands, once these writes have been made to that range."""

    root: Value
    span: range
    writes: frozenset[Write] = frozenset()

    def part(self, start: int, size: int) -> "Region":
        span = self.span[start : start + size]
        return Region(self.root, span, frozenset(x for x in self.writes if _overlap(x.span, span)))


def _overlap(one: range, other: range) -> bool:
    return one.start < other.stop and other.start < one.stop


def offset_of(step: Step) -> int | None:
    """Returns where the step's result starts in its input, if it is a run of that one's elements."""
    if step.name != "slice":
        return 0 if steps.keeps_order(step) else None
    whole, part = step.inputs[0].aval.shape, step.outputs[0].aval.shape
    leading = next((axis for axis, extent in enumerate(part) if extent != 1), len(part))
    if part[leading + 1 :] != whole[leading + 1 :] or set(step.params["strides"] or ()) - {1}:
        return None
    return sum(int(start) * math.prod(whole[axis + 1 :]) for axis, start in enumerate(step.params["start_indices"]))


class Memory:
    """The regions of one chain. `regions` has those of its own values, which follow from an update."""

    def __init__(self, makers: Mapping[Value, Step], constants: Constants) -> None:
        self._makers, self._constants = makers, constants
        self.regions: dict[Value, Region] = {}
        self.writes = defaultdict[Value, list[Write]](list)

    def region(self, value: Value) -> Region:
        """Returns the region of an array that is in memory before the chain, or that follows from one by updates."""
        root, start = value, 0
        while root not in self.regions and (step := self._makers.get(root)) and (offset := offset_of(step)) is not None:
            root, start = step.inputs[0], start + offset
        return (self.regions.get(root) or Region(root, range(root.aval.size))).part(start, value.aval.size)

    def written_part(self, update: Update) -> Region:
        """Returns the part of the target that an update can reach, as far as its leading starts are known."""
        start, size = 0, update.target.aval.size
        for first, extent, stride, whole in zip(
            update.starts, update.extents, update.strides, update.target.aval.shape
        ):
            known = self._constants.of(first.value) if first and not update.index_axes else None
            if first and known is None and extent < whole:
                break
            index = 0 if first is None or known is None else int(known if first.entry is None else known[first.entry])
            if not 0 <= index <= whole - extent:
                break
            start, size = start + index * stride, extent * stride
            if extent > 1:
                break
        return self.region(update.target).part(start, size)

    def add_write(self, update: Update, stage: int) -> None:
        target = self.region(update.target)
        write = Write(update, stage, self.written_part(update).span)
        self.writes[target.root].append(write)
        self.regions[update.step.outputs[0]] = target._replace(writes=target.writes | {write})

    def puts_back(self, update: Update) -> bool:
        """Takes in an update whose source already lies where it is to go, if this is one, as an updated layer does."""
        source, part = self.regions[update.source], self.written_part(update)
        is_inside = all(
            x.span.start in part.span and x.span.stop <= part.span.stop for x in source.writes - part.writes
        )
        is_in_place = source[:2] == part[:2] and not update.index_axes and self._is_certain(update)
        if not (is_in_place and is_inside and part.writes <= source.writes):
            return False
        target = self.region(update.target)
        self.regions[update.step.outputs[0]] = target._replace(writes=target.writes | source.writes)
        return True

    def joins(self, step: Step) -> bool:
        """Takes in a concatenation of regions that already lie one after another, if this is one."""
        parts = [self.regions[value] for value in step.inputs if value in self.regions]
        if len(parts) < len(step.inputs) or math.prod(step.outputs[0].aval.shape[: step.params["dimension"]]) > 1:
            return False
        if not all(x.root is y.root and x.span.stop == y.span.start for x, y in itertools.pairwise(parts)):
            return False
        writes = frozenset[Write]().union(*(part.writes for part in parts))
        whole = Region(parts[0].root, range(parts[0].span.start, parts[-1].span.stop), writes)
        if any(whole.part(x.span.start - whole.span.start, len(x.span)) != x for x in parts):
            return False  # Some part is from before a write that another has seen.
        self.regions[step.outputs[0]] = whole
        return True

    def _is_certain(self, update: Update) -> bool:
        """Returns whether an update of a whole part cannot be dropped."""
        known = (self._constants.of(x) for x in update.indices)
        return update.clips or all(x is not None and self._fits(update, x) for x in known)

    def _fits(self, update: Update, indices: np.ndarray) -> bool:
        axes = zip(update.starts, update.target.aval.shape, update.extents)
        return all(0 <= indices[start.entry] <= whole - extent for start, whole, extent in axes if start)

    def stale_roots(self, reads: Iterable[tuple[Region, float]]) -> set[Value]:
        """Returns the roots of the regions that a stage would not find as it must. XLA reads at infinity."""
        before = [(self.written_part(x.update), x.stage, x) for each in self.writes.values() for x in each]
        stale = set()
        for region, stage, own in [*before, *((region, stage, None) for region, stage in reads)]:
            others = (x for x in self.writes.get(region.root, ()) if x is not own and _overlap(x.span, region.span))
            begun = {x for x in others if x.stage <= stage}
            if begun != region.writes or any(x.stage == stage for x in begun):
                stale.add(region.root)
        return stale
