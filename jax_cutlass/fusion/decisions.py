"""Finds what lowering will make of each product in a jaxpr."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from jax.extend import core

from jax_cutlass.fusion import dots, scope
from jax_cutlass.fusion.partition import partition
from jax_cutlass.fusion.rewriter import BODIES
from jax_cutlass.ir import scopes
from jax_cutlass.ir.program import DOTS, Program, Step, Value
from jax_cutlass.lowering.dispatch import Decision
from jax_cutlass.lowering.target import Target
from jax_cutlass.primitives.effects import why_outside
from jax_cutlass.primitives.product import product_p
from jax_cutlass.primitives.region import as_program, region_p
from jax_cutlass.variants.grouped.primitive import grouped_p

PRIMITIVES = (product_p, grouped_p, region_p)


class Site(NamedTuple):
    """A use of one of those primitives on some types. Equal sites share one plan, and JAX lowers them once."""

    primitive: core.Primitive
    inputs: tuple[Any, ...]
    outputs: tuple[Any, ...]
    params: tuple[tuple[str, Any], ...]

    @classmethod
    def of(
        cls, primitive: core.Primitive, inputs: Iterable[Any], outputs: Iterable[Any], params: Mapping[str, Any]
    ) -> "Site":
        return cls(primitive, tuple(inputs), tuple(outputs), tuple(sorted(params.items())))

    @classmethod
    def at(cls, equation: core.JaxprEqn) -> "Site":
        inputs, outputs = ([atom.aval for atom in atoms] for atoms in (equation.invars, equation.outvars))
        return cls.of(equation.primitive, inputs, outputs, equation.params)


Plan = Callable[[Site, Target], tuple[Program, list[Decision]]]


def plan(site: Site, target: Target) -> tuple[Program, list[Decision]]:
    """Returns the program of kernels and other steps that a site runs, and the decision for each of its products."""
    program, reuse = as_program(site.primitive, site.inputs, site.outputs, dict(site.params))
    with scopes.as_traced(program.avals()):
        return partition(program, target, reuse)


def decisions(jaxpr: core.Jaxpr, target: Target, plan: Plan) -> Iterator[Decision]:
    """Yields the decision for each product in program order, including those inside control flow and calls."""
    outsiders = _outsiders(jaxpr)
    for equation in jaxpr.eqns:
        if scope.choice_of(equation) and equation.primitive.name not in BODIES:
            yield from _left_alone(equation, None)
        if equation.primitive not in PRIMITIVES:
            yield from _nested(equation.primitive, equation.params, target, plan)
            continue
        fused, found = plan(Site.at(equation), target)
        if equation.primitive is region_p and found and not found[-1].products[0].params["spec"].loose:
            ended = dict.fromkeys(outsiders[x] for x in equation.outvars if x in outsiders)
            found = [*found[:-1], replace(found[-1], unfused=[*found[-1].unfused, *ended])]
        yield from found
        for step in fused.steps:
            yield from _nested(step.primitive, step.params, target, plan)


def _left_alone(equation: core.JaxprEqn, reason: str | None) -> Iterator[Decision]:
    """Yields a decision, with its reason, for each dot that `fuse` left to XLA in the equation or nested in it."""
    if equation.primitive.name in DOTS:
        operands, results = ([Value(atom.aval) for atom in atoms] for atoms in (equation.invars, equation.outvars))
        reason = reason or dots.refusal([x.aval for x in operands], results[0].aval, equation.params)
        step = Step(equation.primitive, equation.params, operands, results)
        yield Decision([step], reason or "it is a derivative of a dot that fuse left as it was")
    for inner in core.jaxprs_in_params(equation.params):
        for each in inner.eqns:
            yield from _left_alone(each, reason or f"it is inside {equation.primitive.name}, which fuse does not enter")


def _outsiders(jaxpr: core.Jaxpr) -> dict[core.Var, tuple[Step, str]]:
    """Maps each variable that is read by a step which no region can hold to that step and the reason."""
    steps = (Step(equation.primitive, equation.params, (), (), equation) for equation in jaxpr.eqns)
    return {
        atom: (step, reason)
        for equation, step in zip(jaxpr.eqns, steps)
        if (reason := why_outside(step))
        for atom in equation.invars
        if isinstance(atom, core.Var)
    }


def _nested(primitive: core.Primitive, params: Any, target: Target, plan: Plan) -> Iterator[Decision]:
    """Yields the decisions for the jaxprs among a primitive's parameters."""
    if primitive.name == "shard_map":
        manual = params.get("manual_axes") or params["newly_manual_axes"]
        automatic = any(size > 1 for name, size in params["mesh"].shape.items() if name not in manual)
        target = replace(target, shards=params["mesh"].size if automatic else 1)
    for inner in core.jaxprs_in_params(params):
        yield from decisions(inner, target, plan)
