"""Turns a convolution whose windows tile its input, such as a 1×1 one or a patch embedding, into a dot."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax import lax
from jax.sharding import PartitionSpec

from jax_cutlass.epilogue.program import Step, inline, trace

NAME = "conv_general_dilated"


def refusal(operands: Sequence[Any], params: Mapping[str, Any]) -> str | None:
    """Why no dot can stand for a convolution of these types without moving an element."""
    (x, w), numbers = operands, params["dimension_numbers"]
    if params["feature_group_count"] > 1 or params["batch_group_count"] > 1:
        return "it is a grouped convolution"
    # Between XLA's convolutions, another layout would cost a transpose each way.
    if not numbers.lhs_spec == numbers.out_spec == (0, x.ndim - 1, *range(1, x.ndim - 1)):
        return (
            "it is a convolution whose arrays do not have the batch, the window's axes and the channels in that order"
        )
    if not all(isinstance(extent, int) and extent for extent in x.shape[1:] + w.shape):
        return "it is a convolution with an empty or a symbolic extent"
    if params["out_sharding"] is not None or any(x.sharding.spec[1:]) or any(w.sharding.spec):
        return "it is a convolution with an Explicit sharding beyond its batch"
    taps = (w.shape[axis] for axis in numbers.rhs_spec[2:])
    names = "window_strides", "padding", "lhs_dilation", "rhs_dilation"
    for extent, count, stride, padding, spread, dilation in zip(x.shape[1:], taps, *(params[each] for each in names)):
        adjacent = extent == count or (stride == count and extent % count == 0)
        if not adjacent or any(padding) or spread > 1 or (dilation > 1 and count > 1):
            return "it is a convolution whose windows do not tile its input, and kernels have only those that do"
    return None


def as_dot(step: Step) -> list[Step]:
    """The steps that stand for this one. Any but such a convolution stands for itself."""
    if step.name != NAME or refusal([value.aval for value in step.inputs], step.params):
        return [step]
    _, channels, *spatial = step.params["dimension_numbers"].rhs_spec

    def dot(x: jax.Array, w: jax.Array) -> list[jax.Array]:
        shape, summed = [x.shape[0]], {}  # the weight's summed axes, with the input's
        for extent, axis in zip(x.shape[1:], spatial):
            shape.append(extent // w.shape[axis])
            if w.shape[axis] > 1:
                summed[axis] = len(shape)
                shape.append(w.shape[axis])
        summed[channels] = len(shape)
        single = [axis for axis in spatial if axis not in summed]
        numbers = ([*summed.values()], [axis - sum(each < axis for each in single) for axis in summed]), ((), ())
        options = step.params["precision"], step.outputs[0].aval.dtype
        sharding = jax.typeof(x).sharding
        sharding = sharding.update(spec=PartitionSpec(sharding.spec[0])) if sharding.spec[0] else None
        x = lax.reshape(x, (*shape, x.shape[-1]), out_sharding=sharding) if len(summed) > 1 else x
        return [lax.dot_general(x, lax.squeeze(w, single), numbers, *options)]

    steps: list[Step] = []
    inline(trace(dot, [value.aval for value in step.inputs])[0], step.inputs, steps)
    steps[-1].outputs = step.outputs
    return [replace(each, origin=step.origin) for each in steps]
