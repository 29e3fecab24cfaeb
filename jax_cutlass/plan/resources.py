"""Divides a block's shared memory and registers between the pipeline and the epilogue."""

import functools
from dataclasses import dataclass

from jax_cutlass.plan.arch import HOPPER_SHARED_BYTES
from jax_cutlass.plan.config import Config
from jax_cutlass.plan.problem import Demands, ceil_div

_BARRIER_BYTES = 1024
_ENOUGH_STAGES = 8
_MAX_STAGING_BYTES = 16 * 1024  # of a warp. It leaves a tile of 128 by 128 three stages.
_MAX_UNROLLED_WORK = 8192  # of a thread for one tile


def slice_bytes(width: int, item_size: int) -> int:
    """Staging memory for 16 rows. The widest swizzle repeats every 1024 bytes, and slices start there."""
    return ceil_div(16 * width * item_size, 1024) * 1024


def can_stage(loads: tuple[int, ...], stores: tuple[int, ...]) -> bool:
    """Whether the least staging for matrices of these item sizes leaves room for a useful pipeline."""
    return sum(slice_bytes(32, size) for size in 2 * loads + stores) <= _MAX_STAGING_BYTES


def spare_registers(config: Config, demands: Demands) -> int:
    """An estimate of what a thread has left as its epilogue starts. Below 0, expect spills."""
    vectors = demands.row_vectors * 2 * ceil_div(config.tile_n // demands.sides, 64)
    vectors += demands.column_vectors * 2 * config.row_blocks
    moving = 2 * sum(demands.loads) + 24 * demands.direct_loads + 2 * max(sum(demands.stores) - 2, 0)
    computing = 8 * demands.reductions + min(demands.work // 4, 32) + 16 * (not _unrolled(config, demands))
    computing += 10 * demands.interleaved
    return config.max_accumulators + 22 - config.accumulators - vectors - moving - computing


def _unrolled(config: Config, demands: Demands) -> bool:
    return config.accumulators // demands.sides * demands.work <= _MAX_UNROLLED_WORK


@dataclass(frozen=True)
class Resources:
    stages: int
    slice_n: int  # how many columns the epilogue handles at a time
    load_buffers: int
    load_buffer_bytes: int
    store_buffers: int
    store_buffer_bytes: int
    defer_stores: bool
    unrolled: bool  # whether the function has a copy for each slice
    stage_bytes: int
    warps: int  # that multiply, each with staging memory of its own

    @property
    def staging_bytes(self) -> int:
        used = self.load_buffers * self.load_buffer_bytes + self.store_buffers * self.store_buffer_bytes
        return max(used, 1024)  # C++ has no empty arrays

    @property
    def shared_bytes(self) -> int:
        return self.stages * self.stage_bytes + self.warps * self.staging_bytes + _BARRIER_BYTES


@functools.lru_cache(maxsize=4096)
def allocate(config: Config, demands: Demands) -> Resources | None:
    """The deepest pipeline that fits, then the best staging beside it. None if nothing fits."""
    held = config.accumulators // demands.sides * sum(max(size, 2) for size in demands.stores) // 4
    spare = spare_registers(config, demands)
    fits = 0 < held <= config.max_accumulators - config.accumulators and (held <= spare or _unrolled(config, demands))
    defer = not config.pingpong and config.split_k == 1 and fits
    # A swizzled row has 128 bytes at most, and wide slices take more registers.
    wide = config.tile_n // demands.sides % 64 == 0 and max(demands.loads + demands.stores, default=2) <= 2
    wide = (
        wide and _unrolled(config, demands) and not demands.direct_loads and spare >= (16 if demands.work < 12 else 20)
    )
    # Width, load buffers and store buffers, the best first.
    if demands.loads:
        stagings = [(32, 4, 2), (32, 3, 1), (32, 2, 1)]
    else:
        stagings = [(64, 0, 2), (64, 0, 1)] * wide + [(32, 0, 4), (32, 0, 2), (32, 0, 1)]
    deepest = max(_ENOUGH_STAGES, config.min_stages)
    for stages in [config.stages] if config.stages else range(deepest, config.min_stages - 1, -1):
        for width, load_buffers, store_buffers in stagings:
            resources = Resources(
                stages=stages,
                slice_n=width,
                load_buffers=load_buffers,
                load_buffer_bytes=sum(slice_bytes(width, size) for size in demands.loads),
                store_buffers=store_buffers,
                store_buffer_bytes=sum(slice_bytes(width, size) for size in demands.stores),
                defer_stores=defer,
                unrolled=_unrolled(config, demands),
                stage_bytes=config.stage_bytes,
                warps=4 * config.groups,
            )
            if resources.shared_bytes <= HOPPER_SHARED_BYTES:
                return resources
    return None
