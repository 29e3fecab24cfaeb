import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import BF16, F16, F32, assert_close, assert_same, integers, normal, relative_error, wide

import jax_cutlass as jc

pytestmark = pytest.mark.gpu
gemm = functools.partial(jc.gemm, implementation="cutlass")


@pytest.mark.parametrize("dtype, result", [(BF16, BF16), (F16, F16), (BF16, F32), (F16, F32)])
def test_the_error_is_that_of_rounding_the_result(dtype, result):
    rng = np.random.default_rng(0)
    a, b = normal(rng, 520, 4096, dtype=dtype), normal(rng, 4096, 520, dtype=dtype)
    exact = wide(a) @ wide(b)
    found = gemm(a, b, preferred_element_type=result)
    assert found.dtype == result
    assert relative_error(found, exact) < relative_error(exact.astype(result), exact) * 1.05 + 1e-5


@pytest.mark.parametrize("beta", [0, 0.0, np.float32(0), "traced"])
def test_c_does_not_reach_the_result_where_beta_is_zero(beta):
    rng = np.random.default_rng(0)
    a, b, c = integers(rng, 200, 72), integers(rng, 72, 136), np.full((200, 136), np.nan, BF16)
    result = jax.jit(lambda c, zero: gemm(a, b, c, beta=zero if beta == "traced" else beta))(c, 0.0)
    assert_same(result, wide(a) @ wide(b))


@pytest.mark.parametrize("special", [np.nan, np.inf])
@pytest.mark.parametrize("k", [72, 33])
@pytest.mark.parametrize("config", ["hopper_pingpong_64x64_c2x1_m8", "hopper_cooperative_128x64_c1x1_k3_m8"])
def test_a_special_value_stays_in_its_row(special, k, config):
    rng = np.random.default_rng(0)
    a, b = integers(rng, 200, k), integers(rng, k, 136)
    a[77, 0] = a[199, k - 1] = special
    with np.errstate(invalid="ignore"):
        exact = (wide(a)[:, :, None] * wide(b)).sum(1)
    assert_same(gemm(a, b, config=config), exact)


@pytest.mark.parametrize("config", ["hopper_cooperative_128x128_c2x1_k4_m8", "hopper_pingpong_128x192_c2x1_m8"])
def test_each_run_gives_the_same_bits(config):
    rng = np.random.default_rng(0)
    a, b = jnp.asarray(normal(rng, 1000, 8192)), jnp.asarray(normal(rng, 8192, 1000))
    run = jax.jit(functools.partial(gemm, config=config, preferred_element_type=F32))
    first = run(a, b)
    assert_close(first, wide(a) @ wide(b), 1e-4)
    assert all(jnp.array_equal(run(a, b), first) for _ in range(100))
