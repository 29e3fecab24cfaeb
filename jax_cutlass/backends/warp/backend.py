"""Defines the back end of the warp family, which runs on every architecture, with the tiles that it offers."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from jax_cutlass.backends import splits
from jax_cutlass.backends.kernel import Kernel
from jax_cutlass.backends.templates import TemplateBackend
from jax_cutlass.backends.warp import cost, launch, limits, source, waits
from jax_cutlass.backends.warp.resources import allocate, geometry_of, has_skewed_weight, is_skewed, with_skew
from jax_cutlass.plan import Architecture, Config, Demands, Gpu, Math, Needs, Problem, Resources
from jax_cutlass.plan.geometry import geometry

# These kernels read any alignment, but more slowly. An operand that is read this often is worth padding first.
_MANY_READS = 2048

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


class Warp(TemplateBackend):
    """The back end for a multistage cp.async pipeline, and for a GEMV kernel that takes a few rows."""

    name = "warp"

    check = staticmethod(limits.check)
    geometry = staticmethod(geometry_of)
    allocate = staticmethod(allocate)
    instance = staticmethod(source.instance)
    operands = staticmethod(launch.operands)
    refine = staticmethod(with_skew)
    with_waits = staticmethod(waits.with_waits)

    def defaults(self, config: Config) -> dict[str, Any]:
        sizes = {"warp_m": config.tile_m, "warp_n": config.tile_n} if config.schedule == "multistage" else {}
        return {field: min(size, 64) for field, size in sizes.items() if isinstance(size, int)}

    def needs(self, problem: Problem, config: Config) -> tuple[Needs, Needs]:
        k_major = problem.math.item_size == 1  # No 8-bit items transpose on their way to a tensor core.
        a = Needs(k_major or config.schedule == "gemv", aligned=problem.n >= _MANY_READS)
        return a, Needs(k_major, aligned=problem.m >= _MANY_READS)

    def tile_fields(self, architecture: Architecture, math: Math) -> Iterator[dict[str, Any]]:
        for m, n, warp_m, warp_n in WARP_TILES:
            fields: dict[str, Any] = dict(schedule="multistage", tile_m=m, tile_n=n, warp_m=warp_m, warp_n=warp_n)
            most = architecture.shared_bytes // geometry(Config(**fields)).stage_bytes
            # One choice has as many stages as fit one block on a multiprocessor, and the other as many as fit two.
            for stages in sorted({min(most // blocks, 8 if m <= 64 else 4) for blocks in (1, 2)}):
                if stages >= 3 or stages == most:
                    yield fields | {"stages": stages}
        for m, n in GEMV_TILES if math.on_gemv else ():
            yield {"schedule": "gemv", "tile_m": m, "tile_n": n}

    def sensible(self, problem: Problem, tile: Config) -> list[Config]:
        """Returns the tile if it suits the problem's rows and alignment, and for a skewed weight a shallower one."""
        if not _suits(problem, tile):
            return []
        tile = _widened(tile, problem.demands)
        # Moving a skewed weight into place stalls a whole block, so more blocks gain more than more stages do.
        is_deep = is_skewed(problem, tile) and (tile.stages or 0) > 3
        return [tile, splits.varied(tile, "stages", 3)] if is_deep else [tile]

    def splits(self, problem: Problem, tile: Config, resources: Resources, gpu: Gpu) -> Iterator[Config]:
        # The lines of a skewed weight share their ends with the next tile's, so those tiles must stay in step.
        if tile.schedule != "gemv" and not is_skewed(problem, tile):
            yield from splits.stream_k(problem, tile, resources.wave(gpu))
        yield from splits.split_k(problem, tile, resources.wave(gpu))

    def cost_model(self, problem: Problem) -> tuple[Callable[..., tuple[float, float]], str]:
        return cost.bounds, "warp"

    def can_gather(self, config: Config, math: Math) -> bool:
        return True

    def sums_in_order(self, config: Config, demands: Demands) -> bool:
        return config.schedule != "gemv"

    def describe_precision(self, kernel: Kernel) -> str | None:
        if kernel.config.schedule == "gemv" and kernel.problem.math.unit == "tf32":  # It uses no tensor cores.
            return "multiplies at full precision"
        return super().describe_precision(kernel)


def _widened(tile: Config, demands: Demands) -> Config:
    """Returns the tile with warps that are twice as wide and half as tall, if only those hold a whole segment."""
    segments = demands.segments
    if not segments or tile.warp_n != 64 or tile.tile_n < 128 or segments.width_in(64):
        return tile
    return replace(tile, warp_m=max(geometry(tile).row_blocks * 8, 16), warp_n=128)


def _suits(whole: Problem, tile: Config) -> bool:
    problem = whole.typical
    if tile.schedule == "gemv":
        if has_skewed_weight(problem, tile) and problem.n * problem.k >= 2**22:  # A pipeline reads that faster.
            return False
        if min(problem.alignment_a, problem.alignment_b) < 16:  # Unaligned chunks leave registers for only one row.
            return tile.tile_m == 1 and problem.m <= 2
        return problem.m <= tile.tile_m
    # The cost of a skewed weight was fitted to no tiles that are taller than this.
    return bool(whole.demands.group_mode) or not is_skewed(problem, tile) or tile.tile_m < 2 * max(problem.m, 16)
