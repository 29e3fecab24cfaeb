"""Random arrays to time and to check with."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

_seeds = itertools.count()


def normal(*shape: int, scale: float = 1.0, dtype: Any = jnp.bfloat16, seed: int | None = None) -> jax.Array:
    """Never zeros: they draw less power, and so run faster. Integers and booleans take all their values."""
    return _normal(next(_seeds) if seed is None else seed, scale, shape, jnp.dtype(dtype))


def coarse(shape: Sequence[int], dtype: Any, seed: int, unit: float, most: int, density: float = 1.0) -> jax.Array:
    """From 1 to `most` units, with either sign, in that share of the elements, and else 0. An integer's unit is 1."""
    return _coarse(seed, unit, most, density, tuple(shape), jnp.dtype(dtype))


def _key(seed: int) -> jax.Array:
    return jax.random.key(seed, impl="rbg")  # which compiles the fastest


@jax.jit(static_argnums=(2, 3))
def _normal(seed: int, scale: float, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    if jnp.issubdtype(dtype, jnp.inexact):
        wide = dtype if dtype.itemsize >= 4 else jnp.float32
        return (jax.random.normal(_key(seed), shape, wide) * scale).astype(dtype)
    bits = jax.random.bits(_key(seed), shape, jnp.uint32)
    return bits % 2 == 1 if dtype == jnp.bool_ else bits.astype(dtype)


@jax.jit(static_argnums=(4, 5))
def _coarse(seed: int, unit: float, most: int, density: float, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    is_complex = jnp.issubdtype(dtype, jnp.complexfloating)
    bits = (jax.random.bits(_key(seed), (1 + is_complex, *shape), jnp.uint32) >> 1).astype(jnp.int32)
    signs = 1 if jnp.issubdtype(dtype, jnp.unsignedinteger) else bits % 2 * 2 - 1
    units = jnp.where(bits >> 15 < density * 2**16, ((bits >> 1) % most + 1) * signs, 0)
    if dtype == jnp.bool_:
        return units[0] > 0
    if not jnp.issubdtype(dtype, jnp.inexact):
        return units[0].astype(dtype)
    return ((units[0] + 1j * units[1] if is_complex else units[0]) * unit).astype(dtype)
