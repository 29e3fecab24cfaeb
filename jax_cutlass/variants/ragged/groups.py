"""Computes with group sizes in JAX, and reads them as backends/common/tile_list.cuh does.

Sizes have their groups on the last axis. If there is one more size than groups, the first is of rows in no group.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_cutlass.plan import Labels

BROADCAST = "jax_cutlass_spread"  # The name of the primitive in group_broadcast.py.
_MAX = 2**31 - 1


def as_int32(sizes: jax.Array) -> jax.Array:
    """Converts group sizes to int32, clipping those that would wrap around."""
    if sizes.dtype.itemsize < 4 or sizes.dtype == jnp.int32:
        return sizes.astype(jnp.int32)
    return jnp.clip(sizes, 0, _MAX).astype(jnp.int32)


def unsharded(array: jax.Array, axis: int) -> jax.Array:
    """Returns the array whole along that axis, whatever Explicit mesh axes divided it."""
    sharding = jax.typeof(array).sharding
    if not sharding.spec[axis]:
        return array
    parts = [None if index == axis % array.ndim else each for index, each in enumerate(sharding.spec)]
    return jax.sharding.reshard(array, sharding.update(spec=sharding.spec.update(partitions=parts)))


def bounds(sizes: jax.Array, groups: int, rows: Any) -> jax.Array:
    """Returns where each group starts, and then where the last one ends."""
    sizes = jnp.clip(as_int32(unsharded(sizes, -1)), 0, rows)
    sizes = jnp.pad(sizes, [(0, 0)] * (sizes.ndim - 1) + [(groups + 1 - sizes.shape[-1], 0)])
    # The rough sums tell where the exact ones have wrapped around.
    exact, rough = (jnp.cumsum(sizes, -1, dtype) for dtype in (jnp.uint32, jnp.float32))
    return jnp.minimum(jnp.where(rough > 3e9, _MAX, jnp.minimum(exact, _MAX)).astype(jnp.int32), rows)


def of_rows(sizes: jax.Array, groups: int, rows: Any) -> jax.Array:
    """Returns each row's group, or `groups` if it has none."""
    edges = bounds(sizes, groups, rows)[..., None, :]
    indices = lax.broadcasted_iota(jnp.int32, (*[1] * (sizes.ndim - 1), rows, 1), sizes.ndim - 1)
    passed = (edges <= indices).sum(-1, jnp.int32)
    return jnp.where(passed == 0, groups, passed - 1)


def one_hot(ids: jax.Array, groups: int) -> jax.Array:
    return ids[..., None] == lax.broadcasted_iota(ids.dtype, (*[1] * ids.ndim, groups), ids.ndim)


def window(edges: jax.Array, first_group: Any, groups: int, first_row: Any, rows: int) -> jax.Array:
    """Returns the sizes that some of the groups have in some of the rows, given the `bounds` of all."""
    own = jnp.take(edges, first_group + jnp.arange(groups + 1, dtype=jnp.int32), axis=-1, mode="clip")
    return jnp.diff(jnp.clip(own - first_row, 0, rows), prepend=0)


def regrouped(sizes: jax.Array, groups: int, rows: int) -> tuple[jax.Array, jax.Array]:
    """Returns the order that sorts several sets of rows by group together, and the sizes that the groups then have.

    The sets lie along the last axis but one of the sizes.
    """
    ids = of_rows(sizes, groups, rows)
    order = jnp.argsort(ids.reshape(*ids.shape[:-2], -1), stable=True)
    totals = jnp.diff(bounds(sizes, groups, rows)).sum(-2, jnp.int32)
    return order, jnp.pad(totals, [(0, 0)] * (totals.ndim - 1) + [(sizes.shape[-1] - groups, 0)])


def aligned(array: jax.Array, labels: Any, wanted: Labels | tuple[str, ...]) -> jax.Array:
    """Transposes and expands an array so that it broadcasts to one with the wanted labels."""
    array = array.transpose([labels.index(label) for label in wanted if label in labels])
    return jnp.expand_dims(array, [axis for axis, label in enumerate(wanted) if label not in labels])


def broadcast(values: jax.Array, sizes: jax.Array, *, rows: int, divided: Any = None, **_: Any) -> jax.Array:
    """Gives each row its group's values, or zeros if it has no group. `divided` is the rows' mesh and mesh axes."""
    axis = sizes.ndim - 1
    values = unsharded(values, axis)

    def gather(values: jax.Array, sizes: jax.Array) -> jax.Array:
        if sizes.ndim > 1:
            return jax.vmap(gather)(values, sizes)
        padded = jnp.pad(values, [(0, 1)] + [(0, 0)] * (values.ndim - 1))
        return padded[of_rows(sizes, len(values), rows)]

    sharding = jax.typeof(values).sharding
    if divided:
        mesh, names = divided
        sharding = NamedSharding(mesh, PartitionSpec(*sharding.spec[:axis], names, *sharding.spec[axis + 1 :]))
    if not any(sharding.spec) and not any(jax.typeof(sizes).sharding.spec):
        return gather(values, sizes)
    return jax.sharding.auto_axes(gather, out_sharding=sharding)(values, sizes)
