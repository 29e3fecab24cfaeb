"""Finds the GPU that a function is being traced for.

A pattern must be replaced before JAX differentiates it, and so before lowering knows the program's devices. A wrong
guess costs only speed, since a replacement is right on any device.
"""

import jax

from jax_cutlass.lowering.target import Destination, find_target
from jax_cutlass.plan.arch import ARCHITECTURES, Gpu
from jax_cutlass.runtime import environment

# Inside `with planned_arch("sm90")`, functions are traced for that architecture. JAX's caches are keyed by this value.
planned_arch = jax.make_user_context(default_value=None)


def expected_gpu(mesh: jax.sharding.AbstractMesh) -> Gpu | None:
    """Returns the GPU on which arrays with this mesh, which may be empty, are likely to be, if it has kernels."""
    default = jax.default_device.value
    platform = mesh.abstract_device.device_kind if mesh.abstract_device else getattr(default, "platform", default)
    if platform == "cpu" and not (planned_arch.value or environment.arch()):
        return None
    gpu = find_target(Destination.of([mesh]).or_default(), planned_arch.value).gpu
    return gpu if gpu and gpu.capability in ARCHITECTURES else None
