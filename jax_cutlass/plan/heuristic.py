"""Chooses a config in three steps: candidates, cost, choice."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace

from jax_cutlass.plan import catalog, cost, order
from jax_cutlass.plan.arch import Gpu
from jax_cutlass.plan.config import Config
from jax_cutlass.plan.division import divide
from jax_cutlass.plan.geometry import geometry
from jax_cutlass.plan.problem import Problem
from jax_cutlass.plan.resources import Resources, allocate, with_skew
from jax_cutlass.plan.stand_ins import typical

# A few rows count as the next of these, so that a decoder whose batch changes compiles few kernels.
_ROW_COUNTS = (1, 2, 4, 16, 32, 64, 128, 192, 256, 384)


def candidates(problem: Problem, gpu: Gpu) -> dict[Config, Resources]:
    """The configs worth comparing."""
    found = {}
    for tile in _tiles(problem, gpu):
        resources = allocate(tile, problem.math, problem.demands, gpu.architecture)
        if isinstance(resources, Resources) and _is_sensible(problem, tile, gpu):
            found[tile] = resources
            for config in (
                () if problem.invariant or problem.demands.listing else _splits(problem, tile, resources, gpu)
            ):
                split = allocate(config, problem.math, problem.demands, gpu.architecture)
                if isinstance(split, Resources):
                    found[config] = split
    # Splitting K lifts the epilogue out of the kernel, but is no reason to drop all the others.
    enough = min(0, max(each.spare_registers for config, each in found.items() if config.split_k == 1))
    return {config: each for config, each in found.items() if each.spare_registers >= enough}


def _tiles(problem: Problem, gpu: Gpu) -> Iterator[Config]:
    for tile in catalog.tiles(gpu.architecture, problem.math):
        yield tile
        # Moving a skewed weight into place stalls a whole block, so more blocks gain more than more stages do.
        if problem.is_skewed(tile) and (tile.stages or 0) > 3:
            yield _varied(tile, "stages", 3)


def is_invariant(problem: Problem, config: Config, gpu: Gpu) -> bool:
    """Every tile of one family adds a row's terms in the same order, unless it divides K or has MMAs of the other's."""
    unfolds = problem.demands.unfolds
    by_tma = not unfolds or (unfolds.fits_tma and (problem.math.item_size == 2 or not unfolds.sums_places))
    family = "hopper" if "hopper" in gpu.architecture.families and problem.math.on_wgmma and by_tma else "warp"
    divides = config.schedule == "gemv" or config.divides_k
    return config.family == family and not (divides or problem.demands.shape(config).warpwise)


def _is_sensible(whole: Problem, config: Config, gpu: Gpu) -> bool:
    problem, shape = typical(whole), geometry(config)
    if problem.invariant and not is_invariant(problem, config, gpu):
        return False
    if config.schedule == "gemv":
        if problem.has_skewed_weight(config) and problem.n * problem.k >= 2**22:  # a pipeline reads that faster
            return False
        if min(problem.alignment_a, problem.alignment_b) < 16:  # its chunks leave registers for one row
            return shape.rows == 1 and problem.m <= 2
        return problem.m <= shape.rows
    if problem.is_skewed(config) and not whole.demands.listing:  # its rates were fitted to no taller tiles
        return shape.rows < 2 * max(problem.m, 16)
    idle_rows = shape.cluster_rows > 1 and problem.m <= shape.rows
    idle_columns = shape.cluster_columns > 1 and problem.n <= shape.columns
    shares_little = shape.cluster > 1 and problem.demands.shape(config).warpwise
    return not (idle_rows or idle_columns or shares_little or shape.cluster == 4)


def _fewest_rows(problem: Problem, gpu: Gpu) -> int:
    """Of a tile. A router can send most rows to a few groups, whose further tiles would read their weights again."""
    if problem.demands.listing != "rows" or problem.demands.decoding or not problem.math.on_wgmma:
        return 0
    return min(problem.m, 64 if "hopper" in gpu.architecture.families else 32)


def _splits(problem: Problem, tile: Config, resources: Resources, gpu: Gpu) -> Iterator[Config]:
    """The ways to divide K that give idle multiprocessors work."""
    tiles, wave = problem.tiles(tile), resources.wave(gpu)
    if tile.schedule == "pingpong":
        return
    # Streamed tiles are at different steps. A quantized weight's lines are too short to be read alone, and those of a
    # skewed one share their ends with the next tile's.
    reads_alone = not (problem.demands.decoding or problem.is_skewed(tile))
    if wave < 2 * tiles < 8 * wave and tile.schedule != "gemv" and reads_alone:
        streamed = _varied(tile, "stream_k", True)
        yield from [streamed] * bool(divide(problem, streamed, wave).spans)
    most = min(wave // tiles, problem.steps // 2, 1024)
    counts = {most, most // 2, most // resources.resident if tile.family == "hopper" else 0}
    yield from (_varied(tile, "split_k", parts) for parts in counts if parts > 1 and tile.crews == 1)
    if tile.family == "hopper" and tile.tile_n % 64 in (0, tile.tile_n):
        clusters = gpu.multiprocessors * resources.resident // geometry(tile).cluster
        for parts in range(2, min(clusters // tiles, problem.steps, 8) + 1):
            with contextlib.suppress(ValueError):
                yield _varied(tile, "cluster_k", parts)


@functools.lru_cache(maxsize=8192)
def _varied(config: Config, field: str, value: int) -> Config:
    return replace(config, **{field: value})  # type: ignore[arg-type]


def ranked(problem: Problem, gpu: Gpu) -> list[tuple[float, Config]]:
    """Each candidate's cycles, the fastest first."""
    costs = []
    for candidate, resources in candidates(problem, gpu).items():
        config = _varied(candidate, "band", order.band(problem, candidate, gpu))
        resources = with_skew(resources, problem, config, gpu.architecture)
        costs.append((cost.cycles(problem, config, gpu, resources), config))
    return sorted(costs, key=lambda entry: entry[0])


@functools.lru_cache(maxsize=4096)
def _leaders(problem: Problem, gpu: Gpu) -> list[tuple[float, Config]]:
    """The best config of each schedule, the fastest first."""
    best: dict[str, tuple[float, Config]] = {}
    ranking, fewest = ranked(problem, gpu), _fewest_rows(problem, gpu)
    for entry in [each for each in ranking if geometry(each[1]).rows >= fewest] or ranking:
        best.setdefault(entry[1].schedule, entry)
    return list(best.values())


def choose(problem: Problem, gpu: Gpu) -> Config:
    rows = next((count for count in _ROW_COUNTS if count >= problem.m), problem.m)
    best = _leaders(replace(problem, m=rows), gpu)[0][1]
    return replace(best, band=order.band(problem, best, gpu))


def hides_stores(problem: Problem, gpu: Gpu) -> bool:
    """Whether ping-pong beats every other kernel. That is so for short sums, where it beats cuBLAS too."""
    (least, chosen), *others = _leaders(problem, gpu)
    several_waves = problem.tiles(chosen) * geometry(chosen).cluster > 2 * gpu.multiprocessors
    return chosen.schedule == "pingpong" and several_waves and all(cycles > 1.02 * least for cycles, _ in others)
