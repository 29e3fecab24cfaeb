"""Defines the convolution variant: fprop, dgrad or wgrad, each as an implicit GEMM."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.extend.core import primitives

from jax_cutlass.backends.backend import backend_of
from jax_cutlass.backends.kernel import Kernel
from jax_cutlass.epilogue.graph import Graph
from jax_cutlass.ir.program import Step, Value
from jax_cutlass.lowering import accuracy
from jax_cutlass.plan.layout import GROUP, Labels
from jax_cutlass.plan.maths import FLOAT8
from jax_cutlass.primitives import versus_xla
from jax_cutlass.primitives.product import Product
from jax_cutlass.primitives.variant import Variant
from jax_cutlass.variants.conv.implicit_gemm import MAX_AXES
from jax_cutlass.variants.conv.kernel import ConvKernel, implicit_gemm_of
from jax_cutlass.variants.conv.reference import reference
from jax_cutlass.variants.conv.windows import CONVOLUTIONS, FILTER, IMAGE, RESULT

# This bounds the pixels of an array, the entries of a filter for one feature, and any position along an axis.
MAX_COUNT = 2**30
_NARROW_GROUP, _FEW_FEATURES, _FEW_BARE_FEATURES = 64, 16, 32
_SMALL = 2**27  # Under this many multiplications, a kernel's quicker start decides.
# cuDNN often chooses plain multiply-adds for up to so many channels or features in a group, and for a convolution
# of fewer multiplications.
_NARROW, _FEW_MULTIPLICATIONS = 8, 2**26


@dataclass(frozen=True)
class Conv(ConvKernel, Variant):
    """The variant of a product that is a convolution's fprop, dgrad or wgrad."""

    commutes = can_gate = False

    def by_parts(self, spec: Product) -> list[Labels]:
        """Returns the labels of the image, the filter and the result."""
        return self.convolution.by_parts(spec.lhs, spec.rhs, spec.out)

    def extents(self, others: Sequence[Value]) -> dict[int, int]:
        return self.convolution.sizes

    def reference(self, operands: Sequence[jax.Array], spec: Product) -> jax.Array:
        return reference(operands[0], operands[1], spec, self.convolution)

    def as_lax(self, spec: Product) -> tuple[core.Primitive, dict[str, Any]]:
        # A policy sees the forward convolution, with channels last.
        windows, grouping = self.convolution.windows, self.convolution.grouping
        spatial = tuple(range(1, len(windows) + 1))
        image, filter = (0, len(windows) + 1, *spatial), (len(windows) + 1, len(windows), *range(len(windows)))
        return primitives.conv_general_dilated_p, {
            "window_strides": tuple(window.stride for window in windows),
            "padding": tuple(window.forwards.paddings for window in windows),
            "lhs_dilation": tuple(window.image_dilation for window in windows),
            "rhs_dilation": tuple(abs(window.dilation) for window in windows),
            "dimension_numbers": lax.ConvDimensionNumbers(image, filter, image),
            "feature_group_count": grouping.count if grouping else 1,
            "batch_group_count": 1,
        }

    def permuted(self, lhs: int, rhs: int, out: int) -> Variant:
        return Conv(self.convolution.permuted(lhs, rhs, out))

    def describe(self, lhs: str, rhs: str, others: Sequence[str]) -> str:
        return f"{lhs} {CONVOLUTIONS[self.convolution.parts[2]]} {rhs}"

    def why_unsupported(self, spec: Product, sizes: Mapping[int, int], dtype: str) -> str | None:
        windows = self.convolution.windows
        if not 1 <= len(windows) <= MAX_AXES:
            return f"it has {len(windows)} spatial axes, and kernels take 1 to {MAX_AXES}"
        if dtype in FLOAT8:
            return f"it is a convolution, which kernels do not compute in {dtype}"
        if self.convolution.is_wgrad and jnp.dtype(dtype).itemsize == 1:
            return f"it is a filter's gradient, which kernels do not compute in {dtype}"
        image, filter, result = ({*x} for x in self.by_parts(spec))
        images = math.prod(sizes[x] for x in image & result)
        widths = (math.prod(sizes[x] for x in filter & each) for each in (image, result))
        counts = [
            images * math.prod(x.extents[part] + x.image_dilation + x.stride for x in windows)
            for part in (IMAGE, RESULT)
        ]
        counts += [(max(widths) + 64) * math.prod(x.extents[FILTER] for x in windows), *(4 * x.reach for x in windows)]
        return (
            f"it counts to {max(counts)}, which is over the limit of {MAX_COUNT}" if max(counts) > MAX_COUNT else None
        )

    def why_unreduced(self, spec: Product, sizes: Mapping[int, int], labels: Labels) -> str | None:
        convolution = self.convolution.oriented
        if convolution.is_wgrad or convolution.dilates_image:
            return "it reduces a filter's gradient or a transposed convolution"
        filter = (spec.lhs, spec.rhs)[convolution.parts.index(FILTER)]
        columns = {*filter, *([self.convolution.grouping.image_channels] if self.convolution.grouping else [])}
        pixels = {x for x in spec.out if x not in columns and sizes[x] != 1}
        return (
            None
            if pixels.isdisjoint(labels) or pixels <= {*labels}
            else "it reduces only some of a convolution's pixels"
        )

    def why_slower(self, spec: Product, kernel: Kernel, extents: tuple[int, ...]) -> str | None:
        sizes, gemm, problem = kernel.layout.sizes, implicit_gemm_of(kernel.layout), kernel.problem
        bare = versus_xla.is_bare(spec, kernel)
        if problem.math.item_size == 1:  # XLA would write the im2col matrix.
            return None
        image, filter, result = ({*x} for x in self.by_parts(spec))
        widths = (
            math.prod(sizes[x] for x in filter & own - other) for own, other in ((image, result), (result, image))
        )
        if GROUP in sizes and min(widths) < _NARROW_GROUP:
            return (
                "XLA is faster for depthwise convolutions, "
                f"and for others with under {_NARROW_GROUP} channels in a group"
            )
        is_small = problem.m * problem.n * problem.k * problem.k_repeats * problem.batch < _SMALL
        if accuracy.is_raised(spec, problem.math) and not is_small:
            return "a kernel would need full precision to be as accurate as XLA, and then no gain is known"
        if is_small or gemm.packed:
            return None
        if not gemm.is_wgrad and problem.n < (_FEW_BARE_FEATURES if bare else _FEW_FEATURES):
            return f"XLA is faster for a convolution with only {problem.n} features"
        if kernel.gpu.architecture.has_faster_units and problem.math.on_wgmma:
            return (
                f"XLA uses the matrix instructions of sm{kernel.gpu.capability} for large convolutions, "
                "and kernels do not"
            )
        if bare and not backend_of(kernel.config).matches_cublas and problem.math.on_wgmma:
            if kernel.gpu.architecture.has_wgmma:
                return "nothing fuses into it, and XLA is faster than the warp family, which it would need"
            return "nothing fuses into it, and no gain over XLA is known on this GPU" if spec.for_gain else None
        return None

    def xla_is_native(self) -> bool:
        return False  # `why_slower` has its own rule for that.

    def avoids_tensor_cores(self, spec: Product, sizes: Mapping[int, int]) -> bool:
        def extent(labels: set[int]) -> int:
            return math.prod(sizes[label] for label in labels)

        (image, filter, result), grouping = map(set, self.by_parts(spec)), self.convolution.grouping
        widths = extent(filter & image - result), extent(filter & result - image)
        is_narrow = min(grouping.extents if grouping else widths) <= _NARROW
        return is_narrow or extent(filter | result) < _FEW_MULTIPLICATIONS

    def for_kernel(
        self, step: Step, spec: Product, graph: Graph, sizes: Mapping[int, int]
    ) -> tuple[Product, Graph, Mapping[int, int]]:
        # A kernel sees the groups as a batch axis, with a label of its own.
        if (grouping := self.convolution.grouping) is None:
            return spec, graph, sizes
        variant = Conv(replace(self.convolution, grouping=None))
        spec = replace(spec, lhs=grouping.split(spec.lhs), rhs=grouping.split(spec.rhs), variant=variant)
        return spec, graph.relabelled(grouping.split), grouping.split_sizes(sizes)

    def whole_labels(self) -> Collection[int]:
        return self.convolution.labels

    def xla_can_partition(self) -> bool:
        # It aborts on some grouped convolutions, and gives others a wrong filter gradient.
        return self.convolution.grouping is None
