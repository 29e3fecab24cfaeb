"""Takes the factors that all pixels share out of a norm's sums.

The derivative of `(x - mean) * scale` sums `g` for the bias, and `-(g * scale)` for the mean. The second is a multiple
of the first, but XLA computes it in a pass of its own, and a kernel would hold a second set of partial sums.
"""

import functools
from collections.abc import Collection, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutlass.epilogue import operations
from jax_cutlass.fusion.idioms.steps import emitted, is_typed_whole
from jax_cutlass.fusion.pixel_sums.frames import Frame, Shape
from jax_cutlass.fusion.pixel_sums.reading import Small, feeds_back, is_float_sum, small_of
from jax_cutlass.fusion.surroundings import Surroundings
from jax_cutlass.ir.program import Program, Step


def with_factors_outside(program: Program, frames: Collection[Frame]) -> Program:
    """Returns the program with each such sum over the pixels of one of the frames scaled after it is taken."""
    around, steps = Surroundings(program), list[Step]()
    for step in program.steps:
        steps += _factored(around, step, frames) or [step]
    return replace(program, steps=steps).pruned()


def _factored(around: Surroundings, total: Step, frames: Collection[Frame]) -> list[Step]:
    """Returns the steps that replace a sum, or none if it is to stay."""
    if not is_float_sum(around, total) or total.outputs[0].aval.dtype != jnp.float32:
        return []
    (term,), axes = total.inputs, tuple(total.params["axes"])
    shape, inner, sign, factors = term.aval.shape, axes, 1, list[Small]()

    def has_pixels(summed: Sequence[int]) -> bool:
        return any(frame.pixels <= frame.covered(shape, summed) for frame in frames)

    if not has_pixels(axes):
        return []
    while (step := around.makers.get(term)) in around.elementwise and is_typed_whole(step):
        if step.name == "neg":
            term, sign = step.inputs[0], -sign
            continue
        if step.name != "mul" or operations.refusal(step):
            break
        smalls = {x: small_of(around, x, shape) for x in step.inputs}
        factor, rest = sorted(step.inputs, key=lambda x: smalls[x].source.aval.size)
        shared = tuple(axis for axis in inner if smalls[factor].shape[axis] == 1)
        if rest.aval.shape != shape or not has_pixels(shared):
            break
        term, inner, factors = rest, shared, [*factors, smalls[factor]]
    if term is total.inputs[0] or not feeds_back(around, total):
        return []
    steps: list[Step] = []
    scaled = functools.partial(_scaled_sum, inner, axes, sign, [x.shape for x in factors])
    emitted(scaled, [term, *(x.source for x in factors)], total, steps)
    return [*steps[:-1], replace(steps[-1], outputs=total.outputs)]


def _scaled_sum(
    inner: Shape, axes: Shape, sign: int, shapes: Sequence[Shape], term: jax.Array, *factors: jax.Array
) -> jax.Array:
    sums = lax.expand_dims(lax.reduce_sum(term, inner), inner)
    for factor, shape in zip(factors, shapes):
        sums *= lax.reshape(factor, shape)
    return lax.reduce_sum(sums if sign > 0 else -sums, axes)
