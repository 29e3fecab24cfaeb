"""Layers of experts gather inside their products and combine in one pass, whether they are `MoE` or written by hand."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import BF16, F32, assert_close, assert_same, normal, on_cpu, plan_of, spec, with_kernels

import jax_cutlass as jc
from jax_cutlass.fusion.idioms import permutations
from jax_cutlass.variants.gathered.primitives import totals
from soak.any_gain import any_group

TOKENS, WIDTH, HIDDEN, EXPERTS, COPIES = 48, 64, 40, 4, 2


def scattered(rows, order, shares, start=0):
    total = jnp.full((len(shares), rows.shape[1]), start, rows.dtype)
    return total.at[order // shares.shape[1]].add(rows * shares.ravel()[order, None])


def unsorted(rows, order, shares):
    return rows[order.argsort()].reshape(*shares.shape, -1)


ENDS = {
    "a scatter": scattered,
    "an einsum": lambda rows, order, shares: jnp.einsum("tkd,tk->td", unsorted(rows, order, shares), shares),
    "a scatter onto ones": functools.partial(scattered, start=1),
    "a sum": lambda rows, order, shares: (unsorted(rows, order, shares) * shares[..., None]).sum(1),
}
NEAR_MISSES = {
    "a second reader": lambda rows, order, shares: scattered(rows, order, shares) + rows.mean(0),
    "an activation between": lambda rows, order, shares: scattered(jnp.tanh(rows), order, shares),
    "a bias between": lambda rows, order, shares: scattered(rows + 1, order, shares),
    "no permutation": lambda rows, order, shares: scattered(rows, order // 3, shares),
    "a wide result": lambda rows, order, shares: scattered(rows.astype(F32), order, shares),
    "a sum over tokens": lambda rows, order, shares: (unsorted(rows, order, shares) * shares[..., None]).sum(0),
}


def by_hand(end, x, shares, gate, up, down, experts):
    order, sizes = experts.ravel().argsort(), jnp.bincount(experts.ravel(), length=len(gate))
    rows = x[order // experts.shape[1]]
    hidden = jax.nn.silu(lax.ragged_dot(rows, gate, sizes)) * lax.ragged_dot(rows, up, sizes)
    return end(lax.ragged_dot(hidden, down, sizes), order, shares)


def step(layer, *arrays):
    y, pull_back = jax.vjp(lambda *own: layer(*own, arrays[-1]), *arrays[:-1])
    return y, pull_back(jnp.cos(jnp.arange(y.size, dtype=F32)).reshape(y.shape).astype(y.dtype))


def arguments():
    rng, inner = np.random.default_rng(0), (EXPERTS, WIDTH, HIDDEN)
    weights = (normal(rng, *shape, scale=0.15) for shape in (inner, inner, (EXPERTS, HIDDEN, WIDTH)))
    experts = rng.integers(1, EXPERTS, (TOKENS, COPIES), np.int32)
    return normal(rng, TOKENS, WIDTH), rng.uniform(0, 1, (TOKENS, COPIES)).astype(BF16), *weights, experts


@pytest.fixture
def at_any_size(monkeypatch, sm90):
    monkeypatch.setattr(permutations, "MIN_BYTES", 0)
    with any_group():
        yield


def checked(end):
    """Checks a fused step against plain JAX in float32, and returns whether the weights have moved."""
    arrays, layer = arguments(), functools.partial(by_hand, end)
    found, kernels = with_kernels(functools.partial(step, jc.fuse(layer)), *arrays)
    wanted = on_cpu(functools.partial(step, layer), *(x.astype(F32) for x in arrays[:-1]), arrays[-1])
    assert_close(jax.tree.map(lambda x: x.astype(F32), found), wanted, 0.03)
    assert sum(bool(each.problem.demands.gathered) for each in kernels) >= 2
    return any(each.problem.demands.gathered and each.problem.demands.reductions for each in kernels)


@pytest.mark.parametrize(
    "name", [*list(ENDS)[:2], *(pytest.param(x, marks=pytest.mark.thorough) for x in list(ENDS)[2:])]
)
@pytest.mark.thorough
def test_the_routers_gradient_comes_from_an_epilogue(name, at_any_size, on_kernels):
    assert checked(ENDS[name])


@pytest.mark.thorough
@pytest.mark.parametrize("name", NEAR_MISSES)
def test_other_ends_keep_their_weights(name, at_any_size, emulated):
    assert not checked(NEAR_MISSES[name])


def ragged_kernels(function, *types):
    return [each for each in plan_of(function, *types) if "65536" in each.description]


@pytest.mark.parametrize("name", ["MoE", *list(ENDS)[:2]])
def test_a_large_layer_gathers_wherever_it_reads_tokens_or_their_cotangents(name, sm90):
    weights = spec(64, 1024, 256), spec(64, 1024, 256), spec(64, 256, 1024)
    types = spec(8192, 1024), spec(8192, 8), *weights, spec(8192, 8, dtype=jnp.int32)

    def ours(x, _, gate, up, down, experts):
        params = {"router": gate[:, :, 0].T, "gate": gate, "up": up, "down": down}
        return jc.linen.MoE(256, 64, 8).apply({"params": params}, x)

    layer = ours if name == "MoE" else jc.fuse(functools.partial(by_hand, ENDS[name]))
    operations = ragged_kernels(functools.partial(step, layer), *types)
    assert all(each.path == "cutlass" for each in operations)
    assert sorted("gathered as they are loaded" in str(each) for each in operations) == [False] * 2 + [True] * 5


@pytest.mark.thorough
def test_a_nan_in_a_row_of_no_group_reaches_no_gradient(at_any_size, emulated):
    def layer(hidden, shares, down, experts):
        sizes = jnp.bincount(experts.ravel(), length=EXPERTS)
        return ENDS["a sum"](lax.ragged_dot(hidden, down, sizes), experts.ravel().argsort(), shares)

    _, shares, _, _, down, experts = arguments()
    hidden, experts[::3] = normal(np.random.default_rng(1), TOKENS * COPIES, HIDDEN), EXPERTS
    hidden[(experts < EXPERTS).sum() :] = np.nan
    found = jax.jit(functools.partial(step, jc.fuse(layer)))(hidden, shares, down, experts)
    wanted = on_cpu(
        functools.partial(step, layer), np.nan_to_num(hidden.astype(F32)).astype(BF16), shares, down, experts
    )
    assert_close(found, wanted, 0.03)


def test_a_sum_of_many_rows_is_one_gather():
    rows, places = np.float32(np.arange(4096)[:, None] % 7), np.random.default_rng(0).permutation(4096).reshape(2, -1)
    assert str(jax.make_jaxpr(totals)(rows, places)).count("gather[") == 1
    assert_same(totals(jnp.asarray(rows), places), rows[places].sum(1))
