"""Dequantizes a weight once for a call with many rows, where a kernel would decode it again for each tile of those."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutlass.backends import cost
from jax_cutlass.ir.program import Step
from jax_cutlass.lowering import dispatch
from jax_cutlass.lowering.target import Target
from jax_cutlass.plan.maths import MATHS
from jax_cutlass.plan.quantization import BITS
from jax_cutlass.primitives import versus_xla
from jax_cutlass.primitives.product import Product
from jax_cutlass.variants.quantized.plans import Plan
from jax_cutlass.variants.quantized.variant import Quantized

# Decoding values of so many bits in the kernel adds this share of the multiplications' least time.
_DECODING = {4: 0.2, 8: 0.35}
MAX_COPY_BYTES = 2**30  # A model that was quantized in order to fit must not need much more.
# Earlier, XLA takes a pass to read words as items, and cannot always compile a bitcast of 4 bits.
_HAS_BITCASTS = jax.__version_info__ >= (0, 11, 2)
_REMARK = "the weight is dequantized once, since with so many rows that is faster than decoding it in the kernel"


def gains_by_copy(step: Step, plan: Plan, target: Target) -> bool:
    """Returns whether the planned product is to read a dequantized copy of its weight."""
    spec, variant = step.params["spec"], plan.spec.variant
    if spec.implementation != "auto" or not target.allows_rewrites or dispatch.mesh_of(step, target):
        return False
    if not isinstance(variant, Quantized) or not variant.weights:
        return False
    assert target.gpu
    bits, weights = BITS[variant.weights], plan.right.arrays["values"].aval.size
    if 2 * weights > MAX_COPY_BYTES and not plan.right.encoding.by_hand:  # Code by hand asks for that copy.
        return False
    multiplying = spec.variant.multiplications(spec, dispatch.sizes_of(step))
    multiplying /= versus_xla.peak_rate(MATHS["bfloat16"], target.gpu)
    return bool(_DECODING[bits] * multiplying > cost.copying(weights * (2 + bits / 8) / 2, target.gpu))


def dequantized_once(operands: Sequence[jax.Array], spec: Product) -> tuple[Sequence[jax.Array], Product]:
    """Returns the operands with the numbers that the kernel would decode, and the spec of their plain product.

    The copy is made to wait for the left operand. XLA could otherwise keep it for a gradient, or move it out of a loop,
    and hold all of a model's weights at once.
    """
    assert isinstance(spec.variant, Quantized)
    operands, small = list(operands), -1 if spec.variant.scale_factors else 1
    for index, factors in enumerate(spec.variant.operands, 2):
        # XLA would convert a scale again for each of its values.
        if factors.name == "scales" and operands[index].dtype.itemsize == 1:
            operands[index] = lax.optimization_barrier(operands[index].astype(jnp.bfloat16))
    _, operands[small] = lax.optimization_barrier((operands[0], operands[small]))
    if operands[1].dtype == jnp.float4_e2m1fn and _HAS_BITCASTS:
        operands[1] = _float4_as_floats(operands[1])
    (left, weight, *others), spec = spec.variant.dequantized(operands, spec)
    return [left, _stored_in_words(weight), *others], replace(spec, dequantized=(*spec.dequantized, _REMARK))


def _float4_as_floats(values: jax.Array) -> jax.Array:
    """Converts by integer arithmetic, since XLA's own conversion is too long to keep up with the memory."""
    bits = lax.bitcast_convert_type(values, jnp.uint4).astype(jnp.uint32)
    size, half = bits & 7, np.float32(0.5).view(np.uint32)
    return lax.bitcast_convert_type(
        jnp.where(size < 2, size * half, (size << 22) + half) | (bits & 8) << 28, jnp.float32
    )


def _stored_in_words(weight: jax.Array) -> jax.Array:
    """Returns the weight, which XLA then writes two items at a time.

    Each of its threads writes four items of whatever size, and those of 16 bits reach three quarters of the memory's
    rate.
    """
    if weight.dtype.itemsize != 2 or weight.shape[-1] % 2 or not _HAS_BITCASTS:
        return weight
    pairs = lax.bitcast_convert_type(weight, jnp.uint16).astype(jnp.uint32).reshape(*weight.shape[:-1], -1, 2)
    words = lax.optimization_barrier(pairs[..., 0] | pairs[..., 1] << 16)
    return lax.bitcast_convert_type(words, weight.dtype).reshape(weight.shape)
