"""Batches a pass of attention by folding the mapped axis into BATCH, or for shared keys and values into GROUP."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.sharding import NamedSharding, PartitionSpec

from jax_cutlass.attention.passes import FIRST_OPERAND, Derivative, Forward, Pass, Tangent
from jax_cutlass.attention.placing import explicit_mesh, mesh_axes
from jax_cutlass.attention.spec import BATCH, GROUP
from jax_cutlass.plan.layout import Labels


class _Folding:
    """Merges the mapped axis and a label's into one axis, in that order, and splits them again."""

    def __init__(self, work: Pass, inputs: Sequence[jax.Array], axes: Sequence[int | None], label: int) -> None:
        self._label = label
        mapped, axis = next((x, axis) for x, axis in zip(inputs, axes) if axis is not None)
        position = work.spec.query.index(self._label)
        position += axes[0] is not None and axes[0] <= position
        self._mesh = explicit_mesh(inputs)
        self._extents = mapped.shape[axis], inputs[0].shape[position]
        self._names = mesh_axes(mapped)[axis], mesh_axes(inputs[0])[position]

    def folded(self, array: jax.Array, axis: int | None, labels: Labels) -> jax.Array:
        """Returns the array with the merged axis, which comes first if `labels` lack the label."""
        array = array[None] if axis is None else jnp.moveaxis(array, axis, 0)
        position = labels.index(self._label) if self._label in labels else 0
        array = jnp.moveaxis(array, 0, position) if self._label in labels else array[:, None]
        shape, names = list(array.shape), mesh_axes(array)
        both = slice(position, position + 2)
        shape[both], names[both] = self._extents, self._names
        array = lax.broadcast_in_dim(array, shape, range(array.ndim), out_sharding=self._sharding(names))
        shape[both], names[both] = [self._extents[0] * self._extents[1]], [self._names[0] + self._names[1]]
        return lax.reshape(array, shape, out_sharding=self._sharding(names))

    def unfolded(self, array: jax.Array, labels: Labels) -> tuple[jax.Array, int]:
        """Returns a result and its mapped axis. The gradient of an array that lacks the label is summed over it."""
        position = labels.index(self._label) if self._label in labels else 0
        shape, names, merged = list(array.shape), mesh_axes(array), slice(position, position + 1)
        shape[merged], names[merged] = self._extents, self._names
        array = lax.reshape(array, shape, out_sharding=self._sharding(names))
        return array if self._label in labels else array.sum(1), position

    def _sharding(self, names: Sequence[tuple[Any, ...]]) -> NamedSharding | None:
        return NamedSharding(self._mesh, PartitionSpec(*(each or None for each in names))) if self._mesh else None


def _shares_a_cache(work: Pass, inputs: Sequence[Any], axes: Sequence[int | None]) -> bool:
    """Returns whether all that are mapped can be query heads of the same keys and values, which then need no copies."""
    mapped, is_inference = work.arrays(axes), isinstance(work, Forward) and not work.has_remainder
    return is_inference and (mapped.key, mapped.value, mapped.lengths) == (None,) * 3 and not explicit_mesh(inputs)


def batch(primitive: core.Primitive, inputs: Sequence[Any], axes: Sequence[int | None], *, work: Pass) -> Any:
    """Batches a pass. An operand that lacks the label gains it only if the operand or its derivative is mapped."""
    label = GROUP if _shares_a_cache(work, inputs, axes) else BATCH
    moving = work.moving if isinstance(work, Derivative) else ()
    own = range(len(work.array_labels))
    if isinstance(work, Tangent):
        moving = tuple(index for index, axis in zip(moving, axes[work.fixed :]) if axis is not None)
    labels = [
        (label, *each) if label not in each and (axes[index] is not None or index in moving) else each
        for index, each in zip(own, work.array_labels)
    ]
    merged = work.with_operands(labels[FIRST_OPERAND : FIRST_OPERAND + len(work.spec.score.operands)])
    folding = _Folding(work, inputs, axes, label)
    folded = [
        folding.folded(x, axis, old) if label in new else x
        for x, axis, old, new in zip(inputs, axes, work.input_labels, merged.input_labels)
    ]
    results = map(folding.unfolded, primitive.bind(*folded, work=merged), work.result_labels)
    return tuple(map(list, zip(*results)))
