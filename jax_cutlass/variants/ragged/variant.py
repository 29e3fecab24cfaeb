"""Defines the ragged variant, whose rows (M-grouped) or terms (K-grouped) fall into groups of run-time sizes."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutlass.backends import key, launch, storage
from jax_cutlass.backends.backend import backend_of
from jax_cutlass.backends.hopper.launch import window_width
from jax_cutlass.backends.instance import Binding
from jax_cutlass.backends.kernel import Draft, FusedProduct, Kernel
from jax_cutlass.backends.structs import INT, ITEM, LONG, pack, struct
from jax_cutlass.backends.variant import Additions
from jax_cutlass.epilogue.graph import Graph
from jax_cutlass.ir import views
from jax_cutlass.ir.program import Step, Value
from jax_cutlass.ir.views import Axes
from jax_cutlass.plan import Config, Gpu, Labels, Layout, Placement, Problem
from jax_cutlass.plan.layout import NEW_PAIR, OUTER, PAIR, RUNS, SIZES, Array, runs_of
from jax_cutlass.plan.limits import MAX_BLOCKS
from jax_cutlass.plan.operand import NEITHER, Operand
from jax_cutlass.primitives.product import Product
from jax_cutlass.primitives.variant import DrawSizes, Share, Variant
from jax_cutlass.runtime.recipe import Launch, Pointer
from jax_cutlass.variants.ragged import groups, reference
from jax_cutlass.variants.ragged.problems import KGrouped, MGrouped

MAX_GROUPS = 2**16  # Each group's block adds up the sizes before its own, so the time grows with the square.

GROUPS = struct(strides=(LONG, len(OUTER) - 1), lead=INT, step=INT)  # This mirrors Groups in common/tile_list.cuh.
_LIST, _LIST_THREADS = "_list", 256
# This kernel runs TileListBuilder of common/tile_list.cuh ahead of the main one.
_LIST_ENTRY = (
    f'extern "C" __global__ __launch_bounds__({_LIST_THREADS}) void {{name}}{_LIST}(',
    "    const __grid_constant__ Extents extents, const int* sizes, const Groups groups, ListedTile* list) {",
    "  TileListBuilder<C>::run(extents, sizes, groups, list);",
    "}",
)


@dataclass(frozen=True)
class Ragged(Variant):
    """The variant of a ragged product. The group sizes are its third operand, and the last array of its call.

    Two of the product's three arrays have the label `axis`, and the third has `group`. A term counts only where its
    index along the axis lies in its group. The last axis of the group sizes has an entry for each group, and may have
    one more ahead of those, for entries in no group. Their other labels are in both of the two arrays.
    """

    axis: int
    group: int
    sizes: Labels  # The labels of the group sizes, with RUNS for their last axis.
    summed: bool  # Whether the result has the groups. If not, the right operand has them.
    groups: int

    commutes = False

    def ragged_part(self) -> "Ragged":
        """Returns the plain ragged variant, without what a subclass adds."""
        return Ragged(**{field.name: getattr(self, field.name) for field in fields(Ragged)})

    # Planning, the source and the launch.

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (Operand(NEITHER, "group_sizes", "int32", tuple((label, 1) for label in self.sizes)),)

    def folds(self, sizes: Mapping[int, int], fused: FusedProduct, gpu: Gpu, config: Config | None) -> list[Layout]:
        # The group is the first outer role, and the ragged axis is the last label of its own role.
        arrays, pair, gated = fused.arrays, fused.graph.pair, fused.graph.accumulators == 2
        lhs, rhs, out = (tuple(x for x in array if x not in (self.axis, self.group, pair)) for array in arrays[:3])
        swapped = self.summed and bool(out) and out[-1] not in rhs and not gated
        a, b = (rhs, lhs) if swapped else (lhs, rhs)
        rows, columns = (tuple(x for x in out if x not in other) for other in (b, a))
        summed, shared = tuple(x for x in a if x not in out), tuple(x for x in out if x in a and x in b)
        if self.summed:
            m, k = rows, (*summed, self.axis)
        else:
            m, k, shared = (self.axis,), summed, tuple(x for x in out if x in a)
        outer = runs_of(shared, [*arrays, self.sizes])
        outer = [(self.group,), *(outer if len(outer) < len(OUTER) else [shared]), (), ()]
        groups = {"m": m, "n": columns, "k": k, PAIR: () if pair is None else (pair,), SIZES: (RUNS,)}
        groups |= dict(zip(OUTER, outer))
        return [Layout({**sizes, NEW_PAIR: 2}, groups, swapped, False, "k_grouped" if self.summed else "m_grouped")]

    def problem(self, dense: Problem, layout: Layout) -> Problem:
        groups = layout.extent(OUTER[0])
        return (KGrouped if self.summed else MGrouped).like(dense, groups=groups, batch=dense.batch // groups)

    def complete(self, kernel: Kernel) -> Kernel:
        layout, problem = kernel.layout, kernel.problem
        if self.summed and problem.k_major_a:  # Lines start where their groups do.
            problem = replace(problem, alignment_a=problem.math.item_size, alignment_b=problem.math.item_size)
        sizes = layout.place(Array(tuple(x for x in self.sizes if x not in layout.groups["k"]), 4))
        # The list of work tiles is followed by the count of those that have been claimed.
        return replace(
            kernel, problem=problem, others=(*kernel.others, sizes), list_bytes=kernel.split.items * ITEM.itemsize + 4
        )

    def key_words(self, draft: Draft) -> Iterable[str]:
        name = "ragged_sum" if self.summed else "ragged"
        return key.product_words(draft.posed, name, f"{key.extents(draft.posed)} groups={draft.posed.groups}")

    def additions(self, kernel: Kernel) -> Additions:
        problem, sizes, runs = kernel.problem, kernel.others[-1], kernel.layout.extent(SIZES)
        items, by_windows = launch.workspace(kernel), self.summed and backend_of(kernel.config).uses_tma
        step = window_width(problem) if by_windows else problem.math.tile_k
        groups = pack(GROUPS, strides=list(map(sizes.stride, OUTER[1:])), lead=runs - problem.groups, step=step)
        on_device = Pointer(len(kernel.operand_placements) - 1, sizes.size_bytes, 4)
        lister = Launch(
            blocks=problem.batch * (problem.groups if self.summed else runs + 1),
            threads=_LIST_THREADS,
            overlaps=kernel.gpu.architecture.overlaps,
            arguments=(launch.extents(kernel), on_device, groups, items),
            suffix=_LIST,
        )
        pointers = Binding("list, nullptr", {"const ListedTile* list": items})
        constants = {"HasTileList": True, "MGrouped": not self.summed, "KGrouped": self.summed}
        return Additions("_sums" if self.summed else "_rows", constants, pointers, _LIST_ENTRY, [lister])

    def counts(self, kernel: Kernel) -> Iterator[tuple[str, int, int]]:
        yield "groups in all its batch entries", kernel.problem.batch * (kernel.problem.groups + 2), MAX_BLOCKS

    def regroups(self, kernel: Kernel) -> bool:
        """Returns whether XLA must first sort the terms by their groups, since the sum runs over several axes."""
        return self.summed and len(kernel.layout.groups["k"]) > 1

    def describe_extents(self, kernel: Kernel) -> str:
        return f"{super().describe_extents(kernel)}, {'k' if self.summed else 'm'} in {kernel.problem.groups} groups"

    def details(self, kernel: Kernel) -> Iterator[str]:
        yield f"its tiles are listed on the device, in a workspace of {kernel.list_bytes} bytes"

    def copies(self, kernel: Kernel) -> Iterator[str]:
        if self.regroups(kernel):
            yield "the operands are sorted by group, since the ragged sum runs over several axes"

    def why_copied(self, kernel: Kernel, buffer: int, placement: Placement) -> tuple[str, str]:
        is_ragged = buffer == 0 or (self.summed and buffer < len(kernel.operands))
        if is_ragged and placement.rearranged and placement.item_size > 1:
            return "rearranged", "the kernel reads it only with the ragged axis outside the others"
        return super().why_copied(kernel, buffer, placement)

    # The reference, JAX's rules, dispatch and shards.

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

    def for_tuning(self, arrays: list[jax.Array], sizes: Mapping[int, int], draw: DrawSizes) -> list[jax.Array]:
        own, ungrouped = draw(sizes[self.axis], sizes[self.group])
        own = jnp.pad(own, (arrays[-1].shape[-1] - len(own), 0), constant_values=ungrouped)
        return [*arrays[:-1], jnp.broadcast_to(own, arrays[-1].shape)]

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

    def may_split(self, label: int) -> bool:
        return label not in (self.axis, self.group, *self.sizes)

    def describe(self, lhs: str, rhs: str, others: Sequence[str]) -> str:
        return f"{lhs} @ {rhs} in groups {others[0]}"

    def multiplications(self, spec: Product, sizes: Mapping[int, int]) -> Any:
        return super().multiplications(spec, {**sizes, self.group: 1})  # Each row or term is in one group.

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
