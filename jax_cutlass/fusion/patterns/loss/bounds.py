"""Keeps the gather of a replaced loss where `checkify` checks its indices, in a form that XLA drops."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutlass.ir.program import Step
from jax_cutlass.primitives.product import vary_alike


def after_gather(labels: jax.Array, gather: Step, indices: Any) -> jax.Array:
    """Returns the labels, which to JAX now depend on a gather with these indices from an array like the logits.

    A dead gather would not do, since JAX prunes dead code before `checkify` sees it, as under `checkpoint`.
    """
    logits, params = gather.inputs[0].aval, gather.params
    sharding = logits.sharding if any(logits.sharding.spec) else None
    return _after(labels, indices, logits.shape, sharding, params["dimension_numbers"])


@functools.partial(jax.jit, static_argnums=(2, 3, 4))  # An eager call would otherwise write that array.
def _after(labels: jax.Array, indices: jax.Array, shape: tuple[int, ...], sharding: Any, numbers: Any) -> jax.Array:
    blank, indices = vary_alike(lax.broadcast_in_dim(False, shape, (), out_sharding=sharding), indices)
    picked = lax.gather(blank, indices, numbers, (1,) * len(shape), mode="clip")
    return jnp.where(picked.any() & False, 0, labels)
