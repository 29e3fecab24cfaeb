"""Replaces each recognised attention of a program, and leaves a note of what became of it."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from jax_cutlass.attention.kernels import calls
from jax_cutlass.attention.spec import Arrays
from jax_cutlass.fusion.patterns.attention import caches, replacement, shards
from jax_cutlass.fusion.patterns.attention.match import Match, first_products, matched
from jax_cutlass.fusion.patterns.attention.reading import Reading
from jax_cutlass.fusion.patterns.graph import Graph, spliced, traced
from jax_cutlass.fusion.patterns.notes import with_note
from jax_cutlass.fusion.patterns.target import expected_gpu
from jax_cutlass.fusion.regroup import tracking_variation
from jax_cutlass.fusion.scope import is_differentiated
from jax_cutlass.fusion.softmax_calls import with_closed_calls, with_open_calls
from jax_cutlass.ir.program import Program, Step, Value
from jax_cutlass.runtime import jax_internals

_SUBJECT = "attention"
_FUSED = "was recognised, and runs without writing its scores"
_OUTSIDE = "would run without writing its scores with fuse inside grad, as in loss = jax_cutlass.fuse(loss)"


def with_attention(program: Program) -> Program:
    """Returns the program with the operation of `attention/` in place of each attention that is to run on it."""
    opened, open_calls = with_open_calls(program)
    if not (products := list(first_products(opened))):
        return program

    def rewrite(_: Program) -> Program:
        whole, live = functools.cache(lambda: Graph(opened)), functools.cache(lambda: Graph(opened.pruned()))
        found: dict[Value, Reading] = {}  # Where the scores add two products, the first is taken for the attention's.
        for step, spec in products:
            graph = whole() if is_differentiated(step.origin) else live()  # A gradient may not need the result.
            if step in graph.positions and (reading := Reading(graph, step, spec)).result:
                found[reading.result] = reading
        return with_closed_calls(_rewritten(live(), [*found.values()][::-1]), open_calls) if found else program

    return tracking_variation(rewrite, program)


def _rewritten(graph: Graph, readings: Sequence[Reading]) -> Program:
    replacements: dict[Step, list[Step]] = {}
    for reading in readings:
        match = matched(reading)
        found = match if isinstance(match, str) else _replacement(match, reading)
        if found and not isinstance(found, str):
            assert isinstance(match, Match)
            replacements[graph.makers.pop(match.out.value)] = found  # A later attention must not look through it.
        else:
            outcome = f"was not fused, since {found}" if found else _OUTSIDE
            replacements[reading.product] = [with_note(reading.product, _SUBJECT, outcome)]
    program = spliced(graph.program, replacements, ())
    assert program  # A replacement reads only values that its result was computed from.
    return program


def _replacement(match: Match, reading: Reading) -> list[Step] | str:
    """Returns the steps that compute the match's result, which are none if it is too late, or why there are none."""
    reasons: list[str] = []

    def results(*inputs: Any) -> list[jax.Array]:
        arrays = replacement.arrays_of(match, inputs)
        reasons.extend(filter(None, [_objection(match, jax.tree.map(jax.typeof, arrays), reading)]))
        return [] if reasons or is_differentiated(reading.product.origin) else [replacement.result(match, arrays)]

    like = with_note(reading.product, _SUBJECT, _FUSED)
    try:
        steps = traced(results, replacement.inputs_of(match), [match.out.value], like)
    except Exception as error:
        if not jax_internals.is_sharding_error(error):
            raise
        return "its Explicit shardings do not carry over to the kernels' axes"
    return reasons[0] if reasons else steps


def _objection(match: Match, arrays: Arrays, reading: Reading) -> str | None:
    """Returns why no kernel is to run the attention on the GPU that tracing expects, or None."""
    meshes = [arrays.query.sharding.mesh, *(sharding.mesh for _, sharding in match.constraints)]
    mesh = max((mesh.abstract_mesh for mesh in meshes), key=lambda mesh: mesh.size)
    if (gpu := expected_gpu(mesh)) is None:
        return "it was traced with no GPU that has kernels, and JAX_CUTLASS_ARCH names none"
    is_optional = match.spec.implementation == "auto" and reading.spec.for_gain
    if caches.is_step_of_decoding(match, arrays, reading.graph.makers, mesh, gpu):
        return calls.why_unfit(match.spec, arrays) or (caches.why_slower(match, arrays, gpu) if is_optional else None)
    if reason := calls.refusal(match.spec, arrays, gpu):
        return reason
    return shards.why_slower(match, arrays, reading.graph.makers, mesh, gpu) if is_optional else None
