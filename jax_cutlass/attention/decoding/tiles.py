"""Decides which passes the decoding kernel takes, and divides their rows and keys between blocks."""

from dataclasses import dataclass

from jax_cutlass.attention.spec import BATCH, GROUP, HEAD, KEY, QUERY, Arrays, Attention
from jax_cutlass.plan import Gpu, ceil_div
from jax_cutlass.plan.arch import ARCHITECTURES, HOPPER
from jax_cutlass.runtime import environment

WARPS, STEP_KEYS = 8, 16  # These are as in kernel.cuh and warp.cuh.
MAX_ROWS = 32
_MAX_CLUSTER = 8
_FEW_ROWS, _NARROW = 8, 128  # A warp has the registers for twice so many rows, if neither width is over the second.


def is_decoding(spec: Attention, arrays: Arrays, gpu: Gpu) -> bool:
    """Returns whether a forward pass that no backward pass follows is one for this kernel. The arrays may be types.

    Its order of summation depends on the batch and on the count of queries, so batch invariance rules it out.
    """
    extents = arrays.extents(spec)
    rows = extents[GROUP] * extents[QUERY]
    is_few = isinstance(rows, int) and rows <= MAX_ROWS
    return is_few and gpu.capability in ARCHITECTURES and not environment.batch_invariant()


def forms_cluster(splits: int, gpu: Gpu) -> bool:
    """Returns whether the blocks that share a tile's keys merge their parts themselves, with no second launch."""
    return 1 < splits <= _MAX_CLUSTER and gpu.capability == HOPPER


@dataclass(frozen=True)
class Tiles:
    """The work of one pass. A tile is some rows of one key head, where a row is one query of one query head."""

    planes: int  # The count of key heads in the whole batch.
    row_tiles: int  # Each has so many tiles,
    rows: int  # and each of those has room for so many rows.
    keys: int
    width: int
    value_width: int

    @classmethod
    def of(cls, spec: Attention, arrays: Arrays) -> "Tiles":
        extents, widths = arrays.extents(spec), (arrays.query.shape[-1], arrays.value.shape[-1])
        given = extents[GROUP] * extents[QUERY]
        rows = _FEW_ROWS if given <= _FEW_ROWS or max(widths) > _NARROW else 2 * _FEW_ROWS
        return cls(extents[BATCH] * extents[HEAD], ceil_div(given, rows), rows, extents[KEY], *widths)

    @property
    def count(self) -> int:
        return self.planes * self.row_tiles

    @property
    def part_bytes(self) -> int:
        """The size of a `Part` of warp.cuh."""
        return 4 * self.value_width + 16

    def rounds(self, splits: int) -> int:
        """Returns how many steps a warp has at most."""
        return ceil_div(self.keys, STEP_KEYS * WARPS * splits)
