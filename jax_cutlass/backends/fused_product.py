"""Defines the fused product, which is what a kernel is planned for."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from jax_cutlass.epilogue.graph import Graph
from jax_cutlass.plan.maths import Math
from jax_cutlass.plan.operand import RIGHT, Labels, Operand
from jax_cutlass.plan.quantization import ScaleFactors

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
