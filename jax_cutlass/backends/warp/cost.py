"""Estimates the time of a kernel of the warp family, in cycles, from its architecture's rates."""

from dataclasses import dataclass

from jax_cutlass.backends.hopper import dequantization_cost
from jax_cutlass.backends.warp.resources import is_skewed
from jax_cutlass.plan.arch import Gpu
from jax_cutlass.plan.config import Config
from jax_cutlass.plan.maths import STAGE_LINE_BYTES
from jax_cutlass.plan.problem import Problem, ceil_div
from jax_cutlass.plan.rates import FITTED
from jax_cutlass.plan.resources import Resources
from jax_cutlass.plan.split_k import Split


@dataclass(frozen=True)
class Rates:
    """The rates of the warp family's kernels. Times are in cycles.

    A step is one iteration of the main loop, and a chunk is 16 bytes of an operand. A skewed weight is a 16-bit B whose
    rows start between two words. The values in plan/rates.json are fitted to timings on an H100, and are assumed for
    other GPUs.
    """

    launch: float  # The time to start a multistage kernel.
    stage: float  # The time to fill one stage of the pipeline at the start.
    ramp: float  # The fixed time to begin and to end a tile.
    lone_warp: float  # The factor by which a tensor core is slower if only one warp feeds it.
    step: float  # The time of one block's step when nothing else bounds it.
    chunk: float  # What each chunk that a thread copies adds to that.
    slow_chunk: float  # What an unaligned chunk adds again, since it passes through registers.
    skewed_chunk: float  # What a skewed weight's chunk adds instead, since it is realigned in shared memory.
    skewed_step: float  # What a step adds if it realigns any chunks.
    skewed_column: float  # The time to issue the instructions that realign one column, while no warp multiplies.
    skewed: float  # The factor by which the MMAs themselves are slower with a skewed weight.
    gather: float  # The time to compute the addresses of one row of an implicit GEMM's A. This is an estimate.
    shared_read: float  # The time to read 128 bytes of shared memory.
    line: float  # The time for a multiprocessor to fetch 128 bytes.
    latency: float  # The latency of a stage's refill.
    slice: float  # The time for one warp to run a plain epilogue on one subtile.
    result_byte: float  # The time of each byte that the epilogue loads or stores.
    gemv_launch: float  # The time to start a GEMV kernel.
    gemv_round: float  # The time of one round, which is the loads that a GEMV block has in flight at once.
    gemv_row: float  # What each row of A adds to a round.
    gemv_unaligned: float  # What an unaligned B adds to a round.
    gemv_tile: float  # The fixed time of a GEMV tile.
    gemv_sum: float  # What each of the tile's results adds to that.
    dequant: float  # The time to dequantize a strip, as a multiple of a Hopper kernel's. This is an estimate.


RATES = Rates(**FITTED["warp"])


def bounds(
    problem: Problem, config: Config, gpu: Gpu, resources: Resources, split: Split, rates: Rates = RATES
) -> tuple[float, float]:
    """Returns the cycles that the kernel takes to start, and those of its slowest multiprocessor's critical path."""
    shape, math = resources.shape, problem.math
    whole, parts = (ceil_div(x, gpu.multiprocessors) for x in (split.whole_tiles, split.items - split.whole_tiles))
    part_steps = ceil_div(split.span_tiles * problem.steps, split.span_parts)
    needs_a, needs_b = problem.needs(config)
    slow_a, slow_b = (
        alignment < 16 and not needs.aligned
        for alignment, needs in ((problem.alignment_a, needs_a), (problem.alignment_b, needs_b))
    )
    if config.schedule == "gemv":
        at_once = shape.threads * 128 // (shape.columns * STAGE_LINE_BYTES)
        rounds = whole * ceil_div(problem.steps, at_once) + parts * ceil_div(part_steps, at_once)
        start = rates.gemv_launch + (whole + parts) * (rates.gemv_tile + rates.gemv_sum * shape.rows * shape.columns)
        return start, rounds * (rates.gemv_round + rates.gemv_row * shape.rows + rates.gemv_unaligned * slow_b)

    together, skewed = float(min(resources.resident, whole + parts)), is_skewed(problem, config)
    if skewed:  # A block takes nearly as long alone, so a last wave that is not full costs as much as the others.
        together = (whole + parts) / ceil_div(whole + parts, resources.resident)
    # Each quarter of a multiprocessor has a tensor core of its own.
    quarters = min(shape.warps * together, 4) / 4
    mma = shape.rows * shape.columns * math.tile_k * math.passes / gpu.architecture.units[math.unit] / quarters
    mma *= rates.lone_warp if shape.warps * together <= 4 else 1
    mma = mma * rates.skewed + shape.columns * rates.skewed_column / quarters if skewed else mma
    mma += shape.rows * rates.gather / quarters * bool(problem.demands.im2col)
    mma += shape.warps * shape.warp_columns / 128 * dequantization_cost.strip(problem) * rates.dequant / quarters
    reading = shape.warps * (16 * shape.row_blocks + shape.warp_columns) * rates.shared_read
    lines = min(shape.rows, problem.m) + min(shape.columns, problem.n)
    alone = rates.step + (shape.rows + shape.columns) * 8 / shape.threads * rates.chunk
    alone = max(alone, rates.latency / (resources.stages - 1))
    alone += rates.skewed_step * skewed
    chunk_b = rates.skewed_chunk if skewed else rates.slow_chunk
    alone += (shape.rows * slow_a * rates.slow_chunk + shape.columns * slow_b * chunk_b) * 8 / shape.threads
    step = (mma**3 + reading**3 + (lines * rates.line) ** 3 + (alone / together) ** 3) ** (1 / 3)
    demands = problem.demands
    work = 1 + demands.work / 8
    moved = min(shape.rows, problem.m) * shape.columns / demands.halves * sum(demands.loads + demands.stores)
    ends = (rates.ramp + shape.accumulators / 16 * rates.slice * work) / together + moved * rates.result_byte
    return rates.launch + rates.stage * resources.stages, (whole * problem.steps + parts * part_steps) * step + (
        whole + parts
    ) * ends
