"""Lists the kernels of an architecture."""

from dataclasses import replace
from typing import Literal

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jax_cutlass.api import arguments
from jax_cutlass.backends.kernels import BACKENDS
from jax_cutlass.lowering.target import find_gpu
from jax_cutlass.plan import maths
from jax_cutlass.plan.arch import ARCHITECTURES, parse_capability
from jax_cutlass.plan.config import Config, Family
from jax_cutlass.plan.problem import Demands, Im2col
from jax_cutlass.plan.quantization import MICROSCALED, Dequant
from jax_cutlass.plan.resources import Resources, allocate
from jax_cutlass.primitives import precisions
from jax_cutlass.variants.conv.variant import Conv
from jax_cutlass.variants.conv.windows import CONVOLUTIONS

# What each operation asks of a kernel, whatever its extents are.
OPERATIONS = {
    "gemm": Demands(),
    "ragged": Demands(group_mode="m_grouped"),
    "ragged_sum": Demands(group_mode="k_grouped"),
    "grouped": Demands(group_mode="grouped"),
    **{name: Demands(policies=Conv.policies, im2col=Im2col(name == "conv_wgrad")) for name in CONVOLUTIONS.values()},
}


def configs(
    arch: str,
    dtype: DTypeLike = jnp.bfloat16,
    *,
    precision: lax.PrecisionLike = None,
    family: Family | None = None,
    gated: bool = False,
    operation: Literal["gemm", "ragged", "ragged_sum", "grouped", "conv", "conv_dgrad", "conv_wgrad"] = "gemm",
    block_scaled: bool = False,
) -> tuple[Config, ...]:
    """The tiles that an architecture is offered, each also with the ways to divide K. It needs no GPU.

    Each is legal for a product with one result. `dataclasses.replace` gives other splits, stages and bands.

    >>> {config.schedule for config in configs("sm86", jnp.float64)}
    {'multistage'}

    Args:
      arch: A name such as "sm90". An architecture without kernels has no configs.
      dtype, precision: The operands' dtype, and as for `gemm`.
      family: Only those of this family. Those of "collective", which need nvcc, and of "direct", which are for narrow
        groups, are listed only by their name.
      gated: Only those that a gated product can have.
      operation: Only those that run ragged rows, a ragged sum, `grouped_gemm`, or a convolution in that direction.
        A strided `conv_dgrad` takes none that divides K.
      block_scaled: Only the collective ones for two operands in MXFP8, or with float4_e2m1fn in NVFP4.
    """
    return tuple(offered(arch, dtype, precision, gated, operation, family, block_scaled))


def offered(
    arch: str,
    dtype: DTypeLike,
    precision: lax.PrecisionLike,
    gated: bool,
    operation: str,
    family: str | None,
    block_scaled: bool,
) -> dict[Config, Resources]:
    """Checks the arguments of `configs`, and returns each legal config with the resources that it uses."""
    architecture = ARCHITECTURES.get(parse_capability(arch, "arch"))
    arguments.choice("family", family, (*BACKENDS, None))
    arguments.choice("gated", gated, (False, True))
    arguments.choice("block_scaled", block_scaled, (False, True))
    arguments.choice("operation", operation, tuple(OPERATIONS))
    im2col = OPERATIONS[operation].im2col
    if gated and im2col:
        raise ValueError(f"gated=True is not allowed with operation={operation!r}: use gated=False")
    name, level = arguments.dtype("dtype", dtype, canonical=False).name, arguments.precision(precision)
    if block_scaled and (name not in MICROSCALED or family != "collective"):
        raise ValueError(
            f"block_scaled=True is not allowed with dtype={name} and family={family!r}: use family='collective', and "
            f"one of {', '.join(MICROSCALED)}"
        )
    values, name = (name, "bfloat16") if block_scaled else (None, name)
    if name not in maths.DTYPES:
        raise ValueError(f"dtype={name} has no kernels: use one of {', '.join(maths.DTYPES)}")
    if reason := precisions.refusal(name, level):
        raise ValueError(reason)
    if architecture is None:
        return {}
    if precisions.is_full(level) and (gpu := find_gpu(arch)):  # An attached GPU may have less float64 than its kind.
        architecture = gpu.architecture
    math = maths.math_of(name, precisions.is_full(level), architecture)
    if name in maths.FLOAT8:
        math = maths.float8_math(name, name, precisions.is_fast(level))
    if im2col and ((im2col.is_wgrad and math.item_size == 1) or math.unit == "fp8"):
        return {}
    stores = (4 if math.item_size != 2 else 2,)
    dequant = Dequant(values) if values else None
    demands = replace(OPERATIONS[operation], stores=stores, halves=1 + gated, dequant=dequant, left_values=values)
    backends = [BACKENDS[name] for name in ([family] if family else architecture.families)]
    found = [config for backend in backends for config in backend.catalog(architecture, math, demands)]
    return {
        config: resources
        for config in found
        if isinstance(resources := allocate(config, math, demands, architecture), Resources)
    }
