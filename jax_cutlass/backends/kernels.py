"""Registers the families of kernels, and plans or emits a kernel of any of them."""

from jax_cutlass.backends.backend import Backend, backend_of
from jax_cutlass.backends.collective.backend import Collective
from jax_cutlass.backends.hopper.backend import Hopper
from jax_cutlass.backends.kernel import FusedProduct, Kernel
from jax_cutlass.backends.planning import TooLarge, plan
from jax_cutlass.backends.warp.backend import Warp
from jax_cutlass.plan.family import FAMILIES
from jax_cutlass.runtime.compiler import Source

__all__ = ["BACKENDS", "FusedProduct", "Kernel", "TooLarge", "emit", "plan", "register"]

BACKENDS: dict[str, Backend] = {}


def register(*backends: Backend) -> None:
    """Makes families known by their names. A variant registers one that serves it alone."""
    BACKENDS.update({backend.name: backend for backend in backends})
    FAMILIES.update(BACKENDS)


register(Hopper(), Warp(), Collective())


def emit(kernel: Kernel) -> Source:
    """Returns the kernel's CUDA source. Every launch asks for it here, which is how tests see what is launched."""
    return backend_of(kernel.config).emit(kernel)
