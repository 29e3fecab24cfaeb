"""Attention and its gradients in float64, with bounds on what rounding can change.

Arrays have the axes batch, head and group, and then two of query, key and width. Keys and values have one group.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np

from soak.bounds import Bounded

EPS = 2.0**-23
_DRIFT = 2.0**-14  # Exponentials, rescaling and float32 sums change a weight by a smaller share than this.
_NEGLIGIBLE = 2.0**-60  # A weight under this may be flushed or skipped.


def product(a: Bounded, b: np.ndarray) -> Bounded:
    """Returns `a @ b` as tensor cores compute it, for an exact `b`."""
    own = (4 + 2 * b.shape[-2] ** 0.5) * EPS * abs(a.value)
    return Bounded(a.value @ b, (a.error + own) @ abs(b), EPS)


def exact(value: np.ndarray) -> Bounded:
    return Bounded(value, 0, EPS)


def rounded(x: Bounded, dtype: Any) -> Bounded:
    """Returns the values with the error of one more rounding, which may underflow."""
    limits = jnp.finfo(dtype)
    added = float(limits.eps) / 2 * (abs(x.value) + x.error) + float(limits.smallest_subnormal)
    return Bounded(x.value, x.error + added, EPS)


def _transposed(x: Bounded) -> Bounded:
    return x.moved(lambda x: x.mT)


class Softmax:
    """The weights of some scores, and what follows from them. Each sink is one more score, or -inf."""

    def __init__(self, scores: Bounded, kept: np.ndarray, fill: float, sinks: np.ndarray, dtype: Any) -> None:
        values = np.where(kept, scores.value, fill)
        maximum = np.maximum(values.max(-1, keepdims=True), sinks)
        own, sunk = np.exp(values - maximum), np.exp(sinks - maximum)
        total = own.sum(-1, keepdims=True) + sunk
        # A weight moves by the error of its own score, and by that of the sum of its row.
        errors = np.where(kept, scores.error, 0)
        drift = 2 * (errors * own).sum(-1, keepdims=True) / total + _DRIFT
        weights = Bounded(own / total, (2 * errors + drift) * own / total + _NEGLIGIBLE, EPS)
        sink = Bounded(sunk / total, drift * sunk / total + _NEGLIGIBLE, EPS)
        # The forward pass divides by the sum of the rounded weights, which scales a whole row.
        self._terms, self._sink_term = rounded(weights, dtype), sink
        self._scale = Bounded(1.0, 1.01 * (self._terms.error - weights.error).sum(-1, keepdims=True), EPS)
        self._weights, self._sink, self._kept, self._dtype = weights * self._scale, sink * self._scale, kept, dtype

    def result(self, value: np.ndarray) -> Bounded:
        return product(self._terms, value) * self._scale

    def of_values(self, d_out: np.ndarray) -> Bounded:
        return self._over_groups(product(_transposed(rounded(self._weights, self._dtype)), d_out))

    def of_scores(self, value: np.ndarray, d_out: np.ndarray) -> tuple[Bounded, Bounded]:
        """Returns the cotangents of the scores and of the sinks."""
        of_weights = product(exact(d_out), value.mT)
        offsets = self._offsets(value, d_out, of_weights.value)
        return self._weights * (of_weights + offsets) * self._kept, (self._sink * offsets).sum((0, 3, 4))

    def _offsets(self, value: np.ndarray, d_out: np.ndarray, of_weights: np.ndarray) -> Bounded:
        """Returns minus each row's sum of `d_out * out`, for a result that is kept as two numbers of its dtype.

        That sum is a weighted mean of the weights' cotangents, so a weight's error counts by the distance from it.
        """
        out, limits = product(exact(self._terms.value), value), jnp.finfo(self._dtype)
        mean = (d_out * out.value).sum(-1, keepdims=True)
        moved = (self._terms.error * abs(of_weights - mean)).sum(-1, keepdims=True) + self._sink_term.error * abs(mean)
        lost = out.error + (_DRIFT + float(limits.eps) ** 2) * abs(out.value) + float(limits.smallest_subnormal)
        return Bounded(-mean, 1.01 * moved + (abs(d_out) * lost).sum(-1, keepdims=True), EPS)

    def of_queries_and_keys(self, slopes: Bounded, query: np.ndarray, key: np.ndarray) -> tuple[Bounded, Bounded]:
        """Returns both gradients, from the cotangents of the products."""
        slopes = rounded(slopes, self._dtype)
        return product(slopes, key), self._over_groups(product(_transposed(slopes), query))

    def _over_groups(self, parts: Bounded) -> Bounded:
        """Sums over the query heads of a key head, whose parts may each have been rounded."""
        return (rounded(parts, self._dtype) if parts.value.shape[2] > 1 else parts).sum(2)
