"""Lists the warp tiles that are offered, and picks those that the heuristic compares for a problem."""

import itertools
from collections.abc import Iterator
from typing import Any

from jax_cutlass.backends import splits
from jax_cutlass.backends.warp.resources import has_skewed_weight, is_skewed
from jax_cutlass.plan.arch import Architecture, Gpu
from jax_cutlass.plan.config import Config
from jax_cutlass.plan.geometry import geometry
from jax_cutlass.plan.maths import Math
from jax_cutlass.plan.problem import Problem
from jax_cutlass.plan.resources import Resources
from jax_cutlass.plan.stand_ins import typical

# Each multistage tile, with one warp's part of it. Wide accumulators get those that fit their registers.
WARP_TILES = (
    (16, 32, 16, 32),
    (16, 64, 16, 32),
    (16, 128, 16, 32),
    (16, 128, 16, 64),
    (16, 256, 16, 64),
    (32, 32, 16, 32),
    (32, 64, 16, 32),
    (32, 128, 16, 64),
    (32, 128, 32, 32),
    (64, 32, 16, 32),
    (64, 64, 16, 64),
    (64, 64, 32, 32),
    (64, 128, 32, 32),
    (64, 128, 32, 64),
    (128, 64, 64, 32),
    (128, 128, 32, 64),
    (128, 128, 64, 32),
    (128, 128, 64, 64),
    (128, 256, 64, 64),
    (256, 128, 64, 64),
)
GEMV_TILES = tuple(itertools.product((1, 2, 4), (32, 64, 128)))


def tile_fields(architecture: Architecture, math: Math) -> Iterator[dict[str, Any]]:
    for m, n, warp_m, warp_n in WARP_TILES:
        fields: dict[str, Any] = dict(schedule="multistage", tile_m=m, tile_n=n, warp_m=warp_m, warp_n=warp_n)
        most = architecture.shared_bytes // geometry(Config(**fields)).stage_bytes
        # One choice has as many stages as fit one block on a multiprocessor, and the other as many as fit two.
        for stages in sorted({min(most // blocks, 8 if m <= 64 else 4) for blocks in (1, 2)}):
            if stages >= 3 or stages == most:
                yield fields | {"stages": stages}
    for m, n in GEMV_TILES if math.on_gemv else ():
        yield {"schedule": "gemv", "tile_m": m, "tile_n": n}


def sensible(problem: Problem, tile: Config) -> list[Config]:
    """Returns the tile if it suits the problem's rows and alignment, and for a skewed weight a shallower one too."""
    if not _suits(problem, tile):
        return []
    # Moving a skewed weight into place stalls a whole block, so more blocks gain more than more stages do.
    return [tile, splits.varied(tile, "stages", 3)] if is_skewed(problem, tile) and (tile.stages or 0) > 3 else [tile]


def _suits(whole: Problem, tile: Config) -> bool:
    problem = typical(whole)
    if tile.schedule == "gemv":
        if has_skewed_weight(problem, tile) and problem.n * problem.k >= 2**22:  # A pipeline reads that faster.
            return False
        if min(problem.alignment_a, problem.alignment_b) < 16:  # Unaligned chunks leave registers for only one row.
            return tile.tile_m == 1 and problem.m <= 2
        return problem.m <= tile.tile_m
    # The cost of a skewed weight was fitted to no tiles that are taller than this.
    return bool(whole.demands.group_mode) or not is_skewed(problem, tile) or tile.tile_m < 2 * max(problem.m, 16)


def splits_of(problem: Problem, tile: Config, resources: Resources, gpu: Gpu) -> Iterator[Config]:
    # The lines of a skewed weight share their ends with the next tile's, so those tiles must stay in step.
    if tile.schedule != "gemv" and not is_skewed(problem, tile):
        yield from splits.stream_k(problem, tile, resources.wave(gpu))
    yield from splits.split_k(problem, tile, resources.wave(gpu))
