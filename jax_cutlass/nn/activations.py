"""Finds along which axes devices may share the work of a gated activation, from the steps that it traces."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp

from jax_cutlass.epilogue import operations
from jax_cutlass.ir.program import IDENTITIES, Program, Step, trace

Gated = Callable[..., Any]


def can_divide_rows(gated: Gated, width: int) -> bool:
    """Returns whether devices may each have some of the rows, which the activation must then keep apart."""
    own = _steps(gated, 2, width)
    if not all(_is_elementwise(step) or _keeps_rows(step) for step in own.steps):
        return False
    is_alike = all(each.aval.shape[:-1] in ((), (1,)) for each in own.inputs[:-2])
    return is_alike and _outline(own) == _outline(_steps(gated, 3, width))


def can_divide_width(gated: Gated, width: int) -> bool:
    """Returns whether devices may each have some of the hidden values, which it must then treat alike."""
    own = _steps(gated, 2, width)
    if not all(map(_is_elementwise, own.steps)) or any(each.aval.ndim for each in own.inputs[:-2]):
        return False
    return _outline(own) == _outline(_steps(gated, 2, 2 * width))


def frozen(gated: Gated, width: int, dtype: Any) -> Gated:
    """Returns the activation as it traces now on so many hidden values of one row, mapped over all of them."""
    with jax.numpy_dtype_promotion("standard"):
        wide = jnp.promote_types(dtype, jnp.float32)
    program, captured = _traced(gated, (1, width), wide)

    def mapped(gate: jax.Array, up: jax.Array) -> jax.Array:
        blocks = (each.astype(wide).reshape(len(each), -1, 1, width) for each in (gate, up))
        return jax.vmap(jax.vmap(lambda *own: program(*captured, *own)[0]))(*blocks).reshape(gate.shape)

    return mapped


def _traced(gated: Gated, shape: tuple[int, int], dtype: Any) -> tuple[Program, list[Any]]:
    hidden = jax.core.ShapedArray(shape, dtype)
    return trace(lambda gate, up: [jnp.broadcast_to(gated(gate, up), shape)], [hidden, hidden])


def _steps(gated: Gated, rows: int, width: int) -> Program:
    return _traced(gated, (rows, width), jnp.float32)[0].undifferentiable()


def _is_elementwise(step: Step) -> bool:
    is_scalar = not any(each.aval.ndim for each in step.inputs) and step.name != "iota"
    return is_scalar or step.name in IDENTITIES or operations.refusal(step) is None


def _keeps_rows(step: Step) -> bool:
    return step.name == "broadcast_in_dim" or (step.name.startswith("reduce_") and step.params.get("axes") == (1,))


def _outline(program: Program) -> list[Hashable]:
    """Returns the steps' names and constants, which tell whether an activation computes with its shape."""
    constants = (each.key() for step in program.steps for each in step.inputs if each.constant is not None)
    return [*(step.name for step in program.steps), *constants]
