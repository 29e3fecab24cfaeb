"""The mixture-of-experts layer under Auto axes, on eight CPU devices. Each shard runs its kernels' formulas in JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import shards
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from shards import mesh_of
from support import F32, assert_close, normal, on_cpu

import jax_cutlass as jc
from jax_cutlass.fusion.functions import Function
from jax_cutlass.tuning import discovery

rng = np.random.default_rng(0)
X = normal(rng, 8, 8, 32, dtype=F32)
SHAPES = {"router": (32, 8), "gate": (8, 32, 48), "up": (8, 32, 48), "down": (8, 48, 32)}
PARAMS = {name: normal(rng, *shape, dtype=F32, scale=0.2) for name, shape in SHAPES.items()}


def applied(**options):
    layer = jc.linen.MoE(48, 8, precision="highest", **options)
    return lambda params, x: layer.apply({"params": params}, x)


def gradients(layer):
    def loss(params, x):
        y = layer(params, x)
        return jnp.sin(y).sum(), y

    return jax.grad(loss, (0, 1), has_aux=True)


def placed(tokens, weights=(None, None, None), params=PARAMS, kind=AxisType.Auto):
    specs = {"gate": P(*weights), "up": P(*weights), "down": P(weights[0], *weights[:0:-1])}
    put = lambda x, spec: jax.device_put(x, NamedSharding(mesh_of(kind), spec))
    return {name: put(x, specs.get(name, P())) for name, x in params.items()}, put(X, tokens)


def shapes_of(launched):
    return {(each.m, each.groups, each.k, each.n) for each in launched if each.demands.group_mode == "m_grouped"}


@pytest.mark.parametrize(
    "tokens, weights, down",
    [
        (P("data"), ("model", None, None), (32, 4, 48, 32)),
        pytest.param(P(None, "data"), (None, "data", "model"), (32, 8, 24, 32), marks=pytest.mark.thorough),
        pytest.param(P(), ("data", None, "model"), (128, 2, 24, 32), marks=pytest.mark.thorough),
        pytest.param(P("data", "model"), ("data", None, None), (16, 8, 48, 32), marks=pytest.mark.thorough),
    ],
    ids=str,
)
@pytest.mark.thorough
def test_each_device_routes_its_own_tokens(tokens, weights, down, launched):
    found = jax.jit(gradients(applied()))(*placed(tokens, weights))
    assert down in shapes_of(launched) and {each[0] for each in shapes_of(launched)} == {down[0]}
    assert_close(found, on_cpu(gradients(applied(implementation="xla")), PARAMS, X), 1e-4)


def test_sharded_tokens_move_only_the_gradients_of_the_weights(launched):
    compiled = jax.jit(gradients(applied())).lower(*placed(P("data"))).compile()
    moved = shards.collectives(compiled)
    assert moved["all-reduce"] == sum(x.size for x in PARAMS.values())
    assert moved.total() - moved["all-reduce"] <= 64 * 8  # XLA may gather the router's scores for `top_k`.


TRANSFORMS = {
    "jvp": lambda f: lambda *args: jax.jvp(f, args, args),
    "vmap": lambda f: gradients(lambda params, x: jax.vmap(f, (None, 1))(params, x)),
    "remat": lambda f: gradients(jax.checkpoint(f)),
    "scan": lambda f: gradients(lambda params, x: jax.lax.scan(lambda x, _: (f(params, x), None), x, length=2)[0]),
    "second": lambda f: gradients(lambda params, x: gradients(f)(params, x)[0][1]),
    "fuse": lambda f: gradients(jc.fuse(f)),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations(name, launched):
    found = jax.jit(TRANSFORMS[name](applied()))(*placed(P("data"), ("model", None, None)))
    assert {each[1] for each in shapes_of(launched)} == {4}
    assert_close(found, on_cpu(TRANSFORMS[name](applied(implementation="xla")), PARAMS, X), 1e-3)


ACTIVATIONS = {  # Each has the rows and the hidden width that a device may get.
    "scaled": (lambda g, u: jnp.tanh(2 * g) * u, (32, 24)),
    "scaled otherwise": (lambda g, u: jnp.tanh(3 * g) * u, (32, 24)),
    "by the width": (lambda g, u: g * u / g.shape[-1] ** 0.5, (32, 48)),
    "by a vector": (lambda g, u: g * u * np.linspace(0, 1, 48, dtype=F32), (32, 48)),
    "by row": (lambda g, u: jax.nn.softmax(g) * u, (32, 48)),
    "by the rows": (lambda g, u: g * u * 100 / len(g), (128, 48)),
    "by all": (lambda g, u: g / jnp.abs(g).max() * u, (128, 48)),
}


@pytest.mark.thorough
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_an_activation_sees_all_that_it_mixes(kind, launched):
    programs = []  # They stay alive together, so that one could be mistaken for another.
    for activation, (rows, width) in ACTIVATIONS.values():
        launched.clear()
        with jax.set_mesh(mesh_of(kind)):
            args = placed(P("data"), (None, None, "model"), kind=kind)
            programs.append(jax.jit(applied(activation=activation)).lower(*args))
            found = programs[-1].compile()(*args)
        assert (rows, 8, width, 32) in shapes_of(launched) or (kind, rows) == (AxisType.Auto, 128)
        assert_close(found, on_cpu(applied(activation=activation, implementation="xla"), PARAMS, X), 1e-4)


@pytest.mark.thorough
def test_an_activation_with_a_parameter_gets_its_gradient(launched):
    def loss(slope, params, x):
        return applied(activation=lambda g, u: jnp.tanh(slope * g) * u)(params, x).sum()

    assert_close(jax.jit(jax.grad(loss))(0.7, *placed(P("data"))), on_cpu(jax.grad(loss), 0.7, PARAMS, X), 1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize("block", [(1, -1, 1), (1, 16, 1), (-1, -1, -1), (2, -1, 1)], ids=str)
def test_quantized_experts_stay_quantized(block, launched):
    params = {name: jc.quantize(x, jnp.int8, block=block) if x.ndim == 3 else x for name, x in PARAMS.items()}
    layer = jc.linen.MoE(48, 8, dtype=jnp.bfloat16)
    function = lambda params, x: layer.apply({"params": params}, x)
    put = lambda x: jax.device_put(x, NamedSharding(mesh_of(AxisType.Auto), P("model" if len(x) == 8 else None)))
    found = jax.jit(function)(jax.tree.map(put, params), placed(P("data"))[1])
    assert {each[0] for each in shapes_of(launched)} == {32}
    assert block != (1, -1, 1) or any(each.demands.dequant for each in launched)
    assert_close(found, on_cpu(function, params, X), 0.03)


@pytest.mark.thorough
def test_the_tools_find_the_products(launched):
    args = placed(P("data"), ("model", None, None))
    tasks = discovery.tasks(Function(applied(), args), shards.H100)
    assert sum("groups=4" in task.key for task in tasks) == 2
    assert "on kernels: 3 of 3" in str(jc.explain(applied(), *args, arch="sm90"))


@pytest.mark.thorough
def test_an_exported_layer_needs_no_partitioner():
    args = placed(P("data"))
    assert_close(jax.export.export(jax.jit(applied()))(*args).call(*args), on_cpu(applied(), PARAMS, X), 1e-4)


def test_an_activation_keeps_what_it_closed_over_when_the_layer_was_called(launched):
    def layers(params, x):
        for limit in (0.1, 7.0):
            x += applied(activation=lambda g, u: jnp.minimum(g, limit) * u)(params, x)  # noqa: B023
        return x

    assert_close(jax.jit(layers)(*placed(P("data"))), on_cpu(layers, PARAMS, X), 1e-4)


@pytest.mark.thorough
def test_a_shard_has_the_kernels_of_one_device_and_tokens_may_come_from_the_host(launched):
    step, (params, _) = gradients(applied()), placed(P("data"))
    with jax.set_mesh(mesh_of(AxisType.Auto)):
        sharded = lambda params, x: step(params, jax.lax.with_sharding_constraint(x, P("data")))
        found = {task.key for task in discovery.tasks(Function(sharded, (params, X)), shards.H100)}
        assert "partitioned_function" in jax.jit(applied()).lower(params, X).as_text()
    wanted = {task.key for task in discovery.tasks(Function(step, (PARAMS, X[:2])), shards.H100)}
    assert {key for key in wanted if key.startswith("ragged")} <= found


@pytest.mark.thorough
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_the_rows_of_another_devices_experts_spread_no_nan(kind, launched):
    layer = applied(activation=lambda g, u: g / jnp.sqrt((g * g).sum(-1, keepdims=True)) * u)
    with jax.set_mesh(mesh_of(kind)):
        found = jax.jit(gradients(layer))(*placed(P("data"), ("model", None, None), kind=kind))
    assert_close(found, on_cpu(gradients(layer), PARAMS, X), 1e-4)
