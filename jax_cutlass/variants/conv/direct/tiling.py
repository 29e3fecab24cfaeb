"""Decides what a thread of a direct kernel keeps in registers, and how many threads form a block."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from jax_cutlass.plan import Config, ceil_div
from jax_cutlass.plan.maths import round_up
from jax_cutlass.variants.conv.axes import period
from jax_cutlass.variants.conv.direct.problem import Problem
from jax_cutlass.variants.conv.direct.walks import UNIT, Walk
from jax_cutlass.variants.conv.windows import FILTER, RESULT, Window

MAX_REGISTERS = 255
_MAX_THREADS, _LINE_BYTES = 256, 128
_MAX_LOADED = 16  # A thread loads at most so many channels of a pixel.
# The loop over steps has at most so many multiplications, and pairs of rows. More take long to compile.
_MAX_UNROLLED, _MAX_ROWS = 4096, 1024
_MAX_REACH = 128  # An axis whose step would span more pixels is not worth describing.
_BASE_REGISTERS = 28
SCHEDULERS, _REGISTER_FILE, _MAX_WARPS = 4, 512, 8  # A scheduler has these registers for each lane, and these warps.


@dataclass(frozen=True)
class Tile:
    """One thread's work in a step. The sum's other terms are its turns."""

    problem: Problem
    rows: Walk
    columns: Walk
    outer: tuple[Window, ...]
    features: int
    channels: int  # These are of one group.
    wanted_stages: int

    multiplier: ClassVar[str] = "Scalars"  # The struct that multiplies.
    images: ClassVar[int] = 1  # A thread has so many,
    image_slots: ClassVar[int] = 1  # and so many threads have the same pixels of other images.

    @classmethod
    def shapes(cls, problem: Problem, most: int) -> list[tuple[int, int]]:
        """Returns the counts of features and of channels that a thread may have, the largest first."""
        features = next(count for count in range(most, 0, -1) if _may_own(problem, count))
        # The channels of several groups are neighbours only if a thread has them all.
        counts = [problem.channels] if features > problem.features else [8, 4, 3, 2, 1]
        return [(features, count) for count in counts if problem.channels % count == 0]

    def block(self, resident_warps: int) -> "Block":
        return block_of(self.lanes, self.lane_bytes, resident_warps, self.problem.is_wgrad or self.problem.reduces)

    @property
    def loaded(self) -> int:
        """The channels that a thread loads of a pixel."""
        return self.groups * self.channels

    @property
    def groups(self) -> int:
        return max(1, self.features // self.problem.features)

    @property
    def turns(self) -> int:
        return self.problem.channels // self.channels * math.prod(x.extents[FILTER] for x in self.outer)

    @property
    def reloads(self) -> bool:
        """Whether it loads weights in each turn. Each turn of a wgrad has threads of its own instead."""
        return self.turns > 1 and not self.problem.is_wgrad

    @property
    def stages(self) -> int:
        return 1 if self.reloads or self.rows.steps == 1 else self.wanted_stages

    @property
    def weights(self) -> int:
        return self.rows.taps * self.columns.taps * self.channels * self.features

    @property
    def pixels(self) -> int:
        """The pixels of the image that a step loads."""
        return self.rows.indices * self.columns.indices

    @property
    def positions(self) -> int:
        """The positions that a step closes."""
        return self.rows.positions * self.columns.positions

    @property
    def multiplications(self) -> float:
        return self.rows.terms * self.columns.terms * self.channels * self.features

    @property
    def lanes(self) -> int:
        """How many threads cover the features."""
        return self.problem.groups * self.problem.features // self.features

    @property
    def lane_bytes(self) -> int:
        return self.features * self.problem.item_size

    @functools.cached_property
    def registers(self) -> int:
        """An estimate of how many registers a thread needs."""
        problem, loaded = self.problem, self.loaded
        stage = self.pixels * _words(loaded, problem.item_size)
        stage += self.positions * sum(_words(self.features, size) for size in problem.loads)
        live = self.rows.live * self.columns.positions * self.features
        decoded = self.columns.indices * loaded
        epilogue = problem.held * self.features + min(problem.work, 16) + 2 * len(problem.loads + problem.stores)
        return _BASE_REGISTERS + self.weights + live + self.stages * stage + decoded + epilogue

    @property
    def fits(self) -> bool:
        is_short = self.stages * self.multiplications <= _MAX_UNROLLED
        return (
            self.registers <= MAX_REGISTERS
            and is_short
            and self.stages * self.rows.live * self.rows.indices <= _MAX_ROWS
        )


@dataclass(frozen=True)
class MmaTile(Tile):
    """One thread's part of a warp's work on the tensor cores. A quad's threads share its channels."""

    multiplier = "Fragments"
    images, image_slots = 2, 8

    @classmethod
    def shapes(cls, problem: Problem, most: int) -> list[tuple[int, int]]:
        features = next(count for count in (8, 4, 2) if count <= max(most, 2) and problem.features % (4 * count) == 0)
        return [(features, count) for count in (32, 24, 16, 8) if problem.channels % count == 0]

    def block(self, resident_warps: int) -> "Block":
        # The warps across a block cover a line of features. Those of a wgrad need only two sectors.
        across = (64 if self.problem.is_wgrad else _LINE_BYTES) // (4 * self.lane_bytes)
        across, warps = min(across, self.lanes // 4, 4), 4 if resident_warps % 8 or not self.problem.is_wgrad else 8
        return Block(4 * across, 8 * (warps // across))

    @property
    def loaded(self) -> int:
        return self.channels // 4

    @property
    def weights(self) -> int:
        """The registers that the weights take, or the sums of their gradient."""
        return super().weights // (8 if self.problem.is_wgrad else 16)

    @property
    def multiplications(self) -> float:
        """The count of MMAs."""
        return self.rows.terms * self.columns.terms * ceil_div(self.channels, 16) * self.features / 2

    @functools.cached_property
    def registers(self) -> int:
        problem, line = self.problem, self.columns.indices * self.loaded
        stage = self.rows.indices * line + 2 * self.positions * sum(_words(self.features, x) for x in problem.loads)
        live = self.rows.live * self.columns.positions * self.features * (1 if problem.is_wgrad else 2)
        epilogue = 2 * problem.held * self.features + min(problem.work, 16) + 4 * len(problem.loads + problem.stores)
        return _BASE_REGISTERS + 8 + self.weights + live + self.stages * stage + line + epilogue


def suits(problem: Problem, config: Config) -> bool:
    return config.schedule != "mma" or (problem.item_size == 2 and problem.channels % 8 == problem.features % 8 == 0)


def _words(count: int, item_size: int) -> int:
    return count * item_size // 4 if count * item_size % 4 == 0 else count * ceil_div(item_size, 4)


def tile_of(problem: Problem, config: Config) -> Tile:
    """Returns the largest tile within the config's bounds that fits the registers, or else the least one."""
    tiles = list(_tiles(problem, config))
    return next((tile for tile in tiles if tile.fits), tiles[-1])


def _tiles(problem: Problem, config: Config) -> Iterator[Tile]:
    kind = MmaTile if config.schedule == "mma" else Tile
    axes = [window for window in problem.windows if window.extents[RESULT] > 1 and _is_near(window)][-2:]
    *_, before, last = UNIT, UNIT, *axes
    choices = [(before, last), (UNIT, last)] if len(axes) == 2 else [(last, UNIT), (UNIT, last)]
    for along, across in (*choices, (UNIT, UNIT)):
        rows, columns = Walk.along(along, config.tile_m if across is UNIT else 1), Walk.across(across, config.tile_m)
        outer = tuple(window for window in problem.windows if window is not along and window is not across)
        for features, channels in kind.shapes(problem, config.tile_n):
            yield kind(problem, rows, columns, outer, features, channels, config.stages or 1)


def _may_own(problem: Problem, features: int) -> bool:
    """Returns whether so many features are a part of one group, or some whole groups."""
    groups, rest = divmod(features, problem.features)
    are_whole = not rest and problem.groups % groups == 0 and groups * problem.channels <= _MAX_LOADED
    return problem.features % features == 0 or are_whole


def _is_near(window: Window) -> bool:
    dilation = abs(window.dilation) // Walk(window, 1).spacing
    return max(period(window) * window.stride, (window.extents[FILTER] - 1) * dilation) <= _MAX_REACH


def warps_with(registers: int) -> int:
    """Returns how many warps share a multiprocessor, if each thread has so many registers."""
    return SCHEDULERS * max(2, min(_MAX_WARPS, _REGISTER_FILE // round_up(registers, 8)))


class Block(NamedTuple):
    """A block has so many slots, each of so many lanes."""

    lanes: int
    slots: int

    @property
    def threads(self) -> int:
        return self.lanes * self.slots

    @property
    def warps(self) -> int:
        return ceil_div(self.threads, 32)

    def has_lines(self, lanes: int, lane_bytes: int) -> bool:
        """Returns whether it moves whole pixels of so many lanes, or else whole lines of the cache."""
        return self.lanes == lanes or math.gcd(self.lanes, lanes) * lane_bytes % _LINE_BYTES == 0


@functools.lru_cache(maxsize=4096)
def block_of(lanes: int, lane_bytes: int, resident_warps: int, merges: bool) -> Block:
    """Returns the block that idles the fewest threads, and reads whole lines. One that `merges` needs many slots."""

    def merit(block: Block) -> tuple[float, int]:
        used = lanes / (ceil_div(lanes, block.lanes) * block.lanes) * block.threads / (32 * block.warps)
        used *= resident_warps // block.warps * block.warps / resident_warps
        used *= 1 if block.has_lines(lanes, lane_bytes) else 0.88 if block.lanes * lane_bytes % 64 == 0 else 0.7
        return round(used, 1 if merges else 2), block.slots if merges else -abs(block.threads - 128)

    widths = {x for x in range(1, _MAX_THREADS + 1) if lanes % x == 0 or (x % 16 == 0 and x < lanes)}
    blocks = (Block(x, slots) for x in sorted(widths) for slots in range(ceil_div(64, x), _MAX_THREADS // x + 1))
    return max(blocks, key=merit)
