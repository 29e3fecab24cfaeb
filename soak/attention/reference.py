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
        self._weights = Bounded(own / total, (2 * errors + drift) * own / total + _NEGLIGIBLE, EPS)
        self._sunk = Bounded(sunk / total, drift * sunk / total + _NEGLIGIBLE, EPS)
        self._kept, self._dtype, self._operand = kept, dtype, rounded(self._weights, dtype)

    def result(self, value: np.ndarray) -> Bounded:
        return product(self._operand, value)

    def of_values(self, d_out: np.ndarray) -> Bounded:
        return self._over_groups(product(_transposed(self._operand), d_out))

    def of_scores(self, value: np.ndarray, out: np.ndarray, d_out: np.ndarray) -> tuple[Bounded, Bounded]:
        """Returns the cotangents of the scores and of the sinks.

        Like the kernels, this reads the rounded result. A bound for all that it could round to would hide faults.
        """
        offsets = exact(-d_out * out).sum(-1).moved(lambda x: x[..., None])
        cotangents = self._weights * (product(exact(d_out), value.mT) + offsets)
        return cotangents * self._kept, (self._sunk * offsets).sum((0, 3, 4))

    def of_queries_and_keys(self, slopes: Bounded, query: np.ndarray, key: np.ndarray) -> tuple[Bounded, Bounded]:
        """Returns both gradients, from the cotangents of the products."""
        slopes = rounded(slopes, self._dtype)
        return product(slopes, key), self._over_groups(product(_transposed(slopes), query))

    def _over_groups(self, parts: Bounded) -> Bounded:
        """Sums over the query heads of a key head, whose parts may each have been rounded."""
        return (rounded(parts, self._dtype) if parts.value.shape[2] > 1 else parts).sum(2)
