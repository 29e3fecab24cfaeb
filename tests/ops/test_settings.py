"""JAX's options: strict promotion in every operation and layer, and scopes that end before a rule or lowering runs."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from support import BF16, F16, F32, integers, lower_for_cuda, normal

import jax_cutlass as jc

pytestmark = pytest.mark.filterwarnings("error:Explicitly requested dtype")
SIZES = np.array([9, 5], np.int32)


@contextlib.contextmanager
def strictly():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


def dense(x, w):
    options = {"alpha": x[0, 0], "beta": 0.5, "bias": w[0].astype(F32), "activation": "gelu"}
    return [
        jc.gemm(x, w, x, **options),
        jc.mlp(x, w, w[:16], split="halves", bias_in=w[0], bias_out=w[1], activation="silu"),
        jc.einsum("mk,kn->nm", x, w, epilogue=jnp.tanh),
        jc.grouped_gemm([(x, w), (w, w)]),
        jc.fuse(lambda x, w: jax.nn.relu(x @ w + w[:1]).max(0))(x, w),
        jc.gemm(x.astype(jnp.int8), w.astype(jnp.int8), alpha=0.5, bias=w[0]),
    ]


def ragged(x, w):
    experts, summed = jnp.stack([w, w]), lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), [0], [])
    return [
        jc.ragged_dot(x, experts, SIZES.astype(np.uint32), bias=w[:2], activation="gelu"),
        jc.ragged_dot(x, experts[:1].astype(F32), SIZES, group_offset=1),
        jc.ragged_dot_general(x, x, SIZES, summed),
        jax.vmap(lambda sizes: jc.ragged_dot(x, experts, sizes))(np.stack([SIZES, SIZES[::-1]])),
    ]


def convolutions(x, w):
    image, filter = x.reshape(2, 8, 32), w[:24].reshape(3, 32, 8)
    y = jc.conv(image, filter, strides=2, bias=w[0, :8], activation="gelu")
    return [
        jc.conv_dgrad(y, filter, input_shape=(8,), strides=2),
        jc.conv_wgrad(image, y, filter_shape=(3,), strides=2),
        jc.conv_transpose(image, filter, (2,), "SAME"),
        [jc.conv(image.astype(dtype), filter.astype(dtype)) for dtype in (jnp.int8, jnp.int32, bool)],
    ]


def quantized(x, w):
    formats = (jnp.uint4, (16, 1)), (jnp.float4_e2m1fn, (16, 1)), (jnp.float4_e2m1fn, (32, 1)), (jnp.int8, (-1, 1))
    weights = [jc.quantize(w, dtype, block=block) for dtype, block in formats]
    experts = jc.quantize(jnp.stack([w, w]), jnp.int8, block=(1, -1, 1))
    rows = jc.quantize(x, jnp.int8, block=(1, -1))
    return [
        [jc.gemm(x, jc.prepare(each)) for each in weights],
        jc.gemm(rows, weights[-1]),
        jc.ragged_dot(rows, experts, SIZES),
        jc.cast(x, jnp.float8_e5m2, rounding="up", saturate=False).astype(F32),
    ]


def layers(x, w):
    constant = lambda key, shape, dtype: jnp.resize(w, shape).astype(dtype)
    options = {"dtype": x.dtype, "param_dtype": x.dtype, "kernel_init": constant, "rngs": nnx.Rngs(0)}
    return [
        jc.nnx.MoE(32, 32, 4, router_init=constant, **options)(x, return_balance_loss=True),
        jc.nnx.MoE(32, 32, 4, router_init=constant, **{**options, "param_dtype": F32})(x),
        jc.nnx.MLP(32, 32, gated=True, fp8=True, **options)(x, residual=x),
        jc.nnx.Conv(32, 8, (3,), activation="silu", **options)(x),
        jc.linen.Dense(32, activation="gelu").apply({"params": {"kernel": w, "bias": w[0]}}, x),
    ]


@pytest.mark.parametrize("platform", ["cpu", "kernels"])
@pytest.mark.parametrize(
    "function, dtype", [(dense, F16), (ragged, F16), (convolutions, BF16), (quantized, BF16), (layers, BF16)]
)
def test_strict_promotion_is_no_obstacle(function, dtype, platform, request):
    """These options can only raise, so it is enough to lower the operations and their gradients."""
    kernels = request.getfixturevalue("emulated") if platform == "kernels" else None

    def loss(x, w):
        return sum(each.astype(F32).sum() for each in jax.tree.leaves(function(x, w)))

    with strictly():
        jax.jit(jax.value_and_grad(loss, (0, 1))).lower(np.ones((16, 32), dtype), np.ones((32, 32), dtype))
    assert kernels is None or kernels


def test_strict_promotion_still_refuses_what_jax_refuses():
    x = np.ones((4, 4), BF16)
    with strictly(), pytest.raises(TypeError, match="a is bfloat16 and b is float32"):
        jc.gemm(x, x.astype(F32))


def in_float64(function):
    """Returns a function whose float32 result shows a change that float32 arithmetic would lose."""

    def scoped(a):
        with jax.enable_x64(True):
            wide = a.astype(np.float64)
            return ((function(wide + 1e-9) - function(wide)) * 1e9).astype(F32)

    return scoped


WIDE = {
    "dense": lambda a: jax.nn.relu(a @ a).cumsum(0).max(1) ** 3,
    "conv": lambda a: jnp.tanh(lax.conv(a[None], a[:, :, None], (1,), "SAME")),
    "ragged": lambda a: lax.ragged_dot(a, jnp.stack([a, 2 * a]), SIZES // 2),
}


@pytest.mark.parametrize("name", WIDE)
def test_an_x64_scope_inside_a_fused_function(name):
    a, function = normal(np.random.default_rng(0), 8, 8, dtype=F32), in_float64(WIDE[name])
    both = lambda function, a: jax.jvp(function, (a,), (a,))
    with jax.enable_x64(True):
        exact = jax.jit(functools.partial(both, function))(a)
    for result, wanted in zip(jax.jit(functools.partial(both, jc.fuse(function)))(a), exact):
        np.testing.assert_allclose(result, wanted, rtol=1e-3, atol=1e-3)


@pytest.mark.thorough
def test_an_x64_scope_around_an_operation_keeps_its_kernel(sm90):
    """The bias and the sum's odd extent bring in the steps that prepare a kernel's arrays and finish its results."""

    def function(a):
        with jax.enable_x64(True):
            wide = a.astype(np.float64)
            return jc.gemm(wide, wide, bias=wide[0], epilogue=lambda acc: acc.sum(0)).astype(F32)

    text = lower_for_cuda(function, np.ones((9, 9), F32)).as_text()
    assert "jax_cutlass_launch" in text and text.count("xf64>) -> tensor<9xf32>") == 1


def test_an_x64_scope_inside_an_epilogue():
    a = integers(np.random.default_rng(0), 8, 8, dtype=F32)
    function = lambda a: jc.gemm(a, a, epilogue=in_float64(jnp.square))
    np.testing.assert_allclose(jax.jit(function)(a), 2 * a @ a, atol=1e-3)
    np.testing.assert_allclose(jax.jit(jax.vmap(function))(a[None])[0], 2 * a @ a, atol=1e-3)


def test_an_epilogue_may_return_64_bits_from_a_scope():
    def epilogue(acc):
        with jax.enable_x64(True):
            return acc.astype(np.float64) + 1e-9, acc.astype(np.int64) + lax.broadcasted_iota(
                np.int64, (2, 2), 0
            ) * 2**40

    a = np.eye(2, dtype=F32)
    for result, exact in zip(jax.jit(lambda a: jc.gemm(a, a, epilogue=epilogue))(a), epilogue(jnp.asarray(a))):
        np.testing.assert_array_equal(result, exact, strict=True)


def test_a_scope_without_x64_inside_a_program_with_it(x64, on_kernels):
    def function(a):
        with jax.enable_x64(False):
            return jax.nn.relu(a @ a * jnp.arange(16)[None] + 0.5).sum(0)

    a = integers(np.random.default_rng(0), 16, 16, dtype=F32)
    step = lambda function: jax.jit(jax.value_and_grad(lambda a: function(a).sum()))(a)
    for result, exact in zip(step(jc.fuse(function, implementation="cutlass")), step(function)):
        np.testing.assert_array_equal(result, exact, strict=True)


@pytest.mark.parametrize("inner, outer", [(None, "highest"), ("highest", None)])
def test_a_product_keeps_the_default_precision_that_it_was_traced_with(inner, outer):
    def function(a):
        with jax.default_matmul_precision(inner):
            return jnp.tanh(a @ a).sum() + lax.conv(a[None], a[:, :, None], (1,), "SAME").sum()

    with jax.default_matmul_precision(outer):
        text = jax.jit(jc.fuse(function)).lower(np.ones((8, 8), F32)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line or "stablehlo.convolution" in line]
    assert [("HIGHEST" in line) for line in products] == [inner == "highest"] * 2
