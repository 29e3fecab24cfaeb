"""Derivatives of epilogues and of `mlp`, against those of the same formulas in float32."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import nn
from support import (
    BF16,
    F16,
    F32,
    assert_close,
    assert_same,
    integers,
    normal,
    on_cpu,
    plan_of,
    wide,
)

import jax_cutlass as jc
from jax_cutlass.api.arguments import ACTIVATIONS as NAMED

pytestmark = pytest.mark.usefixtures("on_kernels")
gemm, mlp = (functools.partial(function, implementation="cutlass") for function in (jc.gemm, jc.mlp))
M, K, N = 136, 72, 160


def arrays(*shapes, dtype=BF16, scale=0.4):
    rng = np.random.default_rng(0)
    return [normal(rng, *shape, dtype=dtype, scale=scale) for shape in shapes]


def weighted(results):
    """A loss whose cotangents differ from element to element."""
    rng = np.random.default_rng(1)
    return sum((x.astype(F32) * wide(normal(rng, *x.shape))).sum() for x in jax.tree.leaves(results))


def gradients(function):
    return lambda *args: (function(*args), jax.grad(lambda args: weighted(function(*args)))(args))


def tangents(function):
    return lambda *args: jax.jvp(function, args, jax.tree.map(jnp.flip, args))


def second_order(function):
    def norm(args):
        return sum(jnp.square(x.astype(F32)).sum() for x in jax.tree.leaves(gradients(function)(*args)[1]))

    return lambda *args: jax.grad(norm)(args)


def per_example(function):
    return lambda x, *rest: jax.vmap(lambda x: gradients(function)(x, *rest))(jnp.stack([x, -x]))


def check(transform, ours, plain, args, tolerance=1e-2):
    operations = plan_of(transform(ours), *args)
    assert operations and all(operation.path == "cutlass" for operation in operations)
    exact = on_cpu(transform(plain), *jax.tree.map(wide, args))
    assert_close(jax.jit(transform(ours))(*args), exact, tolerance)
    return operations


@pytest.mark.parametrize("transform", [gradients, tangents, second_order, per_example])
def test_the_operands_and_every_closed_over_array(transform):
    def function(acc, row, column, matrix):
        return nn.gelu(acc + row) * column + matrix * jnp.tanh(acc)

    check(
        transform,
        lambda a, b, *others: gemm(a, b, epilogue=lambda acc: function(acc, *others)),
        lambda a, b, *others: function(a @ b, *others),
        arrays((M, K), (K, N), (N,), (M, 1), (M, N)),
        tolerance=2e-2,
    )


def test_several_results_with_reductions():
    def function(acc, scale):
        return {"y": nn.silu(acc) * scale, "norms": jnp.square(acc).sum(1), "mean": acc.mean(), "soft": nn.softmax(acc)}

    ours = lambda a, b, scale: gemm(a, b, epilogue=lambda acc: function(acc, scale))
    check(gradients, ours, lambda a, b, scale: function(a @ b, scale), arrays((M, K), (K, N), ()), tolerance=2e-2)


@pytest.mark.parametrize("name", NAMED)
def test_bias_and_each_named_activation(name):
    ours = lambda a, b, c, bias: gemm(a, b, c, alpha=0.5, beta=2.0, bias=bias, activation=name)
    plain = lambda a, b, c, bias: NAMED[name](0.5 * (a @ b) + 2 * c + bias)
    tolerance = 3e-2 if name == "hard_swish" else 1e-2  # its derivative jumps where rounding can cross over
    forward, *_ = check(gradients, ours, plain, arrays((2, M, K), (K, N), (2, M, N), (N,)), tolerance)
    assert not forward.unfused


@pytest.mark.parametrize("split", [None, "halves", "interleaved"])
@pytest.mark.parametrize("transform", [gradients, tangents, second_order, per_example])
@pytest.mark.sampled
def test_a_gated_layer(split, transform):
    def ours(x, w_in, w_out, bias_in, bias_out):
        options = {"bias_in": bias_in, "bias_out": bias_out, "split": split}
        return mlp(x, w_in, w_out, activation="silu", epilogue=lambda y: y + x, **options)

    def plain(x, w_in, w_out, bias_in, bias_out):
        if split is None:
            gate, up = (x @ w + bias for w, bias in zip(w_in, bias_in))
        else:
            both = x @ w_in + bias_in
            gate, up = jnp.split(both, 2, -1) if split == "halves" else (both[..., ::2], both[..., 1::2])
        return x + (nn.silu(gate) * up) @ w_out + bias_out

    x, w_out, bias_out, *rest = arrays((M, K), (N, K), (K,), (K, N), (K, N), (N,), (N,))
    w_in, bias_in = ((*pair,) if split is None else np.concatenate(pair, -1) for pair in (rest[:2], rest[2:]))
    operations = check(transform, ours, plain, (x, w_in, w_out, bias_in, bias_out), tolerance=2e-2)
    assert not any(operation.copies for operation in operations)
    if transform is gradients:
        assert not any(operation.unfused for operation in operations)


@pytest.mark.parametrize("activation", ["gelu", "relu", "gelu_exact"])
@pytest.mark.parametrize("dtype, width", [(BF16, N), (F16, N), (BF16, 131)])
def test_a_plain_layer(activation, dtype, width):
    check(
        gradients,
        lambda x, w_in, w_out, b_in, b_out: mlp(x, w_in, w_out, activation=activation, bias_in=b_in, bias_out=b_out),
        lambda x, w_in, w_out, b_in, b_out: NAMED[activation](x @ w_in + b_in) @ w_out + b_out,
        arrays((2, M, K), (K, width), (width, K), (width,), (K,), dtype=dtype),
    )


def test_stacked_layers_under_scan_and_checkpoint():
    def stack(layer):
        return lambda x, *weights: jax.lax.scan(lambda x, w: (layer(x, *w), None), x, weights)[0]

    args = arrays((M, K), (3, K, N), (3, N, K), scale=0.15)
    plain = stack(lambda x, w_in, w_out: nn.gelu(x @ w_in) @ w_out)
    check(gradients, stack(mlp), plain, args, tolerance=2e-2)
    check(gradients, stack(jax.checkpoint(mlp)), plain, args, tolerance=2e-2)


def test_a_pull_back_can_run_twice():
    args = arrays((M, K), (K, N), (N, K))

    def twice(*args):
        result, pull_back = jax.vjp(mlp, *args)
        return pull_back(result), pull_back(-result)

    for first, second in (jax.jit(twice)(*args), twice(*args)):
        for x, y in zip(first, second):
            assert_same(x, -wide(y))


def test_custom_derivatives_are_kept():
    rng = np.random.default_rng(0)
    a, b = integers(rng, M, 8), integers(rng, 8, N)

    @jax.custom_vjp
    def straight_through(x):
        return jnp.sign(x)

    straight_through.defvjp(lambda x: (jnp.sign(x), x), lambda x, g: (jnp.where(jnp.abs(x) < 3, g, 0),))
    stopped = lambda x: x * jax.lax.stop_gradient(x > 0)
    for function in (nn.relu, jax.jit(straight_through), stopped, jax.checkpoint(nn.relu)):
        ours = jax.jit(jax.grad(lambda a, f=function: gemm(a, b, epilogue=f).astype(F32).sum()))(a)
        assert_same(ours, on_cpu(jax.grad(lambda a, f=function: f(a @ wide(b)).sum()), wide(a)))


@pytest.mark.parametrize("alpha, cotangent, weight", [(2.0**-12, 2.0**-14, 16.0), (128.0, 1024.0, 2.0**-10)])
def test_a_scale_does_not_take_float16_cotangents_out_of_range(alpha, cotangent, weight):
    a, b = np.ones((16, 64), F16), np.full((64, 64), weight, F16)
    pull_back = lambda g: jax.vjp(lambda a: gemm(a, b, alpha=alpha), a)[1](g)[0]
    assert_same(
        jax.jit(pull_back)(np.full((16, 64), cotangent, F16)), np.full((16, 64), alpha * cotangent * weight * 64)
    )


def test_the_gradient_of_a_scale_survives_a_sum_beyond_float16():
    a = np.full((16, 1024), 16, F16)
    assert jax.jit(jax.grad(lambda s: gemm(a, a, alpha=s, trans_b=True).astype(F32).mean()))(2.0**-10) == 2**18


@pytest.mark.parametrize("alpha, factor, scale", [(1 / 64, 1, 2.0**16), (1, 1000, 1e-8)])
def test_a_scaled_loss_keeps_float16_gradients_in_range(alpha, factor, scale):
    x, w = np.full((8, 8), 1 / 8, F16), np.ones((8, 8), F16)
    loss = lambda x: gemm(x, w, alpha=alpha, epilogue=lambda acc: (acc * factor).sum()) * scale
    np.testing.assert_allclose(wide(jax.jit(jax.grad(loss))(x)), 8 * alpha * factor * scale, rtol=1e-2)


@pytest.mark.parametrize("name", ["arccosh", "max", "narrow max", "difference", "narrow difference"])
def test_derivatives_that_rounding_the_sums_would_spoil(name):
    rng = np.random.default_rng(0)
    x, w = normal(rng, 64, 32), normal(rng, 32, 512)
    product = functools.partial(jnp.matmul, preferred_element_type=F32)
    near = wide(x) @ wide(w) - 1e-3 * (1 + rng.random((64, 512), F32))
    epilogue = {
        "arccosh": lambda acc: jnp.arccosh(acc - near + 1).sum(),
        "max": lambda acc: acc.max(1),
        "narrow max": lambda acc: acc.max(1).astype(BF16),
        "difference": lambda acc: ((acc - near) * (acc - near)).sum(),
        "narrow difference": lambda acc: ((acc - near) * (acc - near)).astype(BF16),
    }[name]
    found = jax.jit(jax.grad(lambda w: gemm(x, w, epilogue=epilogue).sum()))(w)
    assert_close(found, on_cpu(jax.grad(lambda w: epilogue(product(x, w)).sum()), w), 1e-2)


def test_a_derivative_that_compares_a_rounded_argument_with_the_hidden_layer():
    x, u, v = arrays((M, K), (K, K), (K, K))
    activation = lambda gate, up: nn.softplus((40 * gate * up).astype(x.dtype))
    found = jax.jit(jax.grad(lambda x, w: mlp(x, (u, v), w, activation=activation).sum(), (0, 1)))(x, u)
    exact = on_cpu(jax.grad(lambda x, w: (nn.softplus(40 * (x @ u) * (x @ v)) @ w).sum(), (0, 1)), wide(x), wide(u))
    assert_close(found, exact, 2e-2)
