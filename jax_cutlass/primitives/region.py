"""A primitive that keeps products together with the work around them, until lowering fuses them.

Its rules are JAX's own, applied to the program inside, and each result is a region again. So derivatives
and batched forms fuse just as the original does, and custom derivatives inside it are kept.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching

from jax_cutlass.ir import scopes
from jax_cutlass.ir.program import REGION, Program, Step, Value, trace
from jax_cutlass.primitives import rules
from jax_cutlass.primitives.effects import phases
from jax_cutlass.primitives.hoisting import hoist_scales
from jax_cutlass.primitives.reach import watch
from jax_cutlass.primitives.residuals import separate
from jax_cutlass.primitives.sharing import shared_by_equal_programs

# `reuse` holds the indices of the inputs whose buffers results may overwrite.
region_p = core.Primitive(REGION)
region_p.multiple_results = True


def call(program: Program, args: Sequence[Any], reuse: Collection[Value] = ()) -> list[Any]:
    """Runs the program as a region, or as several if it has effects."""
    known = dict(zip(program.inputs, args, strict=True))
    for phase, is_region in phases(program.pruned()):
        operands = [known[value] for value in phase.inputs]
        indices = tuple(index for index, value in enumerate(phase.inputs) if value in reuse)
        results = region_p.bind(*operands, program=phase, reuse=indices) if is_region else phase(*operands)
        known.update(zip(phase.outputs, results))
    with scopes.keeping_dtypes(value.aval for value in program.outputs):
        return [known[x] if x in known else jnp.asarray(x.constant, x.aval.dtype) for x in program.outputs]


def region(function: Callable[..., Any], args: Sequence[Any], reuse: Collection[int] = ()) -> Any:
    """Calls a function of arrays, which returns a pytree of them, as a region."""
    structures = []

    def flat(*arrays: Any) -> list[Any]:
        leaves, structure = jax.tree.flatten(function(*arrays))
        structures.append(structure)
        return leaves

    program, captured = trace(flat, [jax.typeof(arg) for arg in args])
    leaves = call(program, [*captured, *args], [program.inputs[len(captured) + index] for index in reuse])
    return jax.tree.unflatten(structures[0], leaves)


def as_program(
    primitive: core.Primitive, inputs: Sequence[Any], outputs: Sequence[Any], params: dict[str, Any]
) -> tuple[Program, tuple[int, ...]]:
    """Returns the program that a region or a product runs on these types, and the inputs that it may overwrite."""
    if primitive is region_p:
        return params["program"], params["reuse"]
    step = Step(primitive, params, [Value(aval) for aval in inputs], [Value(aval) for aval in outputs])
    return Program(step.inputs, [step], step.outputs), ()


@region_p.def_abstract_eval
def _abstract_eval(*avals: Any, program: Program, reuse: tuple[int, ...]) -> list[Any]:
    return [value.aval for value in program.outputs]


class _Derivative(NamedTuple):
    """A traced derivative of a region. It takes the `captured` arrays first, and gives the tangents in `reached`."""

    program: Program
    captured: list[Any]
    reached: list[int]


@shared_by_equal_programs
def _linearized(
    program: Program, avals: tuple[Any, ...], moving: tuple[int, ...]
) -> tuple[_Derivative, tuple[Program, Program] | None]:
    """Traces a function of the primals and the `moving` inputs' tangents. Returns it, and any two parts it has."""
    moved: list[int] = []

    def varied_outputs(fixed: Sequence[Any], *varied: Any) -> list[Any]:
        outputs, reached = program(*rules.substituted(fixed, moving, varied)), set[int]()
        watch(outputs, reached)
        moved[:] = (index for index in sorted(reached) if jnp.issubdtype(outputs[index].dtype, jnp.inexact))
        return outputs

    def joint(*args: Any) -> list[Any]:
        fixed, directions = args[: len(program.inputs)], args[len(program.inputs) :]
        varied = tuple(fixed[index] for index in moving)
        results, changes = jax.jvp(functools.partial(varied_outputs, fixed), varied, directions)
        return [*results, *(changes[index] for index in moved)]

    both, captured = trace(joint, avals)
    parts = separate(both, tangent_inputs=len(moving), primal_outputs=len(program.outputs)) if moved else None
    return _Derivative(both, captured, moved), parts


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, program: Program, reuse: tuple[int, ...]) -> Any:
    """Differentiates a region into a forward region and a linear one, where the two can be separated."""
    moving = tuple(index for index, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero))
    args = [*primals, *(tangents[index] for index in moving)]
    (both, captured, moved), parts = _linearized(program, tuple(map(jax.typeof, args)), moving)
    args, count = captured + args, len(program.outputs)
    if not moved:
        results, changes = region_p.bind(*primals, program=program, reuse=reuse), []
    elif parts:
        forward, linear = parts
        known = dict(zip(both.inputs, args))
        results = call(forward, [known[value] for value in forward.inputs])
        known.update(zip(forward.outputs, results))
        private = [value for value in forward.outputs[count:] if value not in forward.outputs[:count]]
        changes = call(linear, [known[value] for value in linear.inputs], reuse=private)
    else:
        results = both(*args)
        changes = results[count:]
    zeros = [ad.Zero(value.aval.to_tangent_aval()) for value in program.outputs]
    return results[:count], rules.substituted(zeros, moved, changes)


@shared_by_equal_programs
def _transposed(
    program: Program, avals: tuple[Any, ...], linear: tuple[int, ...], cotangents: tuple[Any, ...]
) -> _Derivative:
    """Traces a function of the inputs that are not `linear`, and of cotangents of these types for all results."""
    fixed = [index for index in range(len(avals)) if index not in linear]
    touched: set[int] = set()  # These are positions among the linear inputs.

    def transposed(*given: Any) -> Any:
        known = rules.substituted(avals, fixed, given[: len(fixed)])
        pull_back = jax.linear_transpose(
            lambda *varied: program(*rules.substituted(known, linear, watch(varied, touched))),
            *(avals[index] for index in linear),
        )
        results = pull_back(list(given[len(fixed) :]))
        return [results[index] for index in sorted(touched)]

    with scopes.keeping_dtypes(program.avals()):
        backward, captured = trace(transposed, [*(avals[index] for index in fixed), *cotangents])
    return _Derivative(hoist_scales(backward), captured, [linear[index] for index in sorted(touched)])


def _transpose(cotangents: Sequence[Any], *args: Any, program: Program, reuse: tuple[int, ...]) -> list[Any]:
    """Transposes a linear region into another region. Inputs that no cotangent reaches get None."""
    linear = tuple(index for index, arg in enumerate(args) if ad.is_undefined_primal(arg))
    reached = program.downstream(program.inputs[index] for index in linear)
    live = [
        index
        for index, cotangent in enumerate(cotangents)
        if not isinstance(cotangent, ad.Zero) and program.outputs[index] in reached
    ]
    if not live:
        return [None] * len(args)
    needed = Program(program.inputs, program.steps, [program.outputs[index] for index in live]).pruned()
    fixed = [index for index in range(len(args)) if index not in linear]
    avals = tuple(arg.aval if index in linear else jax.typeof(arg) for index, arg in enumerate(args))
    given = [cotangents[index] for index in live]
    backward, captured, touched = _transposed(needed, avals, linear, tuple(map(jax.typeof, given)))
    offered = [backward.inputs[len(captured) + fixed.index(index)] for index in reuse if index in fixed]
    results = call(backward, [*captured, *(args[index] for index in fixed), *given], offered)
    return rules.substituted([None] * len(args), touched, results)


def _batch(args: Sequence[Any], axes: Sequence[int | None], *, program: Program, reuse: tuple[int, ...]) -> Any:
    """Batches a region into another region. Results that the mapped axis does not reach stay unmapped."""
    reached: set[int] = set()

    def divided(*arrays: Any) -> tuple[dict[int, Any], dict[int, Any]]:
        outputs = program(*arrays)
        watch(outputs, reached)
        return {i: outputs[i] for i in reached}, {i: x for i, x in enumerate(outputs) if i not in reached}

    def batched(*arrays: Any) -> list[Any]:
        mapped, unmapped = jax.vmap(divided, tuple(axes), (0, None))(*arrays)
        return [output for _, output in sorted((mapped | unmapped).items())]

    results = region(batched, args, reuse)
    return results, [0 if index in reached else None for index in range(len(results))]


def _eliminate(used: Sequence[bool], equation: Any) -> tuple[list[bool], Any]:
    """Drops unused results, so that the kernel does not write them."""
    if not any(used):
        return [False] * len(equation.invars), None
    if all(used):  # Equal regions keep sharing their program.
        return [True] * len(equation.invars), equation
    old, reuse = equation.params["program"], equation.params["reuse"]
    new = old.returning(list(compress(old.outputs, used)))
    kept = [value in new.inputs for value in old.inputs]
    params = {"program": new, "reuse": tuple(sum(kept[:index]) for index in reuse if kept[index])}
    inputs, outputs = list(compress(equation.invars, kept)), list(compress(equation.outvars, used))
    return kept, equation.replace(invars=inputs, outvars=outputs, params=params)


ad.primitive_jvps[region_p] = _jvp
ad.primitive_transposes[region_p] = _transpose
batching.primitive_batchers[region_p] = _batch
rules.eliminates(region_p, _eliminate)
