"""Defines the back end of the Hopper family, with the tiles that it offers to the heuristic."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from jax_cutlass.backends import splits
from jax_cutlass.backends.hopper import cost, dequantization_cost, launch, limits, source
from jax_cutlass.backends.hopper.resources import allocate, can_gather, geometry_of, is_warpwise
from jax_cutlass.backends.kernel import Kernel
from jax_cutlass.backends.ports import Parts
from jax_cutlass.backends.templates import TemplateBackend
from jax_cutlass.plan import Architecture, Config, Demands, Geometry, Gpu, Math, Needs, Problem, Resources
from jax_cutlass.plan.geometry import geometry
from jax_cutlass.plan.limits import MAX_EXTENT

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


class Hopper(TemplateBackend):
    """The back end for persistent, warp-specialised kernels that load by TMA and multiply by wgmma."""

    name, arch_suffix = "hopper", "a"
    uses_tma = has_clusters = matches_cublas = True

    check = staticmethod(limits.check)
    geometry = staticmethod(geometry_of)
    allocate = staticmethod(allocate)
    instance = staticmethod(source.instance)
    operands = staticmethod(launch.operands)
    grid = staticmethod(launch.grid)
    port_map = staticmethod(launch.port_map)
    can_gather = staticmethod(can_gather)

    def needs(self, problem: Problem, config: Config) -> tuple[Needs, Needs]:
        # Only 16-bit items transpose on their way to wgmma. A swapped kernel can turn a wider B in registers.
        size, swapped = problem.math.item_size, config.schedule == "swapped"
        k_major = size == 1 or (size != 2 and not swapped)
        return Needs(k_major or swapped, aligned=True), Needs(k_major, aligned=True)

    def tile_fields(self, architecture: Architecture, math: Math) -> Iterator[dict[str, Any]]:
        if math.on_wgmma or math.parts_on_wgmma:
            for (schedule, m), widths in HOPPER_TILES.items():
                for n, (cluster_m, cluster_n) in itertools.product(widths, _CLUSTERS):
                    yield dict(schedule=schedule, tile_m=m, tile_n=n, cluster_m=cluster_m, cluster_n=cluster_n)
            for m, counts in CREWS.items():
                yield from ({"schedule": "swapped", "tile_m": m, "tile_n": 16, "crews": count} for count in counts)

    def sensible(self, problem: Problem, tile: Config) -> list[Config]:
        """Returns the tile unless its cluster would have idle blocks, would share little, or has four blocks."""
        dense, shape = problem.typical, geometry(tile)
        idle_rows = shape.cluster_rows > 1 and dense.m <= shape.rows
        idle_columns = shape.cluster_columns > 1 and dense.n <= shape.columns
        shares_little = shape.cluster > 1 and is_warpwise(tile, problem.demands)
        return [] if idle_rows or idle_columns or shares_little or shape.cluster == 4 else [tile]

    def splits(self, problem: Problem, tile: Config, resources: Resources, gpu: Gpu) -> Iterator[Config]:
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

    def cost_model(self, problem: Problem) -> tuple[Callable[..., tuple[float, float]], str]:
        demands = problem.demands
        if demands.dequant:
            return dequantization_cost.bounds, "dequant"
        if demands.im2col:
            return cost.bounds, "wgrad" if demands.im2col.is_wgrad else "fprop"
        return cost.bounds, demands.group_mode if demands.group_mode in ("m_grouped", "k_grouped") else "hopper"

    def runs_any_rows(self, problem: Problem) -> bool:
        im2col = problem.demands.im2col
        by_tma = not im2col or (im2col.fits_tma and (problem.math.item_size == 2 or not im2col.is_wgrad))
        return problem.math.on_wgmma and by_tma

    def sums_in_order(self, config: Config, demands: Demands) -> bool:
        return not is_warpwise(config, demands)

    def parts(self, config: Config, shape: Geometry, halves: int) -> Parts:
        if config.schedule != "swapped" and config.split_k == 1 and not config.stream_k:
            return Parts(64 * shape.row_blocks, shape.columns // halves, sliced=False)
        return super().parts(config, shape, halves)

    def counts(self, kernel: Kernel) -> Iterator[tuple[str, int, int]]:
        if kernel.problem.math.is_complex:
            yield "real numbers in each line of an operand", 2 * max(kernel.problem.k, kernel.problem.n), MAX_EXTENT
        yield from super().counts(kernel)
