"""CUTLASS kernels that behave like JAX's own operations.

The names below are the whole public interface. The subpackages are internal.
"""

from jax_cutlass._explain import explain
from jax_cutlass.ops.gemm import gemm
from jax_cutlass.ops.mlp import mlp
from jax_cutlass.plan.config import Config

__all__ = ["Config", "explain", "gemm", "mlp"]
