"""Holds everything that is decided about one kernel before it is compiled."""

from collections.abc import Mapping
from dataclasses import dataclass

from jax_cutlass.backends import scale_factors
from jax_cutlass.backends.fused_product import FusedProduct
from jax_cutlass.backends.ports import Buffer, Parts, Port
from jax_cutlass.backends.scale_factors import StoredFactors
from jax_cutlass.epilogue.graph import Graph
from jax_cutlass.plan.arch import Gpu
from jax_cutlass.plan.config import Config
from jax_cutlass.plan.layout import (
    PAIR,
    Layout,
    Placement,
)
from jax_cutlass.plan.problem import Problem
from jax_cutlass.plan.resources import Resources
from jax_cutlass.plan.split_k import Split, workspace_bytes
from jax_cutlass.plan.tuning_file import Tuned


@dataclass(frozen=True, eq=False)
class Posed:
    """A fused product at given extents, as it stands before a back end places its arrays for a config."""

    gpu: Gpu
    fused: FusedProduct
    sizes: Mapping[int, int]  # The extent of each label.
    layout: Layout
    problem: Problem  # This describes the operands as they lie.
    key: str  # The problem's name in a tuning file.
    tuned: Tuned | None = None  # The entry that chose the config, if one did.


@dataclass(frozen=True, eq=False)
class Kernel:
    """A planned kernel: its problem, its config, and where each of its arrays lies.

    Its buffers are the left operand, one or two right ones, the graph's inputs, the variant's named operands, the
    graph's outputs and any workspace. With `members`, they are the members' operands, the list of tiles, and their
    results.
    """

    gpu: Gpu
    fused: FusedProduct
    layout: Layout
    operands: tuple[Placement, ...]
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    ports: tuple[Port, ...]  # These serve the tiles that one block sums whole.
    finish_ports: tuple[Port, ...]  # These serve the tiles that the reduction kernel of split-K finishes.
    parts: Parts
    posed: Problem  # This describes the operands as they lie.
    problem: Problem  # This describes the operands as the kernel gets them.
    key: str  # The name of `posed` in a tuning file.
    tuned: Tuned | None  # The entry that chose the config, if one did.
    config: Config
    resources: Resources
    split: Split
    # The variant's `complete` fills in these four.
    members: tuple["Kernel", ...] = ()  # If one launch runs several products, its parameters are arrays of theirs.
    scale_factors: tuple[StoredFactors, ...] = ()  # The scale factors and zero points of A, and then those of each B.
    others: tuple[Placement, ...] = ()  # The named operands that follow the scale factors.
    list_bytes: int = 0  # The workspace in which the device lists the work tiles.
    # If XLA runs the epilogue of a collective kernel: the kernel that writes each product's sums, and the reason.
    summing: "Kernel | None" = None
    unfused: str | None = None

    @property
    def graph(self) -> Graph:
        return self.fused.graph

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
        return list(
            scale_factors.in_parts(
                self.scale_factors, len(self.operands) + len(self.inputs), len(self.operand_parts) - 1
            )
        )

    @property
    def workspace_bytes(self) -> int:
        """The bytes for a list of work tiles or for partial sums. A collective kernel's library has its own answer."""
        return self.list_bytes or workspace_bytes(self.problem, self.config, self.split)
