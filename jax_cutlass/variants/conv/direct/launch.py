"""Traces the call of a direct kernel, and has XLA merge what its blocks have summed."""

import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutlass.epilogue import states
from jax_cutlass.epilogue.operations import EXPONENTIALS, MOMENTS
from jax_cutlass.runtime import ffi
from jax_cutlass.runtime.compiler import Source
from jax_cutlass.variants.conv.direct.source import DirectKernel, recipe
from jax_cutlass.variants.conv.windows import RESULT


def launch(
    kernel: DirectKernel, source: Source, arrays: Sequence[jax.Array], aliases: Mapping[int, int], steady: bool
) -> list[jax.Array]:
    types = [jax.ShapeDtypeStruct(shape, jnp.dtype(dtype)) for shape, dtype in kernel.written]
    written, problem = ffi.launch(source, recipe(kernel), arrays, types, aliases, steady), kernel.grid.tile.problem
    if problem.is_wgrad:
        return [lax.reduce_sum(written[0], [0])]
    return [
        _merged(output.reduction, array, own.placement.shape, problem.count(RESULT)) if output.reduction else array
        for output, own, array in zip(kernel.graph.outputs, kernel.outputs, written)
    ]


def _merged(name: str, parts: jax.Array, shape: tuple[int, ...], elements: int) -> jax.Array:
    """Returns a reduction of that shape, given the floats of each part's state for each feature."""
    parts = parts.reshape(-1, math.prod(shape), parts.shape[-1])
    first, *others = jnp.unstack(parts, axis=-1)
    if name not in (EXPONENTIALS, MOMENTS):
        return getattr(lax, name)(first, [0]).reshape(shape)
    total, greatest = (lambda x: x.sum(0, keepdims=True)), (lambda x: x.max(0, keepdims=True))
    means, second, counts = (first + others[0], *others[1:]) if name == MOMENTS else (first, others[0], None)
    found = states.merged(name, lax.complex(means, second), counts, elements // parts.shape[1], total, greatest, means[:1])
    return found.reshape(shape)
