"""Lists the Hopper tiles that are offered, and picks those that the heuristic compares for a problem."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from jax_cutlass.backends import splits
from jax_cutlass.backends.hopper.resources import is_warpwise
from jax_cutlass.plan import Architecture, Config, Gpu, Math, Problem, Resources
from jax_cutlass.plan.geometry import geometry

# These are the widths, by schedule and height, of the Hopper tiles that were fastest for some measured problem.
HOPPER_TILES = {
    ("pingpong", 64): (32, 64, 128, 192, 256),
    ("pingpong", 128): (64, 128, 160, 192),
    ("pingpong", 192): (96, 128),
    ("cooperative", 64): (32, 64, 128),
    ("cooperative", 128): (32, 64, 128, 192, 256),
    ("cooperative", 192): (64, 96, 128, 192),
    ("cooperative", 256): (128, 160),
    ("swapped", 128): (16, 32, 64, 128),
    ("swapped", 256): (16, 32, 64, 128),
}
# Swap-AB tiles of 16 rows for quantized weights are offered with these counts of sliced-K crews, by tile_m.
CREWS = {64: (4, 6), 128: (2, 3, 4), 256: (2,)}
_CLUSTERS = ((1, 1), (2, 1), (1, 2), (2, 2))


def tile_fields(architecture: Architecture, math: Math) -> Iterator[dict[str, Any]]:
    if math.on_wgmma or math.parts_on_wgmma:
        for (schedule, m), widths in HOPPER_TILES.items():
            for n, (cluster_m, cluster_n) in itertools.product(widths, _CLUSTERS):
                yield {"schedule": schedule, "tile_m": m, "tile_n": n, "cluster_m": cluster_m, "cluster_n": cluster_n}
        for m, counts in CREWS.items():
            yield from ({"schedule": "swapped", "tile_m": m, "tile_n": 16, "crews": count} for count in counts)


def sensible(problem: Problem, tile: Config) -> list[Config]:
    """Returns the tile unless its cluster would have idle blocks, would share little, or has four blocks."""
    dense, shape = problem.typical, geometry(tile)
    idle_rows = shape.cluster_rows > 1 and dense.m <= shape.rows
    idle_columns = shape.cluster_columns > 1 and dense.n <= shape.columns
    shares_little = shape.cluster > 1 and is_warpwise(tile, problem.demands)
    return [] if idle_rows or idle_columns or shares_little or shape.cluster == 4 else [tile]


def splits_of(problem: Problem, tile: Config, resources: Resources, gpu: Gpu) -> Iterator[Config]:
    if tile.schedule == "pingpong":
        return
    yield from splits.stream_k(problem, tile, resources.wave(gpu))
    if tile.crews == 1:
        yield from splits.split_k(problem, tile, resources.wave(gpu), resources.resident)
    if tile.tile_n % 64 in (0, tile.tile_n):
        clusters = gpu.multiprocessors * resources.resident // geometry(tile).cluster
        for parts in range(2, min(clusters // problem.tiles(tile), problem.steps, 8) + 1):
            with contextlib.suppress(ValueError):
                yield splits.varied(tile, "cluster_k", parts)
