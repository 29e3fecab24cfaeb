"""Plans a region of work along segments before it is formed, so that a product that would not gain keeps its usual one.

Only that usual region can share a launch with the product's siblings, as those of queries, keys and values do.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace

from jax_cutlass.fusion.launches import MIN_EXTENT
from jax_cutlass.fusion.partition import partition
from jax_cutlass.ir import scopes
from jax_cutlass.ir.program import Program
from jax_cutlass.lowering import outdated_entries
from jax_cutlass.lowering.dispatch import Unsupported
from jax_cutlass.lowering.kernel_call import Call
from jax_cutlass.lowering.target import Target

_FILLING = 0.9 * 128 * 256  # With so many results for each multiprocessor, a product fills the GPU with large tiles.


class Trials:
    """Plans each distinct region once."""

    def __init__(self, target: Callable[[], Target]) -> None:
        self._target, self._calls = target, dict[Hashable, Call | None]()

    def gains(self, region: Program, has_siblings: bool) -> bool:
        """Returns whether the region's kernel would work along its segments. With no GPU known, partition decides."""
        target = self._target()
        if target.gpu is None:
            return True
        if (key := region.undifferentiable().signature()) not in self._calls:
            self._calls[key] = _call_along_segments(region, replace(target, shards=1))
        if (call := self._calls[key]) is None:
            return False
        posed = call.kernel.posed
        could_share = has_siblings and call.may_use_xla and min(posed.m * posed.batch, posed.n, posed.k) >= MIN_EXTENT
        return not could_share or posed.m * posed.n * posed.batch >= _FILLING * target.gpu.multiprocessors


def _call_along_segments(region: Program, target: Target) -> Call | None:
    try:
        with scopes.as_traced(region.avals()), outdated_entries.on_trial():
            _, decisions = partition(region, target)
    except Unsupported:  # Lowering raises it again, with a traceback.
        return None
    calls = (each.call.params["call"] for each in decisions if each.call)
    return next((call for call in calls if call.kernel.graph.segment), None)
