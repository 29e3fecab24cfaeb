"""The protocol of a variant of the product: dense, ragged, a convolution, or another folder of variants/.

Every method has the dense product's behaviour, so a variant overrides only what differs, and `DENSE` overrides nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.extend import core
from jax.extend.core import primitives

from jax_cutlass.backends import storage
from jax_cutlass.backends.kernel import Kernel
from jax_cutlass.backends.variant import KernelVariant
from jax_cutlass.epilogue.graph import Graph
from jax_cutlass.ir.program import Step, Value
from jax_cutlass.ir.views import Axes
from jax_cutlass.plan.limits import MAX_EXTENT
from jax_cutlass.plan.operand import Labels
from jax_cutlass.primitives import gain, references, versus_xla

if TYPE_CHECKING:
    from jax_cutlass.primitives.product import Product

# Given a label, this returns where one device's part of it starts, and its extent. It starts at the int 0 if undivided.
Share = Callable[[int], tuple[Any, int]]
# Given a count of rows and one of groups, this returns a size for each group, and how many rows come ahead of them all.
DrawSizes = Callable[[int, int], tuple[jax.Array, int]]


@dataclass(frozen=True)
class Variant(KernelVariant):
    """Adds a reference, JAX's rules, the reasons of dispatch and a sharding rule to `KernelVariant`."""

    commutes = True  # Whether the left and the right operand may change places.
    can_gate = True  # Whether one kernel can compute both halves of a gate.
    accumulates_fast = True  # Whether sums of 8-bit floats may stay in the tensor cores, if the precision allows.

    # The product in plain JAX.

    def extents(self, others: Sequence[Value]) -> dict[int, int]:
        """Returns the extents of the labels that the two operands may not show. `others` are the named operands."""
        return {}

    def dequantized(self, operands: Sequence[jax.Array], spec: Product) -> tuple[Sequence[jax.Array], Product]:
        """Returns the operands as plain numbers, and the spec of the product of those."""
        return operands, spec

    def reference(self, operands: Sequence[jax.Array], spec: Product) -> jax.Array:
        """Computes the product of decoded operands with JAX's own operations."""
        if spec.commuted:  # The order decides which transposes XLA makes.
            return references.dot_general(operands[1], operands[0], spec.commute())
        return references.dot_general(operands[0], operands[1], spec)

    def lean_reference(self, operands: Sequence[jax.Array], spec: Product) -> jax.Array:
        """Computes the same in little memory, however slowly. The tuner checks kernels against this."""
        return references.reference(*operands, spec=spec)

    def for_tuning(self, arrays: list[jax.Array], sizes: Mapping[int, int], draw: DrawSizes) -> list[jax.Array]:
        """Returns the tuner's random arrays, with values that suit the named operands. `draw` gives group sizes."""
        return arrays

    def operand_error(self) -> float:
        """Returns the relative error that an operand may have because the kernel computes it, or 0 if it has none."""
        return 0.0

    def as_lax(self, spec: Product) -> tuple[core.Primitive, dict[str, Any]]:
        """Returns the primitive of JAX, and its parameters, as which a checkpoint policy sees the product."""
        return primitives.dot_general_p, {"dimension_numbers": references.dimension_numbers(spec)}

    # The rules for transposing and batching.

    def gradient_order(self, side: int) -> tuple[int, int, int]:
        """Returns the positions, among lhs, rhs and out, of the arrays of the product for one operand's gradient."""
        return (0, 2, 1) if side else (2, 1, 0)

    def permuted(self, lhs: int, rhs: int, out: int) -> Variant:
        """Returns the variant of the product whose arrays are those at these positions."""
        return self

    def batched(self, operands: Sequence[Any], axes: Sequence[Any], label: int) -> tuple[Variant, Any, Any]:
        """Returns the variant, the operands and their mapped axes under `vmap`. `label` is that of the new axis."""
        return self, operands, axes

    def may_split(self, label: int) -> bool:
        """Returns whether the axis with this label of the result may be reshaped into several, in every array."""
        return True

    # Dispatch.

    def describe(self, lhs: str, rhs: str, others: Sequence[str]) -> str:
        """Returns the product as messages show it, given the types of its operands."""
        return f"{lhs} @ {rhs}"

    def multiplications(self, spec: Product, sizes: Mapping[int, int]) -> Any:
        """Returns how many multiplications the product takes. The count is symbolic if an extent is."""
        return math.prod(sizes[label] for label in {*spec.lhs, *spec.rhs})

    def converted_dtypes(self, lhs: np.dtype, rhs: np.dtype) -> tuple[np.dtype, np.dtype]:
        """Returns the dtypes to which lowering converts the operands, so that they get a kernel."""
        is_mixed = {lhs.name, rhs.name} in ({"float32", "bfloat16"}, {"float32", "float16"})
        return (np.dtype("float32"),) * 2 if is_mixed else (lhs, rhs)

    def multiplied_dtypes(self, lhs: str, rhs: str) -> tuple[str, str]:
        """Returns the dtypes that a kernel multiplies, given those of the operands."""
        return lhs, rhs

    def operand_dtypes(self, lhs: str, rhs: str) -> tuple[str, str]:
        """Returns the dtypes of the operands, given those that a kernel multiplies."""
        return lhs, rhs

    def why_unsupported(self, spec: Product, sizes: Mapping[int, int], dtype: str) -> str | None:
        """Returns why no kernel can run the product at these extents and in this dtype, if none can."""
        largest = max(spec.extents(sizes))
        return f"an extent of {largest} is over the limit of {MAX_EXTENT}" if largest > MAX_EXTENT else None

    def why_unreduced(self, spec: Product, sizes: Mapping[int, int], labels: Labels) -> str | None:
        """Returns why a kernel cannot reduce its epilogue's values over these labels, if it cannot."""
        return None

    def why_slower(self, spec: Product, kernel: Kernel, extents: tuple[int, ...]) -> str | None:
        """Returns why XLA is taken to be faster than this untuned kernel, if it is. `extents` are `spec.extents`."""
        return gain.why_slower(spec, kernel, extents)

    def xla_is_native(self) -> bool:
        """Returns whether XLA runs such a product on the GPU's newest matrix instructions."""
        return True

    def avoids_tensor_cores(self, spec: Product, sizes: Mapping[int, int]) -> bool:
        """Returns whether XLA may compute the product at these extents by plain multiply-adds."""
        return versus_xla.avoids_tensor_cores(*spec.extents(sizes)[:3])

    # The call of a kernel.

    def for_kernel(
        self, step: Step, spec: Product, graph: Graph, sizes: Mapping[int, int]
    ) -> tuple[Product, Graph, Mapping[int, int]]:
        """Returns the spec, the epilogue and the extents in a kernel's labels, which leave out axes of extent 1.

        The labels of the given spec's two operands already do.
        """
        return spec, graph, sizes

    def epilogue_input(self, step: Step, makers: Mapping[Value, Step], value: Value, axes: Axes) -> tuple[Value, Axes]:
        """Returns the array that the kernel's epilogue reads for a value, and its labels. It may be a smaller one."""
        return value, axes

    def expanded_inputs(
        self, graph: Graph, inputs: Sequence[jax.Array], operands: Sequence[jax.Array], shape: Sequence[int]
    ) -> tuple[Graph, Sequence[jax.Array]]:
        """Undoes `epilogue_input`, so that XLA can run the epilogue on sums of this shape."""
        return graph, inputs

    def stored(self, kernel: Kernel, arrays: Sequence[jax.Array], labels: Sequence[Labels]) -> list[jax.Array]:
        """Returns the arrays of a call as the kernel reads them."""
        placed = zip(arrays, labels, kernel.operand_placements, strict=True)
        return [storage.stored(*each, kernel.layout.sizes) for each in placed]

    # The sharding rule.

    def whole_labels(self) -> Collection[int]:
        """Returns the labels that no mesh may divide."""
        return ()

    def can_divide(self, kernel: Kernel, label: int, extent: int) -> bool:
        """Returns whether a kernel can run a shard in which the label has this extent."""
        return True

    def whole_in_epilogue(self) -> Collection[int]:
        """Returns the labels along which each device gets all of the epilogue's arrays."""
        return ()

    def resized(self, sizes: Mapping[int, int]) -> Variant:
        """Returns the variant of a shard in which some labels have these extents."""
        return self

    def on_shard(self, kernel: Kernel, arrays: Sequence[jax.Array], share: Share) -> Sequence[jax.Array]:
        """Returns one device's arrays of a call, with the named operands adjusted to its part of the product."""
        return arrays

    def xla_can_partition(self) -> bool:
        """Returns whether XLA's own partitioner can be trusted with the reference."""
        return True


DENSE = Variant()
