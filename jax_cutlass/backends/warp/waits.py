"""Adds to a kernel's estimated time the waits for memory that the cost model, which only ranks configs, leaves out."""

from jax_cutlass.backends.kernel import Kernel
from jax_cutlass.backends.ports import Kind

# A multistage block waits so many cycles for a tile's first stage, and again for the matrices that its epilogue loads.
_ROUND_TRIP = 2800
_UNFILLED = 1.4  # It is slower by this factor if it has several tiles, each with too few steps to fill its stages.


def with_waits(kernel: Kernel, cycles: float) -> float:
    """Returns a multistage kernel's time with its blocks' waits for memory, which bound many tiles of short sums.

    Such a block loads nothing for its next tile until it has stored the last one.
    """
    if kernel.config.schedule != "multistage":
        return cycles
    rounds = kernel.split.items / kernel.resources.wave(kernel.gpu)
    trips = 2 if any(port.kind is Kind.DIRECT_INPUT for port in kernel.ports) else 1
    is_unfilled = rounds > 1 and kernel.problem.steps < kernel.resources.stages
    return max(cycles * (_UNFILLED if is_unfilled else 1), rounds * trips * _ROUND_TRIP)
