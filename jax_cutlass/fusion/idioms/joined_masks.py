"""Joins masks before they are broadcast, so that an epilogue reads a small one in place of a full-size copy.

`jax.nn.dot_product_attention` starts from a mask of ones with the logits' shape, and takes its `and` with each other
mask. XLA computes that inside each reader, but would have to write it out for a kernel.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutlass.fusion.absorbing import upstream
from jax_cutlass.fusion.idioms.steps import emitted, epilogue_values, is_local
from jax_cutlass.ir import views
from jax_cutlass.ir.program import Program, Step, Value

_LOGIC: dict[str, Callable[..., jax.Array]] = {"and": lax.bitwise_and, "or": lax.bitwise_or, "not": lax.bitwise_not}
_Source = tuple[Value, views.Axes]  # Each axis of the array is labelled with its position in the mask that repeats it.


def with_masks_joined_before_broadcasts(program: Program) -> Program:
    """Returns the program with the logic that leads to an epilogue's mask applied to as few elements as it can be."""
    makers = program.makers()
    logic = {step for step in program.steps if _is_logic(step)}
    if not logic:
        return program
    read = (x for value in epilogue_values(program) for x in makers[value].inputs)
    leading = upstream(read, makers, lambda step: step in logic or views.is_view(step))
    masks = {step.outputs[0] for step in logic & leading}

    def narrowed(step: Step, steps: list[Step]) -> Sequence[Value] | None:
        if masks.isdisjoint(step.outputs):
            return None
        shape, sources = step.outputs[0].aval.shape, [_source(x, makers) for x in step.inputs]
        varying = {axis for _, axes in sources for axis in views.labels_of(axes)}
        if math.prod(shape[axis] for axis in varying) == math.prod(shape):
            return None
        own: list[Step] = []
        joined = functools.partial(_joined, step.name, [axes for _, axes in sources], shape)
        (result,) = emitted(joined, [source for source, _ in sources], step, own)
        steps += [replace(x, outputs=step.outputs) if result in x.outputs else x for x in own]
        makers.update({x: each for each in steps[-len(own) :] for x in each.outputs})
        return step.outputs

    return program.substituted(narrowed).pruned()


def _is_logic(step: Step) -> bool:
    return step.name in _LOGIC and is_local(step) and step.outputs[0].aval.dtype == jnp.bool_


def _source(value: Value, makers: Mapping[Value, Step]) -> _Source:
    """Returns the array of which the value is a broadcast or a transpose."""
    axes = views.label(value, range(value.aval.ndim))
    while (step := makers.get(value)) and step.name in ("broadcast_in_dim", "transpose") and is_local(step):
        value, axes = step.inputs[0], views.backward(step, axes)
    return value, axes


def _joined(name: str, axes: Sequence[views.Axes], shape: tuple[int, ...], *arrays: jax.Array) -> jax.Array:
    """Applies the operation to arrays with these axes, and broadcasts its result to the shape."""

    def aligned(array: jax.Array, labels: Sequence[int]) -> jax.Array:
        array = lax.reshape(array, [shape[axis] for axis in labels])
        array = lax.transpose(array, [labels.index(axis) for axis in sorted(labels)])
        return lax.expand_dims(array, [axis for axis in range(len(shape)) if axis not in labels])

    return jnp.broadcast_to(_LOGIC[name](*map(aligned, arrays, map(views.labels_of, axes))), shape)
