"""Plans a region that may never be formed, so that a rewrite can see what its kernels would be."""

from jax_cutlass.fusion.partition import partition
from jax_cutlass.ir import scopes
from jax_cutlass.ir.program import Program
from jax_cutlass.lowering import outdated_entries
from jax_cutlass.lowering.dispatch import Decision, Unsupported
from jax_cutlass.lowering.target import Target


def decisions_on_trial(region: Program, target: Target) -> list[Decision]:
    """Returns what would become of the region's products, or nothing if one would lack a kernel that it must have."""
    try:
        with scopes.as_traced(region.avals()), outdated_entries.on_trial():
            return partition(region, target)[1]
    except Unsupported:  # Lowering raises it again, with a traceback.
        return []
