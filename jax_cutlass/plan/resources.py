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


def box_bytes(width: int, item_size: int) -> int:
    """Staging memory for 16 rows. The widest swizzle repeats every 1024 bytes, and boxes start there."""
    return ceil_div(16 * width * item_size, 1024) * 1024


def can_stage(loads: tuple[int, ...], stores: tuple[int, ...]) -> bool:
    """Whether the least staging for matrices of these item sizes leaves room for a useful pipeline."""
    return sum(box_bytes(32, size) for size in 2 * loads + stores) <= _MAX_STAGING_BYTES


def registers(config: Config, batched: bool) -> tuple[int, int]:
    """Of a thread that multiplies, and of one that loads. Only the simplest producer can do with 24."""
    if config.groups == 3:
        return 160, 32
    return (240, 24) if config.accumulators == 192 and config.split_k == 1 and not batched else (232, 40)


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
    box_n: int  # how many columns move at a time
    load_buffers: int
    load_buffer_bytes: int
    store_buffers: int
    store_buffer_bytes: int
    defer_stores: bool
    clears: bool  # whether the accumulators are set to 0 first, which lends their registers to the epilogue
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
    # Given registers, ptxas computes all of a gated tile before it stores any, and spills if there are several results.
    clears = demands.work > 2 and (demands.sides == 1 or len(demands.stores) == 1)
    # A swizzled row has 128 bytes at most.
    can_widen = config.tile_n // demands.sides % 64 == 0 and max(demands.loads + demands.stores, default=2) <= 2

    def fit(width: int, buffers: tuple[tuple[int, int], ...]) -> Resources | None:
        deepest = max(_ENOUGH_STAGES, config.min_stages)
        for stages in [config.stages] if config.stages else range(deepest, config.min_stages - 1, -1):
            for load_buffers, store_buffers in buffers:
                resources = Resources(
                    stages=stages,
                    box_n=width,
                    load_buffers=load_buffers,
                    load_buffer_bytes=sum(box_bytes(width, size) for size in demands.loads),
                    store_buffers=store_buffers,
                    store_buffer_bytes=sum(box_bytes(width, size) for size in demands.stores),
                    defer_stores=defer,
                    clears=clears,
                    unrolled=_unrolled(config, demands),
                    stage_bytes=config.stage_bytes,
                    warps=4 * config.groups,
                )
                if resources.shared_bytes <= HOPPER_SHARED_BYTES:
                    return resources
        return None

    # Counts of load buffers and store buffers, the best first.
    narrow = fit(32, ((4, 2), (3, 1), (2, 1)) if demands.loads else ((0, 4), (0, 2), (0, 1)))
    wide = fit(64, ((2, 1), (1, 1)) if demands.loads else ((0, 2), (0, 1))) if can_widen else None
    if narrow is None or wide is None:
        return narrow
    # Half as many requests for the inputs are worth a stage.
    return wide if wide.stages >= narrow.stages or (demands.loads and wide.stages >= 4) else narrow
