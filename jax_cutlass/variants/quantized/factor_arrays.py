"""Arranges scale factors and zero points as a kernel reads them, or applies them for the reference."""

import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutlass.backends.scale_factors import StoredFactors
from jax_cutlass.plan.layout import Labels
from jax_cutlass.plan.quantization import ScaleFactors
from jax_cutlass.variants.quantized.dequantize import Encoding, as_floats, dequantized
from jax_cutlass.variants.ragged import groups


def stored(array: jax.Array, form: StoredFactors, sizes: Mapping[int, int]) -> jax.Array:
    """Returns the scale factors or zero points in the dtype and the layout in which the kernel reads them."""
    own, placement = [label for label, _ in form.factors.blocks], form.placement
    counts = dict(zip(own, array.shape))
    array = as_floats(array, form.dtype).transpose([own.index(label) for label in placement.labels])
    array = array.reshape([math.prod(counts.get(x, 1) for x in form.groups[role]) for role in placement.roles])
    for axis, role in enumerate(placement.roles):
        if not np.array_equal(sources := form.sources(role, sizes), np.arange(array.shape[axis])):
            array = jnp.take(array, sources, axis, mode="clip")
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, placement.padding)])


def applied(
    values: jax.Array, labels: Labels, scale_factors: Sequence[tuple[ScaleFactors, jax.Array]], dtype: np.dtype
) -> jax.Array:
    """Returns the numbers that an operand's values and its scale factors stand for."""
    arrays = {factors.name: _aligned(factors, array, labels) for factors, array in scale_factors}
    blocks = dict(scale_factors[0][0].blocks) if scale_factors else {}
    encoding = Encoding(tuple(blocks.get(label, 1) for label in labels), dtype, shifted="zero_points" in arrays)
    scales = arrays.get("scales", jnp.ones([1] * values.ndim, jnp.float32))
    return dequantized(values, scales, *[arrays["zero_points"]] if encoding.shifted else [], encoding=encoding)


def _aligned(factors: ScaleFactors, array: jax.Array, labels: Labels) -> jax.Array:
    """Gives scale factors the axes of their operand. A shard's operand drops its axes of extent 1."""
    own = [label for label, _ in factors.blocks]
    array = array.squeeze([axis for axis, label in enumerate(own) if label not in labels])
    return groups.aligned(array, [label for label in own if label in labels], labels)
