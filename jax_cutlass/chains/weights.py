"""Recognises the products that a chain can run, and describes how their weights lie."""

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from jax_cutlass.epilogue.operations import NARROW_FLOATS
from jax_cutlass.ir.program import Step, Value
from jax_cutlass.lowering.dispatch import sizes_of
from jax_cutlass.plan import Labels
from jax_cutlass.plan.layout import TMA_ALIGNMENT
from jax_cutlass.plan.maths import FLOAT8
from jax_cutlass.plan.quantization import BITS, BLOCK_UNIT, WHOLE, ScaleFactors
from jax_cutlass.primitives import precisions
from jax_cutlass.primitives.product import Product, product_p
from jax_cutlass.primitives.variant import DENSE
from jax_cutlass.variants.quantized.matching import Match, trail

MAX_ROWS = 16
STRIP = 64  # Every tile's width is a multiple of this.
_MAX_EXTENT = 2**24  # So the indices of rows times columns fit 32 bits.
_FLOATS = (*NARROW_FLOATS, "float32")
# Each dtype that a kernel reads scale factors or zero points in has its bits here.
FACTOR_BITS = {"float32": 32, **dict.fromkeys(NARROW_FLOATS, 16), **dict.fromkeys((*FLOAT8, "float8_e8m0fnu"), 8)}
FACTOR_BITS |= {f"{sign}int{bits}": bits for sign in ("", "u") for bits in (4, 8)}


class Table(NamedTuple):
    """Scale factors or zero points, as a matrix with an item for each block of terms and columns."""

    name: str
    value: Value
    blocks: tuple[int, int]  # These are the terms and the columns that share an item, where all of them are `WHOLE`.
    counts: tuple[int, int]
    k_major: bool
    fits: bool  # Whether 16-bit arithmetic is exact with its items.

    @property
    def dtype(self) -> str:
        return str(self.value.aval.dtype.name)

    @property
    def line_bits(self) -> int:
        return self.counts[not self.k_major] * FACTOR_BITS[self.dtype]


@dataclass(frozen=True)
class Weight:
    """A weight that lies as `[columns / run, terms, run]`. So it is K-major if the run is 1."""

    values: Value
    run: int
    tables: tuple[Table, ...] = ()  # The main loop applies these: any scales, and then any zero points.
    multipliers: tuple[Value, ...] = ()  # Each of these scales the sums, with one item or with one for each column.

    @property
    def dtype(self) -> str:
        return str(self.values.aval.dtype.name)

    @property
    def bits(self) -> int:
        return BITS.get(self.dtype, 16)

    @property
    def fetched(self) -> list[Value]:
        """The arrays that TMA loads."""
        return [self.values, *(table.value for table in self.tables)]

    @property
    def form(self) -> Hashable:
        """Weights of one form can share a kernel."""
        return self.dtype, self.run == 1, *((x.name, x.dtype, x.blocks, x.k_major, x.fits) for x in self.tables)


@dataclass(frozen=True, eq=False)
class ThinProduct:
    """A product of a few rows by a weight. The labels of its terms and its columns are in the weight's order."""

    step: Step
    left: Value
    left_labels: Labels
    rows: Labels
    terms: Labels
    columns: Labels
    sizes: Mapping[int, int]
    weight: Weight

    def extents(self, labels: Labels) -> list[int]:
        return [self.sizes[label] for label in labels]

    @property
    def shape(self) -> tuple[int, ...]:
        """The counts of rows, columns and terms."""
        return tuple(math.prod(self.extents(labels)) for labels in (self.rows, self.columns, self.terms))

    @property
    def kernel_key(self) -> Hashable:
        """Products with equal keys can share a launch."""
        axes = (tuple(map(self.left_labels.index, labels)) for labels in (self.rows, self.terms))
        return self.left, *axes, self.weight.form


def may_be_thin(step: Step) -> bool:
    """Returns whether the step is a plain product of a fused function, with few rows on either side."""
    if step.primitive is not product_p:
        return False
    spec: Product = step.params["spec"]
    if spec.variant != DENSE or not spec.loose or spec.config or spec.quantizer or spec.implementation == "xla":
        return False
    sizes = sizes_of(step)
    if not all(isinstance(extent, int) and extent for extent in sizes.values()):
        return False
    rows, columns, terms, batch = spec.extents(sizes)
    return (
        batch == 1 and min(rows, columns) <= MAX_ROWS < max(rows, columns) and max(rows, columns, terms) <= _MAX_EXTENT
    )


def thin_product(step: Step, makers: Mapping[Value, Step]) -> ThinProduct | None:
    """Returns the step as a product whose weight a kernel reads where it lies, or None if it is no such product."""
    if not may_be_thin(step):
        return None
    spec, sizes = step.params["spec"], sizes_of(step)
    dtype, other = (value.aval.dtype.name for value in step.inputs)
    if dtype != other or dtype not in NARROW_FLOATS or spec.dtype.name not in _FLOATS or spec.scales_cotangent:
        return None
    sides = list(zip(step.inputs, (spec.lhs, spec.rhs)))
    (left, left_labels), (right, labels) = sides if spec.extents(sizes)[0] <= MAX_ROWS else sides[::-1]
    axes: list[Labels] = [(label,) for label in labels]
    if quantized := trail(right, makers):
        if not (match := Match.of(quantized, labels, sizes)) or match.encoding.by_hand:
            return None
        right, axes = (
            match.arrays["values"],
            [*match.axes[:-2], *match.axes[-2:][:: -1 if match.encoding.transposed else 1]],
        )
    right, labels = _as_stored(right, axes, makers)
    labels = tuple(label for label in labels if sizes[label] > 1)
    terms, columns = (tuple(x for x in labels if (x in left_labels) == is_summed) for is_summed in (True, False))
    if not terms or precisions.refusal(dtype, spec.precision):
        return None
    after = labels[labels.index(terms[0]) :]
    if after[: len(terms)] != terms:
        return None
    rows = tuple(x for x in left_labels if x not in terms and sizes[x] > 1)
    weight = Weight(right, math.prod(sizes[label] for label in after[len(terms) :]))
    found = ThinProduct(step, left, left_labels, rows, terms, columns, sizes, weight)
    if not _has_whole_lines(found):
        return None
    return _with_factors(found, match, makers) if quantized and match else found


def _as_stored(value: Value, axes: Sequence[Labels], makers: Mapping[Value, Step]) -> tuple[Value, Labels]:
    """Returns the array of which the value is a transpose, if it is one, and the labels of its axes as they lie."""
    while (maker := makers.get(value)) and maker.name == "transpose":
        value, axes = maker.inputs[0], [axes[maker.params["permutation"].index(axis)] for axis in range(len(axes))]
    return value, tuple(label for axis in axes for label in axis)


def _has_whole_lines(product: ThinProduct) -> bool:
    """Returns whether TMA can address the weight's lines, and no box would span two runs of columns."""
    weight, (_, columns, terms) = product.weight, product.shape
    line_bits = (terms if weight.run == 1 else weight.run) * weight.bits
    unit = TMA_ALIGNMENT if weight.run in (1, columns) else 2 * STRIP
    return terms % 8 == 0 and line_bits % (8 * unit) == 0


def _with_factors(product: ThinProduct, match: Match, makers: Mapping[Value, Step]) -> ThinProduct | None:
    """Returns the product with the scale factors and zero points of its quantized weight, if a kernel reads those."""
    tables, multipliers = list[Table](), list[Value]()
    for factors in match.scale_factors(1):
        if (table := _table(product, match, factors, makers)) is None:
            return None
        is_shared = table.blocks[0] == WHOLE and table.blocks[1] in (1, WHOLE) and table.dtype in _FLOATS
        if is_shared and table.name != "zero_points":
            multipliers.append(table.value)
        elif table.name != "factor" and _is_loadable(table):
            tables.append(table)
        else:
            return None
    return replace(product, weight=replace(product.weight, tables=tuple(tables), multipliers=tuple(multipliers)))


def _table(product: ThinProduct, match: Match, factors: ScaleFactors, makers: Mapping[Value, Step]) -> Table | None:
    """Returns the array of these factors as a matrix, or None if its items do not lie as one."""
    (value, order), sizes = _as_stored(match.arrays[factors.name], match.axes, makers), product.sizes
    blocks = [factors.block(labels, sizes) for labels in (product.terms, product.columns)]
    counts = [math.ceil(math.prod(product.extents(x)) / n) for x, n in zip((product.terms, product.columns), blocks)]
    varying = sorted((label for label, block in factors.blocks if block < sizes[label]), key=order.index)
    roles = [is_summed for is_summed, _ in itertools.groupby(x in product.terms for x in varying)]
    in_order = all(_leads([x for x in varying if x in own], own) for own in (product.terms, product.columns))
    if factors.dtype not in FACTOR_BITS or len(roles) > 2 or not in_order or math.prod(counts) != value.aval.size:
        return None
    k_major, fits = bool(roles) and roles[-1], factors.fits(product.left.aval.dtype.name)
    return Table(factors.name, value, (blocks[0], blocks[1]), (counts[0], counts[1]), k_major, fits)


def _leads(labels: Sequence[int], merged: Labels) -> bool:
    return tuple(labels) == merged[: len(labels)]


def _is_loadable(table: Table) -> bool:
    """Returns whether every tile starts at a block's start or lies inside one, and TMA can address the lines."""
    has_lines = table.counts[table.k_major] > 1
    is_aligned = table.line_bits % (8 * TMA_ALIGNMENT if has_lines else 8) == 0
    return is_aligned and table.blocks[0] >= BLOCK_UNIT and all(block.bit_count() == 1 for block in table.blocks)
