"""Bounds the memory of a head's logits, by computing its tokens in chunks and each chunk again in the backward pass."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutlass.loss.head import Arrays, Losses
from jax_cutlass.plan import ceil_div
from jax_cutlass.primitives import dtypes


def in_chunks(function: Callable[[Arrays], Losses], arrays: Arrays, chunk_size: int) -> Losses:
    """Returns `function(arrays)`, from calls on at most `chunk_size` tokens each."""
    shape, count = arrays.labels.shape, arrays.labels.size
    chunks = ceil_div(count, chunk_size)
    size = ceil_div(count, chunks)

    def divided(array: jax.Array) -> jax.Array:
        """Deals the tokens out in turns, so that each chunk has a part of each shard."""
        rows = jnp.broadcast_to(array, (*shape, array.shape[-1])).reshape(count, -1)
        return jnp.pad(rows, [(0, size * chunks - count), (0, 0)], "edge").reshape(size, chunks, -1).swapaxes(0, 1)

    by_token = {i: divided(x) for i, x in enumerate(arrays.operands) if x.size != x.shape[-1]}
    wide = arrays.w.astype(dtypes.accumulator(arrays.w.dtype, arrays.w.dtype))

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def chunk(own: Any) -> Losses:
        x, labels, own_operands = own
        operands = [own_operands[i] if i in by_token else x.reshape(1, -1) for i, x in enumerate(arrays.operands)]
        return function(Arrays(x, _summing_in(lax.stop_gradient(arrays.w), wide), labels[:, 0], operands))

    results = lax.map(chunk, (divided(arrays.x), divided(arrays.labels[..., None]), by_token))
    return jax.tree.map(lambda each: each.T.reshape(-1)[:count].reshape(shape), results)


@jax.custom_jvp
def _summing_in(w: jax.Array, wide: jax.Array) -> jax.Array:
    """Returns `w`, with the derivative of a cast of `wide`. So the chunks' gradients are added in that dtype."""
    return w


_summing_in.defjvp(lambda primals, tangents: (_summing_in(*primals), tangents[1].astype(primals[0].dtype)))
