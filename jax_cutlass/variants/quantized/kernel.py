"""Gives a quantized product its layout and tuning key, and decides how its scales and zero points are read."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from jax_cutlass.backends import scale_factors
from jax_cutlass.backends.backend import backend_of
from jax_cutlass.backends.fused_product import FusedProduct
from jax_cutlass.backends.kernel import Kernel
from jax_cutlass.backends.variant import Declarations, KernelVariant
from jax_cutlass.plan.arch import Gpu
from jax_cutlass.plan.config import Config
from jax_cutlass.plan.layout import TMA_ALIGNMENT, Array, Labels, Layout, Placement, fold
from jax_cutlass.plan.maths import STAGE_LINE_BYTES
from jax_cutlass.plan.operand import Operand
from jax_cutlass.plan.problem import Needs, Problem
from jax_cutlass.plan.quantization import BITS, BLOCK_UNIT, TILE_K, WHOLE, BlockScales, Dequant, ScaleFactors

_WIDEST_TILE = 256


@dataclass(frozen=True)
class QuantizedKernel(KernelVariant):
    """The part of the quantized variant that planning, the source and the launch use.

    Its methods add to those of `super()`, which may be the ragged variant.
    """

    weights: str | None  # The dtype of the right operand, if the kernel dequantizes it to that of the left one.
    scale_factors: tuple[ScaleFactors, ...] = ()  # The main loop applies these. The left operand's come first.
    # The dtype of the left operand, if both are microscaled alike. For a kernel that cannot read such operands, XLA
    # first dequantizes the left one to bfloat16.
    left: str | None = None

    @property
    def operands(self) -> tuple[Operand, ...]:
        return super().operands + self.scale_factors

    def of(self, side: int) -> list[ScaleFactors]:
        """Returns the scale factors and zero points of the left (0) or the right (1) operand."""
        return [factors for factors in self.scale_factors if factors.side == side]

    def form(
        self, dtype: str, terms: Labels, columns: Labels, sizes: Mapping[int, int]
    ) -> Dequant | BlockScales | None:
        """Returns how a kernel that multiplies in `dtype` reads the scale factors, or None if it cannot."""
        if self.weights is None:
            left, right = (next((x.block(terms, sizes) for x in self.of(side)), 0) for side in range(2))
            across = next((x.block(columns, sizes) for x in self.of(1)), 1)
            whole_steps = left % STAGE_LINE_BYTES == right % STAGE_LINE_BYTES == 0
            return BlockScales(left, right, 1 if across % 32 else across) if whole_steps else None
        scale_factors = self.of(1)
        names, wide = (
            [factors.name for factors in scale_factors],
            not all(factors.fits(dtype) for factors in scale_factors),
        )
        found = Dequant(self.weights, "scales" in names, "zero_points" in names, wide)
        for by_terms, labels, tile in ((False, terms, TILE_K), (True, columns, _WIDEST_TILE)):
            block = scale_factors[0].block(labels, sizes) if scale_factors else WHOLE
            # Of several labels for columns, the last may turn out to be a gate's two halves.
            if block % (BLOCK_UNIT * (2 if by_terms and len(labels) > 1 else 1)) == 0:
                return found._replace(by_terms=by_terms, block=math.gcd(block, tile) if block % tile else block)
        return None

    def _form_in(self, layout: Layout, dtype: str) -> Dequant | BlockScales | None:
        return self.form(dtype, layout.groups["k"], layout.groups["n"], layout.sizes)

    def fold(
        self, sizes: Mapping[int, int], fused: FusedProduct, arrays: Sequence[Labels], gpu: Gpu, config: Config | None
    ) -> Layout:
        # If the blocks do not fit the layout that copies least, all rows, columns and terms merge into one role each.
        (lhs, rhs, out, *others), pair, gated = arrays, fused.graph.pair, fused.graph.accumulators == 2
        layouts = (fold(sizes, lhs, rhs, out, others, pair, gated, False, True, merges) for merges in (False, True))
        return next(layout for layout in layouts if self._form_in(layout, fused.math.dtype))

    def problem(self, dense: Problem, layout: Layout) -> Problem:
        demands = dense.demands
        form = self._form_in(layout.of_b(demands.interleaved), dense.math.dtype)
        if isinstance(form, Dequant):
            demands = replace(demands, dequant=form, left_values=self.left)
        else:
            demands = replace(demands, block_scales=form)
        return super().problem(replace(dense, demands=demands), layout)

    def place(
        self, problem: Problem, layout: Layout, labels: Labels, free: str, needs: Needs | None
    ) -> tuple[Placement, bool, int]:
        if free == "m" or not problem.demands.dequant:
            return super().place(problem, layout, labels, free, needs)
        # A weight that the kernel dequantizes lies either way, in lines of whole 16-byte chunks.
        array, packing = Array(labels, 1), 8 // BITS[problem.demands.dequant.values]
        roles = layout.place(array).roles
        inner = next((role for role in reversed(roles) if role in ("k", "n")), "k")
        padding = -layout.extent(inner) % (TMA_ALIGNMENT * packing)
        placement = layout.arrange(array, (*(role for role in roles if role != inner), inner), padding)
        return replace(placement, packing=packing), inner == "k", layout.alignment(placement, inner)

    def complete(self, kernel: Kernel) -> Kernel:
        demands, dtype = kernel.problem.demands, kernel.problem.math.dtype
        form, layouts = (
            demands.dequant or demands.block_scales,
            (kernel.layout, kernel.layout.of_b(demands.interleaved)),
        )
        read = (factors for factors in kernel.fused.scale_factors if factors.side or not self.left)
        stored = tuple(scale_factors.place(factors, form, dtype, layouts[factors.side]) for factors in read if form)
        return super().complete(replace(kernel, scale_factors=stored))

    def key_words(self, problem: Problem, layout: Layout, fused: FusedProduct) -> Iterator[str]:
        yield from super().key_words(problem, layout, fused)
        if scales := problem.demands.block_scales:
            yield f"blocks={scales.left},{scales.right}x{scales.columns}"
        if dequant := problem.demands.dequant:
            block = f"{'n' if dequant.by_terms else 'k'}{dequant.block}"
            whole = dequant.block == WHOLE and not dequant.by_terms
            words = {
                "scales": dequant.scaled,
                "zero_points": dequant.shifted,
                "float32": dequant.wide,
                block: not whole,
            }
            yield "weights=" + ",".join([dequant.values, *(word for word, applies in words.items() if applies)])
        if problem.demands.left_values:
            yield f"left={problem.demands.left_values}"

    def declarations(self, kernel: Kernel) -> Declarations:
        found, dequant = super().declarations(kernel), kernel.problem.demands.dequant
        return replace(found, suffix=f"_{dequant.values}{found.suffix}") if dequant else found

    def details(self, kernel: Kernel) -> Iterator[str]:
        if self.left and backend_of(kernel.config).reads_microscales:
            yield f"the tensor cores multiply {self.left} with the scales of its blocks"
        elif dequant := kernel.problem.demands.dequant:
            kinds = {"scales": dequant.scaled, "zero points": dequant.shifted}
            names = " and ".join(name for name, present in kinds.items() if present)
            along, across = ("columns", "term") if dequant.by_terms else ("terms", "column")
            shared = f"each {across}" if dequant.block == WHOLE else f"blocks of {dequant.block} {along}"
            applied = f", with {'float32 ' if dequant.wide else ''}{names} for {shared}" if names else ""
            yield f"decodes {dequant.values} to {kernel.problem.math.dtype} in registers{applied}"
        yield from super().details(kernel)
