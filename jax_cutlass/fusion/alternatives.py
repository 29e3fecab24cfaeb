"""Puts off the choice between running some final regions apart and merged, until their kernels can be estimated.

Regions are formed before any kernel is planned. So such a group is replaced by one region that holds two programs: the
regions as they were, and the same with their products merged. Partition chooses between those. A group
that the program's GPU would run apart is left as it is.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from jax.extend import core

from jax_cutlass.backends import heuristic
from jax_cutlass.backends.kernel import Kernel
from jax_cutlass.epilogue import operations
from jax_cutlass.ir import scopes, views
from jax_cutlass.ir.program import Program, Step, Value, enclose, has_effects, inline
from jax_cutlass.lowering import dispatch
from jax_cutlass.lowering.dispatch import Decision
from jax_cutlass.lowering.kernel_call import Call
from jax_cutlass.lowering.target import Target
from jax_cutlass.plan import tuning_file
from jax_cutlass.primitives import gain
from jax_cutlass.primitives.region import region_p
from jax_cutlass.primitives.variant import DENSE

Plan = tuple[Program, list[Decision]]
Partition = Callable[[Program, Target, Collection[int]], Plan]
Group = Sequence[Step]  # Regions that are merged together or not at all. The first names the region in their place.

# This is the only step of its region, and is never bound. Its parameters `apart` and `merged` are programs of regions.
_alternatives_p = core.Primitive("jax_cutlass_alternatives")


class Merge(NamedTuple):
    """A way to merge products."""

    # This takes the decisions for the merged products, and then those for the products apart.
    gains: Callable[[Sequence[Decision], Sequence[Decision]], bool]
    change: str  # This tells why a tuning entry for one of the products no longer applies.


class Grouper:
    """Replaces groups of regions, in the programs of one lowering."""

    def __init__(self, target: Callable[[], Target], partition: Partition, distinct: dict[Hashable, Program]) -> None:
        """Equal regions get one program from `distinct`."""
        self._target, self._partition, self._distinct = target, partition, distinct
        self._stays_apart = functools.cache(self._is_apart)

    def with_groups(
        self,
        program: Program,
        groups: Iterable[Group],
        merged: Callable[[Group, Sequence[Step]], Sequence[Step]],
        merge: Merge,
    ) -> Program:
        """Returns the program with one region in place of each group that can be brought together, and may gain.

        `merged` gives the other form of a group's regions and of the steps between them.
        """
        # A place that a step has left holds None, so that only the steps between a group's regions move.
        steps: list[Step | None] = list(program.steps)
        positions, readers = {step: index for index, step in enumerate(program.steps)}, program.readers()
        for group in groups:
            start, stop = min(map(positions.__getitem__, group)), max(map(positions.__getitem__, group)) + 1
            if not (parts := _around(group, list(filter(None, steps[start:stop])))):
                continue
            before, inside, after = parts
            read = Counter(value for step in inside for value in step.inputs)
            apart = enclose(inside, [x for step in inside for x in step.outputs if readers[x] > read[x]])
            both = self._both(apart, merged(group, inside), merge)
            if not self._stays_apart(both):
                region = Step(region_p, {"program": both, "reuse": ()}, apart.inputs, apart.outputs, group[0].origin)
                moved = [*before, region, *after]
                steps[start:stop] = [*moved, *[None] * (stop - start - len(moved))]
                positions.update(zip(moved, itertools.count(start)))
        return replace(program, steps=list(filter(None, steps)))

    def _both(self, apart: Program, steps: Sequence[Step], merge: Merge) -> Program:
        """Returns the program of a region that may run these steps in place of `apart`."""

        def shared(step: Step) -> Step:
            own = step.params["program"]
            return replace(step, params={**step.params, "program": self._distinct.setdefault(own.signature(), own)})

        merged = replace(apart, steps=[shared(x) if x.primitive is region_p else x for x in steps]).pruned()
        step = Step(_alternatives_p, {"apart": apart, "merged": merged, "merge": merge}, apart.inputs, apart.outputs)
        return self._distinct.setdefault((apart.signature(), merged.signature()), replace(apart, steps=[step]))

    def _is_apart(self, both: Program) -> bool:
        """Returns whether the target's GPU is known to run the regions apart. They then keep their own names."""
        target = self._target()
        if target.gpu is None:
            return False
        try:
            return _merged_plan(both, target, self._partition) is None
        except (dispatch.Unsupported, ValueError):  # The faulty region raises it again, with a traceback.
            return True


def has_alternatives(program: Program) -> bool:
    """Returns whether this is the program of a region that a `Grouper` made."""
    return any(step.primitive is _alternatives_p for step in program.steps)


def feeds_another(equation: core.JaxprEqn, decision: Decision) -> bool:
    """Returns whether the decision is for a product, such as LoRA's first, that leads to a region's merged ones."""
    return equation.primitive is region_p and has_alternatives(equation.params["program"]) and not _is_merged(decision)


def is_light(step: Step) -> bool:
    """Returns whether the step is a reshape, or is elementwise and neither splits nor joins the halves of a gate."""
    is_half = step.name in (operations.STACK, operations.UNSTACK)
    return views.is_reshape(step) or (operations.is_elementwise(step) and not is_half)


def inlined(region: Step) -> Program:
    """Returns a copy of the region's program that reads and makes the values of the program around it."""
    steps: list[Step] = []
    outer = dict(zip(inline(region.params["program"], region.inputs, steps), region.outputs))
    for step in steps:
        step.inputs, step.outputs = ([outer.get(x, x) for x in values] for values in (step.inputs, step.outputs))
    return Program(region.inputs, steps, region.outputs)


def with_steps(region: Step, steps: Sequence[Step]) -> Step:
    """Returns a region that first runs these steps of the program around it, and so needs none of their results."""
    offered = {region.inputs[index] for index in region.params["reuse"]}
    return region_of(enclose([*steps, *inlined(region).steps], region.outputs), offered, region)


def region_of(program: Program, offered: Collection[Value], like: Step) -> Step:
    """Returns a region that runs the program, and may overwrite those of its inputs that are `offered`."""
    reuse = tuple(index for index, value in enumerate(program.inputs) if value in offered)
    return Step(region_p, {"program": program, "reuse": reuse}, program.inputs, program.outputs, like.origin)


def _around(group: Collection[Step], steps: Sequence[Step]) -> tuple[list[Step], list[Step], list[Step]] | None:
    """Divides steps into those before a group of regions, the group with the steps between its regions, and the rest.

    Returns None unless all that lies between the regions is elementwise, and no effect would change its place.
    """
    program = Program((), steps, ())
    dependent = program.downstream(value for step in group for value in step.outputs)
    needed = set(program.returning([value for step in group for value in step.outputs]).steps)
    before, inside, after = list[Step](), list[Step](), list[Step]()
    for step in steps:
        waits = step in group or not dependent.isdisjoint(step.inputs)
        (before if not waits else inside if step in needed else after).append(step)
    is_movable = not any(map(has_effects, after)) and all(x in group or is_light(x) for x in inside)
    return (before, inside, after) if is_movable else None


def chosen(program: Program, target: Target, partition: Partition) -> Plan:
    """Partitions a region that has alternatives. Its products stay apart unless merging is estimated to gain."""
    return _merged_plan(program, target, partition) or _partitioned(program.steps[0].params["apart"], target, partition)


def _merged_plan(program: Program, target: Target, partition: Partition) -> Plan | None:
    """Returns the plan of a region's merged products, or None if they are better apart."""
    params = program.steps[0].params
    if not target.allows_rewrites:
        return None
    merged, merge = _partitioned(params["merged"], target, partition), params["merge"]
    new = [call for each in merged[1] if _is_merged(each) and (call := call_of(each))]
    if new and all(call.kernel.tuned for call in new):
        return merged
    apart = _partitioned(params["apart"], target, partition)
    if not merge.gains(merged[1], apart[1]):
        return None
    kept = {call.kernel.key for each in merged[1] if (call := call_of(each))}
    for kernel in (call.kernel for each in apart[1] if (call := call_of(each))):
        if kernel.tuned and kernel.key not in kept:
            tuning_file.warn_skipped(kernel.tuned.file, kernel.key, merge.change)
    return merged


def _is_merged(decision: Decision) -> bool:
    """Returns whether the decision's kernel is of another variant than the dense products that are kept apart."""
    call = call_of(decision)
    return call is not None and call.spec.variant != DENSE


def _partitioned(program: Program, target: Target, partition: Partition) -> Plan:
    """Partitions each region of a program on its own, just as if it were a site."""
    decisions: list[Decision] = []

    def planned(step: Step, steps: list[Step]) -> Sequence[Value] | None:
        if step.primitive is not region_p:
            return None
        with scopes.as_traced(step.params["program"].avals()):
            fused, own = partition(step.params["program"], target, step.params["reuse"])
        decisions.extend(own)
        return inline(fused, step.inputs, steps)

    return program.substituted(planned), decisions


def call_of(decision: Decision) -> Call | None:
    """Returns the kernel that was planned for a product, whether it runs or was declined."""
    step = decision.call or decision.declined
    return step.params["call"] if step else None


def untuned(call: Call) -> Kernel:
    """Returns the kernel that the call would have with no tuning entry, which is the one that the estimates know."""
    kernel = call.kernel
    return call.configured(heuristic.choose(kernel.posed, kernel.gpu)).kernel if kernel.tuned else kernel


def times(decision: Decision) -> gain.Times:
    """Returns the estimated times of a product with its epilogue. No tuning entry changes them."""
    call, product = call_of(decision), decision.products[0]
    assert call
    return gain.times(call.spec, untuned(call), product.params["spec"].extents(dispatch.sizes_of(product)))


def cycles(decision: Decision) -> float:
    """Returns the estimated time of a dense product with its epilogue, on a kernel or in XLA if that may be faster."""
    call, (ours, theirs, *_) = call_of(decision), times(decision)
    return min(ours, theirs) if call and call.may_use_xla else ours
