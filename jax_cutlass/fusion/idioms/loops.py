"""Runs a product before a loop of layers, where that frees its operands for the whole of the loop.

The gradient of a language model's head is such a product. Only the optimizer reads it, so XLA's scheduler may put it
after the layers' backward loop, and keep the cotangent of the logits until then. XLA has no choice if the product's
epilogue adds the gradient of a tied embedding. A barrier ends that epilogue, and makes the loop wait for the product.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

from jax import lax
from jax.extend import core

from jax_cutlass.fusion.absorbing import upstream
from jax_cutlass.fusion.buffers import LOOPS
from jax_cutlass.fusion.idioms.steps import is_product, is_typed_whole, passes_elements
from jax_cutlass.ir import views
from jax_cutlass.ir.program import DOTS, PRODUCTS, Program, Step, Value, has_effects, holds
from jax_cutlass.lowering.target import Target


def with_products_before_loops(program: Program, target: Callable[[], Target]) -> Program:
    """Returns the program with a barrier before each loop that is to wait for some products."""
    if not any(map(_is_loop_of_products, program.steps)):
        return program
    ordered = _with_late_loops(program)
    uses, steps, recent = _Uses(ordered), list[Step](), list[Step]()
    for step in ordered.steps:
        if not _is_loop_of_products(step):
            recent.append(step)
            continue
        results, freed = uses.worth_waiting_for(recent, step)
        # On a mesh the sizes are not a device's, and the loop would also wait for the collective that sums a gradient.
        is_tied = results and target().gpu and not target().partitioned
        steps += _tied(recent, step, results, freed) if is_tied else [*recent, step]
        recent = []
    steps += recent
    return replace(program, steps=steps) if len(steps) > len(program.steps) else program


def _with_late_loops(program: Program) -> Program:
    """Returns the program with each loop after the steps, up to the next loop, that need not wait for it."""
    steps, late, waiting = list[Step](), list[Step](), set[Value]()
    for step in program.steps:
        if _is_loop_of_products(step):
            steps += late
            late, waiting = [step], set(step.outputs)
        elif late and (has_effects(step) or not waiting.isdisjoint(step.inputs)):
            late.append(step)
            waiting.update(step.outputs)
        else:
            steps.append(step)
    return replace(program, steps=steps + late)


def _is_loop_of_products(step: Step) -> bool:
    return step.name in LOOPS and is_typed_whole(step) and holds(core.jaxprs_in_params(step.params), DOTS + PRODUCTS)


def _bytes(values: Iterable[Value]) -> int:
    return sum(value.aval.size * value.aval.dtype.itemsize for value in values)


class _Uses:
    """Tells until when a program needs each of its arrays."""

    def __init__(self, program: Program) -> None:
        self.positions = {step: index for index, step in enumerate(program.steps)}
        self.consumers, self.readers = program.consumers(), program.readers()
        self.sources: dict[Value, Value] = {}  # This maps each view or reshape to the array that holds its elements.
        self.last_reads: dict[Value, int] = {}
        for step, index in self.positions.items():
            self.last_reads.update(dict.fromkeys(self.arrays(step.inputs), index))
            if views.is_view(step) or views.is_reshape(step):
                (self.sources[step.outputs[0]],) = self.arrays(step.inputs[:1])
        self.last_reads.update(dict.fromkeys(self.arrays(program.outputs), len(program.steps)))

    def arrays(self, values: Iterable[Value]) -> set[Value]:
        return {self.sources.get(value, value) for value in values}

    def worth_waiting_for(self, steps: Sequence[Step], loop: Step) -> tuple[set[Value], set[Value]]:
        """Returns the results of the products among the steps that free more than they take, and all that they free."""
        makers = Program((), steps, ()).makers()
        needed = upstream(loop.inputs, makers, lambda _: True)
        # These arrays are written before the loop in any schedule, and no step from the loop on reads them.
        read = self.arrays(x for step in needed for x in step.inputs)
        spent = {x for x in read if x in makers and self.last_reads[x] < self.positions[loop]}
        results, freed = set[Value](), set[Value]()
        for step in steps:
            if is_product(step) and is_typed_whole(step) and step not in needed:
                result, operands = self._as_stored(step.outputs[0], loop), spent & self.arrays(step.inputs)
                if _bytes(operands) > _bytes([result]):
                    results.add(result)
                    freed |= operands
        return results, freed

    def _as_stored(self, value: Value, loop: Step) -> Value:
        """Follows a product's result through steps such as a transpose or a rounding, which its kernel should run."""
        while self.readers[value] == 1 and self.consumers[value]:
            (step,) = self.consumers[value]
            is_unary = len(step.inputs) == len(step.outputs) == 1 and passes_elements(step) and is_typed_whole(step)
            if not is_unary or self.positions[step] > self.positions[loop] or _bytes(step.outputs) > _bytes([value]):
                break
            (value,) = step.outputs
        return value


def _tied(steps: Sequence[Step], loop: Step, results: Collection[Value], freed: Collection[Value]) -> list[Step]:
    """Returns the steps and the loop, with one barrier for the results and for an operand of the loop.

    That operand is computed from the freed arrays. A barrier on any other, such as an array of zeros, would hide it
    from XLA's simplifications.
    """
    early, late, waiting = list[Step](), list[Step](), set[Value]()
    written: dict[Value, Value] = {}  # The barrier defines each result, from the value that is now written before it.
    for step in steps:
        if not waiting.isdisjoint(step.inputs):
            late.append(step)
            waiting.update(step.outputs)
        elif step.outputs and (result := step.outputs[0]) in results:
            written[result] = Value(result.aval)
            early.append(replace(step, outputs=[written[result]]))
            waiting.add(result)
        else:
            early.append(step)
    if any(map(has_effects, late)):  # Effects must keep their order.
        return [*steps, loop]
    dependent = Program((), early, ()).downstream(freed)
    operand = next(x for x in loop.inputs if x in dependent)
    assert loop.origin
    passed, origin = Value(operand.aval), loop.origin.replace(effects=core.no_effects)
    barrier = Step(lax.optimization_barrier_p, {}, [operand, *written.values()], [passed, *written], origin)
    return [*early, barrier, *late, loop.reading([passed if x is operand else x for x in loop.inputs])]
