"""Replaces single equations of a jaxpr, at any depth."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.extend import core

from jax_cutlass.fusion.rewriter import BODIES
from jax_cutlass.ir import closures, scopes

Replacement = Callable[[core.JaxprEqn, core.Jaxpr], Iterable[core.JaxprEqn]]  # It also gets the equation's own jaxpr.
FIRST_JAX = (0, 11, 2)  # An earlier XLA is not known to pass slices in place.


def substituted(jaxpr: core.Jaxpr, replacement: Replacement) -> core.Jaxpr:
    """Returns the jaxpr with each equation's replacement in its place. A body is rewritten before its caller."""
    return rebuilt(jaxpr, lambda body: [new for old in body.eqns for new in replacement(old, body)])


def rebuilt(jaxpr: core.Jaxpr, rewrite: Callable[[core.Jaxpr], Iterable[core.JaxprEqn]]) -> core.Jaxpr:
    """Returns the jaxpr with the equations that `rewrite` gives for it and for each body, or itself if none is new."""

    @functools.cache
    def rewritten(body: Any) -> Any:
        if isinstance(body, tuple):
            branches = tuple(map(rewritten, body))
            return body if _are_same(branches, body) else branches
        body = with_equations(body, list(map(with_bodies, body.eqns)))
        return with_equations(body, list(rewrite(body)))

    def with_equations(body: core.Jaxpr, equations: list[core.JaxprEqn]) -> core.Jaxpr:
        return body if _are_same(equations, body.eqns) else body.replace(eqns=equations)

    def with_bodies(equation: core.JaxprEqn) -> core.JaxprEqn:
        bodies = {name: rewritten(equation.params[name]) for name in BODIES.get(equation.primitive.name, ())}
        is_same = all(body is equation.params[name] for name, body in bodies.items())
        return equation if is_same else equation.replace(params=equation.params | bodies)

    return rewritten(jaxpr)


def _are_same(new: Sequence[Any], old: Sequence[Any]) -> bool:
    return len(new) == len(old) and all(map(operator.is_, new, old))


def traced(
    function: Callable[..., Any], inputs: Sequence[Any], outputs: Sequence[Any], like: core.JaxprEqn
) -> list[core.JaxprEqn]:
    """Returns the equations by which a function defines the outputs, each of which must be a new value of its own."""
    with like.ctx.manager, scopes.as_traced([atom.aval for atom in inputs]):
        jaxpr = closures.make_jaxpr(function, [atom.aval for atom in inputs])
    atoms: dict[Any, Any] = {var: core.Var(var.aval) for each in jaxpr.eqns for var in each.outvars}
    atoms.update(zip((*jaxpr.invars, *jaxpr.outvars), (*inputs, *outputs), strict=True))

    def renamed(given: Sequence[Any]) -> list[Any]:
        return [atom if isinstance(atom, core.Literal) else atoms[atom] for atom in given]

    return [x.replace(renamed(x.invars), renamed(x.outvars), source_info=like.source_info) for x in jaxpr.eqns]


def is_whole(atom: Any) -> bool:
    """Returns whether the atom is an array of a known shape, which is the same on every device by its type."""
    aval = atom.aval
    if not isinstance(aval, jax.core.ShapedArray) or not all(isinstance(extent, int) for extent in aval.shape):
        return False
    return not (any(aval.sharding.spec) or aval.manual_axis_type.varying)


def is_stack_of(stack: Any, layer: Any) -> bool:
    """Returns whether an operand or a result of a scan has an axis for the steps, given its atom in the body."""
    return bool(stack.aval.ndim > layer.aval.ndim)
