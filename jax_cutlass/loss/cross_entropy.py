"""Brings a head into the form that its kernels take, and chooses how its loss is computed."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutlass.loss import derivative, reference
from jax_cutlass.loss.chunks import in_chunks
from jax_cutlass.loss.head import Arrays, Head, Losses, Options
from jax_cutlass.loss.logit_map import LogitMap
from jax_cutlass.plan.layout import TMA_ALIGNMENT
from jax_cutlass.plan.maths import STAGE_LINE_BYTES, round_up
from jax_cutlass.primitives.product import Product, product, vary_alike
from jax_cutlass.variants.ragged.groups import aligned

__all__ = ["Losses", "Options", "cross_entropy", "is_elementwise", "refusal", "widened_labels"]
LogitsOf = Callable[[jax.Array], jax.Array]
_DTYPES = ("bfloat16", "float16", "float32")
NOT_ELEMENTWISE = "the logits are not an elementwise function of the product, or that has a derivative of its own"


def cross_entropy(
    x: jax.Array,
    w: jax.Array,
    labels: jax.Array,
    spec: Product,
    logits_of: LogitsOf,
    options: Options,
    chunk_size: int | None = None,
) -> Losses:
    """Returns each token's losses for the logits `logits_of(product(x, w, spec))`, whose last axis is the vocabulary.

    A label outside the vocabulary picks nothing, as a one-hot of zeros does, but the log-sum-exp counts.
    The logits of at most `chunk_size` tokens are held at once, if `logits_of` is elementwise.
    """
    found = _head(x, w, spec, logits_of, options)
    vocabulary = w.shape[spec.rhs.index(spec.out[-1])]
    labels = _in_range(labels, vocabulary)
    if found is None:
        return reference.from_logits(logits_of(product(x, w, spec)), labels, options)
    head, operands = found
    x = aligned(x, spec.lhs, (*spec.out[:-1], *(label for label in spec.lhs if label not in spec.out)))
    x, w, labels, *operands = vary_alike(x, w, labels, *operands)
    function = functools.partial(_losses, head, chunk_size if chunk_size and chunk_size < labels.size else None)
    if any(any(jax.typeof(each).sharding.spec) for each in (x, w, labels, *operands)):
        # The steps then need no sharding rules of their own, and XLA divides them as it would the plain loss.
        rows = jax.P(*head.logit_map.logits.sharding.spec[: labels.ndim])
        function = jax.sharding.auto_axes(function, out_sharding=rows)
    return function(Arrays(x, w, labels, operands))


def refusal(x: Any, w: Any, spec: Product, logits_of: LogitsOf, options: Options) -> str | None:
    """Returns why three products cannot give the loss and its gradients as accurately as JAX does, or None."""
    if (found := _head(x, w, spec, logits_of, options)) is None:
        return NOT_ELEMENTWISE
    head, operands = found
    if reason := _unsupported(head, x, w):
        return reason
    if head.logit_map.bias(operands) is not None and head.logit_map.bias_dtype.itemsize > w.dtype.itemsize:
        return f"its bias is added in {head.logit_map.bias_dtype}, and the gradient would be summed from {w.dtype}"
    return derivative.why_recomputed(head, w.dtype)


def is_elementwise(x: Any, w: Any, spec: Product, logits_of: LogitsOf) -> bool:
    """Returns whether the logits can be computed for any part of the product."""
    return _head(x, w, spec, logits_of, Options()) is not None


def _unsupported(head: Head, x: Any, w: Any) -> str | None:
    if x.dtype != w.dtype:
        return f"its operands are {x.dtype} and {w.dtype}, and must have one dtype"
    for dtype in (x.dtype, head.spec.dtype, head.logit_map.logits.dtype):
        if dtype.name not in _DTYPES:
            return f"it computes in {dtype}, which is none of {', '.join(_DTYPES)}"
    if not all(isinstance(extent, int) and extent for extent in (*x.shape, *w.shape)):
        return "an extent is 0 or symbolic"
    return None


def _head(x: Any, w: Any, spec: Product, logits_of: LogitsOf, options: Options) -> tuple[Head, list[jax.Array]] | None:
    """Returns the head and the operands of its logit map, or None if that is not elementwise."""
    aval = jax.make_jaxpr(lambda x, w: product(x, w, spec))(x, w).out_avals[0]
    if (found := LogitMap.of(logits_of, aval)) is None:
        return None
    axis = spec.rhs.index(spec.out[-1])
    return Head(spec, axis, w.shape[axis], found[0], options), found[1]


def widened_labels(labels: jax.Array) -> jax.Array:
    """Returns the labels with at least 32 bits, so that they can be compared with the vocabulary's size."""
    return labels.astype(jnp.int32) if labels.dtype.itemsize < 4 else labels


def _in_range(labels: jax.Array, vocabulary: int) -> jax.Array:
    """Returns the labels in int32, with a number beyond any column in place of those outside the vocabulary."""
    labels = widened_labels(labels)
    return jnp.where((labels >= 0) & (labels < vocabulary), labels.astype(jnp.int32), np.iinfo(np.int32).max)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _losses(head: Head, chunk_size: int | None, arrays: Arrays) -> Losses:
    is_plain = head.spec.implementation == "xla" or _unsupported(head, arrays.x, arrays.w)
    function = functools.partial(reference.losses if is_plain else derivative.losses, head)
    arrays = arrays if is_plain else _padded(head, arrays)
    return in_chunks(function, arrays, chunk_size) if chunk_size else function(arrays)


def _padded(head: Head, arrays: Arrays) -> Arrays:
    """Pads a vocabulary whose rows TMA could not move. That copies the weight, and spares copies of the logits."""
    item_size = arrays.w.dtype.itemsize
    if head.vocabulary * item_size % TMA_ALIGNMENT == 0:
        return arrays
    missing = round_up(head.vocabulary, STAGE_LINE_BYTES // item_size) - head.vocabulary

    # At 0, a map such as a division may have an infinite slope, which would turn the padding's cotangent into NaN.
    mode = "edge" if head.logit_map.has_slope else "constant"

    def padded(array: jax.Array, axis: int) -> jax.Array:
        widths = [(0, missing if each == axis else 0) for each in range(array.ndim)]
        return jnp.pad(array, widths, mode) if array.shape[axis] == head.vocabulary else array

    operands = [padded(each, each.ndim - 1) for each in arrays.operands]
    return arrays._replace(w=padded(arrays.w, head.vocabulary_axis), operands=operands)
