"""Converts between one axis of query heads and the two axes HEAD and GROUP, and keeps Explicit shardings."""

import math
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_cutlass.attention.placing import mesh_axes


def split(array: jax.Array, axis: int, key_heads: int) -> jax.Array:
    """Splits the axis. Its mesh axes divide the key heads as far as they can, and then the groups."""
    names, sizes = mesh_axes(array)[axis], jax.typeof(array).sharding.mesh.shape
    groups = array.shape[axis] // key_heads

    def dividing(extent: int, names: tuple[Any, ...]) -> tuple[Any, ...]:
        return names if not names or extent % math.prod(sizes[x] for x in names) == 0 else dividing(extent, names[:-1])

    outer = dividing(key_heads, names)
    return _reshaped(array, slice(axis, axis + 1), [key_heads, groups], [outer, dividing(groups, names[len(outer) :])])


def merged(array: jax.Array, axis: int) -> jax.Array:
    """Merges the axis with the next one."""
    both = slice(axis, axis + 2)
    return _reshaped(array, both, [math.prod(array.shape[both])], [sum(mesh_axes(array)[both], ())])


def _reshaped(array: jax.Array, axes: slice, extents: list[int], names: list[tuple[Any, ...]]) -> jax.Array:
    shape, spec, mesh = list(array.shape), mesh_axes(array), jax.typeof(array).sharding.mesh
    shape[axes], spec[axes] = extents, names
    sharding = NamedSharding(mesh, PartitionSpec(*(x or None for x in spec))) if mesh.explicit_axes else None
    return lax.reshape(array, shape, out_sharding=sharding)
