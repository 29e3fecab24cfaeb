"""What `fuse` puts in each kernel, and what it leaves to XLA."""

import threading

import jax
import jax.numpy as jnp
import pytest
from jax import nn
from jax.experimental import pallas
from support import BF16, F32, lower_for_cuda, plan_of, spec

import jax_cutlass as jc
from jax_cutlass.runtime import compiler

X, W, BIAS = spec(8, 512, 1024), spec(1024, 1024), spec(1024)


def kernels(function, *args):
    """For each kernel, its results and its fused operations."""
    found = [operation for operation in plan_of(function, *args) if operation.path == "cutlass"]
    assert not any(operation.copies or operation.unfused for operation in found)
    fused = [next((x.split()[1:] for x in each.details if x.startswith("fused")), []) for each in found]
    return [(each.description.split(" -> ")[1].count("["), steps) for each, steps in zip(found, fused)]


def gradients(layer, count, outside):
    loss = lambda *args: jnp.sin(layer(*args)).sum()
    return jax.grad(jc.fuse(loss), range(count)) if outside else jc.fuse(jax.grad(loss, range(count)))


def test_a_bias_an_activation_and_a_residual():
    layer = lambda x, w, bias: x + nn.relu(x @ w + bias)
    assert kernels(jc.fuse(layer), X, W, BIAS) == [(1, ["add", "max", "add"])]


@pytest.mark.parametrize("form", ["plain", "cast", "vmapped"])
def test_two_products_that_meet_in_a_gate(form):
    def layer(x, gate, up):
        if form == "vmapped":
            return jax.vmap(jax.vmap(lambda row: nn.silu(gate @ row) * (up @ row)))(x)
        return nn.silu(x.astype(BF16) @ gate) * (x.astype(BF16) @ up)

    x = spec(*X.shape, dtype=F32) if form == "cast" else X
    assert kernels(jc.fuse(layer), x, W, W) == [(1, ["quick_logistic", "mul", "mul"])]


@pytest.mark.parametrize("outside", [False, True])
def test_a_training_step_saves_one_array_and_fuses_the_derivative_and_the_bias_gradient(outside):
    layer = lambda x, w_in, bias, w_out: nn.gelu(x @ w_in + bias) @ w_out
    forward, backward = (x for x in kernels(gradients(layer, 4, outside), X, W, BIAS, W) if "quick_falling" in x[1])
    assert forward[0] == backward[0] == 2 and "reduce_sum" in backward[1] and "tanh" not in forward[1] + backward[1]


@pytest.mark.parametrize("outside", [False, True])
def test_a_gated_training_step(outside):
    layer = lambda x, gate, up, down: (nn.silu(x @ gate) * (x @ up)) @ down
    found = kernels(gradients(layer, 4, outside), X, W, W, W)
    assert [results for results, steps in found if "quick_logistic" in steps] == [3, 2]


def test_work_that_xla_fuses_for_free_stays_there(any_gain):
    def layer(x, w):
        return nn.standardize((x @ w + x).astype(F32)), nn.log_softmax((x @ -w + 1).astype(F32))

    assert kernels(jc.fuse(layer), X, W) == [(1, ["add"]), (1, ["add"])]


@pytest.mark.thorough
def test_a_transposed_operand_is_read_where_it_lies(sm90):
    text = lower_for_cuda(jc.fuse(lambda x, w: nn.relu(x @ w.T).transpose(0, 2, 1)), X, W).as_text()
    assert "jax_cutlass_launch" in text and "transpose" not in text


def test_explain_says_why_a_product_is_left_alone():
    def model(x, w, head, small):
        return x @ w, x @ head, small @ small

    args = spec(4096, 4096), spec(4096, 4096), spec(4096, 50257), spec(8, 8, dtype="int32")
    reasons = {each.description.split(" @ ")[1][:19]: each.reason for each in plan_of(jc.fuse(model), *args)}
    assert "no gain" in reasons["bfloat16[4096,4096]"] and reasons["bfloat16[4096,50257"] is None
    assert "int32" in reasons["int32[8,8] -> int32"]
    forced = jc.fuse(lambda x, w: x @ w, implementation="cutlass")
    assert plan_of(forced, *args[:2])[0].path == "cutlass"


def test_explain_lists_the_dots_that_fuse_cannot_reach():
    def solve(a, b):
        return jax.lax.custom_linear_solve(lambda x: a @ x, b, lambda _, y: y, symmetric=True)

    def kernel(x, y):
        y[...] = jnp.dot(x[...], x[...], preferred_element_type=F32)

    cases = {
        "inside custom_linear_solve": lambda w: solve(w, w),
        "inside pallas_call": pallas.pallas_call(kernel, spec(*W.shape, dtype=F32)),
        "weakly typed": lambda w: jax.lax.dot(jax.lax.full((8, 8), 1.0), jax.lax.full((8, 8), 2.0)),
    }
    for reason, function in cases.items():
        assert not plan_of(function, W)
        for fused in (jc.fuse(function), jc.fuse(jax.checkpoint(function)), jax.jit(jc.fuse(jax.jit(function)))):
            operations = plan_of(fused, W)
            assert operations and all(each.path == "xla" and reason in each.reason for each in operations)


@pytest.mark.parametrize(
    "dtype, rows, path",
    [("complex64", 2048, "cutlass"), ("complex128", 2048, "xla"), ("float64", 2048, "xla")],
)
def test_of_wide_dtypes_only_complex64_products_run_on_kernels(dtype, rows, path, x64):
    args = spec(rows, 4096, dtype=dtype), spec(4096, 4096, dtype=dtype)
    assert plan_of(jc.fuse(jnp.matmul), *args)[0].path == path


def test_large_weight_gradients_run_on_kernels():
    step = jc.fuse(jax.grad(lambda w, x: jnp.sin(x @ w).sum()))
    assert plan_of(step, W, X)[-1].path == "cutlass"
    assert plan_of(step, spec(1024, 512), X)[-1].path == "xla"


def test_distinct_kernels_compile_side_by_side_and_once(sm90, monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_CUTLASS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler.os, "sched_getaffinity", lambda _: range(4))
    together, compiled = threading.Barrier(3, timeout=60), []

    def compile_source(source):
        compiled.append(source)
        together.wait()
        return compiler.Binary(b"cubin", "")

    def model(x, w):
        for activation in (nn.relu, nn.silu, jnp.tanh) * 3:
            x = activation(x @ w)
        return x

    monkeypatch.setattr(compiler, "compile_source", compile_source)
    compiler._build.cache_clear()
    try:
        assert lower_for_cuda(jc.fuse(model), X, W).as_text().count("@jax_cutlass_launch") == 9
    finally:
        compiler._build.cache_clear()
    assert len(compiled) == 3
