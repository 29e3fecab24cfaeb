"""Heads and their losses in plain JAX, against which the library's are judged."""

import jax
import jax.numpy as jnp
import numpy as np
from support import BF16, F32, normal, relative_error


def head(rng, tokens=(3, 24), width=32, vocabulary=520, dtype=BF16, scale=0.3):
    """Returns x, w and labels, a third of which are one word."""
    labels = np.where(rng.random(tokens) < 1 / 3, 7 % vocabulary, rng.integers(0, vocabulary, tokens)).astype(np.int32)
    return normal(rng, *tokens, width, dtype=dtype), normal(rng, width, vocabulary, dtype=dtype, scale=scale), labels


def plain(x, w, labels, *, trans_w=False, bias=None, epilogue=None, label_smoothing=0.0, z_loss=0.0, precision=None):
    """Each token's loss as people write it, with logits that have the operands' dtype."""
    logits = jnp.matmul(x, w.T if trans_w else w, precision=precision)
    logits = logits.astype(jnp.promote_types(logits.dtype, F32))
    logits = logits if bias is None else logits + bias.reshape([1] * labels.ndim + [-1])
    logits = logits if epilogue is None else epilogue(logits)
    logs = jax.nn.log_softmax(logits)
    loss = -jnp.take_along_axis(logs, jnp.maximum(labels, 0)[..., None], -1)[..., 0]
    if label_smoothing:
        loss = (1 - label_smoothing) * loss - label_smoothing * logs.mean(-1)
    return jnp.where(labels == -100, 0, loss + z_loss * jax.nn.logsumexp(logits, -1) ** 2)


def with_gradients(function):
    """Returns a function that gives the losses, and the gradients of a weighted mean of them."""

    def both(*args):
        loss, pull_back = jax.vjp(function, *args)
        weights = np.random.default_rng(0).uniform(0.5, 1.5, loss.shape) / max(loss.size, 1)
        return loss, *pull_back(jnp.zeros_like(loss) + weights.astype(loss.dtype))

    return both


def assert_as_accurate(ours, theirs, *args):
    """Against float64, each result's error is at most twice plain JAX's, plus one rounding."""
    results, rivals = jax.jit(ours)(*args), jax.jit(theirs)(*args)
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        exact = jax.tree.map(np.asarray, jax.jit(theirs)(*(np.asarray(x).astype(np.float64) for x in args)))
    for index, (result, rival, wanted) in enumerate(zip(*map(jax.tree.leaves, (results, rivals, exact)), strict=True)):
        assert (result.shape, result.dtype) == (rival.shape, rival.dtype)
        error, allowed = relative_error(result, wanted), relative_error(rival, wanted)
        assert error <= 2 * allowed + jnp.finfo(result.dtype).eps / 2, (index, error, allowed)
