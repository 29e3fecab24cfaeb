"""Ragged products in NumPy, and what their tests share."""

import itertools

import numpy as np
from jax import lax
from support import wide

SUMMED = lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), [0], [])
SUM_CONFIGS = [
    "hopper_cooperative_128x256_c1x2_m8",
    "hopper_pingpong_128x128_c2x1_m2",
    "hopper_cooperative_192x96_c2x2_n2",
    "hopper_pingpong_64x256_c1x1_m8",
    "warp_multistage_64x64_w32x64_m2",
]
CONFIGS = [*SUM_CONFIGS, "hopper_swapped_128x16_c1x1_m8"]
# These are group sizes for 700 rows.
HAZARDS = [
    [0, 5, 0, 11, 0, 0],
    [0] * 6,
    [300, 0, 1, 127, 129, 64],
    [400, 1, 400, 7, 400, 9],  # more than there are
    [2**31 - 1] * 6,
    [-5, 70, -(2**31), 2**31 - 1, -1, 3],
    [0, 0, 0, 0, 0, 700],
    [699, 0, 0, 0, 0, 1],
]


def bounds(sizes, rows):
    return np.minimum(np.cumsum([0, *np.maximum(sizes, 0)], dtype=np.int64), rows)


def group_ids(sizes, rows):
    """A row in no group has the one after the last."""
    return np.searchsorted(bounds(sizes, rows)[1:], np.arange(rows), "right")


def rows_by_groups(x, w, sizes):
    x, w, edges = wide(x), wide(w), bounds(sizes, len(x))
    result = np.zeros((len(x), w.shape[-1]), x.dtype)
    for weight, start, end in zip(w, edges, edges[1:]):
        result[start:end] = x[start:end] @ weight
    return result


def sums_by_groups(x, y, sizes):
    x, y, edges = wide(x), wide(y), bounds(sizes, len(x))
    return np.stack([x[start:end].T @ y[start:end] for start, end in itertools.pairwise(edges)])


def random_sizes(rng, rows, count):
    """Skewed, and with a sum from a little under the rows to a little over."""
    return rng.multinomial(round(rows * rng.uniform(0.8, 1.1)), rng.dirichlet(np.full(count, 0.5))).astype(np.int32)
