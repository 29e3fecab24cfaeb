"""Reduces a product to what the choice of a config depends on."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, NamedTuple, Self

from jax_cutlass.plan.arch import Gpu
from jax_cutlass.plan.config import Config
from jax_cutlass.plan.family import family_of
from jax_cutlass.plan.geometry import Geometry, geometry
from jax_cutlass.plan.maths import MATHS, Math, ceil_div
from jax_cutlass.plan.quantization import BlockScales, Dequant

_MAX_UNROLLED_WORK = 8192  # A thread's unrolled epilogue may have this many instructions for one tile.

# What a tile scheduler's list holds: M-grouped tiles, K-grouped tiles, or the tiles of several products.
GroupMode = Literal["m_grouped", "k_grouped", "grouped"]


class Needs(NamedTuple):
    """The layouts in which a kernel can read one operand."""

    k_major: bool
    aligned: bool
    k_minor: bool = False  # Whether the axis other than K must be the contiguous one.


class Im2col(NamedTuple):
    """What an implicit GEMM asks of the loader of A, which reads the image in im2col order."""

    is_wgrad: bool = False  # Whether K runs over pixels, as in a wgrad.
    phased: bool = False
    fits_tma: bool = True
    packed: bool = False  # Whether a stage's lines hold several taps, so that threads must gather them.


class Table(NamedTuple):
    """A matrix that repeats along its rows, and of which each thread keeps its items in registers."""

    period: int
    is_paired: bool  # Whether two neighbouring columns share an item.
    item_size: int

    @property
    def load_bytes(self) -> int:
        """The bytes that a thread loads for two neighbouring columns."""
        return self.item_size if self.is_paired else 2 * self.item_size

    def loads(self, shape: Geometry) -> int:
        """Returns how many loads a thread makes for each tile."""
        repeats = self.period % 8 == 0 and shape.warp_columns % self.period == 0
        return 2 * shape.row_blocks * (self.period if repeats else shape.warp_columns) // 8


class Segments(NamedTuple):
    """What an epilogue that works along segments of its rows asks of a kernel: that each lies within one warp."""

    width: int
    distance: int  # How many columns lie between partners, or 0 if there are none.
    totals: int  # How many reductions of each segment it takes.
    lone: bool  # Whether the matrix is one segment wide.
    tables: tuple[Table, ...] = ()

    def width_in(self, columns: int) -> int | None:
        """Returns how many of a warp's columns a segment takes, or None if the warp cannot hold whole ones."""
        if columns % self.width == 0 and (self.width % 8 == 0 or not self.totals):
            return self.width
        return columns if self.lone and self.width <= columns else None


class OwnPolicies(NamedTuple):
    """Where a variant keeps the policies that replace a family's. Any kernel for which it has none refuses it."""

    work: str  # What a refusal calls the variant's products.
    folder: str  # This has a header for each family, by that name, which defines the template `OwnPolicies`.
    families: tuple[str, ...]
    # This returns why the policies do not suit a config of those families, in words that follow the config's name.
    refusal: Callable[[Config], str | None] | None = None


@dataclass(frozen=True)
class Demands:
    """What a problem asks of a kernel's epilogue, tile scheduler, loader of A and main loop.

    A variant states its demands in these terms, so that a family answers them without knowing the variant.
    """

    loads: tuple[int, ...] = ()  # The item size of each matrix that arrives by TMA.
    stores: tuple[int, ...] = (2,)  # The item size of each full-size result.
    direct_loads: int = 0  # How many matrices the threads read themselves, since TMA cannot.
    direct_stores: int = 0  # How many of the results the threads write themselves.
    row_vectors: int = 0
    column_vectors: int = 0
    reductions: int = 0
    # How many results are reduced over the rows alone, if several are, as for a norm. A lone one, such as a bias's
    # gradient, is too light to bear on the choice of a config.
    column_sums: int = 0
    work: int = 0  # About how many instructions the epilogue takes for one element.
    halves: int = 1  # How many accumulators it takes for one element, which is 2 for a gate.
    interleaved: bool = False  # Whether lanes must exchange those accumulators first.
    width: int = 1  # How many registers its widest value takes.
    group_mode: GroupMode | None = None  # The tile scheduler reads its work tiles from a list.
    policies: OwnPolicies | None = None
    im2col: Im2col | None = None  # The loader of A reads an image in im2col order.
    gathered: str | None = None  # Threads gather the rows of A if this is "m", and those of B if it is "n".
    prologue: int = 0  # The main loop computes each element of A in registers, by about so many instructions.
    dequant: Dequant | None = None  # The main loop dequantizes B in registers.
    block_scales: BlockScales | None = None  # The main loop applies scale factors as it promotes its sums.
    left_values: str | None = None  # The dtype of A, if it is microscaled as B is.
    segments: Segments | None = None

    def shape(self, config: Config) -> Geometry:
        """Returns the config's geometry, with the part of a stage that a quantized B takes."""
        shape, parts = geometry(config, self.halves), 1 if self.interleaved else self.halves
        if self.dequant is None:
            return shape
        return replace(shape, encoded_bytes=parts * self.dequant.part_bytes(shape.columns // parts))

    def unrolled(self, shape: Geometry) -> bool:
        """Returns whether the epilogue's code has a copy of the function for each subtile."""
        return shape.accumulators // self.halves * self.work * self.width <= _MAX_UNROLLED_WORK

    def segment_registers(self, shape: Geometry) -> int:
        """Returns the registers in which a thread holds the totals, the partners and the tables of a tile."""
        if not self.segments:
            return 0
        totals = self.segments.totals * 2 * shape.row_blocks * ceil_div(shape.warp_columns, self.segments.width)
        waiting = self.segments.distance // 4 * shape.row_blocks  # Sums are not freed until their partners are done.
        tables = sum(table.loads(shape) * ceil_div(table.load_bytes, 4) for table in self.segments.tables)
        return totals + waiting + tables

    def registers(self, shape: Geometry) -> int:
        """Estimates the registers that a thread needs beyond those of the plainest kernel."""
        vectors = self.row_vectors * 2 * ceil_div(shape.warp_columns // self.halves, 64)
        vectors += self.column_vectors * 2 * shape.row_blocks
        moving = 2 * sum(self.loads) + 24 * self.direct_loads + 2 * max(sum(self.stores) - 2, 0)
        computing = 8 * self.reductions + min(self.work // 4, 32) + 16 * (not self.unrolled(shape))
        computing += 8 * self.column_sums  # Each holds the parts of a whole box, which has two subtiles.
        is_listed = self.group_mode or (self.im2col and self.im2col.phased)
        listed = 32 if self.group_mode == "grouped" else 12 if is_listed else 0
        listed += 16 * bool(self.im2col and self.im2col.packed)  # A producer that gathers takes these.
        listed += 8 * bool(self.gathered)
        values = (vectors + moving + computing + 10 * self.interleaved) * self.width + 16 * (self.width - 1)
        return values + listed + self.segment_registers(shape)


@dataclass(frozen=True)
class Problem:
    """A dense product, as the choice of a config sees it. A variant that differs from that has a subclass."""

    m: int
    n: int  # This counts both halves of a gated product.
    k: int
    batch: int = 1
    k_repeats: int = 1  # The extent of a second axis that is summed over.
    math: Math = MATHS["bfloat16"]
    k_major_a: bool = True  # Whether K is the operand's contiguous axis.
    k_major_b: bool = False
    alignment_a: int = 16  # The alignment in bytes of the start and the end of each of its lines, up to 16.
    alignment_b: int = 16
    demands: Demands = Demands()
    invariant: bool = False  # Whether a row's bits must not depend on the other extents.
    groups: int = 1  # How many groups share the rows or the terms. `m` or `k` counts those of all together.

    def tile_grid(self, config: Config) -> tuple[int, int]:
        """Returns the rows and the columns of one batch entry, counted in clusters' tiles."""
        height, width = geometry(config).cluster_tile
        return ceil_div(self.m, height), ceil_div(self.n, width)

    def tiles(self, config: Config) -> int:
        """Returns the count of clusters' tiles, or an upper bound if only the device knows it."""
        rows, columns = self.tile_grid(config)
        return rows * columns * self.batch

    @property
    def stand_ins(self) -> tuple[tuple[float, "Problem"], ...]:
        """The problems that the cost model judges in its place, with their shares, the most typical first."""
        return ((1.0, self),)

    @property
    def typical(self) -> "Problem":
        return self.stand_ins[0][1]

    @classmethod
    def like(cls, other: "Problem", **changes: Any) -> Self:
        """Returns a problem of this class that has the other's dense fields, but for the changes."""
        return cls(**{field.name: getattr(other, field.name) for field in fields(Problem)} | changes)

    def as_dense(self, **changes: Any) -> "Problem":
        """Returns a problem without groups or a list of tiles that is like this one, but for the changes."""
        return Problem.like(self, groups=1, demands=replace(self.demands, group_mode=None), **changes)

    @property
    def raster_swizzle(self) -> int | None:
        """The width of a band of tiles, if the tile scheduler has one that is best whatever the extents are."""
        return None

    def fewest_rows(self, gpu: Gpu) -> int:
        """Returns the least height of a tile that the heuristic should choose, whatever the cost model says."""
        return 0

    @property
    def weights(self) -> int:
        """The count of matrices B in one batch entry."""
        return 1

    @property
    def terms(self) -> int:
        """The count of terms in a typical sum."""
        return self.k * self.k_repeats

    @property
    def items_of_a(self) -> int:
        """The count of items in memory that one batch entry's A is read from."""
        return self.m * self.k * self.k_repeats

    @property
    def steps(self) -> int:
        """The count of main-loop iterations in one whole sum over K."""
        return ceil_div(self.k, self.math.tile_k) * self.k_repeats

    @property
    def operand_bytes(self) -> int:
        """The bytes of both operands of one batch entry."""
        terms = self.k * self.k_repeats
        right = self.demands.dequant.item_bytes if self.demands.dequant else self.math.item_size
        return self.items_of_a * self.math.item_size + int(self.n * terms * right)

    def needs(self, config: Config) -> tuple[Needs, Needs]:
        """Returns the layouts in which the config's kernel can read A and B. A quantized B can lie either way."""
        a, b = family_of(config).needs(self, config)
        return a, Needs(k_major=False, aligned=True) if self.demands.dequant else b

    def copied_items(self, config: Config) -> list[int]:
        """Returns the count of items of each operand that XLA must copy for the config's kernel."""
        operands = (self.m, self.k_major_a, self.alignment_a), (self.n * self.weights, self.k_major_b, self.alignment_b)
        return [
            extent * self.k * self.k_repeats * self.batch
            for (extent, k_major, alignment), needs in zip(operands, self.needs(config))
            if (needs.k_minor if k_major else needs.k_major) or (needs.aligned and alignment < 16)
        ]
