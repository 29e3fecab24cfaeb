"""Assembles the back end of the warp family, which runs on every architecture."""

from typing import Any

from jax_cutlass.backends.cost import Rates
from jax_cutlass.backends.templates import TemplateBackend
from jax_cutlass.backends.warp import catalog, cost, launch, limits, resources, source
from jax_cutlass.plan.arch import Gpu
from jax_cutlass.plan.config import Config
from jax_cutlass.plan.maths import Math
from jax_cutlass.plan.problem import Demands, Needs, Problem
from jax_cutlass.plan.resources import Resources
from jax_cutlass.plan.split_k import Split

# These kernels read any alignment, but more slowly. An operand that is read this often is worth padding first.
_MANY_READS = 2048


class Warp(TemplateBackend):
    """The back end for a multistage cp.async pipeline, and for a GEMV kernel that takes a few rows."""

    name = "warp"

    check = staticmethod(limits.check)
    geometry = staticmethod(resources.geometry_of)
    allocate = staticmethod(resources.allocate)
    tile_fields = staticmethod(catalog.tile_fields)
    sensible = staticmethod(catalog.sensible)
    splits = staticmethod(catalog.splits_of)
    instance = staticmethod(source.instance)
    grid = staticmethod(launch.grid)
    refine = staticmethod(resources.with_skew)

    def defaults(self, config: Config) -> dict[str, Any]:
        sizes = {"warp_m": config.tile_m, "warp_n": config.tile_n} if config.schedule == "multistage" else {}
        return {field: min(size, 64) for field, size in sizes.items() if isinstance(size, int)}

    def needs(self, problem: Problem, config: Config) -> tuple[Needs, Needs]:
        k_major = problem.math.item_size == 1  # No 8-bit items transpose on their way to a tensor core.
        a = Needs(k_major or config.schedule == "gemv", aligned=problem.n >= _MANY_READS)
        return a, Needs(k_major, aligned=problem.m >= _MANY_READS)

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
        return cost.bounds(problem, config, gpu, resources, split, rates.warp)

    def can_gather(self, config: Config, math: Math) -> bool:
        return True

    def sums_in_order(self, config: Config, demands: Demands) -> bool:
        return config.schedule != "gemv"
