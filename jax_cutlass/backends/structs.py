"""Defines the structs that kernels take by value, as NumPy dtypes. Each names the C++ header that declares it."""

from typing import Any

import numpy as np

from jax_cutlass.plan.layout import OUTER

INT, UINT, LONG = np.dtype("<i4"), np.dtype("<u4"), np.dtype("<i8")


def struct(**members: Any) -> np.dtype:
    """Returns the dtype of a C struct. A member is a dtype, or for an array a dtype and a count."""
    return np.dtype(list(members.items()), align=True)


def pack(dtype: np.dtype, **members: Any) -> bytes:
    """Returns the bytes of a struct, and raises an OverflowError for an int that does not fit its member.

    A member that is a struct is given as a tuple, and one that is an array as a list.
    """
    return np.array(tuple(members[name] for name in dtype.names or ()), dtype).tobytes()


# This mirrors Extents in common/scheduler.cuh.
EXTENTS = struct(
    **dict.fromkeys(("m", "n", "k", "k_repeats"), INT),
    batch=(INT, len(OUTER)),
    **dict.fromkeys(("tile_rows", "tile_columns", "tiles", "band", "bands_of_rows", "tile_height", "tile_width"), INT),
    **dict.fromkeys(("steps_per_repeat", "steps", "whole_tiles", "spans", "span_tiles", "span_parts", "items"), INT),
    **dict.fromkeys(("part_steps", "longer_parts"), INT),
)
# This mirrors Item in common/list.cuh, with the members of its tile inlined.
ITEM = struct(row=INT, column=INT, outer=(INT, len(OUTER)), m=INT, n=INT, first=INT, last=INT, steps=INT)
# This mirrors Strides in common/view.cuh. The strides are in items.
STRIDES = struct(row=LONG, column=LONG, outer=(LONG, len(OUTER)))
# These mirror Pitches in warp/matrix.cuh and TablePitches in common/table.cuh. Both are in bytes.
PITCHES = struct(line=LONG, outer=(LONG, len(OUTER)), offset=LONG, size=LONG)
FACTOR_PITCHES = struct(line=LONG, outer=(LONG, len(OUTER)))
