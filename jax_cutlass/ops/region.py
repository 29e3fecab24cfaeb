"""A primitive that keeps products together with the work around them, until lowering fuses them.

Its rules are JAX's own, applied to the program inside, and each result is a region again. So derivatives
and batched forms fuse just as the original does, and custom derivatives inside it are kept.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, partial_eval

from jax_cutlass.epilogue.program import Program, Value, trace
from jax_cutlass.ops.residuals import separate

# `reuse` is the index of an input whose buffer a result may overwrite, or None.
region_p = core.Primitive("jax_cutlass_region")
region_p.multiple_results = True


def call(program: Program, args: Sequence[Any], reuse: Value | None = None) -> list[Any]:
    """Runs the program as a region, passing only the arguments that it uses."""
    arrays = dict(zip(program.inputs, args, strict=True))
    program = program.returning(program.outputs)
    index = program.inputs.index(reuse) if reuse in program.inputs else None
    return region_p.bind(*map(arrays.get, program.inputs), program=program, reuse=index)


def region(function: Callable[..., Sequence[Any]], args: Sequence[Any], reuse: int | None = None) -> list[Any]:
    """Calls a function of arrays as a region."""
    program, captured = trace(function, [jax.typeof(arg) for arg in args])
    return call(program, [*captured, *args], None if reuse is None else program.inputs[len(captured) + reuse])


@region_p.def_abstract_eval
def _abstract_eval(*avals: Any, program: Program, reuse: int | None) -> list[Any]:
    return [value.aval for value in program.outputs]


def _substituted(values: Sequence[Any], positions: Sequence[int], replacements: Sequence[Any]) -> list[Any]:
    chosen = dict(zip(positions, replacements, strict=True))
    return [chosen.get(index, value) for index, value in enumerate(values)]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, program: Program, reuse: int | None) -> Any:
    moving = [index for index, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    reached = program.downstream(program.inputs[index] for index in moving)
    moved = [
        index
        for index, value in enumerate(program.outputs)
        if value in reached and jnp.issubdtype(value.aval.dtype, jnp.inexact)
    ]

    def joint(*args: Any) -> list[Any]:
        fixed, directions = args[: len(primals)], args[len(primals) :]
        results, changes = jax.jvp(
            lambda *varied: program(*_substituted(fixed, moving, varied)),
            tuple(fixed[index] for index in moving),
            directions,
        )
        return [*results, *(changes[index] for index in moved)]

    args = [*primals, *(tangents[index] for index in moving)]
    both, captured = trace(joint, [jax.typeof(arg) for arg in args])
    args, count = captured + args, len(program.outputs)
    if parts := separate(both, tangent_inputs=len(moving), primal_outputs=count):
        forward, linear = parts
        known = dict(zip(both.inputs, args))
        results = call(forward, [known[value] for value in forward.inputs])
        known.update(zip(forward.outputs, results))
        changes = call(linear, [known[value] for value in linear.inputs]) if moved else []
    else:
        results = both(*args)
        changes = results[count:]
    zeros = [ad.Zero(value.aval.to_tangent_aval()) for value in program.outputs]
    return results[:count], _substituted(zeros, moved, changes)


def _transpose(cotangents: Sequence[Any], *args: Any, program: Program, reuse: int | None) -> list[Any]:
    linear = [index for index, arg in enumerate(args) if ad.is_undefined_primal(arg)]
    reached = program.downstream(program.inputs[index] for index in linear)
    live = [
        index
        for index, cotangent in enumerate(cotangents)
        if not isinstance(cotangent, ad.Zero) and program.outputs[index] in reached
    ]
    if not live:
        return [None] * len(args)
    needed = Program(program.inputs, program.steps, [program.outputs[index] for index in live]).pruned()
    transposed = jax.linear_transpose(
        lambda *varied: needed(*_substituted(args, linear, varied)), *(args[index].aval for index in linear)
    )
    results = region(lambda *given: transposed(list(given)), [cotangents[index] for index in live])
    return _substituted([None] * len(args), linear, results)


def _batch(args: Sequence[Any], axes: Sequence[int | None], *, program: Program, reuse: int | None) -> Any:
    reached = program.downstream(value for value, axis in zip(program.inputs, axes) if axis is not None)
    out_axes = [0 if value in reached else None for value in program.outputs]
    return region(jax.vmap(program, tuple(axes), out_axes), args, reuse), out_axes


def _eliminate(used: Sequence[bool], equation: Any) -> tuple[list[bool], Any]:
    """Drops unused results, so that the kernel does not write them."""
    if not any(used):
        return [False] * len(equation.invars), None
    old, reuse = equation.params["program"], equation.params["reuse"]
    new = old.returning([value for value, wanted in zip(old.outputs, used) if wanted])
    kept = [value in new.inputs for value in old.inputs]
    return kept, equation.replace(
        invars=[atom for atom, wanted in zip(equation.invars, kept) if wanted],
        outvars=[var for var, wanted in zip(equation.outvars, used) if wanted],
        params={"program": new, "reuse": sum(kept[:reuse]) if reuse is not None and kept[reuse] else None},
    )


ad.primitive_jvps[region_p] = _jvp
ad.primitive_transposes[region_p] = _transpose
batching.primitive_batchers[region_p] = _batch
partial_eval.dce_rules[region_p] = _eliminate
