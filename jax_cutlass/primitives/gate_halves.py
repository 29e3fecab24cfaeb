"""Defines the primitives that separate and join the two gate halves of a gated product.

Slices would do in XLA. But their transposes are pads and a sum, which no epilogue could write in place.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, batching

from jax_cutlass.epilogue.operations import STACK, UNSTACK
from jax_cutlass.primitives import rules


def _stack(*halves: jax.Array, axis: int) -> jax.Array:
    return jnp.stack(halves, axis)


def _unstack(both: jax.Array, *, axis: int) -> list[jax.Array]:
    return [lax.index_in_dim(both, half, axis, keepdims=False) for half in range(2)]


stack_p = rules.composite(STACK, _stack)
unstack_p = rules.composite(UNSTACK, _unstack, multiple_results=True)


def unstack(both: jax.Array, axis: int) -> Sequence[jax.Array]:
    """Returns the two gate halves, which are the entries of an axis of extent 2."""
    return unstack_p.bind(both, axis=axis)


def _batch_stack(halves: Any, axes: Any, *, axis: int) -> tuple[jax.Array, int]:
    return stack_p.bind(*rules.leading(halves, axes), axis=axis + 1), 0


def _batch_unstack(args: Any, axes: Any, *, axis: int) -> tuple[Sequence[jax.Array], tuple[int, int]]:
    return unstack(jnp.moveaxis(args[0], axes[0], 0), axis + 1), (0, 0)


def _transpose_stack(cotangent: jax.Array, *halves: Any, axis: int) -> list[jax.Array | None]:
    return [part if ad.is_undefined_primal(half) else None for half, part in zip(halves, unstack(cotangent, axis))]


def _transpose_unstack(cotangents: Any, both: Any, *, axis: int) -> list[jax.Array]:
    return [stack_p.bind(*map(ad.instantiate_zeros, cotangents), axis=axis)]


ad.deflinear2(stack_p, _transpose_stack)
ad.deflinear2(unstack_p, _transpose_unstack)
batching.primitive_batchers[stack_p] = _batch_stack
batching.primitive_batchers[unstack_p] = _batch_unstack
