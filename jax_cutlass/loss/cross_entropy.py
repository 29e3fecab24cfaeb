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

__all__ = ["CrossEntropy", "Losses", "Options", "widened_labels"]
_DTYPES = ("bfloat16", "float16", "float32")
NOT_ELEMENTWISE = "the logits are not an elementwise function of the product, or that has a derivative of its own"


class CrossEntropy:
    """The loss for the logits `logits_of(product(x, w, spec))`, whose last axis is the vocabulary."""

    def __init__(self, x: Any, w: Any, spec: Product, logits_of: Callable[[Any], Any], options: Options) -> None:
        self._x, self._w, self._spec, self._logits_of, self._options = x, w, spec, logits_of, options
        axis, sums = spec.rhs.index(spec.out[-1]), jax.make_jaxpr(lambda x, w: product(x, w, spec))(x, w).out_avals[0]
        logit_map, self._operands = LogitMap.of(logits_of, sums) or (None, [])
        self._head = Head(spec, axis, w.shape[axis], logit_map, options) if logit_map else None
        self._vocabulary, self.is_elementwise = w.shape[axis], logit_map is not None

    def __call__(self, labels: jax.Array, chunk_size: int | None = None) -> Losses:
        """Returns each token's losses. Elementwise logits are held for at most `chunk_size` tokens at once.

        A label outside the vocabulary picks nothing, as a one-hot of zeros does, but the log-sum-exp counts.
        """
        x, w, spec, head, labels = self._x, self._w, self._spec, self._head, _in_range(labels, self._vocabulary)
        if head is None:
            return reference.from_logits(self._logits_of(product(x, w, spec)), labels, self._options)
        x = aligned(x, spec.lhs, (*spec.out[:-1], *(label for label in spec.lhs if label not in spec.out)))
        x, w, labels, *operands = vary_alike(x, w, labels, *self._operands)
        function = functools.partial(_losses, head, chunk_size if chunk_size and chunk_size < labels.size else None)
        shardings = (jax.typeof(each).sharding for each in (x, w, labels, *operands))
        if mesh := next((each.mesh for each in shardings if any(each.spec)), None):  # The caller need not have set it.
            # The steps then need no sharding rules of their own, and XLA divides them as it would the plain loss.
            rows = jax.NamedSharding(mesh, jax.P(*head.logit_map.logits.sharding.spec[: labels.ndim]))
            function = jax.sharding.auto_axes(function, out_sharding=rows)
        return function(Arrays(x, w, labels, operands))

    def refusal(self) -> str | None:
        """Returns why three products cannot give the loss and its gradients as accurately as JAX does, or None."""
        if (head := self._head) is None:
            return NOT_ELEMENTWISE
        if reason := _unsupported(head, self._x, self._w):
            return reason
        dtype, added = self._w.dtype, head.logit_map.bias_dtype
        if head.logit_map.bias(self._operands) is not None and added.itemsize > dtype.itemsize:
            return f"its bias is added in {added}, and the gradient would be summed from {dtype}"
        return derivative.why_recomputed(head, dtype)


def _unsupported(head: Head, x: Any, w: Any) -> str | None:
    if x.dtype != w.dtype:
        return f"its operands are {x.dtype} and {w.dtype}, and must have one dtype"
    for dtype in (x.dtype, head.spec.dtype, head.logit_map.logits.dtype):
        if dtype.name not in _DTYPES:
            return f"it computes in {dtype}, which is none of {', '.join(_DTYPES)}"
    if not all(isinstance(extent, int) and extent for extent in (*x.shape, *w.shape)):
        return "an extent is 0 or symbolic"
    return None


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
