"""Products that share an operand and have no epilogue run in one launch, which copies no weight."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bounds import calls_within_bound
from jax import lax
from jax.sharding import AxisType
from support import F16, F32, assert_same, integers, normal, on_cpu, plan_of, spec

import jax_cutlass as jc
from jax_cutlass.fusion import launches
from jax_cutlass.lowering import kernel_call

thorough = functools.partial(pytest.param, marks=pytest.mark.thorough)


@pytest.fixture
def always_shared(monkeypatch):
    """Products share a launch, however small they are."""
    monkeypatch.setattr(launches, "_gains", lambda merged, apart: True)
    monkeypatch.setattr(launches, "MIN_EXTENT", 8)


def members(calls):
    return [len(call.kernel.members) for call in calls if call.kernel.members]


def planned(function, *args):
    return [x.description.count(" @ ") for x in plan_of(function, *args) if "; " in x.description]


# Each takes an input and three weights, and returns three products.
SHARED = {
    "projections": lambda x, *ws: [x @ w for w in ws],
    "heads": lambda x, *ws: [jnp.einsum("btd,dhw->bthw", x, w.reshape(len(w), -1, 8)) for w in ws],
    "the shared operand on the right": lambda x, *ws: [jnp.einsum("dn,btd->nbt", w, x) for w in ws],
    "transposed results": lambda x, *ws: [(x @ w).transpose(2, 0, 1) for w in ws],
    "wide results": lambda x, *ws: [jnp.matmul(x, w, preferred_element_type=F32) for w in ws],
    "squared norms": lambda x, *ws: [(y := x @ w, jnp.sum(jnp.square(y.astype(F32)))) for w in ws],
}


@pytest.mark.parametrize("name", SHARED)
@pytest.mark.thorough
def test_each_form_is_exact(name, on_kernels, always_shared):
    rng, rows = np.random.default_rng(0), 1300 if on_kernels and name != "squared norms" else 20
    args = integers(rng, 2, rows, 72), *(integers(rng, 72, n) for n in (136, 200, 72))
    with kernel_call.watching() as calls:
        results = jax.jit(jc.fuse(SHARED[name]))(*args)
    assert members(calls) == [3] and len(calls) == 1
    jax.tree.map(assert_same, results, on_cpu(SHARED[name], *args))


def loss(weights, x):
    q, k, v = (jnp.einsum("btd,dhw->bthw", x, w) for w in weights)
    return jnp.sum(jnp.sin(jnp.cumsum(q, 1) * jnp.cumsum(k, 1) / 24 + jnp.flip(v, 1)))


def in_a_loop(weights, x):
    stacked = [jnp.stack([w, -w[::-1]]) for w in weights]
    return lax.scan(jax.checkpoint(lambda total, own: (total + loss(own, x), None)), jnp.zeros((), x.dtype), stacked)[0]


@pytest.mark.parametrize("inside", [True, thorough(False)])
@pytest.mark.parametrize("function", [loss, thorough(in_a_loop)])
@pytest.mark.thorough
def test_the_weights_gradients_share_a_launch_too(function, inside, on_kernels, always_shared):
    rng = np.random.default_rng(0)
    args = [normal(rng, 64, 2, 16, scale=0.125) for _ in range(3)], normal(rng, 2, 24, 64)
    fused = jax.grad(jc.fuse(function)) if inside else jc.fuse(jax.grad(function))
    assert members(calls_within_bound(jax.grad(function), fused, *args)) == [3, 3]


def test_a_nan_reaches_only_its_own_product(emulated, always_shared):
    rng = np.random.default_rng(0)
    x, *weights = integers(rng, 2, 20, 72), *(integers(rng, 72, 40) for _ in range(3))
    weights[1][3, 5] = np.nan
    jax.tree.map(assert_same, *(run(SHARED["projections"], x, *weights) for run in (on_kernel, on_cpu)))
    assert len(emulated) == 1


def on_kernel(function, *args):
    return jax.jit(jc.fuse(function))(*args)


APART = {
    "epilogues": lambda x, u, v: (jnp.tanh(x @ u), jnp.tanh(x @ v)),
    "other inputs": lambda x, u, v: (x @ u, jnp.flip(x) @ v),
    "a weight that waits for the first product": lambda x, u, v: (y := x @ u, x @ (v * jnp.flip(y))),
    "a result that is consumed first": lambda x, u, v: (lax.top_k(x @ u, 2), lax.top_k(x @ v, 2)),
    "weights that lie differently": lambda x, u, v: (x @ u, x @ v.T),
    "other precisions": lambda x, u, v: (x @ u, jnp.matmul(x, v, preferred_element_type=F32)),
    "a product for XLA": lambda x, u, v: (x @ u, jc.gemm(x, v, implementation="xla")),
    "lines that need padding": lambda x, u, v: (x @ u[:, :60], x @ v[:, :60]),
}


@pytest.mark.parametrize("name", APART)
def test_other_forms_stay_apart(name, always_shared):
    args = [spec(64, 64, dtype=F16)] * 3
    assert planned(jc.fuse(lambda x, u, v: (x @ u, x @ v)), *args) == [2]
    assert not planned(jc.fuse(APART[name]), *args)


def weight_gradients(x, *cotangents):
    return [x.T @ each for each in cotangents]


@pytest.mark.thorough
def test_large_operands_that_xla_could_write_in_turn_stay_apart(always_shared):
    masked = lambda x, *ws: [x @ (w * (w > 0)) for w in ws]
    weights = [spec(128, 64)] * 3
    assert planned(jc.fuse(masked), spec(256, 128), *weights) == [3]
    assert not planned(jc.fuse(masked), spec(248, 128), *weights)

    def with_derivative(x, *ws):  # It keeps the masked weights anyway.
        results, pull = jax.vjp(lambda x: masked(x, *ws), x)
        return pull(lax.optimization_barrier(results))

    assert planned(jc.fuse(with_derivative), spec(248, 128), *weights) == [3]


SMALL_WEIGHTS = [spec(8192, 768)] * 4


def test_the_estimate_shares_a_launch_only_between_products_that_leave_the_gpu_idle():
    assert planned(jc.fuse(weight_gradients), *SMALL_WEIGHTS) == [3]
    assert not planned(jc.fuse(weight_gradients), spec(8192, 2048), *[spec(8192, 8192)] * 2)
    assert planned(jc.fuse(weight_gradients), *(spec(8192, n) for n in (2048, 2048, 512, 512))) == [2]


@pytest.mark.parametrize("cause", ["sm80", "invariance", "mesh"])
def test_products_stay_apart_elsewhere(cause, monkeypatch):
    shapes = SMALL_WEIGHTS
    if cause == "invariance":
        monkeypatch.setenv("JAX_CUTLASS_BATCH_INVARIANT", "1")
    elif cause == "mesh":
        mesh = jax.make_mesh((2,), ("rows",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
        shapes = [x.update(sharding=jax.NamedSharding(mesh, jax.P("rows"))) for x in shapes]
    assert (
        len(jc.explain(jc.fuse(weight_gradients), *shapes, arch="sm80" if cause == "sm80" else "sm90").operations) == 3
    )


@pytest.mark.thorough
def test_it_runs_without_a_gpu(always_shared):
    rng = np.random.default_rng(0)
    args = integers(rng, 2, 20, 72), *(integers(rng, 72, 40) for _ in range(3))
    jax.tree.map(assert_same, *(run(SHARED["squared norms"], *args) for run in (on_kernel, on_cpu)))
