"""Kernels compile, use the intended instructions, and do not spill."""

import functools

import jax
import numpy as np
import pytest
from support import BF16, F16, F32, compiled_kernels, random_config, spec

import jax_cutlass as jc
from jax_cutlass.plan import heuristic
from jax_cutlass.runtime import compiler, toolchain

TILES = [(schedule, m, n) for (schedule, m), widths in heuristic._TILES.items() for n in widths]


def assert_sound(binary):
    assert binary.spilled_bytes == 0
    assert " 0 bytes stack frame" in binary.report
    assert "Performance Loss" not in binary.report  # ptxas serialised wgmma, or ignored setmaxnreg


@pytest.mark.parametrize("schedule, tile_m, tile_n", TILES)
def test_each_tile_of_the_heuristic(schedule, tile_m, tile_n):
    rng = np.random.default_rng([tile_m, tile_n])
    config = jc.Config(schedule=schedule, tile_m=tile_m, tile_n=tile_n, cluster_m=int(rng.integers(1, 3)))
    flips = {"trans_a": bool(rng.integers(2)), "trans_b": bool(rng.integers(2))}
    x = spec(*[(), (2,)][rng.integers(2)], 512, 512, dtype=[BF16, F16][rng.integers(2)])
    ((_, binary),) = compiled_kernels(functools.partial(jc.gemm, config=config, **flips), x, x)
    assert_sound(binary)


@pytest.mark.parametrize("seed", range(12))
def test_random_configs_with_c(seed):
    rng = np.random.default_rng(seed)
    options = {"config": random_config(rng), "preferred_element_type": [None, F32][seed % 2], "beta": 2.0}
    ((_, binary),) = compiled_kernels(functools.partial(jc.gemm, **options), *[spec(512, 512)] * 3)
    assert_sound(binary)


def test_the_instructions(monkeypatch):
    config = "hopper_cooperative_128x256_c2x1_k2_m8"
    ((source, _),) = compiled_kernels(functools.partial(jc.gemm, config=config), *[spec(512, 512, dtype=F16)] * 2)
    nvrtc, _ = toolchain.load_nvrtc()
    monkeypatch.setattr(nvrtc, "nvrtcGetCUBINSize", nvrtc.nvrtcGetPTXSize)
    monkeypatch.setattr(nvrtc, "nvrtcGetCUBIN", nvrtc.nvrtcGetPTX)
    ptx = compiler.compile_source(source).cubin.decode()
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
def test_matrices_that_threads_move_themselves(config):
    ((source, binary),) = compiled_kernels(
        functools.partial(jc.gemm, config=config), spec(512, 512), *[spec(512, 501)] * 2
    )
    assert "DirectInput" in source.text and "DirectOutput" in source.text
    assert_sound(binary)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("rows, width", [(8192, 768), (4096, 4096), (300, 1024)])
def test_the_kernels_of_a_training_layer(rows, width, gated):
    def step(x, w_in, w_out, bias):
        w_in, options = ((w_in, -w_in), {"activation": "silu"}) if gated else (w_in, {"bias_in": bias})
        return jc.mlp(x, w_in, w_out, epilogue=lambda y: x + y, implementation="cutlass", **options).sum()

    arrays = spec(rows, width), spec(width, 4 * width), spec(4 * width, width), spec(4 * width)
    for _, binary in compiled_kernels(jax.value_and_grad(step, range(4)), *arrays):
        assert_sound(binary)
