"""Extends the regions of convolutions by the sums of the norms beside them.

XLA is left one pass over a norm's elements in each direction, and small arrays of partial sums.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutlass.epilogue import operations
from jax_cutlass.fusion.idioms import states
from jax_cutlass.fusion.idioms.builder import Builder
from jax_cutlass.fusion.pixel_sums import frames
from jax_cutlass.fusion.pixel_sums.choosing import Choice, Sum, chosen
from jax_cutlass.fusion.pixel_sums.factoring import with_factors_outside
from jax_cutlass.fusion.pixel_sums.frames import Frame, Shape
from jax_cutlass.fusion.pixel_sums.joins import with_single_joins
from jax_cutlass.fusion.pixel_sums.merging import with_merged_sums
from jax_cutlass.fusion.pixel_sums.reading import Small, only_reshapes
from jax_cutlass.fusion.pixel_sums.splitting import with_sums_of_parts
from jax_cutlass.fusion.surroundings import Surroundings
from jax_cutlass.ir.program import Program, Step, Value, enclose, inline
from jax_cutlass.lowering.target import Target
from jax_cutlass.primitives.product import product_p, with_spec


def with_pixel_sums(program: Program, target: Callable[[], Target]) -> Program:
    """Returns the program with each norm's sums over pixels in the final region that they wait for."""
    found = {step: each for step in program.steps if (each := frames.convolution_of(step))}
    # On a mesh, the norm may be sharded otherwise than the convolution, and its sums could then need more collectives.
    if not found or not target().allows_rewrites:
        return program
    program = with_sums_of_parts(program, {x: frame for region, (_, frame) in found.items() for x in region.outputs})
    by_shape = {frame.shape: frame for _, frame in found.values()}
    program = with_factors_outside(with_merged_sums(program, by_shape), by_shape)
    around, builder, replacements = Surroundings(program), Builder(), dict[Step, list[Step]]()
    read = set[Value]()
    for region, (product, frame) in found.items():
        if choice := chosen(around, region, product, frame):
            replacements |= _Extension(builder, region, frame, choice).replacements()
            around.written.update(choice.waist)
            read.update(value for step in choice.steps for value in step.inputs)
    program = replace(program, steps=[x for step in program.steps for x in replacements.get(step, [step])])
    return with_single_joins(program.pruned(), read)


class _Extension:
    """Builds one extended region, in which every array has the shape of the frame, and the steps around it."""

    def __init__(self, builder: Builder, region: Step, frame: Frame, choice: Choice) -> None:
        self._builder, self._region, self._frame, self._choice = builder, region, frame, choice
        self._before, self._body = list[Step](), list[Step]()
        self._written = dict(zip(region.outputs, inline(region.params["program"], region.inputs, self._body)))
        # Without the kernel, XLA would need a pass for the sums, and not only take the epilogue into a later one.
        self._body = [with_spec(x, precedes_pass=False) if x.primitive is product_p else x for x in self._body]
        self._inner = {x: self._emit(self._body, _reshaped, [self._written[x]], frame.shape) for x in choice.held}
        self._shared: dict[Hashable, Value] = {}
        self._results: dict[Value, Value] = {}  # This maps each result inside the region to the one outside.

    def replacements(self) -> dict[Step, list[Step]]:
        """Returns the steps that take the place of the region, of those that move into it, and of each sum."""
        region, choice, after = self._region, self._choice, list[Step]()
        for step in choice.steps:
            self._repeat(step)
        for value in choice.waist:
            self._define(after, value, _reshaped, [self._result(self._inner[value])], value.aval.shape)
        found = {step: list[Step]() for step in choice.moved} | {x.step: self._finishing(x) for x in choice.sums}
        pairs = [*self._results.items(), *((y, x) for x, y in self._written.items() if x not in choice.held)]
        body = enclose(Program((), self._body, ()).returning([x for x, _ in pairs]).steps, [x for x, _ in pairs])
        inputs = [*region.inputs, *(x for x in body.inputs if x not in region.inputs)]
        params = {**region.params, "program": replace(body, inputs=inputs)}
        extended = replace(region, params=params, inputs=inputs, outputs=[x for _, x in pairs])
        return found | {region: [*self._before, extended, *after]}

    def _repeat(self, step: Step) -> None:
        operands, (result,) = [self._operand(step, value) for value in step.inputs], step.outputs
        if only_reshapes(step):
            self._inner[result] = operands[0]
            return
        # Two reshapes of one array give equal steps here, and so equal terms.
        key = step.operation(), *map(Value.key, operands)
        if key not in self._shared:
            like = next(x.aval for x in operands if x.aval.ndim)
            self._shared[key] = Value(like.update(dtype=result.aval.dtype, weak_type=result.aval.weak_type))
            self._body.append(replace(step, inputs=operands, outputs=[self._shared[key]]))
        self._inner[result] = self._shared[key]

    def _operand(self, step: Step, value: Value) -> Value:
        """Returns what stands for an operand of the step inside the region."""
        if small := self._choice.smalls.get((step, value)):
            if not value.aval.ndim:
                return value
            if small not in self._shared:
                vector = self._spread(self._before, small) if small.source.aval.ndim else small.source
                self._shared[small] = self._emit(self._body, _broadcast, [vector], self._frame.shape)
            return self._shared[small]
        if value not in self._inner:
            self._inner[value] = self._emit(self._before, _reshaped, [value], self._frame.shape)
        return self._inner[value]

    def _spread(self, steps: list[Step], small: Small) -> Value:
        return self._emit(steps, frames.spread, [small.source], self._frame, small.within, small.shape)

    def _finishing(self, total: Sum) -> list[Step]:
        """Has the kernel take its part of a sum, and returns the steps by which XLA finishes that."""
        steps, done, shape = list[Step](), self._choice.axes, total.step.inputs[0].aval.shape
        if (key := (self._inner[total.term], total.squared)) not in self._shared:
            self._shared[key] = self._emit(self._body, _moments if total.squared else _sums, [key[0]], done)
        sums, (result,) = self._result(self._shared[key]), total.step.outputs
        if total.centre:
            centre = self._spread(steps, total.centre)
            sums = self._emit(steps, _about, [sums, centre], self._frame.shape, done, total.squared)
        sums = self._emit(steps, frames.finished, [sums], self._frame.pieces(shape), done, total.step.params["axes"])
        self._define(steps, result, _converted, [sums], result.aval.shape, result.aval.dtype)
        return steps

    def _result(self, inner: Value) -> Value:
        return self._results.setdefault(inner, Value(inner.aval))

    def _emit(
        self, steps: list[Step], function: Callable[..., jax.Array], inputs: Sequence[Value], *static: Hashable
    ) -> Value:
        self._builder.steps = steps
        return self._builder.emit(function, inputs, self._region, *static)[0]

    def _define(
        self,
        steps: list[Step],
        value: Value,
        function: Callable[..., jax.Array],
        inputs: Sequence[Value],
        *static: Hashable,
    ) -> None:
        """Appends the steps of a function, and a copy of its result that is the value itself."""
        steps.append(Step(lax.copy_p, {}, [self._emit(steps, function, inputs, *static)], [value], self._region.origin))


def _reshaped(shape: Shape, array: jax.Array) -> jax.Array:
    return lax.reshape(array, shape)


def _broadcast(shape: Shape, array: jax.Array) -> jax.Array:
    return lax.broadcast_in_dim(array, shape, range(array.ndim))


def _converted(shape: Shape, dtype: jnp.dtype, array: jax.Array) -> jax.Array:
    return lax.reshape(array, shape).astype(dtype)


def _sums(axes: Shape, terms: jax.Array) -> jax.Array:
    return lax.reduce_sum(terms.astype(jnp.float32), axes)


def _moments(axes: Shape, values: jax.Array) -> jax.Array:
    return states.state_of_values(operations.MOMENTS, axes, values)


def _about(shape: Shape, axes: Shape, squared: bool, taken: jax.Array, centre: jax.Array) -> jax.Array:
    """Returns the sums of the distances from a centre, or of their squares, given the plain sums or the moments."""
    count = math.prod(shape[axis] for axis in axes)
    centre = jnp.broadcast_to(lax.squeeze(centre, axes), taken.shape)
    if squared:
        return states.sum_about(operations.MOMENTS, count, jnp.dtype(jnp.float32), taken, centre)
    return taken - float(count) * centre
