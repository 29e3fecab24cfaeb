"""Estimates what bounds a Hopper kernel: its slowest block's path, and power.

An H100 that multiplies real data on all its multiprocessors meets its power limit, so moving fewer bytes buys
speed, and a last wave that leaves some of them idle costs less than it seems to.
"""

from dataclasses import dataclass

from jax_cutlass.plan.arch import Gpu
from jax_cutlass.plan.config import Config
from jax_cutlass.plan.division import Division
from jax_cutlass.plan.maths import STAGE_LINE_BYTES
from jax_cutlass.plan.order import distinct_lines
from jax_cutlass.plan.problem import Problem, ceil_div
from jax_cutlass.plan.resources import Resources


@dataclass(frozen=True)
class Rates:
    """Fitted to timings on an H100: docs/performance.md gives the method. A request is one row of a box."""

    launch: float = 3380
    cluster_launch: float = 23.5
    block_launch: float = 175  # for each block of a cluster
    swapped_launch: float = 1790
    shared_read: float = 0.867  # for each 128 bytes that wgmma reads
    request: float = 1.35  # as one multiprocessor receives it
    narrow_box: float = 1.57  # more for B, where a row of its box has 64 bytes
    outside: float = 3.29  # a request beyond the edge, in those inside
    l2_request: float = 0.253  # when all of them do
    l2_fetch: float = 0.156  # more for one that no multicast serves
    l2_line: float = 4.6  # and more again for one that merges with no neighbour's
    scattered: float = 0.264  # the share that fails to merge where blocks form clusters
    issue: float = 1.28  # of a request, by one multiprocessor
    box_request: float = 1.76  # one of the epilogue's, in those of the main loop
    lockstep: float = 23.8  # for each step of blocks that share stages
    latency: float = 1800  # of a stage's refill
    swapped_step: float = 48.7  # to load fragments while the tensor cores wait
    swapped_pair: float = 32.6  # the same where two warpgroups cover for each other
    lone_step: float = 26.5  # of a tile that one warpgroup multiplies
    cached_bytes: float = 42400000  # of operands, at which streamed tiles find half of theirs in L2
    streamed_byte: float = 0.523
    turn: float = 73.5  # between ping-pong tiles
    turn_blend: float = 3.19
    tile: float = 1270
    store: float = 0.137  # for each accumulator of a tile
    deferred_store: float = 0.0584
    last_store: float = 0.17
    instruction: float = 0.00812  # of an epilogue, for each accumulator
    split: float = 141
    split_sum: float = 0.489  # for each accumulator sent
    power_mma: float = 0.388
    power_shared_read: float = 0.335
    power_request: float = 0.169
    power_line: float = 0.352
    path_blend: float = 8.65


H100 = Rates()


def blend(sharpness: float, *bounds: float) -> float:
    """A maximum that is rounded off, since work that should overlap never does so perfectly."""
    largest = max(bounds)
    return largest * sum((bound / largest) ** sharpness for bound in bounds) ** (1 / sharpness)


def bounds(
    problem: Problem, config: Config, gpu: Gpu, resources: Resources, division: Division, rates: Rates = H100
) -> tuple[float, float, float]:
    """What the kernel takes to start, its path, and the time that its energy needs."""
    demands, shape, staging = problem.demands, resources.shape, resources.staging
    assert staging
    pingpong, swapped = config.schedule == "pingpong", config.schedule == "swapped"
    steps, wave = ceil_div(problem.steps, config.cluster_k), resources.wave(gpu)
    waves, part_waves = ceil_div(division.whole_tiles, wave), ceil_div(division.spans * division.span_parts, wave)
    busy = division.items * shape.cluster / (waves + part_waves) / gpu.multiprocessors
    area = shape.rows * shape.columns

    # One step of one block.
    mma = area / 32
    shared_reads = config.tile_m / 64 * (64 + config.tile_n)
    parts = 1 if demands.interleaved else demands.sides
    narrow_boxes = not problem.k_major_b and problem.math.item_size == 2 and shape.columns // parts % 64 != 0
    from_a = _requests(shape.rows, problem.m, rates)
    from_b = _requests(shape.columns, problem.n, rates) * (1 + narrow_boxes * rates.narrow_box)
    fetched = from_a / shape.cluster_columns + from_b / shape.cluster_rows
    # A ping-pong kernel's epilogue shares TMA with the next tile's loads.
    boxes = area / demands.sides / staging.box_n * len(demands.loads + demands.stores)
    issued = (fetched + boxes / steps * pingpong * (waves > 1) * rates.box_request) * rates.issue
    requests = from_a + from_b
    distinct = fetched if division.span_tiles > 1 and not waves else distinct_lines(problem, config, config.band)
    unmerged = distinct + (fetched - distinct) * rates.scattered * (shape.cluster > 1)
    l2 = busy * (requests * rates.l2_request + fetched * rates.l2_fetch + unmerged * rates.l2_line)
    refill = rates.latency / (resources.stages - 1)
    reading = shared_reads * rates.shared_read
    if swapped:
        mma += rates.swapped_step if shape.groups == 1 else rates.swapped_pair
    elif shape.groups == 1 or pingpong:
        mma += rates.lone_step
    step = blend(rates.path_blend, mma, reading, requests * rates.request, issued, l2, refill)
    step += rates.lockstep * (shape.cluster > 1 and config.cluster_k == 1)

    # The epilogue, in units of storing one 16-bit result by TMA.
    results = area / demands.sides
    moved = (sum(demands.loads) + sum(demands.stores)) / 2
    effort = results * (moved + 3 * (demands.direct_loads + demands.direct_stores))
    work = area * (demands.work + demands.row_vectors + 2 * demands.reductions + 8 * demands.interleaved + 6 * swapped)
    if pingpong:
        last = effort * rates.last_store + work / demands.sides * rates.instruction
        between = blend(rates.turn_blend, last, steps * step) - steps * step + rates.turn
    else:
        last = effort * rates.last_store + work * rates.instruction
        between = rates.tile + effort * rates.store + work * rates.instruction
        between -= results * sum(demands.stores) / 2 * (rates.store - rates.deferred_store) * staging.defer_stores
    path = waves * (steps * step + between) + (last - between) * (not part_waves)
    if division.span_tiles > 1:  # parts start at different steps, so each reads operands of its own
        missed = problem.operand_bytes**2 / (problem.operand_bytes**2 + rates.cached_bytes**2)
        step = max(step, fetched * STAGE_LINE_BYTES * missed * rates.streamed_byte / gpu.architecture.memory_rate)
    path += part_waves * ceil_div(division.span_tiles * steps, division.span_parts) * step
    if config.cluster_k > 1:
        path += waves * (rates.split + rates.split_sum * area * (1 - 1 / config.cluster_k))

    block_steps = problem.tiles(config) * shape.cluster * steps / gpu.multiprocessors
    energy = area / 32 * rates.power_mma + shared_reads * rates.power_shared_read
    power = block_steps * (energy + (fetched + boxes / steps) * rates.power_request + distinct * rates.power_line)
    start = rates.launch + rates.swapped_launch * swapped
    return start + (rates.cluster_launch + rates.block_launch * shape.cluster) * (shape.cluster > 1), path, power


def _requests(tile: int, extent: int, rates: Rates) -> float:
    return min(tile, extent) + max(tile - extent, 0) * rates.outside
