"""Holds the helpers that the primitives' transformation rules share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import mlir, partial_eval

from jax_cutlass.runtime import jax_internals


def composite(name: str, function: Callable[..., Any], multiple_results: bool = False) -> core.Primitive:
    """Returns a primitive that is typed, run and lowered as the plain JAX function, which gets its parameters too."""
    primitive = core.Primitive(name)
    primitive.multiple_results = multiple_results

    @primitive.def_abstract_eval
    def abstract_eval(*avals: Any, **params: Any) -> Any:
        results = jax.make_jaxpr(functools.partial(function, **params))(*avals).out_avals
        return results if multiple_results else results[0]

    primitive.def_impl(function)
    jax_internals.expand_for_other_interpreters(primitive, function)
    mlir.register_lowering(primitive, mlir.lower_fun(function, multiple_results))
    return primitive


def leading(operands: Sequence[jax.Array], axes: Sequence[int | None]) -> list[jax.Array]:
    """Returns the operands with the mapped axis first. An unmapped operand is broadcast along it."""
    size = next(x.shape[axis] for x, axis in zip(operands, axes) if axis is not None)
    return [lax.broadcast(x, (size,)) if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, axes)]


def substituted(values: Sequence[Any], positions: Sequence[int], replacements: Sequence[Any]) -> list[Any]:
    """Returns the values with the replacements at those positions."""
    chosen = dict(zip(positions, replacements, strict=True))
    return [chosen.get(index, value) for index, value in enumerate(values)]


def eliminates(primitive: core.Primitive, rule: Callable[[Sequence[bool], Any], Any]) -> None:
    """Registers a rule for dead-code elimination, which gets which results are used and the equation.

    jax 0.12 passes another argument between those two, and it is dropped.
    """
    partial_eval.dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])
