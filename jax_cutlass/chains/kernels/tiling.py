"""Chooses how a stage's products are divided between blocks, and how a block uses its shared memory."""

from dataclasses import dataclass

from jax_cutlass.chains.stages import ProductStage
from jax_cutlass.chains.weights import FACTOR_BITS, Table, Weight
from jax_cutlass.plan import Gpu, ceil_div
from jax_cutlass.plan.layout import TMA_ALIGNMENT
from jax_cutlass.plan.maths import round_up

MAX_TOTALS_BYTES = 8 * 1024  # The reductions of one stage keep at most so much.
# Two blocks must fit a multiprocessor, so that the next launch fills its ring while this one ends.
_SHARED_BYTES = 112 * 1024
_SLOT_BYTES, _CHUNK_BYTES, _MAX_BOX, _LINE_BYTES = 16 * 1024, 32 * 1024, 256, 128
_CLUSTERS = range(1, 9)
KNOBS: dict = {}


@dataclass(frozen=True)
class Tiling:
    """The shape of the blocks of product.cuh."""

    columns: int
    terms: int  # A slot of the ring has a tile of so many terms.
    cluster: int
    tiles: tuple[int, ...]  # Each member has so many tiles of columns.
    warps: int  # These multiply, and one more loads.
    slot_bytes: int
    slots: int
    chunk_slots: int  # The left operand is computed for so many tiles of terms at a time.
    ahead: int  # So many tiles beyond the ring are fetched as far as L2.
    lead: int  # The next launch may start when so many tiles have yet to be requested.

    @property
    def blocks(self) -> int:
        return sum(self.tiles) * self.cluster

    def shared_bytes(self, rows: int, totals_bytes: int) -> int:
        ring = max(self.slots * self.slot_bytes, 4 * rows * 32 * self.warps)
        return round_up(ring + rows * (2 * self.chunk_slots * self.terms + 16) + 16 * self.slots + totals_bytes, 16)

    def __str__(self) -> str:
        return f"chained_{self.columns}x{self.terms}_c{self.cluster}"


def box_of(table: Table, columns: int, terms: int) -> tuple[int, int]:
    """Returns how many items a slot has in each line of a table, and how many lines, as `Factors` of weights.cuh does."""
    counts = [max(1, extent // block) for extent, block in zip((terms, columns), table.blocks)]
    return max(counts[not table.k_major], 8 * TMA_ALIGNMENT // FACTOR_BITS[table.dtype]), counts[table.k_major]


def tiling_of(stage: ProductStage, gpu: Gpu) -> Tiling:
    """Returns the tiling with the least estimated time. The stage must have members."""
    product = stage.members[0].product
    key = product.shape[2], sum(x.product.shape[1] for x in stage.members)
    knobs = KNOBS | KNOBS.get(key, {})
    options = (_tiling(stage, columns, cluster, knobs) for columns in stage.widths for cluster in _CLUSTERS)
    terms = product.shape[2]
    options = [x for x in options if x.cluster <= ceil_div(terms, x.terms)]
    options = [x for x in options if (x.columns, x.cluster) == knobs.get("shape")] or options
    return min(options, key=lambda tiling: (_cost(tiling, product.weight, terms, gpu), tiling.cluster, tiling.columns))


def _tiling(stage: ProductStage, columns: int, cluster: int, knobs: dict) -> Tiling:
    weight, (rows, _, terms) = stage.members[0].product.weight, stage.members[0].product.shape
    warps = knobs.get("warps", 8)
    tile_terms = min(8 * knobs.get("slot", _SLOT_BYTES) // weight.bits // columns, _MAX_BOX)
    if weight.run == 1:
        tile_terms = max(tile_terms, 64)
    tile_terms = max(tile_terms, 32 * 32 * warps // columns)
    boxes = ((box_of(table, columns, tile_terms), FACTOR_BITS[table.dtype]) for table in weight.tables)
    factors = sum(round_up(items * lines * bits // 8, 128) for (items, lines), bits in boxes)
    slot_bytes = round_up(columns * tile_terms * weight.bits // 8 + factors, 1024)
    count = ceil_div(ceil_div(terms, tile_terms), cluster)
    chunks = ceil_div(count, max(1, knobs.get("chunk", _CHUNK_BYTES) // (2 * rows * tile_terms)))
    chunk_slots = ceil_div(count, chunks)
    room = knobs.get("shared", _SHARED_BYTES) - 2 * rows * chunk_slots * tile_terms - 1024
    tiles = tuple(ceil_div(member.product.shape[1], columns) for member in stage.members)
    slots = min(count, room // slot_bytes)
    ahead = knobs.get("ahead", 0) // slot_bytes
    lead = knobs.get("lead", 0) // slot_bytes + ahead
    return Tiling(columns, tile_terms, cluster, tiles, warps, slot_bytes, slots, chunk_slots, ahead, lead)


def _cost(tiling: Tiling, weight: Weight, terms: int, gpu: Gpu) -> float:
    """Returns the bytes of the busiest multiprocessor, with a surcharge for short lines and for each block."""
    own = ceil_div(ceil_div(terms, tiling.terms), tiling.cluster) * tiling.slot_bytes
    line = (tiling.terms if weight.run == 1 else tiling.columns) * weight.bits // 8
    waves = ceil_div(tiling.blocks, gpu.multiprocessors)
    return waves * (own * (1 + 0.1 * _LINE_BYTES / line) + _SLOT_BYTES * (1 + tiling.cluster / 4))
