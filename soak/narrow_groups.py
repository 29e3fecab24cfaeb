"""Problems for the direct family: convolutions with narrow groups, and the joint gradients of a short filter."""

import math
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

import jax_cutlass as jc
from jax_cutlass.fusion.idioms import short_filters
from jax_cutlass.plan.config import DirectSchedule
from soak import convolutions
from soak.bounds import Bounded, wide
from soak.draws import HALVES, Draw, Problem

_WINDOWS = ((3, 3), (3, 3), (7, 7), (5, 5), (1, 1), (2, 3), (13, 13), (4,), (31,), (3, 3, 3), (1, 3, 2))
# The channels and the features of a group, for each schedule.
_WIDTHS: dict[DirectSchedule, tuple[tuple[int, int], ...]] = {
    "sliding": ((1, 1), (1, 1), (1, 1), (1, 2), (1, 3), (2, 1), (4, 4), (3, 2), (8, 8)),
    "mma": ((16, 16), (8, 8), (32, 32), (24, 24), (8, 16), (48, 8)),
}


def convolution(draw: Draw) -> Problem:
    name = draw.choose("direction", *convolutions.DIRECTIONS)
    schedule: DirectSchedule = draw.choose("schedule", *_WIDTHS, "sliding")
    draw.numbers(*HALVES, *["float32"] * (schedule == "sliding"))
    tile = draw.choose("tile_m", 4, 1, 2, 3, 7, 16), draw.choose("tile_n", 2, 1, 4, 8), draw.choose("stages", 2, 1, 3)
    draw.configs = [jc.Config(schedule=schedule, tile_m=tile[0], tile_n=tile[1], stages=tile[2])]
    window, (channels, features) = draw.choose("window", *_WINDOWS), draw.choose("widths", *_WIDTHS[schedule])
    strides, dilation = draw.choose("stride", 1, 1, 1, 2, 2, 3), draw.choose("dilation", 1, 1, 1, 2)
    is_small = draw.case.small or bool(draw.case.fixed)
    groups, images = draw.between(2, 5 if is_small or channels > 4 else 70), draw.between(2, 20 if channels > 4 else 5)
    pixels = draw.between(20, 60 if is_small else 20000 // (channels * math.prod(window)) + 40)
    shapes = convolutions.geometry(draw, window, (images, pixels, channels, features), strides, dilation, groups)
    return convolutions.problem(draw, name, shapes)


def joint(draw: Draw) -> Problem:
    """The gradients of `square(conv(x, w) + bias) / 2`. Entries are ±1, so nothing between the products rounds."""
    draw.numbers(*HALVES, "float32")
    draw.whole, taps = True, draw.choose("taps", 4, 2, 3, 7)
    is_small = draw.case.small or bool(draw.case.fixed)
    extents = draw.between(1, 3), draw.between(70, 100 if is_small else 900), 1, 1
    shapes = convolutions.geometry(draw, (taps,), extents, 1, 1, draw.between(2, 9 if is_small else 200))
    x, w, bias, dy = (draw.array(*shape, most=1) for shape in (shapes.x, shapes.w, shapes.w[-1:], shapes.y))

    def layer(x: Any, w: Any, bias: Any) -> Any:
        numbers = "NWC", "WIO", "NWC"
        y = jax.lax.conv_general_dilated(x, w, (1,), shapes.padding, None, None, numbers, shapes.groups)
        return jnp.square(y + bias) / 2

    def gradients(dy: Any, x: Any, w: Any, bias: Any, config: None, implementation: Any) -> Any:
        return jax.vjp(jc.fuse(layer, implementation=implementation), x, w, bias)[1](dy)

    def reference() -> list[tuple[Bounded, Any]]:
        inner = wide(dy) * (shapes.conv(wide(x), wide(w)) + wide(bias))
        results = shapes.conv_dgrad(inner, wide(w)), shapes.conv_wgrad(wide(x), inner), inner.sum((0, 1))
        return [(Bounded(value, 0, 0), x.dtype) for value in results]

    return Problem(
        gradients, [dy, x, w, bias], reference, lowering=lambda: mock.patch.object(short_filters, "MIN_ELEMENTS", 0)
    )
