"""Reads what a dot's precision asks of a kernel, in the way that XLA reads it on a GPU."""

from typing import Any

import jax.numpy as jnp
from jax import lax

_Preset = lax.DotAlgorithmPreset


def _spelled_out(operands: str, sums: str) -> lax.DotAlgorithm:
    return lax.DotAlgorithm(jnp.dtype(operands), jnp.dtype(operands), jnp.dtype(sums))


_FULL = (_Preset.F32_F32_F32, _spelled_out("float32", "float32"))
# Kernels follow these algorithms for each dtype, besides the default one.
_ALGORITHMS: dict[str, tuple[Any, ...]] = {
    "bfloat16": (_Preset.BF16_BF16_F32, _spelled_out("bfloat16", "float32")),
    "float16": (_Preset.F16_F16_F32, _spelled_out("float16", "float32")),
    "float32": (_Preset.TF32_TF32_F32, *_FULL),
    "float64": (_Preset.F64_F64_F64, _spelled_out("float64", "float64")),
}


def refusal(dtype: str, precision: Any) -> str | None:
    """Returns why no kernel follows this precision, or None. Only algorithms are refused, never a `lax.Precision`."""
    known = _ALGORITHMS.get(dtype, ())
    if is_float8(precision):  # Derivatives and dequantized operands carry this precision in other dtypes.
        return None
    if not isinstance(precision, lax.DotAlgorithm | _Preset) or precision in (_Preset.DEFAULT, *known):
        return None
    names = " or ".join(each.name for each in (_Preset.DEFAULT, *known) if isinstance(each, _Preset))
    return f"precision={precision} is another algorithm than the kernels' {names}"


def rounds_to(dtype: str, precision: Any) -> bool:
    """Returns whether the precision is the algorithm that rounds both operands to this 16-bit dtype."""
    return dtype in ("bfloat16", "float16") and precision in _ALGORITHMS[dtype]


def is_full(precision: Any) -> bool:
    """Returns whether float32 must not be rounded to TF32. Where the operands' levels differ, the higher counts."""
    return lax.Precision.HIGHEST in precision if isinstance(precision, tuple) else precision in _FULL


def is_float8(precision: Any) -> bool:
    return precision is _Preset.ANY_F8_ANY_F8_F32 or is_fast(precision)


def is_fast(precision: Any) -> bool:
    """Returns whether sums of 8-bit floats may stay in the tensor cores' short accumulators."""
    return precision is _Preset.ANY_F8_ANY_F8_F32_FAST_ACCUM
