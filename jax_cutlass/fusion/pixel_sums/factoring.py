"""Takes the factors that all pixels share out of a norm's sums.

The derivative of `(x - mean) * scale` sums `g` for the bias, and `-(g * scale)` for the mean. The second is a multiple
of the first, but XLA computes it in a pass of its own, and a kernel would hold a second set of partial sums. However a
norm is written, the sums of `g` and of `g * (x - mean)` are what is left.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutlass.epilogue import operations
from jax_cutlass.fusion.idioms.steps import emitted, is_typed_whole
from jax_cutlass.fusion.pixel_sums.frames import Frame, Shape, finished, spread
from jax_cutlass.fusion.pixel_sums.reading import Small, feeds_back, is_float_sum, only_reshapes, origin_of, small_of
from jax_cutlass.fusion.surroundings import Surroundings
from jax_cutlass.ir.program import Program, Step, Value

_MAX_ARRAYS, _MAX_STEPS = 2, 16  # A term is a product of so many full-size arrays, and takes so many steps, at most.


@dataclass
class _Monomial:
    """The term of a sum as a product of full-size arrays, of small ones and their inverses, and of a sign."""

    arrays: list[Value] = field(default_factory=list)
    factors: list[Small] = field(default_factory=list)
    divisors: list[Small] = field(default_factory=list)
    is_negated: bool = False


def with_factors_outside(program: Program, frames: Mapping[Shape, Frame]) -> Program:
    """Returns the program with each such sum over the pixels of one of the frames scaled after it is taken."""
    around, steps = Surroundings(program), list[Step]()
    totals = (x for x in program.steps if is_float_sum(around, x) and x.outputs[0].aval.dtype == jnp.float32)
    sizes = {frame.size for frame in frames.values()}
    terms = {x: _monomial(around, x.inputs[0]) for x in totals if x.inputs[0].aval.size in sizes}
    # The gradient of a norm's scale does not feed back, but is a multiple of a sum that does.
    of_norms = {tuple(term.arrays) for total, term in terms.items() if feeds_back(around, total)}
    for step in program.steps:
        term = terms.get(step)
        frame = _frame_of(around, step, term, frames) if term and tuple(term.arrays) in of_norms else None
        steps += _factored(step, term, frame) if term and frame else [step]
    return replace(program, steps=steps).pruned()


def _monomial(around: Surroundings, term: Value) -> _Monomial:
    found, pending = _Monomial(), [term]
    for value in pending:
        step = around.makers.get(value)
        if step is None or step not in around.fused or not is_typed_whole(step) or len(pending) > _MAX_STEPS:
            found.arrays.append(value)
        elif step.name == "neg" or only_reshapes(step):
            found.is_negated ^= step.name == "neg"
            pending += step.inputs
        elif step.name in ("mul", "div") and not operations.refusal(step):
            left, right = (small_of(around, x, value.aval.shape) for x in step.inputs)
            is_small = [x.source.aval.size < value.aval.size for x in (left, right)]
            if is_small == [False, True]:
                (found.factors if step.name == "mul" else found.divisors).append(right)
                pending.append(step.inputs[0])
            elif is_small == [True, False] and step.name == "mul":
                found.factors.append(left)
                pending.append(step.inputs[1])
            elif not any(is_small) and step.name == "mul":
                pending += step.inputs
            else:
                found.arrays.append(value)
        else:
            found.arrays.append(value)
    found.arrays.sort(key=lambda x: around.positions[around.makers[x]] if x in around.makers else -1)
    return found


def _frame_of(around: Surroundings, total: Step, term: _Monomial, frames: Mapping[Shape, Frame]) -> Frame | None:
    """Returns the frame over whose pixels the sum runs, if it has factors to take out, and those share all of them."""
    smalls, shape = [*term.factors, *term.divisors], total.inputs[0].aval.shape
    if len(term.arrays) > _MAX_ARRAYS or not (smalls or term.is_negated):
        return None
    if len({origin_of(around, x) for x in term.arrays}) < len(term.arrays):
        return None  # An array may be scaled so that its squares neither overflow nor vanish.
    # A norm of groups may subtract its mean in their shape, so the frame's can lie one step further back.
    earlier = [around.makers[x].inputs[0] for x in term.arrays if x in around.makers and around.makers[x].name == "sub"]
    shapes = [origin_of(around, x).aval.shape for x in (*term.arrays, *earlier)]
    frame = next((frames[x] for x in (*shapes, shape) if x in frames), None)
    if frame is None or not frame.pixels <= frame.covered(shape, total.params["axes"]):
        return None
    are_shared = all(
        frame.pieces(x.within) and frame.pixels.isdisjoint(frame.touched(x.within, x.shape)) for x in smalls
    )
    return frame if are_shared else None


def _factored(total: Step, term: _Monomial, frame: Frame) -> list[Step]:
    """Returns the steps that replace the sum."""
    smalls, shape, axes = [*term.factors, *term.divisors], total.inputs[0].aval.shape, total.params["axes"]
    whole = frame.covered(shape, axes).difference(*(frame.touched(x.within, x.shape) for x in smalls))
    done, count = frame.summed(frame.images <= whole), len(term.arrays)

    def scaled_sum(*arrays: jax.Array) -> jax.Array:
        terms = functools.reduce(lax.mul, (lax.reshape(x, frame.shape) for x in arrays[:count]))
        sums = lax.reduce_sum(terms, done)
        for index, (small, array) in enumerate(zip(smalls, arrays[count:])):
            vector = lax.squeeze(spread(frame, small.within, small.shape, array), done)
            sums = lax.mul(sums, vector) if index < len(term.factors) else lax.div(sums, vector)
        sums = finished(frame.pieces(shape) or (), done, axes, -sums if term.is_negated else sums)
        return lax.reshape(sums, total.outputs[0].aval.shape)

    steps: list[Step] = []
    emitted(scaled_sum, [*term.arrays, *(x.source for x in smalls)], total, steps)
    return [*steps[:-1], replace(steps[-1], outputs=total.outputs)]
