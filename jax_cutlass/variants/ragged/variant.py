"""Defines the ragged variant, whose rows (M-grouped) or terms (K-grouped) fall into groups of run-time sizes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutlass.backends import storage
from jax_cutlass.backends.kernel import Kernel
from jax_cutlass.epilogue.graph import Graph
from jax_cutlass.ir import views
from jax_cutlass.ir.program import Step, Value
from jax_cutlass.ir.views import Axes
from jax_cutlass.plan.layout import RUNS, Labels, Placement
from jax_cutlass.primitives.product import Product
from jax_cutlass.primitives.variant import Share, Variant
from jax_cutlass.variants.ragged import groups, reference
from jax_cutlass.variants.ragged.kernel import RaggedKernel

MAX_GROUPS = 2**16  # Each group's block adds up the sizes before its own, so the time grows with the square.


@dataclass(frozen=True)
class Ragged(RaggedKernel, Variant):
    """The variant of a ragged product. The group sizes are its third operand, and the last array of its call."""

    commutes = False

    def converted_dtypes(self, lhs: np.dtype, rhs: np.dtype) -> tuple[np.dtype, np.dtype]:
        """Promotes floats to one dtype. A copy costs far less than XLA's ragged product would."""
        if all(jnp.issubdtype(dtype, jnp.inexact) and dtype.itemsize > 1 for dtype in (lhs, rhs)):
            with jax.numpy_dtype_promotion("standard"):
                lhs = rhs = jnp.promote_types(lhs, rhs)
        return lhs, rhs

    def extents(self, others: Sequence[Value]) -> dict[int, int]:
        return {self.group: self.groups, RUNS: others[0].aval.shape[-1]}

    def reference(self, operands: Sequence[jax.Array], spec: Product) -> jax.Array:
        lhs, rhs, sizes = operands
        return reference.reference(lhs, rhs, sizes, spec, self)

    def lean_reference(self, operands: Sequence[jax.Array], spec: Product) -> jax.Array:
        lhs, rhs, sizes = operands
        return reference.group_by_group(lhs, rhs, sizes, spec, self)

    def gradient_order(self, side: int) -> tuple[int, int, int]:
        # The array that has the groups never becomes the left operand.
        return (1, 2, 0) if self.summed and not side else super().gradient_order(side)

    def permuted(self, lhs: int, rhs: int, out: int) -> Variant:
        return replace(self, summed=out == (2 if self.summed else 1))

    def batched(self, operands: Sequence[Any], axes: Sequence[Any], label: int) -> tuple[Variant, Any, Any]:
        if axes[2] is None:
            return self, operands, axes
        operands, axes = [*operands[:2], jnp.moveaxis(operands[2], axes[2], 0)], list(axes)
        for side in range(1 + self.summed):  # Whatever has the ragged axis must have the sizes' new axis too.
            if axes[side] is None:
                operands[side], axes[side] = lax.broadcast(operands[side], operands[2].shape[:1]), 0
        return replace(self, sizes=(label, *self.sizes)), operands, axes

    def describe(self, lhs: str, rhs: str, others: Sequence[str]) -> str:
        return f"{lhs} @ {rhs} in groups {others[0]}"

    def why_unsupported(self, spec: Product, sizes: Mapping[int, int], dtype: str) -> str | None:
        too_many = f"it has {self.groups} groups, which is over the limit of {MAX_GROUPS}"
        return super().why_unsupported(spec, sizes, dtype) or (too_many if self.groups > MAX_GROUPS else None)

    def why_unreduced(self, spec: Product, sizes: Mapping[int, int], labels: Labels) -> str | None:
        # The tiles of ragged rows have no fixed places for the partial results of a reduction.
        return "it reduces ragged rows" if self.axis in labels else None

    def why_slower(self, spec: Product, kernel: Kernel, extents: tuple[int, ...]) -> str | None:
        return None

    def xla_is_native(self) -> bool:
        return False

    def avoids_tensor_cores(self, spec: Product, sizes: Mapping[int, int]) -> bool:
        return super().avoids_tensor_cores(spec, {**sizes, self.group: 1})

    def for_kernel(
        self, step: Step, spec: Product, graph: Graph, sizes: Mapping[int, int]
    ) -> tuple[Product, Graph, Mapping[int, int]]:
        leading = views.labels_of(views.label(step.inputs[2], self.sizes[:-1]))
        return replace(spec, variant=replace(self, sizes=(*leading, RUNS))), graph, sizes

    def epilogue_input(self, step: Step, makers: Mapping[Value, Step], value: Value, axes: Axes) -> tuple[Value, Axes]:
        # A work tile knows its group, so it reads a group's values where they lie, and not their broadcast to rows.
        maker = makers.get(value)
        if self.summed or not (maker and maker.name == groups.BROADCAST):
            return value, axes
        (values, sizes), axis = maker.inputs, len(self.sizes) - 1
        leading = (*views.label(sizes, self.sizes)[:-1], self.axis)
        # With one group there is no label by which a kernel could tell that the array has groups.
        if sizes is step.inputs[2] and axes[: axis + 1] == leading and 1 < self.groups == values.aval.shape[axis]:
            return values, (*axes[:axis], self.group, *axes[axis + 1 :])
        return value, axes

    def expanded_inputs(
        self, graph: Graph, inputs: Sequence[jax.Array], operands: Sequence[jax.Array], shape: Sequence[int]
    ) -> tuple[Graph, Sequence[jax.Array]]:
        arrays, inputs = list(graph.inputs), list(inputs)
        for index, array in enumerate(arrays):
            if self.group in array.labels and not self.summed:
                inputs[index] = groups.broadcast(inputs[index], operands[-1], rows=shape[graph.labels.index(self.axis)])
                arrays[index] = replace(array, labels=tuple(self.axis if x == self.group else x for x in array.labels))
        return replace(graph, inputs=tuple(arrays)), inputs

    def stored(self, kernel: Kernel, arrays: Sequence[jax.Array], labels: Sequence[Labels]) -> list[jax.Array]:
        if not self.regroups(kernel):
            return super().stored(kernel, arrays, labels)
        *others, sizes = zip(arrays, labels, kernel.operand_placements, strict=True)
        return _regrouped(kernel, [storage.stored(*each, kernel.layout.sizes) for each in others], *sizes)

    def whole_in_epilogue(self) -> Collection[int]:
        return () if self.summed else (self.group,)

    def resized(self, sizes: Mapping[int, int]) -> Variant:
        return replace(self, groups=sizes.get(self.group, self.groups))

    def on_shard(self, kernel: Kernel, arrays: Sequence[jax.Array], share: Share) -> Sequence[jax.Array]:
        # A device gets the sizes that its own groups have within its own part of the ragged axis.
        own_groups, own_part = share(self.group), share(self.axis)
        if isinstance(own_groups[0], int) and isinstance(own_part[0], int):
            return arrays
        edges = groups.bounds(arrays[-1], self.groups, kernel.layout.sizes[self.axis])
        return [*arrays[:-1], groups.window(edges, *own_groups, *own_part)]


def _regrouped(
    kernel: Kernel, stored: list[jax.Array], sizes: jax.Array, labels: Labels, placement: Placement
) -> list[jax.Array]:
    """Gathers each group's terms into one run. A ragged sum over several axes has them in several places."""
    *sets, axis = kernel.layout.groups["k"]
    extents, wanted = kernel.layout.sizes, (*placement.labels[:-1], *sets, RUNS)
    sizes = jnp.broadcast_to(groups.aligned(sizes, labels, wanted), [extents[label] for label in wanted])
    sizes = sizes.reshape(*placement.shape[:-1], -1, extents[RUNS])
    order, totals = groups.regrouped(sizes, kernel.problem.groups, extents[axis])
    for index, operand in enumerate(kernel.operands):
        terms = groups.aligned(order, (*placement.roles[:-1], "k"), operand.roles)
        stored[index] = jnp.take_along_axis(stored[index], terms, operand.roles.index("k"), mode="promise_in_bounds")
    return [*stored, totals]
