"""A product, reduced to what the choice of a config depends on."""

from dataclasses import dataclass

from jax_cutlass.plan.config import TILE_K, Config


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


@dataclass(frozen=True)
class Problem:
    m: int
    n: int  # counts both sides of a gated product
    k: int
    batch: int = 1
    k_repeats: int = 1  # a second axis that is summed over
    dtype: str = "bfloat16"
    k_major_a: bool = True  # whether K is the operand's contiguous axis
    k_major_b: bool = False
    demands: Demands = Demands()

    def tile_grid(self, config: Config) -> tuple[int, int]:
        """The rows and columns of one batch entry, counted in clusters' tiles."""
        return (
            ceil_div(self.m, config.tile_m * config.cluster_m),
            ceil_div(self.n, config.tile_n * config.cluster_n),
        )

    def tiles(self, config: Config) -> int:
        rows, columns = self.tile_grid(config)
        return rows * columns * self.batch

    @property
    def steps(self) -> int:
        return ceil_div(self.k, TILE_K) * self.k_repeats
