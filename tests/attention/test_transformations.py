"""JAX's transformations of attention."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attentions import BOTH, TOLERANCE, assert_agrees, by_jax, causal, formula, inputs, on_kernels
from jax.experimental import checkify
from support import F32, assert_close, normal, on_cpu, plan_of

import jax_cutlass as jc

rng = np.random.default_rng(0)
ours, exact = functools.partial(causal, on_kernels), functools.partial(causal, formula)


def _loss(function):
    return lambda *args: jnp.sin(function(*args).astype(F32)).sum()


@pytest.mark.parametrize(
    "axes", [(0, 0, 0, None), (2, None, None, 0), (None, None, 4, None), (None, None, None, 2)], ids=str
)
@pytest.mark.parametrize(
    "outside", [pytest.param(False, marks=pytest.mark.thorough), True], ids=["grad of vmap", "vmap of grad"]
)
def test_vmap_over_any_arguments(passes, axes, outside):
    draws = zip(*([*inputs(rng, queries=20), normal(rng, 20, 20, dtype=F32)] for _ in range(3)))
    args = [x[0] if axis is None else np.stack(x, axis) for x, axis in zip(draws, axes)]

    def run(attention):
        one = lambda *x: attention(*x, np.tri(20, dtype=bool))
        gradient = functools.partial(jax.grad, argnums=(0, 1, 2, 3))
        return jax.vmap(gradient(_loss(one)), axes) if outside else gradient(_loss(jax.vmap(one, axes)))

    assert_close(jax.jit(run(on_kernels))(*args), on_cpu(run(by_jax), *args), TOLERANCE)
    assert passes == BOTH


def test_checkpoint_in_a_scan(passes):
    def model(attention, query, keys, values):
        layer = jax.checkpoint(lambda x, pair: (causal(attention, x, *pair).astype(x.dtype), None))
        return jax.lax.scan(layer, query, (keys, values))[0]

    query, *_ = first = inputs(rng)
    assert_agrees(model, query, *map(np.stack, zip(first[1:], inputs(rng)[1:])))
    assert {*passes} == {*BOTH}


@pytest.mark.parametrize(
    ("policy", "count"), [("nothing_saveable", 1), ("dots_with_no_batch_dims_saveable", 1), ("dots_saveable", 0)]
)
def test_a_checkpoint_policy_sees_a_dot_with_a_batch(policy, count):
    layer = jax.checkpoint(_loss(ours), policy=getattr(jax.checkpoint_policies, policy))
    assert [x.phase for x in plan_of(jax.value_and_grad(layer), *inputs(rng))].count("recomputed") == count


def test_other_derivatives_run_the_reference(passes):
    args, tangents = inputs(rng, queries=20), inputs(rng, queries=20)

    def derivatives(function, *args):
        gradient = jax.grad(_loss(function), (0, 1, 2))
        linear = jax.linearize(function, *args)[1]
        backward = jax.vjp(function, *args)[1]
        return (
            jax.jvp(function, args, tuple(tangents))[1],
            jax.jvp(gradient, args, tuple(tangents))[1],
            jax.grad(lambda *x: (gradient(*x)[1].astype(F32) ** 2).sum(), (0, 1, 2))(*args),
            jax.vmap(linear)(*(np.stack([x, -x]) for x in tangents)),
            jax.linear_transpose(backward, function(*args))(tuple(tangents)),
        )

    found = jax.jit(functools.partial(derivatives, ours))(*args)
    assert_close(found, on_cpu(functools.partial(derivatives, exact), *args), 0.03)
    assert "forward" in passes


def test_only_gradients_that_are_read_are_computed():
    arrays = *inputs(rng), normal(rng, 77, 77, dtype=F32)
    _, backward = plan_of(lambda *x: jax.grad(_loss(on_kernels), (1, 3))(*x)[0], *arrays)
    assert backward.description.endswith("-> bfloat16[2,77,2,64]")
    residual = lambda *x: on_kernels(*x, return_residual=True)[1]
    assert [x.phase for x in plan_of(jax.value_and_grad(_loss(residual)), *arrays)] == ["forward"]
    by_threshold = lambda limit: on_kernels(*arrays, mask_mod=lambda b, h, q, k: q - k < limit)
    assert [x.phase for x in plan_of(jax.value_and_grad(_loss(by_threshold)), 3.0)] == ["forward"]


def test_eager_calls_compile_once(passes):
    def model(attention, query, key, value):
        return attention(query, key, value, score_mod=lambda s, *_: jax.nn.softplus(s))

    for _ in range(2):
        args = inputs(rng, queries=21)
        found = jax.grad(_loss(functools.partial(model, on_kernels)), (0, 1, 2))(*args)
    assert_close(found, on_cpu(jax.grad(_loss(functools.partial(model, formula)), (0, 1, 2)), *args), TOLERANCE)
    assert passes == BOTH


def test_functions_that_differ_only_in_their_rule_are_told_apart(emulated):
    def gradient(slope):
        scaled = jax.custom_jvp(lambda x: x * 1)
        scaled.defjvps(lambda tangent, *_: slope * tangent)
        return jax.grad(lambda q: on_kernels(q, key, value, score_mod=lambda s, *_: scaled(s)).astype(F32).sum())(query)

    query, key, value = inputs(rng, queries=8)
    assert_close(gradient(2.0), 2 * gradient(1.0), 0)


def test_checkify_and_debug_nans(passes):
    query, key, value = inputs(rng, queries=22)
    checked = jax.jit(checkify.checkify(ours, checkify.nan_checks))
    (error, out), infinite = checked(query, key, value), np.full_like(query, np.inf)
    assert error.get() is None and "nan" in checked(infinite, key, value)[0].get()
    with jax.debug_nans():
        assert_close(ours(query, key, value), out, TOLERANCE)
        with pytest.raises(FloatingPointError):
            ours(infinite, key, value)
    assert "forward" in passes


@pytest.mark.parametrize("inside", [False, True], ids=["fuse of grad", "grad of fuse"])
def test_fuse_keeps_it(passes, inside):
    def model(attention, query, key, value, weight):
        return _loss(lambda: causal(attention, jnp.tanh(query @ weight), key, value))()

    args, gradient = (*inputs(rng), normal(rng, 64, 64, scale=0.1)), functools.partial(jax.grad, argnums=(0, 1, 2, 3))
    loss = functools.partial(model, on_kernels)
    found = jax.jit(gradient(jc.fuse(loss)) if inside else jc.fuse(gradient(loss)))(*args)
    assert_close(found, on_cpu(gradient(functools.partial(model, formula)), *args), 0.02)
    assert passes == BOTH
