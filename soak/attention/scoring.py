"""The masks and the score functions of random attentions, for JAX's scalars and for NumPy's arrays of indices."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from soak.attention.reference import EPS, rounded
from soak.bounds import Bounded, wide
from soak.draws import Draw

MASKS = (None, "causal", "window", "lengths", "documents", "array", "stripes", "causal")
SCORES = (None, "soft cap", "bias", "slopes", None)
_AXES, _CAP = "bhqk", 5.5  # The axes are those of the scores, with all query heads along one.


class Mask:
    """Says which scores are kept. Lengths, arrays and windows can mask a whole row."""

    def __init__(self, draw: Draw, form: str | None, shape: Sequence[int]) -> None:
        (batch, _, queries, keys), rng = shape, draw.rng
        self.form, self.arrays = form, list[np.ndarray]()
        if form == "window":
            self.window = draw.chosen["window"] = draw.between(40, 300), draw.between(2, 39)
        elif form == "lengths":
            self.arrays = [
                np.clip(rng.integers(-n // 8, n + n // 4 + 1, batch), 0, n).astype(np.int32) for n in (queries, keys)
            ]
            self.arrays[0][0], self.arrays[1][0] = queries, max(1, self.arrays[1][0])  # Not all results are zeros.
        elif form == "documents":
            documents = (rng.random((batch, max(queries, keys))) < 1 / 90).cumsum(-1, np.int32)
            self.arrays = [documents[:, :queries], documents[:, :keys]]
        elif form == "array":  # Its blocks are empty, full or mixed, and a few of its rows are empty.
            shares = rng.choice([0, 0, 0.6, 1], (batch, queries // 128 + 1, keys // 128 + 1))
            shares[:, 0, 0] = 0.6
            shares = shares.repeat(128, 1).repeat(128, 2)[:, :queries, :keys]
            self.arrays = [(rng.random(shares.shape) < shares) & (rng.random((batch, queries, 1)) > 0.003)]

    def kept(self, arrays: Sequence[Any], b: Any, h: Any, q: Any, k: Any) -> Any:
        match self.form:
            case "causal":
                return q >= k
            case "window":
                return (q - k <= self.window[0]) & (k - q <= self.window[1])
            case "lengths":
                return k < arrays[1][b]
            case "documents":
                return arrays[0][b, q] == arrays[1][b, k]
            case "array":
                return arrays[0][b, q, k]
            case "stripes":  # The query heads of one key head skip different blocks.
                return ((((q >> 7) + (k >> 7) + h) & 1) == 0) | (q == k)
        return True

    def keywords(self, arrays: Sequence[Any]) -> dict[str, Any]:
        """Returns the arguments of `dot_product_attention` that give this mask."""
        match self.form:
            case None | "causal":
                return {"is_causal": bool(self.form)}
            case "window":
                return {"local_window_size": self.window}
            case "lengths":
                return {"query_seq_lengths": arrays[0], "key_value_seq_lengths": arrays[1]}
            case "array":
                return {"mask": arrays[0][:, None]}
        return {"mask_mod": lambda *indices: self.kept(arrays, *indices)}


class ScoreFunction:
    """Changes the scaled scores. A bias and slopes get gradients."""

    def __init__(self, draw: Draw, form: str | None, shape: Sequence[int]) -> None:
        self.form, self.arrays, self._shape = form, list[np.ndarray](), shape
        if form == "bias":
            self._axes = draw.deal("bias", "bhqk", "hk", "qk", "bq")
            dtype = draw.choose("bias_dtype", "float32", draw.dtype)
            self.arrays = [draw.rng.normal(size=[shape[_AXES.index(x)] for x in self._axes]).astype(dtype)]
        elif form == "slopes":
            self._axes, self.arrays = "h", [draw.rng.uniform(0, 8 / max(shape[2:]), shape[1]).astype(np.float32)]

    def _element(self, array: Any, indices: Sequence[Any]) -> Any:
        return array[tuple(indices[_AXES.index(x)] for x in self._axes)]

    def changed(self, arrays: Sequence[Any], score: Any, *indices: Any) -> Any:
        """Returns one new score, in JAX."""
        if self.form == "slopes":
            return score - self._element(arrays[0], indices) * jnp.abs(indices[2] - indices[3])
        if self.form == "bias":
            return score + self._element(arrays[0], indices).astype(jnp.float32)
        return _CAP * jnp.tanh(score / _CAP) if self.form else score

    def keywords(self, arrays: Sequence[Any]) -> dict[str, Any]:
        """Returns the arguments of `dot_product_attention` that give this function."""
        if self.form == "bias":
            return {"bias": arrays[0].reshape([n if x in self._axes else 1 for x, n in zip(_AXES, self._shape)])}
        return {"score_mod": lambda *args: self.changed(arrays, *args)} if self.form else {}

    def reference(self, scores: Bounded, indices: Sequence[np.ndarray]) -> tuple[Bounded, Bounded | float]:
        """Returns the new scores, and their derivatives by the old ones."""
        if self.form == "soft cap":
            tanh, error = np.tanh(scores.value / _CAP), scores.error / _CAP + 16 * EPS
            return Bounded(_CAP * tanh, _CAP * error, EPS), Bounded(1 - tanh**2, 2 * error, EPS)
        if self.form:
            scores += Bounded(wide(self._element(self.arrays[0], indices)), 0, EPS) * self._factors(indices)
        return scores, 1.0

    def _factors(self, indices: Sequence[np.ndarray]) -> Any:
        return -abs(indices[2] - indices[3]) if self.form == "slopes" else 1.0

    def gradients(self, cotangents: Bounded, indices: Sequence[np.ndarray]) -> list[Bounded]:
        """Returns the gradients of its arrays, from the cotangents of the new scores."""
        if not self.arrays:
            return []
        terms = rounded(cotangents * self._factors(indices), self.arrays[0].dtype)
        terms = terms.moved(lambda x: x.reshape(self._shape))
        return [terms.sum(tuple(axis for axis, x in enumerate(_AXES) if x not in self._axes))]
