"""Places the arrays of a direct kernel. Each keeps the order of its axes, except that its channels come last."""

from collections.abc import Mapping
from dataclasses import dataclass

import jax.numpy as jnp

from jax_cutlass.plan import Labels, Layout, Placement
from jax_cutlass.plan.layout import Array
from jax_cutlass.variants.conv.direct.problem import Oriented
from jax_cutlass.variants.conv.direct.tiling import Tile
from jax_cutlass.variants.conv.direct.walks import UNIT
from jax_cutlass.variants.conv.windows import FILTER, IMAGE, Window

# The roles are named after the strides of arrays.cuh. A filter's channels have the role of the images.
_IMAGES, _CHANNELS = "Image", "Channel"
_AXES = "Outer0", "Outer1", "Outer2", "Row", "Column"


@dataclass(frozen=True)
class Placer:
    """Places the arrays of one convolution."""

    oriented: Oriented
    axes: Mapping[str, Window]  # The window of each role.
    sizes: Mapping[int, int]

    def place(self, part: int, labels: Labels, dtype: str) -> Placement:
        """Places the image, the filter or the result, or an array of the epilogue that has some of its labels."""
        kinds = self.oriented.kinds
        groups: dict[str, Labels] = {role: (window.labels[part],) for role, window in self.axes.items()}
        groups[_IMAGES] = kinds.channels if part == FILTER else kinds.images
        groups[_CHANNELS] = kinds.shared + (kinds.channels if part == IMAGE else kinds.features)
        # Only a shard's arrays have labels of extent 1.
        groups = {role: tuple(x for x in own if self.sizes[x] > 1 or x in labels) for role, own in groups.items()}
        layout = Layout(self.sizes, groups, swapped=False, sums_outer=False)
        roles = sorted(layout.roles_of(labels), key=lambda role: role == _CHANNELS)
        return layout.arrange(Array(labels, jnp.dtype(dtype).itemsize), tuple(roles))


def axes_of(tile: Tile) -> dict[str, Window]:
    found = {**dict(zip(_AXES, tile.outer)), "Row": tile.rows.window, "Column": tile.columns.window}
    return {role: window for role, window in found.items() if window != UNIT}


def strides_of(placement: Placement) -> dict[str, int]:
    return {role: placement.stride(role) for role in (_IMAGES, *_AXES, _CHANNELS)}


def has_channels(placement: Placement) -> bool:
    return _CHANNELS in placement.roles


def varies_in_item(placement: Placement) -> bool:
    """Returns whether a thread reads other items of the array at each of its positions."""
    return not {"Row", "Column"}.isdisjoint(placement.roles)
