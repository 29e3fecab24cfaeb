"""Chooses the tiles of each of attention's kernels, from the registers and the shared memory that they take."""

import enum
from typing import NamedTuple

from jax_cutlass.plan.maths import round_up

TILE_ROWS, GRANULE, STATISTICS = 128, 64, 3  # These are as in arrays.cuh and kernel.cuh.
BOX_COLUMNS, MAX_WIDTH = 64, 256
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
    takes_turns: bool


def backward(width: int, value_width: int, has_operands: bool) -> list[Tiling]:
    """Returns the kernels of the backward pass, in the order of their launches."""
    is_joint = padded(width) + padded(value_width) <= 256
    kinds = (Pass.KEYS_AND_VALUES,) if is_joint else (Pass.KEYS, Pass.VALUES)
    return [tiling(kind, width, value_width, has_operands) for kind in (Pass.QUERIES, *kinds)]


def tiling(kind: Pass, width: int, value_width: int, has_operands: bool) -> Tiling:
    """Returns the widest blocks that fit with two stages, and then as many stages as fit."""
    first, second = padded(width), padded(value_width)
    sums = ((first if kind.has_slopes else 0) + (second if kind.has_weights else 0)) // 2
    rows_bytes = 2 * TILE_ROWS * (first + second if kind.has_slopes else first)
    for columns in (64, 32) if kind.is_transposed else (128, 64, 32):  # A column's statistics take registers too.
        stage_bytes = 2 * columns * (first + second) + 4 * STATISTICS * columns
        spare = _SHARED_BYTES - _BOOKKEEPING_BYTES - rows_bytes
        registers = sums + (columns if kind.has_slopes else columns * 3 // 4)
        if registers <= _SUM_REGISTERS and 2 * stage_bytes <= spare:
            break
    row_stages = 2 if rows_bytes + max(2, 192 // columns) * stage_bytes <= spare else 1
    stages = min(_MAX_STAGES, (spare - (row_stages - 1) * rows_bytes) // stage_bytes)
    shared_bytes = round_up(row_stages * rows_bytes + stages * stage_bytes + _BOOKKEEPING_BYTES, 1024)
    own = 232 if kind.is_transposed or has_operands else 216  # The producer spills a little with what 232 leave it.
    return Tiling(kind, columns, stages, row_stages, shared_bytes, own, takes_turns=kind is Pass.FORWARD)


def padded(width: int) -> int:
    """Returns the width of an array's tile."""
    return round_up(width, BOX_COLUMNS)
