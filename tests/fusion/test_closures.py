"""Custom derivatives that close over arrays give plain JAX's gradients under `fuse` and in an epilogue."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_cutlass as jc

X, W = np.random.default_rng(0).normal(size=(2, 16, 16)).astype(np.float32) / 2


def by_jvp(scale):
    @jax.custom_jvp
    def function(y):
        return jnp.sin(y)

    function.defjvps(lambda change, _, y: change * scale * function(y))
    return function


def by_jvp_with_options(scale):
    @functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
    def function(factor, y, shift=1.0):
        return y * factor() + shift

    def rule(factor, primals, tangents):
        return function(factor, *primals), tangents[0] * factor() * primals[0]

    function.defjvp(rule, symbolic_zeros=True)
    return lambda y: function(lambda: scale, y=y)


def by_vjp(scale):
    held = {"scales": [scale]}

    @jax.custom_vjp
    def function(y):
        return jnp.sin(y)

    function.defvjp(lambda y: (function(y), y + scale), lambda saved, change: (change * saved * held["scales"][0],))
    return function


RULES = [by_jvp, by_jvp_with_options, by_vjp]
PLACES = {
    "direct": lambda function, y: function(y),
    "jit": lambda function, y: jax.jit(function)(y),
    "scan": lambda function, y: lax.scan(lambda y, _: (function(y), None), y, length=1)[0],
    "checkpoint": lambda function, y: jax.checkpoint(function)(y),
}


@pytest.fixture(autouse=True)
def full_precision():
    with jax.default_matmul_precision("highest"):
        yield


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("place", PLACES)
def test_a_rule_closes_over_an_array_of_the_fused_function(rule, place):
    def loss(w, x, place=place):
        return PLACES[place](rule(jnp.cos(x)), x @ w).sum()

    assert_close(jax.jit(jax.grad(jc.fuse(loss)))(W, X), jax.grad(loss)(W, X, "direct"))


@pytest.mark.parametrize("rule", RULES)
def test_a_rule_closes_over_an_array_of_the_epilogue(rule):
    def epilogue(sums):
        return rule(jnp.where(sums > 0, 2.0, 3.0))(sums)

    expected = jax.jit(jax.grad(lambda w: epilogue(X @ w).sum()))(W)
    loss = lambda w: jc.gemm(X, w, epilogue=epilogue).sum()
    assert_close(jax.grad(loss)(W), expected)
    assert_close(jax.jit(jax.grad(jc.fuse(loss)))(W), expected)


@pytest.mark.parametrize("rule", RULES)
def test_the_rule_stays_in_the_kernel(rule):
    layer = jc.fuse(lambda w, x: rule(jnp.cos(x))(x @ w), implementation="cutlass")
    x = jax.ShapeDtypeStruct((256, 256), jnp.bfloat16)
    forward = lambda w, x: jax.vjp(lambda w: layer(w, x), w)[0]
    (operation,) = jc.explain(forward, x, x, arch="sm90").operations
    assert operation.path == "cutlass" and not operation.unfused
    assert "jax_cutlass_region" in str(jax.make_jaxpr(forward)(x, x))


@pytest.mark.parametrize("rule", RULES)
def test_second_derivatives(rule):
    def second(transform):
        loss = transform(lambda w, x: rule(jnp.cos(x))(x @ w).sum())
        return jax.jit(jax.grad(lambda w, x: jnp.square(jax.grad(loss)(w, x)).sum()))(W, X)

    np.testing.assert_allclose(second(jc.fuse), second(lambda loss: loss), rtol=1e-3, atol=1e-2)


def test_a_rule_closes_over_a_mapped_array():
    def loss(matmul, w):
        return jax.vmap(lambda x: matmul(x, w, by_jvp(jnp.cos(x))))(jnp.stack([X, W])).sum()

    plain = functools.partial(loss, lambda x, w, function: function(x @ w))
    in_epilogue = functools.partial(loss, lambda x, w, function: jc.gemm(x, w, epilogue=function))
    for each in jc.fuse(plain), in_epilogue:
        assert_close(jax.jit(jax.grad(each))(W), jax.jit(jax.grad(plain))(W))


@pytest.mark.parametrize("make", [float, lambda layer: jnp.full(16, layer)])
def test_a_rule_sees_the_variables_of_its_own_step_of_a_loop(make):
    def loss(w):
        y = X
        for layer in (2.0, 3.0):
            scale = make(layer)
            function = jax.custom_jvp(jnp.sin)
            function.defjvps(lambda change, *_: change * scale)  # noqa: B023
            y = function(y @ w)
        return y.sum()

    assert_close(jax.jit(jax.grad(jc.fuse(loss)))(W), jax.jit(jax.grad(loss))(W))


@pytest.mark.parametrize("function", [jax.nn.relu, jax.nn.softplus])
@pytest.mark.thorough
def test_jaxs_own_rules_leak_no_tracer(function):
    with jax.checking_leaks():
        found = jax.grad(jc.fuse(lambda w: function(X @ w).sum()))(W)
        in_epilogue = jax.grad(lambda w: jc.gemm(X, w, epilogue=function).sum())(W)
    for each in found, in_epilogue:
        assert_close(each, jax.grad(lambda w: function(X @ w).sum())(W))


def test_a_derivative_that_the_rule_does_not_cover_is_refused():
    def loss(w):
        return by_jvp_with_options(jnp.cos(w))(X @ w).sum()

    with pytest.raises(TypeError, match="closes over an array that is being differentiated"):
        jax.grad(jc.fuse(loss))(W)


def test_a_rule_that_raises_is_harmless_where_it_is_not_needed():
    def loss(w):
        scale = jnp.cos(X)

        def rule(*_):
            raise NotImplementedError(scale)

        function = jax.custom_jvp(jnp.sin)
        function.defjvp(rule)
        return (X @ w * function(scale)).sum()

    assert_close(jax.jit(jax.grad(jc.fuse(loss)))(W), jax.jit(jax.grad(loss))(W))
