"""Gradients of float16 products whose sums or cotangents are outside float16's range, while they are inside it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import F16, F32, assert_close, on_cpu, spec, wide

import jax_cutlass as jc

SIZES = np.array([20, 12], np.int32)
ON_KERNELS = {"implementation": "cutlass"}
logarithm = lambda sums: jnp.log(sums).astype(F16)
logarithms = lambda gate, up: logarithm(gate * up)
saving_dots = lambda function: jax.checkpoint(function, policy=jax.checkpoint_policies.dots_saveable)
gemm = lambda x, w: jc.gemm(x, w, epilogue=logarithm, **ON_KERNELS)
# Each with its formula.
OPERATIONS = {
    "gemm": (gemm, lambda x, w: jnp.log(x @ w)),
    "remat": (saving_dots(gemm), lambda x, w: jnp.log(x @ w)),
    "einsum": (lambda x, w: jc.einsum("mk,kn", x, w, epilogue=logarithm, **ON_KERNELS), lambda x, w: jnp.log(x @ w)),
    "mlp": (
        lambda x, w: jc.mlp(x, (w, w), np.eye(32, dtype=F16), activation=logarithms, **ON_KERNELS),
        lambda x, w: 2 * jnp.log(x @ w),
    ),
    "ragged": (
        lambda x, w: jc.ragged_dot(x, jnp.stack([w, w.T]), SIZES, epilogue=logarithm, **ON_KERNELS),
        lambda x, w: jnp.log(lax.ragged_dot(x, jnp.stack([w, w.T]), SIZES)),
    ),
    "conv": (
        lambda x, w: jc.conv(x.reshape(2, 32, 16), w.reshape(2, 16, 32), epilogue=logarithm, **ON_KERNELS),
        lambda x, w: jnp.log(jc.conv(x.reshape(2, 32, 16), w.reshape(2, 16, 32))),
    ),
}


def gradients(function):
    return jax.grad(lambda *args: function(*args).astype(F32).sum(), (0, 1))


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.thorough
def test_sums_and_cotangents_beyond_either_end_of_the_range(name, on_kernels):
    """The sums are near 1e8 and then near 1e-8, and their cotangents are their reciprocals."""
    ours, formula = OPERATIONS[name]
    step, rng = jax.jit(gradients(ours)), np.random.default_rng(0)
    for scale in (2e3, 2e-3):
        x, w = (rng.uniform(0.5, 1.5, (2, 32, 32)) * [[[scale]], [[scale]]]).astype(F16)
        assert_close(step(x, w), on_cpu(gradients(formula), wide(x), wide(w)), 1e-3)


def test_each_row_of_a_cotangent_has_a_range_of_its_own(on_kernels):
    x, w = np.ones((32, 32), F16), np.ones((32, 32), F16)
    x[0], x[1], x[2] = 6e4, 2.0**-15, 0
    gradient = jax.jit(gradients(gemm))(x, w * F16(2**12))[0]
    np.testing.assert_allclose(wide(gradient[:2]), 1 / wide(x[:2]), rtol=4e-3)
    assert np.all(gradient[3:] == 1) and np.all(np.isinf(gradient[2]))


def test_a_second_derivative():
    x = np.full((8, 8), 256, F16)
    slope = lambda x, w: jax.grad(lambda x: jc.gemm(x, w, epilogue=logarithm).astype(F32).sum())(x).astype(F32).sum()
    np.testing.assert_array_equal(jax.jit(jax.grad(slope))(x, x), np.full((8, 8), -(2.0**-16), F16))


@pytest.mark.parametrize("activation, scales", [("relu", False), ("gelu", True)])
def test_gradients_stay_on_float16_kernels_and_only_inexact_cotangents_are_scaled(activation, scales, emulated):
    step = gradients(lambda x, w: jc.gemm(x, w, alpha=0.3, bias=w[0], activation=activation))
    text = jax.jit(step).lower(*[spec(256, 256, dtype=F16)] * 2).as_text()
    assert [kernel.problem.math.dtype for kernel in emulated] == ["float16"] * 3
    assert ("is_finite" in text) == scales
