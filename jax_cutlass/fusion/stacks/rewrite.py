"""Applies the rewrites of stacked arrays where XLA passes their slices to kernels in place."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax.extend import core

from jax_cutlass.fusion.stacks import alternating, byte_slices, carried_caches, unfilled
from jax_cutlass.fusion.stacks.splicing import FIRST_JAX, substituted
from jax_cutlass.ir.program import equations
from jax_cutlass.lowering.target import Target


def with_layers_in_place(closed: Any, target: Callable[[], Target]) -> Any:
    """Returns the rewritten program if it runs kernels on one GPU, and else the same one."""
    if jax.__version_info__ < FIRST_JAX:
        return closed
    for rewrite in (carried_caches, byte_slices, alternating, unfilled):

        def replacement(equation: core.JaxprEqn, jaxpr: core.Jaxpr, rewrite: Any = rewrite) -> Iterable[core.JaxprEqn]:
            return rewrite.replacement(equation, jaxpr, target()) if rewrite.applies(equation) else [equation]

        if any(map(rewrite.applies, equations([closed]))) and target().gpu and not target().partitioned:
            closed = substituted(closed, replacement)
    return closed
