"""Problems of convolutions in each direction, whose references go tap by tap."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import jax_cutlass as jc
from soak.draws import FLOATS, NUMBERS, Draw, Problem
from soak.epilogues import FUNCTIONS, KEYWORDS, REDUCTIONS, Epilogue

DIRECTIONS = ("conv", "conv_dgrad", "conv_wgrad")
_WINDOWS = ((3, 3), (3, 3), (3, 3), (1, 1), (2, 3), (5, 5), (3,), (7,), (3, 3, 3), (1, 3, 2))


@dataclass(frozen=True)
class Geometry:
    x: tuple[int, ...]
    w: tuple[int, ...]
    y: tuple[int, ...]
    strides: int
    dilation: int
    padding: list[tuple[int, int]]
    groups: int

    def _meetings(self) -> Iterator[tuple[Any, Any, Any]]:
        """For each tap and group, the parts of the image, the filter and the result that meet."""
        channels, features = self.w[-2], self.w[-1] // self.groups
        for tap in np.ndindex(*self.w[:-2]):
            read, written = [], []
            for offset, (before, _), extent, count in zip(tap, self.padding, self.x[1:], self.y[1:]):
                places = np.arange(count) * self.strides + offset * self.dilation - before
                if len(inside := np.flatnonzero((places >= 0) & (places < extent))):
                    read.append(slice(places[inside[0]], places[inside[-1]] + 1, self.strides))
                    written.append(slice(inside[0], inside[-1] + 1))
            for group in range(self.groups if len(read) == len(tap) else 0):
                own, made = (slice(group * width, (group + 1) * width) for width in (channels, features))
                yield (..., *read, own), (*tap, ..., made), (..., *written, made)

    def conv(self, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        y = np.zeros(self.y, x.dtype)
        for image, tap, result in self._meetings():
            y[result] += np.tensordot(x[image], w[tap], 1)
        return y

    def conv_dgrad(self, dy: np.ndarray, w: np.ndarray) -> np.ndarray:
        dx = np.zeros(self.x, dy.dtype)
        for image, tap, result in self._meetings():
            dx[image] += np.tensordot(dy[result], w[tap].T, 1)
        return dx

    def conv_wgrad(self, x: np.ndarray, dy: np.ndarray) -> np.ndarray:
        dw = np.zeros(self.w, x.dtype)
        for image, tap, result in self._meetings():
            dw[tap] = np.tensordot(x[image], dy[result], (range(x.ndim - 1), range(x.ndim - 1)))
        return dw


def _geometry(draw: Draw) -> Geometry:
    """The forward convolution has about the extents that are drawn."""
    window, strides = draw.choose("window", *_WINDOWS), draw.choose("stride", 1, 1, 1, 2, 2, 3)
    dilation, groups = draw.choose("dilation", 1, 1, 1, 2), draw.choose("groups", 1, 1, 1, 1, 2, 3)
    m, n, k = draw.extents(groups * strides ** len(window), groups)
    channels = draw.choose("channels", None, None, None, None, 3, 8)
    channels = channels or (k // math.prod(window) if draw.case.fixed else draw.aligned("k", min(k, 136)))
    images = draw.between(2, 3)
    pixels = min(m if draw.case.small or draw.case.fixed else 3 * m, 2 * 10**9 // (n * channels * math.prod(window)))
    return geometry(draw, window, (images, pixels, channels, n), strides, dilation, groups)


def geometry(
    draw: Draw, window: Sequence[int], extents: tuple[int, int, int, int], strides: int, dilation: int, groups: int
) -> Geometry:
    """The extents are the images, about the pixels of the result, and a group's channels and features."""
    images, pixels, channels, n = extents
    side = round((pixels / images) ** (1 / len(window)))
    space, padding, result = [], [], []
    for taps in window:
        reach, count = (taps - 1) * dilation + 1, max(2, side + draw.between(-1, 1))
        spanned = (count - 1) * strides + reach + draw.between(0, strides - 1)
        before = min(draw.between(-1, reach - 1), spanned - 2) if reach > 1 else 0
        after = min(draw.between(-1, reach - 1), spanned - 2 - before) if reach > 1 else 0
        space.append(spanned - before - after)
        padding.append((before, after))
        result.append(count)
    shapes = (images, *space, channels * groups), (*window, channels, n * groups), (images, *result, n * groups)
    draw.chosen |= {"extents": shapes[:2], "padding": padding}
    return Geometry(*shapes, strides, dilation, padding, groups)


def convolution(draw: Draw) -> Problem:
    name = draw.case.operation
    draw.numbers(*(FLOATS if name == "conv_wgrad" else (*FLOATS, *NUMBERS)))
    draw.configure(name)
    return problem(draw, name, _geometry(draw))


def problem(draw: Draw, name: str, shapes: Geometry) -> Problem:
    x, w, y = shapes.x, shapes.w, shapes.y
    operands, result, terms, keywords = {
        "conv": ((x, w), y, math.prod(w[:-1]), {}),
        "conv_dgrad": ((y, w), x, math.prod(w) // x[-1], {"input_shape": x}),
        "conv_wgrad": ((x, y), w, math.prod(y[:-1]), {"filter_shape": w}),
    }[name]
    a, b = (draw.array(*shape) for shape in operands)
    epilogue = Epilogue(
        draw, (None, None, *KEYWORDS, *FUNCTIONS, *REDUCTIONS * (name == "conv")), result, 2 * terms**0.5
    )
    steps = {field: getattr(shapes, field) for field in ("strides", "dilation", "padding", "groups")}
    function = functools.partial(getattr(jc, name), **keywords, **steps, **draw.options)
    return Problem(
        lambda a, b, *arrays, **kernel: function(a, b, **epilogue.keywords(arrays), **kernel),
        [a, b, *epilogue.arrays],
        epilogue.reference(lambda: [draw.product(getattr(shapes, name), a, b, terms)]),
    )
