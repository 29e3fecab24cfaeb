"""Defines the primitive that dequantizes an array. Lowering folds it into the product that reads it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad, batching

from jax_cutlass.primitives import rules


@dataclass(frozen=True)
class Encoding:
    """The parameters of a dequantization.

    Its operands are the values, the scales, any zero points and any tensor scale (`factor`), which all have one rank.
    """

    block: tuple[int, ...]  # The size of a block along each axis of the result, which is at most its extent.
    dtype: np.dtype
    shifted: bool = False  # Whether there are zero points.
    small: bool = False  # Whether those are integers in the values' range.
    moderate: bool = False  # Whether float16 holds each value times its scale, without the factor.
    transposed: bool = False  # Whether the values have their last two axes swapped.
    widened: str | None = None  # The 8-bit float that the scales had before they were prepared.
    by_hand: bool = False  # Whether it stands for the user's own steps, which a product must match in accuracy.

    def named(self, operands: Sequence[Any]) -> dict[str, Any]:
        """Returns the primitive's operands by name."""
        return dict(zip(("values", "scales", *["zero_points"] * self.shifted, "factor"), operands))


def repeat_blocks(factors: jax.Array, block: Sequence[int], shape: Sequence[int]) -> jax.Array:
    """Repeats each scale factor or zero point over its block, so that they broadcast to the shape."""
    for axis, (size, extent) in enumerate(zip(block, shape)):
        if factors.shape[axis] not in (1, extent):
            factors = lax.slice_in_dim(jnp.repeat(factors, size, axis), 0, extent, axis=axis)
    return factors


def as_floats(array: jax.Array, dtype: Any) -> jax.Array:
    """Converts to floats. On a GPU, XLA gets that wrong for some int4 arrays if it fuses a transpose (jax 0.11.2)."""
    if array.dtype != jnp.int4:
        return array.astype(dtype)
    unsigned = array.astype(jnp.uint4).astype(dtype)
    return jnp.where(unsigned < 8, unsigned, unsigned - 16)


def dequantized(*operands: jax.Array, encoding: Encoding) -> jax.Array:
    """Dequantizes in plain JAX. The result is computed in float32 or wider, and rounded once."""
    values = operands[0].mT if encoding.transposed else operands[0]
    wide = jnp.float64 if encoding.dtype == np.float64 else jnp.float32

    def compute(values: jax.Array, *scale_factors: jax.Array) -> jax.Array:
        named = encoding.named([values, *scale_factors])
        result = as_floats(values, wide)
        for name, apply in (("zero_points", jnp.subtract), ("scales", jnp.multiply), ("factor", jnp.multiply)):
            if name in named:
                result = apply(result, repeat_blocks(as_floats(named[name], wide), encoding.block, values.shape))
        return result.astype(encoding.dtype)

    if meshes := [sharding.mesh for x in operands if any((sharding := jax.typeof(x).sharding).spec)]:
        with jax.sharding.use_abstract_mesh(meshes[0]):
            return jax.sharding.auto_axes(compute, out_sharding=jax.typeof(values).sharding.spec)(values, *operands[1:])
    return compute(values, *operands[1:])


dequantize_p = rules.composite("jax_cutlass_dequantize", dequantized)


def _jvp(primals: Any, tangents: Any, *, encoding: Encoding) -> tuple[jax.Array, ad.Zero]:
    result = dequantize_p.bind(*primals, encoding=encoding)
    return result, ad.Zero(jax.typeof(result).to_tangent_aval())


def _batch(operands: Any, axes: Any, *, encoding: Encoding) -> tuple[jax.Array, int]:
    values = rules.leading(operands, axes)[0]
    scale_factors = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands[1:], axes[1:])]
    return dequantize_p.bind(values, *scale_factors, encoding=replace(encoding, block=(1, *encoding.block))), 0


dequantize_p.def_impl(jax.jit(dequantized, static_argnames="encoding"))
ad.primitive_jvps[dequantize_p] = _jvp
batching.primitive_batchers[dequantize_p] = _batch
