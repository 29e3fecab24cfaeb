"""Keeps XLA to the one copy of a concatenation that a kernel reads, such as a UNet's skip connection.

XLA would otherwise join the parts again inside the pass for a norm's derivative, and keep them until then too.
"""

from collections.abc import Collection

from jax import lax

from jax_cutlass.fusion.idioms.steps import emitted
from jax_cutlass.ir.program import Program, Step, Value


def with_single_joins(program: Program, loaded: Collection[Value]) -> Program:
    """Returns the program with a barrier after each concatenation whose result is among the `loaded` values."""

    def guarded(step: Step, steps: list[Step]) -> list[Value] | None:
        if step.name != "concatenate" or step.outputs[0] not in loaded:
            return None
        steps.append(step)
        return emitted(lax.optimization_barrier, step.outputs, step, steps)

    return program.substituted(guarded)
