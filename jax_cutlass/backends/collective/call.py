"""Gives a collective kernel its arrays as CUTLASS reads them, and calls its library."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutlass.backends.collective.launch import problem_of
from jax_cutlass.backends.collective.planning import padded_shape
from jax_cutlass.backends.kernel import Kernel
from jax_cutlass.backends.scale_factors import SCALE_ROWS, SCALE_TERMS, StoredFactors, swizzled_shape
from jax_cutlass.plan.quantization import MICROSCALED
from jax_cutlass.runtime import libraries
from jax_cutlass.runtime.compiler import Source


def launch(
    kernel: Kernel, source: Source, stored: Sequence[jax.Array], aliases: Mapping[int, int], steady: bool
) -> jax.Array:
    """Calls the library on arrays that have the shapes of their placements, and returns its result likewise."""
    (result,), count = kernel.outputs, len(stored) - len(kernel.scale_factors)
    operands = [_padded(x, padded_shape(kernel, each)) for x, each in zip(stored[:count], kernel.operand_placements)]
    operands += [swizzled(x, factors, kernel.problem.batch) for x, factors in zip(stored[count:], kernel.scale_factors)]
    problem = problem_of(kernel)
    results = [jax.ShapeDtypeStruct(padded_shape(kernel, result.placement), jnp.dtype(result.dtype))]
    if size := libraries.workspace_bytes(source, problem):
        results.append(jax.ShapeDtypeStruct((size,), jnp.uint8))
    written, *_ = libraries.launch(source, problem, operands, results, aliases, steady)
    return lax.slice(written, [0] * written.ndim, result.placement.shape)


def swizzled(scales: jax.Array, factors: StoredFactors, batch: int) -> jax.Array:
    """Returns the bytes of scales [batch, lines, blocks], in the order of CUTLASS's Sm1xxBlockScaledConfig."""
    bits, (_, bands, steps, *_) = _bytes(scales, factors.blocks["k"]), swizzled_shape(factors, batch)
    bits = _padded(jnp.broadcast_to(bits, (batch, *bits.shape[-2:])), (batch, bands * SCALE_ROWS, steps * SCALE_TERMS))
    return bits.reshape(batch, bands, SCALE_ROWS // 32, 32, steps, SCALE_TERMS).transpose(0, 1, 4, 3, 2, 5)


def _bytes(scales: jax.Array, block: int) -> jax.Array:
    """Returns the bytes of the scales in their format's own dtype, from which `prepare` may have widened them."""
    if block == MICROSCALED["float4_e2m1fn"].block:
        bits = lax.bitcast_convert_type(scales.astype(jnp.float8_e4m3fn), jnp.uint8)
        # Tensor cores ignore the sign, so a negative scale becomes NaN.
        return jnp.where(bits > 0x80, 0x7F, bits & 0x7F)
    if scales.dtype == jnp.bfloat16:  # The least scale is subnormal in bfloat16, and might not convert.
        return (lax.bitcast_convert_type(scales, jnp.uint16) >> 7).astype(jnp.uint8)
    return lax.bitcast_convert_type(scales, jnp.uint8)


def _padded(array: jax.Array, shape: Sequence[int]) -> jax.Array:
    if array.shape == tuple(shape):
        return array
    return lax.pad(array, jnp.zeros((), array.dtype), [(0, new - old, 0) for old, new in zip(array.shape, shape)])
