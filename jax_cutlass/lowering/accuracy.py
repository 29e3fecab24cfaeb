"""Says where XLA multiplies without tensor cores although the precision allows them, so that a kernel must too.

A kernel in TF32 would be a thousand times less accurate than plain JAX there.
"""

from collections.abc import Mapping

from jax import lax

from jax_cutlass.backends import kernels
from jax_cutlass.plan import maths
from jax_cutlass.plan.arch import Architecture
from jax_cutlass.plan.problem import Demands
from jax_cutlass.plan.resources import allocate
from jax_cutlass.primitives import precisions
from jax_cutlass.primitives.product import Product
from jax_cutlass.runtime import environment


def math_of(dtype: str, spec: Product, sizes: Mapping[int, int], architecture: Architecture) -> maths.Math:
    """Returns how a kernel multiplies operands of this dtype, which are not 8-bit floats."""
    quick, full = (maths.math_of(dtype, is_full, architecture) for is_full in (False, True))
    if not allows_tf32(dtype, spec) or environment.tf32_disabled():
        return full
    if spec.precision is lax.DotAlgorithmPreset.TF32_TF32_F32:
        return quick
    if spec.config and isinstance(allocate(spec.config, full, Demands(stores=(full.item_size,)), architecture), str):
        return quick  # The config names a kernel that exists only in TF32.
    # One row needs full precision, so where no precision may depend on the count of rows, all of them get it.
    return full if environment.batch_invariant() or avoids_tensor_cores(spec, sizes) else quick


def allows_tf32(dtype: str, spec: Product) -> bool:
    """Returns whether the product's own precision lets operands of this dtype be rounded to TF32."""
    return dtype in ("float32", "complex64") and not precisions.is_full(spec.precision)


def avoids_tensor_cores(spec: Product, sizes: Mapping[int, int]) -> bool:
    """Returns whether XLA may compute a product of this shape by plain multiply-adds, at any precision."""
    return all(isinstance(each, int) for each in sizes.values()) and spec.variant.avoids_tensor_cores(spec, sizes)


def is_raised(spec: Product, multiplier: maths.Math) -> bool:
    """Returns whether the kernel multiplies at full precision although the product's own precision allows TF32."""
    return allows_tf32(multiplier.dtype, spec) and multiplier.unit != "tf32"


def why_less_accurate(spec: Product, kernel: kernels.Kernel) -> str | None:
    """Returns why XLA's result would be far more accurate than this kernel's, if it would."""
    if kernel.problem.math.unit != "fp8" or precisions.is_fast(spec.precision):
        return None
    if all(output.coarse for output in kernel.graph.outputs) or not avoids_tensor_cores(spec, kernel.layout.sizes):
        return None
    return "XLA sums so thin a product of 8-bit floats exactly, and a wide result would show the tensor cores' error"
