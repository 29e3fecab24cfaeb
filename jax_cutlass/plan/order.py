"""Chooses the raster swizzle with which tiles that run together read the least.

The tile scheduler in backends/common/scheduler.cuh visits the tiles in that order.
"""

import math

from jax_cutlass.plan.arch import Gpu
from jax_cutlass.plan.config import Config
from jax_cutlass.plan.geometry import Geometry, geometry
from jax_cutlass.plan.maths import ceil_div
from jax_cutlass.plan.problem import Problem

# How much of a band's operand survives in L2 from one wave to the next.
_RESIDENT_BYTES = 16 * 2**20
_GROUP = 16  # This many multiprocessors merge their requests for the same lines.


def band(problem: Problem, config: Config, gpu: Gpu) -> int:
    """Returns the width of the raster swizzle, in tiles.

    A square wave reads the least, unless a narrower band can keep its rows of A in L2. Where a wave holds whole rows of
    tiles anyway, the band can suit a group of multiprocessors.
    """
    if problem.raster_swizzle:
        return problem.raster_swizzle
    problem = problem.typical
    shape, (rows, columns) = geometry(config), problem.tile_grid(config)
    height, width = shape.cluster_tile
    wave = gpu.multiprocessors / shape.cluster
    square = max(1, round(math.sqrt(wave * width / height)))
    if min(rows, square) * columns <= wave:
        widths = [min(rows, each) for each in (4, 8, 2, 1, 16)]
        return min(widths, key=lambda each: _distinct_lines(problem, shape, rows, columns, each))
    resident = _RESIDENT_BYTES // (problem.math.item_size * height * problem.k * problem.k_repeats)
    best = min(square, resident) if 2 * resident >= square else square
    return ceil_div(rows, ceil_div(rows, best))  # This makes the last band as wide as the others.


def distinct_lines(problem: Problem, config: Config, band: int) -> float:
    """Returns how many rows and columns a group of multiprocessors fetches in a step, for each of its blocks."""
    return _distinct_lines(problem, geometry(config), *problem.tile_grid(config), band)


def _distinct_lines(problem: Problem, shape: Geometry, rows: int, columns: int, band: int) -> float:
    tiles = min(_GROUP / shape.cluster, rows * columns)
    down = max(min(band, rows, tiles), tiles / columns)
    height, width = map(min, shape.cluster_tile, (problem.m, problem.n))
    return (down * height + tiles / down * width) / (tiles * shape.cluster_rows * shape.cluster_columns)
