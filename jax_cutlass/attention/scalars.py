"""Runs a score function in any context, and frees it of the one in which it was traced.

A traced program holds the mesh of its caller, and inside `shard_map` the axes over which each value varies. Attention's
rules and its shards run it under other meshes.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend import core
from jax.sharding import AbstractMesh

from jax_cutlass.attention.spec import Score
from jax_cutlass.epilogue import operations
from jax_cutlass.ir import scopes
from jax_cutlass.ir.program import Program, Step, Value, trace
from jax_cutlass.primitives.product import vary_alike

_CUSTOM = "custom_jvp_call"


def _is_cast(step: Step) -> bool:
    """Returns whether the step changes neither a value nor its derivative, nor where the elements of an array lie."""
    is_move = step.name in ("reshard", "broadcast_in_dim", "reshape", "squeeze", "transpose")
    is_scalar_move = is_move and not (step.inputs[0].aval.shape or step.outputs[0].aval.shape)
    return is_scalar_move or step.name in ("pvary", "copy", "name", "stage")


def refusal(step: Step) -> str | None:
    """Returns why a kernel cannot run this step of a score function, or None if it can."""
    if step.name == _CUSTOM:
        body = _body(step)
        if any(isinstance(x.constant, jax.core.Tracer) for x in _rule(step, body).readers()):
            return "its score function has a custom derivative that closes over a traced array"
        return next(filter(None, map(refusal, body.steps)), None)
    reason = None if _is_cast(step) or step.name == "stop_gradient" else operations.refusal(step)
    if not reason and any(value.aval.shape for value in (*step.inputs, *step.outputs)):
        reason = "it works on more than one number"
    return reason and f"its score function uses {step.name}, and {reason}"


def evaluate(program: Program, args: Sequence[Any]) -> list[Any]:
    """Runs the program under the current mesh, on values that may vary over any of its axes."""
    known = dict(zip(program.inputs, args, strict=True))

    def read(value: Value) -> Any:
        if value in known or isinstance(value.constant, jax.core.Tracer):
            return known.get(value, value.constant)
        return np.asarray(value.constant, value.aval.dtype)  # JAX's own literals have a mesh too.

    for step in program.steps:
        results = operands = list(map(read, step.inputs))
        if step.name == _CUSTOM:
            results = _with_custom_rule(step)(*vary_alike(*operands))
        elif not _is_cast(step):
            is_opaque = any(core.jaxprs_in_params(step.params))
            result = (step if is_opaque else _unplaced(step)).bind(*vary_alike(*operands))
            results = result if step.primitive.multiple_results else [result]
        known.update(zip(step.outputs, results))
    return list(map(read, program.outputs))


def _unplaced(step: Step) -> Step:
    """Returns the step without the context in which it was traced."""
    return replace(
        step, origin=None, params={**step.params, "sharding": None} if "sharding" in step.params else step.params
    )


def _body(step: Step) -> Program:
    """Returns what a step with a custom derivative computes, as a program of all its operands."""
    inputs = [replace(value, constant=None) for value in step.inputs]
    return Program(inputs, [step.reading(inputs)], step.outputs).undifferentiable()


def _rule(step: Step, body: Program) -> Program:
    return _derivative(Program(body.inputs, [step.reading(body.inputs)], step.outputs))


def _with_custom_rule(step: Step) -> Callable[..., Any]:
    """Returns a function with the value and the derivative of a `custom_jvp` call, which runs in any context."""
    body = _body(step)
    function = jax.custom_jvp(lambda *args: evaluate(body, args))
    rule = functools.cache(lambda: _rule(step, body))

    @function.defjvp
    def jvp(primals: Any, tangents: Any) -> Any:
        moving = [tangent for value, tangent in zip(body.inputs, tangents) if _is_float(value.aval)]
        found = evaluate(rule(), [*primals, *moving])
        results, changes = found[: len(step.outputs)], iter(found[len(step.outputs) :])
        results = vary_alike(*results, *primals)[: len(results)]
        return results, [next(changes) if _is_float(x) else jax.custom_derivatives.zero_from_primal(x) for x in results]

    return function


def _is_float(aval: Any) -> bool:
    return bool(jnp.issubdtype(aval.dtype, jnp.inexact))


def _derivative(program: Program) -> Program:
    """Returns a program from the inputs and the tangents of their floats to the same of the outputs."""
    avals = [value.aval for value in program.inputs]
    moving = [index for index, aval in enumerate(avals) if _is_float(aval)]

    def joint(*args: Any) -> list[Any]:
        def varied(*changed: Any) -> list[Any]:
            given = dict(enumerate(args[: len(avals)])) | dict(zip(moving, changed))
            return program(*given.values())

        results, changes = jax.jvp(varied, [args[index] for index in moving], list(args[len(avals) :]))
        return [*results, *(change for x, change in zip(results, changes) if _is_float(x))]

    return traced(joint, [*avals, *(avals[index] for index in moving)])


def traced(function: Callable[..., Sequence[Any]], avals: Sequence[Any]) -> Program:
    """Returns the function as a program, in which the arrays that it closes over are constants."""
    with scopes.as_traced(avals):
        program, captured = trace(function, avals)
    for value, array in zip(program.inputs, captured):
        value.constant = array
    return replace(program, inputs=program.inputs[len(captured) :])


@dataclass(frozen=True)
class _Meaning:
    """A score function, compared by its value and its derivative. JAX traces a custom rule anew for each call."""

    key: Hashable
    score: Score = field(compare=False)


@functools.lru_cache(maxsize=1024)
def _first_with(meaning: _Meaning) -> Score:
    return meaning.score


def portable(score: Score) -> Score:
    """Returns an equivalent score function whose types name no mesh. Equal functions give equal results."""
    has_rules = any(step.name == _CUSTOM for step in score.program.steps)
    if has_rules:
        _derivative(score.program)  # JAX keeps its first trace of each rule, which must be under the caller's mesh.
    avals = [ShapedArray((), x.aval.dtype, weak_type=x.aval.weak_type) for x in score.program.inputs]
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
        program = traced(lambda *args: evaluate(score.program, args), avals)
        free = replace(score, program=replace(program, steps=list(map(_unplaced, program.steps))))
        if not has_rules:
            return free
        signatures = (each.undifferentiable().signature() for each in (program, _derivative(program)))
        return _first_with(_Meaning((*signatures, score.operands, score.fill, score.loose), free))
