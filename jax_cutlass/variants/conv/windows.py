"""Describes a convolution's geometry as a relation between the labels of a product's three arrays.

The relation does not say which array is computed. So a gradient is the same convolution, with the image, the filter and
the result in other positions.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from jax_cutlass.plan import Labels
from jax_cutlass.plan.layout import GROUP

IMAGE, FILTER, RESULT = range(3)
# The names that users and tuning files have for the product that computes each.
CONVOLUTIONS = {RESULT: "conv", IMAGE: "conv_dgrad", FILTER: "conv_wgrad"}


@dataclass(frozen=True)
class Window:
    """One spatial axis of a convolution.

    A term counts if `index * image_dilation == position * stride + tap * dilation - padding`.
    """

    labels: tuple[int, int, int]  # The labels of the image's index, the filter's tap and the result's position.
    extents: tuple[int, int, int]
    stride: int = 1
    dilation: int = 1  # This is negative where the filter is read backwards.
    image_dilation: int = 1
    padding: int = 0

    @property
    def mirrored(self) -> "Window":
        """The same window with the roles of the image and the result exchanged."""
        labels, extents = self.labels[::-1], self.extents[::-1]
        return Window(labels, extents, self.image_dilation, -self.dilation, self.stride, -self.padding)

    @property
    def flipped(self) -> "Window":
        """The window that does the same with the filter reversed."""
        return replace(self, dilation=-self.dilation, padding=self.padding - (self.extents[FILTER] - 1) * self.dilation)

    @property
    def forwards(self) -> "Window":
        """The equivalent window whose dilation is positive."""
        return self.flipped if self.dilation < 0 else self

    @property
    def exchanged(self) -> "Window":
        """The same window with the roles of the filter and the result exchanged. The dilation must be positive."""
        labels, extents = ((x[IMAGE], x[RESULT], x[FILTER]) for x in (self.labels, self.extents))
        return replace(self, labels=labels, extents=extents, stride=self.dilation, dilation=self.stride)

    @property
    def tiles(self) -> bool:
        """Whether the windows cover the image once, side by side."""
        (indices, taps, positions), window = self.extents, self.forwards
        adjacent = window.dilation == window.image_dilation or taps == 1
        abutting = window.stride == taps * window.image_dilation or positions == 1
        return adjacent and abutting and window.padding == 0 and indices == taps * positions

    @property
    def share_read(self) -> float:
        """The share of the image that the windows cover, which is under 1 if the stride is longer than the filter."""
        return min(1, self.extents[FILTER] / self.stride)

    @property
    def paddings(self) -> tuple[int, int]:
        """The padding before and after the image.

        Several paddings after it can give the result's extent, and the one nearest to the padding before is chosen.
        """
        indices, taps, positions = self.extents
        covered = (positions - 1) * self.stride + (taps - 1) * self.dilation
        least = covered - (indices - 1) * self.image_dilation - self.padding
        return self.padding, max(least, min(self.padding, least + self.stride - 1))

    @property
    def reach(self) -> int:
        """A bound on the distance from 0 of any position along the axis."""
        steps = self.image_dilation, abs(self.dilation), self.stride
        return abs(self.padding) + sum(extent * step for extent, step in zip(self.extents, steps))


@dataclass(frozen=True)
class Grouping:
    """The groups of a grouped convolution.

    The image's channels and the result's features fall into groups, and the filter has one group's channels.
    """

    count: int
    image_channels: int  # This is a label, as the next two are.
    channels: int
    features: int
    extents: tuple[int, int]  # The channels and the features of one group.

    @property
    def sizes(self) -> dict[int, int]:
        (channels, features), count = self.extents, self.count
        return {self.image_channels: count * channels, self.channels: channels, self.features: count * features}

    def split(self, labels: Labels) -> Labels:
        """Splits each label that spans the groups into GROUP and a label within a group, unless that has extent 1."""
        parts = zip((self.image_channels, self.features), (self.channels, self.features), self.extents)
        halves = {whole: (GROUP, *[part] * (extent != 1)) for whole, part, extent in parts}
        return tuple(each for label in labels for each in halves.get(label, (label,)))

    def split_sizes(self, sizes: Mapping[int, int]) -> dict[int, int]:
        return {**sizes, GROUP: self.count, self.features: self.extents[1]}


class Kinds(NamedTuple):
    """The labels that belong to no spatial axis, sorted by the arrays that have them."""

    images: Labels  # The image and the result have these.
    channels: Labels  # The image and the filter have these.
    features: Labels  # The filter and the result have these.
    shared: Labels  # All three arrays have these.

    def extents(self, sizes: Mapping[int, int]) -> list[int]:
        return [math.prod(sizes[label] for label in labels) for labels in self]


def among(labels: Labels, other: Labels, third: Labels, in_third: bool = False) -> Labels:
    """Returns those of the labels that the other array has too, and that the third has or lacks."""
    return tuple(x for x in labels if x in other and (x in third) == in_third)


@dataclass(frozen=True)
class Convolution:
    """A convolution's spatial windows and groups, and which of its three arrays a product computes."""

    windows: tuple[Window, ...]
    # The parts that the left operand, the right one and the product play.
    parts: tuple[int, int, int] = (IMAGE, FILTER, RESULT)
    grouping: Grouping | None = None

    @property
    def sizes(self) -> dict[int, int]:
        """The extents that the operands' shapes may not show."""
        sizes = {label: extent for window in self.windows for label, extent in zip(window.labels, window.extents)}
        return sizes | self.grouping.sizes if self.grouping else sizes

    @property
    def labels(self) -> set[int]:
        return {label for window in self.windows for label in window.labels}

    @property
    def is_wgrad(self) -> bool:
        """Whether the product is the filter's gradient. If not, it sums over taps."""
        return self.parts[2] == FILTER

    @property
    def dilates_image(self) -> bool:
        """Whether the image is dilated along some axis, so that zeros stand between its entries."""
        return any(window.image_dilation > 1 for window in self.windows)

    @property
    def mirrored(self) -> "Convolution":
        """The same convolution with the image and the result exchanged. Any groups must already have their own
        label.
        """
        lhs, rhs, out = (RESULT - part for part in self.parts)
        return Convolution(tuple(window.mirrored for window in self.windows), (lhs, rhs, out))

    @property
    def oriented(self) -> "Convolution":
        """The same convolution with the image among the operands."""
        return self.mirrored if self.parts[2] == IMAGE else self

    def by_parts(self, lhs: Labels, rhs: Labels, out: Labels) -> list[Labels]:
        """Returns the labels of the image, the filter and the result, given those of the product's arrays."""
        return [labels for _, labels in sorted(zip(self.parts, (lhs, rhs, out)))]

    def kinds(self, lhs: Labels, rhs: Labels, out: Labels) -> Kinds:
        """Sorts the labels of the product's arrays. A wgrad's features are in the filter's order."""
        image, filter, result = self.by_parts(lhs, rhs, out)
        features = among(filter, result, image) if self.is_wgrad else among(result, filter, image)
        shared = among(result, image, filter, in_third=True)
        return Kinds(among(result, image, filter), among(filter, image, result), features, shared)

    def permuted(self, lhs: int, rhs: int, out: int) -> "Convolution":
        """Returns the convolution of the product whose arrays are those at these positions."""
        return replace(self, parts=(self.parts[lhs], self.parts[rhs], self.parts[out]))
