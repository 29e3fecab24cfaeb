"""Chooses a config in three steps: candidates, cost, choice."""

import contextlib
import functools
import itertools
import math
from dataclasses import replace

from jax_cutlass.plan import cost
from jax_cutlass.plan.arch import Gpu
from jax_cutlass.plan.config import Config
from jax_cutlass.plan.problem import Problem, ceil_div
from jax_cutlass.plan.resources import allocate, spare_registers

# The tiles that were fastest for some measured problem: widths, by schedule and height.
_TILES = {
    ("pingpong", 64): (32, 64, 128, 192, 256),
    ("pingpong", 128): (64, 128, 160, 192),
    ("pingpong", 192): (96, 128),
    ("cooperative", 128): (64, 128, 192, 256),
    ("cooperative", 192): (64, 96, 128, 192),
    ("cooperative", 256): (128, 160),
}
_CLUSTERS = ((1, 1), (2, 1), (1, 2))
# How much of a band's operand survives in L2 from one wave to the next.
_RESIDENT_BYTES = 16 * 2**20


@functools.cache
def _all_candidates() -> tuple[Config, ...]:
    found = []
    for (schedule, tile_m), widths in _TILES.items():
        for tile_n, (cluster_m, cluster_n), split_k in itertools.product(widths, _CLUSTERS, range(1, 9)):
            fields = {"tile_m": tile_m, "tile_n": tile_n, "cluster_m": cluster_m, "cluster_n": cluster_n}
            if split_k == 1 or (tile_n % 64 == 0 and tile_m < 256):
                with contextlib.suppress(ValueError):
                    found.append(Config(schedule=schedule, split_k=split_k, **fields))  # type: ignore[arg-type]
    return tuple(found)


def candidates(problem: Problem, gpu: Gpu) -> list[Config]:
    """The configs worth comparing."""

    def sensible(config: Config) -> bool:
        if config.split_k > 1 and problem.tiles(config) * config.cluster > 2 * gpu.multiprocessors:
            return False
        idle_rows = config.cluster_m > 1 and problem.m <= config.tile_m
        idle_columns = config.cluster_n > 1 and problem.n <= config.tile_n
        whole_sides = config.tile_n % (32 * problem.demands.sides) == 0
        return whole_sides and not (idle_rows or idle_columns) and allocate(config, problem.demands) is not None

    spare = {config: spare_registers(config, problem.demands) for config in _all_candidates() if sensible(config)}
    enough = min(0, max(spare.values()))
    return [config for config in spare if spare[config] >= enough]


@functools.lru_cache(maxsize=4096)
def choose(problem: Problem, gpu: Gpu) -> Config:
    best = min(candidates(problem, gpu), key=lambda config: cost.cycles(problem, config, gpu))
    return replace(best, band=_band(problem, best, gpu))


@functools.lru_cache(maxsize=4096)
def hides_stores(problem: Problem, gpu: Gpu) -> bool:
    """Whether ping-pong beats every cooperative kernel. That is so for short sums, where it beats cuBLAS too."""
    chosen = choose(problem, gpu)
    others = (cost.cycles(problem, config, gpu) for config in candidates(problem, gpu) if not config.pingpong)
    several_waves = problem.tiles(chosen) * chosen.cluster > 2 * gpu.multiprocessors
    return several_waves and min(others, default=math.inf) > 1.02 * cost.cycles(problem, chosen, gpu)


def _band(problem: Problem, config: Config, gpu: Gpu) -> int:
    """A square wave reads the least, unless a narrower band can keep its rows of A in L2."""
    height, width = config.tile_m * config.cluster_m, config.tile_n * config.cluster_n
    square = max(1, round(math.sqrt(gpu.multiprocessors / config.cluster * width / height)))
    resident = _RESIDENT_BYTES // (2 * height * problem.k * problem.k_repeats)
    band = min(square, resident) if 2 * resident >= square else square
    rows = problem.tile_grid(config)[0]
    return ceil_div(rows, ceil_div(rows, band))  # the last band is as wide as the others
