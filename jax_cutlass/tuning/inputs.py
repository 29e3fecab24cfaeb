"""Generates the random arrays with which kernels are timed and checked."""

import itertools
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

Pattern = Literal["even", "random", "skewed", "awkward"]
_seeds = itertools.count()


def normal(*shape: int, scale: float = 1.0, dtype: Any = jnp.bfloat16, seed: int | None = None) -> jax.Array:
    """Returns normally distributed floats, or integers or booleans that are uniform over all their values.

    Timings must not use zeros, which draw less power and so run faster. Without a seed, every call gives new values.
    """
    return _normal(next(_seeds) if seed is None else seed, scale, shape, jnp.dtype(dtype))


@jax.jit(static_argnums=(0, 1))
def signs(shape: tuple[int, ...], dtype: Any, seed: int, unit: float, density: float) -> jax.Array:
    """Returns an array in which a share `density` of the elements is ±`unit`, and the others are 0.

    Integers always have a unit of 1, and unsigned ones have no negative elements.
    """
    is_complex = jnp.issubdtype(dtype, jnp.complexfloating)
    bits = (jax.random.bits(_key(seed), (1 + is_complex, *shape), jnp.uint32) >> 1).astype(jnp.int32)
    sign = 1 if jnp.issubdtype(dtype, jnp.unsignedinteger) else bits % 2 * 2 - 1
    units = jnp.where(bits >> 15 < density * 2**16, sign, 0)
    if not jnp.issubdtype(dtype, jnp.inexact):
        return units[0].astype(dtype)
    return ((units[0] + 1j * units[1] if is_complex else units[0]) * unit).astype(dtype)


def moderate(shape: Sequence[int], dtype: Any, seed: int) -> jax.Array:
    """Returns random values that are safe for an epilogue: floats of magnitude near 1, or integers from 0 to 15."""
    array = normal(*shape, dtype=dtype, seed=seed)
    return array % 16 if jnp.issubdtype(dtype, jnp.integer) else array


def table(like: Any, scales: bool, seed: int) -> jax.Array:
    """Returns scale factors of 1/2, 1 or 2, or else zero points of 0 or 1, with the shape and dtype of `like`.

    These values keep the sums of a quantized product exact.
    """
    powers = signs(like.shape, jnp.float32, seed, 1.0, 0.6)
    return (jnp.where(powers < 0, 0.5, powers + 1) if scales else abs(powers)).astype(like.dtype)


def group_sizes(rows: int, groups: int, pattern: Pattern, seed: int | None = None) -> jax.Array:
    """Returns `host_group_sizes` as an int32 array on the device. Without a seed, every call draws anew."""
    return jnp.asarray(host_group_sizes(rows, groups, pattern, next(_seeds) if seed is None else seed), jnp.int32)


def host_group_sizes(rows: int, groups: int, pattern: Pattern, seed: int) -> np.ndarray:
    """Returns how many of the rows each group gets under the pattern.

    "even" divides them equally. With "random" each row picks a group, and with "skewed" it picks the nth most likely
    one with odds of 1 / n^1.2. "awkward" is for checks: it is like "random", but every fourth group is empty, and some
    rows are in none.
    """
    rng = np.random.default_rng(seed)
    if pattern == "even":
        return np.diff(np.arange(groups + 1) * rows // groups)
    odds = rng.permutation(np.arange(1, groups + 1) ** -1.2) if pattern == "skewed" else np.ones(groups)
    if pattern == "awkward":
        rows, odds[2::4] = rows - rows // 16, 0
    return rng.multinomial(rows, odds / odds.sum())


def unsigned(array: jax.Array) -> jax.Array:
    """Returns the absolute values in the same dtype. A complex array is returned unchanged."""
    if jax.dtypes.itemsize_bits(array.dtype) == 4 or array.dtype == jnp.float8_e8m0fnu:  # These have no arithmetic.
        return abs(array.astype(jnp.float32)).astype(array.dtype)
    return array if jnp.iscomplexobj(array) else abs(array)


def _key(seed: int) -> jax.Array:
    return jax.random.key(seed, impl="rbg")  # This generator compiles the fastest.


@jax.jit(static_argnums=(2, 3))
def _normal(seed: int, scale: float, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    if jnp.issubdtype(dtype, jnp.inexact):
        wide = dtype if dtype.itemsize >= 4 else jnp.float32
        return (jax.random.normal(_key(seed), shape, wide) * scale).astype(dtype)
    bits = jax.random.bits(_key(seed), shape, jnp.uint32)
    return bits % 2 == 1 if dtype == jnp.bool_ else bits.astype(dtype)
