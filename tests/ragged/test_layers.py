"""The mixture-of-experts layers, against every expert applied to every token."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import BF16, F32, assert_close, normal, on_cpu, plan_of

import jax_cutlass as jc

X = normal(np.random.default_rng(0), 3, 50, 64, dtype=F32)


def dense_mixture(params, x, top_k, normalize):
    odds = jax.nn.softmax(x @ params["router"])
    chosen = odds >= jnp.sort(odds)[..., -top_k, None]
    shares = jnp.where(chosen, odds, 0)
    shares = shares / shares.sum(-1, keepdims=True) if normalize else shares
    gate, up = (jnp.einsum("btd,edh->bteh", x, params[name]) for name in ("gate", "up"))
    y = jnp.einsum("bteh,ehd,bte->btd", jax.nn.silu(gate) * up, params["down"], shares)
    return y, odds.shape[-1] * jnp.sum(chosen.mean((0, 1)) / top_k * odds.mean((0, 1)))


def with_gradients(function):
    def loss(params, x):
        y, balance = function(params, x)
        return jnp.sum(jnp.sin(y.astype(F32))) + balance, (y, balance)

    return jax.grad(loss, (0, 1), has_aux=True)


def initialised(layer):
    return on_cpu(jc.linen.MoE(layer.hidden_features, layer.num_experts).init, jax.random.PRNGKey(0), X)["params"]


@pytest.mark.parametrize("top_k, normalize, dtype", [(2, True, BF16), (1, False, F32), (6, True, BF16)])
@pytest.mark.thorough
def test_results_and_gradients(top_k, normalize, dtype, on_kernels):
    layer = jc.linen.MoE(96, 6, top_k, normalize=normalize, dtype=dtype, precision="highest", implementation="cutlass")
    params = initialised(layer)
    found = jax.jit(with_gradients(lambda p, x: layer.apply({"params": p}, x, return_balance_loss=True)))(params, X)
    assert found[1][0].dtype == dtype
    wanted = on_cpu(with_gradients(lambda p, x: dense_mixture(p, x, top_k, normalize)), params, X)
    assert_close(found, wanted, 0.02 if dtype == BF16 else 1e-4)


@pytest.mark.thorough
def test_no_token_is_dropped_when_all_choose_one_expert_and_nnx_agrees():
    layer = jc.nnx.MoE(64, 32, 4, 1, rngs=nnx.Rngs(0))
    layer.router[...] = jnp.zeros((64, 4)).at[:, 2].set(1)
    params = nnx.to_pure_dict(nnx.state(layer))
    assert_close(layer(abs(X)), dense_mixture(params, abs(X), 1, True)[0], 1e-5)
    assert_close(layer(X), jc.linen.MoE(32, 4, 1).apply({"params": params}, X), 0)


def test_a_layer_under_vmap_and_jvp():
    layer = jc.linen.MoE(32, 4)
    params = initialised(layer)
    whole = lambda params, x: layer.apply({"params": params}, x)
    mapped = jax.vmap(whole, (None, 0))
    results = [
        jax.jit(
            lambda f=f: (jax.jvp(f, (params, X), (params, X)), jax.grad(lambda p: jnp.sin(f(p, X)).sum())(params))
        )()
        for f in (mapped, whole)
    ]
    assert_close(*results, 1e-4)


@pytest.mark.thorough
def test_a_layer_takes_a_symbolic_batch_and_promotes_no_rank():
    layer = jc.linen.MoE(32, 4)
    apply = functools.partial(layer.apply, {"params": initialised(layer)}, return_balance_loss=True)
    with jax.numpy_rank_promotion("raise"):
        exported = jax.export.export(jax.jit(apply))(jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 50, 64"), F32))
    assert_close(exported.call(X), apply(X), 0.01)


@pytest.mark.thorough
def test_a_training_step_fuses_and_copies_nothing():
    layer = jc.linen.MoE(96, 6, dtype=BF16)
    step = with_gradients(lambda p, x: layer.apply({"params": p}, x, return_balance_loss=True))
    ragged = [each for each in plan_of(step, initialised(layer), X) if "in groups" in each.description]
    assert len(ragged) == 8 and all(each.path == "cutlass" and not each.copies and not each.unfused for each in ragged)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"num_experts": 0}, "num_experts=0 is not allowed"),
        ({"top_k": 5}, "top_k=5 is not allowed: use an int from 1 to num_experts=4"),
        ({"scoring": "tanh"}, "scoring='tanh'"),
        ({"routed_scale": 0}, "routed_scale=0 is not allowed: use a positive number"),
        ({"num_groups": 3}, "num_groups=3 is not allowed: use an int that divides num_experts=4"),
        ({"num_groups": 4, "top_groups": 1}, "top_groups=1 is not allowed: use an int from 2, which hold top_k=2"),
        ({"num_groups": 2}, "top_groups=None is not allowed: use an int from 1"),
        ({"shared_features": True}, "shared_features=True is not allowed"),
        ({"shared_features": -1}, "shared_features=-1 is not allowed: use an int of 0 or more"),
        ({"use_bias": "no"}, "use_bias='no'"),
        ({"activation": "swiglu"}, "activation='swiglu'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        jc.nnx.MoE(8, 8, **{"num_experts": 4} | options, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=message):
        jc.linen.MoE(8, **{"num_experts": 4} | options).init(jax.random.key(0), X)
