"""Decides whether a pass of attention runs on kernels, on cuDNN or as the reference, and runs it that way."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend import core
from jax.sharding import AbstractMesh

from jax_cutlass.attention import cudnn, gain, partitioner, placing
from jax_cutlass.attention.kernels import calls
from jax_cutlass.attention.passes import FIRST_OPERAND, Backward, Forward, Pass, Tangent, flattened
from jax_cutlass.attention.primitives import reference, unsupported
from jax_cutlass.ir.program import Program, Step, Value
from jax_cutlass.lowering.dispatch import Decision, mesh_of, why_whole
from jax_cutlass.lowering.target import Target
from jax_cutlass.plan.arch import Gpu
from jax_cutlass.runtime import environment


@dataclass(frozen=True)
class Route:
    """How a pass runs when it does not run as the reference."""

    gpu: Gpu
    mesh: AbstractMesh | None  # It runs on the shards of this mesh, if there is one.
    by_cudnn: bool = False


def plan(
    primitive: core.Primitive, inputs: Sequence[Any], outputs: Sequence[Any], work: Pass, target: Target
) -> tuple[Program, list[Decision]]:
    """Returns a program of one step, whose parameters are those of `run`, and the decision for it."""
    step = Step(primitive, {"work": work}, [Value(aval) for aval in inputs], [Value(aval) for aval in outputs])
    route, reason = _route(step, work, target)
    step.params = {"work": work, "route": route}
    return Program(step.inputs, [step], step.outputs), [Decision([step], reason)]


def _route(step: Step, work: Pass, target: Target) -> tuple[Route | None, str | None]:
    """Returns how the pass runs, and why not on kernels. Raises if it must run on them and cannot."""
    if environment.disabled():
        return None, "JAX_CUTLASS_DISABLE is set"
    if isinstance(work, Tangent):
        return None, "kernels compute derivatives only in reverse mode"
    avals = [value.aval for value in step.inputs]
    spec, arrays, gpu = work.spec, work.arrays(avals), target.gpu
    is_demanded, is_sharded = spec.implementation == "cutlass", any(any(x.sharding.spec) for x in avals)
    whole = why_whole(step, target) if is_sharded or (target.partitioned and not is_demanded) else None
    reason = target.why_none if gpu is None else whole or calls.refusal(spec, arrays, gpu)
    if reason and is_demanded:
        raise unsupported(work, avals, reason)
    if gpu is None or whole:
        return None, reason
    if reason and not target.exporting and cudnn.is_suitable(spec, arrays, gpu):
        return Route(gpu, mesh_of(step, target), by_cudnn=True), f"cuDNN runs it, since {reason}"
    if not (reason or is_demanded):
        reason = gain.why_slower(spec, arrays, gpu)
    return None if reason else Route(gpu, mesh_of(step, target)), reason


def run(*inputs: jax.Array, work: Pass, route: Route | None) -> list[jax.Array]:
    """Computes a pass. XLA divides the reference between devices by itself."""
    if route is None:
        return reference(*inputs, work=work)
    on_device = (
        functools.partial(cudnn.run, work) if route.by_cudnn else functools.partial(_on_kernels, work, route.gpu)
    )
    if route.mesh is None:
        return on_device(*inputs)
    if route.mesh.explicit_axes:
        return placing.on_explicit_axes(work, route.mesh, on_device, inputs)
    return partitioner.on_auto_axes(work, route.mesh, on_device, inputs, repr(route))


def _on_kernels(work: Pass, gpu: Gpu, *inputs: jax.Array) -> list[jax.Array]:
    arrays = work.arrays(inputs)
    if isinstance(work, Forward):
        return work.listed(calls.forward(work.spec, arrays, gpu, work.has_remainder))
    assert isinstance(work, Backward)
    d_out, d_log_sum = inputs[work.fixed], inputs[-1] if work.has_d_log_sum else None
    wanted = tuple(index for index in range(len(arrays.operands)) if FIRST_OPERAND + index in work.moving)
    gradients = flattened(calls.backward(work.spec, arrays, work.results(inputs), d_out, d_log_sum, wanted, gpu))
    return [gradients[index] for index in work.moving]
