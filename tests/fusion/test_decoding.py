"""`fuse` runs a step of decoding on its kernel, where the program has just written the cache."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import stacks
from attentions import TOLERANCE
from flax import nnx
from jax import lax
from support import BF16, F32, assert_close, compiled_kernels, normal, on_cpu, spec
from written_attentions import calls, notes

import jax_cutlass as jc
from jax_cutlass.runtime import ffi

rng = np.random.default_rng(0)
KEYS = 320
SHAPES = (2, 1, 8, 64), *[(2, 1, 2, 64)] * 2, *[(2, KEYS, 2, 64)] * 2


def by_jax(query, key, value, keys, values, place, changed=lambda cache: cache):
    keys, values = (lax.dynamic_update_slice_in_dim(*each, place, 1) for each in ((keys, key), (values, value)))
    mask = jnp.arange(KEYS) <= place
    return jax.nn.dot_product_attention(query, changed(keys), changed(values), mask=mask), keys, values


def by_hand(query, key, value, keys, values, place):
    """Each sequence has a place of its own, and the key heads are repeated."""
    places = place - 200 * jnp.arange(2)
    keys, values = (old.at[jnp.arange(2), places].set(new[:, 0]) for old, new in ((keys, key), (values, value)))
    scores = jnp.einsum("bthd,bshd->bhts", query, keys.repeat(4, 2)) / 8
    scores = jnp.where(jnp.arange(KEYS) <= places[:, None, None, None], scores.astype(F32), -1e30)
    weights = jax.nn.softmax(scores).astype(query.dtype)
    return jnp.einsum("bhts,bshd->bthd", weights, values.repeat(4, 2)), keys, values


@pytest.fixture
def launches(on_kernels, monkeypatch, sm90):
    """Gets whether each call of the decoding kernel is steady."""
    found, launch = [], ffi.launch
    record = lambda source, *args: found.append(args[-1]) if "decoding" in source.name else None
    monkeypatch.setattr(ffi, "launch", lambda *args: record(*args) or launch(*args))
    return found


@pytest.mark.parametrize("step", [by_jax, by_hand])
@pytest.mark.thorough
def test_steps_in_a_loop(launches, step):
    def generate(query, key, value, *caches):
        def one(caches, place):
            out, *caches = step(query, key * (place % 3).astype(key.dtype), value, *caches, place)
            return tuple(caches), out

        return lax.scan(one, caches, jnp.arange(254, 258))

    arrays = [normal(rng, *shape) for shape in SHAPES]
    exact = on_cpu(generate, *(x.astype(F32) for x in arrays))
    assert_close(jax.jit(jc.fuse(generate))(*arrays), exact, TOLERANCE)
    assert launches == [True]


@pytest.mark.parametrize("options", [{}, {"reverse": True}, {"unroll": 2}], ids=str)
@pytest.mark.thorough
def test_layers_under_scan_in_a_loop_of_steps(launches, options):
    arrays = normal(rng, 2, 1, 8, 64), normal(rng, 3, 64), *(normal(rng, 3, 2, KEYS, 2, 64) for _ in range(2))
    generate = functools.partial(stacks.decoded, **options)
    found, exact = jax.jit(jc.fuse(generate))(*arrays), on_cpu(generate, *arrays)
    assert_close(found, exact, TOLERANCE)
    for cache, wanted in zip(found[0][1:], exact[0][1:]):  # An error in four places would be lost in the whole.
        assert_close(cache[:, :, 200:204], wanted[:, :, 200:204], TOLERANCE)
    assert launches


@pytest.mark.thorough
def test_a_layer_that_is_also_read_before_its_update(launches):
    def layers(query, key, value, *caches):
        def layer(total, cache):
            out, keys, values = by_jax(query, key, value, *cache, 300)
            return total + out + cache[0][:, 300:301, :1], (values, keys, keys)

        return lax.scan(layer, query, caches)

    arrays = [normal(rng, *(3,) * (shape[1] == KEYS), *shape) for shape in SHAPES]
    assert_close(jax.jit(jc.fuse(layers))(*arrays), on_cpu(layers, *arrays), TOLERANCE)
    assert launches


@pytest.mark.parametrize("has_mesh", [False, True])
def test_more_layers_than_the_places_dtype_counts_and_a_mesh_of_one(emulated, sm90, has_mesh):
    def layers(query, caches):
        def layer(_, arrays):
            query, cache = arrays
            cache = lax.dynamic_update_slice(cache, query, np.int8([0, 3, 0, 0]), allow_negative_indices=False)
            return None, (cache, jc.dot_product_attention(query, cache, cache, implementation="cutlass"))

        return lax.scan(layer, None, (query, caches))[1]

    query, caches = jnp.indices((130, 1, 1, 1, 8), BF16)[0], jnp.zeros((130, 1, 4, 1, 8), BF16)
    with jax.set_mesh(jax.make_mesh((1,), ("x",))) if has_mesh else contextlib.nullcontext():
        found = np.asarray(jax.jit(layers)(query, caches)[0])
    assert found[:, 0, 3, 0, 0].tolist() == [*range(130)]


@pytest.mark.thorough
def test_flaxs_own_cache(launches):
    attention = nnx.MultiHeadAttention(2, 128, dtype=BF16, decode=True, rngs=nnx.Rngs(0))
    attention.init_cache((2, KEYS, 128), BF16)
    graph, state = nnx.split(attention)

    def generate(state, tokens):
        attention = nnx.merge(graph, state, copy=True)
        return [attention(token) for token in tokens]

    tokens = normal(rng, 3, 2, 1, 128)
    assert_close(jax.jit(jc.fuse(generate))(state, tokens), on_cpu(generate, state, tokens), TOLERANCE)
    assert launches


def types():
    return *(spec(*shape) for shape in SHAPES), spec(dtype=jnp.int32)


def test_other_gpus_have_it_too():
    ((source, _),) = compiled_kernels(jc.fuse(by_jax), *types(), arch="sm80")
    assert "decoding" in source.name and "-arch=sm_80" in source.flags


def test_a_cache_that_is_changed_on_its_way_stays_with_xla(sm90):
    assert calls(jc.fuse(by_jax), *types())
    assert "no gain" in notes(jc.fuse(lambda *args: by_jax(*args, changed=lambda cache: cache * 2)), *types())


def test_a_cache_on_a_mesh_stays_with_xla(sm90):
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((2,), ("x",), (jax.sharding.AxisType.Auto,))):
        assert not calls(jc.fuse(by_jax), *types())


def test_a_step_has_plain_jaxs_gradients(launches):
    arrays = [normal(rng, *shape) for shape in SHAPES]
    gradients = lambda step: jax.grad(lambda *x: jnp.sin(step(*x, 300)[0].astype(F32)).sum(), range(5))
    assert_close(jax.jit(gradients(jc.fuse(by_jax)))(*arrays), on_cpu(gradients(by_jax), *arrays), 2 * TOLERANCE)
