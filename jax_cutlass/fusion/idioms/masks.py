"""Takes the mask of a ReLU's derivative from the ReLU's result, which the next product keeps anyway.

In an epilogue, a mask of the argument would be one more array for the kernel to write and for every layer to keep.
After a residual connection, it would make XLA keep the sum too. After a norm it costs nothing, since XLA derives it
from the norm's input.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from jax_cutlass.fusion.absorbing import is_positive_mask, is_zero
from jax_cutlass.fusion.idioms.steps import epilogue_values, is_fused, is_product
from jax_cutlass.ir import views
from jax_cutlass.ir.program import Program, Step, Value


def with_masks_of_results(program: Program) -> Program:
    """Returns the program with `relu(z) > 0` in place of each such `z > 0`. The two are equal, even for a NaN."""
    if not any(map(is_positive_mask, program.steps)):
        return program
    makers, in_epilogues, operands = program.makers(), epilogue_values(program), _free_axes(program)
    results: dict[Value, Value] = {}

    def masked(step: Step, steps: list[Step]) -> Sequence[Value] | None:
        if is_positive_mask(step) and step.inputs[0] in results and is_fused(step):
            steps.append(replace(step, inputs=[results[step.inputs[0]], step.inputs[1]]))
            return step.outputs
        if step.outputs and step.outputs[0] in operands and _is_relu(step):
            (argument,), (result,) = step.inputs, step.outputs
            # A weight's gradient sums over other axes than the forward product. A frozen weight keeps nothing.
            is_kept = len(operands[result]) > 1
            if _is_sum(argument, makers) or (is_kept and argument in in_epilogues):
                results[argument] = result
        return None

    return program.substituted(masked)


def _free_axes(program: Program) -> dict[Value, set[tuple[bool, ...]]]:
    """Maps each operand of a product to the ways in which it is multiplied, each of which marks the unsummed axes.

    An array counts as an operand if a reshape of it is one.
    """
    found: dict[Value, set[tuple[bool, ...]]] = {}
    for step in reversed(program.steps):
        if is_product(step):
            spec = step.params["spec"]
            for value, labels in zip(step.inputs, (spec.lhs, spec.rhs)):
                found.setdefault(value, set()).add(tuple(label in spec.out for label in labels))
        elif views.is_reshape(step) and step.outputs[0] in found:
            found.setdefault(step.inputs[0], set()).update(found[step.outputs[0]])
    return found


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
