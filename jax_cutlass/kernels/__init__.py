"""Each kernel family: its CUDA headers, the lines that instantiate them, and its launch recipe."""

from jax_cutlass.kernels.kernel import Kernel
from jax_cutlass.kernels.launch import recipe
from jax_cutlass.kernels.members import plan_members, tile_list
from jax_cutlass.kernels.operation import Operation
from jax_cutlass.kernels.planning import TooLarge, plan
from jax_cutlass.kernels.source import emit

__all__ = ["Kernel", "Operation", "TooLarge", "emit", "plan", "plan_members", "recipe", "tile_list"]
