"""Estimates the two bounds on a Hopper kernel's time: its slowest block's critical path, and the power limit.

An H100 that multiplies real data on all its multiprocessors meets its power limit, so moving fewer bytes buys speed,
and a last wave that leaves some of them idle costs less than it seems to.
"""

from dataclasses import dataclass

from jax_cutlass.plan import Config, Gpu, Problem, Resources, Split, ceil_div
from jax_cutlass.plan.maths import STAGE_LINE_BYTES
from jax_cutlass.plan.order import distinct_lines

# Each instruction of a prologue takes so many cycles for one row of a stage, and so many where one warpgroup runs it.
_PROLOGUE, _LONE_PROLOGUE = 0.55, 0.8
_GATHERED_LINE = 0.7  # Each line of a stage that threads gather by an index adds so many cycles to a step's MMAs.


@dataclass(frozen=True)
class Rates:
    """The rates of a Hopper kernel. Times are in cycles, and energies in the cycles that the power limit charges.

    A step is one iteration of the main loop, and a request is one row of a TMA box. The values in plan/rates.json are
    fitted to timings on an H100, by the method in docs/performance.md.
    """

    launch: float  # The time to start the kernel.
    cluster_launch: float  # What a launch in clusters adds.
    block_launch: float  # What each block of a cluster adds.
    swapped_launch: float  # What a swap-AB kernel adds.
    shared_read: float  # The time for wgmma to read 128 bytes of shared memory.
    request: float  # The time for one multiprocessor to receive a request.
    narrow_box: float  # The requests that each of B's counts extra where a row of its box has 64 bytes.
    outside: float  # The cost of a request beyond the operand's edge, as a multiple of one inside.
    edge: float  # The same multiple where only the last of several tiles has such requests.
    edge_request: float  # The time of a request of such a last tile.
    l2_request: float  # L2's time for a request when all multiprocessors load.
    l2_fetch: float  # What a request adds to that if no multicast serves it.
    l2_line: float  # What it adds again if it merges with no neighbouring multiprocessor's request.
    scattered: float  # The share of repeated requests that fails to merge where blocks form clusters.
    drift: float  # The share that fails to merge once blocks have fallen out of step.
    drift_waves: float  # The number of waves after which half of the blocks are out of step.
    issue: float  # The time for one multiprocessor to issue a request.
    box_request: float  # The cost of one of the epilogue's requests, as a multiple of one of the main loop's.
    lockstep: float  # What each step adds for blocks that share stages by multicast.
    latency: float  # The latency of a stage's refill.
    swapped_step: float  # What a swap-AB step adds to load fragments while the tensor cores wait.
    swapped_pair: float  # The same where two warpgroups cover for each other.
    lone_step: float  # What a step adds where one warpgroup multiplies a whole tile.
    promotion: float  # The time in each step for a warpgroup to promote its fp8 sums to float32.
    promoted_sum: float  # What each of a thread's accumulators adds to that.
    cached_bytes: float  # The size of the operands at which stream-K's tiles find half of theirs in L2.
    streamed_byte: float  # The time of a byte that such a tile misses, as a multiple of that at full bandwidth.
    turn: float  # The time for ping-pong warpgroups to hand over between tiles.
    turn_blend: float  # The sharpness of the blend of one warpgroup's epilogue with the other's main loop.
    tile: float  # The fixed time between two tiles of the other schedules.
    store: float  # The epilogue's time to store one 16-bit result by TMA.
    deferred_store: float  # The same where the store overlaps the next tile's main loop.
    last_store: float  # The same in a block's last tile, and in a ping-pong tile.
    instruction: float  # The time of one instruction of the epilogue, for each accumulator.
    split: float  # The fixed time for a cluster to reduce a tile whose K it has split.
    split_sum: float  # What each accumulator that is sent to another block adds to that.
    power_mma: float  # The energy of one cycle of the tensor cores.
    power_shared_read: float  # The energy of reading 128 bytes of shared memory.
    power_request: float  # The energy of a request.
    power_line: float  # The energy of a distinct line that is read from L2.
    power_pingpong: float  # A ping-pong kernel's energy, as a multiple of a cooperative kernel's.
    bound_blend: float  # The sharpness of the blend of the critical path with the power bound.
    other_dtypes: float  # The factor on that blend unless operands have 16 bits. It is set by TF32's measured times.
    path_blend: float  # The sharpness of the blend of the bounds on one step.
    gather: float  # The time for threads to gather one row of A in place of TMA.
    unfilled: float  # The requests that an im2col request counts extra if all of its line is zero fill.
    skipped: float  # The share of its MMA time that a warpgroup with no rows saves.


def blend(sharpness: float, *bounds: float) -> float:
    """Returns a smooth maximum of the bounds, since work that should overlap never does so perfectly.

    The result is their p-norm with p = `sharpness`: 1 adds them, and a large value picks the largest.
    """
    largest = max(bounds)
    return largest * sum((bound / largest) ** sharpness for bound in bounds) ** (1 / sharpness)


def bounds(
    problem: Problem, config: Config, gpu: Gpu, resources: Resources, split: Split, rates: Rates
) -> tuple[float, float]:
    """Returns the cycles of the kernel's launch, and the blend of its critical path with its power bound."""
    demands, shape, staging = problem.demands, resources.shape, resources.staging
    assert staging
    pingpong, swapped = config.schedule == "pingpong", config.schedule == "swapped"
    steps = ceil_div(problem.steps, config.cluster_k)
    waves, part_waves = split.waves(resources.wave(gpu))
    busy = split.items * shape.cluster / (waves + part_waves) / gpu.multiprocessors
    area = shape.rows * shape.columns

    # First comes the time of one block's step of the main loop.
    products = problem.math.sum_registers  # Each item of a stage takes this many MMAs: two if it is complex.
    mma = area / 32 * products
    if config.schedule == "cooperative":
        warpgroups = problem.tile_grid(config)[0] * shape.cluster_rows * shape.groups
        mma *= 1 - rates.skipped * (1 - ceil_div(problem.m, shape.rows // shape.groups) / warpgroups)
    energy = mma * rates.power_mma
    shared_reads = config.tile_m / 64 * (64 + config.tile_n) * products
    parts = 1 if demands.interleaved else demands.halves
    narrow_boxes = not problem.k_major_b and problem.math.item_size == 2 and shape.columns // parts % 64 != 0
    from_a, edge_a = _requests(shape.rows, shape.cluster_rows, problem.m, rates)
    if gathers := bool(demands.im2col and demands.im2col.packed):
        from_a = edge_a = 0
    from_a *= 1 + rates.unfilled * (1 - problem.k * problem.k_repeats / (problem.steps * problem.math.tile_k))
    from_b, edge_b = (
        each * (1 + narrow_boxes * rates.narrow_box)
        for each in _requests(shape.columns, shape.cluster_columns, problem.n, rates)
    )
    # No multicast serves rows that threads gather.
    sharers_a, sharers_b = (
        1 if demands.gathered == x else y for x, y in (("m", shape.cluster_columns), ("n", shape.cluster_rows))
    )
    fetched = from_a / sharers_a + from_b / sharers_b
    # A ping-pong kernel's epilogue shares TMA with the next tile's loads.
    boxes = area / demands.halves / staging.box_n * len(demands.loads + demands.stores)
    issued = (fetched + boxes / steps * pingpong * (waves > 1) * rates.box_request) * rates.issue
    requests = from_a + from_b
    distinct = fetched if split.span_tiles > 1 and not waves else distinct_lines(problem, config, config.band)
    distinct = min(distinct, fetched) if gathers else distinct
    drifted = rates.drift * (waves - 1) / (waves + rates.drift_waves) * (waves > 0)
    unmerged = distinct + (fetched - distinct) * (rates.scattered * (shape.cluster > 1) + drifted)
    l2 = busy * (requests * rates.l2_request + fetched * rates.l2_fetch + unmerged * rates.l2_line)
    refill = rates.latency / (resources.stages - 1)
    reading = shared_reads * rates.shared_read + gathers * shape.rows * rates.gather
    if problem.math.promotes:  # A warpgroup's own MMAs wait while it promotes its sums.
        alone = mma / shape.groups + rates.promotion + shape.accumulators * rates.promoted_sum
        mma = max(mma, alone)
    elif swapped:
        mma += rates.swapped_step if shape.groups == 1 else rates.swapped_pair
    elif shape.groups == 1 or pingpong:
        mma += rates.lone_step
    mma += demands.prologue * shape.rows * (_LONE_PROLOGUE if shape.groups == 1 or pingpong else _PROLOGUE)
    step = blend(rates.path_blend, mma, reading, requests * rates.request, issued, l2, refill)
    # The slowest block has its share of the tiles at each edge, and at least one.
    for edge, across in zip((edge_a + from_b, from_a + edge_b), problem.tile_grid(config)):
        slower = blend(rates.path_blend, step, edge * rates.edge_request) - step
        step += slower / min(waves + part_waves, across)
    step += rates.lockstep * (shape.cluster > 1 and config.cluster_k == 1 and not problem.math.promotes)

    # The epilogue's effort is counted in units of storing one 16-bit result by TMA.
    results = area / demands.halves
    moved = (sum(demands.loads) + sum(demands.stores)) / 2
    effort = results * (moved + 3 * (demands.direct_loads + demands.direct_stores))
    work = area * (demands.work + demands.row_vectors + 2 * demands.reductions + 8 * demands.interleaved + 6 * swapped)
    if pingpong:
        last = effort * rates.last_store + work / demands.halves * rates.instruction
        between = blend(rates.turn_blend, last, steps * step) - steps * step + rates.turn
    else:
        last = effort * rates.last_store + work * rates.instruction
        between = rates.tile + effort * rates.store + work * rates.instruction
        between -= results * sum(demands.stores) / 2 * (rates.store - rates.deferred_store) * staging.defer_stores
    path = waves * (steps * step + between) + (last - between) * (not part_waves)
    if split.span_tiles > 1:  # Stream-K's parts start at different steps, so each reads operands of its own.
        missed = problem.operand_bytes**2 / (problem.operand_bytes**2 + rates.cached_bytes**2)
        step = max(step, fetched * STAGE_LINE_BYTES * missed * rates.streamed_byte / gpu.architecture.memory_rate)
    path += part_waves * split.part_steps(steps) * step
    if config.cluster_k > 1:
        path += waves * (rates.split + rates.split_sum * area * (1 - 1 / config.cluster_k))

    block_steps = problem.tiles(config) * shape.cluster * steps / gpu.multiprocessors
    energy += shared_reads * rates.power_shared_read
    power = block_steps * (energy + (fetched + boxes / steps) * rates.power_request + distinct * rates.power_line)
    power *= rates.power_pingpong if pingpong else 1
    if demands.gathered:
        copying = 1 + _GATHERED_LINE * (shape.rows if demands.gathered == "m" else shape.columns) * 32 / area
        path, power = path * copying, power * copying
    start = rates.launch + rates.swapped_launch * swapped
    start += (rates.cluster_launch + rates.block_launch * shape.cluster) * (shape.cluster > 1)
    return start, blend(rates.bound_blend, path, power) * (1 if problem.math.item_size == 2 else rates.other_dtypes)


def _requests(tile: int, cluster: int, extent: int, rates: Rates) -> tuple[float, float]:
    """Returns the cost in TMA requests of one operand's stage, for its first tile and for its last.

    `tile`, `cluster` and `extent` are along the operand's M or N axis. Rows beyond its edge cost more than others.
    """
    beyond = min(tile, -extent % (tile * cluster))
    return min(tile, extent) + max(tile - extent, 0) * rates.outside, tile - beyond + beyond * rates.edge
