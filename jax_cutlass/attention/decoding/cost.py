"""Estimates the time of the decoding kernel, and whether it is faster than XLA. Masks are not counted."""

import math

from jax_cutlass.attention.decoding.tiles import STEP_KEYS, WARPS, Tiles, forms_cluster
from jax_cutlass.backends import cost
from jax_cutlass.plan import Gpu, ceil_div

# These are cycles on an H100.
_START, _BLOCK, _IN_CLUSTER = 4500, 2500, 1000
_MERGE, _PART_COLUMN = 3000, 0.6  # A second launch takes so long, and so much more for each column of each split.
_LATENCY, _BLOCK_RATE = 1300, 35  # A step takes at least so long, and a block loads at most so many bytes in a cycle.
_XLA_START = 3 * 4500  # XLA has at least three kernels.
_CUT = 12000  # A layer loses about so much where XLA's kernels cut its chain.


def cycles(tiles: Tiles, splits: int, gpu: Gpu) -> float:
    """Returns the estimate, in which a warp's series of steps and the time in memory overlap in part."""
    step = max(_LATENCY, WARPS * STEP_KEYS * _key_bytes(tiles) / _BLOCK_RATE)
    cluster = splits if forms_cluster(splits, gpu) else 1
    series = ceil_div(tiles.count * splits, gpu.room_for(cluster)) * (_BLOCK + tiles.rounds(splits) * step)
    merging = _IN_CLUSTER if cluster > 1 else _MERGE + _PART_COLUMN * splits * tiles.value_width
    return _START + math.hypot(series, _reading(tiles, gpu)) + (merging if splits > 1 else 0)


def why_slower(tiles: Tiles, splits: int, gpu: Gpu, in_chain: bool = False) -> str | None:
    """Returns why the pass is best left to XLA, or None."""
    if cycles(tiles, splits, gpu) < _XLA_START + 1.25 * _reading(tiles, gpu) + (_CUT if in_chain else 0):
        return None
    return "it has too few keys to fill the decoding kernel's blocks, so no gain over XLA is expected"


def _key_bytes(tiles: Tiles) -> int:
    return 2 * (tiles.width + tiles.value_width)


def _reading(tiles: Tiles, gpu: Gpu) -> float:
    return cost.moving(tiles.planes * tiles.keys * _key_bytes(tiles), gpu)
