"""CUTLASS kernels that behave like JAX's own operations.

The names below and the modules `nnx` and `linen` are the whole public interface. The subpackages are internal.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from jax_cutlass.api.attention import dot_product_attention
from jax_cutlass.api.autotune import autotune
from jax_cutlass.api.checkpoints.act_order import ActOrderWeight
from jax_cutlass.api.checkpoints.functions import load_quantized, save_quantized
from jax_cutlass.api.compare import compare
from jax_cutlass.api.configs import configs
from jax_cutlass.api.conv import conv, conv_dgrad, conv_wgrad
from jax_cutlass.api.drop_ins import conv_general_dilated, conv_transpose, dot_general, einsum
from jax_cutlass.api.explain import explain
from jax_cutlass.api.exported import load_kernels
from jax_cutlass.api.fuse import fuse
from jax_cutlass.api.gemm import gemm
from jax_cutlass.api.grouped_gemm import grouped_gemm
from jax_cutlass.api.linear_cross_entropy import linear_cross_entropy
from jax_cutlass.api.mlp import mlp
from jax_cutlass.api.quantization.cast import cast
from jax_cutlass.api.quantization.quantize import prepare, quantize, quantize_weights
from jax_cutlass.api.quantization.quantized import PreparedArray, QuantizedArray
from jax_cutlass.api.ragged import ragged_dot, ragged_dot_general
from jax_cutlass.plan.config import Config

__all__ = [
    "ActOrderWeight",
    "Config",
    "PreparedArray",
    "QuantizedArray",
    "autotune",
    "cast",
    "compare",
    "configs",
    "conv",
    "conv_dgrad",
    "conv_general_dilated",
    "conv_transpose",
    "conv_wgrad",
    "dot_general",
    "dot_product_attention",
    "einsum",
    "explain",
    "fuse",
    "gemm",
    "grouped_gemm",
    "linear_cross_entropy",
    "load_kernels",
    "load_quantized",
    "mlp",
    "prepare",
    "quantize",
    "quantize_weights",
    "ragged_dot",
    "ragged_dot_general",
    "save_quantized",
]

if TYPE_CHECKING:  # a checker that saw `__getattr__` would accept any name
    from jax_cutlass import linen as linen
    from jax_cutlass import nnx as nnx
else:

    def __getattr__(name: str) -> ModuleType:
        """Flax is optional, so its layers are imported on first use."""
        if name in ("nnx", "linen"):
            return importlib.import_module(f"jax_cutlass.{name}")
        raise AttributeError(f"module 'jax_cutlass' has no attribute {name!r}")
