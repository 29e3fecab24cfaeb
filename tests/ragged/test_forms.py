"""The `MoE` layers in the forms of gpt-oss and DeepSeek, against every expert applied to every token."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from support import BF16, F32, assert_close, normal, on_cpu, plan_of

import jax_cutlass as jc

rng = np.random.default_rng(0)
X, SELECTION = normal(rng, 4, 24, 64, dtype=F32), normal(rng, 8, dtype=F32, scale=0.1)


def clamped(gate, up):
    gate, up = jnp.minimum(gate, 1.5), jnp.clip(up, -1.5, 1.5)
    return gate * jax.nn.sigmoid(1.702 * gate) * (up + 1)


GROUPS = {"num_groups": 4, "top_groups": 2, "routed_scale": 2.5, "shared_features": 32}
FORMS = {
    "gpt-oss": {"use_bias": True, "activation": clamped},
    "DeepSeek-V3": {"scoring": "sigmoid", **GROUPS},
    "DeepSeek-V2": {"normalize": False, **GROUPS},
}


def built(form, **options):
    layer = jc.linen.MoE(96, 8, 3, precision="highest", bias_init=jax.nn.initializers.normal(0.5), **FORMS[form])
    return layer.clone(**options), on_cpu(layer.init, jax.random.PRNGKey(0), X)["params"]


def among_best(scores, count):
    return (-scores).argsort().argsort() < count


def dense_mixture(layer, params, x):
    logits, is_sigmoid = x @ params["router"] + params.get("router_bias", 0), layer.scoring == "sigmoid"
    scores = jax.nn.sigmoid(logits) if is_sigmoid else jax.nn.softmax(logits)
    ranks = scores + SELECTION
    if layer.top_groups:
        pairs = ranks.reshape(*x.shape[:2], 4, 2)
        ranks = jnp.where(among_best(pairs.sum(-1) if is_sigmoid else pairs.max(-1), 2).repeat(2, -1), ranks, -9)
    chosen = among_best(ranks, 3)
    shares = chosen * scores * layer.routed_scale / ((chosen * scores).sum(-1, keepdims=True) if layer.normalize else 1)
    gated = clamped if layer.use_bias else lambda gate, up: jax.nn.silu(gate) * up
    halves = (jnp.einsum("btd,edh->bteh", x, params[name]) + params.get(f"{name}_bias", 0) for name in ("gate", "up"))
    results = jnp.einsum("bteh,ehd->bted", gated(*halves), params["down"]) + params.get("down_bias", 0)
    y = (shares[..., None] * results).sum(2)
    if layer.shared_features:
        y += gated(x @ params["shared_gate"], x @ params["shared_up"]) @ params["shared_down"]
    odds = scores / scores.sum(-1, keepdims=True)
    return y, 8 * jnp.sum(chosen.mean((0, 1)) / 3 * odds.mean((0, 1))), chosen.sum((0, 1))


def applied(layer, params, x):
    return layer.apply({"params": params}, x, selection_bias=SELECTION, return_balance_loss=True, return_counts=True)


def with_gradients(function, layer):
    def loss(params, x):
        y, balance, counts = function(layer, params, x)
        return jnp.sum(jnp.sin(y.astype(F32))) + balance, (y, balance, counts)

    return jax.grad(loss, (0, 1), has_aux=True)


@pytest.mark.parametrize("form", [*list(FORMS)[:2], pytest.param("DeepSeek-V2", marks=pytest.mark.thorough)])
def test_results_and_gradients(form, on_kernels):
    layer, params = built(form, implementation="cutlass")
    found = jax.jit(with_gradients(applied, layer))(params, X)
    assert_close(found, on_cpu(with_gradients(dense_mixture, layer), params, X), 1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize("form", list(FORMS)[:2])
def test_nnx_agrees_and_quantizes_every_expert(form):
    layer, params = built(form)
    module = jc.nnx.MoE(64, 96, 8, 3, precision="highest", **FORMS[form], rngs=nnx.Rngs(0))
    nnx.update(module, params)
    with jax.numpy_rank_promotion("raise"):
        y = module(X, selection_bias=SELECTION)
    assert_close(y, applied(layer, params, X)[0], 1e-6)
    quantized = jc.quantize_weights(params, "int8", block=(-1, 1))
    taken = {name for name, x in quantized.items() if isinstance(x, jc.QuantizedArray)}
    assert taken == {name for name in params if name.endswith(("gate", "up", "down"))}
    assert_close(applied(layer, quantized, X)[0], y, 0.03)


@pytest.mark.thorough
def test_the_biases_and_the_clamp_are_in_the_experts_kernel():
    layer, params = built("gpt-oss", dtype=BF16, precision=None)
    ragged = [x for x in plan_of(lambda *args: applied(layer, *args), params, X) if "in groups" in x.description]
    assert len(ragged) == 2 and all(each.path == "cutlass" and not each.unfused for each in ragged)


def test_scores_that_underflow_still_give_shares_that_sum_to_one():
    layer = jc.linen.MoE(96, 8, 3, scoring="sigmoid", use_bias=True)
    params = jax.tree.map(jnp.zeros_like, layer.init(jax.random.key(0), X)["params"])
    params |= {"router_bias": jnp.full(8, -200.0), "down_bias": jnp.ones((8, 64))}
    assert_close(layer.apply({"params": params}, X), np.ones_like(X), 1e-6)


@pytest.mark.thorough
def test_the_nans_in_an_unused_experts_biases_reach_no_token():
    layer = jc.linen.MoE(96, 8, 3, use_bias=True)
    params = layer.init(jax.random.key(0), X)["params"]
    params |= {name: params[name].at[0].set(np.nan) for name in ("gate_bias", "up_bias", "down_bias")}
    apply = jax.jit(lambda params: layer.apply({"params": params}, X, selection_bias=-9.0 * jnp.eye(8)[0]))
    assert np.isfinite(apply(params)).all()


@pytest.mark.thorough
def test_a_selection_bias_of_another_shape_is_refused():
    layer, params = built("DeepSeek-V3")
    with pytest.raises(ValueError, match=r"selection_bias has shape \(4,\), and must have num_experts=8 items"):
        layer.apply({"params": params}, X, selection_bias=jnp.zeros(4))


@pytest.mark.thorough
@pytest.mark.parametrize("form", list(FORMS)[:2])
@pytest.mark.parametrize("experts, hidden", [("model", None), (None, "model"), ("data", "model")])
def test_explicit_axes_divide_the_tokens_the_experts_and_their_width(form, experts, hidden):
    layer, params = built(form)
    specs = dict.fromkeys(("gate", "up"), P(experts, None, hidden)) | {"down": P(experts, hidden, None)}
    specs |= dict.fromkeys(("gate_bias", "up_bias"), P(experts, hidden)) | {"down_bias": P(experts)}
    specs |= dict.fromkeys(("shared_gate", "shared_up"), P(experts, hidden)) | {"shared_down": P(hidden, experts)}
    with jax.set_mesh(jax.make_mesh((4, 2), ("data", "model"), (AxisType.Explicit,) * 2, devices=jax.devices("cpu"))):
        placed = {name: jax.device_put(x, specs.get(name, P())) for name, x in params.items()}
        found = jax.jit(with_gradients(applied, layer))(placed, jax.device_put(X, P("data")))
    assert_close(found, on_cpu(with_gradients(dense_mixture, layer), params, X), 1e-4)
