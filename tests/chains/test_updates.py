"""A chain updates arrays in place, and every reader sees the version that it does in JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_same, integers, on_cpu

import jax_cutlass as jc

rng = np.random.default_rng(0)
ROWS, PLACES, WIDTH = 2, 4, 64
BATCH = jnp.arange(ROWS)

# Each writes a row of each sequence into a cache, at places of which the first is for all where one must do.
WRITES = {
    "a slice": lambda cache, y, at: lax.dynamic_update_slice_in_dim(cache, y[:, None], at[0], 1),
    "a part of a row": lambda cache, y, at: lax.dynamic_update_slice(cache, y[:, None, :24], (0, at[0], at[1] + 3)),
    "a scatter": lambda cache, y, at: cache.at[BATCH, at].set(y),
    "a clipped scatter": lambda cache, y, at: cache.at[BATCH, at].set(y, mode="clip"),
    "one index": lambda cache, y, at: cache.at[:, at[0]].set(y),
    "a mapped slice": jax.vmap(lambda cache, y, at: lax.dynamic_update_slice_in_dim(cache, y[None], at, 0)),
    "twice": lambda cache, y, at: cache.at[:, at[0]].set(y).at[:, at[1]].set(-y),
}


def permutation():
    return np.eye(WIDTH, dtype="bfloat16")[rng.permutation(WIDTH)]


def assert_as_jax(function, *arrays, **options):
    exact = on_cpu(function, *arrays)
    jax.tree.map(assert_same, jax.jit(jc.fuse(function), **options)(*jax.tree.map(jnp.asarray, arrays)), exact)


def updates(function, *arrays):
    operations = jc.explain(jc.fuse(function), *arrays).operations
    return sum("an update in place" in each.epilogue for each in operations)


@pytest.mark.thorough
def test_writes_with_places_in_and_out_of_range(chains):
    def function(x, w, caches, at):
        written = []
        for cache, write in zip(caches, WRITES.values()):
            x = x @ w
            written.append(write(cache, x, at))
        return written

    x, w, caches = integers(rng, ROWS, WIDTH), permutation(), list(integers(rng, len(WRITES), ROWS, PLACES, WIDTH))
    fused = jax.jit(jc.fuse(function))
    for at in np.int32([[1, 2], [3, 3], [-1, 4], [70, -9]]):
        jax.tree.map(assert_same, fused(x, w, caches, at), on_cpu(function, x, w, caches, at))
    assert len(chains) == 1 and updates(function, x, w, caches, at) == len(WRITES)


@pytest.mark.thorough
def test_scatters_that_apply_a_function_or_have_a_place_for_each_element(chains):
    def function(x, w, first, second, at):
        y, numbers = x @ w @ w, lax.ScatterDimensionNumbers((), (0,), (0,), (1,), (0,))
        return first.at[y[0, :1].astype(int) % PLACES].apply(jnp.negative), lax.scatter(second, at, y.ravel(), numbers)

    caches, at = integers(rng, 2, PLACES, 16 * WIDTH), rng.integers(0, PLACES, (16 * WIDTH, 1), np.int32)
    assert_as_jax(function, integers(rng, 16, WIDTH), permutation(), *caches, at)
    assert chains


def write(cache, y, at):
    return lax.dynamic_update_slice_in_dim(cache, y[:, None], at, 1)


def old_is_read_later(x, w, cache, at):
    return write(cache, x @ w, at), (x @ w @ w + cache.reshape(-1)[WIDTH : 3 * WIDTH].reshape(x.shape)) @ w


def two_futures(x, w, cache, at):
    return write(cache, x @ w, at), write(cache, x @ w @ w, at + 1)


def every_version(x, w, cache, at):
    first = write(cache, x @ w, at)
    return cache + 1, first, write(first, x @ w @ w, at)


def new_is_read_later(x, w, cache, at):
    cache = write(cache, x @ w, at)
    return cache, cache.reshape(-1, WIDTH) @ w


def the_weight_is_written(x, w, cache, at):
    return lax.dynamic_update_slice_in_dim(w, x @ w, at, 0), x @ w @ w


def layers_are_exchanged(x, w, cache, at):
    first = lax.dynamic_update_slice_in_dim(cache[0], x @ w, at, 0)
    second = lax.dynamic_update_slice_in_dim(cache[1], x @ w @ w, at, 0)
    return jnp.stack([second, first]), cache.at[1].set(first)


@pytest.mark.parametrize(
    "function",
    [old_is_read_later, two_futures, every_version, new_is_read_later, the_weight_is_written, layers_are_exchanged],
)
@pytest.mark.thorough
def test_versions_that_share_an_array(chains, function):
    arrays = integers(rng, ROWS, WIDTH), permutation(), integers(rng, ROWS, PLACES, WIDTH), np.int32(1)
    assert_as_jax(function, *arrays)
    assert chains


@pytest.mark.parametrize("is_stacked", [False, True], ids=["put back", "stacked"])
def test_layers_of_one_array(chains, is_stacked):
    def function(x, w, cache, at):
        layers = []
        for index in range(len(cache)):
            x = x @ w
            layers.append(write(cache[index], x, at))
            cache = cache if is_stacked else cache.at[index].set(layers[-1])
        return jnp.stack(layers) if is_stacked else cache

    arrays = integers(rng, ROWS, WIDTH), permutation(), integers(rng, 3, ROWS, PLACES, WIDTH), np.int32(1)
    assert_as_jax(function, *arrays, donate_argnums=2)
    assert len(chains) == 1 and updates(function, *arrays) == 3
