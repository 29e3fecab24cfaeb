"""Lists the patterns, and applies them to each program of a fused function as it is captured."""

from collections.abc import Callable

from jax_cutlass.fusion.patterns.attention.rewrite import with_attention
from jax_cutlass.fusion.patterns.combines import with_combines
from jax_cutlass.fusion.patterns.loss.rewrite import with_losses
from jax_cutlass.ir.program import Program

# Each returns an equivalent program, whose derivatives are equivalent too, in a time that is linear in its length.
PATTERNS: tuple[Callable[[Program], Program], ...] = (with_attention, with_losses, with_combines)


def with_patterns(program: Program) -> Program:
    """Returns the program with each recognised pattern replaced. It can still be differentiated."""
    for rewrite in PATTERNS:
        program = rewrite(program)
    return program
