"""How a config lays its warps over a tile, in the rows and columns of the result."""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING

from jax_cutlass.plan.maths import STAGE_LINE_BYTES

if TYPE_CHECKING:
    from jax_cutlass.plan.config import Config

GEMV_THREADS = 512


@dataclass(frozen=True)
class Geometry:
    rows: int
    columns: int  # of accumulators, so it counts both sides of a gated product
    warps: int  # that hold accumulators
    row_blocks: int  # a warp has that many blocks of 16 rows,
    block_pitch: int  # which are that many rows apart,
    warp_columns: int  # by that many accumulators
    threads: int
    cluster_rows: int = 1  # how many blocks lie along each axis
    cluster_columns: int = 1
    cluster: int = 1
    encoded_bytes: int = 0  # that a quantized B takes of a stage
    warpwise: bool = False  # whether a Hopper kernel's warps have MMAs of their own, and one warp feeds them

    @property
    def groups(self) -> int:
        return self.warps // 4

    @property
    def accumulators(self) -> int:
        """Of one thread."""
        return self.row_blocks * self.warp_columns // 2

    @property
    def stage_bytes(self) -> int:
        return self.rows * STAGE_LINE_BYTES + (self.encoded_bytes or self.columns * STAGE_LINE_BYTES)


@functools.lru_cache(maxsize=8192)
def geometry(config: "Config", sides: int = 1) -> Geometry:
    m, n = config.tile_m, config.tile_n
    cluster = config.cluster_m * config.cluster_n * config.cluster_k
    if config.schedule == "gemv":
        return Geometry(m, n, n // (32 * sides), 1, 16, 32 * sides, GEMV_THREADS)
    if config.schedule == "multistage":
        assert config.warp_m and config.warp_n
        warps = m // config.warp_m * (n // config.warp_n)
        return Geometry(m, n, warps, config.warp_m // 16, 16, config.warp_n, 32 * warps)
    if config.schedule == "swapped":
        warps = m // (32 * sides)
        return Geometry(
            n, m, warps, n // 16, 16, 32 * sides, 32 * warps + 128, config.cluster_n, config.cluster_m, cluster
        )
    groups = 2 if config.schedule == "pingpong" else {64: 1, 192: 3}.get(m, 2)
    blocks = m // 64 if config.schedule == "pingpong" else m // 64 // groups
    return Geometry(m, n, 4 * groups, blocks, 64, n, 128 * (groups + 1), config.cluster_m, config.cluster_n, cluster)
