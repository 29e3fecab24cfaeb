"""Compares results with a reference, on the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

# How many times its unit an error may be: over all elements, and in any one.
_OVERALL, _SINGLE = 3, 16


@dataclass(frozen=True)
class Difference:
    overall: float  # the norm of the difference over the reference's
    single: float  # the largest of one element's, over its own size plus a typical one's

    def within(self, unit: float) -> bool:
        return self.overall <= _OVERALL * unit and self.single <= _SINGLE * unit

    def __str__(self) -> str:
        return f"it differs from the reference by {self.overall:.1e} overall, and by {self.single:.1e} in one element"


def differences(results: Any, reference: Any, typical: float = 0.0) -> Sequence[Difference]:
    """One for each array. `typical` is the size that an element should have, where too few may tell it."""
    pairs = zip(jax.tree.leaves(results), jax.tree.leaves(reference), strict=True)
    return [Difference(*map(float, _difference(result, wanted, typical))) for result, wanted in pairs]


@jax.jit
def _difference(result: jax.Array, wanted: jax.Array, typical: float) -> tuple[jax.Array, jax.Array]:
    """A NaN or an infinity must be where the reference has it."""
    assert result.shape == wanted.shape
    is_inexact = jnp.issubdtype(result.dtype, jnp.inexact)
    wide = result.dtype if is_inexact and result.dtype.itemsize >= 4 else jnp.float32
    x, y = result.astype(wide), wanted.astype(wide)
    if is_inexact:
        gap = jnp.where((x == y) | (jnp.isnan(x) & jnp.isnan(y)), 0, abs(x - y))
        gap = jnp.where(jnp.isnan(gap), jnp.inf, gap)
    else:
        gap = jnp.where(result == wanted, 0, jnp.maximum(abs(x - y), 1))
    size = jnp.where(jnp.isfinite(y), abs(y), 0)
    largest = jnp.maximum(size.max(), 1e-30)  # squares must not overflow
    usual = jnp.maximum(jnp.sqrt(jnp.mean((size / largest) ** 2)) * largest, jnp.maximum(typical, 1e-30))
    return jnp.sqrt(jnp.mean((gap / usual) ** 2)), (gap / (size + usual)).max()
