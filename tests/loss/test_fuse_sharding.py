"""A recognised loss on eight CPU devices, with its tokens, its vocabulary or both divided among them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from losses import head, with_gradients
from shards import mesh_of
from support import F32, assert_close, on_cpu

import jax_cutlass as jc

BOTH = ("data", "model")
thorough = pytest.mark.thorough


def by_one_hot(logits, labels):
    return -(jax.nn.one_hot(labels, logits.shape[-1]) * jax.nn.log_softmax(logits.astype(F32))).sum(-1)


def by_gather(logits, labels):
    logits = jnp.where(jnp.arange(logits.shape[-1]) < 250, logits, -1e9).astype(F32)
    return jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, labels[..., None], -1)[..., 0]


def arrays():
    x, w, labels = head(np.random.default_rng(0), (8, 17), 64, 256)
    return x, w, labels % 250


def step(function):
    return lambda x, w, labels: with_gradients(lambda x, w: function(x, w, labels))(x, w)


def check(function, plain, *args, is_fused=True):
    fused = step(jc.fuse(function, implementation="cutlass"))
    assert any("was recognised" in note for note in jc.explain(fused, *args, arch="sm90").notes) == is_fused
    results = jax.jit(fused)(*args)
    with jax.set_mesh(None):
        assert_close(results, on_cpu(step(plain), *args), 0.01)
    return results


@pytest.mark.parametrize(
    ("kind", "form", "tokens", "words"),
    [
        (AxisType.Auto, by_gather, "data", "model"),
        pytest.param(AxisType.Explicit, by_one_hot, "data", "model", marks=thorough),
        pytest.param(AxisType.Explicit, by_gather, BOTH, None, marks=thorough),
    ],
)
@pytest.mark.thorough
def test_each_shard_runs_the_kernels(launched, kind, form, tokens, words):
    def losses(x, w, labels, constrain=lambda logits: logits):
        return form(constrain(x @ w)[:, :-1].reshape(128, -1), labels[:, 1:].reshape(-1))

    def constrained(*args):
        annotate = lax.with_sharding_constraint if kind == AxisType.Auto else jax.reshard
        return losses(*args, lambda logits: annotate(logits, P(tokens, None, words)))

    # Under Auto axes, only the constraint on the logits divides the work.
    mesh, specs = mesh_of(kind), [P()] * 3 if kind == AxisType.Auto else (P(tokens), P(None, words), P(tokens))
    placed = [jax.device_put(x, NamedSharding(mesh, each)) for x, each in zip(arrays(), specs)]
    with jax.set_mesh(mesh):
        check(constrained, losses, *placed)
    assert launched and max(each.m * each.n * each.k * each.batch for each in launched) <= 128 * 256 * 64 / 8


@pytest.mark.parametrize("form", [by_gather, pytest.param(by_one_hot, marks=thorough)])
@pytest.mark.thorough
def test_it_is_found_inside_shard_map(launched, form):
    def losses(x, w, labels):
        return form(x @ w + w[0], labels)

    sharded = jax.shard_map(losses, mesh=mesh_of(AxisType.Auto), in_specs=(P(BOTH), P(), P(BOTH)), out_specs=P(BOTH))
    check(sharded, losses, *arrays())
    assert launched


@thorough
def test_a_softmax_across_shards_stays(launched):
    def local(x, w, labels):
        logits = (x @ w).astype(F32)
        own = jax.nn.one_hot(labels - 32 * lax.axis_index(BOTH), 32)
        return jnp.log(lax.psum(jnp.exp(logits).sum(-1), BOTH)) - lax.psum((own * logits).sum(-1), BOTH)

    sharded = jax.shard_map(local, mesh=mesh_of(AxisType.Auto), in_specs=(P(), P(None, BOTH), P()), out_specs=P())
    check(sharded, lambda x, w, labels: by_one_hot(x @ w, labels), *arrays(), is_fused=False)


def test_explicit_shardings_need_no_mesh_in_context(launched):
    def losses(x, w, labels):
        return by_one_hot(x @ w, labels)

    mesh, specs = mesh_of(AxisType.Explicit), (P("data"), P(), P("data"))
    placed = [jax.device_put(x, NamedSharding(mesh, each)) for x, each in zip(arrays(), specs)]
    check(losses, losses, *placed)
    assert launched
