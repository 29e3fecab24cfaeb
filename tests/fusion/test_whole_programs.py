"""What follows from fusing a whole program once, as it is lowered."""

import cProfile
import functools
import gc
import re
import weakref
from collections import Counter
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax import ad_checkpoint, lax, nn
from jax.experimental.xla_metadata import set_xla_metadata
from support import F32, lower_for_cuda, plan_of, spec

import jax_cutlass as jc
from jax_cutlass.fusion import lower, partition
from jax_cutlass.primitives import region
from jax_cutlass.runtime import compiler

X, W, BIAS = spec(4096, 1024), spec(1024, 1024), spec(1024)


@pytest.fixture
def uncompiled(sm90, monkeypatch):
    monkeypatch.setattr(compiler, "_build", lambda source: compiler.Binary(b"cubin", ""))


def epilogues(function, *args):
    """Counts the kernels by their results and the operations that they fuse."""
    found = [each for each in plan_of(function, *args) if each.path == "cutlass"]
    fused = [next((x.split()[1:] for x in each.details if x.startswith("fused")), []) for each in found]
    return Counter((each.description.split(" -> ")[1], *sorted(steps)) for each, steps in zip(found, fused))


def branches(x, ws, bias):
    """The cotangents of three products and a residual meet in x's."""
    q, k, v = (jnp.cumsum(x @ w, 0) for w in ws[:3])
    return jnp.sin(x + q * k * v).sum()


def shared_activation(x, ws, bias):
    h = nn.gelu(x @ ws[0] + bias)
    return jnp.sin(jnp.cumsum(h @ ws[1], 0) * jnp.cumsum(h @ ws[2], 0)).sum()


def deep(x, ws, bias):
    return jnp.sin(functools.reduce(lambda x, w: nn.silu(x @ w + bias), ws, x)).sum()


LOSSES = {
    "squared error": lambda x, ws, bias: jnp.square((x @ ws[0] + bias) - x).mean(),
    "branches": branches,
    "shared activation": shared_activation,
    "deep": deep,
}


@pytest.mark.parametrize("name", LOSSES)
def test_fuse_gives_the_same_kernels_on_either_side_of_grad(name):
    step = functools.partial(jax.value_and_grad, argnums=(0, 1, 2))
    outside, inside = (
        epilogues(each, X, [W] * 10, BIAS) for each in (jc.fuse(step(LOSSES[name])), step(jc.fuse(LOSSES[name])))
    )
    assert inside == outside and any(len(kernel) > 1 for kernel in inside)


def test_a_loop_stacks_only_the_product_and_the_activation():
    def loss(x, ws):
        return lax.scan(lambda x, w: (nn.gelu(x @ w) @ w, None), x, ws)[0].astype(F32).sum()

    def stacked(function):
        forward, _ = (
            x for x in jax.make_jaxpr(jax.grad(function, 1))(X, spec(3, *W.shape)).eqns if x.primitive is lax.scan_p
        )
        return sum(var.aval.shape == (3, *X.shape) for var in forward.outvars)

    assert stacked(jc.fuse(loss)) == 3 < stacked(loss)  # The third is the layer's input.


def test_work_outside_the_fused_function_stays_out_of_its_kernels():
    layer = jc.fuse(lambda x, w: nn.relu(x @ w))
    assert list(epilogues(lambda x, w: jnp.tanh(layer(x, w)) + x @ -w, X, W)) == [("bfloat16[4096,1024]", "max")]


def test_a_checkpoint_name_does_not_end_an_epilogue():
    layer = jc.fuse(lambda x, w: nn.relu(ad_checkpoint.checkpoint_name(x @ w, "sums")))
    assert list(epilogues(layer, X, W)) == [("bfloat16[4096,1024]", "max")]


def test_a_layer_that_is_called_twice_is_one_kernel_with_its_epilogue():
    layer = jc.fuse(lambda x, w: nn.relu(nn.standardize(x) @ w))
    assert epilogues(lambda x, w: (layer(x, w), layer(x, w)), X, W) == {("bfloat16[4096,1024]", "max"): 1}


def test_two_draws_of_the_stateful_generator_stay_two():
    def layer(x, w):
        return [x @ w + lax.rng_uniform(x[0, 0], x[0, 1], x.shape) for _ in range(2)]

    assert jax.jit(jc.fuse(layer)).lower(X, W).as_text().count("stablehlo.rng ") == 2


def test_the_marks_leave_no_trace_in_the_names_of_operations():
    def loss(x, w):
        with jax.named_scope("block"):
            return lax.scan(jax.checkpoint(lambda x, _: (jnp.cumsum(nn.gelu(x @ w), 0), None)), x, length=2)[0].sum()

    text = jax.jit(jax.grad(jc.fuse(loss))).lower(X, W).as_text(debug_info=True)
    names = re.findall(r'loc\("([^"]*)"\(', text)
    assert any("block" in name for name in names) and not any(re.search("^/|//|Mark", name) for name in names)


@pytest.mark.parametrize("function", [lax.sin, lambda x: jnp.tanh(x @ x)], ids=["no product", "product"])
def test_a_lowered_program_is_not_kept_alive(function):
    traced = jax.jit(jc.fuse(function)).trace(W)
    traced.lower()
    alive = weakref.ref(traced.jaxpr)
    del traced
    jax.clear_caches()
    gc.collect()
    assert alive() is None


def test_a_program_that_does_not_use_the_library_is_not_rewritten(monkeypatch):
    monkeypatch.setattr(lower, "regrouped", None)
    assert "dot_general" in jax.jit(lambda x, w: x @ w).lower(X, W).as_text()


@pytest.mark.parametrize("outside", [False, True], ids=["fuse_of_grad", "grad_of_fuse"])
def test_equal_layers_are_planned_once(outside, uncompiled):
    def plans(layers):
        loss = lambda x, ws: jnp.sin(functools.reduce(lambda x, w: nn.relu(x @ w), ws, x)).sum()
        with mock.patch.object(partition, "Builder", wraps=partition.Builder) as build:
            step = jax.grad(jc.fuse(loss), 1) if outside else jc.fuse(jax.grad(loss, 1))
            assert lower_for_cuda(step, X, [W] * layers).as_text().count("@jax_cutlass_launch") == 3 * layers - 1
        return build.call_count

    assert plans(3) == plans(9) <= 5


def gates(product, x, ws):
    return functools.reduce(lambda x, w: nn.silu(product(x, w)) * product(x, -w), ws, x)


@pytest.mark.parametrize(
    "model",
    [
        jc.fuse(functools.partial(gates, jnp.matmul)),
        lambda x, ws: jc.gemm(x, ws[0], epilogue=lambda acc: gates(jc.gemm, acc.astype(x.dtype), ws)),
    ],
    ids=["fuse", "one region"],
)
def test_the_work_is_linear_in_the_program(model):
    def calls(layers):
        traced = jax.jit(model).trace(X, [W] * layers).jaxpr
        with cProfile.Profile() as profile:
            found = plan_of(jax.extend.core.jaxpr_as_fun(traced), X, *[W] * layers)
        assert sum(", bfloat16[1024,1024])" in each.description for each in found) == layers
        return sum(entry.callcount for entry in profile.getstats())

    calls(2)  # This fills the caches.
    small, medium, large = map(calls, (8, 16, 32))
    assert large - medium < 2.1 * (medium - small)


@pytest.mark.parametrize(
    "call", [jax.jit, lambda f: lambda x, w: lax.scan(lambda x, _: (f(x, w), None), x, length=2)[0]]
)
def test_the_derivative_is_computed_in_the_kernel_from_a_product_that_a_call_saved(call):
    layer = call(jc.fuse(lambda x, w: nn.gelu(x @ w) @ -w))
    found = epilogues(jax.grad(lambda x, w: jnp.sin(layer(x, w)).sum(), 1), X, W)
    assert sum("quick_falling" in kernel for kernel in found) == 2


def test_equal_layers_keep_their_own_metadata():
    layer = jc.fuse(lambda x, w: jnp.tanh(x @ w))

    def model(x, w):
        for tag in ("first", "second"):
            with set_xla_metadata(tag=tag):
                x = layer(x, w)
        return layer(x, w)

    lines = [line for line in jax.jit(model).lower(X, W).as_text().splitlines() if "stablehlo.tanh" in line]
    assert [re.findall(r'tag = "(\w+)', line) for line in lines] == [["first"], ["second"], []]


@pytest.mark.parametrize("whole", [False, True], ids=["beside", "inside"])
def test_keys_and_tokens_may_lie_around_a_product(whole):
    key, layer = jax.random.key(0), lambda x, w: nn.relu(x @ w)
    dropout = jax.checkpoint(jax.jit(lambda h: h * jax.random.bernoulli(key, 0.5, h.shape)))

    def model(layer, x, w):
        send = jax.ffi.ffi_call("send", (jax.typeof(token := lax.create_token()), X))
        token, h = send(token, layer(x, w))
        return send(lax.after_all(token, token), dropout(h))[1]

    fused = jc.fuse(functools.partial(model, layer)) if whole else functools.partial(model, jc.fuse(layer))
    assert list(epilogues(fused, X, W)) == [("bfloat16[4096,1024]", "max")]


@pytest.mark.parametrize("outside", [False, True], ids=["fuse_of_grad", "grad_of_fuse"])
@pytest.mark.parametrize("dtype", [None, F32])
def test_layers_with_dropout_or_wide_sums_keep_the_derivative_in_the_kernel(dtype, outside):
    def layer(x, w):
        h = nn.gelu(jnp.dot(x, w, preferred_element_type=dtype)).astype(x.dtype)
        return jnp.where(jax.random.bernoulli(jax.random.key(0), 0.9, h.shape), h / 0.9, 0) @ -w

    loss = lambda x, ws: jnp.sin(functools.reduce(layer, ws, x)).sum()
    found = epilogues(jax.grad(jc.fuse(loss), 1) if outside else jc.fuse(jax.grad(loss, 1)), X, [W, W])
    assert sum(count for kernel, count in found.items() if {"quick_falling", "tanh"} & {*kernel}) == 4


def test_equal_layers_share_the_tracing_of_their_derivatives():
    def traces(layers):
        def loss(x, w):
            for _ in range(layers):
                x = jnp.tanh(x @ w)
            return x.sum()

        jax.clear_caches()
        with mock.patch.object(region, "trace", wraps=region.trace) as spy:
            jax.eval_shape(jax.grad(jc.fuse(loss), (0, 1)), spec(8, 8), spec(8, 8))
        return spy.call_count

    assert 0 < traces(8) == traces(2)
