"""Chooses the form in which a kernel reads a convolution's image.

A pixel's channels are one line of a stage, which starts at a multiple of 16 bytes. Where they would fill little of
it, a line runs on through the pixels that the filter's last axis covers. That axis then needs its padding in memory.
"""

import math
from dataclasses import dataclass, replace

from jax_cutlass.plan.axes import phase_count
from jax_cutlass.plan.layout import TMA_ALIGNMENT, Pad
from jax_cutlass.plan.maths import Math
from jax_cutlass.plan.problem import ceil_div
from jax_cutlass.plan.windows import FILTER, IMAGE, RESULT, Convolution, Window

MAX_PHASES = 64  # as kMaxPhases in common/unfolding.cuh
_COPIED_BYTES_PER_LINE = 25  # XLA moves that many in the time that a kernel takes for a line and 64 columns


@dataclass(frozen=True)
class Merge:
    """The filter's last axis, as part of a line."""

    window: Window  # forwards
    reversed: bool
    width: int  # of a pixel, with its padding
    pad: Pad  # of the image along that axis

    @property
    def line(self) -> int:
        return self.window.extents[FILTER] * self.width

    @property
    def remainder(self) -> Window:
        """What is left of the axis, whose entries are now the starts of its windows."""
        places = self.window.extents[RESULT]
        return Window(self.window.labels, (places, 1, places))


def needs_filling(convolution: Convolution) -> bool:
    """Whether XLA must write the zeros between the image's entries."""
    if convolution.sums_places:
        return convolution.spreads and convolution.mirrored.spreads
    return math.prod(map(phase_count, convolution.oriented.windows)) > MAX_PHASES


def filled(window: Window) -> tuple[Window, Pad]:
    pad = Pad(window.labels[IMAGE], interior=window.spread - 1)
    return replace(window, spread=1, extents=(pad.grown(window.extents[IMAGE]), *window.extents[1:])), pad


def merge_of(windows: list[Window], channels: int, columns: int, math_: Math) -> Merge | None:
    """The merge, if the lines that it saves are worth more than any copy that it adds."""
    window, unit = windows[-1].forwards, TMA_ALIGNMENT // math_.item_size
    indices, taps, places = window.extents
    if (window.dilation, window.spread) != (1, 1):
        return None
    width = _rounded(channels, unit // math.gcd(unit, window.stride))
    needed = (places - 1) * window.stride + taps
    length = _rounded(needed if window.padding else max(needed, indices), unit // math.gcd(unit, width))
    pad = Pad(window.labels[IMAGE], window.padding, length - indices - window.padding)
    merge = Merge(window, window != windows[-1], width, pad)

    saved: float = (taps * ceil_div(channels, math_.tile_k) - ceil_div(merge.line, math_.tile_k)) * places
    saved *= math.prod(x.extents[FILTER] * x.extents[RESULT] / x.spread / x.extents[IMAGE] for x in windows[:-1])
    adds_copy = channels % unit == 0 and (pad.low or pad.high)
    copied = (indices + length) * width * math_.item_size if adds_copy else 0
    return merge if saved * max(1, columns / 64) * _COPIED_BYTES_PER_LINE > copied else None


def _rounded(value: int, unit: int) -> int:
    return ceil_div(value, unit) * unit
