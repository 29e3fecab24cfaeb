"""Turns JAX's dot_general steps into products."""

from collections.abc import Mapping
from dataclasses import replace

from jax.extend.core import primitives

from jax_cutlass.epilogue.program import Program, Step, Value
from jax_cutlass.ops.product import Choice, product_p, spec_of_dot


def with_products(program: Program, choice: Choice) -> Program:
    return without_transposes(replace(program, steps=[_converted(step, choice) for step in program.steps]))


def _converted(step: Step, choice: Choice) -> Step:
    if step.primitive is not primitives.dot_general_p or step.outputs[0].aval.weak_type:
        return step
    spec = spec_of_dot([value.aval for value in step.inputs], step.outputs[0].aval.dtype, step.params, choice)
    return step if spec is None else replace(step, primitive=product_p, params={"spec": spec})


def without_transposes(program: Program) -> Program:
    """Each product reads a transposed operand where it lies."""
    transposes = {step.outputs[0]: step for step in program.steps if step.primitive is primitives.transpose_p}
    steps = [_folded(step, transposes) if step.primitive is product_p else step for step in program.steps]
    return replace(program, steps=steps).pruned()


def _folded(step: Step, transposes: Mapping[Value, Step]) -> Step:
    spec = step.params["spec"]
    operands, labels = list(step.inputs), [spec.lhs, spec.rhs]
    for side in range(2):
        while transpose := transposes.get(operands[side]):
            operands[side] = transpose.inputs[0]
            labels[side] = tuple(label for _, label in sorted(zip(transpose.params["permutation"], labels[side])))
    return replace(step, params={"spec": replace(spec, lhs=labels[0], rhs=labels[1])}, inputs=operands)
