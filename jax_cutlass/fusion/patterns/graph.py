"""Indexes a program for the search for patterns, and puts their replacements into it."""

import functools
import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from jax_cutlass.ir import closures, scopes
from jax_cutlass.ir.program import Program, Step, Value, has_effects

_REACH = 16  # A constant is computed from literals in at most this many steps in a row.


def _iota(step: Step) -> Any:
    shape, axis = step.outputs[0].aval.shape, step.params["dimension"]
    return np.expand_dims(np.arange(shape[axis]), [each for each in range(len(shape)) if each != axis])


def _broadcast(step: Step, array: Any) -> Any:
    kept = step.params["broadcast_dimensions"]
    return np.expand_dims(array, [axis for axis in range(step.outputs[0].aval.ndim) if axis not in kept])


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *arrays: function(*arrays)


# These give a step's result from the step and its operands, before it is broadcast and converted to its type.
ON_HOST: Mapping[str, Callable[..., Any]] = {
    "iota": _iota,
    "broadcast_in_dim": _broadcast,
    "squeeze": lambda step, array: np.squeeze(array, step.params["dimensions"]),
    "select_n": lambda _, which, *cases: np.choose(np.asarray(which, np.intp), cases),
    **dict.fromkeys(("convert_element_type", "copy", "pvary", "stage"), _plain(np.asarray)),
    **{"add": _plain(np.add), "sub": _plain(np.subtract), "mul": _plain(np.multiply), "neg": _plain(np.negative)},
    **{"lt": _plain(np.less), "sqrt": _plain(np.sqrt)},
    "div": lambda step, x, y: x / y if step.outputs[0].aval.dtype.kind not in "iu" else None,
}


class Graph:
    """A program in which each value's maker and readers can be looked up."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.makers, self.consumers, self.returned = program.makers(), program.consumers(), set(program.outputs)
        self.positions = {step: index for index, step in enumerate(program.steps)}
        self._constant = functools.cache(self._computed)

    def constant(self, value: Value) -> np.ndarray | None:
        """Returns a small value's elements, if simple arithmetic gives them from literals and iotas."""
        return self._constant(value, _REACH)

    def _computed(self, value: Value, reach: int) -> np.ndarray | None:
        if value.constant is not None:
            return np.asarray(value.constant, value.aval.dtype)
        if not reach or (step := self.makers.get(value)) is None or step.name not in ON_HOST:
            return None
        operands = [self._constant(each, reach - 1) for each in step.inputs]
        result = None if any(each is None for each in operands) else on_host(step, operands)
        return None if result is None else np.broadcast_to(result, value.aval.shape)


def on_host(step: Step, operands: Sequence[Any]) -> np.ndarray | None:
    """Returns the step's result by NumPy, without its broadcast axes, or None for a step that is not known."""
    with np.errstate(all="ignore"):
        result = ON_HOST[step.name](step, *operands) if step.name in ON_HOST else None
        return None if result is None else np.asarray(result).astype(step.outputs[0].aval.dtype)


def spliced(program: Program, replacements: Mapping[Step, Sequence[Step]], removed: Collection[Step]) -> Program | None:
    """Returns the program with new steps in place of some, and without the removed ones, or None if that has a cycle.

    A step that needs a later one's result waits for it. Effects stay in their order.
    """
    steps = [new for old in program.steps for new in replacements.get(old, () if old in removed else (old,))]
    made = {value for step in (*program.steps, *steps) for value in step.outputs}
    waiting: dict[Value | Step, list[int]] = defaultdict(list)
    counts, effect = list[int](), list[Step]()
    for index, step in enumerate(steps):
        needs: set[Value | Step] = {*made.intersection(step.inputs)}
        if has_effects(step):
            needs, effect = needs.union(effect), [step]
        counts.append(len(needs))
        for each in needs:
            waiting[each].append(index)
    ready, ordered = [index for index, count in enumerate(counts) if not count], []
    while ready:
        ordered.append(step := steps[heapq.heappop(ready)])
        done: list[Value | Step] = [step, *step.outputs]
        for index in (index for each in done for index in waiting.get(each, ())):
            counts[index] -= 1
            if not counts[index]:
                heapq.heappush(ready, index)
    return replace(program, steps=ordered).pruned() if len(ordered) == len(steps) else None


def traced(function: Callable[..., Any], inputs: Sequence[Value], outputs: Sequence[Value], like: Step) -> list[Step]:
    """Returns the steps by which a function defines these outputs, or none if it returns nothing.

    They have the marks and the source line of `like`. Each `jit` stays whole, so that JAX reuses its derivative, and
    outside `jit` its compilation.
    """
    assert like.origin
    avals = [value.aval for value in inputs]
    with like.origin.ctx.manager, scopes.as_traced([*avals, *(value.aval for value in outputs)]):
        closed = closures.make_jaxpr(function, avals)
    jaxpr, steps = closed.jaxpr, list[Step]()
    if not jaxpr.outvars:
        return []
    values = {var: Value(var.aval, constant) for var, constant in zip(jaxpr.constvars, closed.consts)}
    values.update(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> Value:
        return Value(atom.aval, atom.val) if isinstance(atom, core.Literal) else values[atom]

    for equation in jaxpr.eqns:
        values.update({var: Value(var.aval) for var in equation.outvars})
        origin = equation.replace(source_info=like.origin.source_info)
        operands, results = (list(map(read, atoms)) for atoms in (equation.invars, equation.outvars))
        steps.append(Step(equation.primitive, equation.params, operands, results, origin))

    return steps + [
        Step(lax.copy_p, {}, [read(x)], [y], like.origin) for x, y in zip(jaxpr.outvars, outputs, strict=True)
    ]


def typed(array: jax.Array, aval: Any) -> jax.Array:
    """Returns the array with this type, which has as many elements."""
    array = array.astype(aval.dtype)
    if any(aval.sharding.spec) or any(jax.typeof(array).sharding.spec):
        array = lax.reshape(array, aval.shape, out_sharding=aval.sharding)
    missing = aval.manual_axis_type.varying - jax.typeof(array).manual_axis_type.varying
    return (lax.pcast(array, tuple(sorted(missing)), to="varying") if missing else array).reshape(aval.shape)
