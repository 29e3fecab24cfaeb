"""Work along the rows of a product, in the ways that people write it."""

import jax
import jax.numpy as jnp
from jax import lax


def heads(z, width):
    return z.reshape(*z.shape[:-1], -1, width)


def rms_norm(x, scale):
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    return (wide * (lax.rsqrt(jnp.mean(jnp.square(wide), -1, keepdims=True) + 1e-6) * scale)).astype(x.dtype)


def layer_norm(x, scale):
    return (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5) * scale


def by_maximum(x):
    largest = jnp.abs(x).max(-1, keepdims=True)
    return x / largest, largest


# The tables have a row for each position, and a column for each pair of a head.


def rope_by_split(x, cos, sin):
    (first, second), cos, sin = jnp.split(x, 2, -1), cos[:, None], sin[:, None]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


def rope_by_rotate_half(x, cos, sin):
    cos, sin = (jnp.concatenate([table, table], -1)[:, None] for table in (cos, sin))
    half = x.shape[-1] // 2
    return (x * cos + jnp.concatenate([-x[..., half:], x[..., :half]], -1) * sin).astype(x.dtype)


def rope_by_strides(x, cos, sin):
    even, odd, cos, sin = x[..., ::2], x[..., 1::2], cos[:, None], sin[:, None]
    return jnp.stack([even * cos - odd * sin, odd * cos + even * sin], -1).reshape(x.shape).astype(x.dtype)


def rope_by_complex(x, cos, sin):
    pairs = x.astype(jnp.promote_types(x.dtype, jnp.float32)).reshape(*x.shape[:-1], -1, 2)
    turned = lax.complex(pairs[..., 0], pairs[..., 1]) * (cos + 1j * sin)[:, None]
    return jnp.stack([turned.real, turned.imag], -1).reshape(x.shape).astype(x.dtype)


def rope_by_flip(x, cos, sin):
    both = x.reshape(*x.shape[:-1], 2, -1)
    signed = jnp.stack([-sin, sin], 1)[:, None]
    return (both * cos[:, None, None] + jnp.flip(both, -2) * signed).reshape(x.shape).astype(x.dtype)


ROPES = (rope_by_split, rope_by_rotate_half, rope_by_strides, rope_by_complex, rope_by_flip)


def _rope(rope):
    return lambda x, scale, cos, sin: rope(x, cos, sin)


# Each takes the heads, a scale for each column of a head, and the two tables.
PATTERNS = {
    "rms_norm": lambda x, scale, cos, sin: rms_norm(x, scale),
    "layer_norm": lambda x, scale, cos, sin: layer_norm(x, scale),
    "by_maximum": lambda x, scale, cos, sin: by_maximum(x),
    "softmax": lambda x, scale, cos, sin: jax.nn.softmax(x),
    **{rope.__name__: _rope(rope) for rope in ROPES},
    "normed_halves": lambda x, scale, cos, sin: rope_by_split(rms_norm(x, scale), cos, sin),
    "normed_pairs": lambda x, scale, cos, sin: rope_by_strides(rms_norm(x, scale), cos, sin),
}
