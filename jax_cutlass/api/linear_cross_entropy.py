"""A language model's head together with its loss."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_cutlass.api import arguments
from jax_cutlass.api.arguments import Implementation
from jax_cutlass.api.epilogue_arguments import accumulating, scale_and_add
from jax_cutlass.api.results import Preference
from jax_cutlass.fusion import lower  # noqa: F401  (lowering has rules)
from jax_cutlass.loss.cross_entropy import NOT_ELEMENTWISE, CrossEntropy, Options, widened_labels
from jax_cutlass.primitives.product import Product

_MOST_BYTES = 4 * 2**30


def linear_cross_entropy(
    x: ArrayLike,
    w: ArrayLike,
    labels: ArrayLike,
    *,
    trans_w: bool = False,
    bias: ArrayLike | None = None,
    epilogue: Callable[[jax.Array], jax.Array] | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    ignore_index: int | None = -100,
    chunk_size: int | None = None,
    precision: lax.PrecisionLike = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """Returns each token's cross-entropy for the logits `epilogue(x @ w + bias)`, in at least float32.

    The loss and its gradients take three products, and no other pass over the logits.

    >>> x, w = jnp.zeros((2, 8), jnp.bfloat16), jnp.ones((8, 4), jnp.bfloat16)
    >>> jnp.exp(linear_cross_entropy(x, w, jnp.array([3, -100]))).round(3)
    Array([4., 1.], dtype=float32)

    Args:
      x: Has the tokens' axes, and then their features.
      w: A matrix of features by vocabulary.
      labels: Integers with the tokens' axes. One outside the vocabulary gives NaN, unless it is `ignore_index`.
      trans_w: Whether `w` is vocabulary by features, as a table of embeddings is.
      bias: Has a value for each word of the vocabulary.
      epilogue: An elementwise function of the float32 logits, such as a soft cap. It may close over arrays.
      label_smoothing: The share of each target that is spread evenly over the vocabulary.
      z_loss: Adds this multiple of the square of the logits' log-sum-exp.
      ignore_index: Tokens with this label have a loss of 0, and no gradient.
      chunk_size: The most tokens whose logits are held at once. By default, as many as fit in 4 GiB. With several
        chunks, the backward pass computes each chunk's logits again.
      precision, implementation: As for `gemm`.
    """
    choice = arguments.kernel_choice(implementation, None)
    x, w, labels = _checked(x, w, labels, arguments.choice("trans_w", trans_w, (False, True)))
    vocabulary, tokens = w.shape[0 if trans_w else 1], tuple(range(labels.ndim))
    bias = None if bias is None else arguments.broadcastable("bias", bias, (vocabulary,), "the vocabulary's shape")
    mapped = (lambda logits: logits) if epilogue is None else arguments.function("epilogue", epilogue, "logits")
    options = Options(_share("label_smoothing", label_smoothing, 1), _share("z_loss", z_loss, math.inf))
    _check_integer("ignore_index", ignore_index, -(2**31))
    _check_integer("chunk_size", chunk_size, 1)

    def logits_of(sums: jax.Array) -> jax.Array:
        logits = arguments.reals("the result of epilogue", mapped(scale_and_add(sums, 1, 1, bias)))
        if logits.shape != sums.shape:
            raise ValueError(f"epilogue returned the shape {logits.shape}, and must keep the logits' {sums.shape}")
        return logits

    width, word = len(tokens), len(tokens) + 1
    rhs = (word, width) if trans_w else (width, word)
    spec = Product((*tokens, width), rhs, (*tokens, word), x.dtype, arguments.precision(precision), **vars(choice))
    losses = CrossEntropy(x, w, accumulating(spec, x.dtype, Preference()), logits_of, options)
    if chunk_size is not None and not losses.is_elementwise:
        raise ValueError(f"chunk_size={chunk_size} is not allowed with this epilogue, since {NOT_ELEMENTWISE}")
    if chunk_size is None and isinstance(labels.size * vocabulary, int):
        chunk_size = max(1, _MOST_BYTES // (vocabulary * x.dtype.itemsize))
    return _with_missing_labels(losses(labels, chunk_size).loss, widened_labels(labels), vocabulary, ignore_index)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _with_missing_labels(loss: jax.Array, labels: jax.Array, vocabulary: int, ignore_index: int | None) -> jax.Array:
    """Gives ignored tokens 0, and other labels out of range NaN. The `jit` hides unused NaNs from `debug_nans`."""
    loss = jnp.where((labels >= 0) & (labels < vocabulary), loss, np.nan)
    return loss if ignore_index is None else jnp.where(labels == np.array(ignore_index).astype(labels.dtype), 0, loss)


def _checked(x: Any, w: Any, labels: Any, trans_w: bool) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the three arrays, with `x` and `w` in one dtype, or raises unless they fit together."""
    x, w, labels = arguments.reals("x", x), arguments.reals("w", w), arguments.array("labels", labels)
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"labels has dtype {labels.dtype}, and must hold integers: the index of each token's word")
    for name, array in (("x", x), ("w", w)):
        if not jnp.issubdtype(array.dtype, jnp.floating) or array.dtype.itemsize < 2:
            raise TypeError(f"{name} has dtype {array.dtype}, and must be a float of at least 16 bits")
    if x.ndim == 0 or x.shape[:-1] != labels.shape:
        raise ValueError(f"x has shape {x.shape} and labels has shape {labels.shape}: x must have one more last axis")
    if w.ndim != 2 or w.shape[int(trans_w)] != x.shape[-1] or w.shape[1 - trans_w] == 0:
        wanted = f"(vocabulary, {x.shape[-1]})" if trans_w else f"({x.shape[-1]}, vocabulary)"
        raise ValueError(f"w has shape {w.shape}, and with x of {x.shape} and trans_w={trans_w} must be {wanted}")
    dtype = jnp.result_type(x, w)
    return x.astype(dtype), w.astype(dtype), labels


def _share(name: str, value: Any, most: float) -> float:
    """Returns a static coefficient, or raises unless it is a number from 0 to `most`."""
    number = arguments.scalar(name, value)
    if not isinstance(number, int | float) or not 0 <= number <= most or math.isinf(number):
        allowed = "that is not negative" if math.isinf(most) else f"from 0 to {most}"
        raise ValueError(f"{name}={arguments.shortened(value)} is not allowed: use a Python number {allowed}")
    return float(number)


def _check_integer(name: str, value: Any, least: int) -> None:
    is_integer = isinstance(value, int | np.integer) and not isinstance(value, bool)
    if value is not None and not (is_integer and least <= value < 2**31):
        raise ValueError(
            f"{name}={arguments.shortened(value)} is not allowed: use None, or an integer from {least} to {2**31 - 1}"
        )
