"""Lets fusion read through JAX's own `logsumexp` and `softmax`, which have custom derivatives from jax 0.12 on.

Those are the true derivatives, so a pattern's replacement keeps them. A call that is not replaced gets its own back.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

from jax import lax

from jax_cutlass.fusion import scope
from jax_cutlass.ir.program import Program, Step
from jax_cutlass.runtime import jax_internals


def _is_softmax(step: Step) -> bool:
    return jax_internals.is_softmax(step.name, step.params)


def with_open_calls(program: Program, opens: Callable[[Step], bool] = _is_softmax) -> tuple[Program, dict[Step, Step]]:
    """Returns the program with each call that it `opens` replaced by its steps, and the calls by their last steps."""
    steps, calls = list[Step](), dict[Step, Step]()
    for step in program.steps:
        is_fused = scope.choice_of(step.origin) and len(step.outputs) == 1
        if not (step.origin and is_fused and opens(step)):
            steps.append(step)
            continue
        body, names = Program((), [step], step.outputs).undifferentiable(), step.origin.source_info.name_stack
        steps += [replace(each, origin=scope.renamed(each.origin or step.origin, names)) for each in body.steps]
        steps.append(Step(lax.copy_p, {}, body.outputs, step.outputs, step.origin))
        calls[steps[-1]] = step
    return replace(program, steps=steps), calls


def with_closed_calls(program: Program, calls: Mapping[Step, Step]) -> Program:
    """Returns the program with the calls again whose results it still computes."""
    return replace(program, steps=[calls.get(step, step) for step in program.steps]).pruned() if calls else program
