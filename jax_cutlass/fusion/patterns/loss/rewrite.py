"""Replaces each recognised loss of a program, and leaves a note of what became of it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from jax import lax
from jax.extend import core

from jax_cutlass.fusion.patterns.graph import Graph, spliced
from jax_cutlass.fusion.patterns.loss.gain import why_no_gain
from jax_cutlass.fusion.patterns.loss.match import Match, heads, is_differentiated, matched, with_open_heads
from jax_cutlass.fusion.patterns.loss.replacement import Replacement, inputs_of
from jax_cutlass.fusion.patterns.notes import Note, noted
from jax_cutlass.fusion.regroup import tracking_variation
from jax_cutlass.fusion.softmax_calls import with_closed_calls, with_open_calls
from jax_cutlass.ir import closures, scopes
from jax_cutlass.ir.program import Program, Step, Value
from jax_cutlass.runtime import jax_internals

_FUSED = "was recognised, and runs with its head's product"
_OUTSIDE = "would be fused with fuse inside grad, as in loss = jax_cutlass.fuse(loss)"


def with_losses(program: Program) -> Program:
    """Returns the program with the operation of `loss/` in place of each loss that is to run on it."""
    opened, calls = with_open_calls(with_open_heads(program))
    whole, live = functools.cache(lambda: Graph(opened)), functools.cache(lambda: Graph(opened.pruned()))
    # Where only a gradient is returned, the loss that it comes from is dead. Elsewhere, a dead reader is no obstacle.
    tried = ((head, whole() if is_differentiated(head) else live()) for head in heads(opened))
    found = [
        (head.step, each) for head, graph in tried if head.step in graph.positions and (each := matched(graph, head))
    ]
    if not found:
        return program
    return with_closed_calls(tracking_variation(lambda _: _rewritten(live(), found), program), calls)


def _rewritten(graph: Graph, found: Sequence[tuple[Step, Match | str]]) -> Program:
    outcomes: dict[Step, str] = {}
    replacements: dict[Step, list[Step]] = {}
    removed: set[Step] = set()
    for head, match in found:
        result = match if isinstance(match, str) else _replacement(match)
        if isinstance(result, str):
            outcomes[head] = f"was not fused, since {result}"
        elif result is None:
            outcomes[head] = _OUTSIDE
        else:
            assert isinstance(match, Match)
            replacements[head] = result
            removed.update(match.steps)
    kept = {head: [_with_note(head, outcome)] for head, outcome in outcomes.items()}
    program = spliced(graph.program, kept | replacements, removed)
    if program is None:
        outcome = "was not fused, since its labels or its weights depend on logits"
        program = spliced(graph.program, kept | {head: [_with_note(head, outcome)] for head in replacements}, ())
    assert program
    return program


def _with_note(step: Step, outcome: str) -> Step:
    assert step.origin
    return replace(step, origin=noted(step.origin, Note("loss", outcome)))


def _replacement(match: Match) -> list[Step] | str | None:
    """Returns the steps that compute the match's results, or why there are none, or None if it is too late for them."""
    spec, reasons = match.head.spec, list[str]()
    if spec.implementation == "auto" and spec.for_gain and (reason := why_no_gain(match)):
        return reason

    def results(*arrays: Any) -> Sequence[Any]:
        replacement = Replacement(match, arrays)
        reasons.extend(filter(None, [replacement.loss.refusal()]))
        return [] if reasons or is_differentiated(match.head) else replacement.results()

    try:
        steps = _traced(results, inputs_of(match), list(match.results), _with_note(match.head.step, _FUSED))
    except Exception as error:
        if not jax_internals.is_sharding_error(error):
            raise
        return "its Explicit shardings do not carry over to the head's operands"
    return reasons[0] if reasons else steps or None


def _traced(function: Callable[..., Any], inputs: Sequence[Value], outputs: Sequence[Value], like: Step) -> list[Step]:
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
