"""Brings the sums that `vmap` leaves in the derivative of a model for one image into the forms of a batched model.

Such a model adds an axis of extent 1 around each convolution, whose derivative sums over that axis. And it sums a
parameter's gradient over the images first, and over the pixels afterwards.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from jax import lax

from jax_cutlass.fusion.idioms.steps import emitted, is_fused, is_product, is_typed_whole, lineage
from jax_cutlass.fusion.pixel_sums.frames import Frame, Shape
from jax_cutlass.fusion.pixel_sums.reading import is_float_sum
from jax_cutlass.fusion.surroundings import Surroundings
from jax_cutlass.ir import views
from jax_cutlass.ir.program import Program, Step, Value
from jax_cutlass.variants.conv.variant import Conv


def without_idle_sums(program: Program) -> Program:
    """Returns the program with a reshape for each sum of single elements after a convolution. It has no regions yet."""
    convolutions = {x for x in program.steps if is_product(x) and isinstance(x.params["spec"].variant, Conv)}
    products = lineage(program) if convolutions else {}
    idle = {x.outputs[0] for x in program.steps if _is_idle(x) and products.get(x.inputs[0]) in convolutions}

    def reshaped(step: Step, steps: list[Step]) -> Sequence[Value] | None:
        if idle.isdisjoint(step.outputs):
            return None
        return emitted(lambda x: lax.reshape(x, step.outputs[0].aval.shape), step.inputs, step, steps)

    return program.substituted(reshaped) if idle else program


def _is_idle(step: Step) -> bool:
    is_sum = step.name == "reduce_sum" and is_fused(step) and is_typed_whole(step)
    return is_sum and step.inputs[0].aval.size == step.outputs[0].aval.size


def with_merged_sums(program: Program, frames: Mapping[Shape, Frame]) -> Program:
    """Returns the program with one sum in place of each chain that begins in a frame, and goes on over its pixels."""
    around, merged = Surroundings(program), dict[Step, list[Step]]()
    for first in (x for x in program.steps if is_float_sum(around, x) and x.inputs[0].aval.shape in frames):
        frame = frames[first.inputs[0].aval.shape]
        if frame.pixels.isdisjoint(first.params["axes"]) and (found := _chain(around, first, frame)):
            (last, axes), steps = found, list[Step]()
            (total,) = emitted(lambda x, axes=axes: lax.reduce_sum(x, axes), first.inputs, first, steps)
            emitted(lambda x, last=last: lax.reshape(x, last.outputs[0].aval.shape), [total], last, steps)
            merged[last] = [*steps[:-1], replace(steps[-1], outputs=last.outputs)]
    return replace(program, steps=[x for step in program.steps for x in merged.get(step, [step])]).pruned()


def _chain(around: Surroundings, step: Step, frame: Frame) -> tuple[Step, Shape] | None:
    """Follows the only readers of a sum up to the one that ends the pixels. Returns that, and all the summed axes."""
    axes = views.label(step.inputs[0], range(len(frame.shape)))
    while True:
        if is_float_sum(around, step):
            axes = tuple(x for position, x in enumerate(axes) if position not in step.params["axes"])
        elif views.is_reshape(step) and views.is_view(step):
            axes = views.forward(step, axes) or ()
        else:
            return None
        if frame.pixels.isdisjoint(axes):
            return step, tuple(axis for axis in range(len(frame.shape)) if axis not in axes)
        if around.uses(step.outputs[0]) != 1 or step.outputs[0] in around.returned:
            return None
        (step,) = around.consumers[step.outputs[0]]
