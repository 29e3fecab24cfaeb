"""`cast` rounds as exact arithmetic says, and gives the same bits everywhere."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from quantized_support import E2M1, E4M3, E5M2
from support import BF16, F16, F32, on_cpu, plan_of

import jax_cutlass as jc

ROUNDINGS = ("nearest", "toward_zero", "up", "down", "half_away")
MODES = [(rounding, saturate) for rounding in ROUNDINGS for saturate in (True, False)]


def floats():
    """Ties of every format and their neighbours, at every exponent, and all that is special."""
    rng = np.random.default_rng(0)
    places = rng.integers(12, 23, 6000)
    ties = (rng.integers(0, 2**32, 6000) >> places << places) + rng.integers(-1, 2, 6000)
    near = np.arange(-1100, 1100, dtype=np.float32) / 4
    special = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-45, -1e-45, 464, 464.1, 61440, 65520, 3.4e38, 2**31, -(2**31)]
    return np.concatenate([np.float32(special), near, ties.astype(np.uint32).view(np.float32)])[: 128 * 64]


def whole(x, rounding):
    away = np.copysign(np.floor(abs(x) + 0.5), x)
    return {"nearest": np.rint(x), "toward_zero": np.trunc(x), "up": np.ceil(x), "down": np.floor(x)}.get(
        rounding, away
    )


@np.errstate(all="ignore")
def exactly(x, dtype, rounding, saturate):
    x = x.astype(np.float64)
    if jnp.issubdtype(dtype, jnp.integer):
        limits, rounded = jnp.iinfo(dtype), np.nan_to_num(whole(x, rounding), posinf=2.0**200, neginf=-(2.0**200))
        span = 2.0**limits.bits
        wrapped = np.mod(np.mod(rounded, span) - limits.min, span) + limits.min
        return np.clip(rounded, limits.min, limits.max) if saturate else wrapped
    limits, most = jnp.finfo(dtype), float(jnp.finfo(dtype).max)
    unit = 2.0 ** (np.maximum(np.frexp(x)[1] - 1, limits.minexp) - limits.nmant)
    rounded = whole(x / unit, rounding) * unit
    inward = np.isfinite(x) & {"toward_zero": True, "up": x < 0, "down": x > 0}.get(rounding, False)
    beyond = np.where(inward | saturate | (dtype == E2M1), most, np.nan if dtype == E4M3 else np.inf)
    rounded = np.where(abs(rounded) > most, np.copysign(beyond, x), rounded)
    return np.where(np.isnan(x), 0, rounded) if dtype == E2M1 else rounded


@np.errstate(invalid="ignore")
def assert_exact(found, x, dtype, modes=MODES):
    for result, mode in zip(found, modes, strict=True):
        wanted, got = exactly(x, dtype, *mode), np.asarray(result).astype(np.float64)
        assert result.dtype == dtype
        np.testing.assert_array_equal(got, wanted, err_msg=str(mode))
        if not jnp.issubdtype(dtype, jnp.integer):
            assert (np.signbit(got) == np.signbit(wanted))[~np.isnan(wanted)].all()


def every_way(x, dtype, modes=MODES):
    return [jc.cast(x, dtype, rounding=rounding, saturate=saturate) for rounding, saturate in modes]


@pytest.mark.parametrize("dtype", [E2M1, E4M3, E5M2, F16, BF16, F32, jnp.int4, jnp.uint8, jnp.int16, jnp.uint32])
def test_floats(dtype):
    assert_exact(jax.jit(lambda x: every_way(x, dtype))(floats()), floats(), dtype)


@pytest.mark.parametrize("source, dtype", [(np.int32, F32), (np.uint32, BF16), (np.int16, E4M3), (np.int32, jnp.int8)])
@pytest.mark.thorough
def test_integers_are_rounded_once(source, dtype):
    rng, limits = np.random.default_rng(0), np.iinfo(source)
    x = np.array(
        [limits.min, limits.max, 0, *rng.integers(limits.min, limits.max, 999) >> rng.integers(0, 24, 999)], source
    )
    assert_exact(jax.jit(lambda x: every_way(x, dtype))(x), x, dtype)


def test_float64_is_rounded_once(x64):
    x = np.array([1 + 2**-4 + 2**-40, -1 - 2**-4, 1e300, 1e-300, 447.99999999999])
    assert_exact(jax.jit(lambda x: every_way(x, E4M3))(x), x, E4M3)


@pytest.mark.parametrize("dtype", [E4M3, E5M2, F16, BF16, jnp.int8])
@pytest.mark.thorough
def test_a_kernel_gives_the_same_bits(dtype, on_kernels):
    x, ones = floats().reshape(128, 64), np.ones((128, 16), BF16)
    for modes in (MODES[:5], MODES[5:]):
        epilogue = lambda sums, x, modes=modes: every_way(jnp.where(sums > 0, x, sums), dtype, modes)
        layer = lambda a, x, f=epilogue: jc.gemm(
            a, a[:64].T, epilogue=functools.partial(f, x=x), implementation="cutlass"
        )
        assert not plan_of(layer, ones, x)[0].unfused
        assert_exact(jax.jit(layer)(ones, x), x, dtype, modes)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [E2M1, E4M3, BF16, jnp.int4])
def test_xla_on_a_gpu_keeps_the_rounding_where_it_is_widened_again(dtype):
    function = lambda x: [each.astype(F32) for each in every_way(x, dtype)]
    for found, wanted in zip(jax.jit(function)(floats()), on_cpu(function, floats())):
        np.testing.assert_array_equal(found, wanted)


def test_the_derivative_is_one():
    assert jax.grad(lambda x: 3 * jc.cast(x, E4M3, rounding="down").astype(F32))(1000.0) == 3
    assert jax.grad(lambda x: x + jc.cast(x, jnp.int8).astype(F32))(1.3) == 1


@pytest.mark.parametrize(
    "options, message",
    [
        ({"dtype": jnp.complex64}, "dtype=complex64 is not allowed: use one of float4_e2m1fn"),
        ({"rounding": "even"}, "rounding='even' is not allowed: use 'nearest' or"),
        ({"saturate": "no"}, "saturate='no' is not allowed"),
        ({"x": 1j}, "x has dtype complex64"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jc.cast(**{"x": 1.0, "dtype": E4M3, **options})
