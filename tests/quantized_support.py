"""Quantized arrays whose products are exact in float32, and their meaning in NumPy."""

import jax.numpy as jnp
import numpy as np
from support import BF16

import jax_cutlass as jc

E4M3, E5M2, E2M1, E8M0 = jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.float4_e2m1fn, jnp.float8_e8m0fnu


def counts(shape, block):
    return tuple(1 if size == -1 else -(-extent // size) for size, extent in zip(block, shape))


def exact_array(rng, shape, values, block, scales=BF16, zero_points=None, dtype=BF16, tensor_scale=None):
    """Small whole values, zero points that are whole or halves, and scales that are powers of two."""
    name = jnp.dtype(values).name
    drawn = rng.integers(0, 8, shape, np.int8) if name.startswith("u") else rng.integers(-4, 5, shape, np.int8)
    factors = (2.0 ** rng.integers(-1, 2, counts(shape, block))).astype(np.float32).astype(scales)
    zeros = None if zero_points is None else rng.integers(0, 4, factors.shape, np.int8).astype(zero_points)
    if zeros is not None and jnp.issubdtype(zero_points, jnp.floating):
        zeros = zeros / zeros.dtype.type(2)
    drawn = drawn.astype(np.float32 if "float" in name else np.int8).astype(values)
    return jc.QuantizedArray(drawn, factors, zeros, block=block, dtype=dtype, tensor_scale=tensor_scale)


def meaning(q):
    """In float64. Plain arrays mean themselves."""
    if not isinstance(q, jc.QuantizedArray):
        return np.asarray(q).astype(np.float64)
    wide = lambda x: np.asarray(x).astype(np.float32).astype(np.float64)
    blocks = np.ix_(*(np.arange(extent) // (extent if size == -1 else size) for size, extent in zip(q.block, q.shape)))
    zeros = 0 if q.zero_points is None else wide(q.zero_points)[blocks]
    factor = 1 if q.tensor_scale is None else wide(q.tensor_scale).T
    return (((wide(q.values) - zeros) * wide(q.scales)[blocks]).T * factor).T
