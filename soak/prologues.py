"""Draws pointwise convolutions whose kernels apply a scale, a shift and a lower bound to their image."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_cutlass as jc
from soak.any_gain import any_prologue
from soak.bounds import wide
from soak.configured import configured
from soak.draws import HALVES, Draw, Problem

_LEAST = -3  # This is under every shift, so a missing term always shows.


def pointwise(draw: Draw) -> Problem:
    """Returns the forward product or the filter's gradient. The image's numbers are whole, so it is exact."""
    draw.numbers(*HALVES)
    draw.configure()
    draw.whole, is_wgrad = True, draw.choose("direction", "conv", "conv_wgrad") == "conv_wgrad"
    m, n, k = draw.extents()
    pixels, channels = (k, m) if is_wgrad else (m, k)
    pixels, channels, features = max(pixels, 2), -(-channels // 8) * 8, max(n, 2)
    x, scale, shift = draw.array(1, pixels, channels), draw.array(channels), draw.array(channels)
    other = draw.array(1, pixels, features) if is_wgrad else draw.array(1, channels, features)

    def product(x: Any, scale: Any, shift: Any, other: Any) -> Any:
        def convolved(w: Any) -> Any:
            return jax.lax.conv_general_dilated(image, w, (1,), "VALID", dimension_numbers=("NWC", "WIO", "NWC"))

        image, filter = jnp.maximum(x * scale + shift, _LEAST), jax.ShapeDtypeStruct((1, channels, features), x.dtype)
        return jax.linear_transpose(convolved, filter)(other) if is_wgrad else convolved(other)

    def reference() -> Any:
        image = np.maximum(wide(x) * wide(scale) + wide(shift), _LEAST)
        left = image.swapaxes(1, 2) if is_wgrad else image
        return [(draw.product(np.matmul, left, other, left.shape[-1]), jnp.dtype(draw.dtype))]

    return Problem(
        lambda *arrays, config, implementation: jc.fuse(product, implementation=implementation)(*arrays),
        [x, scale, shift, other],
        reference,
        lowering=lambda: configured(draw, lambda problem: problem.demands.prologue, any_prologue()),
    )
