"""Chooses the sums that a convolution's kernel takes, and the steps that it runs for them.

The kernel goes on to the last array through which everything passes, its waist, and writes that. In a derivative, this
is the cotangent times the activation's derivative, whose factors the kernel computes again from the norm's input. Each
sum's terms follow from the waist as it is written, so the sums and XLA's pass over the elements see the same values.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp

from jax_cutlass.epilogue import operations
from jax_cutlass.fusion import definitions
from jax_cutlass.fusion.absorbing import is_square, upstream
from jax_cutlass.fusion.idioms.steps import is_typed_whole
from jax_cutlass.fusion.pixel_sums.frames import Frame
from jax_cutlass.fusion.pixel_sums.reading import (
    REACH,
    Small,
    feeds_back,
    is_float_sum,
    is_in_memory,
    only_reshapes,
    origin_of,
    small_of,
)
from jax_cutlass.fusion.stages import Stage
from jax_cutlass.fusion.surroundings import Surroundings, item_bytes
from jax_cutlass.ir import views
from jax_cutlass.ir.program import Program, Step, Value
from jax_cutlass.lowering.dispatch import sizes_of

_MAX_LOADS = 3  # The staging of more arrays would leave the main loop too few stages.
# XLA's copy of one of these steps is at most a rounding away from the kernel's.
_CONTINUOUS = ("add", "add_any", "sub", "mul", "div", "neg", "square", "integer_pow")
_AVERAGING = ("div", "mul", "convert_element_type", "reduce_sum", "psum", "reshape", "squeeze", "broadcast_in_dim")


class Sum(NamedTuple):
    """A sum of `term`, or with a `centre` of its distances from that, which may be `squared`."""

    step: Step
    term: Value
    centre: Small | None = None
    squared: bool = False


@dataclass(frozen=True)
class Choice:
    """What a region takes on."""

    steps: Sequence[Step]  # The kernel runs these, each after those that it reads.
    moved: Collection[Step]  # XLA no longer runs these.
    waist: Sequence[Value]  # The kernel writes these in place of its full-size results.
    held: Sequence[Value]  # These are those results.
    smalls: Mapping[tuple[Step, Value], Small]  # This gives each operand that a step broadcasts.
    sums: Sequence[Sum]
    axes: tuple[int, ...]  # The kernel sums over these axes of the frame, and XLA over any others.


def chosen(around: Surroundings, region: Step, product: Step, frame: Frame) -> Choice | None:
    """Returns what the region is to take on, or None unless that spares XLA a pass."""
    chooser = _Chooser(around, region, frame)
    results = _held_results(region, product)
    steps, sums = chooser.downstream(results)
    if not any(feeds_back(around, each.step) for each in sums) or not chooser.are_all_taken(steps, results, sums):
        return None
    needed = upstream([each.term for each in sums], around.makers, set(steps).__contains__)
    steps = [step for step in steps if step in needed]
    waist, count = _waist(around, results, steps)
    again = chooser.repeated(steps, results)
    if again is None or not chooser.has_one_definition(steps[:count], steps[count:], again):
        return None
    smalls = {(step, x): small for step in (*again, *steps) for x in step.inputs if (small := chooser.small(step, x))}
    vectors = [*smalls.values(), *(each.centre for each in sums if each.centre)]
    is_shared = all(frame.images.isdisjoint(frame.touched(x.within, x.shape)) for x in vectors)
    totals = (frame.covered(x.step.inputs[0].aval.shape, x.step.params["axes"]) for x in sums)
    axes = frame.summed(is_shared and all(frame.images <= covered for covered in totals))
    spec = product.params["spec"]
    if spec.variant.why_unreduced(spec, sizes_of(product), tuple(spec.out[axis] for axis in axes)):
        return None
    return Choice([*again, *steps], set(steps[:count]), waist, results, smalls, sums, axes)


def _held_results(region: Step, product: Step) -> list[Value]:
    """Returns the results of the region that its kernel holds element by element, in the order of the product's."""
    program: Program = region.params["program"]
    dependent = program.downstream(product.outputs)
    epilogue = Stage([product], [x for x in program.steps if not dependent.isdisjoint(x.inputs)]).epilogue()
    if epilogue.refused:
        return []
    labels = views.labels_of(epilogue.axes[product.outputs[0]])
    pairs = zip(region.outputs, program.outputs)
    return [outer for outer, x in pairs if x in epilogue.axes and views.labels_of(epilogue.axes[x]) == labels]


def _waist(around: Surroundings, results: Sequence[Value], steps: Sequence[Step]) -> tuple[list[Value], int]:
    """Returns the last values that everything passes through and that are no larger, and the count of steps to them."""
    waiting = {value: around.uses(value) for value in results}
    found = list(results), 0
    for count, step in enumerate(steps, 1):
        for value in waiting.keys() & step.inputs:
            waiting[value] -= 1
        waiting = {x: uses for x, uses in waiting.items() if uses} | {x: around.uses(x) for x in step.outputs}
        if len(waiting) <= len(results) and item_bytes(waiting) <= item_bytes(results):
            found = list(waiting), count
    return found


@dataclass(frozen=True)
class _Chooser:
    """Follows the steps around one region."""

    around: Surroundings
    region: Step
    frame: Frame

    def downstream(self, results: Sequence[Value]) -> tuple[list[Step], list[Sum]]:
        """Returns the steps that need only the results and what precedes the region, and the sums of their values."""
        around, steps, held = self.around, list[Step](), list(results)
        for value in held:
            for step in around.consumers[value]:
                is_new = step not in steps and len(held) < REACH and self._can_run(step)
                if is_new and all(x in held or self._precedes(self._unshaped(x)) for x in step.inputs):
                    steps.append(step)
                    held += step.outputs
        sums = [Sum(step, value) for value in held for step in around.consumers[value] if self._sums_pixels(step)]
        centred = (x for value in held for step in around.consumers[value] for x in self._centred(step, value, sums))
        taken = {each.step for each in sums}
        sums += [each for each in centred if each.step not in taken]
        return sorted(steps, key=around.positions.__getitem__), sums

    def are_all_taken(self, steps: Sequence[Step], results: Sequence[Value], sums: Sequence[Sum]) -> bool:
        """Returns whether XLA is left no reduction of these values, for which it would make its pass anyway."""
        held, taken = [*results, *(step.outputs[0] for step in steps)], {each.step for each in sums}
        readers = (step for value in held for step in self.around.consumers[value])
        return all(step in taken for step in readers if step.name in operations.REDUCTIONS)

    def repeated(self, steps: Sequence[Step], results: Sequence[Value]) -> list[Step] | None:
        """Returns the earlier steps that give these their operands from arrays in memory, or None if there are none."""
        around, held = self.around, {*results, *(step.outputs[0] for step in steps)}
        found, loads = list(steps), set[Value]()
        for step in found:
            for value in (x for x in step.inputs if x not in held and not self.small(step, x)):
                if value.aval.shape != step.outputs[0].aval.shape and not only_reshapes(step):
                    return None
                maker = around.makers.get(value)
                if is_in_memory(around, value) and self._precedes(value):
                    loads.add(value)
                elif maker is None or not self._can_run(maker) or len(found) >= 2 * REACH:
                    return None
                elif maker not in found:
                    found.append(maker)
        return sorted(found[len(steps) :], key=around.positions.__getitem__) if len(loads) <= _MAX_LOADS else None

    def has_one_definition(self, moved: Sequence[Step], summed: Sequence[Step], again: Sequence[Step]) -> bool:
        """Returns whether no comparison can see both the kernel's copy of a value and XLA's.

        A value that is computed `again` may only be a factor or a mask on the way to the waist. A mask must then be
        the kernel's alone, and compare with a constant. The terms of the sums must have no jumps.
        """
        around, own = self.around, set(again)
        copies = {step.outputs[0] for step in again}
        if not all(definitions.hides(step, x, around) for step in moved for x in step.inputs if x in copies):
            return False
        for step in (step for step in again if step.outputs[0].aval.dtype == bool):
            (mask,), compared = step.outputs, [x for x in step.inputs if x.aval.dtype != bool]
            if sum(not self._is_constant(step, x) for x in compared) > 1:
                return False
            if mask in around.returned or not own.union(moved).issuperset(around.consumers[mask]):
                return False
        behind = upstream((x for step in summed for x in step.inputs), around.makers, own.__contains__)
        return all(x.name in _CONTINUOUS or only_reshapes(x) or operations.widens(x) for x in (*summed, *behind))

    def small(self, step: Step, value: Value) -> Small | None:
        """Returns the array that the step broadcasts as this operand, if all pixels of an image share its entries."""
        shape = value.aval.shape if only_reshapes(step) else step.outputs[0].aval.shape
        small = small_of(self.around, value, shape)
        if self.frame.touched(shape, small.shape) & self.frame.pixels:
            return None
        # A reshape is repeated with its operand's shape, which only a single number does not depend on.
        return None if only_reshapes(step) and small.source.aval.size > 1 else small

    def _is_constant(self, step: Step, value: Value) -> bool:
        return (small := self.small(step, value)) is not None and small.source.constant is not None

    def _precedes(self, value: Value) -> bool:
        maker = self.around.makers.get(value)
        return maker is None or self.around.positions[maker] < self.around.positions[self.region]

    def _unshaped(self, value: Value) -> Value:
        """Returns the full-size array of which the value is a reshape, or else the value."""
        step = self.around.makers.get(value)
        return step.inputs[0] if step and only_reshapes(step) and self._can_run(step) else value

    def _can_run(self, step: Step) -> bool:
        """Returns whether the step computes each element of the frame from those in the same place."""
        if step not in self.around.fused or not is_typed_whole(step):
            return False
        is_plain = only_reshapes(step) or operations.refusal(step) is None
        return is_plain and self.frame.pieces(step.outputs[0].aval.shape) is not None

    def _sums_pixels(self, step: Step) -> bool:
        if not is_float_sum(self.around, step):
            return False
        return self.frame.pixels <= self.frame.covered(step.inputs[0].aval.shape, step.params["axes"])

    def _centred(self, step: Step, value: Value, plain: Sequence[Sum]) -> Iterable[Sum]:
        """Yields the sums of the step's result and of its squares, if it subtracts a mean that one of `plain` gives."""
        around = self.around
        if step.name != "sub" or step.inputs[0] is not value or value.aval.dtype != jnp.float32:
            return
        if not self._can_run(step) or (centre := self.small(step, step.inputs[1])) is None:
            return
        # The moments of an infinite value are NaN, which is right only about a centre that is infinite too.
        size = value.aval.size
        before = upstream(
            [centre.source], around.makers, lambda x: x.name in _AVERAGING and x.outputs[0].aval.size < size
        )
        if not any(x.step in before and origin_of(around, x.term) is origin_of(around, value) for x in plain):
            return
        for reader in self._readers(step.outputs[0]):
            if self._sums_pixels(reader):
                # This sum is the mean's own error, which a difference of sums loses. Rounding to 16 bits loses more.
                if origin_of(around, value).aval.dtype.name in operations.NARROW_FLOATS:
                    yield Sum(reader, value, centre)
            elif is_square(reader) and self._can_run(reader):
                totals = filter(self._sums_pixels, self._readers(reader.outputs[0]))
                yield from (Sum(total, value, centre, squared=True) for total in totals)

    def _readers(self, value: Value) -> Iterable[Step]:
        """Yields the steps that read the value, in its own shape or another."""
        for step in self.around.consumers[value]:
            yield from self._readers(step.outputs[0]) if only_reshapes(step) and self._can_run(step) else [step]
