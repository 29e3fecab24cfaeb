"""The loss on eight CPU devices, with its tokens, its vocabulary or both divided among them."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from losses import head, plain, with_gradients
from shards import mesh_of
from support import assert_close, normal, on_cpu

import jax_cutlass as jc

BOTH = ("data", "model")
# These are the axes that divide the tokens, and those that divide the vocabulary.
PLANS = {"tokens": (BOTH, None), "vocabulary": (None, BOTH), "both": ("data", "model")}


def arrays():
    rng = np.random.default_rng(0)
    x, w, labels = head(rng, (8, 16), 64, 1024)
    x[3, 5] *= 300  # One device has a row to repair.
    return x, w, normal(rng, 1024), labels


def losses(function, **options):
    def run(x, w, bias, labels):
        return with_gradients(lambda x, w, bias: function(x, w, labels, bias=bias, z_loss=1e-3, **options))(x, w, bias)

    return run


def exact(*args):
    return on_cpu(losses(plain), *(x.astype(np.float32) for x in args[:3]), args[3])


@pytest.mark.parametrize(("plan", "chunk_size"), [("tokens", 32), ("vocabulary", None), ("both", None)])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_each_shard_runs_the_kernels(launched, kind, plan, chunk_size):
    args, mesh, (tokens, words) = arrays(), mesh_of(kind), PLANS[plan]
    specs = P(tokens), P(None, words), P(words), P(tokens)
    placed = [jax.device_put(x, NamedSharding(mesh, each)) for x, each in zip(args, specs)]
    with jax.set_mesh(mesh):
        results = jax.jit(losses(jc.linear_cross_entropy, implementation="cutlass", chunk_size=chunk_size))(*placed)
    assert_close(results, exact(*args), 0.01)
    assert launched and max(each.m * each.n * each.k * each.batch for each in launched) <= 128 * 1024 * 72 / 8


def test_it_runs_inside_shard_map(launched):
    def sharded(x, w, labels, bias, **options):
        def local(x, w, labels, bias):
            return jc.linear_cross_entropy(x, w, labels, bias=bias, implementation="cutlass", **options)

        specs = P(BOTH), P(), P(BOTH), P()
        return jax.shard_map(local, mesh=mesh_of(AxisType.Auto), in_specs=specs, out_specs=P(BOTH))(x, w, labels, bias)

    args = arrays()
    assert_close(jax.jit(losses(sharded))(*args), exact(*args), 0.01)
    assert launched
