"""Rewrites a reduction that waits for another of the same array into one that keeps a state, and needs one pass.

With the largest value M and S = sum(exp(x - M)), `sum(exp(x - c))` is S exp(M - c) for any c. With the mean m and
Q = sum((x - m)**2), `sum((x - c)**2)` is Q + n (m - c)**2. So it does not matter how `logsumexp` guards its c.
But Q is NaN if a value is infinite, which is right only if c is infinite too, so a variance's c must be a plain mean.
Where no kernel takes the state, XLA computes it by the same two passes as the original.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutlass.epilogue import operations, states
from jax_cutlass.epilogue.operations import EXPONENTIALS, MOMENTS, NARROW_FLOATS, REDUCTIONS
from jax_cutlass.fusion.absorbing import is_square, upstream
from jax_cutlass.fusion.idioms.steps import emitted, is_fused, is_typed_whole, lineage
from jax_cutlass.fusion.segments.tracking import MAX_WIDTH
from jax_cutlass.ir import views
from jax_cutlass.ir.program import Program, Step, Value
from jax_cutlass.primitives import rules
from jax_cutlass.primitives.product import product_p

_PRIMITIVES = {name: rules.composite(name, functools.partial(states.of_values, name)) for name in operations.STATES}
_FIRST = {EXPONENTIALS: "reduce_max", MOMENTS: "reduce_sum"}  # The reduction that the centre comes from.
_AVERAGING = ("div", "mul", "convert_element_type")  # These lead from a sum to a mean.


class _Match(NamedTuple):
    """A sum of a function of `values - centre`."""

    name: str
    difference: Step
    first: Step  # The reduction of the values from which the centre is computed.


def with_states_if_unwritten(program: Program) -> Program:
    """Rewrites a fused function's long sums where that lets a kernel leave its product unwritten."""
    if not (matches := _matches(program)):
        return program
    products, consumers = lineage(program), program.consumers()
    differences = {match.difference for match in matches.values()}

    def is_only_reduced(value: Value) -> bool:
        return value not in program.outputs and all(
            step in differences
            or step.name in (*REDUCTIONS, "argmax", "argmin")
            or (operations.widens(step) and is_only_reduced(step.outputs[0]))
            for step in consumers[value]
        )

    makers = program.makers()
    values = {total: _narrowest(match.difference.inputs[0], makers) for total, match in matches.items()}
    # A kernel reduces a few batches or heads by writing a state for each element, which is larger than the product.
    long = (x for x, y in values.items() if y in products and y.aval.size > MAX_WIDTH * x.aval.size)
    chosen = [x for x in long if is_fused(makers[x]) and is_only_reduced(values[x])]
    return _rewritten(program, {total: matches[total] for total in chosen})


def with_states(program: Program) -> Program:
    """Rewrites the sums that follow the products of a region, all of whose epilogue is to be fused."""
    if not (matches := _matches(program)):
        return program
    products = (x for x in program.steps if x.primitive is product_p and x.params["spec"].implementation != "xla")
    after = program.downstream(step.outputs[0] for step in products)
    return _rewritten(program, {total: match for total, match in matches.items() if total in after})


def _matches(program: Program) -> dict[Value, _Match]:
    """Returns the matches by their sums."""
    if not any(step.name == "reduce_sum" for step in program.steps):
        return {}
    makers, consumers, returned = program.makers(), program.consumers(), set(program.outputs)

    def private_maker(value: Value) -> Step | None:
        return makers.get(value) if len(consumers[value]) == 1 and value not in returned else None

    found = {}
    for step in program.steps:
        function = private_maker(step.inputs[0]) if step.name == "reduce_sum" and not _is_segment(step) else None
        function = private_maker(function.inputs[0]) if function and operations.widens(function) else function
        if function and (name := _state_of(function)) and is_typed_whole(step):
            difference = private_maker(function.inputs[0])
            if difference and difference.name == "sub" and (first := _first(name, difference, step, makers)):
                found[step.outputs[0]] = _Match(name, difference, first)
    return found


def _is_segment(reduction: Step) -> bool:
    """Returns whether the reduction is over the few last elements, whose totals an epilogue can use as they are."""
    shape, axes = reduction.inputs[0].aval.shape, sorted(reduction.params["axes"])
    count = math.prod(shape[axis] for axis in axes)
    return not isinstance(count, int) or (count <= MAX_WIDTH and axes == [*range(len(shape))][len(shape) - len(axes) :])


def _state_of(step: Step) -> str | None:
    if step.name == "exp":
        return EXPONENTIALS if step.params.get("accuracy") is None else None
    return MOMENTS if is_square(step) else None


def _first(name: str, difference: Step, total: Step, makers: Mapping[Value, Step]) -> Step | None:
    """Returns the reduction of the difference's values, along the total's axes, that its centre is computed from."""
    (values, centre), axes = difference.inputs, total.params["axes"]
    kept = [1 if axis in axes else extent for axis, extent in enumerate(values.aval.shape)]
    is_float = {values.aval.dtype.name, total.outputs[0].aval.dtype.name} <= {*NARROW_FLOATS, "float32"}
    is_centre = list(centre.aval.shape) == kept or (not centre.aval.ndim and math.prod(kept) == 1)
    if not (is_float and is_centre and values.aval.size):
        return None

    def is_on_the_way(step: Step) -> bool:
        is_allowed = operations.is_elementwise(step) if name == EXPONENTIALS else step.name in _AVERAGING
        moves = views.is_view(step) or views.is_reshape(step)
        return (is_allowed or moves) and step.outputs[0].aval.size <= centre.aval.size

    read = [centre, *(x for step in upstream([centre], makers, is_on_the_way) for x in step.inputs)]
    steps = (makers[value] for value in read if value in makers and makers[value].name == _FIRST[name])
    same = (x for x in steps if _narrowest(x.inputs[0], makers) is _narrowest(values, makers))
    return next((step for step in same if {*step.params["axes"]} == {*axes}), None)


def _narrowest(value: Value, makers: Mapping[Value, Step]) -> Value:
    """Returns the value of which this one is a widened copy, or else itself."""
    while value in makers and operations.widens(makers[value]):
        value = makers[value].inputs[0]
    return value


def _rewritten(program: Program, matches: Mapping[Value, _Match]) -> Program:
    """Returns the program with each state computed where its first reduction is. It gives a maximum too."""
    if not matches:
        return program
    firsts = {match.first.outputs[0]: match.name for match in matches.values()}
    differences = {match.difference.outputs[0] for match in matches.values()}
    found: dict[Value, Value] = {}  # This gives the state for each first reduction, and the centre of each difference.

    def rewritten(step: Step, steps: list[Step]) -> Sequence[Value] | None:
        if not step.outputs:
            return None
        result = step.outputs[0]
        if result in firsts:
            state = functools.partial(state_of_values, firsts[result], tuple(step.params["axes"]))
            (found[result],) = emitted(state, step.inputs, step, steps)
            if firsts[result] == EXPONENTIALS:
                return emitted(lambda x: lax.real(x).astype(step.outputs[0].aval.dtype), [found[result]], step, steps)
        elif result in differences:
            found[result] = step.inputs[1]
        elif result in matches:
            name, difference, first = matches[result]
            count = step.inputs[0].aval.size // result.aval.size
            total = functools.partial(sum_about, name, count, result.aval.dtype)
            return emitted(total, [found[first.outputs[0]], found[difference.outputs[0]]], step, steps)
        return None

    return program.substituted(rewritten).pruned()


def state_of_values(name: str, axes: tuple[int, ...], values: jax.Array) -> jax.Array:
    """Returns the state of the values along these axes, by a primitive that an epilogue can hold."""
    return _PRIMITIVES[name].bind(values.astype(jnp.float32), axes=axes)


def sum_about(name: str, count: int, dtype: jnp.dtype, state: jax.Array, centre: jax.Array) -> jax.Array:
    """Returns the sum about this centre, given the state, whose own sum is about its real part."""
    gap, own = lax.real(state) - centre.astype(jnp.float32).reshape(state.shape), lax.imag(state)
    return (own * jnp.exp(gap) if name == EXPONENTIALS else own + float(count) * gap * gap).astype(dtype)
