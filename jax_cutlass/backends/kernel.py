"""Holds what a kernel is planned for, and all that is decided about it before it is compiled."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from jax_cutlass.backends.ports import Buffer, Parts, Port
from jax_cutlass.backends.scale_factors import StoredFactors
from jax_cutlass.epilogue.graph import Graph
from jax_cutlass.plan import Config, Gpu, Labels, Layout, Math, Needs, Placement, Problem, Resources, Split
from jax_cutlass.plan.layout import PAIR
from jax_cutlass.plan.operand import LEFT, RIGHT, Operand
from jax_cutlass.plan.quantization import ScaleFactors
from jax_cutlass.plan.split_k import workspace_bytes
from jax_cutlass.plan.tuning_file import Tuned

if TYPE_CHECKING:
    from jax_cutlass.backends.variant import KernelVariant


@dataclass(frozen=True)
class FusedProduct:
    """A product of operands with these labels, followed by a graph. Only its variant may hold extents."""

    lhs: Labels
    rhs: Labels
    math: Math
    graph: Graph
    variant: "KernelVariant"
    conjugates: tuple[bool, bool] = (False, False)
    invariant: bool = False
    steps: tuple[str, ...] = ()  # The primitives that the graph was traced from name it in a tuning file.

    @property
    def arrays(self) -> list[Labels]:
        """The labels of the two operands, of a result that is no reduction, and of each of the epilogue's arrays."""
        graph = self.graph
        whole = next((output.labels for output in graph.outputs if not output.reduction), graph.labels)
        return [self.lhs, self.rhs, whole, *(x.labels for x in graph.inputs), *(x.labels for x in graph.outputs)]

    @property
    def two_weights(self) -> bool:
        """Whether it is gated, and each half has an array of its own."""
        return self.graph.accumulators == 2 and self.graph.pair not in self.rhs

    @property
    def extras(self) -> list[tuple[Operand, int]]:
        """The variant's operands in the order of a kernel's buffers, each with the index of its weight."""
        first = [(operand, 0) for operand in self.variant.operands]
        second = [(operand, 1) for operand, _ in first if operand.side == RIGHT and self.two_weights]
        return sorted(first + second, key=lambda each: each[0].side)

    @property
    def scale_factors(self) -> list[ScaleFactors]:
        """The operands among `extras` that hold scale factors or zero points."""
        return [operand for operand, _ in self.extras if isinstance(operand, ScaleFactors)]


@dataclass(frozen=True, eq=False)
class Draft:
    """A fused product at given extents, as it stands before a back end places its arrays for a config."""

    gpu: Gpu
    fused: FusedProduct
    layout: Layout
    posed: Problem  # This describes the operands as they lie.
    key: str = ""  # The name of `posed` in a tuning file.
    tuned: Tuned | None = None  # The entry that chose the config, if one did.

    @property
    def graph(self) -> Graph:
        return self.fused.graph

    @property
    def layout_b(self) -> Layout:
        return self.layout.of_b(self.posed.demands.interleaved)

    def operand(self, free: str) -> tuple[Layout, Labels]:
        """Returns the layout and the labels of A if `free` is "m", and of B if it is "n"."""
        a, b = (self.fused.rhs, self.fused.lhs) if self.layout.swapped else (self.fused.lhs, self.fused.rhs)
        return (self.layout, a) if free == "m" else (self.layout_b, b)

    def place_operands(self, needs_a: Needs | None, needs_b: Needs | None) -> tuple[Problem, Placement, Placement]:
        """Places A and B as a kernel needs them, or else as they lie. Returns the problem that they then make too."""
        first, k_major_a, alignment_a = self.fused.variant.place(self, "m", needs_a)
        second, k_major_b, alignment_b = self.fused.variant.place(self, "n", needs_b)
        problem = replace(self.posed, k_major_a=k_major_a, k_major_b=k_major_b)
        return replace(problem, alignment_a=alignment_a, alignment_b=alignment_b), first, second


@dataclass(frozen=True, eq=False, kw_only=True)
class Kernel(Draft):
    """A planned kernel: its problem, its config, and where each of its arrays lies.

    Its buffers are the left operand, one or two right ones, the graph's inputs, the variant's named operands, the
    graph's outputs and any workspace. With `members`, they are the members' operands, the list of tiles, and their
    results.
    """

    config: Config
    problem: Problem  # This describes the operands as the kernel gets them.
    resources: Resources
    split: Split
    operands: tuple[Placement, ...]
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    ports: tuple[Port, ...] = ()  # These serve the tiles that one block sums whole.
    finish_ports: tuple[Port, ...] = ()  # These serve the tiles that the reduction kernel of split-K finishes.
    parts: Parts = field(default_factory=Parts)
    # The variant's `complete` fills in these four.
    members: tuple["Kernel", ...] = ()  # If one launch runs several products, its parameters are arrays of theirs.
    scale_factors: tuple[StoredFactors, ...] = ()  # The scale factors and zero points of A, and then those of each B.
    others: tuple[Placement, ...] = ()  # The named operands that follow the scale factors.
    list_bytes: int = 0  # The workspace in which the device lists the work tiles.
    # If XLA runs the epilogue of a collective kernel: the kernel that writes each product's sums, and the reason.
    summing: "Kernel | None" = None
    unfused: str | None = None

    @property
    def operand_placements(self) -> tuple[Placement, ...]:
        arrays = (*self.operands, *(each.placement for each in self.inputs), *(x.placement for x in self.scale_factors))
        return arrays + self.others

    @property
    def operand_parts(self) -> list[tuple[int, Placement, int]]:
        """The buffer, the placement and the offset in bytes of A, and then of each part of B."""
        operands = [(buffer, placement, 0) for buffer, placement in enumerate(self.operands)]
        *_, (buffer, last, _) = operands = operands[::-1] if self.layout.swapped else operands
        return operands + [(buffer, last, last.pitch(PAIR))] * (PAIR in last.roles)

    @property
    def factor_parts(self) -> list[tuple[int, StoredFactors, int]]:
        """The buffer, the scale factors and the offset in bytes for A, and then for each part of B."""
        numbered = list(enumerate(self.scale_factors, len(self.operands) + len(self.inputs)))
        left, right = ([(buffer, x) for buffer, x in numbered if x.factors.side == side] for side in (LEFT, RIGHT))
        halves = range(2 if PAIR in self.operands[-1].roles else 1)  # One weight may hold both halves of a gate.
        of_b = [(buffer, x, half * x.placement.pitch(PAIR)) for half in halves for buffer, x in right]
        return [(buffer, x, 0) for buffer, x in left] + of_b

    @property
    def dequantizes_left(self) -> bool:
        """Whether XLA applies the left operand's scale factors, since the kernel does not take them."""
        has_scales = any(x.side == LEFT for x in self.fused.scale_factors)
        return has_scales and all(x.factors.side != LEFT for x in self.scale_factors)

    @property
    def workspace_bytes(self) -> int:
        """The bytes for a list of work tiles or for partial sums. A collective kernel's library has its own answer."""
        return self.list_bytes or workspace_bytes(self.problem, self.config, self.split)
