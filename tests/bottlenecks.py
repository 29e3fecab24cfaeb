"""The second half of a ResNet's bottleneck block, in which a pointwise convolution follows a norm."""

import jax.numpy as jnp
from flax import linen
from jax import lax, nn
from support import F32, spec

LARGE = 128, 56, 56


def conv(x, w, strides=(1, 1)):
    return lax.conv_general_dilated(x, w, strides, "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))


def batch_norm(x, scale, bias):
    averages = {"mean": jnp.zeros_like(bias, F32), "var": jnp.ones_like(bias, F32)}
    variables = {"params": {"scale": scale, "bias": bias}, "batch_stats": averages}
    return linen.BatchNorm(False, dtype=x.dtype).apply(variables, x, mutable="batch_stats")[0]


def group_norm(x, scale, bias):
    return linen.GroupNorm(8, dtype=x.dtype).apply({"params": {"scale": scale, "bias": bias}}, x)


def loss_of(activation=nn.relu, norm=batch_norm, last=conv):
    def loss(params, x):
        first, scale, bias, second, last_scale, last_bias = params
        y = batch_norm(last(activation(norm(conv(x, first), scale, bias)), second), last_scale, last_bias)
        return jnp.sum(jnp.sin(y.astype(jnp.promote_types(y.dtype, F32))))

    return loss


def shapes(images, channels, features, taps=1):
    vectors = [[spec(count)] * 2 for count in (channels, features)]
    first, second = spec(3, 3, channels, channels), spec(taps, taps, channels, features)
    return (first, *vectors[0], second, *vectors[1]), spec(*images, channels)
