"""Describes ragged products for the choice of a config, which is made before the group sizes are known."""

import functools
from dataclasses import dataclass
from math import ceil

from jax_cutlass.plan import Config, Gpu, Needs, Problem, ceil_div
from jax_cutlass.plan.geometry import geometry

_SIZES = (1.07, 0.8, 0.45, 1.7)  # These multiples of the groups' mean size stand for a router's sizes.


@dataclass(frozen=True)
class MGrouped(Problem):
    """An M-grouped problem: the rows fall into groups, and each group has a B of its own."""

    def tiles(self, config: Config) -> int:
        # Each group may end with a partial tile. The rows in no group, before and after, make two more groups.
        (height, _), (_, columns) = geometry(config).cluster_tile, self.tile_grid(config)
        return (self.m + min(self.m, self.groups + 2) * (height - 1)) // height * columns * self.batch

    @functools.cached_property
    def stand_ins(self) -> tuple[tuple[float, Problem], ...]:
        return _stand_ins(self, "m", min(self.groups, self.m))

    def fewest_rows(self, gpu: Gpu) -> int:
        # A router can send most rows to a few groups, whose further tiles would read their weights again.
        if self.demands.dequant or not self.math.on_wgmma:
            return 0
        return min(self.m, 64 if gpu.architecture.has_wgmma else 32)

    @property
    def weights(self) -> int:
        return self.groups

    def needs(self, config: Config) -> tuple[Needs, Needs]:
        # A group starts at any row, so the rows cannot be the contiguous axis.
        a, b = super().needs(config)
        return a._replace(k_major=True), b


@dataclass(frozen=True)
class KGrouped(Problem):
    """A K-grouped problem: the terms fall into groups, and each group has a result of its own."""

    def tiles(self, config: Config) -> int:
        return super().tiles(config) * self.groups

    @functools.cached_property
    def stand_ins(self) -> tuple[tuple[float, Problem], ...]:
        return _stand_ins(self, "k", self.groups)

    @property
    def terms(self) -> int:
        return ceil_div(super().terms, self.groups)

    def needs(self, config: Config) -> tuple[Needs, Needs]:
        # A group starts at any term, and only single bytes can be read from there along a contiguous axis.
        if self.math.item_size == 1:
            return Needs(k_major=True, aligned=False), Needs(k_major=True, aligned=False)
        a, b = super().needs(config)
        return a._replace(k_minor=True), b._replace(k_minor=True)


def _stand_ins(problem: Problem, role: str, groups: int) -> tuple[tuple[float, Problem], ...]:
    total = getattr(problem, role)
    sizes = [min(ceil(total / groups * each), total) for each in _SIZES] if groups > 1 else [total]
    return tuple((1 / len(sizes), problem.as_dense(batch=problem.batch * groups, **{role: size})) for size in sizes)
