"""Estimates the two times that decide whether a convolution gets its kernel.

The cost model is fitted to rank one problem's configs. Against XLA its level counts too, so this module adds what
timings of whole convolutions on an H100 have shown. Times are in the cost model's cycles.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

import jax

from jax_cutlass.backends import cost, estimate
from jax_cutlass.backends.backend import backend_of
from jax_cutlass.backends.kernel import Kernel
from jax_cutlass.plan import ceil_div
from jax_cutlass.plan.layout import GROUP, TMA_ALIGNMENT
from jax_cutlass.plan.maths import round_up
from jax_cutlass.primitives.gain import Times
from jax_cutlass.primitives.product import Product
from jax_cutlass.variants.conv import cudnn
from jax_cutlass.variants.conv.axes import Axis
from jax_cutlass.variants.conv.direct import choice as direct
from jax_cutlass.variants.conv.implicit_gemm import ConvProblem, ImplicitGemm, implicit_gemm_of
from jax_cutlass.variants.conv.windows import Convolution

# Where TMA loads the image, an fprop or a dgrad takes this share of the cost model's time, and a wgrad that.
_FPROP, _WGRAD = 0.92, 0.85
# A tile of few columns is bound by TMA's im2col mode, which takes so long to fill the pipeline, so long for each line,
# and so much longer for a line that has left L2 since the previous tap.
_FILL, _LINE, _MISSED_LINE = 7000, 4.5, 3.6
_ZEROS = 1.4  # A phase that meets no tap stores its tiles in this multiple of their time in memory.
_SHORT_ROW = 9  # A multiprocessor takes so long for each row of under 16 bytes that its threads store themselves.
_L2_PROMOTION = 256  # The launcher's tensor maps have L2 fetch this many bytes around each line that it lacks.
_GROUPED = 1.3  # Groups take so many times longer, since their short lines lie far apart.


def times(spec: Product, kernel: Kernel, convolution: Convolution) -> Times:
    """Estimates the time of the untuned kernel with the passes around it, and that of XLA."""
    theirs = cudnn.cycles(spec, convolution, kernel.layout.sizes, kernel.problem.math, kernel.gpu)
    return _compared(spec, kernel, _cycles(kernel, convolution), theirs, spec, convolution)


def times_of_direct(spec: Product, kernel: Kernel, convolution: Convolution) -> Times:
    """Estimates the same for a direct kernel."""
    theirs = direct.cudnn_cycles(kernel)
    return _compared(spec, kernel, estimate.cycles(kernel), theirs, spec, convolution)


def times_as_product(
    plain: Product,
    kernel: Kernel,
    passes: Sequence[float],
    spec: Product,
    convolution: Convolution,
    sizes: Mapping[int, int],
) -> Times:
    """Estimates the same for the kernel of a plain product that stands for the convolution with `spec` and `sizes`.

    XLA makes passes around that product, which read and write these counts of bytes.
    """
    gpu, problem = kernel.gpu, kernel.problem
    ours = estimate.cycles(kernel) + sum(cost.copying(size / 2, gpu) for size in passes)
    theirs = cudnn.cycles(spec, convolution, sizes, problem.math, gpu)
    return _compared(plain, kernel, ours, theirs * problem.demands.halves, spec, convolution)


def _compared(
    own: Product, kernel: Kernel, ours: float, theirs: float, spec: Product, convolution: Convolution
) -> Times:
    """Adds the epilogue, the casts and the copies to the times of a kernel with the spec `own`, and of cuDNN."""
    placements = (*kernel.operands, *(each.placement for each in kernel.outputs))
    theirs += cudnn.epilogue_cycles(own, kernel, convolution)
    copies = sum(cost.copying(each.size_bytes, kernel.gpu) for each in placements if each.rearranged)
    image, _, result = convolution.by_parts(spec.lhs, spec.rhs, spec.out)
    if not convolution.labels.isdisjoint((*image[-1:], *result[-1:])):  # cuDNN needs its channels last too.
        theirs, copies = theirs + copies, 0
    casts = _casts(own, kernel)  # cuDNN converts no operand either, so a cast is never the cause of a loss.
    return Times(ours + casts, theirs + casts, 0, copies)


def _casts(spec: Product, kernel: Kernel) -> float:
    """Returns the time of the passes that convert the operands."""
    total = 0.0
    for labels, source in zip((spec.lhs, spec.rhs), spec.sources):
        if source:
            item_sizes = kernel.problem.math.item_size + jax.dtypes.itemsize_bits(source) / 8
            total += cost.copying(math.prod(kernel.layout.sizes[x] for x in labels) * item_sizes / 2, kernel.gpu)
    return total


def _cycles(kernel: Kernel, convolution: Convolution) -> float:
    """Returns the time of the kernel, and of the copies and reductions that XLA makes for it."""
    problem, gemm, gpu = cast(ConvProblem, kernel.problem), implicit_gemm_of(kernel.layout), kernel.gpu
    passes = estimate.cycles(kernel) - cost.cycles(problem, kernel.config, gpu, kernel.resources)
    # A stride that is longer than the filter skips part of the image, or leaves some of a dgrad's phases without taps.
    by_tma = backend_of(kernel.config).uses_tma and not gemm.form.packed
    read = math.prod(_share_fetched(axis, _L2_PROMOTION if by_tma else 0) for axis in gemm.axes)
    live = math.prod(sum(x.taps > 0 for x in axis.phases) / len(axis.phases) for axis in gemm.axes) or 1
    working = replace(problem, batch=max(1, round(problem.batch * live)), image=int(problem.image * read / live))
    own = cost.cycles(working, kernel.config, gpu, kernel.resources)
    if by_tma:
        if not convolution.is_wgrad:
            own = max(own * _FPROP, _loading(kernel, gemm))
        elif not gemm.form.merge:
            own *= _WGRAD
    rows, size, demands = problem.m * problem.batch, problem.math.item_size, problem.demands
    own += _ZEROS * cost.moving((1 - live) * rows * round_up(problem.n, kernel.resources.shape.columns) * size, gpu)
    if demands.direct_loads + demands.direct_stores and problem.n * size < TMA_ALIGNMENT and not convolution.is_wgrad:
        own += rows * _SHORT_ROW / gpu.multiprocessors
    return (own + passes) * (_GROUPED if GROUP in gemm.sizes else 1)


def _share_fetched(axis: Axis, unit: int) -> float:
    """Returns the share of an axis that comes from memory, if no fetch has fewer than `unit` bytes."""
    taps = max(phase.taps for phase in axis.phases)
    return min(1, max(taps, unit / axis.pitch if axis.pitch else 0) / axis.stride)


def _loading(kernel: Kernel, gemm: ImplicitGemm) -> float:
    """Returns the time in which TMA brings the image's lines to the busiest multiprocessor of an fprop or a dgrad."""
    problem, shape, gpu = kernel.problem, kernel.resources.shape, kernel.gpu
    whole, parts = kernel.split.waves(kernel.resources.wave(gpu))
    steps = whole * ceil_div(problem.steps, kernel.config.cluster_k) + parts * kernel.split.part_steps(problem.steps)
    taps = math.prod(sum(x.taps for x in axis.phases) / len(axis.phases) for axis in gemm.axes)  # A phase's mean.
    lines = steps * kernel.resources.resident * taps / problem.k_repeats * shape.rows / shape.cluster_columns
    # A tile reads all of its pixels' channels for one tap before the next, so L2 must hold those of a whole wave.
    pixels = gpu.multiprocessors * shape.rows / ceil_div(problem.n, shape.columns)
    held = min(gemm.image.size_bytes, pixels * gemm.axes[0].stride * gemm.axes[0].pitch)
    missed = min(1, held / (gpu.architecture.l2_mib * 2**20)) if problem.k_repeats > 1 else 0
    return _FILL + lines * (_LINE + missed * _MISSED_LINE)
