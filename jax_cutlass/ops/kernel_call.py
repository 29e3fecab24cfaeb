"""The primitive for one planned kernel. It exists only while a program is lowered, so it needs no rules."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import mlir

from jax_cutlass.epilogue.graph import Output
from jax_cutlass.epilogue.operations import REDUCTIONS
from jax_cutlass.kernels import hopper
from jax_cutlass.ops.product import vary_alike
from jax_cutlass.plan.layout import PARTS, Labels, Placement
from jax_cutlass.runtime import ffi

kernel_p = core.Primitive("jax_cutlass_kernel")
kernel_p.multiple_results = True

_FINISHES = {"kSum": lax.reduce_sum, "kMax": lax.reduce_max, "kMin": lax.reduce_min}


@kernel_p.def_abstract_eval
def _abstract_eval(*avals: Any, results: Sequence[Any], **_: Any) -> Sequence[Any]:
    return results


def run(
    *operands: jax.Array,
    kernel: hopper.Kernel,
    labels: Sequence[Labels],
    results: Sequence[Any],
    aliases: Sequence[tuple[int, int]],
) -> list[jax.Array]:
    """`labels` are those of the operands, and `results` the types that the outputs are to have."""
    sizes = kernel.layout.sizes
    stored = [_stored(*each, sizes) for each in zip(operands, labels, kernel.operand_placements, strict=True)]
    shapes = [jax.ShapeDtypeStruct(buffer.placement.shape, jnp.dtype(buffer.dtype)) for buffer in kernel.outputs]
    written = ffi.launch(hopper.emit(kernel), hopper.recipe(kernel), vary_alike(*stored), shapes, dict(aliases))
    return [
        _restored(array, output, buffer.placement, sizes).reshape(result.shape)
        for array, output, buffer, result in zip(written, kernel.graph.outputs, kernel.outputs, results)
    ]


def _stored(array: jax.Array, labels: Labels, placement: Placement, sizes: Mapping[int, int]) -> jax.Array:
    """The array as the kernel reads it. Unless the placement says otherwise, no element moves."""
    if placement.rearranged:
        order = [label for label in placement.labels if label in labels]
        array = array.reshape([sizes[label] for label in labels]).transpose([labels.index(x) for x in order])
        shape = [sizes[label] for label in placement.labels]
        array = lax.broadcast_in_dim(array, shape, [placement.labels.index(label) for label in order])
    if not placement.padding:
        return array.reshape(placement.shape)
    *leading, pitch = placement.shape
    array = array.reshape(*leading, pitch - placement.padding)
    return jnp.pad(array, [(0, 0)] * len(leading) + [(0, placement.padding)])


def _restored(array: jax.Array, output: Output, placement: Placement, sizes: Mapping[int, int]) -> jax.Array:
    """The result, from what the kernel wrote."""
    if not (placement.rearranged or output.reduction):
        return array
    parts = {PARTS[role]: extent for role, extent in zip(placement.roles, placement.shape) if role in PARTS}
    array = array.reshape([parts.get(label) or sizes[label] for label in placement.labels])
    if output.reduction:
        axes = [axis for axis, label in enumerate(placement.labels) if label not in output.labels]
        array = _FINISHES[REDUCTIONS[output.reduction]](array, axes).astype(output.dtype)
    order = [label for label in placement.labels if label in output.labels]
    return array.transpose([order.index(label) for label in output.labels])


mlir.register_lowering(kernel_p, mlir.lower_fun(run, multiple_results=True))
