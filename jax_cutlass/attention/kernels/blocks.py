"""Reduces a mask to a table of its blocks. XLA does that in one pass, and never writes the mask."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutlass.attention import reference
from jax_cutlass.attention.kernels.functions import mask_of
from jax_cutlass.attention.kernels.tiling import GRANULE, TILE_ROWS
from jax_cutlass.attention.spec import KEY, QUERY, Arrays, Attention
from jax_cutlass.plan.layout import Labels

_KEPT, _MASKED = 1, 2  # These are as in Mask of scheduler.cuh.
_CLEARANCE = 50  # This is as in forward.cuh.


def table(spec: Attention, arrays: Arrays) -> tuple[jax.Array, Labels]:
    """Returns an entry for each granule of queries and keys, along the labels that the mask depends on."""
    (program, read), (labels, inputs) = mask_of(spec.score), reference.score_inputs(spec, arrays)
    kept, own = reference.mapped(lambda *x: program(*x)[0], [labels[i] for i in read], [inputs[i] for i in read])
    bits = jnp.where(kept, jnp.uint8(_KEPT), jnp.uint8(_MASKED))
    axes = [axis for axis, label in enumerate(own) if label in (QUERY, KEY)]  # These are the last ones.
    bits = (
        jnp.pad(bits, [(0, -n % GRANULE if axis in axes else 0) for axis, n in enumerate(bits.shape)]) if axes else bits
    )
    first = bits.ndim - len(axes)
    bits = bits.reshape(*bits.shape[:first], *(x for n in bits.shape[first:] for x in (n // GRANULE, GRANULE)))
    return lax.reduce_or(bits, range(first + 1, bits.ndim, 2)), own


def dense_granules(maximum: jax.Array, fill: float) -> jax.Array:
    """Returns a flag for each granule of queries, which is set if the skipped blocks can matter to one of its rows."""
    rows = maximum <= jnp.float32(fill) + _CLEARANCE
    rows = jnp.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, -rows.shape[-1] % TILE_ROWS)])
    return rows.reshape(*rows.shape[:-1], -1, GRANULE).any(-1).astype(jnp.uint32)
