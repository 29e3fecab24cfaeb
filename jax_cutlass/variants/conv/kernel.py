"""Gives a convolution its layout, tuning key and kernel arguments. Its loader of A differs from a dense one."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

from jax_cutlass.backends import key
from jax_cutlass.backends.backend import backend_of
from jax_cutlass.backends.fused_product import FusedProduct
from jax_cutlass.backends.kernel import Kernel
from jax_cutlass.backends.variant import Arguments, Declarations, KernelVariant
from jax_cutlass.plan.arch import Gpu
from jax_cutlass.plan.config import Config
from jax_cutlass.plan.layout import TMA_ALIGNMENT, Labels, Layout, Placement
from jax_cutlass.plan.limits import MAX_EXTENT
from jax_cutlass.plan.problem import Needs, Problem, ceil_div
from jax_cutlass.runtime.recipe import Argument
from jax_cutlass.variants.conv import arguments
from jax_cutlass.variants.conv.implicit_gemm import ImplicitGemm, lay_out
from jax_cutlass.variants.conv.windows import CONVOLUTIONS, FILTER, IMAGE, RESULT, Convolution


@dataclass(frozen=True)
class _ConvLayout(Layout):
    gemm: ImplicitGemm = field(kw_only=True)


def implicit_gemm_of(layout: Layout) -> ImplicitGemm:
    """Returns how the image is read under a layout that `ConvKernel.fold` made."""
    return cast(_ConvLayout, layout).gemm


@dataclass(frozen=True)
class ConvProblem(Problem):
    """A convolution's fprop or dgrad, as the choice of a config sees it."""

    image: int = 0  # The count of items that one batch entry's A is read from.

    rates = "fprop"

    @property
    def items_of_a(self) -> int:
        return self.image

    def needs(self, config: Config) -> tuple[Needs, Needs]:
        return Needs(k_major=False, aligned=False), super().needs(config)[1]  # `lay_out` has placed the image.


class WgradProblem(ConvProblem):
    """A convolution's wgrad, as the choice of a config sees it."""

    rates = "wgrad"


@dataclass(frozen=True)
class ConvKernel(KernelVariant):
    """The part of the convolution variant that planning, the source and the launch use."""

    convolution: Convolution

    def fold(
        self, sizes: Mapping[int, int], fused: FusedProduct, arrays: Sequence[Labels], gpu: Gpu, config: Config | None
    ) -> Layout:
        wgmma = gpu.architecture.has_wgmma and fused.math.on_wgmma
        may_pack = config is None or backend_of(config).can_gather(config, fused.math)
        layout, gemm = lay_out(sizes, self.convolution, arrays, fused.math, wgmma, may_pack)
        return _ConvLayout(**vars(layout), gemm=gemm)

    def problem(self, dense: Problem, layout: Layout) -> Problem:
        gemm = implicit_gemm_of(layout)
        kind = WgradProblem if gemm.is_wgrad else ConvProblem
        image = ceil_div(math.prod(gemm.image.shape), dense.batch)
        return kind.like(dense, **gemm.extents, demands=replace(dense.demands, im2col=gemm.im2col), image=image)

    def place(
        self, problem: Problem, layout: Layout, labels: Labels, free: str, needs: Needs | None
    ) -> tuple[Placement, bool, int]:
        if free == "m":
            return implicit_gemm_of(layout).image, not implicit_gemm_of(layout).is_wgrad, TMA_ALIGNMENT
        return super().place(problem, layout, labels, free, needs)

    def key_words(self, problem: Problem, layout: Layout, fused: FusedProduct) -> Iterator[str]:
        # The key states only the geometry, since how that folds into a product may change.
        convolution, sizes = self.convolution, layout.sizes
        image, filter, result = convolution.by_parts(fused.lhs, fused.rhs, fused.graph.labels)
        yield f"{CONVOLUTIONS[convolution.parts[2]]} {key.multiplier(fused.math)}"
        kinds = {
            "images": (image, result, filter),
            "channels": (image, filter, result),
            "features": (filter, result, image),
        }
        for name, (first, second, third) in kinds.items():
            yield f"{name}={math.prod(sizes[x] for x in first if x in second and x not in third)}"
        if (batch := math.prod(sizes[x] for x in image if x in filter and x in result)) > 1:
            yield f"batch={batch}"
        for name, part in (("input", IMAGE), ("filter", FILTER), ("output", RESULT)):
            yield f"{name}={'x'.join(str(window.extents[part]) for window in convolution.windows)}"
        steps = zip(*((x.stride, x.dilation, x.image_dilation, x.padding) for x in convolution.windows))
        for (name, usual), values in zip({"stride": 1, "dilation": 1, "spread": 1, "padding": 0}.items(), steps):
            if {*values} != {usual}:
                yield f"{name}={'x'.join(map(str, values))}"
        if filter[-1:] and filter[-1] not in result and {*filter} & {*result}:
            yield "layout=t"

    def declarations(self, kernel: Kernel) -> Declarations:
        gemm = implicit_gemm_of(kernel.layout)
        return Declarations(
            suffix=f"_conv{len(gemm.axes)}d",
            constants={"WindowAxes": len(gemm.axes), "Packed": gemm.packed, "Phased": gemm.phases > 1},
            headers=["backends/common/scattered.cuh"] if gemm.digits else [],
            parameters=["Unfolding<C> unfolding"],
            geometry="&unfolding",
        )

    def arguments(self, kernel: Kernel, dense: Arguments) -> Arguments:
        return dense._replace(operands=[arguments.geometry(implicit_gemm_of(kernel.layout)), *dense.operands])

    def tma_argument_of_a(self, kernel: Kernel, buffer: int) -> Argument | None:
        return arguments.tma_argument(kernel, implicit_gemm_of(kernel.layout), buffer)

    def scatter(self, kernel: Kernel) -> bytes:
        return arguments.scatter(implicit_gemm_of(kernel.layout))

    def counts(self, kernel: Kernel) -> Iterator[tuple[str, int, int]]:
        image, axes = implicit_gemm_of(kernel.layout).image, implicit_gemm_of(kernel.layout).axes
        yield "rows", kernel.problem.m, MAX_EXTENT
        yield "terms in each sum", kernel.problem.terms, MAX_EXTENT
        yield "channels in each pixel", math.prod(image.shape[image.roles.index(str(len(axes) - 1)) + 1 :]), MAX_EXTENT

    def describe_extents(self, kernel: Kernel) -> str:
        extents, phases = super().describe_extents(kernel), kernel.layout.phases
        return f"{extents}, with {phases} phases in place of inserted zeros" if phases > 1 else extents

    def why_copied(self, kernel: Kernel, buffer: int, placement: Placement) -> tuple[str, str] | None:
        if placement.pads:
            return "padded", "the kernel reads several pixels as one line, or cannot skip the zeros between them"
        if placement is implicit_gemm_of(kernel.layout).image and placement.rearranged:
            return "rearranged", "the kernel reads an image with its channels last, and most groups one after another"
        return None
