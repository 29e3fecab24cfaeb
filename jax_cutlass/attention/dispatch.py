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
from jax_cutlass.attention.passes import Pass, Tangent
from jax_cutlass.attention.planned import PlannedPass, decodes
from jax_cutlass.attention.primitives import reference, unsupported
from jax_cutlass.attention.spec import Arrays
from jax_cutlass.ir.program import Program, Step, Value
from jax_cutlass.lowering.dispatch import Decision, mesh_of, why_whole
from jax_cutlass.lowering.target import Target
from jax_cutlass.plan import tuning_file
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
    """Returns a program of one step, whose parameters are those of `run`, and the decision for it.

    `planned` is there for any pass that kernels could run without a mesh, also if XLA is taken to be faster.
    """
    step = Step(primitive, {"work": work}, [Value(aval) for aval in inputs], [Value(aval) for aval in outputs])
    route, reason = _route(step, work, target)
    planned = None
    if route and not route.by_cudnn:
        if route.mesh is None:
            planned = PlannedPass.of(work, inputs, route.gpu)
            reason = planned.why_xla()
        elif work.spec.implementation != "cutlass":  # Each shard is planned when its shape is known.
            reason = gain.why_slower(work.spec, work.arrays(inputs), route.gpu)
        route = None if reason else route
    step.params = {"work": work, "route": route, "planned": planned}
    return Program(step.inputs, [step], step.outputs), [Decision([step], reason)]


def _route(step: Step, work: Pass, target: Target) -> tuple[Route | None, str | None]:
    """Returns how the pass can run, and why not on kernels. Raises if it must run on them and cannot."""
    if environment.disabled():
        return None, "JAX_CUTLASS_DISABLE is set"
    if isinstance(work, Tangent):
        return None, "kernels compute derivatives only in reverse mode"
    avals = [value.aval for value in step.inputs]
    spec, arrays, gpu = work.spec, work.arrays(avals), target.gpu
    is_demanded, is_sharded = spec.implementation == "cutlass", any(any(x.sharding.spec) for x in avals)
    whole = why_whole(step, target) if is_sharded or (target.partitioned and not is_demanded) else None
    reason = target.why_none if gpu is None else whole or _refusal(work, arrays, gpu)
    if reason and is_demanded:
        raise unsupported(work, avals, reason)
    if gpu is None or whole:
        return None, reason
    if reason and not target.exporting and cudnn.is_suitable(spec, arrays, gpu):
        return Route(gpu, mesh_of(step, target), by_cudnn=True), f"cuDNN runs it, since {reason}"
    return None if reason else Route(gpu, mesh_of(step, target)), reason


def _refusal(work: Pass, arrays: Arrays, gpu: Gpu) -> str | None:
    return calls.why_unfit(work.spec, arrays) if decodes(work, arrays, gpu) else calls.refusal(work.spec, arrays, gpu)


def run(*inputs: jax.Array, work: Pass, route: Route | None, planned: PlannedPass | None) -> list[jax.Array]:
    """Computes a pass. XLA divides the reference between devices by itself."""
    if route is None:
        return reference(*inputs, work=work)
    if planned:
        return planned.launch(*inputs)
    on_device = functools.partial(cudnn.run, work) if route.by_cudnn else functools.partial(_on_shard, work, route.gpu)
    if route.mesh is None:
        return on_device(*inputs)
    if route.mesh.explicit_axes:
        return placing.on_explicit_axes(work, route.mesh, on_device, inputs)
    files = map(tuning_file.read, tuning_file.in_use())
    entries = [[x for x in file.values() if x.gpu == route.gpu.model] for file in files]  # They decide a shard's code.
    return partitioner.on_auto_axes(work, route.mesh, on_device, inputs, repr((route, entries)))


def _on_shard(work: Pass, gpu: Gpu, *inputs: jax.Array) -> list[jax.Array]:
    planned = PlannedPass.of(work, inputs, gpu)
    return reference(*inputs, work=work) if planned.why_xla(is_shard=True) else planned.launch(*inputs)
