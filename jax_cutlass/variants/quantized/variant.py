"""Defines the quantized variant, which may be ragged too. Only lowering makes one, so it has no rules for JAX."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutlass.backends import scale_factors, storage
from jax_cutlass.backends.kernel import Draft, FusedProduct, Kernel
from jax_cutlass.backends.variant import Additions
from jax_cutlass.plan import Config, Gpu, Labels, Layout, Needs, Placement, Problem
from jax_cutlass.plan.layout import TMA_ALIGNMENT, Array, ending_in, fold
from jax_cutlass.plan.maths import STAGE_LINE_BYTES
from jax_cutlass.plan.operand import RIGHT, Operand
from jax_cutlass.plan.quantization import BITS, BLOCK_UNIT, TILE_K, WHOLE, BlockScales, Dequant, ScaleFactors
from jax_cutlass.primitives.product import Product
from jax_cutlass.primitives.variant import DENSE, Variant
from jax_cutlass.variants.quantized.dequantize import Encoding, as_floats, dequantized
from jax_cutlass.variants.ragged import groups
from jax_cutlass.variants.ragged.variant import Ragged

_WIDEST_TILE = 256


@dataclass(frozen=True)
class Quantized(Variant):
    """The variant of a product whose kernel reads quantized values, with their scale factors and zero points.

    Its methods add to those of `super()`, which may be the ragged variant.
    """

    weights: str | None  # The dtype of the right operand, if the kernel dequantizes it to that of the left one.
    scale_factors: tuple[ScaleFactors, ...] = ()  # The main loop applies these. The left operand's come first.
    # The dtype of the left operand, if both are microscaled alike. For a kernel that cannot read such operands, XLA
    # first dequantizes the left one to bfloat16.
    left: str | None = None

    accumulates_fast = False  # The scale factors of blocks are applied as the sums are promoted.

    # Planning, the source and the launch.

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
            across = next((x.block(columns, sizes) for x in self.of(RIGHT)), 1)
            whole_steps = left % STAGE_LINE_BYTES == right % STAGE_LINE_BYTES == 0
            return BlockScales(left, right, 1 if across % 32 else across) if whole_steps else None
        given = self.of(RIGHT)
        names, wide = [factors.name for factors in given], not all(factors.fits(dtype) for factors in given)
        found = Dequant(self.weights, "scales" in names, "zero_points" in names, wide)
        for by_terms, labels, tile in ((False, terms, TILE_K), (True, columns, _WIDEST_TILE)):
            block = given[0].block(labels, sizes) if given else WHOLE
            # Of several labels for columns, the last may turn out to be a gate's two halves.
            if block % (BLOCK_UNIT * (2 if by_terms and len(labels) > 1 else 1)) == 0:
                return found._replace(by_terms=by_terms, block=math.gcd(block, tile) if block % tile else block)
        return None

    def _form_in(self, layout: Layout, dtype: str) -> Dequant | BlockScales | None:
        return self.form(dtype, layout.groups["k"], layout.groups["n"], layout.sizes)

    def folds(self, sizes: Mapping[int, int], fused: FusedProduct, gpu: Gpu, config: Config | None) -> list[Layout]:
        # If the blocks do not fit the layout that copies least, all rows, columns and terms merge into one role each.
        arrays, pair = fused.arrays, fused.graph.pair
        layouts = (fold(sizes, arrays, pair, may_swap=False, one_sum=True, merges=merges) for merges in (False, True))
        return [next(layout for layout in layouts if self._form_in(layout, fused.math.dtype))]

    def problem(self, dense: Problem, layout: Layout) -> Problem:
        demands = dense.demands
        form = self._form_in(layout.of_b(demands.interleaved), dense.math.dtype)
        if isinstance(form, Dequant):
            demands = replace(demands, dequant=form, left_values=self.left)
        else:
            demands = replace(demands, block_scales=form)
        return super().problem(replace(dense, demands=demands), layout)

    def place(self, draft: Draft, free: str, needs: Needs | None) -> tuple[Placement, bool, int]:
        if free == "m" or not draft.posed.demands.dequant:
            return super().place(draft, free, needs)
        # A weight that the kernel dequantizes lies either way, in lines of whole 16-byte chunks.
        (layout, labels), packing = draft.operand(free), 8 // BITS[draft.posed.demands.dequant.values]
        roles = layout.roles_of(labels)
        inner = next((role for role in reversed(roles) if role in ("k", "n")), "k")
        padding = -layout.extent(inner) % (TMA_ALIGNMENT * packing)
        placement = layout.arrange(Array(labels, 1), ending_in(roles, inner), padding)
        return replace(placement, packing=packing), inner == "k", layout.alignment(placement, inner)

    def complete(self, kernel: Kernel) -> Kernel:
        demands, dtype = kernel.problem.demands, kernel.problem.math.dtype
        form = demands.dequant or demands.block_scales
        layouts = kernel.layout, kernel.layout_b
        read = (factors for factors in kernel.fused.scale_factors if factors.side or not self.left)
        stored = tuple(scale_factors.place(factors, form, dtype, layouts[factors.side]) for factors in read if form)
        return super().complete(replace(kernel, scale_factors=stored))

    def key_words(self, draft: Draft) -> Iterator[str]:
        demands = draft.posed.demands
        yield from super().key_words(draft)
        if scales := demands.block_scales:
            yield f"blocks={scales.left},{scales.right}x{scales.columns}"
        if dequant := demands.dequant:
            block = f"{'n' if dequant.by_terms else 'k'}{dequant.block}"
            words = {"scales": dequant.scaled, "zero_points": dequant.shifted, "float32": dequant.wide}
            words[block] = dequant.by_terms or dequant.block != WHOLE
            yield "weights=" + ",".join([dequant.values, *(word for word, applies in words.items() if applies)])
        if demands.left_values:
            yield f"left={demands.left_values}"

    def additions(self, kernel: Kernel) -> Additions:
        found, dequant = super().additions(kernel), kernel.problem.demands.dequant
        return replace(found, suffix=f"_{dequant.values}{found.suffix}") if dequant else found

    def copied_buffers(self, kernel: Kernel, types: Sequence[str]) -> Iterator[str]:
        if kernel.dequantizes_left:
            yield "the left operand is dequantized, since only collective kernels read two block-scaled operands"
            scales = len(kernel.operands) + len(kernel.inputs)
            types = [*types[:scales], *types[scales + 1 :]]
        yield from super().copied_buffers(kernel, types)

    def details(self, kernel: Kernel) -> Iterator[str]:
        if self.left and not kernel.dequantizes_left:
            yield f"the tensor cores multiply {self.left} with the scales of its blocks"
        elif dequant := kernel.problem.demands.dequant:
            kinds = {"scales": dequant.scaled, "zero points": dequant.shifted}
            names = " and ".join(name for name, present in kinds.items() if present)
            along, across = ("columns", "term") if dequant.by_terms else ("terms", "column")
            shared = f"each {across}" if dequant.block == WHOLE else f"blocks of {dequant.block} {along}"
            applied = f", with {'float32 ' if dequant.wide else ''}{names} for {shared}" if names else ""
            yield f"decodes {dequant.values} to {kernel.problem.math.dtype} in registers{applied}"
        yield from super().details(kernel)

    # The reference, JAX's rules, dispatch and shards.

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
                plain[side] = _applied(plain[side], labels, [x for x in given if x[0].side == side], dtype)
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
        if kernel.dequantizes_left:
            scales, _ = (self.scale_factors[0], arrays.pop(first)), labels.pop(first)
            arrays[0] = _applied(arrays[0], labels[0], [scales], jnp.dtype(jnp.bfloat16))
        forms = dict(enumerate(kernel.scale_factors, first))
        return [
            _stored(each[0], forms[index], sizes) if index in forms else storage.stored(*each, sizes)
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

    folds = Ragged.folds

    def plain(self) -> Variant:
        return self.ragged_part()


def _stored(array: jax.Array, form: scale_factors.StoredFactors, sizes: Mapping[int, int]) -> jax.Array:
    """Returns the scale factors or zero points in the dtype and the layout in which the kernel reads them."""
    own, placement = [label for label, _ in form.factors.blocks], form.placement
    counts = dict(zip(own, array.shape))
    array = as_floats(array, form.dtype).transpose([own.index(label) for label in placement.labels])
    array = array.reshape([math.prod(counts.get(x, 1) for x in form.groups[role]) for role in placement.roles])
    for axis, role in enumerate(placement.roles):
        if not np.array_equal(sources := form.sources(role, sizes), np.arange(array.shape[axis])):
            array = jnp.take(array, sources, axis, mode="clip")
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, placement.padding)])


def _applied(
    values: jax.Array, labels: Labels, given: Sequence[tuple[ScaleFactors, jax.Array]], dtype: np.dtype
) -> jax.Array:
    """Returns the numbers that an operand's values and its scale factors stand for."""
    arrays = {factors.name: _aligned(factors, array, labels) for factors, array in given}
    blocks = dict(given[0][0].blocks) if given else {}
    encoding = Encoding(tuple(blocks.get(label, 1) for label in labels), dtype, shifted="zero_points" in arrays)
    scales = arrays.get("scales", jnp.ones([1] * values.ndim, jnp.float32))
    return dequantized(values, scales, *[arrays["zero_points"]] if encoding.shifted else [], encoding=encoding)


def _aligned(factors: ScaleFactors, array: jax.Array, labels: Labels) -> jax.Array:
    """Gives scale factors the axes of their operand. A shard's operand drops its axes of extent 1."""
    own = [label for label, _ in factors.blocks]
    array = array.squeeze([axis for axis, label in enumerate(own) if label not in labels])
    return groups.aligned(array, [label for label in own if label in labels], labels)
