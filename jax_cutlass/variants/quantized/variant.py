"""Defines the quantized variant, which may be ragged too. Only lowering makes one, so it has no rules for JAX."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import jax
import jax.numpy as jnp

from jax_cutlass.backends import storage
from jax_cutlass.backends.backend import backend_of
from jax_cutlass.backends.kernel import Kernel
from jax_cutlass.plan.layout import Labels
from jax_cutlass.primitives.product import Product
from jax_cutlass.primitives.variant import DENSE, Variant
from jax_cutlass.variants.quantized import factor_arrays
from jax_cutlass.variants.quantized.kernel import QuantizedKernel
from jax_cutlass.variants.ragged.variant import Ragged


@dataclass(frozen=True)
class Quantized(QuantizedKernel, Variant):
    """The variant of a product whose kernel reads quantized values, with their scale factors and zero points."""

    accumulates_fast = False  # The scale factors of blocks are applied as the sums are promoted.

    def over(self, plain: Variant) -> Variant:
        """Returns the variant of a product that is quantized like this one, and otherwise like `plain`."""
        return QuantizedRagged(**vars(self), **vars(plain)) if isinstance(plain, Ragged) else self

    def plain(self) -> Variant:
        """Returns the variant of the product of the dequantized operands."""
        return DENSE

    def dequantized(self, operands: Sequence[jax.Array], spec: Product) -> tuple[Sequence[jax.Array], Product]:
        count = len(operands) - len(self.scale_factors)
        plain, given = list(operands[:count]), list(zip(self.scale_factors, operands[count:]))
        dtype = jnp.dtype(jnp.bfloat16 if self.left else operands[0].dtype if self.weights else jnp.float32)
        for side, labels in enumerate((spec.lhs, spec.rhs)):
            if side or self.left or not self.weights:
                plain[side] = factor_arrays.applied(plain[side], labels, [x for x in given if x[0].side == side], dtype)
        return plain, replace(spec, variant=self.plain())

    def multiplied_dtypes(self, lhs: str, rhs: str) -> tuple[str, str]:
        lhs = "bfloat16" if self.left else lhs
        return lhs, lhs if self.weights else rhs

    def operand_dtypes(self, lhs: str, rhs: str) -> tuple[str, str]:
        return self.left or lhs, self.weights or rhs

    def why_slower(self, spec: Product, kernel: Kernel, extents: tuple[int, ...]) -> str | None:
        return None

    def xla_is_native(self) -> bool:
        return self.left is not None

    def stored(self, kernel: Kernel, arrays: Sequence[jax.Array], labels: Sequence[Labels]) -> list[jax.Array]:
        arrays, labels, sizes = list(arrays), list(labels), kernel.layout.sizes
        first = len(kernel.operands) + len(kernel.inputs)
        if self.left and not backend_of(kernel.config).reads_microscales:
            scales, _ = arrays.pop(first), labels.pop(first)
            arrays[0] = factor_arrays.applied(
                arrays[0], labels[0], [(self.scale_factors[0], scales)], jnp.dtype(jnp.bfloat16)
            )
        scale_factors = dict(enumerate(kernel.scale_factors, first))
        return [
            factor_arrays.stored(each[0], scale_factors[index], sizes)
            if index in scale_factors
            else storage.stored(*each, sizes)
            for index, each in enumerate(zip(arrays, labels, kernel.operand_placements, strict=True))
        ]

    def can_divide(self, kernel: Kernel, label: int, extent: int) -> bool:
        # A shard must have whole blocks of scale factors, and such blocks as a kernel reads.
        shard = replace(kernel.layout, sizes={**kernel.layout.sizes, label: extent})
        whole = all(extent % dict(factors.blocks).get(label, 1) == 0 for factors in self.scale_factors)
        return whole and self._form_in(shard, kernel.problem.math.dtype) is not None


@dataclass(frozen=True)
class QuantizedRagged(Quantized, Ragged):
    """An M-grouped product with quantized weights. It has the ragged layout, and the operands of both variants."""

    fold = Ragged.fold

    def plain(self) -> Variant:
        return Ragged(**{field.name: getattr(self, field.name) for field in fields(Ragged)})
