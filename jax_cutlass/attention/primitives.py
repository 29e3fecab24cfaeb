"""Attention's three primitives, with their rules.

The forward pass's tangent is a linear primitive, whose transpose is the backward pass. So reverse mode runs kernels,
and every other derivative is JAX's own, of the reference.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching
from jax.sharding import PartitionSpec

from jax_cutlass.attention import placing, scalars, unfused
from jax_cutlass.attention.batching import batch
from jax_cutlass.attention.passes import FIRST_OPERAND, Backward, Derivative, Forward, Pass, Tangent, flattened
from jax_cutlass.attention.spec import Arrays, Attention, Results
from jax_cutlass.ir import scopes
from jax_cutlass.lowering.dispatch import Unsupported
from jax_cutlass.lowering.meshes.shards import axes_of
from jax_cutlass.primitives import rules
from jax_cutlass.primitives.product import vary_alike

# Each has one parameter, `work`, which is its `Pass`.
forward_p = core.Primitive("jax_cutlass_attention")
tangent_p = core.Primitive("jax_cutlass_attention_tangent")
backward_p = core.Primitive("jax_cutlass_attention_backward")
ATTENTION = (forward_p, tangent_p, backward_p)


def attend(spec: Attention, arrays: Arrays) -> Results:
    """Returns the results of attention, which every transformation of JAX's takes.

    Under Explicit axes, the result's labels are sharded as the query's are.
    """
    work = Forward(spec, has_sinks=arrays.sinks is not None)
    inputs = vary_alike(*map(jnp.asarray, flattened(arrays)))
    wished = axes_of(spec.query, jax.typeof(inputs[0]).sharding.spec)
    if mesh := placing.explicit_mesh(inputs):
        inputs = placing.aligned(work, mesh, inputs)
    if reason := unfused.why_unfused(spec, work.arrays(inputs)):
        if spec.implementation == "cutlass":
            raise unsupported(work, inputs, reason)
        results = unfused.attend(spec, work.arrays(inputs), reason)
    else:
        work = replace(work, spec=replace(spec, score=scalars.portable(spec.score)))
        results = Results(*forward_p.bind(*inputs, work=work))
    if mesh and wished:
        return results._replace(
            out=placing.resharded(results.out, mesh, PartitionSpec(*map(wished.get, spec.out), None))
        )
    return results


def describe(work: Pass, inputs: Sequence[Any]) -> str:
    """Returns a pass with the types of its query, key and value, as messages show it."""
    query, key, value = (f"{x.dtype.name}[{','.join(map(str, x.shape))}]" for x in inputs[:FIRST_OPERAND])
    return f"{work.name} of {query} to {key} and {value}"


def unsupported(work: Pass, inputs: Sequence[Any], reason: str) -> Unsupported:
    """Returns the error for a pass that has no kernel, though one was demanded."""
    return Unsupported(
        f'implementation="cutlass" needs a kernel for the {describe(work, inputs)}, but {reason}. '
        'With implementation="auto", XLA computes such an attention.'
    )


def reference(*inputs: Any, work: Pass) -> list[jax.Array]:
    """Computes a primitive in plain JAX."""
    with scopes.as_traced(map(jax.typeof, inputs)):
        return work.reference(*inputs)


def _moving(work: Pass, tangents: Sequence[Any]) -> tuple[int, ...]:
    """Returns the indices of the arrays that have a tangent, without the operands that only the mask reads."""
    program = work.spec.score.program
    scored = program.returning(program.outputs[:1]).inputs
    idle = {index for index, x in enumerate(program.inputs) if index >= FIRST_OPERAND and x not in scored}
    given = enumerate(tangents[: len(work.array_labels)])
    return tuple(i for i, x in given if not (isinstance(x, ad.Zero) or x.dtype == jax.dtypes.float0 or i in idle))


def _zeros(results: Sequence[Any]) -> list[Any]:
    return [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results]


def _forward_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, work: Forward) -> Any:
    moving = _moving(work, tangents)
    saved = forward_p.bind(*primals, work=replace(work, has_remainder=True) if moving else work)
    results = saved[: len(work.result_labels)]
    changes = _zeros(results)
    if moving:
        linear = Tangent(work.spec, work.has_sinks, moving)
        changes[::2] = tangent_p.bind(*primals, *saved, *(tangents[index] for index in moving), work=linear)
    return results, changes


def _reference_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, work: Derivative) -> Any:
    """Differentiates a derivative, through the reference."""
    linear = (index for index in range(work.fixed, len(primals)) if not isinstance(tangents[index], ad.Zero))
    moving = [*_moving(work, tangents), *linear]

    def varied(*changed: Any) -> list[jax.Array]:
        return reference(*(dict(enumerate(primals)) | dict(zip(moving, changed))).values(), work=work)

    if not moving:
        results = varied()
        return results, _zeros(results)
    return jax.jvp(varied, [primals[index] for index in moving], [tangents[index] for index in moving])


def _transpose_tangent(cotangents: Sequence[Any], *args: Any, work: Tangent) -> list[Any]:
    d_out, d_log_sum = cotangents
    given = [ad.instantiate_zeros(d_out), *(() if isinstance(d_log_sum, ad.Zero) else (d_log_sum,))]
    linear = {index: x for x, index in enumerate(work.moving, work.fixed) if ad.is_undefined_primal(args[x])}
    if all(isinstance(x, ad.Zero) for x in cotangents):
        return [None] * len(args)
    backward = Backward(work.spec, work.has_sinks, tuple(linear), has_d_log_sum=len(given) == 2)
    found = dict(zip(linear.values(), backward_p.bind(*args[: work.fixed], *given, work=backward)))
    return [found.get(index) for index in range(len(args))]


def _transpose_backward(cotangents: Sequence[Any], *args: Any, work: Backward) -> list[Any]:
    live = {index: x for index, x in zip(work.moving, cotangents) if not isinstance(x, ad.Zero)}
    if not live:
        return [None] * len(args)
    changes = tangent_p.bind(*args[: work.fixed], *live.values(), work=Tangent(work.spec, work.has_sinks, tuple(live)))
    return [
        *[None] * work.fixed,
        *(x if ad.is_undefined_primal(y) else None for x, y in zip(changes, args[work.fixed :])),
    ]


def _eliminate(used: Sequence[bool], equation: Any) -> tuple[list[bool], Any]:
    """Drops unused gradients. That of an operand can be as large as the scores."""
    if not any(used):
        return [False] * len(equation.invars), None
    work = equation.params["work"]
    params = {"work": replace(work, moving=tuple(compress(work.moving, used)))}
    return [True] * len(equation.invars), equation.replace(
        outvars=list(compress(equation.outvars, used)), params=params
    )


for _primitive in ATTENTION:
    _primitive.multiple_results = True
    _primitive.def_abstract_eval(lambda *avals, work: work.result_types(*avals))
    batching.primitive_batchers[_primitive] = functools.partial(batch, _primitive)
ad.primitive_jvps[forward_p] = _forward_jvp
ad.primitive_jvps[tangent_p] = ad.primitive_jvps[backward_p] = _reference_jvp
ad.primitive_transposes[tangent_p] = _transpose_tangent
ad.primitive_transposes[backward_p] = _transpose_backward
rules.eliminates(backward_p, _eliminate)
