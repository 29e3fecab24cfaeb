"""Takes the mask of a ReLU's derivative from the ReLU's result, where its argument is the sum of two arrays.

After a residual connection, the next product keeps that result anyway. A mask of the sum would make XLA keep both.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from jax_cutlass.fusion.absorbing import is_positive_mask, is_zero
from jax_cutlass.fusion.idioms.steps import is_fused, is_product
from jax_cutlass.ir import views
from jax_cutlass.ir.program import Program, Step, Value


def with_masks_of_results(program: Program) -> Program:
    """Returns the program with `relu(z) > 0` in place of each such `z > 0`. The two are equal, even for a NaN."""
    makers = program.makers()
    operands = {value for step in program.steps if is_product(step) for value in step.inputs}
    results: dict[Value, Value] = {}

    def masked(step: Step, steps: list[Step]) -> Sequence[Value] | None:
        if is_positive_mask(step) and step.inputs[0] in results and is_fused(step):
            steps.append(replace(step, inputs=[results[step.inputs[0]], step.inputs[1]]))
            return step.outputs
        if not operands.isdisjoint(step.outputs) and _is_relu(step) and _is_sum(step.inputs[0], makers):
            results[step.inputs[0]] = step.outputs[0]
        return None

    return program.substituted(masked)


def _is_relu(step: Step) -> bool:
    """Returns whether the step is a function with a custom derivative that computes `max(z, 0)`."""
    if step.name != "custom_jvp_call" or len(step.inputs) != 1:
        return False
    body = Program(step.inputs, [step], step.outputs).undifferentiable()
    if [each.name for each in body.steps] != ["max"] or list(body.outputs) != list(body.steps[0].outputs):
        return False
    argument, floor = body.steps[0].inputs
    return argument is step.inputs[0] and is_zero(floor)


def _is_sum(value: Value, makers: Mapping[Value, Step]) -> bool:
    """Returns whether the value is the sum of two arrays of its own shape, of which neither is a broadcast."""
    step = makers.get(value)
    if step is None or step.name != "add":
        return False
    return all(x.aval.shape == value.aval.shape and not (x in makers and views.is_view(makers[x])) for x in step.inputs)
