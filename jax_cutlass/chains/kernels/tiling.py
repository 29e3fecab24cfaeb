"""Chooses how a stage's products are divided between blocks, and how a block uses its shared memory."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from jax_cutlass.chains.stages import ProductStage
from jax_cutlass.chains.weights import FACTOR_BITS, Table, Weight
from jax_cutlass.plan import Gpu, ceil_div
from jax_cutlass.plan.layout import TMA_ALIGNMENT
from jax_cutlass.plan.maths import round_up

WARPS = 8  # These multiply, and one more loads.
_KIB = 1024
_SLOT_BYTES, _MAX_BOX, _LINE_BYTES, _MAX_CLUSTER, _MAX_INBOX_BYTES = 16 * _KIB, 256, 128, 8, 48 * _KIB


class _Budget(NamedTuple):
    """The bytes of a block's shared memory, of its chunk of the left operand, and of its requests in flight."""

    least: int
    most: int
    chunk: int
    in_flight: int


# One wave of blocks has a multiprocessor each, and leaves room for attention's. Of several, two blocks share one, so
# that either hides the other's start.
_BUDGETS = {1: _Budget(116 * _KIB, 170 * _KIB, 48 * _KIB, 48 * _KIB), 2: _Budget(0, 112 * _KIB, 32 * _KIB, 32 * _KIB)}


class Ring(NamedTuple):
    slots: int
    in_flight: int
    shared_bytes: int  # This is all of the block's.


@dataclass(frozen=True)
class Tiling:
    """The blocks of product.cuh, for a product of so many rows and terms by members of so many columns each."""

    weight: Weight
    rows: int
    all_terms: int
    widths: tuple[int, ...]
    gpu: Gpu
    columns: int
    cluster: int

    @property
    def terms(self) -> int:
        """A slot of the ring has a tile of so many terms."""
        fitting = min(8 * _SLOT_BYTES // self.weight.bits // self.columns, _MAX_BOX)
        return max(fitting, 64) if self.weight.run == 1 else fitting

    @property
    def tiles(self) -> list[int]:
        return [ceil_div(width, self.columns) for width in self.widths]

    @property
    def blocks(self) -> int:
        return sum(self.tiles) * self.cluster

    @property
    def count(self) -> int:
        """A block has at most so many tiles of terms."""
        return ceil_div(ceil_div(self.all_terms, self.terms), self.cluster)

    @property
    def waves(self) -> int:
        return ceil_div(self.blocks, self.gpu.room_for(self.cluster))

    @property
    def resident(self) -> int:
        return min(self.waves, 2)

    @property
    def chunk_slots(self) -> int:
        """The left operand is computed for so many tiles of terms at a time."""
        chunks = ceil_div(self.count, _BUDGETS[self.resident].chunk // (2 * self.rows * self.terms))
        return ceil_div(self.count, chunks)

    @functools.cached_property
    def slot_bytes(self) -> int:
        boxes = ((box_of(x, self.columns, self.terms), FACTOR_BITS[x.dtype]) for x in self.weight.tables)
        factors = sum(round_up(items * lines * bits // 8, 128) for (items, lines), bits in boxes)
        return round_up(self.columns * self.terms * self.weight.bits // 8 + factors, _KIB)

    @property
    def inbox_bytes(self) -> int:
        return 4 * (self.cluster - 1) * self.rows * self.columns

    def ring(self, totals_bytes: int) -> Ring:
        """Returns the ring that fits into `Shared` of product.cuh, where the reductions take so many bytes."""
        budget, chunk = _BUDGETS[self.resident], 2 * self.rows * self.chunk_slots * self.terms
        others = chunk + self.inbox_bytes + totals_bytes + _KIB  # The last is for the barriers and the padding.
        slots = min(self.count, max(2, (budget.most - others) // self.slot_bytes))
        size = max(slots * self.slot_bytes, 4 * self.rows * 32 * WARPS) + others
        return Ring(slots, min(slots, max(2, round(budget.in_flight / self.slot_bytes))), max(size, budget.least))

    @property
    def microseconds(self) -> float:
        """About how long the launch takes on an H100. It only ranks tilings."""
        weight = self.weight
        line_bytes = (
            min(self.terms * weight.bits // 8, _LINE_BYTES) if weight.run == 1 else self.columns * weight.bits // 8
        )
        memory = sum(self.widths) * self.all_terms * weight.bits / 8 / 3e6 * (1 + 0.08 * _LINE_BYTES / line_bytes)
        own = self.count * self.terms * (self.columns / (35e3 if weight.bits == 16 else 70e3) + self.rows / 12e3)
        adding = 0.05 * self.cluster + self.inbox_bytes / 16e3
        return math.hypot(memory, self.waves * own) + self.waves * (adding + 0.5) + (3 if self.waves > 1 else 0)

    def __str__(self) -> str:
        return f"{self.blocks} blocks of {self.columns} columns" + (
            f" in clusters of {self.cluster}" if self.cluster > 1 else ""
        )


def box_of(table: Table, columns: int, terms: int) -> tuple[int, int]:
    """Returns how many items a slot has in a line of a table, and how many lines, as `Factors` of weights.cuh does."""
    counts = [max(1, extent // block) for extent, block in zip((terms, columns), table.blocks)]
    return max(counts[not table.k_major], 8 * TMA_ALIGNMENT // FACTOR_BITS[table.dtype]), counts[table.k_major]


def tiling_of(stage: ProductStage, gpu: Gpu) -> Tiling:
    """Returns the tiling with the least estimated time. The stage must have members."""
    first, widths = stage.members[0].product, tuple(member.product.shape[1] for member in stage.members)
    tiling = functools.partial(Tiling, first.weight, first.shape[0], first.shape[2], widths, gpu)
    options = (tiling(columns, cluster + 1) for columns in sorted(stage.widths) for cluster in range(_MAX_CLUSTER))
    possible = (x for x in options if x.cluster <= ceil_div(x.all_terms, x.terms) and x.inbox_bytes <= _MAX_INBOX_BYTES)
    return min(possible, key=lambda each: each.microseconds)
