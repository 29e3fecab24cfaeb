"""Finds the kernels that a function would run, and the problems in it that can be tuned."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jax_cutlass.attention.partitioner import shards_in
from jax_cutlass.attention.placing import Division
from jax_cutlass.attention.planned import PlannedPass
from jax_cutlass.attention.primitives import ATTENTION
from jax_cutlass.backends import kernels
from jax_cutlass.fusion.decisions import Located
from jax_cutlass.fusion.functions import Function
from jax_cutlass.lowering import kernel_call
from jax_cutlass.lowering.meshes import partitioner, separable
from jax_cutlass.lowering.meshes.shards import axes_of
from jax_cutlass.lowering.target import Target
from jax_cutlass.plan.arch import Gpu
from jax_cutlass.runtime.compiler import Source
from jax_cutlass.tuning.attention.task import AttentionTask
from jax_cutlass.tuning.products import task_of
from jax_cutlass.tuning.tunable import Tunable


def tasks(function: Function, gpu: Gpu) -> list[Tunable]:
    """Returns a tuning task for each distinct problem in the function that has no explicit config.

    Problems that are left to XLA because it is expected to be faster are included.
    """
    decisions = function.decisions(Target(gpu))
    steps = [step for decision in decisions if (step := decision.call or decision.declined)]
    calls = [step.params["call"] for step in steps if step.params["mesh"] is None]
    if len(calls) < len(steps):  # Some products are sharded, and only lowering tells their shards' shapes.
        with kernel_call.watching() as seen:
            lowered = _lowered(function)  # This keeps the partitioner's calls alive.
            partitioner.lower_shards(lowered.compiler_ir())
            separable.lower_shards(lowered.compiler_ir())
        calls += seen
    distinct = {call.kernel.key: call for call in calls if call.spec.config is None}
    return [*map(task_of, distinct.values()), *map(AttentionTask, _passes(function, decisions, gpu))]


def passes_of(function: Function, gpu: Gpu) -> list[PlannedPass]:
    """Returns the distinct passes of attention that kernels could run, as one device sees them."""
    return _passes(function, function.decisions(Target(gpu)), gpu)


def _passes(function: Function, decisions: Sequence[Located], gpu: Gpu) -> list[PlannedPass]:
    found, has_auto_axes = [], False
    for decision in (each for each in decisions if each.equation.primitive in ATTENTION):
        (step,) = decision.products
        work, route, inputs = step.params["work"], step.params["route"], [x.aval for x in step.inputs]
        if step.params["planned"]:
            found.append(step.params["planned"])
        elif not decision.fallback and route.mesh.explicit_axes:
            wishes = map(axes_of, work.array_labels, (x.sharding.spec for x in inputs))
            found.append(PlannedPass.of(work, Division.of(work, route.mesh, inputs[0], wishes).shards(inputs), gpu))
        elif not decision.fallback:
            has_auto_axes = True
    if has_auto_axes:
        lowered = _lowered(function)  # This keeps the partitioner's calls alive.
        shards = shards_in(lowered.compiler_ir())
        found += [PlannedPass.of(work, x, gpu) for work, x in shards]
    return list({each.key: each for each in found}.values())


def _lowered(function: Function) -> jax.stages.Lowered:
    return jax.jit(lambda arrays: function.call(arrays)).lower(function.arrays)


def kernels_of(fn: Callable[..., Any], args: Sequence[Any], gpu: Gpu) -> list[kernels.Kernel]:
    """Returns the kernels that `fn(*args)` would run on one device, without compiling them."""
    return [each.call.params["call"].kernel for each in Function(fn, args).decisions(Target(gpu)) if each.call]


def sources_of(fn: Callable[..., Any], args: Sequence[Any], gpu: Gpu) -> list[Source]:
    """Returns the CUDA source of each kernel that `fn(*args)` would run on one device."""
    return list(map(kernels.emit, kernels_of(fn, args, gpu)))
