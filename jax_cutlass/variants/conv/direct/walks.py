"""Describes how a thread steps along one spatial axis, with the relation of taps to pixels known at compile time."""

import functools
from dataclasses import dataclass, replace
from typing import Self

from jax_cutlass.plan import ceil_div
from jax_cutlass.variants.conv.axes import period
from jax_cutlass.variants.conv.windows import FILTER, IMAGE, RESULT, Window

UNIT = Window((0, 0, 0), (1, 1, 1))  # This stands in for an axis that a convolution lacks.


@dataclass(frozen=True)
class Walk:
    """Steps of so many positions along a window.

    A dilated filter of stride 1 divides an axis into classes of pixels that are a spacing apart, and is not dilated in
    each. Indices and positions here count those of one class, from the start of a step.
    """

    window: Window
    positions: int
    first_index: int = 0  # A step reads so many indices from this one on,
    indices: int = 1
    first_position: int = 0  # and adds them to so many positions from this one on.
    live: int = 1

    @classmethod
    @functools.cache
    def across(cls, window: Window, wanted: int) -> Self:
        """Returns a walk of about so many positions, in which a step reads all that its own positions need."""
        walk = cls._of(window, wanted)
        own, taps = walk.within_class, range(window.extents[FILTER])
        places = (p * own.stride + tap * own.dilation - own.padding for p in range(walk.positions) for tap in taps)
        met = [place // own.image_dilation for place in places if place % own.image_dilation == 0] or [0]
        return replace(walk, first_index=min(met), indices=max(met) - min(met) + 1, live=walk.positions)

    @classmethod
    @functools.cache
    def along(cls, window: Window, wanted: int) -> "Walk":
        """Returns one in which each index is read by one step. After it, the first of its live positions are closed."""
        walk = cls._of(window, wanted)
        own, taps = walk.within_class, range(window.extents[FILTER])

        def starting(first: int) -> "Walk":
            indices = range(first, first + walk.advance)
            places = (i * own.image_dilation + own.padding - tap * own.dilation for i in indices for tap in taps)
            met = [place // own.stride for place in places if place % own.stride == 0] or [0]
            live = max(max(met) - min(met) + 1, walk.positions)
            return replace(walk, first_index=first, indices=walk.advance, first_position=min(met), live=live)

        return min(map(starting, range(min(walk.advance, own.stride))), key=lambda each: each.live)

    @classmethod
    def _of(cls, window: Window, wanted: int) -> Self:
        most = min(wanted, ceil_div(window.extents[RESULT], cls(window, 1).spacing))
        return cls(window, ceil_div(most, period(window)) * period(window))

    @property
    def spacing(self) -> int:
        window = self.window
        is_plain = window.stride == window.image_dilation == 1 and window.extents[FILTER] > 1
        return abs(window.dilation) if is_plain else 1

    @property
    def within_class(self) -> Window:
        """The window between the indices and the positions of a class."""
        window = self.window
        return window if self.spacing == 1 else replace(window, dilation=window.dilation // self.spacing, padding=0)

    @property
    def origin(self) -> int:
        """The image's pixel that is the first class's index 0."""
        return 0 if self.spacing == 1 else -self.window.padding

    @property
    def advance(self) -> int:
        """How many indices lie between the starts of two steps."""
        return self.positions * self.window.stride // self.window.image_dilation

    @property
    def steps(self) -> int:
        """How many steps the positions of a class fill."""
        return ceil_div(self.window.extents[RESULT], self.spacing * self.positions)

    @property
    def taps(self) -> int:
        return self.window.extents[FILTER]

    @property
    def terms(self) -> float:
        """The mean count of a step's products."""
        return self.positions * self.taps / self.window.image_dilation

    @property
    def leading_step(self) -> int:
        """The first step that adds to position 0."""
        return ceil_div(1 - self.first_position - self.live, self.positions)

    @property
    def closing_step(self) -> int:
        """The step that closes position 0."""
        return -self.first_position // self.positions

    @property
    def reading_steps(self) -> range:
        """The steps that read the image and add to the result, in some class."""
        first, last = -self.origin // self.spacing, (self.window.extents[IMAGE] - 1 - self.origin) // self.spacing
        start, end = ((index - self.first_index) // self.advance for index in (first, last))
        closing = (ceil_div(self.window.extents[RESULT], self.spacing) - 1 - self.first_position) // self.positions
        return range(max(start, self.leading_step), min(end, closing) + 1)

    def constants(self) -> dict[str, int]:
        """Returns the constants of an axis, as walks.cuh reads them."""
        own = dict(Spacing=self.spacing, Origin=self.origin, Positions=self.positions, Advance=self.advance)
        own |= dict(FirstIndex=self.first_index, Indices=self.indices, FirstPosition=self.first_position)
        return constants_of(self.within_class) | own | dict(Live=self.live, Steps=self.steps)


def constants_of(window: Window) -> dict[str, int]:
    """Returns the constants of an axis that a thread does not step along."""
    extents = dict(ImageExtent=window.extents[IMAGE], Taps=window.extents[FILTER], ResultExtent=window.extents[RESULT])
    steps = dict(Stride=window.stride, Dilation=window.dilation, Spread=window.image_dilation, Padding=window.padding)
    return extents | steps
