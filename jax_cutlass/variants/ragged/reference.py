"""Computes a ragged product in plain JAX."""

import functools
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutlass.plan import Labels
from jax_cutlass.primitives.product import Product
from jax_cutlass.primitives.references import dot_general
from jax_cutlass.variants.ragged import groups

if TYPE_CHECKING:
    from jax_cutlass.variants.ragged.variant import Ragged


def reference(lhs: jax.Array, rhs: jax.Array, sizes: jax.Array, spec: Product, ragged: "Ragged") -> jax.Array:
    if not _is_plain(lhs, rhs, sizes, spec, ragged):
        return _masked(lhs, rhs, sizes, spec, ragged)

    # JAX's own operation lets a negative size or a sum that overflows move the later groups.
    sizes = jnp.diff(groups.bounds(sizes, ragged.groups, lhs.shape[spec.lhs.index(ragged.axis)]))

    def dot(lhs: jax.Array, rhs: jax.Array, numbers: Any, *options: Any, out_sharding: None) -> jax.Array:
        held = [] if ragged.summed else [spec.rhs.index(ragged.group)]
        numbers = lax.RaggedDotDimensionNumbers(numbers, [spec.lhs.index(ragged.axis)], held)
        return lax.ragged_dot_general(lhs, rhs, sizes, numbers, *options)

    return dot_general(lhs, rhs, spec, dot)


def _is_plain(lhs: jax.Array, rhs: jax.Array, sizes: jax.Array, spec: Product, ragged: "Ragged") -> bool:
    """Returns whether it has the form of lax.ragged_dot or of one of its gradients, which every platform takes."""
    ranks = (2, 2, 3) if ragged.summed else (2, 3, 2)
    labelled = ragged.axis in spec.lhs and ragged.group in spec.rhs + spec.out
    unbatched = len({*spec.lhs, *spec.rhs, *spec.out}) == 4 and len({*spec.lhs} & {*spec.rhs}) == 1
    meshes = jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in (lhs, rhs, sizes))
    explicit = spec.sharding or any(mesh.explicit_axes for mesh in meshes)
    whole = sizes.shape == (ragged.groups,) and 0 not in (*lhs.shape, *rhs.shape, ragged.groups)
    return (lhs.ndim, rhs.ndim, len(spec.out)) == ranks and labelled and unbatched and whole and not explicit


def _masked(lhs: jax.Array, rhs: jax.Array, sizes: jax.Array, spec: Product, ragged: "Ragged") -> jax.Array:
    """Computes a dense product of a masked copy for each group. A planned product has no labels for extents of 1."""
    axis, group, summed = ragged.axis, ragged.group, ragged.summed
    rows = lhs.shape[spec.lhs.index(axis)] if axis in spec.lhs else 1
    mask = groups.one_hot(groups.of_rows(sizes, ragged.groups, rows), ragged.groups)
    labelled = functools.partial(groups.aligned, mask, (*ragged.sizes[:-1], axis, group))

    def having(labels: Labels, *wanted: int) -> Labels:
        return (*(label for label in wanted if label not in labels), *labels)

    labels = having(spec.lhs, group, axis), having(spec.rhs, group, *[axis] * summed)
    lhs, rhs = (groups.aligned(*each) for each in zip((lhs, rhs), (spec.lhs, spec.rhs), labels))
    lhs = jnp.where(labelled(labels[0]), lhs, jnp.zeros((), lhs.dtype))
    rhs = jnp.where(labelled(labels[1]), rhs, jnp.zeros((), rhs.dtype)) if summed else rhs
    out = having(spec.out, group if summed else axis)
    result = dot_general(lhs, rhs, replace(spec, lhs=labels[0], rhs=labels[1], out=out))
    return result[0] if out != spec.out else result


def group_by_group(lhs: jax.Array, rhs: jax.Array, sizes: jax.Array, spec: Product, ragged: "Ragged") -> jax.Array:
    """Computes the product with one masked copy at a time, where XLA would hold one for each group."""
    axis, group = ragged.axis, ragged.group
    if group not in spec.rhs + spec.out:
        return _masked(lhs, rhs, sizes, spec, ragged)
    rows = lhs.shape[spec.lhs.index(axis)] if axis in spec.lhs else 1
    edges, indices = groups.bounds(sizes, ragged.groups, rows), jnp.arange(ragged.groups, dtype=jnp.int32)
    single = replace(spec, rhs=tuple(x for x in spec.rhs if x != group), out=tuple(x for x in spec.out if x != group))

    def one(index: jax.Array) -> jax.Array:
        own = lax.dynamic_index_in_dim(rhs, index, spec.rhs.index(group), False) if group in spec.rhs else rhs
        return _masked(lhs, own, groups.window(edges, index, 1, 0, rows), single, replace(ragged, groups=1))

    if ragged.summed:
        return jnp.moveaxis(lax.map(one, indices), 0, spec.out.index(group))
    return lax.scan(lambda total, index: (total + one(index), None), one(indices[0]), indices[1:])[0]
