"""Ragged and grouped products on eight CPU devices. In place of a kernel, each shard runs its formula in JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import shards
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from shards import mesh_of
from support import F32, assert_close, normal, on_cpu, wide

import jax_cutlass as jc

rng = np.random.default_rng(0)
SIZES = np.int32([30, 0, 70, 11, 1, 0, 100, 20])
ARGS = normal(rng, 256, 64), normal(rng, 8, 64, 96, scale=0.1), normal(rng, 8, 96), SIZES
# Of x, the weights, the bias, the sizes and the result; and the rows, groups, terms and columns of a device's kernel.
STRATEGIES = {
    "data": ((P(("data", "model")), P(), P(), P(), P(("data", "model"))), (32, 8, 64, 96)),
    "columns": ((P("data"), P(None, None, "model"), P(None, "model"), P(), P("data", "model")), (64, 8, 64, 48)),
    "terms": ((P("data", "model"), P(None, "model"), P(), P(), P("data")), (64, 8, 32, 96)),
    "scattered": ((P(None, "data"), P(None, "data"), P(), P(), P("data")), (256, 8, 16, 96)),
    "experts": ((P("data"), P("model"), P("model"), P("model"), P("data")), (64, 4, 64, 96)),
}


def step(layer):
    def loss(*args):
        y = layer(*args)
        return jnp.sin(y.astype(F32)).sum(), y

    return jax.grad(loss, (0, 1, 2), has_aux=True)


def plain(x, w, bias, sizes):
    ones = jnp.ones((len(x), 1))
    return jax.nn.gelu(
        lax.ragged_dot(x.astype(F32), w.astype(F32), sizes) + lax.ragged_dot(ones, bias.astype(F32)[:, None], sizes)
    )


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_device_multiplies_its_shard(strategy, kind, launched):
    mesh, ((*specs, out), extents) = mesh_of(kind), STRATEGIES[strategy]

    def layer(x, w, bias, sizes):
        options = {"out_sharding": out} if kind == AxisType.Explicit else {}
        y = jc.ragged_dot(x, w, sizes, bias=bias, activation="gelu", implementation="cutlass", **options)
        return y if options else lax.with_sharding_constraint(y, out)

    with jax.set_mesh(mesh):
        found = jax.jit(step(layer))(*(jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(ARGS, specs)))
    assert extents in {(each.m, each.groups, each.k, each.n) for each in launched}
    assert_close(found, on_cpu(step(plain), *ARGS), 0.02)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_sharded_rows_move_only_the_gradients_of_the_weights(kind, launched):
    layer = lambda x, w, bias, sizes: jc.ragged_dot(x, w, sizes, bias=bias, activation="gelu", implementation="cutlass")
    with jax.set_mesh(mesh_of(kind)):
        compiled = jax.jit(step(layer)).lower(jax.device_put(ARGS[0], P("data")), *ARGS[1:]).compile()
    assert shards.collectives(compiled) == {"all-reduce": ARGS[1].size + ARGS[2].size}


def test_arguments_that_know_nothing_of_the_mesh_around_them(launched):
    layer = lambda x, w, bias, sizes: jc.ragged_dot(x, w, sizes, bias=bias, activation="gelu")
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        found = jax.jit(step(layer))(*ARGS)
    assert_close(found, on_cpu(step(plain), *ARGS), 0.02)


@pytest.mark.parametrize(
    "tokens, weights, extents",
    [
        (P("data"), (None, None, None), (32, 8, 48)),
        (P(None, "data"), (None, "data", None), (32, 8, 48)),
        (P("data"), ("model", None, None), (32, 4, 48)),
        (P(), ("data", None, "model"), (128, 2, 24)),
        (P(("data", "model")), ("model", None, None), (16, 8, 48)),
    ],
    ids=str,
)
@pytest.mark.thorough
def test_a_layer_routes_each_devices_own_tokens(tokens, weights, extents, launched):
    layer, x = jc.linen.MoE(48, 8, precision="highest"), normal(rng, 8, 8, 32, dtype=F32)
    params = on_cpu(jc.linen.MoE(48, 8, implementation="xla").init, jax.random.PRNGKey(0), x)["params"]

    def loss(params, x, layer):
        y, balance = layer.apply({"params": params}, x, return_balance_loss=True)
        return jnp.sin(y).sum() + balance, y

    gradients = jax.jit(jax.grad(loss, (0, 1), has_aux=True), static_argnums=2)
    wanted = on_cpu(lambda params, x: gradients(params, x, layer.clone(implementation="xla")), params, x)
    specs = {"router": P(weights[1]), "gate": P(*weights), "up": P(*weights), "down": P(weights[0], *weights[:0:-1])}
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        found = gradients(jax.device_put(params, specs), jax.device_put(x, tokens), layer)
    assert extents in {(each.m, each.groups, each.k) for each in launched}
    assert_close(found, wanted, 1e-4)


def test_a_layer_with_sharded_experts_mapped_over_a_sharded_axis(launched):
    layer, x = jc.linen.MoE(48, 8, precision="highest"), normal(rng, 4, 8, 32, dtype=F32)
    params = on_cpu(layer.init, jax.random.PRNGKey(0), x)
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        found = jax.jit(jax.vmap(layer.apply, (None, 0)))(
            jax.device_put(params, P("model")), jax.device_put(x, P("data"))
        )
    assert_close(found, on_cpu(layer.apply, params, x), 1e-4)


def test_expert_parallelism_under_shard_map(launched):
    mesh = mesh_of(AxisType.Explicit)

    @jax.shard_map(mesh=mesh, in_specs=(P("data"), P("data"), P("data"), P()), out_specs=P("data"))
    def layer(x, w, bias, sizes):
        x, first = lax.all_gather(x, "data", tiled=True), lax.axis_index("data") * len(w)
        y = jc.ragged_dot(x, w, sizes, group_offset=first, bias=bias, activation="gelu", implementation="cutlass")
        return lax.psum_scatter(y, "data", tiled=True)

    with jax.set_mesh(mesh):
        found = jax.jit(step(layer))(*(jax.device_put(x, P("data")) for x in ARGS[:3]), SIZES)
    assert {each.groups for each in launched} == {2}
    assert_close(found, on_cpu(step(plain), *ARGS), 0.02)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_sharded_batch_of_sequences_with_their_own_sizes(kind, launched):
    x, sizes = np.stack([np.roll(ARGS[0], i, 0) for i in range(8)]), np.stack([np.roll(SIZES, i) for i in range(8)])
    layer = lambda x, w, bias, sizes: jc.ragged_dot(x, w, sizes, bias=bias, activation="gelu", implementation="cutlass")
    with jax.set_mesh(mesh_of(kind)):
        args = jax.device_put(x, P("data")), *ARGS[1:3], jax.device_put(sizes, P("data"))
        found = jax.jit(step(jax.vmap(layer, (0, None, None, 0))))(*args)
    assert launched[0].batch == 2
    looped = lambda x, w, bias, sizes: jnp.stack([plain(rows, w, bias, own) for rows, own in zip(x, sizes)])
    assert_close(found, on_cpu(step(looped), x, *ARGS[1:3], sizes), 0.02)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_sharded_grouped_product_runs_as_plain_ones(kind, launched):
    layer = lambda x, w, bias: sum(jc.grouped_gemm([(x, w[0]), (x, w[1])], implementation="cutlass")) + bias[0]
    with jax.set_mesh(mesh_of(kind)):
        found = jax.jit(step(layer))(jax.device_put(ARGS[0], P("data")), *ARGS[1:3])
    assert launched[0].m == 64
    assert_close(found, on_cpu(step(lambda x, w, bias: x @ w[0] + x @ w[1] + bias[0]), *ARGS[:3]), 0.03)


def test_the_reference_of_a_quantized_shard_with_one_expert(monkeypatch):
    """The shard's weight has lost its axis of experts, and its scales still have theirs."""
    problems, rng = shards.install(monkeypatch), np.random.default_rng(0)
    mesh = jax.make_mesh((4,), ("experts",), (AxisType.Auto,))
    placed = lambda x, *axes: jax.device_put(x, NamedSharding(mesh, P(*axes)))
    x, w = normal(rng, 64, 256), jc.quantize(normal(rng, 4, 256, 128), jnp.int8, block=(1, 128, 1))
    sizes = np.int32([5, 27, 12, 20])
    result = jax.jit(jc.ragged_dot)(placed(x), placed(w, "experts"), placed(sizes))
    assert problems
    assert_close(result, lax.ragged_dot(wide(x), wide(w.dequantize()), sizes), 0.01)
