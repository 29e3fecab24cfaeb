"""Lets one kernel compute a sum of products that have a region each, where that is estimated to be faster."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jax_cutlass.backends import cost
from jax_cutlass.epilogue import operations
from jax_cutlass.fusion import alternatives
from jax_cutlass.fusion.alternatives import call_of, inlined, is_light, region_of
from jax_cutlass.fusion.waiting import Waiting
from jax_cutlass.ir import views
from jax_cutlass.ir.program import Program, Step, Value, enclose
from jax_cutlass.lowering.dispatch import Decision
from jax_cutlass.primitives import gain
from jax_cutlass.primitives.product import product_p
from jax_cutlass.primitives.region import region_p
from jax_cutlass.variants.summed import rewrite
from jax_cutlass.variants.summed.variant import Summed

_Pair = tuple[rewrite.Matrices, rewrite.Matrices]
_Pairing = Callable[[rewrite.Matrices, rewrite.Matrices], _Pair | None]


def with_alternatives(program: Program, grouper: alternatives.Grouper) -> Program:
    """Returns the program with one region in place of the final regions of each sum that one kernel could compute."""
    merger, regions = _Merger(program), [step for step in program.steps if step.primitive is region_p]
    for step in regions:
        merger.merge_into(step, rewrite.with_short)
    # A group is merged whole or not at all, so a doubtful sum of long products must not join that of a short one.
    merger.settled.update(merger.groups)
    for step in regions:
        merger.merge_into(step, rewrite.with_long)
    if not merger.groups:
        return program
    merge = alternatives.Merge(_gains, "fuse now sums it and another product in one kernel")
    return grouper.with_groups(program, dict.fromkeys(merger.groups.values()), merger.merged, merge)


class _Source(NamedTuple):
    """A result of an earlier region that only one later region reads, through these reshapes."""

    region: Step
    value: Value
    reshapes: tuple[Step, ...]


class _Merger:
    """Moves products into the later regions that add them up, and records which regions that changes."""

    def __init__(self, program: Program) -> None:
        self.makers, self.readers = program.makers(), program.readers()
        self.uses = self.readers.copy()  # This follows the changes, since a gate's halves can part ways.
        self.changed: dict[Step, Step] = {}  # What has become of each region. One with no results is dead.
        # The regions that change together. The first is one that had a long product.
        self.groups: dict[Step, tuple[Step, ...]] = {}
        self.settled: set[Step] = set()  # These regions change no more.
        self.waiting = Waiting(program)

    def merge_into(self, target: Step, pairing: _Pairing) -> None:
        """Merges the products that only this region reads, each with one of its own or else with each other."""
        while True:
            sources = list(filter(None, map(self._source, self._current(target).inputs)))
            choices = (chosen for count in (1, 2) for chosen in itertools.combinations(sources, count))
            if not any(self._merge(chosen, target, pairing) for chosen in choices):
                return

    def _current(self, region: Step) -> Step:
        return self.changed.get(region, region)

    def _source(self, value: Value) -> _Source | None:
        reshapes: tuple[Step, ...] = ()
        while self.uses[value] == 1 and (maker := self.makers.get(value)):
            if not views.is_reshape(maker):
                return _Source(maker, value, reshapes) if maker.primitive is region_p else None
            reshapes, value = (maker, *reshapes), maker.inputs[0]
        return None

    def _merge(self, sources: Sequence[_Source], target: Step, pairing: _Pairing) -> bool:
        """Moves the product behind each source into the target, if two are then merged. Returns whether they are."""
        regions = [*(source.region for source in sources), target]
        current = list(map(self._current, regions))
        has_pair = self.settled.isdisjoint(regions) and any(
            _pairs(pairing, *(x.params["program"] for x in current[:2]))
        )
        if not (has_pair and len({*regions}) == len(regions) and _can_merge(current)):
            return False
        *wholes, own = map(inlined, current)
        moved = [whole.returning([source.value]) for whole, source in zip(wholes, sources)]
        kept = [whole.returning([x for x in whole.outputs if x is not y.value]) for whole, y in zip(wholes, sources)]
        for part, rest in zip(moved, kept):
            products = [step for step in part.steps if step.primitive is product_p]
            if len(products) != 1 or products[0] in rest.steps:
                return False
        earlier = [step for part, source in zip(moved, sources) for step in (*part.steps, *source.reshapes)]
        together = enclose([*earlier, *own.steps], own.outputs)
        for long, short in _pairs(pairing, *[*moved, own][:2]):
            if pairing is rewrite.with_long and self._holds_more(long, short, together.makers()):
                continue
            is_rounded = any(map(self._is_rounded, short.operands))
            if merged := rewrite.merged(together, long, short, is_rounded, self.makers):
                offered = {step.inputs[index] for step in current for index in step.params["reuse"]}
                programs = [*kept, enclose(merged.steps, merged.outputs)]
                self.changed.update({x: region_of(program, offered, x) for x, program in zip(regions, programs)})
                self.uses.subtract(value for step in current for value in step.inputs)
                self.uses.update(value for program in programs for value in program.inputs)
                regions.insert(0, regions[0 if long.step in moved[0].steps else 1])
                group = tuple(dict.fromkeys(x for step in regions for x in self.groups.get(step, (step,))))
                self.groups.update(dict.fromkeys(group, group))
                return True
        return False

    def _holds_more(self, one: rewrite.Matrices, other: rewrite.Matrices, inner: Mapping[Value, Step]) -> bool:
        """Returns whether the operands that would wait for the last product take more memory than a partial sum.

        Those that are in memory by then anyway are not counted. They are the program's inputs, what a derivative keeps
        of their copies, and the arrays that come after the same product as the last operand, if those are made together
        or other products read them too.
        """
        waiting = self.waiting

        def is_held(array: Value) -> bool:
            if not waiting.is_made(array):
                return array in inner
            if waiting.ready(array) == -1:
                return not (waiting.is_made_with_others(array) or waiting.is_kept(array))
            return waiting.ready(array) != last or not (waiting.is_made_with_others(array) or waiting.is_shared(array))

        terms = [[waiting.array(x, inner) for x in term.operands] for term in (*one.terms, *other.terms)]
        last = max(waiting.ready(x) for operands in terms for x in operands)
        held = sorted((max(map(waiting.ready, each)), sum(x.aval.size for x in each if is_held(x))) for each in terms)
        return sum(size for _, size in held[:-1]) > one.m * one.n

    def _is_rounded(self, value: Value) -> bool:
        """Returns whether the value is a product's result, perhaps reshaped, converted or scaled."""
        while (maker := self.makers.get(value)) and maker.primitive not in (region_p, product_p):
            arrays = [x for x in maker.inputs if x.aval.ndim]
            if len(arrays) != 1 or maker.name not in ("reshape", "convert_element_type", "mul", "div"):
                return False
            (value,) = arrays
        return maker is not None

    def merged(self, _: alternatives.Group, steps: Sequence[Step]) -> list[Step]:
        """Returns the steps with what has become of each region among them."""
        return list(map(self._current, steps))


def _pairs(pairing: _Pairing, earlier: Program, later: Program) -> Iterator[_Pair]:
    """Yields each two products, one from either program, that could share a kernel. The longer comes first."""
    products = (list(filter(None, map(rewrite.as_matrices, each.steps))) for each in (earlier, later))
    return filter(None, itertools.starmap(pairing, itertools.product(*products)))


def _can_merge(regions: Sequence[Step]) -> bool:
    """Returns whether the regions have one context and no mesh, and hold only products with plain epilogues.

    That leaves out quantized operands, and a weight that holds both halves of a gate.
    """
    programs: list[Program] = [step.params["program"] for step in regions]
    steps = [step for program in programs for step in program.steps if step.primitive is not product_p]
    is_plain = all(is_light(step) or step.name in operations.REDUCTIONS for step in steps)
    has_mesh = any(not aval.sharding.mesh.empty for program in programs for aval in program.avals())
    return is_plain and not has_mesh and len({step.origin and step.origin.ctx for step in regions}) == 1


def _gains(merged: Sequence[Decision], apart: Sequence[Decision]) -> bool:
    """Returns whether the merged products are estimated to be faster, and leave no more of their epilogues to XLA."""
    if not all(map(call_of, (*merged, *apart))):
        return False
    if sum(len(x.unfused) for x in merged) > sum(len(x.unfused) for x in apart):
        return False
    return sum(map(_cycles, merged)) * gain.LEAST_GAIN <= sum(map(_cycles, apart))


def _cycles(decision: Decision) -> float:
    """Returns the estimated time of a product with its epilogue. No tuning entry changes it."""
    call = call_of(decision)
    if not (call and isinstance(variant := call.spec.variant, Summed)):
        return alternatives.cycles(decision)
    return alternatives.times(decision).ours + sum(cost.copying(size, call.kernel.gpu) for size in variant.passes)
