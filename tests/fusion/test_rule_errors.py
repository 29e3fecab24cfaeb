"""A function that catches the error of a custom derivative's rule trains under `fuse` as it does under plain `grad`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jax_cutlass as jc
from jax_cutlass.lowering.dispatch import Unsupported

X, W = (jax.random.normal(jax.random.key(seed), (128, 128)) / 8 for seed in range(2))


def refuse(*_):
    raise NotImplementedError("it cannot train on this length")


reverse, forward = jax.custom_vjp(jnp.sin), jax.custom_jvp(lambda x: jnp.sin(x))
reverse.defvjp(refuse, lambda _, cotangent: (cotangent,))
forward.defjvp(refuse)


def falling_back(fast):
    def loss(w, x=X):
        for _ in range(2):
            try:
                x = fast(x @ w)
            except NotImplementedError:
                x = jnp.tanh(x @ w)
        return x.sum()

    return loss


def assert_trains_alike(loss, around=lambda step: step):
    plain, fused = (around(jax.value_and_grad(each))(W) for each in (loss, jc.fuse(loss)))
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, 1e-4, 1e-4), fused, plain)


@pytest.mark.parametrize("around", [lambda step: step, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("fast", [reverse, forward, jax.jit(reverse)], ids=["vjp", "jvp", "in a jit"])
def test_the_function_takes_its_other_way(fast, around):
    assert_trains_alike(falling_back(fast), around)


@pytest.mark.parametrize("fast", [reverse, forward], ids=["vjp", "jvp"])
def test_the_other_way_is_fused(fast):
    step = jax.grad(jc.fuse(falling_back(fast), implementation="cutlass"))
    assert {each.path for each in jc.explain(step, W, arch="sm90").operations} == {"cutlass"}


def test_a_rule_that_is_not_needed_changes_nothing():
    assert_trains_alike(lambda w: falling_back(reverse)(X) * w.sum())


def test_a_call_that_is_not_differentiated_keeps_its_way_beside_one_that_is():
    assert_trains_alike(lambda w: falling_back(reverse)(X) * falling_back(reverse)(w))


@pytest.mark.parametrize("fast", [reverse, jax.jit(reverse)], ids=["plain", "in a jit"])
def test_an_error_that_is_not_caught_is_raised(fast):
    with pytest.raises(NotImplementedError, match="cannot train"):
        jax.grad(jc.fuse(lambda w: fast(X @ w).sum()))(W)


def test_an_nnx_argument_is_updated_once():
    class Model(nnx.Module):
        def __init__(self):
            self.w, self.calls = nnx.Param(W), nnx.Variable(jnp.zeros(()))

    def loss(model):
        model.calls[...] += 1
        return falling_back(reverse)(model.w[...])

    value, _ = nnx.value_and_grad(jc.fuse(loss))(model := Model())
    np.testing.assert_allclose(value, jax.value_and_grad(falling_back(reverse))(W)[0], 1e-4)
    assert model.calls[...] == 1


def test_an_effect_does_not_happen_twice():
    count = jax.new_ref(jnp.zeros(()))

    def loss(w):
        count[...] += 1
        return falling_back(reverse)(w)

    with pytest.raises(NotImplementedError, match="cannot train"):
        jax.grad(jc.fuse(loss))(W)
    assert count[...] == 1


def test_a_missing_kernel_in_a_custom_function_is_not_taken_for_an_error_of_its_rule():
    product = jax.custom_jvp(lambda w: X @ w)
    product.defjvps(lambda tangent, _, w: X @ tangent)
    with pytest.raises(Unsupported, match="needs a kernel"):
        jc.fuse(product, implementation="cutlass")(W)


@pytest.mark.parametrize("fast", [reverse, forward], ids=["vjp", "jvp"])
@pytest.mark.thorough
def test_a_caught_error_leaks_no_tracer(fast):
    with jax.checking_leaks():
        assert_trains_alike(falling_back(fast))


@pytest.mark.parametrize("fast", [reverse, jax.jit(reverse)], ids=["plain", "in a jit"])
@pytest.mark.parametrize("drawn", [lambda w: 2.0, np.ones_like, jnp.sin], ids=["number", "constant", "tracer"])
def test_a_function_that_draws_from_an_iterator_is_not_run_on_later_items(drawn, fast):
    def loss(w):
        scales = iter([drawn(w if drawn is jnp.sin else W) * count for count in range(1, 9)])
        return jc.fuse(lambda w: falling_back(fast)(w * next(scales)))(w)

    with pytest.raises(NotImplementedError, match="cannot train"):
        jax.grad(loss)(W)


@pytest.mark.parametrize("draws", ["names", "keys"])
def test_a_function_inside_a_linen_module_does_not_draw_twice(draws):
    class Model(linen.Module):
        @linen.compact
        def __call__(self, w):
            def drawn(w):
                return linen.Dense(128)(w) if draws == "names" else w * jax.random.uniform(self.make_rng("dropout"))

            return jc.fuse(lambda w: falling_back(reverse)(drawn(w)))(w)

    variables = {"params": {"Dense_0": {"kernel": W, "bias": W[0]}}}
    with pytest.raises(NotImplementedError, match="cannot train"):
        jax.grad(lambda w: Model().apply(variables, w, rngs={"dropout": jax.random.key(0)}))(W)


def test_a_function_that_makes_equal_constants_anew_takes_its_other_way():
    assert_trains_alike(lambda w: falling_back(reverse)(w * np.full(128, 0.5, "float32")))
