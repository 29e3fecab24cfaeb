"""Compares results with a reference, on the device."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

# How many times its unit an error may be: over many elements, and in any one. Rounding once gives 0.4 and 1.
_OVERALL, _SINGLE = 1.5, 16


@dataclass(frozen=True)
class Difference:
    overall: float  # the norm of the difference over the reference's
    single: float  # the largest of one element's, over its own size plus a typical one's
    count: int

    def within(self, unit: float) -> bool:
        return self.overall <= (_OVERALL + 4 / self.count**0.5) * unit and self.single <= _SINGLE * unit

    def __str__(self) -> str:
        return f"it differs from the reference by {self.overall:.1e} overall, and by {self.single:.1e} in one element"


def difference(result: jax.Array, wanted: jax.Array, slack: Any = 0.0, typical: float = 0.0) -> Difference:
    """Each element may be off by its `slack`. `typical` is the size that it should have, where too few may tell it."""
    overall, single = _difference(result, wanted, slack, typical)
    return Difference(float(overall), float(single), result.size)


def gap(x: jax.Array, y: jax.Array) -> jax.Array:
    """It is infinite unless a NaN or an infinity is in both."""
    wide_x, wide_y = _widened(x), y.astype(_widened(x).dtype)
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return jnp.where(x == y, 0, jnp.maximum(abs(wide_x - wide_y), 1))
    found = jnp.where((wide_x == wide_y) | (jnp.isnan(x) & jnp.isnan(y)), 0, abs(wide_x - wide_y))
    return jnp.where(jnp.isnan(found), jnp.inf, found)


def worth(reference: jax.Array, slack: jax.Array) -> jax.Array:
    """What a match would show: 0 if few elements are finite and firm, 1 if those are all equal, and else 2."""
    values = _widened(reference).real
    firm = jnp.isfinite(values) & jnp.isfinite(slack)
    varies = jnp.where(firm, values, -jnp.inf).max() > jnp.where(firm, values, jnp.inf).min()
    return jnp.where(jnp.mean(firm) < 1 / 8, 0, jnp.where(varies | (reference.size == 1), 2, 1))


def _widened(array: jax.Array) -> jax.Array:
    is_wide = jnp.issubdtype(array.dtype, jnp.inexact) and array.dtype.itemsize >= 4
    return array if is_wide else array.astype(jnp.float32)


@jax.jit
def _difference(result: jax.Array, wanted: jax.Array, slack: Any, typical: float) -> tuple[jax.Array, jax.Array]:
    assert result.shape == wanted.shape
    gaps = gap(result, wanted)
    gaps = jnp.where(gaps <= slack, 0, gaps - slack)
    size = abs(_widened(wanted))
    size = jnp.where(jnp.isfinite(size) & (slack <= size), size, 0)  # an element near a pole is not typical
    largest = jnp.maximum(size.max(), 1e-30)  # squares must not overflow
    usual = jnp.maximum(jnp.sqrt(jnp.mean((size / largest) ** 2)) * largest, jnp.maximum(typical, 1e-30))
    return jnp.sqrt(jnp.mean((gaps / usual) ** 2)), (gaps / (size + usual)).max()
