"""Turns an elementwise step of arrays into the same step of scalars, with any custom derivative that it has."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutlass.epilogue import operations
from jax_cutlass.ir import scopes
from jax_cutlass.ir.program import Program, Step, Value, has_effects, inline, trace

_CALL = "custom_jvp_call"
_COPIES = ("broadcast_in_dim", "copy", "pvary", "name", "stage")


def scalar(dtype: Any, constant: Any = None) -> Value:
    return Value(jax.core.ShapedArray((), dtype), None if constant is None else np.asarray(constant, dtype).reshape(()))


def is_pointwise(step: Step) -> bool:
    """Returns whether each element of the step's result, and of its derivative, needs only one of each input."""
    if step.name != _CALL:
        return step.name == "stop_gradient" or operations.refusal(step) is None
    if len(step.outputs) != 1 or has_effects(step):
        return False
    ranks = {value.aval.ndim for value in step.inputs} - {0, step.outputs[0].aval.ndim}
    return not ranks and _is_pointwise(_body(step)) and _is_pointwise(_derivative(step))


def applied(step: Step, inputs: Sequence[Value], steps: list[Step]) -> Value:
    """Appends the form for scalars of a step that is pointwise. Returns its result."""
    if step.name == _CALL:
        with scopes.as_traced(()):
            program, _ = trace(lambda *args: [_call(step, *args)], [value.aval for value in inputs])
        return inline(program, inputs, steps)[0]
    steps.append(Step(step.primitive, _params(step), inputs, [scalar(step.outputs[0].aval.dtype)]))
    return steps[-1].outputs[0]


def _params(step: Step) -> dict[str, Any]:
    changes = {"sharding": None, "weak_type": False}
    return {name: changes.get(name, value) for name, value in step.params.items()}


def _body(call: Step) -> Program:
    inputs = [Value(value.aval) for value in call.inputs]
    return Program(inputs, [call.reading(inputs)], call.outputs).undifferentiable()


def _derivative(call: Step) -> Program | None:
    """Returns the program from the call's inputs and the tangents of its floats to its tangent, if that is closed."""
    avals = [value.aval for value in call.inputs]
    floats = [index for index, aval in enumerate(avals) if jnp.issubdtype(aval.dtype, jnp.floating)]
    floats = [index for index in floats if index >= call.params["num_consts"]]

    def tangent(*args: Any) -> list[Any]:
        def function(*chosen: Any) -> Any:
            return call.bind(*(dict(enumerate(args[: len(avals)])) | dict(zip(floats, chosen))).values())[0]

        return [jax.jvp(function, [args[index] for index in floats], list(args[len(avals) :]))[1]]

    try:
        program, captured = trace(tangent, [*avals, *(avals[index] for index in floats)])
    except Exception:  # If the function is ever differentiated, JAX raises the rule's error itself.
        return None
    return None if captured or call.params["num_consts"] else program


def _is_pointwise(program: Program | None) -> bool:
    def keeps_axes(step: Step) -> bool:
        axes = step.params.get("broadcast_dimensions", ())
        return step.name in _COPIES and tuple(axes) in ((), tuple(range(step.outputs[0].aval.ndim)))

    if program is None or any(step.name in ("custom_vjp_call", "remat2") for step in program.steps):
        return False
    whole = program.undifferentiable()
    constants = (x.constant for step in whole.steps for x in step.inputs if x.constant is not None)
    is_closed = not any(isinstance(each, jax.Array) or np.ndim(each) for each in constants)
    return is_closed and all(keeps_axes(step) or is_pointwise(step) for step in whole.steps)


def _call(step: Step, *args: Any) -> Any:
    """Applies a function with a custom derivative to scalars."""

    @jax.custom_jvp
    def function(*args: Any) -> Any:
        return _evaluated(_body(step), args)

    @function.defjvp
    def _(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        derivative = _derivative(step)
        if derivative is None or not _is_pointwise(derivative):  # Only a call inside another's rule is unchecked.
            raise NotImplementedError("A custom derivative of attention's scores has one that is not elementwise.")
        floats = [tangent for tangent in tangents if tangent.dtype != jax.dtypes.float0]
        return function(*primals), _evaluated(derivative, [*primals, *floats])

    return function(*args)


def _evaluated(program: Program, args: Sequence[Any]) -> Any:
    known = dict(zip(program.inputs, args, strict=True))

    def read(value: Value) -> Any:
        return known[value] if value in known else np.asarray(value.constant, value.aval.dtype)

    for step in program.steps:
        if step.name in _COPIES:
            known[step.outputs[0]] = read(step.inputs[0])
            continue
        bind = (
            functools.partial(_call, step) if step.name == _CALL else Step(step.primitive, _params(step), (), ()).bind
        )
        known[step.outputs[0]] = bind(*map(read, step.inputs))
    return read(program.outputs[0])
