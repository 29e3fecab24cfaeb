"""Replaces each recognised loss of a program, and leaves a note of what became of it."""

import functools
from collections.abc import Sequence
from typing import Any

from jax_cutlass.fusion.patterns.graph import Graph, spliced, traced
from jax_cutlass.fusion.patterns.loss.gain import why_no_gain
from jax_cutlass.fusion.patterns.loss.match import Match, heads, is_differentiated, matched, with_open_heads
from jax_cutlass.fusion.patterns.loss.replacement import Replacement, inputs_of
from jax_cutlass.fusion.patterns.notes import with_note
from jax_cutlass.fusion.regroup import tracking_variation
from jax_cutlass.fusion.softmax_calls import with_closed_calls, with_open_calls
from jax_cutlass.ir.program import Program, Step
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
    kept = {head: [with_note(head, "loss", outcome)] for head, outcome in outcomes.items()}
    program = spliced(graph.program, kept | replacements, removed)
    if program is None:
        outcome = "was not fused, since its labels or its weights depend on logits"
        program = spliced(graph.program, kept | {head: [with_note(head, "loss", outcome)] for head in replacements}, ())
    assert program
    return program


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
        steps = traced(results, inputs_of(match), list(match.results), with_note(match.head.step, "loss", _FUSED))
    except Exception as error:
        if not jax_internals.is_sharding_error(error):
            raise
        return "its Explicit shardings do not carry over to the head's operands"
    return reasons[0] if reasons else steps or None
