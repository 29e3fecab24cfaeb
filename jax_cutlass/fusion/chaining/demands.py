"""Finishes a chain, from its readers back: decides what its stages store, and which steps before it they run too."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Collection

from jax_cutlass.chains import steps
from jax_cutlass.chains.stages import AttentionStage, Chain, Outputs, Place, ProductStage
from jax_cutlass.fusion import scope
from jax_cutlass.fusion.chaining.builder import MAX_REDUCTIONS, NO_MOVES, Builder, Paths, is_deferrable, through
from jax_cutlass.fusion.chaining.memory import Region
from jax_cutlass.ir.program import Program, Step, Value

_XLA = math.inf  # This stands for the readers after the chain, among the numbers of stages.
_CHEAP = ("convert_element_type", "square", "integer_pow", "abs", "neg")
_MAX_ABSORBED, _MAX_WORK = 48, 25  # A stage runs so many steps from before the chain, each of so many instructions.
_MAX_PATHS = 16  # It computes an element of each at most so many times.


class Conflict(Exception):
    """Raised with the set of the arrays that a chain cannot update in place, or has no room to compute."""


class Demands:
    """Follows the demands for a builder's values. `needed` has the values that XLA reads after the chain."""

    def __init__(self, builder: Builder, needed: Collection[Value]) -> None:
        self._builder, self._facts = builder, builder.facts
        self._readers, self._in_memory = defaultdict[Value, set[float]](set), set[Value]()
        self._running, self._absorbed = dict[Step, set[float]](), Counter[float]()
        self._places, self._regions = dict[Value, Place](), dict[Value, Region]()
        self._rounded, self._tested, self._weights = set[Value](), set[Value](), list[Value]()
        self._paths = dict[Value, Paths]()
        self._pending, self._order = list[tuple[int, int, Value]](), 0
        for number, stage in enumerate(builder.stages):
            self._demand_for(stage, number)
        for value in filter(needed.__contains__, builder.ready):
            self._demand(value, {_XLA})
        while self._pending:
            self._visit(heapq.heappop(self._pending)[2])

    def _demand(self, value: Value, readers: Collection[float], in_memory: bool = False) -> None:
        if value not in self._readers:
            maker, self._order = self._facts.makers.get(value), self._order + 1
            heapq.heappush(self._pending, (-self._facts.positions[maker] if maker else 1, self._order, value))
        self._readers[value].update(readers)
        if in_memory:
            self._in_memory.add(value)

    def _demand_for(self, stage: ProductStage | AttentionStage, number: int) -> None:
        if isinstance(stage, AttentionStage):
            for value in stage.step.inputs:
                self._demand(value, {number}, in_memory=True)
            return
        for member in stage.members:
            weight, self._running[member.product.step] = member.product.weight, {number}
            self._weights += weight.fetched
            self._demand(member.product.left, {number})
            for value in (*weight.fetched, *weight.multipliers):
                self._demand(value, {number}, in_memory=True)
        for update in (x for outputs in (stage.aside, *(x.outputs for x in stage.members)) for x in outputs.updates):
            self._running[update.step] = {number}
            self._rounded.add(update.source)
            self._demand(update.step.outputs[0], (), in_memory=True)
            for value in (update.source, *update.indices):
                self._demand(value, {number})

    def _visit(self, value: Value) -> None:
        """Decides how a value reaches its readers, all of which are known by now."""
        builder, step, readers = self._builder, self._facts.makers.get(value), self._readers[value]
        if value in builder.memory.regions or (value not in builder.ready and not self._absorbs(step, value)):
            self._read_in_place(value)
            return
        assert step
        home = builder.homes.get(value)
        is_heavy = step in self._running or not steps.is_computable(step)
        if home is not None and readers - {home} and (is_heavy or value in self._in_memory or not _is_cheap(step)):
            self._places[value], readers = Place(value), {home}
            if outputs := self._outputs_for(value, home):
                outputs.stores.append(value)
        if value in self._places or len(readers) > 1 or value in self._tested:
            self._rounded.add(value)
        if is_heavy:
            return
        self._running[step] = readers
        if value in self._tested or steps.jumps(step):
            self._tested.update(step.inputs)
        elif value in self._rounded and steps.is_move(step):
            self._rounded.update(step.inputs)
        paths = through(step, NO_MOVES if value in self._places else self._paths.get(value, NO_MOVES))
        for source in step.inputs if readers - {_XLA} else ():
            self._paths[source] = paths.union(self._paths.get(source, ()))
        for source in step.inputs:
            self._demand(source, readers)

    def _outputs_for(self, value: Value, home: int) -> Outputs | None:
        stage = self._builder.stages[home]
        if isinstance(stage, AttentionStage):
            return None
        return self._builder.locals[value][0].outputs if value in self._builder.locals else stage.aside

    def _absorbs(self, step: Step | None, value: Value) -> bool:
        """Returns whether the stages that read a value from before the chain are to compute it themselves."""
        facts, readers = self._facts, self._readers[value] - {_XLA}
        if step is None or not readers or value in self._in_memory or facts.is_resident(value):
            return False
        if step not in facts.plain or not self._builder.may_compute(step):
            return False
        if any(self._absorbed[reader] >= _MAX_ABSORBED for reader in readers):
            return False
        # A step that more than one stage needs, such as the cosines of RoPE, runs once in XLA unless it is a view.
        is_view = steps.is_move(step) and step.name != "concatenate"
        is_private = len(readers) == 1 and all(self._running.get(x) == readers for x in facts.consumers[value])
        is_own = (
            is_private and value not in facts.returned and steps.work(step) <= _MAX_WORK and step.name != "concatenate"
        )
        is_own = is_own and len(self._paths.get(value, ())) <= _MAX_PATHS
        if not (is_view or (is_own and scope.choice_of(step.origin) and is_deferrable(step))):
            return False
        self._absorbed.update(readers)
        return True

    def _read_in_place(self, value: Value) -> None:
        is_number = value.constant is not None and not value.aval.ndim and value not in self._in_memory
        is_own = value in self._builder.memory.regions
        if is_own or (self._readers[value] - {_XLA} and not is_number):
            is_part = is_own or self._facts.is_resident(value)
            region = self._builder.memory.region(value) if is_part else Region(value, range(value.aval.size))
            self._regions[value], self._places[value] = region, Place(region.root, region.span.start)

    def chain(self) -> Chain:
        """Returns the chain, or raises a `Conflict`."""
        builder, places = self._builder, self._places
        outputs = [x for x in builder.ready if x in places and _XLA in self._readers[x]]
        self._check(outputs)
        inputs = list(dict.fromkeys(region.root for region in self._regions.values()))
        last_reads = {x: int(max(self._readers[x] - {_XLA}, default=0)) for x in places}
        homes = {value: home for value, home in builder.homes.items() if self._readers.get(value)}
        ownerships = {value: own.ownerships for value, (_, own) in builder.locals.items()}
        program, updated = Program(inputs, self._steps(inputs, outputs), outputs), list(builder.memory.writes)
        gpu, stages = self._facts.gpu, builder.stages
        return Chain(program, gpu, stages, places, homes, last_reads, ownerships, self._rounded, updated)

    def _check(self, outputs: Collection[Value]) -> None:
        memory, regions = self._builder.memory, self._regions
        reads = [(x, reader) for value, x in regions.items() for reader in self._readers[value] - {_XLA}]
        reads += [(regions[value], _XLA) for value in outputs if value in regions]
        # A weight is read before the earlier stages have ended.
        conflicts = memory.stale_roots(reads) | {regions[x].root for x in self._weights}.intersection(memory.writes)
        # XLA copies an array that is to be overwritten and still has readers, which only pays for all of it.
        for root, writes in memory.writes.items():
            targets = {memory.region(write.update.target).span for write in writes}
            returned = (len(regions[x].span) for x in outputs if x in regions and regions[x].root is root)
            if max([sum(map(len, targets)), *returned]) < root.aval.size:
                conflicts.add(root)
        taken = Counter[float]()
        for step in (x for x in self._running if x.name in steps.REDUCTIONS):
            taken.update(stages := self._running[step] - {_XLA})
            if any(taken[stage] > MAX_REDUCTIONS for stage in stages):
                conflicts.update(step.outputs)
        if conflicts:
            raise Conflict(conflicts)

    def _steps(self, inputs: Collection[Value], outputs: Collection[Value]) -> list[Step]:
        """Returns the steps that compute the outputs from the inputs, in the program's order."""
        found, seen, pending = set[Step](), {*inputs, *outputs}, list(outputs)
        while pending:
            if step := self._facts.makers.get(pending.pop()):
                found.add(step)
                pending += (value for value in step.inputs if value not in seen)
                seen.update(step.inputs)
        return sorted(found, key=self._facts.positions.__getitem__)


def _is_cheap(step: Step) -> bool:
    """Returns whether a reader had better load the step's input, and compute the result itself."""
    if len(step.inputs) != 1 or not (steps.is_move(step) or step.name in _CHEAP):
        return False
    source, result = (value.aval.size * value.aval.dtype.itemsize for value in (*step.inputs, *step.outputs))
    return bool(source <= result)
