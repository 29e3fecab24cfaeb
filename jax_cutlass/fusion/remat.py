"""Lets the policies of `jax.checkpoint` see products and attention as dots or convolutions, inside a region too."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax import ad_checkpoint, lax
from jax.extend import core
from jax.interpreters import partial_eval

from jax_cutlass.attention.primitives import forward_p
from jax_cutlass.ir.program import Program, Step, Value, emit, trace
from jax_cutlass.primitives import residuals
from jax_cutlass.primitives.product import product_p
from jax_cutlass.primitives.region import as_program, call, region_p
from jax_cutlass.runtime import jax_internals
from jax_cutlass.variants.grouped.primitive import grouped_p

Policy = Callable[..., Any]


def _ask(policy: Policy, step: Step) -> Any:
    """Asks the policy what to do with a step's results.

    The answer is false to recompute them, an `Offloadable` to offload them, and any other true value to save them.
    """
    primitive, params, inputs = step.primitive, step.params, step.inputs
    if primitive in (product_p, grouped_p):
        spec, inputs = params["spec"], inputs[:2]
        primitive, params = spec.variant.as_lax(spec)
        params = dict(params, precision=spec.precision, preferred_element_type=spec.dtype, out_sharding=spec.sharding)
    elif primitive is forward_p:  # It counts as a dot with a batch, and is never offloaded.
        params = {"dimension_numbers": (((), ()), ((0,), (0,))), "precision": None, "preferred_element_type": None}
        answer = policy(lax.dot_general_p, *(value.aval for value in inputs[:2]), **params, out_sharding=None)
        return answer is not ad_checkpoint.Recompute and bool(answer) and not _offloads(answer)
    answer = policy(primitive, *(value.aval for value in inputs), **params)
    return answer is not ad_checkpoint.Recompute and answer


def _unstaged(atoms: Sequence[Any], staged: Sequence[bool]) -> list[core.Var]:
    return [atom for atom, is_staged in zip(atoms, staged) if isinstance(atom, core.Var) and not is_staged]


def _split(policy: Policy, unknown: Sequence[bool], staged: Sequence[bool], equation: core.JaxprEqn) -> Any:
    """Splits an equation under a checkpoint policy, as JAX's partial evaluation rule.

    Returns the forward equation, the backward equation, which results are unknown, which are staged, and the residuals.
    """
    count, everything = len(equation.outvars), _unstaged(equation.invars, staged)
    if any(unknown):
        return None, equation, [True] * count, [True] * count, everything
    inputs, outputs = ([atom.aval for atom in atoms] for atoms in (equation.invars, equation.outvars))
    program, _ = as_program(equation.primitive, inputs, outputs, equation.params)
    answers = {step: answer for step in program.steps if (answer := _ask(policy, step))}
    if not answers:
        return equation, equation, [False] * count, [True] * count, everything
    if len(answers) == len(program.steps) and not any(map(_offloads, answers.values())):
        return equation, None, [False] * count, [False] * count, []

    forward, again = _around_saved_values(program, answers)
    saved = forward.outputs[count:]
    atoms: dict[Value, Any] = dict(zip(program.inputs, equation.invars)) | {x: core.Var(x.aval) for x in saved}
    read, is_staged = [atoms[value] for value in again.inputs], dict(zip(program.inputs, staged))
    written = [*equation.outvars, *(atoms[value] for value in saved)]
    return (
        equation.replace(outvars=written, primitive=region_p, params={"program": forward, "reuse": ()}),
        equation.replace(invars=read, primitive=region_p, params={"program": again, "reuse": ()}),
        [False] * count,
        [True] * count,
        _unstaged(read, [is_staged.get(value, False) for value in again.inputs]),
    )


def _saved_values(program: Program, answers: Mapping[Step, Any]) -> tuple[residuals.Saving, dict[Value, Any]]:
    """Returns what is saved of the steps that a policy has chosen, and the policy's answer for each saved value."""
    saving = residuals.Saving(program)
    return saving, {
        saving.add(value, step.params["spec"].narrow_dtype if step.primitive is product_p else None): answer
        for step, answer in answers.items()
        for value in step.outputs
    }


def _around_saved_values(program: Program, answers: Mapping[Step, Any]) -> tuple[Program, Program]:
    """Returns a forward program that also returns the values to save, and one that recomputes from those."""
    saving, fates = _saved_values(program, answers)
    again = saving.restored(program, program.outputs)
    away = {x: _move(x, fates[x].dst) for x in again.inputs if _offloads(fates.get(x))}
    back = [replace(_move(step.outputs[0], fates[x].src), outputs=[x]) for x, step in away.items()]
    stored = {x: away[x].outputs[0] if x in away else x for x in again.inputs if x in fates}
    steps = [*program.steps, *saving.rounding, *away.values()]
    forward = Program(program.inputs, steps, [*program.outputs, *stored.values()]).pruned()
    return forward, Program([stored.get(x, x) for x in again.inputs], [*back, *again.steps], again.outputs)


def _offloads(answer: Any) -> bool:
    return isinstance(answer, ad_checkpoint.Offloadable)


def _put(array: jax.Array, kind: str) -> jax.Array:
    """Moves the array to device memory if `kind` is "device", and otherwise to host memory."""
    return jax.device_put(array, jax.memory.Space.Device if kind == "device" else jax.memory.Space.Host)


def _move(value: Value, kind: str) -> Step:
    """Returns a step that moves the value to that kind of memory."""
    (step,) = trace(lambda array: [_put(array, kind)], [value.aval])[0].steps
    return replace(step, inputs=[value])


def _split_remat3(primitive: core.Primitive, policy: Policy | None, *args: Any, **params: Any) -> Any:
    """Runs a primitive under a policy of `jax_remat3`. Returns its results, and a function that recomputes them."""

    def whole(*operands: Any) -> list[Any]:
        return jax.tree.leaves(primitive.bind(*operands, **params))

    inputs = [jax.typeof(arg) for arg in args]
    program, _ = as_program(primitive, inputs, jax.tree.leaves(primitive.abstract_eval(*inputs, **params)[0]), params)
    answers = {step: answer for step in program.steps if policy and (answer := _ask(policy, step))}
    if not answers:
        return whole(*args), whole
    saving, fates = _saved_values(program, answers)
    forward = Program(program.inputs, [*program.steps, *saving.rounding], [*program.outputs, *fates])
    results, count = call(forward, args), len(program.outputs)
    stored = [_put(x, fate.dst) if _offloads(fate) else x for x, fate in zip(results[count:], fates.values())]
    unrounded = {step.outputs[0]: step.inputs[0] for step in saving.rounding}
    again = _reading(program, {unrounded.get(value, value): Value(value.aval) for value in fates})

    def recompute(*operands: Any) -> list[Any]:
        saved = [_put(x, fate.src) if _offloads(fate) else x for x, fate in zip(stored, fates.values())]
        return call(again, [*operands, *saved])

    return results[:count], recompute


def _reading(program: Program, saved: Mapping[Value, Value]) -> Program:
    """Returns the program with new inputs in place of the saved values, whose steps then only give them tangents."""

    def restored(stored: jax.Array, fresh: jax.Array) -> list[jax.Array]:
        return [_with_tangent_of(stored.astype(fresh.dtype), fresh)]

    def substitute(step: Step, steps: list[Step]) -> list[Value]:
        steps.append(step)
        return [emit(restored, [saved[x], x], step, steps)[0] if x in saved else x for x in step.outputs]

    return replace(program.substituted(substitute), inputs=[*program.inputs, *saved.values()])


@jax.custom_jvp
def _with_tangent_of(saved: jax.Array, fresh: jax.Array) -> jax.Array:
    return saved


_with_tangent_of.defjvp(lambda primals, tangents: (primals[0], tangents[1]))

for _primitive in (product_p, grouped_p, region_p):
    partial_eval.partial_eval_jaxpr_custom_rules[_primitive] = _split
    jax_internals.register_remat3(_primitive, functools.partial(_split_remat3, _primitive))
partial_eval.partial_eval_jaxpr_custom_rules[forward_p] = _split
