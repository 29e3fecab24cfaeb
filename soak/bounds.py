"""References in float64 that know how far a right kernel can be from them, and the check against those."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

# No slope is over _STEEPEST.
_ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "gelu": lambda x: x * special.expit(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)),
    "gelu_exact": lambda x: x * special.ndtr(x),
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * special.expit(x),
    "tanh": np.tanh,
}
ACTIVATIONS, _STEEPEST = tuple(_ACTIVATIONS), 1.13


class Wrong(Exception):
    """A check failed."""


def wide(array: Any) -> np.ndarray:
    array = np.asarray(array)
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


@dataclass(frozen=True)
class Bounded:
    """Each element is within `error` of `value`. Each step of arithmetic adds `eps` of its result to that."""

    value: Any
    error: Any
    eps: float

    @classmethod
    def product(cls, multiply: Callable[..., Any], a: Any, b: Any, terms: int, eps: float, exact: bool) -> "Bounded":
        """Tensor cores cut each sum short, so errors have a bias. Terms have random signs, so sums grow by the root."""
        a, b = wide(a), wide(b)
        return cls(multiply(a, b), 0 if exact else (4 + 2 * terms**0.5) * eps * multiply(abs(a), abs(b)), eps)

    def _rounded(self, value: Any, error: Any) -> "Bounded":
        return Bounded(value, error + 2 * self.eps * abs(value), self.eps)

    def _of(self, other: Any) -> "Bounded":
        return other if isinstance(other, Bounded) else Bounded(wide(other), 0, self.eps)

    def __add__(self, other: Any) -> "Bounded":
        other = self._of(other)
        return self._rounded(self.value + other.value, self.error + other.error)

    def __mul__(self, other: Any) -> "Bounded":
        other = self._of(other)
        error = self.error * (abs(other.value) + other.error) + other.error * abs(self.value)
        return self._rounded(self.value * other.value, error)

    def __abs__(self) -> "Bounded":
        return Bounded(abs(self.value), self.error, self.eps)

    def sum(self, axis: Any) -> "Bounded":
        return Bounded(self.value.sum(axis), (self.error + 32 * self.eps * abs(self.value)).sum(axis), self.eps)

    def max(self, axis: Any = None) -> "Bounded":
        return Bounded(self.value.max(axis), np.broadcast_to(self.error, self.value.shape).max(axis), self.eps)

    def moved(self, move: Callable[[Any], Any]) -> "Bounded":
        """`move` only rearranges elements."""
        return Bounded(move(self.value), move(np.broadcast_to(self.error, self.value.shape)), self.eps)

    def power(self, exponent: float) -> "Bounded":
        """Returns the values raised to a negative exponent. They must stay positive within their error.

        The new error includes 8 roundings, since the GPU's roots and quotients are not exact.
        """
        value = self.value**exponent
        return Bounded(value, (self.value - self.error) ** exponent - value + 8 * self.eps * value, self.eps)

    def logsumexp(self) -> "Bounded":
        value, largest = special.logsumexp(self.value, -1), abs(self).max(-1)
        return Bounded(value, largest.error + self.eps * (64 + 8 * largest.value), self.eps)

    def var(self) -> "Bounded":
        largest, value = abs(self).max(-1), self.value.var(-1)
        error = largest.error + 4 * self.eps * largest.value  # A deviation moves no more than the elements do.
        return Bounded(value, error * (2 * value**0.5 + error) + 64 * self.eps * value, self.eps)

    def activated(self, name: str) -> "Bounded":
        """The quick forms err by a few millionths of their value. `1 + tanh` cancels, so `x` counts too."""
        value = _ACTIVATIONS[name](self.value)
        return Bounded(value, _STEEPEST * self.error + self.eps * (128 * abs(value) + 8 * abs(self.value)), self.eps)


def check(name: str, found: np.ndarray, wanted: Bounded, dtype: Any) -> None:
    """Each element must be what some value within its bounds rounds to. With no error, only one is right."""
    if (found.shape, found.dtype) != (np.shape(wanted.value), dtype):
        raise Wrong(f"{name} is {found.dtype}{list(found.shape)}, not {dtype}{list(np.shape(wanted.value))}")
    right = np.full(found.shape, True)
    for part in (np.real, np.imag) if found.dtype.kind == "c" else (np.real,):
        ours, value = part(found), part(wanted.value)
        low, high = (np.asarray(x).astype(ours.dtype) for x in (value - wanted.error, value + wanted.error))
        with np.errstate(invalid="ignore"):
            right &= (low <= ours) & (ours <= high)
    if not right.all():
        places = np.argwhere(~right)
        first = tuple(places[0].tolist())
        value, error = (np.broadcast_to(x, found.shape)[first] for x in (wanted.value, wanted.error))
        raise Wrong(
            f"{name} has {len(places)} wrong of {found.dtype}{list(found.shape)}, within {places.min(0).tolist()} to "
            f"{places.max(0).tolist()}. At {list(first)} it is {wide(found[first])}, not {value} ± {error:.2g}"
        )
