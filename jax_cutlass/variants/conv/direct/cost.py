"""Estimates the time of a direct kernel, and chooses its grid and its config by that. Times are in cycles."""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import get_args

from jax_cutlass.backends import cost
from jax_cutlass.plan import Config, Gpu, ceil_div
from jax_cutlass.plan.config import DirectSchedule
from jax_cutlass.variants.conv.direct.problem import Problem
from jax_cutlass.variants.conv.direct.tiling import (
    MAX_REGISTERS,
    SCHEDULERS,
    Block,
    MmaTile,
    Tile,
    suits,
    tile_of,
    warps_with,
)
from jax_cutlass.variants.conv.windows import FILTER, RESULT

WIDTHS, FEATURES, STAGES = (1, 2, 3, 4, 5, 6, 7, 8, 14, 16), (1, 2, 4, 8), (1, 2, 3)
# These are fitted to timings on an H100.
_START = 8500
_LATENCY, _LATE = 560, 0.45  # A load takes so long, and is issued this share of a step after its turn.
_ISSUED, _HIDING = 0.9, 0.7  # Many warps use this share of a scheduler's cycles. Few lack so many warps' worth.
_BANDWIDTH, _WRITING = 0.93, 1.2  # The share of the memory's rate, and the cost of a written byte.
_STRADDLING = 0.3  # A block that writes parts of lines adds this share to that.
_REREAD = 0.06  # A pixel that another thread has loaded costs this share of one from memory.
_MULTIPLYING = 1.1  # The cycles of a multiply-add, whose three registers come from two banks.
_STEP_WORK, _TURN_WORK, _ITEM_WORK = 24, 16, 50  # The instructions that find addresses and bounds.
_MMA, _TRANSPOSING, _ACCESS = 10, 5, 33  # The cycles of an MMA, of a matrix's transpose, and of an access to 8 images.
_SHORT_STORE = 1.8  # A store of half a sector takes so many times as long.
_BLEND = 2  # The bounds on the time are combined by this norm.


@dataclass(frozen=True)
class Grid:
    """A tile, the runs into which its rows are cut, and the blocks that have them."""

    tile: Tile
    gpu: Gpu
    runs: int

    @property
    def run_steps(self) -> int:
        return ceil_div(_steps_to_divide(self.tile), self.runs)

    @property
    def items(self) -> int:
        tile = self.tile
        images = ceil_div(tile.problem.images, tile.images * tile.image_slots) * tile.image_slots
        outer = images * math.prod(window.extents[RESULT] for window in tile.outer)
        return outer * tile.rows.spacing * self.runs * tile.columns.spacing * tile.columns.steps

    @property
    def resident_warps(self) -> int:
        return warps_with(self.tile.registers)

    @functools.cached_property
    def block(self) -> Block:
        return self.tile.block(self.resident_warps)

    @property
    def resident(self) -> int:
        """How many blocks share a multiprocessor."""
        return self.resident_warps // self.block.warps

    @property
    def lane_blocks(self) -> int:
        return ceil_div(self.tile.lanes, self.block.lanes)

    @property
    def blocks_of_part(self) -> int:
        """How many blocks have the same items."""
        return self.lane_blocks * (self.tile.turns if self.tile.problem.is_wgrad else 1)

    @functools.cached_property
    def rounds(self) -> int:
        """How many items a thread has at most. A wgrad has one wave of blocks, so that there are few sums to add."""
        if not self.tile.problem.is_wgrad:
            return 1
        parts = max(1, self.resident * self.gpu.multiprocessors // self.blocks_of_part)
        return ceil_div(self.items, parts * self.block.slots)

    @property
    def parts(self) -> int:
        return ceil_div(self.items, self.rounds * self.block.slots)

    @property
    def blocks(self) -> int:
        return self.parts * self.blocks_of_part

    @property
    def first_step(self) -> int:
        """No run starts before this step."""
        first_read = self.tile.rows.reading_steps.start
        return first_read if self.tile.problem.is_wgrad else min(first_read, self.tile.rows.closing_step)

    @property
    def reading_steps(self) -> float:
        """The mean count of a run's steps that read the image. Only a wgrad's runs do not overlap."""
        rows = self.tile.rows
        overlap = 0 if self.tile.problem.is_wgrad else rows.live / rows.positions - 1
        return (len(rows.reading_steps) + overlap * (self.runs - 1)) / self.runs

    @property
    def instructions(self) -> float:
        """An estimate of how many instructions one thread issues over the whole kernel."""
        tile, problem = self.tile, self.tile.problem
        decoding = problem.item_size < 4
        loaded, moved = tile.loaded, problem.loads + problem.stores
        weights = tile.weights * (decoding + 1 / tile.features)
        turn = tile.pixels * (loaded * decoding + ceil_div(loaded * problem.item_size, 16))
        closing = tile.positions * (tile.features * (problem.work + 0.75 * len(moved)) + len(moved))
        live = tile.rows.live * tile.columns.positions * tile.features
        if problem.is_wgrad:
            step = _STEP_WORK + turn + closing + 2 * tile.rows.live + live + _MULTIPLYING * tile.multiplications
            return self.rounds * (_ITEM_WORK + 2 * live + self.run_steps * step) + 5 * tile.weights
        step = _STEP_WORK + tile.turns * (
            turn + tile.reloads * (_TURN_WORK + weights) + _MULTIPLYING * tile.multiplications
        )
        trailing = (tile.rows.live // tile.rows.positions - 1) / 2 / self.runs * (_STEP_WORK + live)
        item = _ITEM_WORK + weights + self.reading_steps * step + self.run_steps * closing + trailing
        return item + 40 * problem.reduces * tile.features

    @property
    def partial_bytes(self) -> int:
        return 4 * self.parts * self.tile.problem.count(FILTER) if self.tile.problem.is_wgrad else 0

    @functools.cached_property
    def cycles(self) -> float:
        tile, problem, gpu = self.tile, self.tile.problem, self.gpu
        busiest = ceil_div(self.blocks, gpu.multiprocessors)
        warps = max(1, min(busiest, self.resident) * self.block.warps / SCHEDULERS)
        rate = _ISSUED * warps / (warps + _HIDING) * min(1, 1.25 * gpu.architecture.units["simt"] / 128)
        issuing = ceil_div(busiest * self.block.warps, SCHEDULERS) * self.instructions / rate
        # A thread waits for memory once for each round of its ring, or else in each turn.
        waits = self.rounds * (1 + self.reading_steps * (tile.turns / 2 if tile.reloads else 1 / (tile.stages - _LATE)))
        waves = self.blocks / (self.resident * gpu.multiprocessors)
        waiting = (waves + math.ceil(waves)) / 2 * waits * _LATENCY
        loads = self.items * self.reading_steps * tile.turns * tile.pixels * tile.lanes * tile.loaded * tile.images
        traffic = problem.image_bytes * (1 - _REREAD) + _REREAD * loads * problem.item_size + self.partial_bytes
        writing = _WRITING + _STRADDLING * (not self.block.has_lines(tile.lanes, tile.lane_bytes))
        traffic += problem.count(RESULT) * (sum(problem.loads) + writing * sum(problem.stores))
        moving = cost.moving(traffic, gpu) / _BANDWIDTH
        adding = cost.copying(self.partial_bytes / 2, gpu) if problem.is_wgrad or problem.reduces else 0
        return float(_START + sum(x**_BLEND for x in (issuing, waiting, moving)) ** (1 / _BLEND) + adding)

    @property
    def spare_registers(self) -> int:
        return MAX_REGISTERS - self.tile.registers


class MmaGrid(Grid):
    @property
    def instructions(self) -> float:
        """The cycles that a warp takes of its scheduler, or of its share of L1 if that is more."""
        tile, problem = self.tile, self.tile.problem
        turns, moved = 1 if problem.is_wgrad else tile.turns, len(problem.loads + problem.stores)
        accesses = len(problem.loads) + len(problem.stores) * (_SHORT_STORE if tile.features == 2 else 1)
        transposing = problem.is_wgrad * (tile.pixels * tile.loaded + tile.positions * tile.features)
        weights = tile.weights * _TRANSPOSING
        turn = tile.multiplications * _MMA + tile.reloads * (_TURN_WORK + weights) + _TRANSPOSING * transposing
        closing = 2 * tile.positions * tile.features * (problem.work + moved)
        step = max(
            2 * _STEP_WORK + turns * turn + closing, 2 * _ACCESS * (turns * tile.pixels + accesses * tile.positions)
        )
        return self.rounds * (_ITEM_WORK + self.reading_steps * step) + weights


def _steps_to_divide(tile: Tile) -> int:
    return max(1, len(tile.rows.reading_steps)) if tile.problem.is_wgrad else tile.rows.steps


@functools.lru_cache(maxsize=4096)
def _grid_of(tile: Tile, gpu: Gpu) -> Grid:
    steps = _steps_to_divide(tile)
    counts = {*range(1, 9), *(3 * 2**x // 2 for x in range(3, 24)), *(2**x for x in range(4, 24))}
    runs = sorted({ceil_div(steps, ceil_div(steps, count)) for count in counts})
    kind = MmaGrid if isinstance(tile, MmaTile) else Grid
    return min((kind(tile, gpu, each) for each in runs), key=lambda grid: grid.cycles)


def grid_of(problem: Problem, config: Config, gpu: Gpu) -> Grid:
    """Returns the grid of the config's tile whose runs are estimated to be fastest."""
    return _grid_of(tile_of(problem, config), gpu)


@functools.cache
def catalog() -> tuple[Config, ...]:
    fields = itertools.product(get_args(DirectSchedule), STAGES, FEATURES, WIDTHS)
    return tuple(Config(schedule=x, tile_m=m, tile_n=n, stages=stages) for x, stages, n, m in fields)


@functools.lru_cache(maxsize=1024)
def ranked(problem: Problem, gpu: Gpu) -> tuple[Config, ...]:
    """Returns a config for each distinct kernel, the fastest by the estimate first."""
    distinct: dict[object, Config] = {}
    for config in (each for each in catalog() if suits(problem, each)):
        tile = tile_of(problem, config)
        distinct.setdefault(
            (config.schedule, tile.rows, tile.columns, tile.features, tile.channels, tile.stages), config
        )
    grids = {config: grid_of(problem, config, gpu) for config in distinct.values()}
    return tuple(sorted(grids, key=lambda config: (not grids[config].tile.fits, grids[config].cycles)))
