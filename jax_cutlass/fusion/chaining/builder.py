"""Grows one chain step by step, and decides which stage is the first that can compute each of its values.

A value is *local* if one tile of one product has all the sums that each of its elements needs, and that product's
epilogue then computes it. Any other is *deferred* to the first later stage that reads it, whose blocks each compute
what they need of it.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

from jax_cutlass.attention.dispatch import plan as plan_attention
from jax_cutlass.attention.primitives import forward_p
from jax_cutlass.chains import steps
from jax_cutlass.chains.kernels.buffers import bytes_of
from jax_cutlass.chains.stages import AttentionStage, Member, ProductStage, Stage
from jax_cutlass.chains.updates import Update, update_of
from jax_cutlass.chains.weights import may_be_thin, thin_product
from jax_cutlass.fusion import scope
from jax_cutlass.fusion.chaining import owners
from jax_cutlass.fusion.chaining.facts import SMALL, Facts
from jax_cutlass.fusion.chaining.memory import Memory, offset_of
from jax_cutlass.ir.program import Step, Value
from jax_cutlass.lowering.target import Target
from jax_cutlass.plan.layout import TMA_ALIGNMENT

_MAX_MEMBERS = 4
_MAX_GROWTH = 4  # An epilogue's value has at most so many times the elements of its product.
# Every block takes all of a deferred reduction, which must therefore be small.
_MAX_REDUCED, _MAX_TOTALS = 2**18, 512
MAX_REDUCTIONS = 16  # Each of a stage's keeps its results in shared memory.
_MAX_WORK = 2**21  # Where a left operand takes more instructions, XLA had better compute it once for all blocks.
_MIN_TERMS = 8  # A warp takes each reduction, so a shorter one would waste it.

# These are sequences of moves. A source is computed anew for each one that leads to it, at an index of its own.
Paths = frozenset[tuple[Step, ...]]
NO_MOVES: Paths = frozenset([()])


def through(step: Step, paths: Paths) -> Paths:
    """Returns the paths on one side of a step, given those on the other. A reduction is a pass of its own."""
    if step.name in steps.REDUCTIONS:
        return NO_MOVES
    is_moving = steps.is_move(step) and not steps.keeps_order(step)
    return frozenset((*path, step) for path in paths) if is_moving else paths


class Depth(NamedTuple):
    """Bounds the code for one element of a value."""

    steps: int = 0
    copies: int = 1  # Each part of a concatenation has its sources computed at an index of its own.
    reductions: int = 0
    paths: Paths = NO_MOVES

    def after(self, step: Step, others: Iterable["Depth"]) -> "Depth | None":
        """Returns the depth of the step's result, or None if that is too great."""
        length, copies, reductions, paths = zip(self, *others)
        joined = sum(copies[1:]) if step.name == "concatenate" else 0
        nested, moved = max(reductions) + (step.name in steps.REDUCTIONS), through(step, NO_MOVES.union(*paths))
        found = Depth(max(length) + 1, max(joined, *copies), nested, moved)
        return found if found.steps <= 64 and found.copies <= 8 and nested <= 4 and len(moved) <= 128 else None


def is_deferrable(step: Step) -> bool:
    """Returns whether any block can compute the step's result from values in memory."""
    if step.name in steps.REDUCTIONS:
        is_small = step.inputs[0].aval.size <= _MAX_REDUCED and step.outputs[0].aval.size <= _MAX_TOTALS
        return is_small and steps.terms_of(step) >= _MIN_TERMS
    return bool(step.outputs[0].aval.size <= SMALL)


def is_heavy(step: Step) -> bool:
    """Returns whether the step may be a stage, or a part of one."""
    return step.primitive is forward_p or may_be_thin(step)


class Builder:
    """A chain that is being built. `ready` maps each of its values to the last stage that the value depends on."""

    def __init__(self, facts: Facts, barred: Collection[Value]) -> None:
        """The chain must neither update the arrays in `barred` in place, nor compute them."""
        self.facts, self.barred, self.memory = facts, barred, Memory(facts.makers, facts.constants)
        self.stages, self.ready, self.homes = list[Stage](), dict[Value, int](), dict[Value, int]()
        self.locals: dict[Value, tuple[Member, owners.Owners]] = {}
        self._depths, self._open = dict[Value, Depth](), dict[object, int]()
        self._reductions = Counter[int]()  # This counts those that follow each stage.

    def add(self, step: Step) -> bool:
        """Takes in a heavy step, or one that reads a value of the chain. Returns whether it could."""
        if step not in self.facts.plain:
            return False
        if step.inputs and step.inputs[0] in self.memory.regions and offset_of(step) is not None:
            self.memory.regions[step.outputs[0]] = self.memory.region(step.outputs[0])
            self.ready[step.outputs[0]] = self.ready[step.inputs[0]]
            return True
        if step.name == "concatenate" and self.memory.joins(step):
            self.ready[step.outputs[0]] = self._latest(step.inputs)
            return True
        if update := update_of(step):
            return self._add_update(update)
        if not scope.choice_of(step.origin):
            return False
        if step.primitive is forward_p:
            return self._add_attention(step)
        return self._add_product(step) if may_be_thin(step) else self._add_light(step)

    def _latest(self, values: Iterable[Value]) -> int:
        return max((self.ready.get(value, -1) for value in values), default=-1)

    def _is_aligned(self, value: Value) -> bool:
        return bytes_of(value, 2 * self.memory.region(value).span.start) % (2 * TMA_ALIGNMENT) == 0

    def _add_product(self, step: Step) -> bool:
        if not (product := thin_product(step, self.facts.makers)) or not self.facts.may_hold(product.left):
            return False
        fetched, multipliers = product.weight.fetched, product.weight.multipliers
        if not all(self.facts.is_resident(x) and x not in self.ready and self._is_aligned(x) for x in fetched):
            return False
        if self._latest(multipliers) >= 0 or not all(map(self.facts.may_hold, multipliers)):
            return False
        if self._work_for(product.left, set()) > _MAX_WORK:
            return False
        number = self._open.get(product.kernel_key, -1)
        stage = self.stages[number] if number >= 0 else None
        if not isinstance(stage, ProductStage) or len(stage.members) == _MAX_MEMBERS:
            stage, number = ProductStage(), len(self.stages)
        own = owners.Owners.of(product)
        if not (widths := stage.widths.intersection(own.ownerships)):
            return False
        if not stage.members:
            self.stages.append(stage)
        stage.members.append(Member(product))
        stage.widths, self._open[product.kernel_key], (result,) = widths, number, step.outputs
        self.ready[result], self.homes[result], self.locals[result] = number, number, (stage.members[-1], own)
        self._house(product.left, number)
        return True

    def _work_for(self, value: Value, seen: set[Value]) -> int:
        """Returns about how many instructions a block takes for the sources of a value that no stage computes yet."""
        if value in seen or value not in self.ready or value in self.homes or value in self.memory.regions:
            return 0
        seen.add(value)
        step = self.facts.makers[value]
        own = steps.work(step) * max(x.aval.size for x in (value, *step.inputs))
        return int(own) + sum(self._work_for(source, seen) for source in step.inputs)

    def _add_attention(self, step: Step) -> bool:
        inputs, outputs = ([value.aval for value in values] for values in (step.inputs, step.outputs))
        program, _ = plan_attention(forward_p, inputs, outputs, step.params["work"], Target(self.facts.gpu))
        planned = program.steps[0].params["planned"]
        if not (planned and planned.suits_chain()):
            return False
        stored = [x for x in step.inputs if x not in self.ready or x in self.memory.regions]
        if not all(self.facts.may_hold(x) and (x.aval.size == 1 or self._is_aligned(x)) for x in stored):
            return False
        if homeless := [x for x in step.inputs if x not in stored and x not in self.homes]:
            number = self._stage_alone(self._latest(homeless))
            for value in homeless:
                self._house(value, number)
        for result in step.outputs:
            self.ready[result] = self.homes[result] = len(self.stages)
        self.stages.append(AttentionStage(step, planned))
        return True

    def _stage_alone(self, after: int) -> int:
        """Returns the number of a last stage with no product, which follows the given one."""
        last = self.stages[-1]
        if not isinstance(last, ProductStage) or last.members or after == len(self.stages) - 1:
            self.stages.append(ProductStage())
        return len(self.stages) - 1

    def _add_update(self, update: Update) -> bool:
        source, (result,), read = update.source, update.step.outputs, [update.source, *update.indices]
        if not self.facts.is_resident(update.target) or self.memory.region(update.target).root in self.barred:
            return False
        if update.target in self.ready and update.target not in self.memory.regions:
            return False
        if source in self.memory.regions and self._latest(update.indices) < 0 and self.memory.puts_back(update):
            self.ready[result] = self._latest([source, update.target])
            return True
        if not (
            scope.choice_of(update.step.origin) and all(steps.is_readable(x) and x.aval.size <= SMALL for x in read)
        ):
            return False
        after = max([self._latest(update.indices), *(x.stage for x in self.memory.written_part(update).writes)])
        if source in self.locals and after < (number := self.ready[source]):
            self.locals[source][0].outputs.updates.append(update)
        else:
            stage = self.stages[number := self._stage_alone(max(after, self._latest([source])))]
            assert isinstance(stage, ProductStage)
            stage.aside.updates.append(update)
        for value in read:
            self._house(value, number)
        self.memory.add_write(update, number)
        self.ready[result] = max(number, self._latest([update.target]))
        return True

    def may_compute(self, step: Step) -> bool:
        is_allowed = steps.is_computable(step) and step.outputs[0] not in self.barred
        return is_allowed and all(map(self.facts.may_hold, step.inputs))

    def _add_light(self, step: Step) -> bool:
        if not self.may_compute(step):
            return False
        (result,), latest = step.outputs, self._latest(step.inputs)
        unstored = (x for x in step.inputs if self.homes.get(x, latest) == latest)
        if not (depth := Depth().after(step, (self._depths.get(value, Depth()) for value in unstored))):
            return False
        self._reductions[latest] += step.name in steps.REDUCTIONS
        if self._reductions[latest] > MAX_REDUCTIONS and step.name in steps.REDUCTIONS:
            return False
        if not (self._add_local(step, latest) or is_deferrable(step)):
            return False
        self.ready[result], self._depths[result] = latest, depth
        return True

    def _add_local(self, step: Step, number: int) -> bool:
        """Gives the step to the epilogue of the product that it follows, if that can compute it."""
        newest = [self.locals.get(x) if self.ready.get(x) == number else None for x in step.inputs]
        if any(own is None and self.ready.get(x) == number for x, own in zip(step.inputs, newest)):
            return False
        (result,), (member, *others), stage = step.outputs, {each[0] for each in newest if each}, self.stages[number]
        assert isinstance(stage, ProductStage)
        if others or result.aval.size > _MAX_GROWTH * member.product.step.outputs[0].aval.size:
            return False
        if step.name in steps.REDUCTIONS and steps.terms_of(step) < 4 * _MIN_TERMS:
            return False
        own = owners.after(step, [each and each[1] for each in newest])
        if not (own and (widths := stage.widths.intersection(own.ownerships))):
            return False
        stage.widths, self.homes[result], self.locals[result] = widths, number, (member, own)
        for value in step.inputs:
            self._house(value, number)
        return True

    def _house(self, value: Value, number: int) -> None:
        """Makes this stage the home of a deferred value and of its deferred sources, unless theirs is earlier."""
        is_deferred = value in self.ready and value not in self.memory.regions
        if is_deferred and self.homes.get(value, number + 1) > number:
            self.homes[value] = number
            for source in self.facts.makers[value].inputs:
                self._house(source, number)
