"""Takes the sums of a norm from the parts of a concatenation of channels, as a UNet's skip connections make.

The convolution that writes a part can then take its sums, and XLA reads only the other parts.
"""

import functools
from collections.abc import Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutlass.epilogue import operations
from jax_cutlass.fusion.absorbing import is_square
from jax_cutlass.fusion.idioms.steps import emitted, is_typed_whole
from jax_cutlass.fusion.pixel_sums.frames import Frame, Shape, finished
from jax_cutlass.fusion.pixel_sums.reading import feeds_back, is_float_sum, origin_of
from jax_cutlass.fusion.surroundings import Surroundings
from jax_cutlass.ir.program import Program, Step, Value


def with_sums_of_parts(program: Program, frames: Mapping[Value, Frame]) -> Program:
    """Returns the program with such sums taken part by part. `frames` has the results of convolutions' regions."""
    around, steps = Surroundings(program), list[Step]()
    for step in program.steps:
        steps += _split(around, step, frames) or [step]
    return replace(program, steps=steps).pruned()


def _split(around: Surroundings, total: Step, frames: Mapping[Value, Frame]) -> list[Step]:
    """Returns the steps that replace a sum of a concatenation or of its squares, or none if it is to stay."""
    if not is_float_sum(around, total) or total.outputs[0].aval.dtype != jnp.float32:
        return []
    (term,), axes = total.inputs, tuple(total.params["axes"])
    maker = around.makers.get(term)
    squared = maker is not None and is_square(maker) and not operations.refusal(maker)
    joining = around.makers.get(origin_of(around, maker.inputs[0] if maker and squared else term))
    if joining is None or joining.name != "concatenate" or not is_typed_whole(joining):
        return []
    axis, whole = joining.params["dimension"], joining.outputs[0].aval
    own = next((frames[x] for x in joining.inputs if x in frames and frames[x].shape == x.aval.shape), None)
    if own is None or axis in own.pixels | own.images or whole.dtype.name not in operations.NARROW_FLOATS:
        return []
    frame = own._replace(shape=whole.shape)
    covered = frame.covered(term.aval.shape, axes)
    if not frame.pixels <= covered or not feeds_back(around, total):
        return []
    done, steps = frame.summed(frame.images <= covered), list[Step]()

    def summed(*parts: jax.Array) -> jax.Array:
        sums = lax.concatenate(list(map(functools.partial(_sums, done, squared), parts)), axis)
        sums = finished(frame.pieces(term.aval.shape) or (), done, axes, sums)
        return lax.reshape(sums, total.outputs[0].aval.shape)

    emitted(summed, joining.inputs, total, steps)
    return [*steps[:-1], replace(steps[-1], outputs=total.outputs)]


def _sums(axes: Shape, squared: bool, part: jax.Array) -> jax.Array:
    terms = part.astype(jnp.float32)
    return lax.expand_dims(lax.reduce_sum(lax.square(terms) if squared else terms, axes), axes)
