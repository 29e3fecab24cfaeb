"""Defines the primitives that give each token several rows and add those up again, which are each other's transposes.

Both only gather, where JAX's transpose of a gather would be a scatter. `indices` has the token of each row, and
`places` has the rows of each token. Under `vmap` all operands have the same leading axes.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching

from jax_cutlass.primitives import rules
from jax_cutlass.primitives.product import vary_alike
from jax_cutlass.variants.ragged import groups

BY_ROWS = lax.GatherDimensionNumbers(offset_dims=(1,), collapsed_slice_dims=(0,), start_index_map=(0,))
IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
_MAX_TERMS = 16  # XLA adds a gather for each term faster than it reduces one, but each takes time to compile.


def gather(tokens: jax.Array, indices: jax.Array, places: jax.Array) -> jax.Array:
    """Returns `tokens[indices]`. A ragged product that reads this in the same region gathers it as it loads."""
    return gather_p.bind(*vary_alike(tokens, indices, places))


def combine(rows: jax.Array, indices: jax.Array, places: jax.Array) -> jax.Array:
    """Returns `rows[places].sum(1)`, added in a fixed order and rounded once."""
    return combine_p.bind(*vary_alike(rows, indices, places))


def sorted_by_expert(experts: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Returns the order that sorts all tokens' choices among so many experts, and how often each was chosen."""
    order = jnp.argsort(experts.ravel(), stable=True).astype(jnp.int32)
    return order, groups.one_hot(experts.ravel(), count).sum(0, jnp.int32)


def inverse_of(order: jax.Array) -> jax.Array:
    """Returns the inverse of a permutation, in int32."""
    places = jnp.arange(order.size, dtype=jnp.int32)
    return jnp.zeros_like(places).at[order.astype(jnp.int32)].set(places, unique_indices=True, **IN_BOUNDS)


def totals(rows: jax.Array, places: jax.Array) -> jax.Array:
    """Returns the sum of the rows at each token's places, in float32 or wider."""
    with jax.numpy_dtype_promotion("standard"):
        wide = jnp.promote_types(rows.dtype, jnp.float32)
    if places.shape[1] > _MAX_TERMS:
        return rows.at[places].get(unique_indices=True, **IN_BOUNDS).sum(1, wide)
    terms = (rows.at[each].get(unique_indices=True, **IN_BOUNDS).astype(wide) for each in places.T)
    return functools.reduce(jnp.add, terms)


def _gathered(tokens: jax.Array, indices: jax.Array, *places: jax.Array) -> jax.Array:
    if indices.ndim > 1:
        return jax.vmap(_gathered)(tokens, indices)
    return tokens.at[indices].get(mode="clip", wrap_negative_indices=False)


def _combined(rows: jax.Array, indices: jax.Array, places: jax.Array) -> jax.Array:
    if indices.ndim > 1:
        return jax.vmap(_combined)(rows, indices, places)
    return totals(rows, places).astype(rows.dtype)


# A gather that lowering makes has no `places`, since it is never transposed. Its indices are clamped, as in XLA.
gather_p = rules.composite("jax_cutlass_gather", _gathered)
combine_p = rules.composite("jax_cutlass_combine", _combined)


def _define(primitive: core.Primitive, transpose: Callable[..., jax.Array]) -> None:
    def transposed(cotangent: Any, _: Any, *routes: jax.Array) -> list[Any]:
        return [None if isinstance(cotangent, ad.Zero) else transpose(cotangent, *routes), None, None]

    ad.defjvp(primitive, lambda tangent, _, *routes: primitive.bind(tangent, *routes), None, None)
    ad.primitive_transposes[primitive] = transposed
    batching.primitive_batchers[primitive] = lambda operands, axes: (primitive.bind(*rules.leading(operands, axes)), 0)


_define(gather_p, combine_p.bind)
_define(combine_p, gather_p.bind)
