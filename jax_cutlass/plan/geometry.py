"""Describes how a config lays its warps over a tile, in the rows and columns of the result."""

import functools
from dataclasses import dataclass

from jax_cutlass.plan.config import Config
from jax_cutlass.plan.family import family_of
from jax_cutlass.plan.maths import STAGE_LINE_BYTES


@dataclass(frozen=True)
class Geometry:
    """The shape of one block's tile, its division between warps, and the shape of its cluster."""

    rows: int
    columns: int  # The columns of accumulators, which count both halves of a gated product.
    warps: int  # The warps that hold accumulators.
    row_blocks: int  # The count of blocks of 16 rows that one warp has.
    block_pitch: int  # The distance in rows between those blocks.
    warp_columns: int  # The columns of accumulators that one warp has.
    threads: int
    cluster_rows: int = 1  # A cluster has this many blocks along the rows.
    cluster_columns: int = 1
    cluster: int = 1
    encoded_bytes: int = 0  # The part of a stage that a quantized B takes.
    warpwise: bool = False  # Whether a Hopper kernel's warps have MMAs of their own, and one warp feeds them.

    @functools.cached_property
    def cluster_tile(self) -> tuple[int, int]:
        """The rows and the columns of the tile that the blocks of a cluster compute together."""
        return self.rows * self.cluster_rows, self.columns * self.cluster_columns

    @property
    def groups(self) -> int:
        """The count of warpgroups that hold accumulators."""
        return self.warps // 4

    @property
    def accumulators(self) -> int:
        """The count of accumulators that one thread holds."""
        return self.row_blocks * self.warp_columns // 2

    @property
    def stage_bytes(self) -> int:
        return self.rows * STAGE_LINE_BYTES + (self.encoded_bytes or self.columns * STAGE_LINE_BYTES)


@functools.lru_cache(maxsize=8192)
def geometry(config: Config, halves: int = 1) -> Geometry:
    """Returns how the config lays its warps over a tile. `halves` is 2 for a gated product."""
    return family_of(config).geometry(config, halves)
