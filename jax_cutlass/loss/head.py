"""Describes a head: the product of the tokens with the vocabulary's weights, and what the loss does with it."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutlass.loss.logit_map import LogitMap
from jax_cutlass.primitives import dtypes
from jax_cutlass.primitives.product import Product, product


@dataclass(frozen=True)
class Options:
    """The terms of the loss besides the cross-entropy, and whether the largest logit's index is wanted too."""

    label_smoothing: float = 0.0
    z_loss: float = 0.0
    argmax: bool = False

    @property
    def adds_terms(self) -> bool:
        return bool(self.label_smoothing or self.z_loss)


class Losses(NamedTuple):
    """Each token's loss and its label's logit, with any index of its largest logit, and its log-sum-exp."""

    loss: jax.Array
    picked: jax.Array
    argmax: jax.Array | None
    logsumexp: jax.Array | None  # It is None if the loss has further terms.


class Arrays(NamedTuple):
    """The arrays of a head. `x` has the axes of `labels` and then the width. `operands` are those of its logit map."""

    x: jax.Array
    w: jax.Array
    labels: jax.Array
    operands: list[jax.Array]


@dataclass(frozen=True)
class Head:
    """All that is static about a head and its loss."""

    spec: Product  # Its axis labels are not used.
    vocabulary_axis: int  # This is an axis of `w`.
    vocabulary: int  # Any further columns are padding.
    logit_map: LogitMap
    options: Options

    def product(self, x: jax.Array, w: jax.Array) -> jax.Array:
        """Returns `x @ w`, which has the vocabulary last."""
        return product(x, w, self._spec(x.ndim - 1, self.vocabulary_axis))

    def weighted_sum(self, weights: jax.Array, w: jax.Array) -> jax.Array:
        """Returns each token's weighted sum of the vocabulary's vectors, in float32."""
        spec = self._spec(weights.ndim - 1, 1 - self.vocabulary_axis)
        narrow = dtypes.narrow(w.dtype, w.dtype)
        return product(weights, w, replace(spec, dtype=np.dtype(np.float32), narrow_dtype=narrow, derived=True))

    def _spec(self, token_axes: int, kept_axis: int) -> Product:
        tokens, summed, kept = tuple(range(token_axes)), token_axes, token_axes + 1
        rhs = (summed, kept) if kept_axis else (kept, summed)
        return replace(self.spec, lhs=(*tokens, summed), rhs=rhs, out=(*tokens, kept), sharding=None)


def is_label(labels: jax.Array, columns: Any) -> jax.Array:
    """Returns, for each token and each of these columns, whether that is the token's label."""
    return jnp.expand_dims(columns, range(labels.ndim)) == labels[..., None]
