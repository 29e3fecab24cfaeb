"""Warp-specialised wgmma kernels for sm90."""

from jax_cutlass.kernels.hopper.kernel import DTYPES, Kernel, TooLarge, plan
from jax_cutlass.kernels.hopper.launch import recipe
from jax_cutlass.kernels.hopper.source import emit

__all__ = ["DTYPES", "Kernel", "TooLarge", "emit", "plan", "recipe"]
