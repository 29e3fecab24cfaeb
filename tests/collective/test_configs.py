"""Names, tables, and what is refused before any compile."""

import functools
import re
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from quantized_support import E2M1, E4M3, exact_array
from support import BF16, F16, F32, command, lower_for_cuda, spec

import jax_cutlass as jc
from jax_cutlass.plan.arch import ARCHITECTURES
from jax_cutlass.runtime import compiler, environment, nvcc, toolchain

SM90, SM80 = jc.Config(collective="sm90"), jc.Config(collective="sm80", schedule="multistage")
SM100 = jc.Config(collective="sm100", schedule="1sm")


@pytest.fixture(autouse=True)
def no_compiling(monkeypatch):
    monkeypatch.setattr(nvcc, "compile_library", lambda *_: pytest.fail("nvcc was asked"))


@pytest.mark.parametrize("capability", ARCHITECTURES)
@pytest.mark.parametrize("dtype", [BF16, F16, F32, E4M3])
def test_each_architecture_has_a_table_whose_names_parse(capability, dtype):
    found = jc.configs(f"sm{capability}", dtype, family="collective")
    assert bool(found) == (dtype != E4M3 or capability >= 89)
    assert all(config.family == "collective" and jc.Config.parse(config.name) == config for config in found)
    assert all(config.family != "collective" for config in jc.configs(f"sm{capability}", dtype))


def test_blackwells_tables_cover_their_tiles_and_clusters():
    found = [x for x in jc.configs("sm100", family="collective") if x.collective == "sm100"]
    assert {(x.schedule, x.tile_m) for x in found} == {("1sm", 64), ("1sm", 128), ("2sm", 128), ("2sm", 256)}
    assert max((x.cluster_m, x.cluster_n) for x in found) == (4, 4)
    found = jc.configs("sm120", E2M1, family="collective", block_scaled=True)
    assert found and all((x.collective, x.cluster_m, x.cluster_n) == ("sm120", 1, 1) for x in found)
    assert not jc.configs("sm90", E2M1, family="collective", block_scaled=True)


@pytest.mark.parametrize(
    "name, fields",
    [
        (
            "cutlass3x_sm90_tensorop_gemm_bf16_bf16_f32_void_bf16_128x256x64_2x1x1_0_tnn_align8_stream_k_"
            "warpspecialized_cooperative_epi_tma",
            {"collective": "sm90", "tile_n": 256, "cluster_m": 2, "stream_k": True},
        ),
        (
            "cutlass3x_sm90_tensorop_s64x128x32gemm_e4m3_e4m3_f32_f16_f16_64x128x128_1x2x1_0_tnn_align16_"
            "warpspecialized_pingpong_fp8_fastaccum_epi_nosmem",
            {"collective": "sm90", "schedule": "pingpong", "tile_m": 64, "tile_k": 128, "cluster_n": 2}
            | {"alignment": 16, "epilogue_schedule": "nosmem"},
        ),
        (
            "cutlass3x_sm100_bstensorop_gemm_ue4m3xe2m1_ue4m3xe2m1_f32_void_bf16_256x128x256_2x1x1_0_tnt_align32_"
            "o_vs16_2sm_epi_tma",
            {"collective": "sm100", "schedule": "2sm", "tile_m": 256, "tile_k": 256, "cluster_m": 2, "alignment": 32},
        ),
        (
            "cutlass_tensorop_bf16_s16816gemm_bf16_256x128_64x3_tn_align8",
            {"collective": "sm80", "schedule": "multistage", "tile_m": 256, "tile_k": 64},
        ),
    ],
)
def test_the_profilers_names_parse(name, fields):
    assert jc.Config.parse(name) == jc.Config(**fields)


def test_names_keep_what_the_profilers_lack():
    for config in (replace(SM90, raster="n", band=2, stages=3), replace(SM80, warp_m=32, stream_k=True)):
        assert jc.Config.parse(config.name) == config


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"collective": "sm75"}, "collective='sm75' is not allowed: use 'sm80' or 'sm90' or 'sm100' or 'sm120'"),
        ({"tile_k": 64}, "tile_k=64 is not allowed with schedule='cooperative'"),
        ({"collective": "sm100"}, "schedule='cooperative' is not allowed with collective='sm100': use '1sm' or '2sm'"),
        ({"collective": "sm100", "schedule": "2sm"}, "cluster_m=1 is not allowed with schedule='2sm': use 2 or 4"),
        ({"collective": "sm100", "schedule": "1sm", "tile_m": 256}, "tile_m=256 is not allowed with schedule='1sm'"),
        ({"collective": "sm120", "cluster_m": 2}, "cluster_m=2 is not allowed with collective='sm120': use 1"),
        ({"collective": "sm90", "tile_m": 64}, "tile_m=64 is not allowed with schedule='cooperative': use 128 or 256"),
        ({"collective": "sm90", "schedule": "pingpong", "stream_k": True}, "stream_k=True is not allowed"),
        ({"collective": "sm90", "schedule": "cpasync_cooperative", "stream_k": True}, "stream_k=True is not allowed"),
        ({"collective": "sm90", "tile_m": 256, "tile_n": 256}, "needs 256 registers a thread"),
        ({"collective": "sm90", "cluster_m": 4, "cluster_n": 4}, "the limit on sm90 is 8"),
        ({"collective": "sm90", "split_k": 2}, "split_k=2 is not allowed with collective='sm90'"),
        ({"collective": "sm90", "tile_m": "128"}, "tile_m='128' is not allowed"),
        ({"collective": "sm80", "schedule": "multistage", "tile_m": 256, "tile_n": 256}, "between 16 warps"),
    ],
)
def test_illegal_fields_are_refused(fields, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        jc.Config(**fields)


@pytest.mark.parametrize(
    "arch, config, dtype, options, message",
    [
        ("sm90", SM100, BF16, {}, "is for sm100, and this GPU runs those for sm90 and sm80"),
        ("sm90", SM90, F32, {}, "has alignment=8: for float32 use 4"),
        ("sm90", replace(SM90, alignment=16), E4M3, {}, "has tile_k=64: for float8_e4m3fn use 128"),
        ("sm90", replace(SM90, tile_n=256, alignment=16, tile_k=128), E4M3, {}, "no registers to promote"),
        ("sm90", replace(SM90, tile_n=256, stages=5), BF16, {}, "227 KiB of shared memory: use stages=4 or fewer"),
        ("sm90", SM90, jnp.int8, {}, "not int8"),
        ("sm90", SM90, F32, {"precision": "highest"}, "not float32 at full precision"),
        ("sm86", replace(SM80, tile_n=256, tile_k=64), BF16, {}, "99 KiB of shared memory: use a smaller tile"),
        ("sm100", replace(SM100, epilogue_schedule="nosmem", stages=7), BF16, {}, "use stages=6 or fewer"),
        ("sm90", replace(SM90, alignment=4, tile_k=128), F32, {}, "has tile_k=128: for float32 use 32 or 64"),
        ("sm120", jc.Config(collective="sm120"), BF16, {}, "use collective='sm80'"),
        ("sm120", jc.Config(collective="sm120", stages=4), E4M3, {}, "99 KiB of shared memory: use stages=2"),
    ],
)
def test_illegal_combinations_are_refused(arch, config, dtype, options, message, monkeypatch):
    monkeypatch.setenv("JAX_CUTLASS_ARCH", arch)
    with pytest.raises(ValueError, match=re.escape(message)):
        lower_for_cuda(functools.partial(jc.gemm, config=config, **options), *[spec(64, 64, dtype=dtype)] * 2)


def test_other_operations_are_refused(sm90):
    x, weight = spec(64, 64), exact_array(np.random.default_rng(0), (64, 64), jnp.int4, (32, 1))
    cases = [
        (jc.ragged_dot, (x, spec(2, 64, 64), spec(2, dtype=jnp.int32)), "runs only dense products"),
        (jc.conv, (spec(1, 8, 8, 64), spec(3, 3, 64, 64)), "runs only dense products"),
        (jc.grouped_gemm, ([(x, x), (x, x)],), "runs only dense products"),
        (jc.gemm, (x, weight), "decodes no weights"),
        (jc.gemm, [spec(65536, 8, 8)] * 2, "takes a batch of 65535 at most, and this one is 65536"),
        (jc.gemm, (spec(2**23, 8), spec(8, 8)), "takes 65535 clusters of tiles along an axis at most"),
    ]
    for operation, arguments, message in cases:
        with pytest.raises(ValueError, match=message):
            lower_for_cuda(functools.partial(operation, config=SM80), *arguments)


def test_list_shows_them_for_their_own_pattern():
    assert "cutlass3x" not in command("list --arch sm100 --csv").output
    assert "256x256x64_4x4x1_0_align8_2sm_epi_tma" in command("list cutlass --arch sm100 --csv").output


@pytest.mark.parametrize(
    "release, message",
    [
        (None, "nvcc 13, which was not found.*`collective13` extra"),
        ("11.5", "nvcc is release 11.5. Install the `collective13` extra"),
        ("13.1", r"g\+\+.* not found.*apt install g\+\+"),
    ],
)
def test_a_missing_compiler_is_named_with_what_to_install(release, message, sm90, tmp_path, monkeypatch):
    if release:
        (tmp_path / "nvcc").write_text(f"#!/bin/sh\necho release {release}")
        (tmp_path / "nvcc").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("NVCC_CCBIN", raising=False)
    monkeypatch.setattr(environment, "toolkits", lambda: [tmp_path])
    monkeypatch.setattr(toolchain, "wheel_roots", lambda: [])
    monkeypatch.setattr(compiler, "_hash_headers", lambda *_: "")
    monkeypatch.setattr(nvcc, "folders", tuple)
    with pytest.raises(toolchain.ToolchainError, match=message):
        lower_for_cuda(functools.partial(jc.gemm, config=replace(SM90, stages=2)), spec(8, 8), spec(8, 8))
