"""Estimates whether a dense product's kernel, with every copy and cast that it forces, is faster than XLA.

XLA has two ways to run a product, and takes the faster. It calls cuBLAS between passes of its own, or it generates one
kernel that converts the operands as it loads them and has a small epilogue. Times are in the cost model's cycles. The
constants describe XLA on an H100, by the method in docs/performance.md, and lean towards XLA.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import jax

from jax_cutlass.backends import cost, estimate, heuristic
from jax_cutlass.backends.kernel import Kernel
from jax_cutlass.plan import Demands, Gpu, Problem
from jax_cutlass.plan.layout import TMA_ALIGNMENT
from jax_cutlass.plan.maths import FLOAT8
from jax_cutlass.primitives import versus_xla

if TYPE_CHECKING:
    from jax_cutlass.primitives.product import Product

# `fuse` needs this gain. An explicit operation has its kernel unless that loses by this ratio, and by this many cycles.
LEAST_GAIN, _MOST_LOSS, _SLACK = 1.02, 1.5, 15000
_CLEAR_LOSS = 1.2  # From this ratio on, `explain` states it.
# A generated kernel takes so long to start, has this share of the tensor cores' rate, and this of the memory's.
_START, _GENERATED_RATE, _GENERATED_BANDWIDTH = 5200, 0.4, 0.8
_STREAMING_BANDWIDTH = 0.87  # It has this share where one line of tiles reads the larger operand once.
# Its epilogue has so many instructions at most, unless the product has so few multiplications that it is one loop.
_GENERATED_WORK, _TINY = 4, 2**21
# Either way has this share of the tensor cores' rate if lines do not start at multiples of 16 bytes. So has a generated
# kernel that must transpose items of another size than 16 bits.
_SLOW_RATE = 0.28
_PAIRED_RATE = 0.5  # It has this share if it can still move pairs of 16-bit items, and K needs no padding.
# For so few rows and so many terms XLA splits K, and takes so long to add the parts.
_FEW_ROWS, _MANY_TERMS, _SECOND_KERNEL = 256, 512, 2600
# It streams the weight in one kernel if one tile of this shape holds all rows, and each multiprocessor has such a tile.
_TILE_ROWS, _TILE_COLUMNS = 64, 128
# XLA splits the terms of a smaller weight gradient itself, and is slow to add the parts of so many elements and terms.
_SPLIT_ELEMENTS, _SPLIT_TERMS = 2**19, 4096
_LONG = 2**37  # Over so many multiplications, the kernels' small lead over cuBLAS is a steady one.
_SHORT_SUM_BYTES = 4096  # Ping-pong leads cuBLAS by hiding its stores only while a row of an operand is shorter.
_CACHED_SHARE = 1 / 8  # A pass finds a product's sums in L2 if they take up to this share of it.
_TRANSPOSING = 0.5  # This share of XLA's transposes counts, since it fuses some and moves others out of a loop.
_DECODING = 0.4  # Decoding a weight in the kernel adds at most this share to the time of its multiplications.


class Times(NamedTuple):
    """The estimated times of a product with its epilogue."""

    ours: float
    theirs: float
    casts: float  # The part of `ours` in which operands are converted.
    copies: float  # The time of the copies that XLA may need too.


def why_slower(spec: Product, kernel: Kernel, extents: tuple[int, ...]) -> str | None:
    """Returns why the product is best left to XLA, or None if its untuned kernel is to run."""
    return judge(spec, kernel, times(spec, kernel, extents))


def judge(spec: Product, kernel: Kernel, estimated: Times) -> str | None:
    """Returns why a product or a convolution with these times is best left to XLA, or None if its kernel is to run."""
    ours, theirs, casts, copies = estimated
    needed = 1 if spec.saves_memory else LEAST_GAIN
    if ours * needed <= theirs or not (spec.for_gain or ours - copies > max(theirs * _MOST_LOSS, theirs + _SLACK)):
        return None
    if theirs * _CLEAR_LOSS < ours:
        is_converted = 2 * casts > ours - theirs
        cause = "an operand would be converted first" if is_converted else "a kernel suits its shape or layout badly"
        return f"XLA is estimated to be {ours / theirs:.1f} times as fast, since {cause}"
    return f"{'nothing fuses into it, and ' if versus_xla.is_bare(spec, kernel) else ''}no gain over XLA is expected"


def times(spec: Product, kernel: Kernel, extents: tuple[int, ...]) -> Times:
    """Estimates the time of the untuned kernel, and that of XLA's faster way."""
    rows, columns, terms, batch = extents
    columns *= 2 if kernel.fused.two_weights else 1
    sizes = [batch * terms * extent * kernel.posed.math.item_size for extent in (rows, columns)]
    stored = [size * _ratio(source, kernel) for size, source in zip(sizes, spec.sources)]
    casts = sum(_passing(size + own, kernel.gpu) for size, own, x in zip(sizes, stored, spec.sources) if x)
    demands = Demands(stores=(spec.dtype.itemsize,))
    plain = Problem(rows, columns, terms, batch, math=kernel.posed.math, k_major_b=True, demands=demands)
    if kernel.layout.swapped:
        plain = replace(plain, m=columns, n=rows)
    if plain.math.item_size == 2:  # The tensor cores take these in any order.
        plain = replace(plain, k_major_a=kernel.posed.k_major_a, k_major_b=kernel.posed.k_major_b)
    # Each of a gate's two weights has a cast of its own, where XLA converts them as it joins them.
    second_cast = _passing(0, kernel.gpu) if kernel.fused.two_weights and spec.sources[1] else 0
    ours = casts + second_cast + estimate.cycles(kernel)
    by_library = casts + _merged(plain, spec, kernel)
    theirs = min(by_library, _generated(plain, spec, kernel, sum(stored)))
    if _is_in_place(kernel):  # A cast transposes at no further cost.
        transposed = (
            x for x, must, cast in zip(sizes, versus_xla.splits_batch(spec), spec.sources) if must and not cast
        )
        theirs += _TRANSPOSING * sum(cost.copying(size, kernel.gpu) for size in transposed)
    # XLA may need the same transposed copies, or may choose layouts that spare it them.
    copies = sum(cost.copying(each.size_bytes, kernel.gpu) for each in kernel.operands if each.rearranged)
    copies += cost.copying(sizes[0], kernel.gpu) if kernel.layout.sums_outer else 0  # cuBLAS sums over one axis.
    return Times(ours, theirs, casts + second_cast, copies)


def gains_by_decoding(product: Problem, weights: int, gpu: Gpu) -> bool:
    """Returns whether a kernel that decodes so many quantized weights is faster than XLA with a dequantized copy."""
    # At best XLA dequantizes as it loads, which is no faster than the kernel, or else it writes and reads the copy.
    return _DECODING * _multiplying(product, gpu) <= _passing(weights * product.math.item_size, gpu)


def _is_in_place(kernel: Kernel) -> bool:
    """Returns whether the kernel needs no array padded or rearranged, and writes rows that no later product must pad.

    Only such a kernel is credited with the work that XLA can often hide, since a narrow gain is not worth more memory.
    """
    written = [each.placement for each in kernel.outputs]
    is_aligned = not any(each.pitch("m") % TMA_ALIGNMENT for each in written if "n" in each.roles)
    return is_aligned and not any(each.copied for each in (*kernel.operand_placements, *written))


def _reads_table(kernel: Kernel) -> bool:
    return versus_xla.reads_table(kernel) and _is_in_place(kernel)


def _ratio(source: str | None, kernel: Kernel) -> float:
    """Returns the size of the array that an operand is converted from, as a multiple of the operand's."""
    return jax.dtypes.itemsize_bits(source) / 8 / kernel.posed.math.item_size if source else 1


def _passing(size: float, gpu: Gpu) -> float:
    """Returns the time of an elementwise pass that reads and writes so many bytes in all."""
    return cost.copying(size / 2, gpu)


def _multiplying(problem: Problem, gpu: Gpu) -> float:
    """Returns the time of the problem's multiplications at the GPU's highest rate."""
    return problem.m * problem.n * problem.k * problem.batch / versus_xla.peak_rate(problem.math, gpu)


def _merged(plain: Problem, spec: Product, kernel: Kernel) -> float:
    """Returns the time of cuBLAS and of a pass for the epilogue. Siblings of few rows share the launches of both."""
    alone = _library(plain, kernel) + _epilogue(spec, kernel)
    # XLA does not merge products of one row, and it copies the cotangents of the weight gradients that it merges.
    if spec.share == 1 or not _has_few_rows(plain) or min(plain.m, plain.n) == 1 or _sums_rows(kernel.posed):
        return alone
    wide = round(max(plain.m, plain.n) / spec.share)
    whole = replace(plain, n=wide) if plain.n >= plain.m else replace(plain, m=wide)
    return min(alone, spec.share * (_library(whole, kernel) + _epilogue(spec, kernel)))


def _library(plain: Problem, kernel: Kernel) -> float:
    """Returns the time of cuBLAS, as a multiple of that of our own kernel for the aligned product alone."""
    posed, gpu, kind = kernel.posed, kernel.gpu, plain.math
    cycles, on_wgmma = heuristic.least_cycles(plain, gpu), gpu.architecture.has_wgmma and kind.on_wgmma
    if kind.parts_on_wgmma:  # For complex64 in TF32, it lies between the two families.
        return (1.5 if gpu.architecture.has_wgmma else 0.6) * cycles
    sums_rows, is_large = _sums_rows(posed), plain.m * plain.n >= 2**20
    is_split = plain.batch == 1 and plain.m * plain.n >= _SPLIT_ELEMENTS and plain.k >= _SPLIT_TERMS
    if not on_wgmma:
        cycles *= 0.9  # No kernel of the warp family is known to match it.
    elif sums_rows and kind.unit == "tf32":
        cycles *= 1.6 if is_large else 1.3  # It is slow to transpose both operands.
    elif sums_rows and (is_large or is_split):
        cycles *= 1.05  # XLA merges weight gradients by copying their cotangents side by side.
    elif plain.k * kind.item_size < _SHORT_SUM_BYTES and heuristic.hides_stores(plain, gpu):
        cycles *= 1.05
    elif plain.m * plain.n * plain.k >= _LONG:
        cycles *= 1.03
    elif _has_few_rows(plain) and not _is_one_line_of_tiles(plain, gpu):
        cycles += _SECOND_KERNEL
    if not _is_unaligned(plain, kernel):
        return cycles
    is_paired = kind.item_size == 2 and plain.k % 8 == 0 and not _is_unaligned(plain, kernel, 4)
    return max(cycles, _multiplying(plain, gpu) / (_PAIRED_RATE if is_paired else _SLOW_RATE))


def _is_unaligned(plain: Problem, kernel: Kernel, unit: int = 16) -> bool:
    """Returns whether the tensor cores' operands or result have lines that do not start at multiples of `unit`."""
    posed = kernel.posed
    lines = posed.alignment_a, posed.alignment_b, posed.n // posed.demands.halves * plain.demands.stores[0]
    return plain.math.on_wgmma and any(size % unit for size in lines)


def _has_few_rows(plain: Problem) -> bool:
    return min(plain.m, plain.n) <= _FEW_ROWS and plain.batch == 1 and plain.k >= _MANY_TERMS


def _is_one_line_of_tiles(plain: Problem, gpu: Gpu) -> bool:
    """Returns whether a single row or column of tiles fills the GPU, so that XLA has no need to split K."""
    return min(plain.m, plain.n) <= _TILE_ROWS and max(plain.m, plain.n) >= _TILE_COLUMNS * gpu.multiprocessors


def _sums_columns(plain: Problem, kernel: Kernel) -> bool:
    """Returns whether one vector multiplies a matrix whose many terms lie in different lines."""
    posed = kernel.posed
    return _has_few_rows(plain) and [posed.m, posed.n].count(1) == 1 and not _sums_lines(posed)


def _sums_rows(posed: Problem) -> bool:
    """Returns whether neither operand's terms are adjacent, as in the gradient of a weight."""
    return not (posed.k_major_a or posed.k_major_b)


def _sums_lines(posed: Problem) -> bool:
    """Returns whether a vector multiplies a matrix whose terms are adjacent, in each entry of any batch."""
    return (posed.m == 1 and posed.k_major_b) or (posed.n == 1 and posed.k_major_a)


def _epilogue(spec: Product, kernel: Kernel) -> float:
    """Returns the time of XLA's pass for the epilogue, which is 0 if it needs none."""
    sums = math.prod(kernel.layout.sizes[x] for x in kernel.graph.labels) * spec.dtype.itemsize
    sums *= 2 if kernel.fused.two_weights else 1
    inputs, outputs = versus_xla.epilogue_bytes(kernel)
    is_folded = versus_xla.is_folded(spec, kernel, sums) and not _reads_table(kernel)
    if is_folded or versus_xla.is_bare(spec, kernel):
        return 0
    is_cached = sums <= _CACHED_SHARE * kernel.gpu.architecture.l2_mib * 2**20
    return _passing((0 if is_cached else sums) + inputs + outputs, kernel.gpu)


def _generated(plain: Problem, spec: Product, kernel: Kernel, operand_bytes: float) -> float:
    """Returns the time of a kernel that XLA generates, with a pass for the epilogue if that kernel cannot hold it."""
    demands, gpu = kernel.posed.demands, kernel.gpu
    is_loop = min(plain.m, plain.n, plain.k) == 1 or plain.m * plain.n * plain.k * plain.batch <= _TINY
    is_simple = demands.work <= _GENERATED_WORK and demands.halves == 1 and not demands.reductions
    is_simple = is_simple and len(kernel.outputs) == 1 and not demands.segments
    holds = is_loop or (is_simple and not _reads_table(kernel))
    results = sum(versus_xla.epilogue_bytes(kernel)) if holds else plain.m * plain.n * plain.batch * spec.dtype.itemsize
    if _sums_lines(kernel.posed) and plain.k >= _MANY_TERMS and not any(spec.sources):
        return _START / 2 + cost.moving(operand_bytes + results, gpu)  # A reduction of rows has the memory's full rate.
    if _has_few_rows(plain) and not (plain.m * plain.n * plain.k <= _TINY or any(spec.sources)):
        return math.inf  # It splits K as cuBLAS does, and gains only by converting an operand.
    transposes = plain.math.item_size != 2 and not (kernel.posed.k_major_a and kernel.posed.k_major_b)
    rate = _SLOW_RATE if transposes or _is_unaligned(plain, kernel) else _GENERATED_RATE
    if {*spec.sources} <= {*FLOAT8}:  # XLA multiplies operands that were widened from 8-bit floats as they are stored.
        rate *= 3.5
    is_streamed = plain.batch == 1 and _is_one_line_of_tiles(plain, gpu)
    moving = cost.moving(operand_bytes + results, gpu) / (_STREAMING_BANDWIDTH if is_streamed else _GENERATED_BANDWIDTH)
    start = _START / 2 if is_loop else _START
    if _sums_columns(plain, kernel) and not any(spec.sources):  # One kernel writes all terms, and a second adds them.
        start, moving = start + _SECOND_KERNEL, 3 * moving
    return start + max(moving, _multiplying(plain, gpu) / rate) + (0 if holds else _epilogue(spec, kernel))
