"""Describes what a kernel's main loop does with quantized operands.

Scale factors that are the same for all terms are applied by the epilogue instead.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from jax_cutlass.plan.maths import FLOAT8, STAGE_LINE_BYTES
from jax_cutlass.plan.operand import Labels, Operand

# The dtypes of quantized values.
BITS = {"int4": 4, "uint4": 4, "float4_e2m1fn": 4, "int8": 8, "uint8": 8, **dict.fromkeys(FLOAT8, 8)}
BLOCK_UNIT = 16  # One MMA of 16-bit floats sums this many terms.
WHOLE = 2**30  # This stands for a block that spans its axis.
TILE_K = STAGE_LINE_BYTES // 2


class Microscaling(NamedTuple):
    """A microscaling format: the dtype of its scale factors, and how many values share one."""

    scales: str
    block: int


# NVFP4 and MXFP8, by the dtype of their values. Blackwell's tensor cores apply such scales themselves.
MICROSCALED = {
    "float4_e2m1fn": Microscaling("float8_e4m3fn", 16),
    **dict.fromkeys(FLOAT8, Microscaling("float8_e8m0fnu", 32)),
}


@dataclass(frozen=True)
class ScaleFactors(Operand):
    """The scales or the zero points of one operand."""

    small: bool = False  # Whether it holds integers in the values' range.

    def block(self, labels: Labels, sizes: Mapping[int, int]) -> int:
        """Returns the longest block that shares one item, along the axis that these labels merge into."""
        blocks, found = dict(self.blocks), 1
        for position, label in reversed(list(enumerate(labels))):
            if (block := blocks.get(label, WHOLE)) < sizes[label]:
                leads = all(sizes[x] == 1 for x in labels[:position])
                return found * (block if leads else math.gcd(block, sizes[label]))
            found *= sizes[label]
        return WHOLE

    def fits(self, dtype: str) -> bool:
        """Returns whether arithmetic in that 16-bit float is exact with its items."""
        if self.name == "zero_points":
            return self.small
        return self.dtype in (dtype, *FLOAT8) or (self.dtype, dtype) == ("float8_e8m0fnu", "bfloat16")


class Dequant(NamedTuple):
    """How a main loop dequantizes B beside a 16-bit A, as backends/common/decoder.cuh does."""

    values: str
    scaled: bool = False
    shifted: bool = False  # Whether there are zero points.
    wide: bool = False  # Whether the scale factors and zero points are float32.
    by_terms: bool = False  # Whether each term has scale factors of its own, so that blocks run along the columns.
    block: int = WHOLE

    def part_bytes(self, columns: int) -> int:
        """Returns the bytes of a stage that this many columns take, with their scale factors and zero points."""
        across, along = (columns, TILE_K) if self.by_terms else (TILE_K, columns)
        factors = _rounded_up(-(-across // self.block) * along * (4 if self.wide else 2), 128)
        return _rounded_up(columns * TILE_K * BITS[self.values] // 8 + (self.scaled + self.shifted) * factors, 1024)

    @property
    def item_bytes(self) -> float:
        """The bytes in memory for each weight, with its share of the scale factors and zero points."""
        return BITS[self.values] / 8 + (self.scaled + self.shifted) * (4 if self.wide else 2) / self.block


class BlockScales(NamedTuple):
    """The blocks of scale factors of two fp8 operands, which backends/common/promotion.cuh applies."""

    left: int = 0  # The terms that share a scale factor, or 0 if the operand has none.
    right: int = 0
    columns: int = 1  # The columns of B that share a scale factor.


def _rounded_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
