"""Computes the loss from logits that are written out, for whatever the three products cannot do."""

import jax
import jax.numpy as jnp

from jax_cutlass.loss.head import Arrays, Head, Losses, Options, is_label
from jax_cutlass.primitives import dtypes


def from_logits(logits: jax.Array, labels: jax.Array, options: Options) -> Losses:
    """Returns the losses by plain JAX, in at least float32."""
    wide = logits.astype(dtypes.accumulator(logits.dtype, logits.dtype))
    hit = is_label(labels, jnp.arange(logits.shape[-1], dtype=labels.dtype))
    top = jax.lax.stop_gradient(wide.max(-1))
    spread = jnp.log(jnp.exp(wide - top[..., None]).sum(-1))
    picked = jnp.where(hit, wide, 0).sum(-1)
    loss = jnp.where(labels < logits.shape[-1], 1, options.unlabelled_weight) * (top - picked + spread)
    if options.label_smoothing:
        loss += options.label_smoothing * (picked - wide.mean(-1))
    if options.z_loss:
        loss += options.z_loss * jnp.square(top + spread)
    argmax = jax.lax.argmax(logits, labels.ndim, jnp.int32) if options.argmax else None
    return Losses(loss, argmax, picked, top + spread) if options.separate else Losses(loss, argmax)


def losses(head: Head, arrays: Arrays) -> Losses:
    """Returns the losses of a head, whose product alone may run on a kernel."""
    product, *operands = (each[..., : head.vocabulary] for each in (head.product(arrays.x, arrays.w), *arrays.operands))
    logits = head.logit_map(product, operands).astype(head.logit_map.logits.dtype)
    return from_logits(logits, arrays.labels, head.options)
