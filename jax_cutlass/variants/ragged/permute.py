"""Defines the primitive that reorders rows. Its transpose is a gather too, where JAX's would be a scatter."""

from typing import Any

import jax
from jax.interpreters import ad, batching

from jax_cutlass.primitives import rules
from jax_cutlass.primitives.product import vary_alike


def permute(rows: jax.Array, order: jax.Array, inverse: jax.Array) -> jax.Array:
    """Returns `rows[order]`, for a permutation whose inverse is known."""
    return permute_p.bind(*vary_alike(rows, order, inverse))


def _gathered(rows: jax.Array, order: jax.Array, inverse: jax.Array) -> jax.Array:
    if order.ndim > 1:
        return jax.vmap(_gathered)(rows, order, inverse)
    return rows.at[order].get(mode="promise_in_bounds", unique_indices=True, wrap_negative_indices=False)


# The rows have the axes of the order, and then any others.
permute_p = rules.composite("jax_cutlass_permute", _gathered)


def _transpose(cotangent: Any, rows: Any, order: jax.Array, inverse: jax.Array) -> list[Any]:
    return [None if isinstance(cotangent, ad.Zero) else permute_p.bind(cotangent, inverse, order), None, None]


def _batch(operands: Any, axes: Any) -> tuple[jax.Array, int]:
    return permute_p.bind(*rules.leading(operands, axes)), 0


permute_p.def_abstract_eval(lambda rows, *_: rows)
ad.defjvp(permute_p, lambda tangent, _, *orders: permute_p.bind(tangent, *orders), None, None)
ad.primitive_transposes[permute_p] = _transpose
batching.primitive_batchers[permute_p] = _batch
