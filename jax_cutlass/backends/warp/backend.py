"""Assembles the back end of the warp family, which runs on every architecture."""

from collections.abc import Callable
from typing import Any

from jax_cutlass.backends.templates import TemplateBackend
from jax_cutlass.backends.warp import catalog, cost, launch, limits, resources, source
from jax_cutlass.plan import Config, Demands, Math, Needs, Problem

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

    def cost_model(self, problem: Problem) -> tuple[Callable[..., tuple[float, float]], str]:
        return cost.bounds, "warp"

    def can_gather(self, config: Config, math: Math) -> bool:
        return True

    def sums_in_order(self, config: Config, demands: Demands) -> bool:
        return config.schedule != "gemv"
