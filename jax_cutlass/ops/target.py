"""What a program is being lowered for."""

from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import AbstractMesh

from jax_cutlass.plan.arch import Gpu, parse_capability
from jax_cutlass.runtime import environment


@dataclass(frozen=True)
class Target:
    gpu: Gpu | None
    why_none: str = "there is no CUDA GPU, and JAX_CUTLASS_ARCH names none"
    partitioned: bool = False  # XLA is to split the program between several devices
    mesh: AbstractMesh | None = None  # of those devices, if the program has one
    exporting: bool = False


def attached_device() -> Any:
    """JAX's default device if that is a CUDA GPU, or else its first one. This starts JAX's back ends."""
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError:
        return None
    default = jax.default_device.value
    return default if default in devices else devices[0]


def attached_gpu() -> Gpu | None:
    device = attached_device()
    return device and Gpu(int(device.compute_capability.replace(".", "")), device.core_count, device.device_kind)


def find_gpu(arch: str | None = None) -> Gpu | None:
    """The architecture that `arch` or JAX_CUTLASS_ARCH names, or else the attached GPU."""
    attached = attached_gpu()
    if arch is not None:
        capability = parse_capability(arch, "arch")
    elif name := environment.arch():
        capability = parse_capability(name, "JAX_CUTLASS_ARCH")
    else:
        return attached
    return attached if attached and attached.capability == capability else Gpu.typical(capability)
