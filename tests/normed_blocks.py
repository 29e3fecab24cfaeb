"""Losses in which a norm stands between a product and its activation, as in a UNet or a ResNet."""

import jax.numpy as jnp
from jax import lax, nn


def batch_norm(x):
    wide = x.astype("float32")
    return ((wide - wide.mean(0)) * lax.rsqrt(wide.var(0) + 1e-5)).astype(x.dtype)


def group_norm(x):
    return batch_norm(x.reshape(-1, x.shape[1] // 4)).reshape(x.shape)


def chain(activation, norm):
    def loss(weights, x):
        for w in weights:
            x = activation(norm(x @ w))
        return jnp.square(x.astype("float32")).mean()

    return loss


def residual_blocks(weights, x):
    for w in weights:
        x = nn.relu(batch_norm(x @ w) + x)
    return jnp.square(x.astype("float32")).mean()


LOSSES = {
    "silu after a group norm": chain(nn.silu, group_norm),
    "relu after a batch norm": chain(nn.relu, batch_norm),
    "relu after a residual": residual_blocks,
}
