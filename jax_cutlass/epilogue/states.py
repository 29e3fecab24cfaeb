"""Computes and merges, in JAX, the reductions that keep a state of two numbers. states.cuh has the kernels' side.

A state is a complex number. That of `EXPONENTIALS` holds the largest value, and the sum of the exponentials of the
values less that one. That of `MOMENTS` holds the mean, and the sum of the squared deviations from it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutlass.epilogue.operations import EXPONENTIALS

Across = Callable[[jax.Array], jax.Array]  # This reduces over the parts, to an array that broadcasts against them.


def of_values(name: str, values: jax.Array, *, axes: Sequence[int]) -> jax.Array:
    """Returns the state of float32 values along these axes."""
    if name == EXPONENTIALS:
        largest = lax.reduce_max(values, axes)
        return lax.complex(largest, lax.reduce_sum(_exp_of_gap(values, lax.expand_dims(largest, axes)), axes))
    mean = lax.reduce_sum(values, axes) / math.prod(values.shape[axis] for axis in axes)
    return lax.complex(mean, lax.reduce_sum(lax.square(values - lax.expand_dims(mean, axes)), axes))


def merged(
    name: str, states: jax.Array, counts: Any, count: int, total: Across, greatest: Across, origin: Any = 0.0
) -> jax.Array:
    """Returns the state of `count` values, given the states of their parts, and how many values each part has.

    Means are averaged as distances from `origin`. If that is one of them, equal values have no variance at all.
    """
    first, second = lax.real(states), lax.imag(states)
    if name == EXPONENTIALS:
        largest = greatest(first)
        # A part that has a NaN also has it in its sum, so nothing is lost if a collective's maximum drops it.
        return lax.complex(largest, total(jnp.where(jnp.isnan(first), first, second) * _exp_of_gap(first, largest)))
    distances = first - origin
    mean = total(distances * (counts / count))
    return lax.complex(origin + mean, total(second + counts * (distances - mean) * (distances - mean)))


def _exp_of_gap(values: jax.Array, largest: jax.Array) -> jax.Array:
    """Returns `exp(values - largest)`, which is 1 even where both are the same infinity."""
    return jnp.exp(jnp.where(values == largest, 0, values - largest))
