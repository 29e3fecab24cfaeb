"""Estimates the time of the decoding kernel, and whether it is faster than XLA. Masks are not counted."""

import math

from jax_cutlass.attention.decoding.tiles import STEP_KEYS, WARPS, Tiles
from jax_cutlass.backends import cost
from jax_cutlass.plan import Gpu, ceil_div

# These are cycles on an H100.
_START, _BLOCK, _MERGE, _PART = 3000, 2500, 3000, 40
_LATENCY, _BLOCK_RATE = 1300, 40  # A step takes at least so long, and a block loads at most so many bytes in a cycle.
_XLA_START = 3 * 4000  # XLA has at least three kernels.


def cycles(tiles: Tiles, splits: int, gpu: Gpu) -> float:
    """Returns the estimate, in which a warp's chain of steps and the time in memory overlap in part."""
    step = max(_LATENCY, WARPS * STEP_KEYS * _key_bytes(tiles) / _BLOCK_RATE)
    chain = ceil_div(tiles.count * splits, gpu.multiprocessors) * (_BLOCK + tiles.rounds(splits) * step)
    return _START + math.hypot(chain, _reading(tiles, gpu)) + (_MERGE + _PART * splits if splits > 1 else 0)


def why_slower(tiles: Tiles, splits: int, gpu: Gpu) -> str | None:
    """Returns why the pass is best left to XLA, or None."""
    if cycles(tiles, splits, gpu) < _XLA_START + 1.25 * _reading(tiles, gpu):
        return None
    return "it has too few keys to fill the decoding kernel's blocks, so no gain over XLA is expected"


def _key_bytes(tiles: Tiles) -> int:
    return 2 * (tiles.width + tiles.value_width)


def _reading(tiles: Tiles, gpu: Gpu) -> float:
    return cost.moving(tiles.planes * tiles.keys * _key_bytes(tiles), gpu)
