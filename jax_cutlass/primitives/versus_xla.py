"""Holds what the variants know of the kernels that XLA would run."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import jax.numpy as jnp

from jax_cutlass.backends.kernel import Kernel
from jax_cutlass.plan import Gpu, Math

if TYPE_CHECKING:
    from jax_cutlass.primitives.product import Product

# XLA's pass DotStrengthReduction turns a product with an extent of 1 into multiplications and a sum. Under 8, cuBLAS
# often chooses plain multiply-adds too.
_THIN = 8
# XLA emits a loop where both operands of one batch entry have fewer elements: xla_gpu_gemm_rewrite_size_threshold.
_TINY = 100
_FOLDED_WORK = 8  # A pass that XLA makes anyway takes in an epilogue of so many instructions at no cost.


def avoids_tensor_cores(rows: int, columns: int, terms: int) -> bool:
    """Returns whether a product is so thin or so small that XLA may compute it by plain multiply-adds."""
    return min(rows, columns, terms) < _THIN or (rows + columns) * terms < _TINY


def is_bare(spec: Product, kernel: Kernel) -> bool:
    """Returns whether the kernel's epilogue only rounds the sums to the product's dtype."""
    outputs = [(x.dtype, x.reduction) for x in kernel.graph.outputs]
    return len(kernel.graph.nodes) <= 2 and outputs == [(spec.dtype.name, None)] and not kernel.problem.demands.work


def is_folded(spec: Product, kernel: Kernel, sums: float) -> bool:
    """Returns whether a pass that XLA makes anyway would take in the epilogue, for sums of so many bytes."""
    is_light = kernel.posed.demands.work <= _FOLDED_WORK and epilogue_bytes(kernel)[0] < sums / 2
    return spec.precedes_pass and is_light and not kernel.fused.two_weights


def reads_table(kernel: Kernel) -> bool:
    """Returns whether the epilogue reads a matrix that several entries of a batch share, such as attention's mask.

    XLA's generated product needs it written out for each entry, and each pass that takes it in is slower for that.
    """
    rows, columns = (set(kernel.layout.groups[role]) for role in "mn")
    arrays = ({*each.labels} for each in kernel.graph.inputs)
    return any(own & rows and own & columns and not own.issuperset(kernel.graph.labels) for own in arrays)


def splits_batch(spec: Product) -> list[bool]:
    """Returns whether each operand has other axes between those of its batch, so that XLA must transpose it."""
    batch = {*spec.lhs} & {*spec.rhs} & {*spec.out}
    places = ([axis for axis, label in enumerate(labels) if label in batch] for labels in (spec.lhs, spec.rhs))
    return [bool(axes) and axes[-1] - axes[0] >= len(axes) for axes in places]


def epilogue_bytes(kernel: Kernel) -> tuple[int, ...]:
    """Returns the bytes of the epilogue's inputs, and those of its results, as the caller has them."""
    sizes, graph = kernel.layout.sizes, kernel.graph
    return tuple(
        sum(math.prod(sizes[x] for x in each.labels) * jnp.dtype(each.dtype).itemsize for each in arrays)
        for arrays in (graph.inputs, graph.outputs)
    )


def peak_rate(kind: Math, gpu: Gpu) -> float:
    """Returns the multiplications that the whole GPU can do in a cycle."""
    architecture = gpu.architecture
    rate = 4096 / kind.item_size if architecture.has_wgmma and kind.on_wgmma else architecture.units[kind.unit]
    return rate * gpu.multiprocessors / kind.passes
