"""The estimate of gain leaves to XLA each kind of product on which a kernel loses, and takes the others."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn
from support import BF16, F32, assert_same, integers, on_cpu, plan_of, spec

import jax_cutlass as jc
from jax_cutlass.fusion import launches, regions, siblings

E4M3 = jnp.float8_e4m3fn
INT4 = jax.eval_shape(lambda w: jc.quantize(w, jnp.int4, block=(128, 1)), spec(8192, 8192))
SMALL_SHAPES = (16, 64), (64, 48), (16, 48)


def cast_weight(x, w, scales):
    return (x @ w.astype(BF16)) * scales


def scores(q, k):
    return nn.softmax(jnp.einsum("btkgh,bskh->btskg", q, k) / 8, 2)


LOSSES = {
    "scores with two heads innermost": (scores, spec(8, 1024, 8, 2, 128), spec(8, 1024, 8, 128)),
    "three columns": (lambda p, r, t: p @ r + t, *(spec(*x, dtype=F32) for x in [(2**22, 3), (3, 3), (3,)])),
    "a widened weight": (lambda x, w: nn.relu(x @ w.astype(BF16)), spec(8, 8192), spec(8192, 28672, dtype="int8")),
    "a narrowed weight": (cast_weight, spec(8, 8192), spec(8192, 28672, dtype=F32), spec(28672)),
    "one row by a small weight whose terms are adjacent": (lambda x, w: x @ w.T, spec(1, 2048), spec(512, 2048)),
    "one row by a small narrowed weight": (cast_weight, spec(1, 4096), spec(4096, 1024, dtype=F32), spec(1024)),
    "widened fp8": (
        lambda x, w, s: (x.astype(BF16) * s) @ (w.astype(BF16) * s) + 1,
        *(spec(8192, 4096, dtype=E4M3), spec(4096, 4096, dtype=E4M3), spec()),
    ),
    "float32 by a quantized weight": (lambda x, w: nn.relu(x @ w), spec(72, 8192, dtype=F32), INT4),
    "a tiny product in a loop": (lambda x: lax.fori_loop(0, 2000, lambda _, h: jnp.tanh(h @ x), x), spec(64, 64)),
    "an argmax of very short sums": (
        lambda x, w: jnp.einsum("abk,kno->anbo", x, w.astype(BF16)).argmax(3),
        *(spec(8, 64, 48), spec(48, 128, 1170, dtype=F32)),
    ),
    "a padded weight with an even width": (jnp.matmul, spec(512, 8192), spec(8192, 8218)),
    "many small products with a residual": (lambda a, b, c: a @ b + c, *(spec(4096, *x) for x in SMALL_SHAPES)),
}
GAINS = {
    "an activation": (lambda x, w, b: nn.gelu(x @ w + b), spec(8192, 768), spec(768, 3072), spec(3072)),
    "a residual": (lambda x, w: x + x @ w, spec(8192, 768), spec(768, 768)),
    "a master weight and many rows": (cast_weight, spec(8192, 4096), spec(4096, 4096, dtype=F32), spec(4096)),
    "a scaled int8 weight": (cast_weight, spec(8, 8192), spec(8192, 28672, dtype="int8"), spec(28672)),
    "one row": (jnp.matmul, spec(1, 2048), spec(2048, 2048)),
    "one row by a small weight": (jnp.matmul, spec(1, 2048), spec(2048, 512)),
    "an argmax of long sums": (lambda x, w: (x @ w).argmax(1), spec(6144, 12288), spec(12288, 128)),
    "nearest centres": (
        lambda x, c, n: (n - x @ c.T).argmin(1),
        *(spec(*x, dtype=F32) for x in [(65536, 128), (4096, 128), (4096,)]),
    ),
}


@pytest.mark.parametrize("name", [*LOSSES, *GAINS])
def test_fuse_takes_only_the_gains(name):
    function, *args = (LOSSES | GAINS)[name]
    (operation,) = plan_of(jc.fuse(function), *args)
    assert operation.path == ("cutlass" if name in GAINS else "xla")
    assert name in GAINS or "XLA is estimated to be" in operation.reason


# The estimates of these are close. On an H100 their kernels ran at 0.80 to 0.95 of XLA's speed.
NEAR_LOSSES = {
    "an argmax of short sums": (lambda x, w: (x @ w).argmax(1), spec(4096, 768), spec(768, 4096)),
    "an argmax with many parts": (lambda x, w: (x @ w).argmax(2), spec(12, 41, 768), spec(12, 768, 4096)),
    "few rows by a weight that fills the GPU": (jnp.matmul, spec(24, 1024, dtype=F32), spec(1024, 39680, dtype=F32)),
    "a batch of long sums by vectors": (lambda a, v: a @ v + 1, spec(16, 17, 393216), spec(16, 393216, 1)),
    "an argmax of one step": (lambda x, w: (x @ w).argmax(1), spec(6144, 64), spec(64, 16384)),
    "a batch of short, unaligned sums": (
        lambda x, w, b: nn.gelu(x @ w + b),
        *(spec(16, 637, 51, dtype=F32), spec(16, 51, 512), spec(512, dtype=F32)),
    ),
    "many rows by a narrow, widened weight": (
        lambda x, w, s: (x @ w) * s,
        *(spec(49152, 912, dtype=F32), spec(912, 64), spec(64, dtype=F32)),
    ),
    "stores that long sums make too rare to hide": (
        lambda x, w: nn.softmax(jnp.matmul(x, w, preferred_element_type=F32) / 8),
        *(spec(7702, 2048), spec(2048, 1024)),
    ),
    "a small gate of master weights, whose sums XLA's pass finds in L2": (
        lambda x, u, v: nn.silu(x @ u.astype(BF16)) * (x @ v.astype(BF16)),
        *(spec(3072, 2048), spec(2048, 256, dtype=F32), spec(2048, 256, dtype=F32)),
    ),
    "a matrix by one column": (lambda x, v, b: nn.gelu(x @ v + b), spec(8192, 4096), spec(4096, 1), spec(1)),
}


@pytest.mark.parametrize("name", NEAR_LOSSES)
def test_fuse_leaves_near_losses_to_xla(name):
    function, *args = NEAR_LOSSES[name]
    assert plan_of(jc.fuse(function), *args)[0].path == "xla"


def test_nearest_centres_of_short_16_bit_sums_stay_with_xla():
    """This shape was not timed. With 64 terms, such a kernel ran at 0.84 of XLA's speed."""
    nearest = jc.fuse(lambda x, c, n: (n - x @ c.T).argmin(1))
    assert plan_of(nearest, spec(65536, 128), spec(4096, 128), spec(4096))[0].path == "xla"


def test_each_weight_of_a_gate_pays_for_its_cast():
    gate = jc.fuse(lambda x, u, v: nn.silu(x @ u.astype(BF16)) * (x @ v.astype(BF16)))
    assert plan_of(gate, spec(2048, 2048), *[spec(2048, 256, dtype=F32)] * 2)[0].path == "xla"


def test_an_operation_leaves_only_clear_losses_to_xla():
    assert plan_of(jc.gemm, spec(8, 8192, dtype=F32), INT4)[0].path == "cutlass"
    assert plan_of(jc.gemm, spec(2**22, 3, dtype=F32), spec(3, 3, dtype=F32))[0].path == "xla"
    assert plan_of(jc.gemm, spec(64, 64), spec(64, 64))[0].path == "cutlass"


def test_tokens_of_many_images_are_one_product():
    heads = jc.fuse(lambda x, w, b: (jnp.einsum("btc,chd->bthd", x, w) + b).swapaxes(1, 2), implementation="cutlass")
    assert "m=25216 n=768 k=768 batch=1" in str(plan_of(heads, spec(128, 197, 768), spec(768, 12, 64), spec(12, 64))[0])


@pytest.mark.parametrize("order", [0, 1])
@pytest.mark.thorough
def test_a_merged_layout_is_right_in_each_orientation(order, on_kernels):
    rng = np.random.default_rng(0)
    q, k = integers(rng, 2, 96, 3, 2, 16), integers(rng, 2, 160, 3, 16)
    numbers = (((4,), (3,)), ((0, 2), (0, 2))), (((3,), (4,)), ((0, 2), (0, 2)))
    axes = (0, 2, 4, 1, 3), (0, 3, 2, 1, 4)
    product = lambda q, k: lax.dot_general(*(q, k)[:: -1 if order else 1], numbers[order]).transpose(axes[order]) / 2
    fused = jc.fuse(product, implementation="cutlass")
    assert "m=192 n=160 k=16 batch=6" in str(plan_of(fused, q, k)[0])
    assert_same(jax.jit(fused)(q, k), on_cpu(product, q, k))


def test_a_product_that_xla_would_hold_inside_its_merged_siblings_gets_a_kernel(monkeypatch):
    monkeypatch.setattr(launches, "_gains", lambda merged, apart: False)

    def loss(weights, x):
        q, k, v = (x @ w for w in weights[:3])
        q *= lax.rsqrt(jnp.square(q).mean(-1, keepdims=True))
        return jnp.square(jnp.sort(k, 0) * jnp.sort(v, 0) + q @ weights[3]).mean(dtype=F32)

    def paths(function):
        weights = spec(1024, 2048), spec(1024, 1024), spec(1024, 1024), spec(2048, 1024)
        return [each.path for each in jc.explain(jc.fuse(function), weights, spec(8192, 1024), arch="sm90").operations]

    assert paths(loss)[:3] == ["xla", "xla", "xla"]
    assert paths(jax.grad(loss))[:3] == ["cutlass", "xla", "xla"]


def test_a_small_weight_gradient_of_many_rows_gets_a_kernel():
    def path(rows, width):
        (operation,) = plan_of(jc.fuse(lambda x, y: x.T @ y), spec(rows, width), spec(rows, width))
        return operation.path

    assert [path(8192, 768), path(1024, 768)] == ["cutlass", "xla"]


def path_of(function, *shapes):
    (operation,) = plan_of(jc.fuse(function), *shapes)
    return operation.path


def test_a_product_gets_a_kernel_where_xla_would_transpose_its_operands():
    weights = spec(8, 12, 1024, 1024)
    assert path_of(functools.partial(jnp.einsum, "bhts,bshd->bhtd"), weights, spec(8, 1024, 12, 64)) == "cutlass"
    assert path_of(functools.partial(jnp.einsum, "bhts,bhsd->bhtd"), weights, spec(8, 12, 1024, 64)) == "xla"


@pytest.mark.parametrize(("mask", "path"), [((8, 1, 1024, 1024), "cutlass"), ((8, 1, 1, 1024), "xla")])
def test_scores_get_a_kernel_for_a_mask_that_the_heads_share(mask, path):
    attention = lambda q, k, mask: nn.softmax(jnp.where(mask, q @ k.mT, -1e9))
    assert path_of(attention, spec(8, 12, 1024, 64), spec(8, 12, 1024, 64), spec(*mask, dtype="bool")) == path


def test_scores_with_unaligned_rows_stay_with_xla():
    attention = lambda q, k, mask: nn.softmax(jnp.where(mask, jnp.einsum("bthd,bshd->bhts", q, k), -1e9))
    assert path_of(attention, *[spec(32, 197, 12, 64)] * 2, spec(32, 1, 197, 197, dtype="bool")) == "xla"


@pytest.mark.parametrize("bias", [False, True])
def test_siblings_of_a_few_rows_stay_with_xla_which_merges_them(bias):
    def paths(rows, *widths):
        project = jc.fuse(lambda x, layers: [x @ w + b if bias else x @ w for w, b in layers])
        plan = jc.explain(project, spec(rows, 4096), [(spec(4096, n), spec(n)) for n in widths], arch="sm90")
        return {each.path for each in plan.operations}

    assert paths(16, 1024, 1024, 1024) == {"xla"}
    assert paths(16, 1024) == paths(1, 1024, 1024, 1024) == {"cutlass"}


def test_a_gram_matrix_is_not_its_own_sibling(monkeypatch):
    def loss(x, w):
        gram = jnp.einsum("ik,jk->ij", x, x)
        return jnp.square(gram * lax.rsqrt(jnp.square(gram).mean(-1, keepdims=True)) @ w).mean(dtype=F32)

    held, find = [], siblings.held_siblings
    monkeypatch.setattr(regions, "held_siblings", lambda *args: held.extend(found := find(*args)) or found)
    jc.explain(jc.fuse(jax.grad(loss)), spec(2048, 1024), spec(2048, 1024), arch="sm90")
    assert not held
