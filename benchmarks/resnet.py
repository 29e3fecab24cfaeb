"""ResNet-50 for inference in plain JAX, as a user would write it. Parameters and activations are bfloat16."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax, nn

Params = dict[str, Any]
FLOPS = 8.2e9  # for one image
_STAGES = ((64, 3), (128, 4), (256, 6), (512, 3))  # widths, and counts of blocks


def inputs(normal: Callable[..., jax.Array], batch: int) -> tuple[Params, jax.Array]:
    def layer(window: int, channels: int, features: int) -> Params:
        kernel = normal(window, window, channels, features, scale=(window**2 * channels) ** -0.5)
        mean, variance, scale, bias = 0.1 * normal(4, features)
        return {"kernel": kernel, "mean": mean, "variance": 1 + variance, "scale": 1 + scale, "bias": bias}

    channels, blocks = 64, []
    for width, count in _STAGES:
        for index in range(count):
            block = {
                "down": layer(1, channels, width),
                "middle": layer(3, width, width),
                "up": layer(1, width, 4 * width),
            }
            blocks.append(block if index else block | {"shortcut": layer(1, channels, 4 * width)})
            channels = 4 * width
    head = {"kernel": normal(channels, 1000, scale=channels**-0.5), "bias": normal(1000)}
    return {"stem": layer(7, 3, 64), "blocks": blocks, "head": head}, normal(batch, 224, 224, 3)


def _normalized(x: jax.Array, p: Params, stride: int = 1) -> jax.Array:
    """A convolution and its batch norm."""
    y = lax.conv_general_dilated(x, p["kernel"], (stride,) * 2, "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
    return (y - p["mean"]) * (p["scale"] * lax.rsqrt(p["variance"] + 1e-5)) + p["bias"]


def logits(params: Params, images: jax.Array) -> jax.Array:
    x = nn.relu(_normalized(images, params["stem"], 2))
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")
    for index, p in enumerate(params["blocks"]):
        stride = 2 if index and "shortcut" in p else 1
        y = nn.relu(_normalized(nn.relu(_normalized(x, p["down"])), p["middle"], stride))
        x = nn.relu(_normalized(y, p["up"]) + (_normalized(x, p["shortcut"], stride) if "shortcut" in p else x))
    return x.mean((1, 2)) @ params["head"]["kernel"] + params["head"]["bias"]
