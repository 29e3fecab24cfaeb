"""Describes how a kernel walks along one spatial axis of a convolution's image.

Where the image is dilated, as in a strided dgrad, each output position meets only some of the filter's taps.
Positions that meet the same taps form a phase, and each phase is a convolution of the undilated image. So no inserted
zero is multiplied.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from jax_cutlass.plan.problem import ceil_div
from jax_cutlass.variants.conv.windows import FILTER, RESULT, Window

MAX_TMA_STRIDE = 8
_TMA_BITS = {1: 16, 2: 8, 3: 5}  # An im2col map's corners and offsets have these bits, by the count of axes.


class Phase(NamedTuple):
    """The filter taps that one phase meets along an axis: how many there are, and which is the first."""

    taps: int
    first_tap: int
    offset: int  # Where that tap reads, counted from `Axis.start`.


@dataclass(frozen=True)
class Axis:
    """One spatial axis of the image, as a kernel reads it.

    A phase's position and tap read the image at `start + position * stride + offset + tap * dilation`.
    """

    extent: int  # The image's extent.
    pitch: int  # The image's stride in bytes.
    positions: int  # The positions of each phase. Some phases' last may lie beyond the result.
    start: int
    stride: int
    dilation: int
    tap_pitch: int  # The distance between a phase's taps, among all of the filter's.
    phases: tuple[Phase, ...]

    @property
    def corners(self) -> tuple[int, int]:
        """The im2col corners: the first window's start from the image's first entry, and the last's from its last."""
        return self.start, self.start + (self.positions - 1) * self.stride - (self.extent - 1)

    def fits_tma(self, rank: int) -> bool:
        """Returns whether an im2col tensor map with `rank` spatial axes can express this axis."""
        limit = 2 ** _TMA_BITS[rank]
        offsets = (x.offset + max((x.taps - 1) * self.dilation, 0) for x in self.phases if x.taps)
        inside = all(-limit // 2 <= corner < limit // 2 for corner in self.corners)
        return inside and self.stride <= MAX_TMA_STRIDE and all(offset < limit for offset in offsets)


def period(window: Window) -> int:
    """Returns how far apart the positions of one phase are."""
    return window.image_dilation // math.gcd(window.stride, window.image_dilation)


def phase_count(window: Window) -> int:
    return min(period(window), window.extents[RESULT])


def axis_of(window: Window, pitch: int, tap_pitch: int) -> Axis:
    """Returns how a kernel walks along the window. `tap_pitch` is the distance between neighbouring taps."""
    (extent, taps, positions), image_dilation = window.extents, window.image_dilation
    step = image_dilation // math.gcd(window.dilation, image_dilation)
    dilation = step * window.dilation // image_dilation if taps > step else 0
    phases = []
    for position in range(phase_count(window)):
        # The first tap that meets a pixel, if any does, solves corner + tap * dilation = 0 modulo the image's dilation.
        corner, common = position * window.stride - window.padding, image_dilation // step
        tap = -corner // common * pow(window.dilation // common, -1, step) % step
        pixel, between = divmod(corner + tap * window.dilation, image_dilation)
        meets = tap < taps and not between
        phases.append(Phase(ceil_div(taps - tap, step), tap * tap_pitch, pixel) if meets else Phase(0, 0, 0))
    start = min((x.offset + min((x.taps - 1) * dilation, 0) for x in phases if x.taps), default=0)
    positions = ceil_div(positions, period(window))
    return Axis(
        extent=extent,
        pitch=pitch,
        positions=positions,
        start=start,
        stride=period(window) * window.stride // image_dilation if positions > 1 else 1,
        dilation=dilation,
        tap_pitch=step * tap_pitch if window.extents[FILTER] > step else 0,
        phases=tuple(x._replace(offset=x.offset - start) if x.taps else x for x in phases),
    )
