"""Assembles the back end of the Hopper family."""

from collections.abc import Iterator
from typing import Any

from jax_cutlass.backends.cost import Rates
from jax_cutlass.backends.hopper import catalog, cost, dequantization_cost, launch, limits, resources, source
from jax_cutlass.backends.kernel import Kernel
from jax_cutlass.backends.ports import Parts
from jax_cutlass.backends.templates import TemplateBackend
from jax_cutlass.plan.arch import Gpu
from jax_cutlass.plan.config import Config
from jax_cutlass.plan.geometry import Geometry
from jax_cutlass.plan.limits import MAX_EXTENT
from jax_cutlass.plan.problem import Demands, Needs, Problem
from jax_cutlass.plan.resources import Resources
from jax_cutlass.plan.split_k import Split


class Hopper(TemplateBackend):
    """The back end for persistent, warp-specialised kernels that load by TMA and multiply by wgmma."""

    name, arch_suffix = "hopper", "a"
    uses_tma = has_clusters = matches_cublas = True

    check = staticmethod(limits.check)
    geometry = staticmethod(resources.geometry_of)
    allocate = staticmethod(resources.allocate)
    tile_fields = staticmethod(catalog.tile_fields)
    sensible = staticmethod(catalog.sensible)
    splits = staticmethod(catalog.splits_of)
    instance = staticmethod(source.instance)
    grid = staticmethod(launch.grid)
    port_map = staticmethod(launch.port_map)
    can_gather = staticmethod(resources.can_gather)

    def needs(self, problem: Problem, config: Config) -> tuple[Needs, Needs]:
        # Only 16-bit items transpose on their way to wgmma. A swapped kernel can turn a wider B in registers.
        size, swapped = problem.math.item_size, config.schedule == "swapped"
        k_major = size == 1 or (size != 2 and not swapped)
        return Needs(k_major or swapped, aligned=True), Needs(k_major, aligned=True)

    def bounds(
        self,
        problem: Problem,
        config: Config,
        gpu: Gpu,
        resources: Resources,
        split: Split,
        rates: Rates,
        own: Any,
    ) -> tuple[float, float]:
        if problem.demands.dequant:
            return dequantization_cost.bounds(problem, config, gpu, resources, split, own)
        start, path, power = cost.bounds(problem, config, gpu, resources, split, own)
        factor = 1 if problem.math.item_size == 2 else rates.other_dtypes
        return start, cost.blend(rates.bound_blend, path, power) * factor

    def runs_any_rows(self, problem: Problem) -> bool:
        im2col = problem.demands.im2col
        by_tma = not im2col or (im2col.fits_tma and (problem.math.item_size == 2 or not im2col.is_wgrad))
        return problem.math.on_wgmma and by_tma

    def sums_in_order(self, config: Config, demands: Demands) -> bool:
        return not resources.is_warpwise(config, demands)

    def parts(self, config: Config, shape: Geometry, halves: int) -> Parts:
        if config.schedule != "swapped" and config.split_k == 1 and not config.stream_k:
            return Parts(64 * shape.row_blocks, shape.columns // halves, sliced=False)
        return super().parts(config, shape, halves)

    def counts(self, kernel: Kernel) -> Iterator[tuple[str, int, int]]:
        if kernel.problem.math.is_complex:
            yield "real numbers in each line of an operand", 2 * max(kernel.problem.k, kernel.problem.n), MAX_EXTENT
        yield from super().counts(kernel)
