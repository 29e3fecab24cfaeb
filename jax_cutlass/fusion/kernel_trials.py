"""Plans final regions on trial, for the rewrites that compare a region's kernel with that of another form of it."""

from collections.abc import Hashable

from jax_cutlass.fusion.alternatives import Partition
from jax_cutlass.ir import scopes
from jax_cutlass.ir.program import Step
from jax_cutlass.lowering import dispatch, outdated_entries
from jax_cutlass.lowering.dispatch import Decision
from jax_cutlass.lowering.target import Target


class KernelTrials:
    """Plans each distinct region once."""

    def __init__(self, partition: Partition) -> None:
        self._partition, self._known = partition, dict[Hashable, Decision | None]()

    def decision(self, region: Step, target: Target) -> Decision | None:
        """Returns what becomes of a region's only product, or None if it demands a kernel and has none."""
        program = region.params["program"].undifferentiable()
        if (key := (program.signature(), target)) not in self._known:
            try:
                with scopes.as_traced(program.avals()), outdated_entries.on_trial():
                    _, (self._known[key],) = self._partition(program, target, ())
            except dispatch.Unsupported:  # Lowering raises it again if the region is the user's, with a traceback.
                self._known[key] = None
        return self._known[key]
