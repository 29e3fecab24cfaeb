"""Estimates whether attention's kernels are faster than XLA, which writes every score to memory."""

import math

from jax_cutlass.attention.kernels import tiling
from jax_cutlass.attention.spec import BATCH, GROUP, HEAD, KEY, QUERY, Arrays, Attention
from jax_cutlass.backends import cost
from jax_cutlass.plan import Gpu, ceil_div
from jax_cutlass.runtime import environment

# These are cycles of the forward pass on an H100. The backward pass favours the kernels more.
_START, _TILE, _LEAST_BLOCK = 14000, 3000, 1700  # Ours has two or three launches, and its softmax bounds narrow heads.
_RATE = 0.7 * 2048  # A multiprocessor does so many of our multiplications in a cycle.
_XLA_START, _SCORE_BYTES = 3 * 4000, 8  # XLA has at least three kernels, and writes and reads 16-bit scores twice.


def why_slower(spec: Attention, arrays: Arrays, gpu: Gpu, shards: int = 1) -> str | None:
    """Returns why attention is best left to XLA, or None. Masks are not counted, since their values are unknown.

    XLA divides its work between all the `shards`, and the kernels between as many as divide the batch and the heads.
    """
    if environment.batch_invariant():
        return None
    extents, widths = arrays.extents(spec), (arrays.query.shape[-1], arrays.value.shape[-1])
    planes, queries, keys = extents[BATCH] * extents[HEAD] * extents[GROUP], extents[QUERY], extents[KEY]
    traffic = 2 * (planes * queries + planes // extents[GROUP] * keys) * sum(widths)
    if _SCORE_BYTES * planes * queries * keys < traffic:  # So it is in decoding, where XLA also fuses a cache's slice.
        return "its scores take fewer bytes than its keys and values, so no gain over XLA is expected"
    parts = math.gcd(planes, shards)
    waves = ceil_div(planes // parts * ceil_div(queries, tiling.TILE_ROWS), gpu.multiprocessors)
    block = max(_LEAST_BLOCK, tiling.TILE_ROWS**2 * sum(map(tiling.padded, widths)) / _RATE)
    ours = _START + max(waves * (_TILE + ceil_div(keys, tiling.TILE_ROWS) * block), cost.moving(traffic / parts, gpu))
    theirs = _XLA_START + cost.moving((traffic + _SCORE_BYTES * planes * queries * keys) / shards, gpu)
    return (
        None if ours < theirs else "it has too few scores to fill the kernels' tiles, so no gain over XLA is expected"
    )
