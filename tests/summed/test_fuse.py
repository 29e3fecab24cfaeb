"""`fuse` gives LoRA's two products one kernel in each form that people write, and keeps all others apart."""

import functools
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax, nn
from jax.sharding import AxisType, PartitionSpec
from support import BF16, F16, F32, assert_same, integers, normal, on_cpu, plan_of, spec

import jax_cutlass as jc
from jax_cutlass.fusion import sums
from jax_cutlass.lowering import kernel_call
from jax_cutlass.variants.summed.variant import Summed

thorough = functools.partial(pytest.param, marks=pytest.mark.thorough)


def lora(x, w, a, b, scale=2.0):
    return x @ w + scale * (x @ a @ b)


def weights(k, n, rank=16, dtype=BF16):
    return spec(k, n, dtype=dtype), spec(k, rank, dtype=dtype), spec(rank, n, dtype=dtype)


def sums_in(operations):
    return [each for each in operations if " + " in each.description]


def drawn(shapes):
    rng = np.random.default_rng(0)
    scale = lambda shape: shape[0] ** -0.5 if len(shape) == 2 else 1
    return jax.tree.map(lambda x: normal(rng, *x.shape, dtype=x.dtype, scale=scale(x.shape)), shapes)


def merged_count(function, fused, *args):
    """Checks the bound on the error against float64, and returns how many kernels of sums were lowered."""
    with kernel_call.watching() as calls:
        results = jax.jit(fused)(*args)
    with jax.enable_x64(True):
        exact = on_cpu(function, *jax.tree.map(lambda x: np.asarray(x, np.float64), args))
    for ours, plain, wanted in zip(*map(jax.tree.leaves, (results, on_cpu(function, *args), exact)), strict=True):
        error = lambda x, wanted=wanted: np.linalg.norm(np.asarray(x, np.float64) - wanted) / np.linalg.norm(wanted)
        assert ours.dtype == plain.dtype and error(ours) <= 2 * error(plain) + jnp.finfo(ours.dtype).eps / 2
    return sum(isinstance(call.spec.variant, Summed) for call in calls)


def wide_dot(a, b):
    return jnp.matmul(a, b, preferred_element_type=jnp.promote_types(a.dtype, F32))


# Each takes x, w, a, b, a bias and a residual.
MERGED = {
    "low rank first": lambda x, w, a, b, c, r: x @ a @ b * (16 / 3) + x @ w,
    "a bias between": lambda x, w, a, b, c, r: nn.gelu(x @ w + c + 32 * (x @ a @ b) / 12),
    "terms on both sides": lambda x, w, a, b, c, r: (r + x @ w) + (-0.3 * (x @ a @ b) + c) + 1,
    "a computed scale": lambda x, w, a, b, c, r: lora(x, w, a, b, 8 / jnp.sqrt(12)) + r,
    "a traced scale on an operand": lambda x, w, a, b, c, r: x @ w + (c[0] * (x @ a)) @ b,
    "heads": lambda x, w, a, b, c, r: nn.relu((x @ w + c + x @ a @ b).reshape(2, 24, 4, 16)),
    "flattened rows": lambda x, w, a, b, c, r: (x.reshape(48, -1) @ w + c).reshape(r.shape) + x @ a @ b,
    "one sequence": lambda x, w, a, b, c, r: lora(x[:1], w, a, b) + c,
    "two summed axes": lambda x, w, a, b, c, r: (
        jnp.einsum("bthd,hdn->btn", x.reshape(2, 24, 4, 32), w.reshape(4, 32, 64)) + x @ a @ b
    ),
    "wide sums": lambda x, w, a, b, c, r: wide_dot(x, w) + 0.5 * wide_dot(x @ a, b),
    "a widened term": lambda x, w, a, b, c, r: (x @ w + c) + 0.5 * wide_dot(x @ a, b),
    "a float32 scale": lambda x, w, a, b, c, r: lora(x, w, a, b, np.float32(0.7)),
    "two long products": lambda x, w, a, b, c, r: x @ w + r @ w[:64],
    "two adapters": lambda x, w, a, b, c, r: lora(x, w, a, b) + x @ jnp.flip(a) @ b,
}
APART = {
    "a narrowing cast": lambda x, w, a, b, c, r: wide_dot(x, w).astype(x.dtype) + x @ a @ b,
    "a rounding": lambda x, w, a, b, c, r: x @ w + lax.reduce_precision(x @ a @ b, 8, 7),
    "a returned product": lambda x, w, a, b, c, r: (y := x @ w, y + x @ a @ b),
    "a product that is read again": lambda x, w, a, b, c, r: (x @ w + (y := x @ a @ b)) * y,
    "a partial sum that is read again": lambda x, w, a, b, c, r: ((y := x @ w + c) + x @ a @ b, y.sum(0)),
    "a scale on the long product": lambda x, w, a, b, c, r: 3 * (x @ w) + x @ a @ b,
    "a scale on a bias too": lambda x, w, a, b, c, r: x @ w + 3 * (x @ a @ b + c),
    "a scale for each column": lambda x, w, a, b, c, r: x @ w + c * (x @ a @ b),
    "an inexact scale on exact operands": lambda x, w, a, b, c, r: x @ w + 0.3 * (x[..., :16] @ b),
    "a traced scale": lambda x, w, a, b, c, r: lora(x, w, a, b, c[0]),
    "a computed infinity": lambda x, w, a, b, c, r: lora(x, w, a, b, 8 / jnp.sqrt(0)),
    "scales that are large together": lambda x, w, a, b, c, r: x @ w + 1024 * (x @ a @ b) * 1024,
    "a divisor": lambda x, w, a, b, c, r: x @ w + 2 / (x @ a @ b),
    "a difference": lambda x, w, a, b, c, r: x @ w - x @ a @ b,
    "an activation between": lambda x, w, a, b, c, r: nn.relu(x @ w) + x @ a @ b,
    "a transposed term": lambda x, w, a, b, c, r: (y := jnp.tile(x[0, :16], (4, 1))) @ w + (y @ a @ b).T,
    "float32 adapters": lambda x, w, a, b, c, r: lora(x, w, a.astype(F32), b.astype(F32)),
    "a pinned config": lambda x, w, a, b, c, r: jc.gemm(x, w, config=jc.Config()) + x @ a @ b,
    "a quantized weight": lambda x, w, a, b, c, r: lora(x, jc.quantize(w, jnp.int8, block=(-1, 1)), a, b),
}
SMALL = spec(2, 24, 128), *weights(128, 64), spec(64), spec(2, 24, 64)
LARGE = spec(8192, 1024), *weights(1024, 3072)


@pytest.mark.parametrize("name", [*list(MERGED)[:2], *map(thorough, list(MERGED)[2:])])
def test_each_form_is_merged(name, emulated, always_merged):
    assert merged_count(MERGED[name], jc.fuse(MERGED[name]), *drawn(SMALL)) == 1


@pytest.mark.parametrize("name", APART)
def test_other_forms_stay_apart(name, always_merged):
    assert not sums_in(plan_of(jc.fuse(APART[name]), *SMALL))


def test_float16_is_merged_only_without_a_scale(always_merged):
    shapes = spec(48, 128, dtype=F16), *weights(128, 64, dtype=F16)
    assert not sums_in(plan_of(jc.fuse(lora), *shapes))
    assert sums_in(plan_of(jc.fuse(lambda x, w, a, b: x @ w + (2 * (x @ a)) @ b), *shapes))


# Each has a scale, and the magnitudes of `x @ a` and `b`. The scale would take `x @ a` out of bfloat16's range.
EXTREMES = {"infinite": (np.inf, 1, 1), "huge": (2.0**100, 2.0**40, 2.0**-100), "tiny": (2.0**-100, 2.0**-60, 2.0**100)}


@pytest.mark.parametrize("is_traced", [False, thorough(True)])
@pytest.mark.parametrize("name", ["infinite", thorough("huge"), thorough("tiny")])
def test_an_extreme_scale_gives_the_results_of_jax(name, is_traced, emulated, always_merged):
    scale, down, up = EXTREMES[name]
    rng, layer = np.random.default_rng(0), lambda *args: lora(*args[:4], args[4] if is_traced else scale)
    a, b = (integers(rng, *shape) * BF16(factor) for shape, factor in (((128, 16), down), ((16, 64), up)))
    args = np.eye(48, 128, dtype=BF16), np.zeros((128, 64), BF16), a, b, BF16(scale)
    assert_same(jax.jit(jc.fuse(layer))(*args), on_cpu(layer, *args))
    assert emulated


def test_a_float32_sum_of_exact_operands_keeps_its_precision(emulated, always_merged):
    def embedded(tokens, w, a, b):
        return wide_dot(tokens, w) + 0.3 * wide_dot(tokens @ a, b)

    assert merged_count(embedded, jc.fuse(embedded), np.eye(48, 128, dtype=BF16), *drawn(weights(128, 64))) == 0


@pytest.mark.thorough
def test_a_term_for_each_row_is_not_taken_for_a_bias(emulated, always_merged):
    rng = np.random.default_rng(0)
    arrays = [integers(rng, *shape) for shape in ((64, 128), (128, 64), (64, 8), (8, 64), (64, 1, 1))]
    function = lambda x, w, t, b, c: (
        (wide_dot(x, w)[..., None] + c).reshape(64, 4, 16) + wide_dot(t, b).reshape(64, 4, 16)
    )
    assert_same(jax.jit(jc.fuse(function))(*arrays), on_cpu(function, *arrays))


def loss(params, x, target):
    return jnp.sum(nn.gelu(lora(x, *params, scale=1.5)) * target)


def gated_loss(params, x, target):
    return jnp.sum(nn.silu(lora(x, *params[0])) * lora(x, *params[1]) * target)


def gradients(function, inside):
    plain = jax.grad(function, (0, 1))
    return plain, jax.grad(jc.fuse(function), (0, 1)) if inside else jc.fuse(plain)


@pytest.mark.thorough
@pytest.mark.parametrize("inside", [True, False], ids=["inside", "outside"])
def test_both_passes_are_merged_on_either_side_of_grad(inside, on_kernels, always_merged):
    args = drawn((weights(136, 200, 8), spec(2, 100, 136), spec(2, 100, 200)))
    assert merged_count(*gradients(loss, inside), *args) == 2


def test_the_estimate_merges_both_passes_of_a_large_layer():
    operations = plan_of(jax.grad(jc.fuse(loss), (0, 1)), LARGE[1:], LARGE[0], spec(8192, 3072))
    assert [each.phase for each in sums_in(operations)] == ["forward", "backward"]


@pytest.mark.thorough
@pytest.mark.parametrize("inside", [True, False])
def test_each_half_of_a_gate_is_merged(inside, emulated, always_merged):
    args = drawn(([weights(128, 192, 8)] * 2, spec(2, 24, 128), spec(2, 24, 192)))
    assert merged_count(*gradients(gated_loss, inside), *args) >= 3  # Equal kernels are lowered once.
    assert len(sums_in(plan_of(gradients(gated_loss, inside)[1], *args))) == 4


@pytest.mark.thorough
def test_layers_in_a_loop_and_under_vmap_are_merged(emulated, always_merged):
    def layers(x, *stacked):
        layer = jax.checkpoint(lambda h, params: (h + jax.vmap(lambda row: lora(row, *params, scale=0.1))(h), None))
        return lax.scan(layer, x, stacked)[0]

    x, *params = drawn((spec(2, 24, 128), *weights(128, 128)))
    assert merged_count(layers, jc.fuse(layers), x, *(np.stack([each, each[::-1]]) for each in params)) == 1


def test_flax_lora_linear_is_merged():
    options = {"lora_rank": 16, "dtype": BF16, "lora_dtype": BF16}
    graph, state = nnx.split(nnx.eval_shape(lambda: nnx.LoRALinear(1024, 3072, **options, rngs=nnx.Rngs(0))))
    (found,) = sums_in(plan_of(jc.fuse(lambda state, x: nnx.merge(graph, state)(x)), state, spec(8, 1024, 1024)))
    assert found.path == "cutlass" and found.epilogue == ("bias",)


def test_explain_counts_each_product_once():
    down, total = plan_of(jc.fuse(lora), *LARGE)
    assert total.description == (
        "bfloat16[8192,1024] @ bfloat16[1024,3072] + bfloat16[8192,16] @ bfloat16[16,3072] -> bfloat16[8192,3072]"
    )
    assert total.path == "cutlass" and "k=1024+16" in str(total) and not total.copies
    assert (down.flops, total.flops) == (2 * 8192 * 1024 * 16, 2 * 8192 * 3072 * (1024 + 16))


def test_explain_names_the_copy_of_a_second_operand():
    function = jc.fuse(lambda x, w, a, b: lora(x, w, a, b.T))
    (total,) = sums_in(plan_of(function, *LARGE[:3], spec(3072, 16)))
    assert len(total.copies) == 1 and "must lie as the first's do" in total.copies[0]


def outcomes(function, *args, arch="sm90"):
    found = jc.explain(function, *args, arch=arch).operations
    return Counter((x.description, x.path, x.config, x.epilogue, x.flops) for x in found)


@pytest.mark.parametrize("cause", ["sm80", "invariance", "no gain", "mesh", thorough("sm100")])
def test_the_plan_is_otherwise_as_if_no_sum_were_known(cause, monkeypatch):
    arch, shapes = cause if cause.startswith("sm") else "sm90", LARGE
    if cause == "invariance":
        monkeypatch.setenv("JAX_CUTLASS_BATCH_INVARIANT", "1")
    elif cause == "no gain":
        shapes = spec(256, 256), *weights(256, 256)
    elif cause == "mesh":
        mesh = jax.make_mesh((2,), ("rows",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
        rows = jax.NamedSharding(mesh, PartitionSpec("rows"))
        shapes = jax.ShapeDtypeStruct(LARGE[0].shape, BF16, sharding=rows), *LARGE[1:]
    found = outcomes(jc.fuse(lambda *args: nn.gelu(lora(*args))), *shapes, arch=arch)
    monkeypatch.setattr(sums, "with_alternatives", lambda program, grouper: program)
    assert found == outcomes(jc.fuse(lambda *args: nn.gelu(lora(*args))), *shapes, arch=arch) and len(found) == 3


@pytest.mark.thorough
def test_it_runs_without_a_gpu():
    args = drawn(([weights(128, 192, 8)] * 2, spec(2, 24, 128), spec(2, 24, 192)))
    assert merged_count(gated_loss, jc.fuse(gated_loss), *args) == 0
