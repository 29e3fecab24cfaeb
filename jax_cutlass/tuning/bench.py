"""Selects and prepares the GPU on which kernels are timed."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax

from jax_cutlass.fusion.functions import Function
from jax_cutlass.lowering import target
from jax_cutlass.plan.arch import ARCHITECTURES, NAMES, Gpu
from jax_cutlass.runtime import environment


class NoGpu(RuntimeError):
    """Raised when there is no GPU on which kernels can be timed."""


class TooLarge(Exception):
    """Raised when a problem's arrays do not fit the GPU's memory."""


def where_placed(function: Function) -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which the measured GPU is one of the model that the function's kernels are planned for."""
    attached = target.attached_devices()
    if len(target.distinct_gpus(tuple(attached))) > 1:
        gpu = target.find_target(function.destination()).gpu
        for device in (target.attached_device(), *attached):
            if gpu in target.distinct_gpus((device,)):
                return jax.default_device(device)
    return contextlib.nullcontext()


def require_gpu() -> Gpu:
    """Returns the attached GPU, or raises NoGpu with the reason why kernels cannot be timed on it."""
    gpu, attached = target.find_gpu(), target.attached_gpu()
    if attached is None:
        raise NoGpu("Timing kernels needs a CUDA GPU, and JAX sees none. `jax-cutlass doctor` says what is missing.")
    if gpu != attached:
        raise NoGpu(f"JAX_CUTLASS_ARCH={environment.arch()!r} is not the GPU's, sm{attached.capability}: unset it")
    if attached.capability not in ARCHITECTURES:
        raise NoGpu(f"The GPU is sm{attached.capability}, and kernels exist for {NAMES}")
    if environment.disabled():
        raise NoGpu("JAX_CUTLASS_DISABLE is set, so there are no kernels to time: unset it")
    return attached


@contextlib.contextmanager
def alone(size: int) -> Iterator[None]:
    """Runs the block on the measured GPU alone, without the user's mesh, debugging flags and transfer guard.

    Raises TooLarge if fewer than `size` bytes are free, or if the block runs out of memory.
    """
    device = target.attached_device()
    memory = device.memory_stats() or {}
    free = memory.get("bytes_limit", 2**62) - memory.get("bytes_in_use", 0)
    if size > free:
        raise TooLarge(f"too large for the GPU: it needs {size / 2**30:.1f} GiB, and JAX has {free / 2**30:.1f} left")
    try:
        with (
            jax.set_mesh(None),
            jax.default_device(device),
            jax.disable_jit(False),
            jax.debug_nans(False),
            jax.debug_infs(False),
            jax.transfer_guard("allow"),
            jax.numpy_dtype_promotion("standard"),
        ):
            yield
    except Exception as error:
        if is_out_of_memory(error):
            raise TooLarge(f"too large for the GPU: {headline(error)}") from error
        raise


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)


def headline(error: BaseException) -> str:
    """Returns the start of an error's message as one short line, for a table or a warning."""
    return " ".join(str(error).splitlines()[:2]).strip()[:300] or type(error).__name__
