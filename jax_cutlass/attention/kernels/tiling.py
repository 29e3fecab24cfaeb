"""Chooses the tiles of each of attention's kernels, from the registers and the shared memory that they take."""

import enum
from typing import NamedTuple

from jax_cutlass.plan.maths import round_up

TILE_ROWS, GRANULE, STATISTICS = 128, 64, 3  # These are as in arrays.cuh and kernel.cuh.
BOX_COLUMNS, MAX_WIDTH = 64, 256
COLUMNS = (128, 64, 32)  # A block has one of these widths.
_SHARED_BYTES, _BOOKKEEPING_BYTES, _MAX_STAGES = 227 * 1024, 1024, 4
_SUM_REGISTERS = 192  # A consumer has so many for the sums of its products and for their rounded copies.


class Pass(enum.Enum):
    """What a kernel computes. Its value ends the kernel's name."""

    FORWARD, QUERIES, KEYS, VALUES, KEYS_AND_VALUES = "", "_dq", "_dk", "_dv", "_dkv"

    @property
    def is_transposed(self) -> bool:
        """Whether its rows are keys."""
        return self not in (Pass.FORWARD, Pass.QUERIES)

    @property
    def has_slopes(self) -> bool:
        """Whether it needs the derivatives of the scores."""
        return self not in (Pass.FORWARD, Pass.VALUES)

    @property
    def has_weights(self) -> bool:
        """Whether it multiplies by the weights."""
        return self not in (Pass.QUERIES, Pass.KEYS)


class Tiling(NamedTuple):
    """The tiles of one kernel."""

    kind: Pass
    columns: int  # A block has so many.
    stages: int
    row_stages: int  # With two, the next work tile's rows arrive during this one.
    shared_bytes: int
    registers: int  # Each consumer thread has so many.


def backward(width: int, value_width: int, is_crowded: bool, columns: int | None = None) -> list[Tiling]:
    """Returns the kernels of the backward pass, in the order of their launches. `columns` is for dQ's."""
    is_joint = padded(width) + padded(value_width) <= 256
    kinds = (Pass.KEYS_AND_VALUES,) if is_joint else (Pass.KEYS, Pass.VALUES)
    first = tiling(Pass.QUERIES, width, value_width, is_crowded, columns)
    return [first, *(tiling(kind, width, value_width, is_crowded) for kind in kinds)]


def tiling(kind: Pass, width: int, value_width: int, is_crowded: bool, columns: int | None = None) -> Tiling:
    """Returns the tiling with the widest blocks that suit the registers, and that leave room for two stages.

    The score's operands and the statistics of a transposed block take registers for each column, and so do the sums of
    a wide head. A config gives `columns`, for which there must be room.
    """
    widths = [x for x in worthwhile(kind, width) if x < 128 or not is_crowded]
    return next(
        found for x in ([columns] if columns else widths) if (found := with_columns(kind, width, value_width, x))
    )


def worthwhile(kind: Pass, width: int) -> tuple[int, ...]:
    """Returns the columns that a block may have, the most first. With more, any score function would spill."""
    is_light = kind is Pass.FORWARD or (kind is Pass.QUERIES and width <= BOX_COLUMNS)
    return COLUMNS if is_light else COLUMNS[1:]


def with_columns(kind: Pass, width: int, value_width: int, columns: int) -> Tiling | None:
    """Returns the tiling with such blocks and as many stages as fit, or None if the kernel has no room for it."""
    first, second = padded(width), padded(value_width)
    sums = ((first if kind.has_slopes else 0) + (second if kind.has_weights else 0)) // 2
    rows_bytes = 2 * TILE_ROWS * (first + second if kind.has_slopes else first)
    stage_bytes = 2 * columns * (first + second) + 4 * STATISTICS * columns
    spare = _SHARED_BYTES - _BOOKKEEPING_BYTES - rows_bytes
    if sums + (columns if kind.has_slopes else columns * 3 // 4) > _SUM_REGISTERS or 2 * stage_bytes > spare:
        return None
    row_stages = 2 if rows_bytes + max(2, 192 // columns) * stage_bytes <= spare else 1
    stages = min(_MAX_STAGES, (spare - (row_stages - 1) * rows_bytes) // stage_bytes)
    shared_bytes = round_up(row_stages * rows_bytes + stages * stage_bytes + _BOOKKEEPING_BYTES, 1024)
    registers = 232 if kind.is_transposed else 216  # The producer needs the rest.
    return Tiling(kind, columns, stages, row_stages, shared_bytes, registers)


def padded(width: int) -> int:
    """Returns the width of an array's tile."""
    return round_up(width, BOX_COLUMNS)
