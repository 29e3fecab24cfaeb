"""Decides which tiles are summed whole, and which by split-K or stream-K.

The tile scheduler in backends/common/scheduler.cuh follows this split.
"""

from dataclasses import dataclass

from jax_cutlass.plan.config import Config
from jax_cutlass.plan.geometry import geometry
from jax_cutlass.plan.problem import Problem, ceil_div

_MIN_PART_STEPS = 4


@dataclass(frozen=True)
class Split:
    """How a problem's tiles are divided along K.

    The first `whole_tiles` are not divided. The rest form `spans` of `span_tiles` tiles each. The K steps of a span are
    laid end to end, and cut evenly into `span_parts` parts.
    """

    whole_tiles: int
    spans: int = 0
    span_tiles: int = 1
    span_parts: int = 1

    @property
    def items(self) -> int:
        """The count of work tiles, which are the whole tiles and the parts of the spans."""
        return self.whole_tiles + self.spans * self.span_parts

    @property
    def split_tiles(self) -> int:
        return self.spans * self.span_tiles

    @property
    def slots(self) -> int:
        """How many tiles of partial sums the workspace holds."""
        return self.spans * (self.span_parts + self.span_tiles - 1)


def plan_split(problem: Problem, config: Config, wave: int) -> Split:
    """Returns how the config's split-K or stream-K divides the tiles, where `wave` clusters run at once."""
    tiles, steps = problem.tiles(config), problem.steps
    if config.split_k > 1:
        return Split(0, tiles, 1, min(config.split_k, steps))
    rest = tiles % wave if config.stream_k else 0
    parts = min(wave, rest * steps // _MIN_PART_STEPS)
    if rest == 0 or parts <= rest or rest * steps >= 2**31:
        return Split(tiles)
    # Parts that start at the same steps of their tiles share operands in L2, which is worth a few idle clusters.
    if parts // rest > 1 and parts // rest * rest >= 0.85 * parts:
        return Split(tiles - rest, rest, 1, parts // rest)
    return Split(tiles - rest, 1, rest, parts)


def slot_shape(problem: Problem, config: Config) -> tuple[int, int]:
    """Returns the most rows and columns of results that a cluster's tile can have."""
    shape, halves = geometry(config), problem.demands.halves
    height = min(shape.rows * shape.cluster_rows, ceil_div(problem.m, 16) * 16)
    return height, min(shape.columns * shape.cluster_columns // halves, ceil_div(problem.n // halves, 32) * 32)


def slices(problem: Problem, config: Config) -> int:
    """Returns how many subtiles of 16 by 32 one slot of the workspace holds."""
    height, width = slot_shape(problem, config)
    return ceil_div(height, 16) * width // 32


def workspace_bytes(problem: Problem, config: Config, split: Split) -> int:
    return split.slots * slices(problem, config) * 16 * 32 * problem.demands.halves * problem.math.accumulator_size


def max_finish_teams(problem: Problem) -> int:
    return 4 if problem.math.accumulator_size == 4 else 1


def finish_teams(problem: Problem, split: Split) -> int:
    """Returns how many teams of 128 threads add the partial sums of one subtile, in partials.cuh."""
    slots = ceil_div(split.span_parts, split.span_tiles)
    return min(ceil_div(slots * problem.demands.halves, 8), max_finish_teams(problem))


def finish_ahead_bytes(config: Config) -> int:
    """Returns how much each thread of the reduction kernel loads at once. More takes registers, so fewer blocks run."""
    return 288 if config.split_k > 32 else 128
