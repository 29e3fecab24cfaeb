"""Estimates the time of a Hopper kernel that dequantizes its weights, in cycles.

Dequantizing takes most of the instructions that a quarter of a multiprocessor can issue. So the unit is a strip: the 32
columns of one stage that a warp dequantizes and multiplies. Blocks that share a multiprocessor take turns.
"""

from dataclasses import dataclass

from jax_cutlass.backends.hopper.cost import blend
from jax_cutlass.plan.arch import Gpu
from jax_cutlass.plan.config import Config
from jax_cutlass.plan.maths import STAGE_LINE_BYTES
from jax_cutlass.plan.problem import Problem, ceil_div
from jax_cutlass.plan.quantization import BITS
from jax_cutlass.plan.rates import FITTED
from jax_cutlass.plan.resources import Resources
from jax_cutlass.plan.split_k import Split


@dataclass(frozen=True)
class Rates:
    """The rates of a Hopper kernel that dequantizes B. Times are in cycles.

    The values in plan/rates.json are fitted to timings on an H200, by the method in docs/performance.md.
    """

    launch: float  # The time to start the kernel.
    strip: float  # The time to dequantize a strip of 4-bit integers with 16-bit scale factors.
    floats: float  # What a floating-point format adds to that.
    across: float  # What 4-bit values add if they are packed along K.
    wide: float  # What scale factors and zero points in float32 add.
    row: float  # The tensor core's time to multiply a strip by one row of A.
    blend: float  # The sharpness of the blend of dequantizing, multiplying and loading.
    warpwise: float  # A step's time with warp-level MMAs, as a multiple of that with wgmma.
    lone: float  # What a strip adds where no other warp hides its warp's latencies.
    request: float  # The time for a block to request a stage.
    byte: float  # The time to load one byte of a stage.
    last: float  # The share of the last stages' time that no load overlaps.
    block: float  # What a tile adds if it has a block to itself, as with sliced-K or a cluster's split-K.
    crew: float  # What each set of warps after the first adds with sliced-K.
    tile: float  # The fixed time of a tile.
    result: float  # The epilogue's time for each accumulator.
    instruction: float  # What each instruction of the epilogue adds to that.
    split_sum: float  # The time to send one accumulator to another block of the cluster.
    cluster: float  # What each block of a cluster after the first adds to the launch.
    lockstep: float  # What each step adds for blocks that share stages by multicast.


RATES = Rates(**FITTED["dequant"])


def strip(problem: Problem, rates: Rates = RATES) -> float:
    """Returns the cycles that a warp takes to dequantize one strip of B, or 0 if B is not quantized."""
    if not (dequant := problem.demands.dequant):
        return 0
    across = problem.k_major_b and BITS[dequant.values] == 4
    return rates.strip + rates.floats * ("float" in dequant.values) + rates.across * across + rates.wide * dequant.wide


def bounds(
    problem: Problem, config: Config, gpu: Gpu, resources: Resources, split: Split, rates: Rates = RATES
) -> tuple[float, float]:
    """Returns the cycles that the kernel spends once, at its start and end, and its slowest multiprocessor's path."""
    shape, layer = resources.shape, resources.wave(gpu) // resources.resident
    whole, parts = (ceil_div(x, layer) for x in (split.whole_tiles, split.items - split.whole_tiles))
    steps = whole * ceil_div(problem.steps, config.cluster_k)
    steps += parts * ceil_div(split.span_tiles * problem.steps, split.span_parts)
    together, area = min(resources.resident, whole + parts), shape.rows * shape.columns
    rows = 8 if shape.warpwise and problem.m <= 8 else shape.rows
    step = blend(rates.blend, strip(problem, rates), rows * rates.row) * (rates.warpwise if shape.warpwise else 1)
    step = (step + rates.lone * (4 / (shape.warps * config.crews * together)) ** 2) * shape.columns / 128
    fetched = min(problem.m, shape.rows) * STAGE_LINE_BYTES + shape.encoded_bytes
    step = blend(rates.blend, step, rates.request / together + fetched * rates.byte)
    step += rates.lockstep * (shape.cluster > config.cluster_k)
    each = rates.result + rates.instruction * problem.demands.work + rates.split_sum * (1 - 1 / config.cluster_k)
    tile = rates.tile / together + rates.block * (config.crews > 1 or config.cluster_k > 1)
    # The stages that arrive last are dequantized when memory has nothing more to do.
    last = rates.last * min(resources.stages * together, steps) * step
    start = rates.launch + rates.cluster * (shape.cluster - 1) + rates.crew * (config.crews - 1) + last
    return start + area * each, steps * step + (whole + parts) * tile + (whole + parts - 1) * area * each
