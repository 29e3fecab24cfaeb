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
    """The terms of the loss besides the cross-entropy, and the other results that are wanted."""

    label_smoothing: float = 0.0
    z_loss: float = 0.0
    argmax: bool = False
    separate: bool = False  # Whether the cross-entropy's two terms are wanted too. It can then have no others.

    @property
    def unlabelled_weight(self) -> float:
        """The weight of the log-sum-exp for a token with no label. Under smoothing, only the even share is left."""
        return self.label_smoothing or 1.0


class Losses(NamedTuple):
    """Each token's loss, with whichever of its other results were asked for."""

    loss: jax.Array
    argmax: jax.Array | None = None
    picked: jax.Array | None = None  # This is the label's logit.
    logsumexp: jax.Array | None = None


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
