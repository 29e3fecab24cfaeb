"""Estimates a kernel's time, in cycles of the tensor cores at their full clock.

Three things can bound it: the slowest block's path, memory bandwidth, and power. An H100 that multiplies
real data on all its multiprocessors meets its power limit, so moving fewer bytes buys speed, and a last
wave that leaves some of them idle costs less than it seems to.
"""

import math
from dataclasses import dataclass

from jax_cutlass.plan.arch import Gpu
from jax_cutlass.plan.config import TILE_K, Config
from jax_cutlass.plan.problem import Problem, ceil_div
from jax_cutlass.plan.resources import allocate

# The share of an H100's multiprocessors that clusters of each size can fill.
_FILL = {1: 1.0, 2: 1.0, 3: 117 / 132, 4: 120 / 132, 5: 110 / 132, 6: 102 / 132, 7: 105 / 132, 8: 120 / 132}


@dataclass(frozen=True)
class Rates:
    """Fitted to timings on an H100: docs/performance.md gives the method. A request is one row of a box."""

    launch: float = 3250
    cluster_launch: float = 843
    shared_read: float = 1.29  # for each 128 bytes that wgmma reads
    request: float = 1.88  # as one multiprocessor receives it
    l2_request: float = 2  # when all of them do
    unmerged: float = 3.22  # the same where blocks split K
    issue: float = 1.76  # of a request, by one multiprocessor
    box_request: float = 2.36  # one of the epilogue's, in those of the main loop
    lockstep: float = 39.1  # for each step of blocks that share stages
    latency: float = 1730  # of a stage's refill
    tile: float = 193
    store: float = 0.154  # for each accumulator of a tile
    deferred_store: float = 0.0431
    last_store: float = 0.0712
    instruction: float = 0.014  # of an epilogue, for each accumulator
    split: float = 1470  # for each part of K
    split_sum: float = 0.355  # for each accumulator sent
    byte: float = 0.000607  # of device memory
    power_mma: float = 0.823
    power_shared_read: float = 0.0854
    power_request: float = 0.425
    path_blend: float = 16.2
    bound_blend: float = 2.86


H100 = Rates()


def _blend(sharpness: float, *bounds: float) -> float:
    """A maximum that is rounded off, since work that should overlap never does so perfectly."""
    largest = max(bounds)
    return largest * sum((bound / largest) ** sharpness for bound in bounds) ** (1 / sharpness)


def cycles(problem: Problem, config: Config, gpu: Gpu, rates: Rates = H100) -> float:
    demands = problem.demands
    resources = allocate(config, demands)
    if resources is None:
        return math.inf
    tiles, steps = problem.tiles(config), ceil_div(problem.steps, config.split_k)
    slots = max(1, int(gpu.multiprocessors * _FILL[config.cluster] + 0.5) // config.cluster)
    waves = ceil_div(tiles, slots)
    busy = tiles * config.cluster / waves / gpu.multiprocessors
    area = config.tile_m * config.tile_n

    # One step of one block.
    mma = area * TILE_K / 2048
    shared_reads = config.tile_m / 64 * (64 + config.tile_n)
    parts = 1 if demands.interleaved else demands.sides
    narrow_boxes = not problem.k_major_b and config.tile_n // parts % 64 != 0
    from_a, from_b = min(config.tile_m, problem.m), min(config.tile_n, problem.n) * (1 + narrow_boxes)
    fetched = from_a / config.cluster_n + from_b / config.cluster_m
    # A ping-pong kernel's epilogue shares TMA with the next tile's loads.
    boxes = config.tile_m * config.tile_n / demands.sides / resources.box_n * len(demands.loads + demands.stores)
    issued = (fetched + boxes / steps * config.pingpong * rates.box_request) * rates.issue
    # L2 merges the requests of neighbouring blocks for the same rows, so multicast saves it little. But
    # neighbours that split K have none in common.
    requests = from_a + from_b
    l2 = busy * (fetched * rates.unmerged if config.split_k > 1 else requests * rates.l2_request)
    refill = rates.latency / (resources.stages - 1)
    reading = shared_reads * rates.shared_read
    step = _blend(rates.path_blend, mma, reading, requests * rates.request, issued, l2, refill)
    step += rates.lockstep * (config.cluster > 1 and config.split_k == 1)

    # The epilogue, in units of storing one 16-bit result by TMA.
    results = area / demands.sides
    moved = (sum(demands.loads) + sum(demands.stores)) / 2
    effort = results * (moved + 3 * (demands.direct_loads + demands.direct_stores))
    work = area * (demands.work + demands.row_vectors + 2 * demands.reductions + 8 * demands.interleaved)
    if config.pingpong:
        last = effort * rates.last_store + work / demands.sides * rates.instruction
        between = max(0, last - steps * step)
    else:
        last = effort * rates.last_store + work * rates.instruction
        between = rates.tile + effort * rates.store + work * rates.instruction
        between -= results * sum(demands.stores) / 2 * (rates.store - rates.deferred_store) * resources.defer_stores
    path = waves * steps * step + (waves - 1) * between + last
    if config.split_k > 1:
        path += waves * (rates.split * config.split_k + rates.split_sum * area * (1 - 1 / config.split_k))

    block_steps = tiles * config.cluster * steps / gpu.multiprocessors
    power = block_steps * (
        mma * rates.power_mma + shared_reads * rates.power_shared_read + (fetched + boxes / steps) * rates.power_request
    )

    items = (problem.m + problem.n) * problem.k * problem.k_repeats + problem.m * problem.n / demands.sides * moved
    memory = 2 * items * problem.batch * rates.byte
    start = rates.launch + rates.cluster_launch * (config.cluster > 1)
    return start + _blend(rates.bound_blend, path, power, memory)
