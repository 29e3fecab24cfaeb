"""Items of four bits as XLA holds them on a GPU: two to a byte, the first in the low half."""

import jax
import jax.numpy as jnp
import numpy as np


def packed(array):
    if jax.dtypes.itemsize_bits(array.dtype) != 4:
        return array
    if array.dtype == jnp.float4_e2m1fn:  # XLA's CPU compiler fails on the bitcast
        wide = array.astype(jnp.float32)
        array = jnp.searchsorted(jnp.array([0, 0.5, 1, 1.5, 2, 3, 4, 6]), abs(wide)) + 8 * (wide < 0)
    halves = array.astype(jnp.uint8).reshape(-1, 2) & 15
    return halves[:, 0] | halves[:, 1] << 4


def unpacked(view, dtype):
    return np.stack([view & 15, view >> 4], -1).reshape(*view.shape[:-1], -1).view(jnp.dtype(dtype))
