"""Applies a rewrite of programs to a jaxpr, and to those inside its control flow, calls and custom derivatives."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from jax_cutlass.fusion import scope
from jax_cutlass.ir.program import DOTS, PRODUCTS, SCALED_MATMUL, Program, Step, Value, holds
from jax_cutlass.primitives.product import Choice
from jax_cutlass.runtime import garbage

# The parameters that hold code for XLA to run as it stands. Those of a Pallas kernel, say, are left alone.
BODIES = {
    "jit": ("jaxpr",),
    "closed_call": ("call_jaxpr",),
    "eval_jaxpr": ("call_jaxpr",),
    "scan": ("jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
    "cond": ("branches",),
    "remat2": ("jaxpr",),
    "shard_map": ("jaxpr",),
    "custom_jvp_call": ("call_jaxpr",),
    "custom_vjp_call": ("call_jaxpr",),
}
# This appends the steps of a jaxpr on the given inputs, and returns its outputs.
Flattener = Callable[[core.Jaxpr, Sequence[Value]], list[Value]]


class Rewriter:
    """Gives `transform` each jaxpr that has a product and some code of a fused function, as a flat program.

    The origin of each step of that code has its mark, and its plain `jit`s are inlined.
    """

    def __init__(self, transform: Callable[[Program], Program]) -> None:
        self._transform = transform
        self._done: dict[tuple[Any, Choice | None], Any] = {}

    def rewrite(self, jaxpr: Any, choice: Choice | None = None) -> Any:
        """Returns the rewritten jaxpr or tuple of branches. With a `choice`, all of it belongs to a fused function."""
        if isinstance(jaxpr, tuple):
            return tuple(self.rewrite(branch, choice) for branch in jaxpr)
        if (jaxpr, choice) not in self._done:
            inner = getattr(jaxpr, "jaxpr", jaxpr)  # In jax 0.10, a jaxpr that has constants is wrapped.
            new = self._rewritten(inner, choice) if holds([inner], (*DOTS, *PRODUCTS, SCALED_MATMUL)) else inner
            self._done[jaxpr, choice] = jaxpr if new is inner else new if inner is jaxpr else jaxpr.replace(jaxpr=new)
        return self._done[jaxpr, choice]

    def rewrite_body(self, body: Any, choice: Choice | None) -> Any:
        """Returns the rewritten body of a call or of control flow."""
        return self.rewrite(body, choice)

    def inlines(self, equation: core.JaxprEqn) -> bool:
        """Returns whether an equation of a fused function is a call whose steps take its place."""
        return _is_plain_jit(equation)

    def opened(
        self, step: Step, choice: Choice | None, flatten: Flattener, steps: list[Step]
    ) -> Sequence[Value] | None:
        """May append steps in place of one whose bodies have just been rewritten. Returns their results, if it does."""
        return None

    @garbage.uncollected()
    def _rewritten(self, jaxpr: core.Jaxpr, choice: Choice | None) -> core.Jaxpr:
        atoms: dict[Value, Any] = {Value(var.aval): var for var in (*jaxpr.constvars, *jaxpr.invars)}
        inputs, steps = list(atoms), list[Step]()
        program = Program(inputs, steps, self._flatten(jaxpr, inputs, steps, atoms, choice, caller=None))
        if any(scope.choice_of(step.origin) for step in steps):
            program = self._transform(program)

        def atom(value: Value) -> Any:
            if value not in atoms:
                is_known = value.constant is not None
                atoms[value] = core.Literal(value.constant, value.aval) if is_known else core.Var(value.aval)
            return atoms[value]

        def equation(step: Step) -> core.JaxprEqn:
            assert step.origin
            invars, outvars = list(map(atom, step.inputs)), list(map(atom, step.outputs))
            return step.origin.replace(invars, outvars, step.primitive, dict(step.params))

        return jaxpr.replace(eqns=list(map(equation, program.steps)), outvars=list(map(atom, program.outputs)))

    def _flatten(
        self,
        jaxpr: core.Jaxpr,
        inputs: Sequence[Value],
        steps: list[Step],
        atoms: dict[Value, Any],
        outer: Choice | None,
        caller: core.JaxprEqn | None,
    ) -> list[Value]:
        """Appends the jaxpr's steps, with those of each plain `jit` in its place. Returns its outputs."""
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), inputs, strict=True))

        def read(atom: Any) -> Value:
            return Value(atom.aval, atom.val) if isinstance(atom, core.Literal) else values[atom]

        for equation in jaxpr.eqns:
            if caller is not None:
                equation = scope.renamed(equation, caller.source_info.name_stack + equation.source_info.name_stack)
            if outer and not scope.choice_of(equation):
                equation = scope.marked(equation, scope.Mark(outer))
            operands, choice = list(map(read, equation.invars)), scope.choice_of(equation)
            flatten = functools.partial(self._flatten, steps=steps, atoms=atoms, outer=choice, caller=equation)
            results: Sequence[Value]
            if choice and self.inlines(equation):
                body = equation.params["jaxpr"]
                results = flatten(getattr(body, "jaxpr", body), operands)
            else:
                results = [Value(var.aval) for var in equation.outvars]
                atoms.update(zip(results, equation.outvars) if caller is None else ())  # Effects may name these.
                bodies = self._bodies_of(equation, choice) if equation.primitive.name in BODIES else {}
                step = Step(equation.primitive, equation.params | bodies, operands, results, equation)
                if bodies and (others := self.opened(step, choice, flatten, steps)) is not None:
                    results = others
                else:
                    steps.append(step)
            values.update(zip(equation.outvars, results))
        return list(map(read, jaxpr.outvars))

    def _bodies_of(self, equation: core.JaxprEqn, choice: Choice | None) -> dict[str, Any]:
        with scope.inside(equation):
            return {name: self.rewrite_body(equation.params[name], choice) for name in BODIES[equation.primitive.name]}


def _is_plain_jit(equation: core.JaxprEqn) -> bool:
    """Returns whether the equation is a `jit` with no effects, constants, shardings, layouts or compiler options."""
    params = equation.params
    if equation.primitive.name != "jit" or equation.effects or params["jaxpr"].consts:
        return False
    placed = any(isinstance(x, jax.sharding.Sharding) for x in (*params["in_shardings"], *params["out_shardings"]))
    return not (placed or any((*params["in_layouts"], *params["out_layouts"])) or params["compiler_options_kvs"])
