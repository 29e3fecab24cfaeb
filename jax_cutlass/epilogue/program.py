"""A traced function as a flat list of steps, which is easier to cut and rejoin than a jaxpr."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax.extend import core

# Calls that mean no more than their body once nothing is left to differentiate.
_CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")
_PLAIN_CALLS = ("jit", "closed_call")


@dataclass(eq=False)
class Value:
    aval: Any
    constant: Any = None


@dataclass(eq=False)
class Step:
    primitive: core.Primitive
    params: Mapping[str, Any]
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    origin: core.JaxprEqn | None = field(default=None, repr=False)

    @property
    def name(self) -> str:
        return self.primitive.name

    def bind(self, *args: Any) -> Any:
        with self.origin.ctx.manager if self.origin else contextlib.nullcontext():
            return self.primitive.bind(*args, **self.primitive.get_bind_params(dict(self.params)))


@dataclass(frozen=True, eq=False)
class Program:
    inputs: Sequence[Value]
    steps: Sequence[Step]
    outputs: Sequence[Value]

    def __repr__(self) -> str:
        return f"Program({' '.join(step.name for step in self.steps)})"

    def __call__(self, *args: Any) -> list[Any]:
        return self.run(args, {})

    def run(self, args: Sequence[Any], overrides: Mapping[core.Primitive, Callable[..., Any]]) -> list[Any]:
        """Evaluates the steps. An override is called in place of its primitive, with the same arguments."""
        known = dict(zip(self.inputs, args, strict=True))
        for step in self.steps:
            operands = [known.get(value, value.constant) for value in step.inputs]
            override = overrides.get(step.primitive)
            result = override(*operands, **step.params) if override else step.bind(*operands)
            known.update(zip(step.outputs, result if step.primitive.multiple_results else [result]))
        return [known.get(value, value.constant) for value in self.outputs]

    def returning(self, outputs: Sequence[Value], given: Collection[Value] = ()) -> "Program":
        """Only the steps and inputs that `outputs` need. Values in `given` become inputs if they are needed."""
        needed, steps, cut = set(outputs), [], set(given)
        for step in reversed(self.steps):
            if has_effects(step) or any(value in needed and value not in cut for value in step.outputs):
                steps.append(step)
                needed.update(step.inputs)
        inputs = [value for value in dict.fromkeys([*self.inputs, *given]) if value in needed]
        return Program(inputs, steps[::-1], outputs)

    def pruned(self) -> "Program":
        """Without dead steps, and with the same inputs."""
        return replace(self.returning(self.outputs), inputs=self.inputs)

    def downstream(self, sources: Iterable[Value]) -> set[Value]:
        """The sources, and every value that depends on one."""
        reached = set(sources)
        for step in self.steps:
            if not reached.isdisjoint(step.inputs):
                reached.update(step.outputs)
        return reached

    def consumers(self) -> Mapping[Value, list[Step]]:
        found = defaultdict(list)
        for step in self.steps:
            for value in dict.fromkeys(step.inputs):
                found[value].append(step)
        return found

    def undifferentiable(self) -> "Program":
        """The same values, with each function that has a custom derivative replaced by its body."""
        steps: list[Step] = []
        renamed: dict[Value, Value] = {}
        for step in self.steps:
            inputs = [renamed.get(value, value) for value in step.inputs]
            if step.name in _CUSTOM_DERIVATIVES:
                outputs = _flatten(step.params["call_jaxpr"], inputs, steps, _PLAIN_CALLS + _CUSTOM_DERIVATIVES)
                renamed.update(zip(step.outputs, outputs))
            else:
                steps.append(replace(step, inputs=inputs))
        return Program(self.inputs, steps, [renamed.get(value, value) for value in self.outputs]).pruned()

    def signature(self) -> Hashable:
        """Equal for programs that were traced apart and compute the same."""
        numbers: dict[Value, int] = {}

        def describe(value: Value) -> Hashable:
            constant = None if value.constant is None else np.asarray(value.constant).tobytes()
            return numbers.setdefault(value, len(numbers)), value.aval, constant

        inputs = tuple(map(describe, self.inputs))
        steps = tuple(
            (step.primitive, tuple(step.params.items()), *map(describe, (*step.inputs, *step.outputs)))
            for step in self.steps
        )
        return inputs, steps, tuple(map(describe, self.outputs))


def has_effects(step: Step) -> bool:
    return bool(step.origin and step.origin.effects)


def trace(function: Callable[..., Sequence[Any]], avals: Sequence[Any]) -> tuple[Program, list[Any]]:
    """The function as a program, and the arrays that it closed over, which are the program's first inputs."""
    closed = jax.make_jaxpr(function)(*avals)
    inputs = [Value(aval) for aval in closed.in_avals]
    steps: list[Step] = []
    outputs = _flatten(closed, inputs, steps, _PLAIN_CALLS)
    program = Program(inputs, steps, outputs).pruned()

    used = dict.fromkeys([*(value for step in program.steps for value in step.inputs), *outputs])
    captured = [value for value in used if isinstance(value.constant, jax.Array) or np.ndim(value.constant)]
    arrays = [value.constant for value in captured]
    for value in captured:
        value.constant = None
    return replace(program, inputs=captured + inputs), arrays


def _flatten(closed: Any, inputs: Sequence[Value], steps: list[Step], calls: Collection[str]) -> list[Value]:
    """Appends the steps of a closed jaxpr, and of the `calls` in it. Returns its outputs."""
    jaxpr = closed.jaxpr
    values = {var: Value(var.aval, constant) for var, constant in zip(jaxpr.constvars, closed.consts)}
    values.update(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> Value:
        return Value(atom.aval, atom.val) if isinstance(atom, core.Literal) else values[atom]

    for equation in jaxpr.eqns:
        operands = [read(atom) for atom in equation.invars]
        if equation.primitive.name in calls:
            body = equation.params["jaxpr" if "jaxpr" in equation.params else "call_jaxpr"]
            results = _flatten(body, operands, steps, calls)
        else:
            results = [Value(var.aval) for var in equation.outvars]
            steps.append(Step(equation.primitive, equation.params, operands, results, equation))
        values.update(zip(equation.outvars, results))
    return [read(atom) for atom in jaxpr.outvars]
