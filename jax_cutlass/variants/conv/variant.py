"""Defines the convolution variant: fprop, dgrad or wgrad, each as an implicit GEMM or on a direct kernel."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.extend.core import primitives

from jax_cutlass.backends import kernels, key
from jax_cutlass.backends.backend import backend_of
from jax_cutlass.backends.instance import Binding
from jax_cutlass.backends.kernel import Draft, FusedProduct, Kernel
from jax_cutlass.backends.variant import Additions
from jax_cutlass.epilogue.graph import Graph
from jax_cutlass.ir.program import Step, Value
from jax_cutlass.lowering import accuracy
from jax_cutlass.plan import Config, Gpu, Labels, Layout, Needs, Placement, Problem, ceil_div
from jax_cutlass.plan.layout import GROUP, TMA_ALIGNMENT
from jax_cutlass.plan.limits import MAX_EXTENT
from jax_cutlass.plan.maths import FLOAT8
from jax_cutlass.plan.problem import OwnPolicies
from jax_cutlass.primitives import gain, versus_xla
from jax_cutlass.primitives.product import Product
from jax_cutlass.primitives.variant import Variant
from jax_cutlass.variants.conv import arguments, timing
from jax_cutlass.variants.conv.direct import choice as direct
from jax_cutlass.variants.conv.direct.backend import Direct
from jax_cutlass.variants.conv.implicit_gemm import MAX_AXES, ConvProblem, batched_images, implicit_gemm_of, lay_out
from jax_cutlass.variants.conv.reference import reference
from jax_cutlass.variants.conv.windows import CONVOLUTIONS, FILTER, IMAGE, RESULT, Convolution, Kinds

# This bounds the pixels of an array, the entries of a filter for one feature, and any position along an axis.
MAX_COUNT = 2**30
# Under this many multiplications the start takes most of the time, so the estimate holds at any precision, on any GPU.
_SMALL = 2**27
# cuDNN often chooses plain multiply-adds for up to so many channels or features in a group, and for a convolution
# of fewer multiplications.
_NARROW, _FEW_MULTIPLICATIONS = 8, 2**26

kernels.register(Direct())


@dataclass(frozen=True)
class Conv(Variant):
    """The variant of a product that is a convolution's fprop, dgrad or wgrad."""

    convolution: Convolution

    commutes = can_gate = False
    policies = OwnPolicies("convolutions", "variants/conv/cuda", ("hopper", "warp", "direct"))

    # Planning, the source and the launch.

    def folds(self, sizes: Mapping[int, int], fused: FusedProduct, gpu: Gpu, config: Config | None) -> list[Layout]:
        wgmma = gpu.architecture.has_wgmma and fused.math.on_wgmma
        may_pack = config is None or backend_of(config).can_gather(config, fused.math)
        return [lay_out(sizes, self.convolution, fused.arrays, fused.math, wgmma, may_pack)]

    def problem(self, dense: Problem, layout: Layout) -> Problem:
        gemm = implicit_gemm_of(layout)
        image = ceil_div(math.prod(gemm.image.shape), dense.batch)
        return ConvProblem.like(dense, **gemm.extents, demands=replace(dense.demands, im2col=gemm.im2col), image=image)

    def own_configs(self, draft: Draft) -> tuple[Sequence[Config], bool]:
        return direct.configs(draft)

    def place(self, draft: Draft, free: str, needs: Needs | None) -> tuple[Placement, bool, int]:
        if free == "m":
            return implicit_gemm_of(draft.layout).image, not self.convolution.is_wgrad, TMA_ALIGNMENT
        return super().place(draft, free, needs)

    def key_words(self, draft: Draft) -> Iterator[str]:
        # The key states only the geometry, since how that folds into a product may change.
        convolution, fused, sizes = self.convolution, draft.fused, draft.layout.sizes
        arrays = fused.lhs, fused.rhs, fused.graph.labels
        images, channels, features, batch = convolution.kinds(*arrays).extents(sizes)
        yield f"{CONVOLUTIONS[convolution.parts[2]]} {key.multiplier(fused.math)}"
        yield f"images={images} channels={channels} features={features}"
        if batch > 1:
            yield f"batch={batch}"
        for name, part in (("input", IMAGE), ("filter", FILTER), ("output", RESULT)):
            yield f"{name}={'x'.join(str(window.extents[part]) for window in convolution.windows)}"
        steps = zip(*((x.stride, x.dilation, x.image_dilation, x.padding) for x in convolution.windows))
        for (name, usual), values in zip({"stride": 1, "dilation": 1, "spread": 1, "padding": 0}.items(), steps):
            if {*values} != {usual}:
                yield f"{name}={'x'.join(map(str, values))}"
        _, filter, result = convolution.by_parts(*arrays)
        if filter[-1:] and filter[-1] not in result and {*filter} & {*result}:
            yield "layout=t"

    def additions(self, kernel: Kernel) -> Additions:
        gemm = implicit_gemm_of(kernel.layout)
        constants = {"SpatialAxes": len(gemm.axes), "PacksTaps": gemm.form.packed, "Phased": gemm.phases > 1}
        pointers = Binding("nullptr, &conv", {"ImplicitGemm<C> conv": arguments.geometry(gemm)})
        image, scatter = arguments.tma_argument(kernel, gemm), arguments.scatter(gemm)
        return Additions(f"_conv{len(gemm.axes)}d", constants, pointers, tma_a=image, scatter=scatter)

    def counts(self, kernel: Kernel) -> Iterator[tuple[str, int, int]]:
        image, axes = implicit_gemm_of(kernel.layout).image, implicit_gemm_of(kernel.layout).axes
        yield "rows", kernel.problem.m, MAX_EXTENT
        yield "terms in each sum", kernel.problem.terms, MAX_EXTENT
        yield "channels in each pixel", math.prod(image.shape[image.roles.index(str(len(axes) - 1)) + 1 :]), MAX_EXTENT

    def describe_extents(self, kernel: Kernel) -> str:
        if kernel.config.family == Direct.name:
            _, *counts = self.convolution.oriented.kinds(*kernel.fused.arrays[:3]).extents(kernel.layout.sizes)
            return "channels={} features={} groups={}".format(*counts)
        extents, phases = super().describe_extents(kernel), kernel.layout.phases
        return f"{extents}, with {phases} phases in place of inserted zeros" if phases > 1 else extents

    def why_copied(self, kernel: Kernel, buffer: int, placement: Placement) -> tuple[str, str]:
        if placement.pads:
            return "padded", "the kernel reads several pixels as one line, or cannot skip the zeros between them"
        if placement is implicit_gemm_of(kernel.layout).image and placement.rearranged:
            return "rearranged", "the kernel reads an image with its channels last, and most groups one after another"
        return super().why_copied(kernel, buffer, placement)

    # The reference, JAX's rules, dispatch and shards.

    def kinds(self, spec: Product) -> Kinds:
        return self.convolution.kinds(spec.lhs, spec.rhs, spec.out)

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

    def may_split(self, label: int) -> bool:
        return False

    def describe(self, lhs: str, rhs: str, others: Sequence[str]) -> str:
        return f"{lhs} {CONVOLUTIONS[self.convolution.parts[2]]} {rhs}"

    def multiplications(self, spec: Product, sizes: Mapping[int, int]) -> Any:
        _, filter, result = self.convolution.by_parts(spec.lhs, spec.rhs, spec.out)
        dilation = math.prod(window.image_dilation for window in self.convolution.windows)
        return math.prod(sizes[label] for label in {*filter, *result}) // dilation

    def converted_dtypes(self, lhs: np.dtype, rhs: np.dtype) -> tuple[np.dtype, np.dtype]:
        return lhs, rhs

    def why_unsupported(self, spec: Product, sizes: Mapping[int, int], dtype: str) -> str | None:
        windows = self.convolution.windows
        if not 1 <= len(windows) <= MAX_AXES:
            return f"it has {len(windows)} spatial axes, and kernels take 1 to {MAX_AXES}"
        if dtype in FLOAT8:
            return f"it is a convolution, which kernels do not compute in {dtype}"
        if self.convolution.is_wgrad and jnp.dtype(dtype).itemsize == 1:
            return f"it is a filter's gradient, which kernels do not compute in {dtype}"
        images, channels, features, shared = self.kinds(spec).extents(sizes)
        pixels = (math.prod(x.extents[part] + x.image_dilation + x.stride for x in windows) for part in (IMAGE, RESULT))
        entries = (max(channels, features) * shared + 64) * math.prod(x.extents[FILTER] for x in windows)
        count = max(images * shared * max(pixels), entries, *(4 * x.reach for x in windows))
        return f"it counts to {count}, which is over the limit of {MAX_COUNT}" if count > MAX_COUNT else None

    def why_unreduced(self, spec: Product, sizes: Mapping[int, int], labels: Labels) -> str | None:
        convolution = self.convolution.oriented
        if convolution.is_wgrad or convolution.dilates_image:
            return "it reduces a filter's gradient or a transposed convolution"
        filter = (spec.lhs, spec.rhs)[convolution.parts.index(FILTER)]
        columns = {*filter, *([self.convolution.grouping.image_channels] if self.convolution.grouping else [])}
        pixels = {x for x in spec.out if x not in columns and sizes[x] != 1}
        grouping = self.convolution.grouping
        if grouping and direct.is_narrow(*grouping.extents) and not pixels <= {*labels}:
            return "a convolution with narrow groups reduces only over all its pixels"
        is_whole = pixels.isdisjoint(labels) or pixels <= {*labels}
        if not is_whole and not convolution.grouping:
            images = batched_images(sizes, convolution, spec.lhs, spec.rhs, spec.out)
            is_whole = bool(images) and pixels - {*images} <= {*labels}
        return None if is_whole else "it reduces only some of a convolution's pixels"

    def why_slower(self, spec: Product, kernel: Kernel, extents: tuple[int, ...]) -> str | None:
        sizes, problem = kernel.layout.sizes, kernel.problem
        if problem.math.item_size == 1:  # XLA would write the im2col matrix.
            return None
        if kernel.config.family == Direct.name:
            return gain.judge(spec, kernel, timing.times_of_direct(spec, kernel, self.convolution))
        _, channels, features, _ = self.kinds(spec).extents(sizes)
        if GROUP in sizes and min(channels, features) == 1:  # cuDNN has kernels for these that no tile describes.
            return "XLA is faster than an implicit GEMM where a group has a single channel or feature"
        if accuracy.is_raised(spec, problem.math) and not _is_small(problem):
            return "a kernel would need full precision to be as accurate as XLA, and then no gain is known"
        is_stem = implicit_gemm_of(kernel.layout).form.packed and GROUP not in sizes
        unknown = None if is_stem else why_unmeasured(spec, kernel)
        return unknown or gain.judge(spec, kernel, timing.times(spec, kernel, self.convolution))

    def xla_is_native(self) -> bool:
        return False  # `why_slower` has its own rule for that.

    def avoids_tensor_cores(self, spec: Product, sizes: Mapping[int, int]) -> bool:
        (_, channels, features, _), grouping = self.kinds(spec).extents(sizes), self.convolution.grouping
        _, filter, result = self.convolution.by_parts(spec.lhs, spec.rhs, spec.out)
        is_narrow = min(grouping.extents if grouping else (channels, features)) <= _NARROW
        return is_narrow or math.prod(sizes[label] for label in {*filter, *result}) < _FEW_MULTIPLICATIONS

    def for_kernel(
        self, step: Step, spec: Product, graph: Graph, sizes: Mapping[int, int]
    ) -> tuple[Product, Graph, Mapping[int, int]]:
        # A kernel sees the groups as a batch axis, with a label of its own.
        if (grouping := self.convolution.grouping) is None:
            return spec, graph, sizes
        variant = Conv(replace(self.convolution, grouping=None))
        spec = replace(spec, lhs=grouping.split(spec.lhs), rhs=grouping.split(spec.rhs), variant=variant)
        return spec, graph.relabelled(grouping.split), grouping.split_sizes(sizes)

    def stored(self, kernel: Kernel, arrays: Sequence[jax.Array], labels: Sequence[Labels]) -> list[jax.Array]:
        """Has a wgrad's padded image wait for its cotangent, if that copy is at least twice as large as the image.

        XLA would write it together with the forward pass's copy, and keep it until then.
        """
        image = self.convolution.parts.index(IMAGE)
        if self.convolution.is_wgrad and kernel.operands[image].size_bytes >= 2 * arrays[image].nbytes:
            arrays = [*lax.optimization_barrier(arrays[:2]), *arrays[2:]]
        return super().stored(kernel, arrays, labels)

    def whole_labels(self) -> Collection[int]:
        return self.convolution.labels

    def xla_can_partition(self) -> bool:
        # It aborts on some grouped convolutions, and gives others a wrong filter gradient.
        return self.convolution.grouping is None


def _is_small(problem: Problem) -> bool:
    return problem.m * problem.n * problem.terms * problem.batch < _SMALL


def why_unmeasured(spec: Product, kernel: Kernel) -> str | None:
    """Returns why a large convolution stays with XLA on a GPU that the estimate was not fitted to, if it does."""
    architecture = kernel.gpu.architecture
    if architecture.has_wgmma or not kernel.problem.math.on_wgmma or _is_small(kernel.problem):
        return None
    if architecture.has_faster_units:
        return (
            f"XLA uses the matrix instructions of sm{kernel.gpu.capability} for large convolutions, and kernels do not"
        )
    if spec.for_gain and versus_xla.is_bare(spec, kernel) and not backend_of(kernel.config).matches_cublas:
        return "nothing fuses into it, and no gain over XLA is known on this GPU"
    return None
