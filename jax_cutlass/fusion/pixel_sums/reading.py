"""Tells the arrays of a norm apart: its sums, the small arrays that it broadcasts, and those that are in memory."""

from typing import NamedTuple

from jax_cutlass.epilogue import operations
from jax_cutlass.fusion.idioms.steps import is_typed_whole
from jax_cutlass.fusion.pixel_sums.frames import Shape
from jax_cutlass.fusion.surroundings import Surroundings
from jax_cutlass.ir import views
from jax_cutlass.ir.program import Step, Value
from jax_cutlass.primitives.product import product_p
from jax_cutlass.primitives.region import region_p

REACH = 64  # A search visits at most so many values, which keeps fusion linear in the program.


class Small(NamedTuple):
    """An array that a step broadcasts."""

    source: Value
    shape: Shape  # This is the source's shape, with axes of extent 1 added.
    within: Shape  # It is broadcast to this shape.


def small_of(around: Surroundings, value: Value, shape: Shape) -> Small:
    """Returns the least array of which the value is a broadcast, as an operand of a step with results of this shape."""
    axes = list(range(value.aval.ndim))
    while (step := around.makers.get(value)) and step.name == "broadcast_in_dim" and is_typed_whole(step):
        if (moved := [axes[axis] for axis in step.params["broadcast_dimensions"]]) != sorted(moved):
            break
        value, axes = step.inputs[0], moved
    extents = dict(zip(axes, value.aval.shape))
    return Small(value, tuple(extents.get(axis, 1) for axis in range(len(shape))), shape)


def only_reshapes(step: Step) -> bool:
    """Returns whether the step gives the elements of its operand in the same order."""
    if step.name == "broadcast_in_dim":
        axes = list(step.params["broadcast_dimensions"])
        return axes == sorted(axes) and step.inputs[0].aval.size == step.outputs[0].aval.size
    return step.name == "squeeze" or views.is_reshape(step)


def origin_of(around: Surroundings, value: Value) -> Value:
    """Returns the value of which this one is a reshaped or widened copy."""
    while (step := around.makers.get(value)) and (only_reshapes(step) or operations.widens(step)):
        value = step.inputs[0]
    return value


def is_float_sum(around: Surroundings, step: Step) -> bool:
    """Returns whether the step is a fused sum of floats that float32 holds."""
    if step.name != "reduce_sum" or step not in around.fusible or not is_typed_whole(step):
        return False
    return step.outputs[0].aval.dtype.name in ("float32", "bfloat16", "float16")


def feeds_back(around: Surroundings, total: Step) -> bool:
    """Returns whether work on small arrays leads from a sum to an array as large as its operand.

    That marks a norm's sums: the work on the elements must wait for them, so XLA cannot take them in the same pass.
    """
    size, found = total.inputs[0].aval.size, list(total.outputs)
    for value in found:
        steps = (x for x in around.consumers[value] if x in around.fused and is_typed_whole(x) and not _multiplies(x))
        results = [x for step in steps for x in step.outputs]
        if any(x.aval.size >= size for x in results):
            return True
        # A single number, such as the norm of all gradients, leads everywhere.
        found += [x for x in results if x.aval.size > 1 and x not in found][: REACH - len(found)]
    return False


def is_in_memory(around: Surroundings, value: Value) -> bool:
    """Returns whether the value is an argument, or a product writes or reads it, in this shape or another."""
    if value in around.written or value not in around.makers or _multiplies(around.makers[value]):
        return True
    shapes = [value, *(x.outputs[0] for x in around.consumers[value] if views.is_reshape(x))]
    return any(_multiplies(step) for each in shapes for step in around.consumers[each])


def _multiplies(step: Step) -> bool:
    return step.primitive in (region_p, product_p)
