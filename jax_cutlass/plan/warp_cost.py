"""Estimates the time of a kernel of the warp family, in cycles, from its architecture's rates."""

from dataclasses import dataclass

from jax_cutlass.plan.arch import Gpu
from jax_cutlass.plan.config import Config
from jax_cutlass.plan.division import Division
from jax_cutlass.plan.maths import STAGE_LINE_BYTES
from jax_cutlass.plan.problem import Problem, ceil_div
from jax_cutlass.plan.resources import Resources


@dataclass(frozen=True)
class Rates:
    """Fitted to timings on an H100, and assumed for the others."""

    launch: float = 4500
    step: float = 150  # of one block, when nothing else bounds it
    copy: float = 12  # for each chunk that a thread copies
    shared_read: float = 1.2  # for each 128 bytes
    line: float = 2.5  # for each 128 bytes that a multiprocessor fetches
    unaligned: float = 3  # how much more a line costs that passes through registers
    latency: float = 1500  # of a stage's refill
    slice: float = 120  # of an epilogue, for one warp
    gemv_launch: float = 4000
    gemv_round: float = 1300  # for the loads that a block has in flight at once
    gemv_row: float = 100  # the same, for each row


RATES = Rates()


def bounds(
    problem: Problem, config: Config, gpu: Gpu, resources: Resources, division: Division, rates: Rates = RATES
) -> tuple[float, float]:
    """What the kernel takes to start, and its slowest multiprocessor's path."""
    shape, math = resources.shape, problem.math
    whole, parts = (
        ceil_div(x, gpu.multiprocessors) for x in (division.whole_tiles, division.items - division.whole_tiles)
    )
    part_steps = ceil_div(division.span_tiles * problem.steps, division.span_parts)
    needs_a, needs_b = problem.needs(config)
    slow_a, slow_b = (
        rates.unaligned if alignment < 16 and not needs.aligned else 1
        for alignment, needs in ((problem.alignment_a, needs_a), (problem.alignment_b, needs_b))
    )
    if config.schedule == "gemv":
        at_once = shape.threads * 128 // (shape.columns * STAGE_LINE_BYTES)
        rounds = whole * ceil_div(problem.steps, at_once) + parts * ceil_div(part_steps, at_once)
        return rates.gemv_launch, rounds * (rates.gemv_round + rates.gemv_row * (shape.rows + slow_b))

    together = min(resources.resident, whole + parts)
    # Each quarter of a multiprocessor has a tensor core of its own.
    quarters = min(shape.warps * together, 4) / 4
    mma = shape.rows * shape.columns * math.tile_k * math.passes / gpu.architecture.units[math.unit] / quarters
    reading = shape.warps * (16 * shape.row_blocks + shape.warp_columns) * rates.shared_read
    lines = min(shape.rows, problem.m) * slow_a + min(shape.columns, problem.n) * slow_b
    alone = rates.step + (shape.rows * slow_a + shape.columns * slow_b) * 8 / shape.threads * rates.copy
    alone = max(alone, rates.latency / (resources.stages - 1))
    step = (mma**3 + reading**3 + (lines * rates.line) ** 3 + (alone / together) ** 3) ** (1 / 3)
    work = 1 + problem.demands.work / 8
    ends = (rates.latency + shape.accumulators / 16 * rates.slice * work) / together
    return rates.launch, (whole * problem.steps + parts * part_steps) * step + (whole + parts) * ends
