"""Applies an RMSNorm's scale of each row after the next product, so that XLA needs no pass for the norm.

The norm is h r g, with a number r for each row and g for each column, and (h r g) W is r ((h g) W). So the kernel that
writes h also writes h g, and that of the next product multiplies its sums by r. Only bfloat16 has the range for h g.
`norms.py` then moves the sums for r. A weight's gradient reads the norm's result too, which rules the rewrite out.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutlass.backends import cost
from jax_cutlass.fusion import alternatives
from jax_cutlass.fusion.absorbing import upstream
from jax_cutlass.fusion.idioms import norms
from jax_cutlass.fusion.idioms.steps import emitted, is_fused, is_local
from jax_cutlass.fusion.surroundings import Surroundings
from jax_cutlass.fusion.trial import decisions_on_trial
from jax_cutlass.ir import views
from jax_cutlass.ir.program import Program, Step, Value, inline
from jax_cutlass.lowering.target import Target
from jax_cutlass.primitives import versus_xla
from jax_cutlass.primitives.product import Product, product_p, with_spec
from jax_cutlass.primitives.region import region_p
from jax_cutlass.primitives.variant import DENSE

_MAX_STEPS = 16  # A norm scales its input in at most so many steps.


@dataclass
class _Factors:
    """The factors of a norm's result."""

    whole: list[Value] = field(default_factory=list)
    columns: list[Value] = field(default_factory=list)
    rows: list[Value] = field(default_factory=list)
    divisors: list[Value] = field(default_factory=list)  # Each row is divided by these.


def with_scales_after_products(program: Program, target: Callable[[], Target]) -> Program:
    """Returns the program with each RMSNorm divided between the final regions around it, where that should gain."""
    readers = [(x, operand) for x in program.steps if x.primitive is region_p and (operand := _operand(x))]
    if not readers:
        return program
    around, estimates, replacements = Surroundings(program), _Estimates(target), dict[Step, list[Step]]()
    for reader, operand in readers:
        if not (factors := _norm(around, reader, operand)) or not target().allows_rewrites:
            continue
        writer = around.makers[factors.whole[0]]
        if writer in replacements or reader in replacements:
            continue
        before, after = _weighting(writer, factors, operand), _scaling(reader, factors, operand)
        if estimates.gains((writer, reader), (before, after[-1]), operand):
            replacements.update({writer: [before], around.makers[operand]: [], reader: after})
    if not replacements:
        return program
    return replace(program, steps=[x for step in program.steps for x in replacements.get(step, [step])]).pruned()


def _products(region: Step) -> list[Step]:
    return [step for step in region.params["program"].steps if step.primitive is product_p]


def _operand(region: Step) -> Value | None:
    """Returns the region's input that is the left operand of all its products, if their results can take its scales."""
    program: Program = region.params["program"]
    products = _products(region)
    if not (products and is_local(region) and (inner := products[0].inputs[0]) in program.inputs):
        return None
    for step in products:
        spec: Product = step.params["spec"]
        is_plain = spec.variant == DENSE and spec.loose and not (spec.config or spec.quantizer or spec.derived)
        # A float32 result would show the rounding of h g where h r g happens to be exact.
        is_narrow = all(value.aval.dtype == jnp.bfloat16 for value in (*step.inputs, *step.outputs))
        rows = spec.lhs[:-1]
        has_rows = rows == spec.out[: len(rows)] and [x for x in spec.lhs if x in spec.rhs] == [*spec.lhs[-1:]]
        if not (is_plain and is_narrow and has_rows and step.inputs[0] is inner and spec.lhs[-1] not in spec.out):
            return None
    return region.inputs[program.inputs.index(inner)] if program.readers()[inner] == len(products) else None


def _norm(around: Surroundings, reader: Step, operand: Value) -> _Factors | None:
    """Returns the factors of the operand, if it is the RMSNorm of a kernel's result, and nothing else reads it."""
    factors = _factors(around, operand)
    if not factors or len(factors.whole) != 1 or factors.whole[0] is operand or reader.inputs.count(operand) > 1:
        return None
    writer = around.makers.get(factors.whole[0])
    if not (writer and is_fused(writer) and (sums := norms.sums_of_squares(around, writer, factors.whole[0]))):
        return None

    def is_on_the_way(step: Step) -> bool:
        is_small = step.outputs[0].aval.size < operand.aval.size
        return (step in around.elementwise or views.is_reshape(step)) and is_small

    steps = upstream([*factors.rows, *factors.divisors], around.makers, is_on_the_way)
    is_norm = any(value in sums for step in steps for value in step.inputs)
    is_ready = all(
        around.positions[around.makers[x]] < around.positions[writer] for x in factors.columns if x in around.makers
    )
    # The operand is now in memory together with the writer's own, where it was only with the reader's results.
    fits = _products(writer)[0].inputs[0].aval.size <= sum(value.aval.size for value in reader.outputs)
    return factors if is_norm and is_ready and fits else None


def _factors(around: Surroundings, result: Value) -> _Factors | None:
    """Returns the factors that XLA multiplies for the result, unless it also needs one of the partial products."""
    (*rows, _), found, pending = result.aval.shape, _Factors(), [result]
    for value in pending:
        step, shape = around.makers.get(value), value.aval.shape
        if value.aval.dtype not in (jnp.bfloat16, jnp.float32) or len(pending) > _MAX_STEPS:
            return None
        if shape == (*rows, 1):
            found.rows.append(value)
        elif math.prod(shape[:-1]) == 1:
            found.columns.append(value)
        elif shape != result.aval.shape:
            return None
        elif step not in around.elementwise:
            found.whole.append(value)
        elif step is None or (around.uses(value) > 1 and (value is result or not around.is_free(step))):
            return None
        elif step.name in ("mul", "convert_element_type"):
            pending += step.inputs
        elif step.name == "div" and step.inputs[1].aval.shape == (*rows, 1):
            pending.append(step.inputs[0])
            found.divisors.append(step.inputs[1])
        elif step.name == "sub" and _is_zero(around.source(step.inputs[1])):  # Flax subtracts a mean of zero.
            pending.append(step.inputs[0])
        else:
            return None
    return found


def _is_zero(value: Value) -> bool:
    return value.aval.ndim == 0 and value.constant is not None and bool(value.constant == 0)


def _multiplied(*factors: jax.Array) -> jax.Array:
    return functools.reduce(lax.mul, (x.astype(jnp.float32) for x in factors))


def _weighting(writer: Step, factors: _Factors, operand: Value) -> Step:
    """Returns the region with the operand as one more result, which lacks the scales of its rows."""

    def weighted(whole: jax.Array, *columns: jax.Array) -> jax.Array:
        return _multiplied(whole, *(jnp.broadcast_to(x, whole.shape) for x in columns)).astype(operand.aval.dtype)

    body, columns = list[Step](), [x for x in dict.fromkeys(factors.columns) if x.constant is None]
    written = inline(writer.params["program"], writer.inputs, body)
    whole = written[writer.outputs.index(factors.whole[0])]
    results = [*written, *emitted(weighted, [whole, *factors.columns], _products(writer)[0], body)]
    inputs = [*writer.inputs, *(x for x in columns if x not in writer.inputs)]
    params = {**writer.params, "program": Program(inputs, body, results)}
    return replace(writer, params=params, inputs=inputs, outputs=[*writer.outputs, operand])


def _scaling(reader: Step, factors: _Factors, operand: Value) -> list[Step]:
    """Returns the steps that compute the scale of each row, and then the region that multiplies its sums by that."""

    def scale_of(rows: Sequence[jax.Array], divisors: Sequence[jax.Array]) -> jax.Array:
        scale = _multiplied(*rows) if rows else 1
        return (scale / _multiplied(*divisors) if divisors else jnp.asarray(scale)).reshape(operand.aval.shape[:-1])

    def scaled(sums: jax.Array, scale: jax.Array) -> jax.Array:
        return (sums * lax.broadcast_in_dim(scale, sums.shape, range(scale.ndim))).astype(operand.aval.dtype)

    def widened(step: Step, body: list[Step]) -> list[Value] | None:
        if step.primitive is not product_p:
            return None
        sums = Value(step.outputs[0].aval.update(dtype=jnp.dtype(jnp.float32)))
        body.append(replace(with_spec(step, dtype=sums.aval.dtype), outputs=[sums]))
        return emitted(scaled, [sums, scale], step, body)

    steps, count = list[Step](), len(factors.rows)
    (scale,) = emitted(lambda *x: scale_of(x[:count], x[count:]), [*factors.rows, *factors.divisors], reader, steps)
    program: Program = reader.params["program"]
    params = {**reader.params, "program": replace(program, inputs=[*program.inputs, scale]).substituted(widened)}
    return [*steps, replace(reader, params=params, inputs=[*reader.inputs, scale])]


class _Estimates:
    """Plans each distinct region once, to compare the times of its kernels."""

    def __init__(self, target: Callable[[], Target]) -> None:
        self._target, self._known = target, dict[Hashable, float | None]()

    def gains(self, old: Sequence[Step], new: Sequence[Step], operand: Value) -> bool:
        """Returns whether the old and the new regions all get kernels, which lose less time than XLA's pass takes."""
        cycles = [*(self._cycles(x, True) for x in old), *(self._cycles(x, False) for x in new)]
        known, gpu = [x for x in cycles if x is not None], self._target().gpu
        if len(known) < len(cycles) or not gpu:
            return False
        # A small kernel for the scales takes the place of the pass, so only its traffic is saved.
        saved = cost.moving(2 * operand.aval.size * operand.aval.dtype.itemsize, gpu)
        return sum(known[len(old) :]) - sum(known[: len(old)]) < saved

    def _cycles(self, region: Step, is_old: bool) -> float | None:
        program: Program = region.params["program"]
        if (key := program.signature()) not in self._known:
            self._known[key] = _kernel_cycles(program, self._target(), is_old)
        return self._known[key]


def _kernel_cycles(region: Program, target: Target, is_old: bool) -> float | None:
    """Returns the estimated time of the one kernel that runs the whole region, if there is one.

    A kernel as it was is not replaced if it is tuned, or if it has no epilogue, and so may share a launch.
    """
    decisions = decisions_on_trial(region, target)
    if len(decisions) != 1 or (decision := decisions[0]).unfused or not decision.call:
        return None
    call = decision.call.params["call"]
    if is_old and (call.kernel.tuned or versus_xla.is_bare(call.spec, call.kernel)):
        return None
    return alternatives.times(decision).ours
