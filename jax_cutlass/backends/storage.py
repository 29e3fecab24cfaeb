"""Brings arrays into the placements that a kernel reads, and its results back out of theirs."""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutlass.backends.ports import Parts
from jax_cutlass.epilogue import states
from jax_cutlass.epilogue.graph import Output
from jax_cutlass.epilogue.operations import REDUCTIONS, STATES
from jax_cutlass.plan import Labels, Layout, Placement
from jax_cutlass.plan.layout import PARTS, Pad

_FINISHES = {"kSum": lax.reduce_sum, "kMax": lax.reduce_max, "kMin": lax.reduce_min}
# XLA divides only more parts than these between blocks, and is slow at them. So up to so many teams add a share each.
_SLOW_COUNTS, _MAX_TEAMS = range(1024, 4097), 64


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


def all_restored(
    arrays: Sequence[jax.Array],
    outputs: Sequence[Output],
    placements: Sequence[Placement],
    layout: Layout,
    parts: Parts,
) -> list[jax.Array]:
    """Returns a kernel's results. Sums of columns whose parts lie alike are finished together, in one launch."""
    arrays, placements, alike = list(arrays), list(placements), defaultdict[Placement, list[int]](list)
    for index, (output, placement) in enumerate(zip(outputs, placements)):
        is_of_columns = [x for x in placement.labels if x in PARTS.values()] == [PARTS["m"]]
        if is_of_columns and output.reduction == "reduce_sum" and output.dtype == "float32":
            alike[placement].append(index)
    for placement, indices in ((x, each) for x, each in alike.items() if len(each) > 1):
        count, *others = placement.shape
        teams = max(x for x in range(1, _MAX_TEAMS + 1) if count % x == 0) if count in _SLOW_COUNTS else 1
        sums = _summed([arrays[x].reshape(teams, -1, *others) for x in indices], 1)
        for index, each in zip(indices, sums if teams == 1 else (x[None] for x in _summed(sums, 0))):
            arrays[index], placements[index] = each, replace(placement, shape=each.shape)
    return [restored(*each, layout, parts) for each in zip(arrays, outputs, placements)]


def _summed(arrays: Sequence[jax.Array], axis: int) -> Sequence[jax.Array]:
    zeros = [np.float32(0)] * len(arrays)
    return lax.reduce(list(arrays), zeros, lambda xs, ys: list(map(lax.add, xs, ys)), [axis])


def restored(array: jax.Array, output: Output, placement: Placement, layout: Layout, parts: Parts) -> jax.Array:
    """Returns the result, given what the kernel wrote. XLA combines the partial results of a reduction."""
    if not (placement.rearranged or output.reduction):
        return array
    counts = {PARTS[role]: extent for role, extent in zip(placement.roles, placement.shape) if role in PARTS}
    array = array.reshape([counts.get(label) or layout.sizes[label] for label in placement.labels])
    axes = [axis for axis, label in enumerate(placement.labels) if label not in output.labels]
    if output.reduction in STATES:
        sizes = {PARTS[role]: parts.sizes(role, layout.extent(role)) for role in PARTS if PARTS[role] in counts}
        array = _merged(output.reduction, array, axes, [sizes.get(label, np.ones(1)) for label in placement.labels])
    elif output.reduction:
        array = _FINISHES[REDUCTIONS[output.reduction]](array, axes).astype(output.dtype)
    order = [label for label in placement.labels if label in output.labels]
    return array.transpose([order.index(label) for label in output.labels])


def _merged(name: str, array: jax.Array, axes: Sequence[int], sizes: Sequence[np.ndarray]) -> jax.Array:
    """Merges the states along these axes. Each axis has the sizes of the parts that it counts, or else just a 1."""
    counts = functools.reduce(np.multiply.outer, sizes, np.ones(())).astype(np.float32)
    count = math.prod(int(np.broadcast_to(sizes[axis], array.shape[axis]).sum()) for axis in axes)
    total, greatest = (functools.partial(x, axis=tuple(axes), keepdims=True) for x in (jnp.sum, jnp.max))
    first = array[tuple(slice(1 if axis in axes else None) for axis in range(array.ndim))]
    return lax.squeeze(states.merged(name, array, counts, count, total, greatest, lax.real(first)), axes)
