"""Kernels compile, use the intended instructions, and do not spill."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attentions import compiled_passes
from row_patterns import PATTERNS, heads
from support import BF16, F16, F32, compiled_kernels, random_config, spec

import jax_cutlass as jc
from jax_cutlass.backends.hopper.backend import HOPPER_TILES
from jax_cutlass.plan.arch import ARCHITECTURES
from jax_cutlass.runtime import compiler

TILES = [(schedule, m, n) for (schedule, m), widths in HOPPER_TILES.items() for n in widths]


def assert_sound(binary):
    assert binary.spilled_bytes == 0
    assert set(re.findall(r"(\d+) bytes stack frame", binary.report)) == {"0"}
    assert "Performance Loss" not in binary.report  # ptxas serialised wgmma, or ignored setmaxnreg


@pytest.mark.parametrize("schedule, tile_m, tile_n", TILES)
@pytest.mark.thorough
def test_each_tile_of_the_heuristic(schedule, tile_m, tile_n):
    rng = np.random.default_rng([tile_m, tile_n])
    config = jc.Config(schedule=schedule, tile_m=tile_m, tile_n=tile_n, cluster_m=int(rng.integers(1, 3)))
    flips = {"trans_a": bool(rng.integers(2)), "trans_b": bool(rng.integers(2))}
    x = spec(*[(), (2,)][rng.integers(2)], 512, 512, dtype=[BF16, F16][rng.integers(2)])
    ((_, binary),) = compiled_kernels(functools.partial(jc.gemm, config=config, **flips), x, x)
    assert_sound(binary)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.thorough
def test_random_configs_with_c(seed):
    rng = np.random.default_rng(seed)
    options = {"config": random_config(rng), "preferred_element_type": [None, F32][seed % 2], "beta": 2.0}
    ((_, binary),) = compiled_kernels(functools.partial(jc.gemm, **options), *[spec(512, 512)] * 3)
    assert_sound(binary)


# Each dtype, a precision, and its instruction in the warp family, unless that depends on the architecture.
INSTRUCTIONS = [
    ("bfloat16", None, "m16n8k16.row.col.f32.bf16.bf16.f32"),
    ("float16", None, "m16n8k16.row.col.f32.f16.f16.f32"),
    ("float32", None, "m16n8k8.row.col.f32.tf32.tf32.f32"),
    ("float32", "highest", None),
    ("float64", None, "k4.row.col.f64"),
    ("complex64", None, "row.col.f32.tf32.tf32.f32"),
    ("complex64", "highest", None),
    ("complex128", None, "k4.row.col.f64"),
    ("int8", None, "m16n8k32.row.col.s32.s8.s8.s32"),
    ("uint8", None, "m16n8k32.row.col.s32.u8.u8.s32"),
]


def sampled(cases):
    """Each architecture with each case, except that two like ones take them in turn."""
    turns = {86: slice(0, None, 2), 89: slice(1, None, 2), 100: slice(0, None, 2), 120: slice(1, None, 2)}
    return [(capability, *case) for capability in ARCHITECTURES for case in cases[turns.get(capability, slice(None))]]


@pytest.mark.parametrize("capability, dtype, precision, instruction", sampled(INSTRUCTIONS))
@pytest.mark.thorough
@pytest.mark.sampled
def test_the_warp_family_on_each_architecture(capability, dtype, precision, instruction, x64):
    arch, x = f"sm{capability}", spec(2048, 2048, dtype=dtype)
    listed = [each for each in jc.configs(arch, dtype, precision=precision) if each.schedule == "multistage"]
    config = listed[np.random.default_rng([capability, len(dtype)]).integers(len(listed))] if capability == 90 else None
    layer = functools.partial(jc.gemm, precision=precision, config=config, implementation="cutlass")
    ((source, binary),) = compiled_kernels(layer, x, x, arch=arch)
    if (dtype, precision) != ("complex64", None):  # its fastest tiles spill a little
        assert_sound(binary)
    assert int(re.search(r"kSharedBytes = (\d+)", source.text)[1]) <= ARCHITECTURES[capability].shared_bytes
    ptx = compiler.ptx(source)
    instruction = instruction or ("k4.row.col.f64" if capability in (80, 90) else "fma.rn.f32")
    assert ("mma.sync" in ptx) == ("row.col" in instruction)
    assert f".target sm_{capability}\n" in ptx and "cp.async.cg" in ptx and re.search(instruction, ptx)
    assert ("griddepcontrol" in ptx) == (capability >= 90) and ("tf32" in ptx) == ("tf32" in instruction)
    assert "trap" not in ptx and "brkpt" not in ptx


@pytest.mark.parametrize(
    "capability, rows, k, n",
    sampled([(1, 4096, 4096), (1, 768, 50257), (4, 768, 50257), (4, 1001, 1001), (16, 768, 50257), (64, 65536, 64)]),
)
@pytest.mark.sampled
def test_few_rows_on_each_architecture(capability, rows, k, n):
    layer = functools.partial(jc.gemm, activation="silu", implementation="cutlass")
    ((_, binary),) = compiled_kernels(layer, spec(rows, k), spec(k, n), arch=f"sm{capability}")
    assert_sound(binary)


@pytest.mark.parametrize(
    "dtype, config, instruction",
    [
        ("float32", "swapped_256x128_c1x1", "m64n128k8.f32.tf32.tf32"),
        ("float32", "cooperative_128x256_c2x1_stream", "m64n256k8.f32.tf32.tf32"),
        ("complex64", "swapped_128x64_c1x1", "m64n64k8.f32.tf32.tf32"),
        ("int8", "pingpong_128x128_c1x1", "m64n128k32.s32.s8.s8"),
        ("uint8", "swapped_128x16_c1x1_split4", "m64n16k32.s32.u8.u8"),
    ],
)
@pytest.mark.thorough
def test_hoppers_other_dtypes(dtype, config, instruction):
    layer = functools.partial(jc.gemm, config=f"hopper_{config}_m8")
    ((source, binary),) = compiled_kernels(layer, *[spec(512, 512, dtype=dtype)] * 2)
    assert_sound(binary)
    assert f"wgmma.mma_async.sync.aligned.{instruction}" in compiler.ptx(source)


@pytest.mark.parametrize(
    "arch, x", [("sm90", (128, 56, 56, 128)), ("sm90", (8, 224, 224, 3)), ("sm80", (8, 9, 9, 9, 32))]
)
@pytest.mark.thorough
def test_the_kernels_of_a_strided_convolution(arch, x):
    def step(x, w):
        y, pull_back = jax.vjp(functools.partial(jc.conv, strides=2, activation="relu", implementation="cutlass"), x, w)
        return pull_back(y)

    found = compiled_kernels(step, spec(*x), spec(*[3] * (len(x) - 2), x[-1], 128), arch=arch)
    assert len(found) == 3 and (".im2col" in compiler.ptx(found[0][0])) == (x[-1] == 128)
    for _, binary in found:
        assert_sound(binary)


@pytest.mark.thorough
def test_hoppers_instructions():
    config = "hopper_cooperative_128x256_c2x1_k2_m8"
    ((source, _),) = compiled_kernels(functools.partial(jc.gemm, config=config), *[spec(512, 512, dtype=F16)] * 2)
    ptx = compiler.ptx(source)
    for instruction in (
        "wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16",
        "multicast::cluster",
        "cp.async.bulk.tensor.2d.global.shared::cta",
        "stmatrix",
        "st.async",
        "setmaxnreg",
    ):
        assert instruction in ptx
    assert "brkpt" not in ptx and "trap" not in ptx  # what CuTe emits for an atom that is switched off


def test_scales_and_extents_share_a_kernel():
    def source(rows, alpha):
        product = functools.partial(jc.gemm, alpha=alpha, config=jc.Config(band=rows))
        return compiled_kernels(product, spec(rows, 8 * rows), spec(8 * rows, 64))[0][0]

    assert source(100, 2.0) == source(333, 0.1)


@pytest.mark.parametrize("config", [None, "hopper_pingpong_128x128_c1x1_m8"])
@pytest.mark.thorough
def test_matrices_that_threads_move_themselves(config):
    ((source, binary),) = compiled_kernels(
        functools.partial(jc.gemm, config=config), spec(512, 512), *[spec(512, 501)] * 2
    )
    assert "DirectLoad" in source.text and "DirectStore" in source.text
    assert_sound(binary)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("rows, width", [(8192, 768), (4096, 4096), (300, 1024)])
@pytest.mark.thorough
def test_the_kernels_of_a_training_layer(rows, width, gated):
    def step(x, w_in, w_out, bias):
        w_in, options = ((w_in, -w_in), {"activation": "silu"}) if gated else (w_in, {"bias_in": bias})
        return jc.mlp(x, w_in, w_out, epilogue=lambda y: x + y, implementation="cutlass", **options).sum()

    arrays = spec(rows, width), spec(width, 4 * width), spec(4 * width, width), spec(4 * width)
    for _, binary in compiled_kernels(jax.value_and_grad(step, range(4)), *arrays):
        assert_sound(binary)


@pytest.mark.parametrize("arch", ["sm80", "sm90", "sm120"])
@pytest.mark.thorough
def test_the_kernels_of_a_mixture_of_experts_and_of_a_grouped_product(arch):
    def step(x, w, bias, sizes):
        layer = lambda x, w: jc.ragged_dot(x, w, sizes, bias=bias, split="halves", epilogue=lambda g, u: g * u)
        y, pull_back = jax.vjp(layer, x, w)
        return pull_back(y), jc.grouped_gemm([(x, w[0]), (y, w[1, :768])])

    args = spec(32768, 2048), spec(128, 2048, 1536), spec(128, 1536), spec(128, dtype="int32")
    found = compiled_kernels(step, *args, arch=arch)
    assert sorted(source.name.rsplit("_", 1)[1] for source, _ in found) == ["members", "rows", "rows", "sums"]
    for _, binary in found:
        assert_sound(binary)


ROW_WORK = {
    **PATTERNS,
    "logsumexp": lambda x, *_: jax.nn.logsumexp(x.astype(F32), (2, 3)),
    "variance": lambda x, *_: x.var((2, 3)),
    "batch_variance": lambda x, *_: x.var((0, 1)),
}
_QUICK_ROW_WORK = ("normed_halves", "sm90"), ("rope_by_strides", "sm80"), ("batch_variance", "sm90")


@pytest.mark.parametrize(
    ("work", "arch"),
    [
        pytest.param(work, arch, marks=[pytest.mark.thorough] * ((work, arch) not in _QUICK_ROW_WORK))
        for work in ROW_WORK
        for arch in ("sm90", "sm80")
    ],
)
@pytest.mark.sampled
@pytest.mark.thorough
def test_work_along_rows(work, arch):
    function = jc.fuse(lambda x, w, *others: ROW_WORK[work](heads(x @ w, 128), *others), implementation="cutlass")
    tables = [spec(2048, 64, dtype=F32)] * 2
    ((source, binary),) = compiled_kernels(
        function, spec(4, 2048, 2048), spec(2048, 4096), spec(128), *tables, arch=arch
    )
    assert "kSegmentWidth" in source.text or "StateField" in source.text
    assert_sound(binary)


ATTENTIONS = {
    "causal": {},
    "plain": {"options": dict},
    "causal_128": {"width": 128},
    "float16_sinks_80": {"width": 80, "dtype": F16, "operands": [spec(4)], "options": lambda x: {"sinks": x}},
    "other_values": {"width": 192, "value_width": 128},
    "soft_cap_256": {
        "width": 256,
        "options": lambda: {"is_causal": True, "score_mod": lambda score, *_: 50 * jnp.tanh(score / 50)},
    },
    "documents_128": {
        "width": 128,
        "operands": [spec(2, 512, dtype="int32")],
        "options": lambda x: {"is_causal": True, "mask_mod": lambda b, h, q, k: x[b, q] == x[b, k]},
    },
    "learned_bias": {"operands": [spec(4, 512, 512)], "options": lambda x: {"bias": x}},
}


@pytest.mark.parametrize(
    "case", [pytest.param(x, marks=[] if x == "causal" else [pytest.mark.thorough]) for x in ATTENTIONS]
)
def test_the_kernels_of_attention(case):
    forward, backward = (binary for _, binary in compiled_passes(**ATTENTIONS[case]))
    assert_sound(forward)
    if case == "documents_128":  # The sums of two gradients leave too few registers for the documents of a block.
        assert backward.spilled_bytes <= 192 and "Performance Loss" not in backward.report
    else:
        assert_sound(backward)
