"""Finds the kernels that a function would run, and the problems in it that can be tuned."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jax_cutlass.backends import kernels
from jax_cutlass.fusion.functions import Function
from jax_cutlass.lowering import kernel_call
from jax_cutlass.lowering.meshes import partitioner
from jax_cutlass.lowering.target import Target
from jax_cutlass.plan.arch import Gpu
from jax_cutlass.runtime.compiler import Source
from jax_cutlass.tuning.products import task_of
from jax_cutlass.tuning.task import Task


def tasks(function: Function, gpu: Gpu) -> list[Task]:
    """Returns a tuning task for each distinct problem in the function that has no explicit config.

    Problems that are left to XLA because it is expected to be faster are included.
    """
    steps = [step for decision in function.decisions(Target(gpu)) if (step := decision.call or decision.declined)]
    calls = [step.params["call"] for step in steps if step.params["mesh"] is None]
    if len(calls) < len(steps):  # Some products are sharded, and only lowering tells their shards' shapes.
        with kernel_call.watching() as seen:
            partitioner.lower_shards(jax.jit(lambda arrays: function.call(arrays)).lower(function.arrays).compiler_ir())
        calls += seen
    distinct = {call.kernel.key: call for call in calls if call.spec.config is None}
    return list(map(task_of, distinct.values()))


def kernels_of(fn: Callable[..., Any], args: Sequence[Any], gpu: Gpu) -> list[kernels.Kernel]:
    """Returns the kernels that `fn(*args)` would run on one device, without compiling them."""
    return [each.call.params["call"].kernel for each in Function(fn, args).decisions(Target(gpu)) if each.call]


def sources_of(fn: Callable[..., Any], args: Sequence[Any], gpu: Gpu) -> list[Source]:
    """Returns the CUDA source of each kernel that `fn(*args)` would run on one device."""
    return list(map(kernels.emit, kernels_of(fn, args, gpu)))
