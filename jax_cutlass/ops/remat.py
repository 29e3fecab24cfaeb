"""Lets the policies of `jax.checkpoint` see a product as a dot, inside a region too."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from jax import ad_checkpoint
from jax.extend import core
from jax.extend.core import primitives
from jax.interpreters import partial_eval

from jax_cutlass.epilogue.program import Program, Step, Value
from jax_cutlass.ops import residuals
from jax_cutlass.ops.product import dimension_numbers, product_p
from jax_cutlass.ops.region import region_p

Policy = Callable[..., Any]


def _saves(policy: Policy, primitive: core.Primitive, avals: Sequence[Any], params: Any) -> bool:
    """What a policy would offload stays on the device."""
    if primitive is product_p:
        spec, primitive = params["spec"], primitives.dot_general_p
        params = {
            "dimension_numbers": dimension_numbers(spec),
            "precision": spec.precision,
            "preferred_element_type": spec.dtype,
            "out_sharding": spec.sharding,
        }
    answer = policy(primitive, *avals, **params)
    return bool(answer) and answer is not ad_checkpoint.Recompute


def _unstaged(atoms: Sequence[Any], staged: Sequence[bool]) -> list[core.Var]:
    return [atom for atom, is_staged in zip(atoms, staged) if isinstance(atom, core.Var) and not is_staged]


def _split(policy: Policy, unknown: Sequence[bool], staged: Sequence[bool], equation: core.JaxprEqn) -> Any:
    """The forward equation, the backward one, which results are unknown, which are staged, and the residuals."""
    count, everything = len(equation.outvars), _unstaged(equation.invars, staged)
    if any(unknown):
        return None, equation, [True] * count, [True] * count, everything
    if equation.primitive is product_p:
        if _saves(policy, product_p, [atom.aval for atom in equation.invars], equation.params):
            return equation, None, [False], [False], []
    elif chosen := _chosen(policy, equation.params["program"]):
        return _split_region(chosen, staged, equation)
    return equation, equation, [False] * count, [True] * count, everything


def _chosen(policy: Policy, program: Program) -> list[Step]:
    return [x for x in program.steps if _saves(policy, x.primitive, [value.aval for value in x.inputs], x.params)]


def _split_region(chosen: Sequence[Step], staged: Sequence[bool], equation: core.JaxprEqn) -> Any:
    """The forward region also returns what is to be saved, and the backward one starts from there."""
    program: Program = equation.params["program"]
    saving = residuals.Saving(program)
    for step in chosen:
        for value in step.outputs:
            saving.add(value, step.params["spec"].narrow_dtype if step.primitive is product_p else None)
    again = saving.restored(program, program.outputs)
    saved = [value for value in again.inputs if value in saving.saved]
    forward = replace(program, steps=[*program.steps, *saving.rounding], outputs=[*program.outputs, *saved])

    atoms: dict[Value, Any] = dict(zip(program.inputs, equation.invars)) | {x: core.Var(x.aval) for x in saved}
    is_staged = dict(zip(program.inputs, staged))
    read = [atoms[value] for value in again.inputs]
    return (
        equation.replace(
            outvars=[*equation.outvars, *map(atoms.__getitem__, saved)],
            params={"program": forward.pruned(), "reuse": ()},
        ),
        equation.replace(invars=read, params={"program": again, "reuse": ()}),
        [False] * len(equation.outvars),
        [True] * len(equation.outvars),
        _unstaged(read, [is_staged.get(value, False) for value in again.inputs]),
    )


for _primitive in (product_p, region_p):
    partial_eval.partial_eval_jaxpr_custom_rules[_primitive] = _split
