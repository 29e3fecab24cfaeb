"""A chain's kernels compute the work between its products as JAX does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn
from support import F32, assert_close, assert_same, integers, normal, on_cpu, spec, wide

import jax_cutlass as jc
from jax_cutlass.chains.call import ChainCall
from soak.any_gain import any_chain

rng = np.random.default_rng(0)
WIDTH = 384


def heads(y, width=64):
    return y.reshape(len(y), -1, width)


def turned(y):
    first, second = jnp.split(y, 2, -1)
    return jnp.concatenate([-second, first], -1)


def paired(y):
    return jnp.stack([-y[..., 1::2], y[..., ::2]], -1)


def gated(y):
    gate, up = jnp.split(y, 2, -1)
    return jnp.tile(nn.gelu(gate) * up, 2)


# Each maps a product and a vector to an array of the product's size.
STEPS = {
    "bias and relu": lambda y, v: nn.relu(y + v),
    "a layer norm": lambda y, v: nn.standardize(y.astype(F32)).astype(y.dtype) * v,
    "a head's softmax": lambda y, v: nn.softmax(heads(y).astype(F32)).astype(y.dtype),
    "halves": lambda y, v: turned(heads(y)) * v[:64],
    "pairs": lambda y, v: paired(heads(y)),
    "heads of 96": lambda y, v: turned(heads(y, 96)),
    "a part of each head": lambda y, v: jnp.concatenate([turned(heads(y)[..., :16]), heads(y)[..., 16:]], -1),
    "a gate of one weight": lambda y, v: gated(y),
    "moves": lambda y, v: jnp.pad(heads(y).swapaxes(1, 2)[:, ::-1, 1:], [(0, 0), (0, 0), (1, 0)]),
    "indices": lambda y, v: jnp.where(jnp.arange(WIDTH) % 3 > jnp.arange(len(y))[:, None] % 2, y, v) ** 2,
}


@pytest.mark.parametrize("rows", [1, 6])
@pytest.mark.thorough
def test_the_work_between_two_products(chains, rows):
    """Each value is returned too, by the epilogue or by a stage's blocks."""

    def function(inputs, first, second, vector):
        between = [step(x @ first, vector).reshape(rows, WIDTH) for x, step in zip(inputs, STEPS.values())]
        return between, [each @ second for each in between]

    inputs, scale = [normal(rng, rows, 64) for _ in STEPS], WIDTH**-0.5
    arrays = inputs, normal(rng, 64, WIDTH, scale=1 / 8), normal(rng, WIDTH, 32, scale=scale), normal(rng, WIDTH)
    assert_close(jax.jit(jc.fuse(function))(*arrays), on_cpu(function, *jax.tree.map(wide, arrays)), 2**-7)
    assert chains == [["product"] * 2 * len(STEPS)]


@pytest.mark.parametrize("function", [jnp.argmax, jnp.argmin])
@pytest.mark.thorough
def test_the_place_of_an_extreme_is_jaxs_among_ties_and_nans(chains, function):
    x, first, head, bias = (
        integers(rng, 5, 64),
        np.eye(64, dtype="bfloat16"),
        integers(rng, 1100, 64),
        np.zeros((5, 1100)),
    )
    head[550:] = head[:550]
    bias[1, [700, 1090]], bias[2], bias[3], bias[4, -1] = (
        np.nan,
        -np.inf,
        np.inf,
        1e4 if function is jnp.argmax else -1e4,
    )
    places = lambda x, first, head, bias: function(x @ first @ head.T + bias, -1)
    arrays = x, first, head, bias.astype(x.dtype)
    assert_same(jax.jit(jc.fuse(places))(*arrays), on_cpu(places, *arrays))
    *_, operation = jc.explain(jc.fuse(places), *arrays).operations
    assert chains == [["product"] * 2] and function.__name__ in operation.epilogue


def test_a_value_has_one_definition_and_a_cast_still_rounds(chains):
    def function(x, first, second):
        h = (x @ first) * 1.3 + 0.1
        is_top = (h == h.max(-1, keepdims=True)).astype(h.dtype)
        return h, is_top @ jnp.ones_like(second), is_top @ second, (h.astype(jnp.float8_e5m2).astype(h.dtype) @ second)

    x, first, second = normal(rng, 4, 64), normal(rng, 64, WIDTH), np.eye(WIDTH, dtype="bfloat16")
    h, counts, is_top, rounded = map(np.asarray, jax.jit(jc.fuse(function))(x, first, second))
    assert_same(is_top, h == h.max(-1, keepdims=True))
    assert_same(counts[:, 0], wide(is_top).sum(-1))
    assert_same(rounded, h.astype(jnp.float8_e5m2))
    assert chains


def test_xlas_own_steps_and_effects_cut_a_program_into_chains(chains):
    seen = []

    def function(x, w):
        jax.debug.callback(lambda: seen.append("first"), ordered=True)
        x = lax.cumsum(x @ w @ w, 1) / 8
        jax.debug.callback(lambda x: seen.append("second"), x, ordered=True)
        jax.debug.callback(lambda: seen.append("third"), ordered=True)
        return x @ w @ w

    arrays = normal(rng, 2, 64), normal(rng, 64, 64, scale=1 / 8)
    found = jax.jit(jc.fuse(function))(*arrays)
    jax.effects_barrier()
    assert seen == ["first", "second", "third"] and chains == [["product"] * 2] * 2
    assert_close(found, on_cpu(function, *map(wide, arrays)), 2**-6)


@pytest.mark.thorough
def test_gradients_and_a_mapped_function(chains):
    loss = lambda x, first, second: jnp.sin(nn.gelu(x @ first) @ second).astype(F32).sum()
    arrays = normal(rng, 4, 64), normal(rng, 64, 128, scale=1 / 8), normal(rng, 128, 64, scale=1 / 12)
    both = lambda loss: lambda *x: (jax.grad(loss, (0, 1, 2))(*x), jax.vmap(loss, (0, None, None))(*x))
    assert_close(jax.jit(both(jc.fuse(loss)))(*arrays), on_cpu(both(loss), *map(wide, arrays)), 2**-5)
    assert chains


def smoothed(y):
    for _ in range(10):
        y = jnp.pad(y[:, 1:], [(0, 0), (0, 1)]) + jnp.pad(y[:, :-1], [(0, 0), (1, 0)])
    return y


def with_many_reductions(x, w, table):
    total = 0
    for _ in range(6):
        x = x @ w
        total += sum((x[0, :8] * table + shift).argmax(-1) for shift in range(10))
    return total.reshape(8, 64).astype(x.dtype) @ w


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, _: smoothed(smoothed(x) @ w @ w) @ w,
        with_many_reductions,
        lambda x, w, _: x @ w @ w + lax.select_n(np.int32(2), np.int32(0), np.int32(1)),
    ],
    ids=["stencils", "reductions", "a choice out of range"],
)
def test_code_and_shared_memory_are_bounded(sm90, monkeypatch, function):
    calls, of = [], ChainCall.of
    monkeypatch.setattr(ChainCall, "of", lambda chain: calls.append(of(chain)) or calls[-1])
    with any_chain():
        jc.explain(jc.fuse(function), spec(2, 64), spec(64, 64), spec(512, 8))
    assert max(len(call.source.text) for call in calls) < 500_000
    assert max(launch.shared_bytes for call in calls for launch in call.recipe.launches) <= 227 * 1024


def test_another_platform_runs_the_steps(sm90):
    function = lambda x, w: (nn.relu(x @ w) @ jnp.split(w, 2, 1)[0]).argmax(-1)
    arrays = integers(rng, 2, 64), integers(rng, 64, 64)
    twice = lambda x, w: function(x @ w, w)
    with any_chain():
        assert any(each.chain for each in jc.explain(jc.fuse(twice), *arrays).operations)
        assert_same(jax.jit(jc.fuse(twice))(*arrays), on_cpu(twice, *arrays))
