"""Gives a ragged product its layout, its tuning key, and the kernel that lists its work tiles from the sizes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from jax_cutlass.backends import key, launch
from jax_cutlass.backends.backend import backend_of
from jax_cutlass.backends.fused_product import FusedProduct
from jax_cutlass.backends.hopper.launch import window_width
from jax_cutlass.backends.kernel import Kernel
from jax_cutlass.backends.structs import INT, ITEM, LONG, pack, struct
from jax_cutlass.backends.variant import Arguments, Declarations, KernelVariant
from jax_cutlass.plan.arch import Gpu
from jax_cutlass.plan.config import Config
from jax_cutlass.plan.layout import NEW_PAIR, OUTER, PAIR, RUNS, SIZES, Array, Layout, Placement, runs_of
from jax_cutlass.plan.limits import MAX_BLOCKS
from jax_cutlass.plan.operand import NEITHER, Labels, Operand
from jax_cutlass.plan.problem import Problem
from jax_cutlass.runtime.recipe import Launch, Pointer
from jax_cutlass.variants.ragged.problems import KGrouped, MGrouped

GROUPS = struct(strides=(LONG, len(OUTER) - 1), lead=INT, step=INT)  # This mirrors Groups in common/groups.cuh.
_LIST, _LIST_THREADS = "_list", 256
# This kernel runs Lister of common/groups.cuh ahead of the main one.
_LIST_ENTRY = (
    f'extern "C" __global__ __launch_bounds__({_LIST_THREADS}) void {{name}}{_LIST}(',
    "    const __grid_constant__ Extents extents, const int* sizes, const Groups groups, Item* items) {",
    "  Lister<C>::run(extents, sizes, groups, items);",
    "}",
)


@dataclass(frozen=True)
class RaggedKernel(KernelVariant):
    """The part of the ragged variant that planning, the source and the launch use.

    Two of the product's three arrays have the label `axis`, and the third has `group`. A term counts only where its
    index along the axis lies in its group. The last axis of the group sizes has an entry for each group, and may have
    one more ahead of those, for entries in no group. Their other labels are in both of the two arrays.
    """

    axis: int
    group: int
    sizes: Labels  # The labels of the group sizes, with RUNS for their last axis.
    summed: bool  # Whether the result has the groups. If not, the right operand has them.
    groups: int

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (Operand(NEITHER, "group_sizes", "int32", tuple((label, 1) for label in self.sizes)),)

    def fold(
        self, sizes: Mapping[int, int], fused: FusedProduct, arrays: Sequence[Labels], gpu: Gpu, config: Config | None
    ) -> Layout:
        # The group is the first outer role, and the ragged axis is the last label of its own role.
        pair, gated = fused.graph.pair, fused.graph.accumulators == 2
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
        return Layout(
            {**sizes, NEW_PAIR: 2}, groups, swapped, False, gated, "k_grouped" if self.summed else "m_grouped"
        )

    def problem(self, dense: Problem, layout: Layout) -> Problem:
        groups = layout.extent(OUTER[0])
        return (KGrouped if self.summed else MGrouped).like(dense, groups=groups, batch=dense.batch // groups)

    def complete(self, kernel: Kernel) -> Kernel:
        layout, problem = kernel.layout, kernel.problem
        if self.summed and problem.k_major_a:  # Lines start where their groups do.
            problem = replace(problem, alignment_a=problem.math.item_size, alignment_b=problem.math.item_size)
        sizes = layout.place(Array(tuple(x for x in self.sizes if x not in layout.groups["k"]), 4))
        # The list of work tiles is followed by the count of those that have been claimed.
        return replace(kernel, problem=problem, others=(sizes,), list_bytes=kernel.split.items * ITEM.itemsize + 4)

    def key_words(self, problem: Problem, layout: Layout, fused: FusedProduct) -> Iterable[str]:
        name = "ragged_sum" if self.summed else "ragged"
        return key.product_words(problem, name, f"{key.extents(problem)} groups={problem.groups}")

    def declarations(self, kernel: Kernel) -> Declarations:
        return Declarations(
            suffix="_sums" if self.summed else "_rows",
            constants={"Listed": True, "RaggedRows": not self.summed, "RaggedSums": self.summed},
            headers=["backends/common/groups.cuh"],
            parameters=["const Item* items"],
            tile_list="items",
            entries=_LIST_ENTRY,
        )

    def arguments(self, kernel: Kernel, dense: Arguments) -> Arguments:
        problem, (sizes,), runs = kernel.problem, kernel.others, kernel.layout.extent(SIZES)
        items, by_windows = launch.workspace(kernel), self.summed and backend_of(kernel.config).uses_tma
        step = window_width(problem) if by_windows else problem.math.tile_k
        groups = pack(GROUPS, strides=list(map(sizes.stride, OUTER[1:])), lead=runs - problem.groups, step=step)
        lister = Launch(
            blocks=problem.batch * (problem.groups if self.summed else runs + 1),
            threads=_LIST_THREADS,
            overlaps=kernel.gpu.architecture.overlaps,
            arguments=(dense.extents, Pointer(len(kernel.operand_placements) - 1, sizes.size_bytes, 4), groups, items),
            suffix=_LIST,
        )
        return dense._replace(operands=[items, *dense.operands], before=[lister])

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

    def why_copied(self, kernel: Kernel, buffer: int, placement: Placement) -> tuple[str, str] | None:
        is_ragged = buffer == 0 or (self.summed and buffer < len(kernel.operands))
        if is_ragged and placement.rearranged and placement.item_size > 1:
            return "rearranged", "the kernel reads it only with the ragged axis outside the others"
        return None
