"""Finds what lowering will make of each product in a jaxpr."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from jax.extend import core

from jax_cutlass.attention import dispatch as attention
from jax_cutlass.attention import unfused
from jax_cutlass.attention.primitives import ATTENTION
from jax_cutlass.chains import primitive as chains
from jax_cutlass.chains.primitive import chain_p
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
OPERATIONS = (*PRIMITIVES, *ATTENTION, chain_p)  # These are all the primitives that may run on kernels.
OUTSIDE = "it is outside fuse"  # This is the reason for a dot that the library was never given.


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
    if site.primitive in ATTENTION:
        return attention.plan(site.primitive, site.inputs, site.outputs, dict(site.params)["work"], target)
    if site.primitive is chain_p:
        return chains.plan(dict(site.params)["chain"], target)
    program, reuse = as_program(site.primitive, site.inputs, site.outputs, dict(site.params))
    with scopes.as_traced(program.avals()):
        return partition(program, target, reuse)


@dataclass(frozen=True)
class Nesting:
    """The calls and the control flow around a jaxpr."""

    callers: tuple[core.JaxprEqn, ...] = ()  # The outermost comes first.
    repeats: int = 1  # How often the jaxpr runs, over the steps of scans and the devices of shard maps.
    hidden: str | None = None  # Why `fuse` does not see the jaxpr, if it is in a fused function all the same.


@dataclass(eq=False, kw_only=True)
class Located(Decision):
    """A decision, with the equation that it was made for and the jaxpr that holds that."""

    equation: core.JaxprEqn
    jaxpr: core.Jaxpr
    nesting: Nesting


def decisions(jaxpr: core.Jaxpr, target: Target, plan: Plan, nesting: Nesting | None = None) -> Iterator[Located]:
    """Yields the decision for each product and dot in program order, including those inside control flow and calls."""
    outsiders, nesting = _outsiders(jaxpr), nesting or Nesting()
    for equation in jaxpr.eqns:
        found, steps = [], [Step(equation.primitive, equation.params, (), (), equation)]
        if equation.primitive.name in DOTS:
            found = [_left_alone(equation, nesting)]
        elif equation.primitive in OPERATIONS:
            fused, found = plan(Site.at(equation), target)
            steps = list(fused.steps)
            if equation.primitive is region_p and found and not found[-1].products[0].params["spec"].loose:
                ended = dict.fromkeys(outsiders[x] for x in equation.outvars if x in outsiders)
                found = [*found[:-1], replace(found[-1], unfused=[*found[-1].unfused, *ended])]
        yield from (Located(**vars(each), equation=equation, jaxpr=jaxpr, nesting=nesting) for each in found)
        for step in steps:
            for inner in core.jaxprs_in_params(step.params):
                yield from decisions(inner, _target_inside(step, target), plan, _inside(step, equation, nesting))


def _left_alone(equation: core.JaxprEqn, nesting: Nesting) -> Decision:
    """Returns the decision for one of JAX's own dots, which never became a product."""
    step = step_of(equation)
    if reason := unfused.reason_of(equation):
        return Decision([step], reason)
    if nesting.hidden or not scope.choice_of(equation):
        return Decision([step], nesting.hidden or OUTSIDE)
    reason = dots.refusal([x.aval for x in step.inputs], step.outputs[0].aval, equation.params)
    return Decision([step], reason or "it is a derivative of a dot that fuse left as it was")


def step_of(equation: core.JaxprEqn) -> Step:
    """Returns the equation as a step on values of its own."""
    operands, results = ([Value(atom.aval) for atom in atoms] for atoms in (equation.invars, equation.outvars))
    return Step(equation.primitive, equation.params, operands, results, equation)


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


def _inside(step: Step, equation: core.JaxprEqn, nesting: Nesting) -> Nesting:
    """Returns the nesting of the jaxprs among the parameters of a step, which is the equation or a part of it."""
    repeats, hidden = step.params["length"] if step.name == "scan" else 1, nesting.hidden
    if step.name == "shard_map":
        repeats = math.prod(step.params["mesh"].shape[name] for name in _manual_axes(step))
    if not hidden and scope.choice_of(equation) and step.name not in BODIES:
        hidden = f"it is inside {step.name}, which fuse does not enter"
    return Nesting((*nesting.callers, equation), nesting.repeats * (repeats if isinstance(repeats, int) else 1), hidden)


def _target_inside(step: Step, target: Target) -> Target:
    """Returns the target of the jaxprs among the step's parameters."""
    if step.name != "shard_map":
        return target
    mesh = step.params["mesh"]
    automatic = any(size > 1 for name, size in mesh.shape.items() if name not in _manual_axes(step))
    return replace(target, shards=mesh.size if automatic else 1)


def _manual_axes(shard_map: Step) -> Iterable[str]:
    return shard_map.params.get("manual_axes") or shard_map.params["newly_manual_axes"]
