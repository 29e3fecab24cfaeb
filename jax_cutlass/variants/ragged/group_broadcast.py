"""Defines the group broadcast, which gives each ragged row its group's values, such as its expert's bias.

An epilogue reads those values where they lie. The transpose, a sum over each group, is a ragged product with ones, so
it gives the same bits each time.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, batching
from jax.sharding import PartitionSpec

from jax_cutlass.plan.layout import RUNS
from jax_cutlass.primitives import rules
from jax_cutlass.primitives.product import Product, for_gradient, product, vary_alike
from jax_cutlass.variants.ragged import groups
from jax_cutlass.variants.ragged.variant import Ragged

# The values have the sizes' leading axes, then the groups, and then any others. Rows in no group get 0.
group_broadcast_p = rules.composite(groups.BROADCAST, groups.broadcast)


def group_broadcast(values: jax.Array, sizes: jax.Array, like: jax.Array, implementation: str) -> jax.Array:
    """Gives each row of `like` its group's values. The result's rows are sharded as those are."""
    sharding = jax.typeof(like).sharding
    divided = (sharding.mesh, sharding.spec[0]) if sharding.spec[0] else None
    return group_broadcast_p.bind(
        *vary_alike(values, sizes), rows=like.shape[0], divided=divided, implementation=implementation
    )


def _transpose(cotangent: Any, values: Any, sizes: jax.Array, *, implementation: str, **_: Any) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    labels, axis, group = tuple(range(cotangent.ndim)), sizes.ndim - 1, cotangent.ndim
    sharding = jax.typeof(cotangent).sharding
    sharding = sharding.update(spec=PartitionSpec(*sharding.spec[: axis + 1])) if any(sharding.spec) else None
    ones = jnp.ones(cotangent.shape[: axis + 1], cotangent.dtype, out_sharding=sharding)
    spec = Product(
        labels[: axis + 1],
        labels,
        (*labels[:axis], group, *labels[axis + 1 :]),
        cotangent.dtype,
        (lax.Precision.HIGHEST, lax.Precision.HIGHEST),
        implementation,
        variant=Ragged(axis, group, (*labels[:axis], RUNS), summed=True, groups=values.aval.shape[axis]),
    )
    return [product(ones, cotangent, for_gradient(spec, ones, cotangent, values.aval), sizes), None]


def _batch(operands: Any, axes: Any, **params: Any) -> tuple[jax.Array, int]:
    values, sizes = operands
    if axes[1] is None:
        return group_broadcast_p.bind(jnp.moveaxis(values, axes[0], sizes.ndim), sizes, **params), sizes.ndim
    return group_broadcast_p.bind(*rules.leading(operands, axes), **params), 0


ad.defjvp(group_broadcast_p, lambda tangent, _, sizes, **params: group_broadcast_p.bind(tangent, sizes, **params), None)
ad.primitive_transposes[group_broadcast_p] = _transpose
batching.primitive_batchers[group_broadcast_p] = _batch
