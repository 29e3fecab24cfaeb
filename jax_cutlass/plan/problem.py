"""A product, reduced to what the choice of a config depends on."""

from dataclasses import dataclass
from typing import NamedTuple

from jax_cutlass.plan.config import Config
from jax_cutlass.plan.geometry import Geometry, geometry
from jax_cutlass.plan.maths import MATHS, Math

# The warp family reads any alignment, but more slowly. From this reuse on, padding an operand first is worth it.
_MANY_READS = 2048
_MAX_UNROLLED_WORK = 8192  # of a thread for one tile


class Needs(NamedTuple):
    k_major: bool
    aligned: bool


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


@dataclass(frozen=True)
class Demands:
    """What an epilogue asks of the kernel around it."""

    loads: tuple[int, ...] = ()  # the item size of each matrix that arrives by TMA
    stores: tuple[int, ...] = (2,)  # the item size of each full-size result
    direct_loads: int = 0  # how many matrices the threads read themselves, TMA being unable to
    direct_stores: int = 0  # how many of the results they write themselves
    row_vectors: int = 0
    column_vectors: int = 0
    reductions: int = 0
    work: int = 0  # about how many instructions the function takes
    sides: int = 1  # how many accumulators it takes
    interleaved: bool = False  # whether lanes must exchange those first
    width: int = 1  # how many registers its widest value takes

    def unrolled(self, shape: Geometry) -> bool:
        """Whether the function has a copy for each slice."""
        return shape.accumulators // self.sides * self.work * self.width <= _MAX_UNROLLED_WORK

    def registers(self, shape: Geometry) -> int:
        """An estimate of what it needs beyond the plainest one."""
        vectors = self.row_vectors * 2 * ceil_div(shape.warp_columns // self.sides, 64)
        vectors += self.column_vectors * 2 * shape.row_blocks
        moving = 2 * sum(self.loads) + 24 * self.direct_loads + 2 * max(sum(self.stores) - 2, 0)
        computing = 8 * self.reductions + min(self.work // 4, 32) + 16 * (not self.unrolled(shape))
        return (vectors + moving + computing + 10 * self.interleaved) * self.width + 16 * (self.width - 1)


@dataclass(frozen=True)
class Problem:
    m: int
    n: int  # counts both sides of a gated product
    k: int
    batch: int = 1
    k_repeats: int = 1  # a second axis that is summed over
    math: Math = MATHS["bfloat16"]
    k_major_a: bool = True  # whether K is the operand's contiguous axis
    k_major_b: bool = False
    alignment_a: int = 16  # of the start and the end of each of its lines, in bytes, up to 16
    alignment_b: int = 16
    demands: Demands = Demands()
    invariant: bool = False  # whether a row's bits must not depend on the other extents

    def tile_grid(self, config: Config) -> tuple[int, int]:
        """The rows and columns of one batch entry, counted in clusters' tiles."""
        shape = geometry(config)
        return ceil_div(self.m, shape.rows * shape.cluster_rows), ceil_div(
            self.n, shape.columns * shape.cluster_columns
        )

    def tiles(self, config: Config) -> int:
        rows, columns = self.tile_grid(config)
        return rows * columns * self.batch

    @property
    def steps(self) -> int:
        return ceil_div(self.k, self.math.tile_k) * self.k_repeats

    @property
    def operand_bytes(self) -> int:
        """Of one batch entry."""
        return (self.m + self.n) * self.k * self.k_repeats * self.math.item_size

    def needs(self, config: Config) -> tuple[Needs, Needs]:
        """What the kernel asks of A and of B."""
        size, hopper = self.math.item_size, config.family == "hopper"
        # Only 16-bit items transpose on their way to wgmma, and no 8-bit ones on their way to any tensor core.
        fixed = size == 1 or (size != 2 and config.schedule in ("cooperative", "pingpong"))
        return (
            Needs(fixed or config.schedule in ("swapped", "gemv"), hopper or self.n >= _MANY_READS),
            Needs(fixed, hopper or self.m >= _MANY_READS),
        )

    def copied_items(self, config: Config) -> list[int]:
        """The size of each operand that XLA must copy for the kernel."""
        operands = (self.m, self.k_major_a, self.alignment_a), (self.n, self.k_major_b, self.alignment_b)
        return [
            extent * self.k * self.k_repeats * self.batch
            for (extent, k_major, alignment), needs in zip(operands, self.needs(config))
            if (needs.k_major and not k_major) or (needs.aligned and alignment < 16)
        ]
