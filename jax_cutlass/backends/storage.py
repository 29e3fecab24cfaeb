"""Brings arrays into the placements that a kernel reads, and its results back out of theirs."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutlass.epilogue.graph import Output
from jax_cutlass.epilogue.operations import REDUCTIONS
from jax_cutlass.plan import Labels, Placement
from jax_cutlass.plan.layout import PARTS, Pad

_FINISHES = {"kSum": lax.reduce_sum, "kMax": lax.reduce_max, "kMin": lax.reduce_min}


def stored(array: jax.Array, labels: Labels, placement: Placement, sizes: Mapping[int, int]) -> jax.Array:
    """Returns the array as the kernel reads it. Unless the placement says otherwise, no element moves."""
    if placement.rearranged or placement.pads:
        order = [label for label in placement.labels if label in labels]
        array = array.reshape([sizes[label] for label in labels]).transpose([labels.index(x) for x in order])
        shape = [sizes[label] for label in placement.labels]
        array = lax.broadcast_in_dim(array, shape, [placement.labels.index(label) for label in order])
    if placement.pads:
        pads = [next((pad for pad in placement.pads if pad.label == x), Pad(x)) for x in placement.labels]
        array = lax.rev(array, [axis for axis, pad in enumerate(pads) if pad.reverses])
        array = lax.pad(array, jnp.zeros((), array.dtype), [(pad.low, pad.high, pad.interior) for pad in pads])
    if not placement.padding:
        return array.reshape(placement.shape)
    *leading, pitch = placement.shape
    array = array.reshape(*leading, pitch - placement.padding)
    return jnp.pad(array, [(0, 0)] * len(leading) + [(0, placement.padding)])


def restored(array: jax.Array, output: Output, placement: Placement, sizes: Mapping[int, int]) -> jax.Array:
    """Returns the result, given what the kernel wrote. XLA combines the partial results of a reduction."""
    if not (placement.rearranged or output.reduction):
        return array
    parts = {PARTS[role]: extent for role, extent in zip(placement.roles, placement.shape) if role in PARTS}
    array = array.reshape([parts.get(label) or sizes[label] for label in placement.labels])
    if output.reduction:
        axes = [axis for axis, label in enumerate(placement.labels) if label not in output.labels]
        array = _FINISHES[REDUCTIONS[output.reduction]](array, axes).astype(output.dtype)
    order = [label for label in placement.labels if label in output.labels]
    return array.transpose([order.index(label) for label in output.labels])
