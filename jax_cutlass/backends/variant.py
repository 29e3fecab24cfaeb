"""Defines the part of a variant's protocol that planning, the source and the launch need.

Every method has the dense product's behaviour, so a variant overrides only what differs. primitives/variant.py
completes the protocol, and the folders of variants/ implement it.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

from jax_cutlass.backends import key, segments
from jax_cutlass.backends.backend import backend_of
from jax_cutlass.backends.instance import Binding
from jax_cutlass.backends.kernel import Draft, FusedProduct, Kernel
from jax_cutlass.plan import Config, Gpu, Layout, Needs, Placement, Problem
from jax_cutlass.plan.layout import OUTER, Array, fold
from jax_cutlass.plan.operand import Operand
from jax_cutlass.plan.problem import OwnPolicies
from jax_cutlass.runtime.recipe import Argument, Launch, Pointer


@dataclass(frozen=True)
class Additions:
    """What a variant adds to a kernel's source and to its recipe."""

    suffix: str = ""  # This ends the kernel's name.
    constants: Mapping[str, int] = field(default_factory=dict)  # These join or replace those of source.py.
    # The template's `run` takes a pointer to a list of work tiles, and one to a parameter for the variant's policies.
    pointers: Binding = Binding("nullptr, nullptr", {})  # noqa: RUF009
    entries: Sequence[str] = ()  # The lines of any further kernels. `{name}` stands for the main kernel's name.
    launches: Sequence[Launch] = ()  # The launches of those, which precede the main one.
    tma_a: Argument | None = None  # A kernel that uses TMA reads A by this, in place of a tiled tensor map.
    tma_b: Pointer | None = None  # Such a kernel gets this address in place of a tensor map of B.
    aliases: Sequence[str] = ()  # The declarations of further types in the template's argument `C`.
    scales: Binding | None = None  # A Hopper kernel's main loop takes this in place of scale factors.
    scatter: bytes = b""  # The ports take this Scatter if the layout is `scattered`.


@dataclass(frozen=True)
class KernelVariant:
    """How one kind of product is laid out, named in a tuning file, declared to a kernel and launched."""

    policies: ClassVar[OwnPolicies | None] = None

    @property
    def operands(self) -> tuple[Operand, ...]:
        """The named operands that follow the left and the right one."""
        return ()

    def folds(self, sizes: Mapping[int, int], fused: FusedProduct, gpu: Gpu, config: Config | None) -> list[Layout]:
        """Returns the ways to give each label its role. The first copies least, and the cost model chooses."""
        graph, math = fused.graph, fused.math
        if graph.segment:
            return segments.folds(sizes, fused)
        # Swapping complex operands reorders the two terms of each imaginary part.
        may_swap = graph.accumulators == 1 and not (fused.invariant and math.is_complex) and len({*math.dtypes}) == 1
        folded = functools.partial(fold, sizes, pair=graph.pair, one_sum=fused.invariant)
        layout = folded(fused.arrays, may_swap=may_swap, merges=False)
        batch = {label for role in OUTER[layout.sums_outer :] for label in layout.groups[role]}
        if fused.invariant or batch <= {*fused.lhs} & {*fused.rhs}:
            return [layout]
        # Some rows or columns have become a batch of small products. One large product can be worth a copy.
        lhs, rhs, *others = fused.arrays
        merged = [folded([*pair, *others], may_swap=False, merges=True) for pair in ((lhs, rhs), (rhs, lhs))]
        return [layout, merged[0], *([replace(merged[1], swapped=True)] if may_swap else [])]

    def problem(self, dense: Problem, layout: Layout) -> Problem:
        """Returns the variant's problem and its demands, given the one that the layout makes if it is read as dense."""
        return dense

    def own_configs(self, draft: Draft) -> tuple[Sequence[Config], bool]:
        """Returns configs of a family of the variant's own, the best first, and whether they beat the heuristic's."""
        return (), False

    def place(self, draft: Draft, free: str, needs: Needs | None) -> tuple[Placement, bool, int]:
        """Places A if `free` is "m", and B if it is "n". With no `needs`, the operand stays as it lies if it can.

        Returns the placement, whether K is contiguous in it, and the alignment of its lines in bytes.
        """
        layout, labels = draft.operand(free)
        array = Array(labels, draft.posed.math.item_size)
        placement, k_major = layout.place_operand(array, free, needs or Needs(k_major=False, aligned=False))
        return placement, k_major, layout.alignment(placement, "k" if k_major else free)

    def complete(self, kernel: Kernel) -> Kernel:
        """Adds the placements of the named operands, and any workspace of its own, to a planned kernel."""
        return kernel

    def key_words(self, draft: Draft) -> Iterable[str]:
        """Returns the first words of the problem's tuning key. Stored files hold them, so they must never change."""
        name = "gemm" if draft.graph.accumulators == 1 else None
        return key.product_words(draft.posed, name, key.extents(draft.posed))

    def additions(self, kernel: Kernel) -> Additions:
        return Additions()

    def bound(self, kernel: Kernel, bind: Callable[[Kernel], Binding]) -> Binding:
        """Returns the parameters for some of the kernel's arrays, which `bind` gives for a single product."""
        return bind(kernel)

    def counts(self, kernel: Kernel) -> Iterable[tuple[str, int, int]]:
        """Returns the name, the value and the limit of each further count that the kernel holds in 32 bits."""
        return ()

    def heading(self, fused: str, products: Iterable[str]) -> str:
        """Returns the kernel's heading in `explain`, given its products' types as one operation and one by one."""
        return fused

    def describe_extents(self, kernel: Kernel) -> str:
        """Returns the kernel's extents as `explain` shows them."""
        problem = kernel.problem
        return f"m={problem.m} n={problem.n} k={problem.k * problem.k_repeats} batch={problem.batch}"

    def details(self, kernel: Kernel) -> Iterable[str]:
        """Returns what else `explain` says of the kernel."""
        return ()

    def copied_buffers(self, kernel: Kernel, types: Sequence[str]) -> Iterable[str]:
        """Returns a remark for each buffer that XLA copies, given the types of the call's operands and results."""
        return backend_of(kernel.config).copies(kernel, types)

    def copies(self, kernel: Kernel) -> Iterable[str]:
        """Returns what `explain` says of the copies that XLA makes for the kernel and that no placement shows."""
        return ()

    def why_copied(self, kernel: Kernel, buffer: int, placement: Placement) -> tuple[str, str]:
        """Returns what XLA does to a buffer that it copies for one of the package's own kernels, and why."""
        if not placement.rearranged:
            return "padded", "the kernel copies rows that start at multiples of 16 bytes"
        needs = kernel.problem.needs(kernel.config)[bool(buffer) != kernel.layout.swapped]
        if buffer < len(kernel.operands) and needs.k_major:
            return "rearranged", f"the kernel reads {kernel.problem.math.dtype} only with the summed axis contiguous"
        return "rearranged", "strides cannot express its axes"
