"""Conversions with a chosen rounding. They work on bits, so a kernel's epilogue and every back end give the same."""

import functools
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_cutlass.api import arguments
from jax_cutlass.plan.maths import FLOAT8

Rounding = Literal["nearest", "toward_zero", "up", "down", "half_away"]
_FLOATS = ("float4_e2m1fn", *FLOAT8, "float16", "bfloat16", "float32")
_INTEGERS = tuple(f"{sign}int{bits}" for bits in (4, 8, 16, 32) for sign in ("", "u"))


def cast(x: ArrayLike, dtype: DTypeLike, *, rounding: Rounding = "nearest", saturate: bool = True) -> jax.Array:
    """Converts `x` with one rounding. It fuses into an epilogue, and gives the same bits there as on the CPU.

    >>> cast(jnp.array([2.5, -2.5, 300.0]), jnp.int8, rounding="half_away")
    Array([  3,  -3, 127], dtype=int8)

    The derivative of a conversion between floats is 1. As with `astype`, JAX gives its tangent the result's dtype.

    Args:
      x: Real numbers.
      dtype: An integer of 4 to 32 bits, or a float from float4_e2m1fn to float32.
      rounding: "nearest" sends ties to even, and "half_away" sends them away from zero. The others are
        "toward_zero", "up" and "down".
      saturate: Whether what is out of range, infinities too, becomes the largest value of its sign. If not, integers
        wrap around, and floats overflow as IEEE 754 says. float8_e4m3fn has NaN in place of infinities, and
        float4_e2m1fn always saturates. NaN stays NaN, or becomes 0 in a dtype that has none.
    """
    array, target = arguments.reals("x", x), arguments.dtype("dtype", dtype, canonical=False)
    if target.name not in _FLOATS + _INTEGERS:
        raise TypeError(f"dtype={target.name} is not allowed: use one of {', '.join(_FLOATS + _INTEGERS)}")
    arguments.choice("rounding", rounding, get_args(Rounding))
    return _compiled(array, target, rounding, arguments.choice("saturate", saturate, (True, False)))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2, 3))
def _cast(x: jax.Array, dtype: np.dtype, rounding: str, saturate: bool) -> jax.Array:
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    if x.dtype.itemsize < 4:
        x = x.astype(jnp.float32 if is_float else jnp.int32)
    if dtype.name in _INTEGERS:
        return _integer_of_float(x, dtype, rounding, saturate) if is_float else _integer_of_integer(x, dtype, saturate)
    return _float_of_float(x if is_float else _rounded_integer(x, dtype, rounding), dtype, rounding, saturate)


@_cast.defjvp
def _cast_jvp(dtype: np.dtype, rounding: str, saturate: bool, primals: Any, tangents: Any) -> tuple[jax.Array, Any]:
    result = _cast(*primals, dtype, rounding, saturate)
    return result, tangents[0].astype(dtype) if dtype.name in _FLOATS else np.zeros(result.shape, jax.dtypes.float0)


_compiled = jax.jit(_cast, static_argnums=(1, 2, 3))


def _unsigned(x: jax.Array) -> Any:
    """Returns the unsigned integer type that is as wide as the array's dtype."""
    return np.dtype(f"uint{8 * x.dtype.itemsize}").type


def _bits(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the sign bit and the magnitude bits of each float, both in place in unsigned integers."""
    bits, top = lax.bitcast_convert_type(x, _unsigned(x)), _unsigned(x)(1 << (8 * x.dtype.itemsize - 1))
    return bits & top, bits & ~top


def _pattern(number: Any, like: jax.Array) -> Any:
    """Returns the bit pattern that the number has in the dtype of `like`."""
    return np.array(number).astype(like.dtype).view(_unsigned(like))[()]


def _shifted(magnitude: jax.Array, dropped: jax.Array, negative: jax.Array, rounding: str) -> jax.Array:
    """Shifts the magnitude right by `dropped` bits, and rounds it in the given mode."""
    one = magnitude.dtype.type(1)
    kept, unit = magnitude >> dropped, one << dropped
    twice_rest = (magnitude & (unit - one)) << one
    if rounding == "toward_zero":
        return kept
    if rounding in ("up", "down"):
        away = (twice_rest != 0) & (negative if rounding == "down" else ~negative)
    else:
        away = twice_rest + (kept & one if rounding == "nearest" else one) > unit
    return kept + away.astype(kept.dtype)


def _nearest(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """Rounds float32 values to the nearest value of `dtype` in few instructions, and returns them as float32.

    The conversion alone would do, but XLA on a GPU drops one that a widening follows.
    """
    target, (sign, magnitude) = jnp.finfo(dtype), _bits(x)
    power = lax.bitcast_convert_type(magnitude & _pattern(np.inf, x), x.dtype)
    large = jnp.maximum(power, float(target.tiny)) * 2.0 ** (23 - target.nmant)  # Its last place is the result's.
    rounded = lax.bitcast_convert_type(abs(x) + large - large, sign.dtype)
    return lax.bitcast_convert_type(rounded | sign, x.dtype)


def _float_of_float(x: jax.Array, dtype: np.dtype, rounding: str, saturate: bool) -> jax.Array:
    source, target, word = jnp.finfo(x.dtype), jnp.finfo(dtype), _unsigned(x)
    if rounding == "nearest" and saturate and dtype.name in FLOAT8 and x.dtype == jnp.float32:
        return _nearest(jnp.clip(x, float(target.min), float(target.max)), dtype).astype(dtype)
    (sign, magnitude), mantissa = _bits(x), word(source.nmant)
    exponent = jnp.maximum(magnitude >> mantissa, word(1))
    base = (exponent - word(1)) << mantissa  # The magnitude minus this is the significand.
    least_normal = word(target.minexp - source.minexp + 1)
    dropped = word(source.nmant - target.nmant) + least_normal - jnp.minimum(exponent, least_normal)
    dropped = jnp.minimum(dropped, mantissa + word(2))
    kept = _shifted(magnitude - base, dropped, sign != 0, rounding)
    rounded = jnp.where(dropped > mantissa, _pattern(target.smallest_subnormal, x), base + (kept << dropped))
    rounded = jnp.where(kept == 0, word(0), rounded)

    largest, infinite = _pattern(target.max, x), _pattern(np.inf, x)
    if saturate or dtype.name == "float4_e2m1fn":
        rounded = jnp.minimum(rounded, largest)
    else:
        inward = {"toward_zero": True, "up": sign != 0, "down": sign == 0}.get(rounding, False)
        beyond = _pattern(np.nan, x) if dtype.name == "float8_e4m3fn" else infinite
        rounded = jnp.where(rounded > largest, jnp.where((magnitude < infinite) & inward, largest, beyond), rounded)
    nan = word(0) if dtype.name == "float4_e2m1fn" else _pattern(np.nan, x)
    return lax.bitcast_convert_type(jnp.where(magnitude > infinite, nan, rounded | sign), x.dtype).astype(dtype)


def _rounded_integer(x: jax.Array, dtype: np.dtype, rounding: str) -> jax.Array:
    """Rounds integers to as many significant bits as `dtype` has, and returns them as floats of their own width."""
    word, wide = _unsigned(x), np.dtype(f"float{8 * x.dtype.itemsize}")
    magnitude = jnp.where(x < 0, -x, x).astype(word)
    spare = word(8 * x.dtype.itemsize - jnp.finfo(dtype).nmant - 1)
    dropped = spare - jnp.minimum(lax.clz(magnitude), spare)
    rounded = _shifted(magnitude, dropped, x < 0, rounding).astype(wide) * (word(1) << dropped).astype(wide)
    return jnp.where(x < 0, -rounded, rounded)


def _integer_of_float(x: jax.Array, dtype: np.dtype, rounding: str, saturate: bool) -> jax.Array:
    if rounding in ("up", "down"):  # A CPU reads subnormals as 0.
        (sign, magnitude), least = _bits(x), _pattern(jnp.finfo(x.dtype).tiny, x)
        x = lax.bitcast_convert_type(
            sign | jnp.where(magnitude == 0, magnitude, jnp.maximum(magnitude, least)), x.dtype
        )
    whole = {"nearest": jnp.rint, "half_away": lax.round, "up": jnp.ceil, "down": jnp.floor}.get(rounding)
    x = whole(x) if whole else x if saturate else jnp.where(x < 0, jnp.ceil(x), jnp.floor(x))
    if saturate:  # XLA's own conversion saturates.
        wide = x.astype(jnp.uint32 if dtype == np.uint32 else jnp.int32)
        return _integer_of_integer(wide, dtype, saturate=True)
    upper = jnp.floor(x * 2.0**-16)
    low, high = ((each - jnp.floor(each * 2.0**-16) * 2.0**16).astype(jnp.uint32) for each in (x, upper))
    return (high << 16 | low).astype(dtype)


def _integer_of_integer(x: jax.Array, dtype: np.dtype, saturate: bool) -> jax.Array:
    if saturate:
        source, target = jnp.iinfo(x.dtype), jnp.iinfo(dtype)
        x = jnp.clip(x, x.dtype.type(max(source.min, target.min)), x.dtype.type(min(source.max, target.max)))
    return x.astype(dtype)
