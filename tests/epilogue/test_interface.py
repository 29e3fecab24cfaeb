"""Dtypes, effects, errors and what `explain` says: none of it needs a kernel to run."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import nn
from support import (
    BF16,
    F16,
    F32,
    assert_same,
    compiled_kernels,
    integers,
    lower_for_cuda,
    plan_of,
    spec,
    wide,
)

import jax_cutlass as jc
from jax_cutlass.api.arguments import ACTIVATIONS as NAMED

X, W, V = spec(512, 256), spec(256, 1024), spec(1024)


def dtypes_of(epilogue, rows=4, operands=BF16, **options):
    function = functools.partial(jc.gemm, epilogue=epilogue, **options)
    results = jax.eval_shape(function, spec(rows, 8, dtype=operands), spec(8, 6, dtype=operands))
    return [result.dtype for result in jax.tree.leaves(results)]


@pytest.mark.parametrize("rows", [1, 4])
def test_the_dtypes_of_results(rows):
    def epilogue(acc):
        assert acc.dtype == F32
        return acc * jnp.ones(6, F32), nn.softmax(acc), acc.ravel(), acc.astype(F16), acc > 0, acc.sum(0, keepdims=True)

    assert dtypes_of(epilogue, rows) == [BF16, BF16, BF16, F16, bool, F32]
    assert dtypes_of(epilogue, rows, preferred_element_type=F32) == [F32, F32, F32, F16, bool, F32]
    each = (F32, None, F16, None, None, BF16)
    assert dtypes_of(epilogue, rows, preferred_element_type=each) == [F32, BF16, F16, F16, bool, BF16]


def test_other_operands_have_their_own_accumulators():
    assert dtypes_of(lambda acc: (acc + 1, acc * 0.5), operands=jnp.int8) == [jnp.int32, F32]
    assert dtypes_of(None, bias=jnp.ones(6, F32), operands=F16) == [F16]
    with jax.enable_x64():
        assert dtypes_of(nn.gelu, operands=jnp.float64) == [jnp.float64]


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"activation": "swish"}, ValueError, "activation='swish' is not allowed.*" + ", ".join(map(repr, NAMED))),
        ({"activation": 3}, TypeError, "activation=3"),
        ({"epilogue": "relu"}, TypeError, r"epilogue='relu' is not allowed: use a function of \(acc\)"),
        ({"epilogue": lambda g, u: g}, TypeError, r"use a function of \(acc\)"),
        ({"epilogue": lambda acc: None}, TypeError, "epilogue returned None"),
        ({"epilogue": lambda acc: (acc, "x")}, TypeError, "each result of epilogue must be an array"),
        ({"bias": np.ones(5)}, ValueError, r"bias has shape \(5,\)"),
        ({"bias": 1j}, TypeError, "bias is complex"),
        ({"preferred_element_type": (F32, F32)}, ValueError, "has 2 dtypes, and there are 1 results"),
        ({"split": "thirds"}, ValueError, "split='thirds' is not allowed: use None or 'halves' or 'interleaved'"),
        ({"split": "halves"}, TypeError, r"epilogue=None is not allowed: use a function of \(gate, up\)"),
        ({"split": "halves", "activation": "silu"}, ValueError, "activation='silu' is not allowed in a gated"),
        ({"split": "halves", "c": 1.0}, ValueError, "c=1.0 is not allowed in a gated"),
        ({"split": "halves", "epilogue": max, "b": np.ones((8, 5))}, ValueError, r"b has shape \(8, 5\).*even"),
        ({"b": (np.ones((8, 6)),) * 3}, TypeError, "b must be an array or a pair of them, but it is a tuple of 3"),
        ({"b": (np.ones((8, 6)), np.ones((8, 4)))}, ValueError, r"b\[1\] has shape \(8, 4\)"),
        ({"b": (np.ones((8, 6)),) * 2, "split": "halves"}, ValueError, "b is a pair already"),
        ({"b": (np.ones((8, 6)),) * 2, "epilogue": max, "bias": np.ones(6)}, TypeError, "must be a pair"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        jc.gemm(**{"a": np.ones((4, 8)), "b": np.ones((8, 6))} | options)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"w_in": np.ones((7, 6))}, "w_in must have 8 rows"),
        ({"split": "halves"}, "w_out must have 3 rows"),
        ({"w_out": np.ones(6)}, r"w_out has shape \(6,\)"),
        ({"bias_in": np.ones(8)}, r"bias_in has shape \(8,\)"),
        ({"bias_out": np.ones(6)}, r"bias_out has shape \(6,\)"),
        ({"activation": "swish"}, "activation='swish'"),
    ],
)
def test_bad_arguments_of_mlp(options, message):
    with pytest.raises(ValueError, match=message):
        jc.mlp(**{"x": np.ones((4, 8)), "w_in": np.ones((8, 6)), "w_out": np.ones((6, 8))} | options)


def test_a_gated_tile_must_halve():
    with pytest.raises(ValueError, match=r"tile_n=96.*use a multiple of 64"):
        plan_of(functools.partial(jc.gemm, epilogue=jnp.add, config=jc.Config(tile_n=96)), X, (W, W))


def test_a_gated_activation_may_take_both_sides():
    rng = np.random.default_rng(0)
    x, gate, up, down = (wide(integers(rng, 8, 8)) for _ in range(4))
    result = jc.mlp(x, (gate, up), down, activation=lambda g, u: g * (u + 1), bias_in=(None, x[0]))
    assert_same(result, (x @ gate * (x @ up + x[0] + 1)) @ down)


@pytest.mark.parametrize("split", [None, "halves", "interleaved"])
@pytest.mark.parametrize("trans_b", [False, True])
def test_a_gated_product_is_one_call_on_the_weights_as_they_lie(sm90, split, trans_b):
    w = spec(1024, 256) if trans_b else W
    gated = functools.partial(jc.gemm, epilogue=lambda g, u: nn.silu(g) * u, split=split, trans_b=trans_b)
    text = lower_for_cuda(gated, X, w if split else (w, w)).as_text()
    assert set(re.findall(r"= stablehlo\.(\w+)", text)) <= {"custom_call", "reshape"}
    assert text.count("@jax_cutlass_launch") == 1
    (operation,) = plan_of(gated, X, w if split else (w, w))
    assert operation.description.endswith(f"-> bfloat16[512,{512 if split else 1024}]")


@pytest.mark.parametrize("split, kernels", [("plain", 6), (None, 8), ("halves", 6), ("interleaved", 6)])
@pytest.mark.parametrize("activation", ["gelu", "relu"])
@pytest.mark.thorough
def test_xla_makes_no_pass_over_the_hidden_layer_of_mlp(sm90, split, kernels, activation):
    def step(x, w_in, w_out, bias):
        layer = functools.partial(jc.mlp, activation=activation, split=None if split == "plain" else split)
        y, pull_back = jax.vjp(lambda x, w_in, w_out, bias: layer(x, w_in, w_out, bias_in=bias), x, w_in, w_out, bias)
        return y, pull_back(y)

    width = 1024 if split in ("plain", None) else 512
    w_in, bias = ((W, W), (V, V)) if split is None else (W, V)
    text = lower_for_cuda(step, spec(3, 200, 256), w_in, spec(width, 256), bias).as_text()
    assert text.count("@jax_cutlass_launch") == kernels
    large = [line for line in text.splitlines() if re.search(r"<(600|3x200)x(2x)?(512|1024)x", line)]
    names = {name for line in large for name in re.findall(r"= stablehlo\.(\w+)", line)}
    assert names <= {"custom_call", "reshape", "optimization_barrier"}


@pytest.mark.parametrize("activation, saved", [("gelu", "bfloat16"), ("relu", "bool"), ("identity", None)])
def test_what_the_forward_kernel_saves(activation, saved):
    def loss(x, w, v):
        return jnp.square(jc.gemm(x, w, bias=v, activation=activation)).sum()

    results = plan_of(jax.grad(loss, 1), X, W, V)[0].description.partition(" -> ")[2]
    assert sorted(re.findall(r"(\w+)\[512,1024\]", results)) == sorted(filter(None, ["bfloat16", saved]))


def test_quick_functions_serve_only_sixteen_bit_results():
    def quick(epilogue, **options):
        return re.findall(r"quick_\w+", str(plan_of(functools.partial(jc.gemm, epilogue=epilogue, **options), X, W)[0]))

    assert quick(nn.silu) == ["quick_logistic"]
    assert quick(nn.gelu) == ["quick_falling"]
    assert not quick(nn.gelu, preferred_element_type=F32)
    assert not quick(lambda acc: (nn.silu(acc), nn.silu(acc).sum(0)))
    assert not quick(lambda acc: (nn.silu(acc) * 100).astype(jnp.int8))


def test_explain_names_the_function_that_did_not_fuse():
    (operation,) = plan_of(functools.partial(jc.gemm, epilogue=nn.softmax, implementation="cutlass"), X, W)
    assert operation.path == "cutlass" and "softmax" in operation.unfused[0]


def test_other_closed_over_values_compile_nothing(emulated):
    rng = np.random.default_rng(0)
    a, b = integers(rng, 72, 8), integers(rng, 8, 80)
    for _ in range(3):
        row, scale = integers(rng, 80), jnp.asarray(integers(rng))
        result = jc.gemm(a, b, alpha=(alpha := float(rng.integers(2, 9))), epilogue=lambda acc: acc * scale + row)  # noqa: B023
        assert_same(result, alpha * wide(a) @ wide(b) * wide(scale) + wide(row))
    assert len(emulated) == 1


@pytest.mark.thorough
def test_other_constants_share_the_kernel():
    def source(value):
        epilogue = lambda acc: acc * value + np.full(1024, value)
        return compiled_kernels(functools.partial(jc.gemm, epilogue=epilogue), X, W)[0][0]

    assert source(2.0) == source(0.3)


def test_effects_happen_once_and_in_order(emulated):
    rng = np.random.default_rng(0)
    a, b, seen = integers(rng, 72, 8), integers(rng, 8, 80), []

    def epilogue(acc):
        jax.debug.callback(lambda: seen.append("first"), ordered=True)
        jax.debug.callback(lambda x: seen.append(float(x)), acc.max(), ordered=True)
        return 2 * acc

    function = jax.value_and_grad(lambda a: jc.gemm(a, b, epilogue=epilogue).astype(F32).sum())
    total, _ = jax.jit(function)(a)
    jax.effects_barrier()
    assert total == 2 * (wide(a) @ wide(b)).sum() and seen == ["first", (wide(a) @ wide(b)).max()]
    assert "debug_callback" in str(plan_of(function, a)[0].unfused)


@pytest.mark.parametrize("mapping", ["vmap", "shard_map"])
@pytest.mark.thorough
def test_named_axes(emulated, mapping):
    rng = np.random.default_rng(0)
    a, b, bias = integers(rng, 4, 72, 8), integers(rng, 8, 80), integers(rng, 80)
    epilogue = lambda acc: nn.relu(jax.lax.psum(acc * jax.lax.axis_index("i"), "i")) + acc

    def loss(layer, a, b, bias):
        if mapping == "vmap":
            return jax.vmap(layer, (0, None, None), axis_name="i")(a, b, bias).astype(F32).sum()
        mesh = jax.sharding.Mesh(jax.devices("cpu")[:4], "i")
        mapped = jax.shard_map(layer, mesh=mesh, in_specs=(jax.P("i"), jax.P(), jax.P()), out_specs=jax.P("i"))
        return mapped(a, b, bias).astype(F32).sum()

    ours = functools.partial(loss, lambda a, b, bias: jc.gemm(a, b, bias=bias, epilogue=epilogue))
    plain = functools.partial(loss, lambda a, b, bias: epilogue(a @ b + bias))
    found = jax.jit(jax.grad(ours, (0, 2)))(a, b, bias)
    for result, exact in zip(found, jax.grad(plain, (0, 2))(wide(a), wide(b), wide(bias))):
        assert_same(result, exact)
    assert emulated


def test_quick_functions_feed_no_discontinuity_and_no_cancelling_erfc():
    erfc = jax.lax.erfc
    for epilogue in (
        lambda y: jnp.floor(erfc(y)),
        lambda y: jnp.where(nn.sigmoid(y) >= 0.5, y, 0),
        lambda y: 1 - erfc(y),
    ):
        assert "quick" not in str(plan_of(functools.partial(jc.gemm, epilogue=epilogue), X, W)[0])


def test_a_checkpoint_in_an_epilogue_fuses_under_grad():
    def plan(activation):
        layer = lambda x, w: jc.mlp(x, w, w.T, activation=activation).sum()
        return list(map(str, plan_of(jax.grad(layer, (0, 1)), X, W)))

    assert plan(jax.checkpoint(nn.gelu)) == plan(nn.gelu)


def test_control_flow_leaves_the_work_before_it_fused_under_grad():
    epilogue = lambda y: jax.lax.cond(y[0, 0] > 0, jnp.sin, jnp.cos, y)
    operations = plan_of(jax.grad(lambda x, w: jc.gemm(x, w, activation="silu", epilogue=epilogue).sum()), X, W)
    assert "logistic" in str(operations[0]) and "cond, since it is control flow" in str(operations[0])


@pytest.mark.thorough
def test_closed_over_integers_share_a_kernel():
    def source(n):
        epilogue = lambda y: y.astype(jnp.int32) // np.array(n, np.int32)
        return compiled_kernels(functools.partial(jc.gemm, epilogue=epilogue), X, W)[0][0]

    assert source(3) == source(4)


def test_a_contraction_in_an_epilogue_is_a_reduction():
    assert jax.eval_shape(functools.partial(jc.gemm, epilogue=lambda y: jnp.vdot(y, y)), X, W).dtype == jnp.float32


def test_functions_with_the_wrong_number_of_arrays():
    w = np.ones((8, 8), BF16)
    assert jc.mlp(w, (w, w), w, activation=jnp.multiply)[0, 0] == 512
    with pytest.raises(TypeError, match=r"epilogue=.*use a function of \(gate, up\)"):
        jc.gemm(w, (w, w), epilogue=nn.leaky_relu)
    with pytest.raises(ValueError, match=r"activation returned the shape \(8, 4\), and w_out needs 8"):
        jc.mlp(w, w, w, activation=nn.glu)
