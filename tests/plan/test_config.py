import dataclasses
import re

import numpy as np
import pytest
from support import random_config, spec

import jax_cutlass as jc
from jax_cutlass import Config
from jax_cutlass.plan.arch import ARCHITECTURES
from jax_cutlass.plan.geometry import geometry
from jax_cutlass.plan.maths import DTYPES, MATHS
from jax_cutlass.plan.problem import Demands
from jax_cutlass.plan.resources import allocate

SCHEDULES = ("cooperative", "pingpong", "swapped", "multistage", "gemv")
SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


def test_names_parse_back_and_legal_configs_fit():
    rng = np.random.default_rng(0)
    for config in (random_config(rng, schedules=SCHEDULES) for _ in range(500)):
        assert Config.parse(config.name) == config
        assert allocate(config, MATHS["bfloat16"], Demands(), ARCHITECTURES[90]).shared_bytes <= 227 * 1024


@pytest.mark.parametrize("capability", SHARED_KIB)
def test_the_configs_of_an_architecture_fit_it_and_span_the_tiles(capability):
    listed = jc.configs(f"sm{capability}")
    for config in listed:
        resources = allocate(config, MATHS["bfloat16"], Demands(), ARCHITECTURES[capability])
        assert resources.shared_bytes <= SHARED_KIB[capability] * 1024
    assert {16, 32, 64, 128, 256} <= {geometry(config).rows for config in listed}
    assert {64, 128, 256} <= {config.tile_n for config in listed}
    assert {config.family for config in listed} == {"warp", "hopper" if capability == 90 else "warp"}
    assert len(set(listed)) == len(listed) and any(x.stream_k for x in listed) and any(x.split_k > 1 for x in listed)
    for dtype in DTYPES:
        found = jc.configs(f"sm{capability}", dtype, precision="highest", gated=True)
        assert bool(found) == (capability >= 89 or "float8" not in dtype)


def test_hopper_has_narrow_tiles_and_every_cluster():
    listed = jc.configs("sm90", family="hopper")
    assert min(config.tile_n for config in listed) == 16
    assert {(config.cluster_m, config.cluster_n) for config in listed} == {(1, 1), (2, 1), (1, 2), (2, 2)}


def test_architectures_differ_in_their_stages_and_an_old_one_has_no_configs():
    def deepest(arch):
        return max(config.stages for config in jc.configs(arch) if (config.tile_m, config.tile_n) == (128, 256))

    assert [deepest(arch) for arch in ("sm86", "sm80", "sm100")] == [2, 3, 4]
    assert jc.configs("sm75") == ()


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"arch": "hopper"}, "arch='hopper' is not an architecture"),
        ({"arch": "sm90", "dtype": "int32"}, "dtype=int32 has no kernels: use one of bfloat16"),
        ({"arch": "sm90", "family": "fast"}, "family='fast' is not allowed"),
        ({"arch": "sm90", "precision": "BF16_BF16_F32_X3"}, "precision=BF16_BF16_F32_X3 is another algorithm"),
    ],
)
def test_bad_arguments_of_configs(arguments, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        jc.configs(**arguments)


@pytest.mark.parametrize(
    "config, arch, dtype, message",
    [
        ("hopper_pingpong_64x64_c1x1_m8", "sm80", "bfloat16", "runs only on sm90"),
        ("hopper_pingpong_64x64_c1x1_m8", "sm90", "complex64", "does not multiply complex64"),
        ("hopper_swapped_128x80_c1x1_m8", "sm90", "complex64", "tile_n=80, and complex64 leaves it registers for 64"),
        ("hopper_swapped_128x64_c1x1_k2_m8", "sm90", "complex64", "cluster_k=2, .*: use split_k or stream_k"),
        ("hopper_swapped_128x64_c1x1_m8", "sm90", "float64", "does not multiply float64"),
        ("warp_gemv_1x32_m8", "sm90", "int8", "does not multiply int8"),
        ("warp_multistage_128x256_w64x64_s3_m8", "sm86", "bfloat16", "has 99 KiB of shared memory: use 2 or fewer"),
        ("warp_multistage_128x128_w64x64_m8", "sm80", "complex64", "needs 256 registers"),
    ],
)
def test_a_config_that_the_gpu_or_the_dtype_cannot_have(config, arch, dtype, message, x64):
    x = spec(256, 256, dtype=dtype)
    with pytest.raises(ValueError, match=f"config='{config}' .*{message}"):
        jc.explain(lambda x: jc.gemm(x, x, config=config), x, arch=arch)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, **options: jc.gemm(x, (x, x), epilogue=lambda gate, up: gate * up, **options),
        lambda x, **options: jc.ragged_dot(x, x.reshape(2, 256, 128), np.int32([100, 156]), **options),
        lambda x, **options: jc.grouped_gemm([(x, x), (x[:8], x)], **options),
        lambda x, **options: jc.conv(x.reshape(4, 256, 64), x.reshape(4, 64, 256), **options),
    ],
)
def test_only_plain_complex_products_have_hopper_configs(function):
    x = spec(256, 256, dtype="complex64")
    with pytest.raises(ValueError, match="complex64 in a gated, ragged or grouped product, or in a convolution"):
        jc.explain(lambda x: function(x, config="hopper_swapped_128x64_c1x1_m8"), x, arch="sm90")


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_a_refusal_names_the_precision_that_causes_it(dtype):
    options = {"config": "hopper_swapped_128x64_c1x1_m8", "precision": "highest"}
    with pytest.raises(ValueError, match=f"does not multiply {dtype} at full precision"):
        jc.explain(lambda x: jc.gemm(x, x, **options), spec(256, 256, dtype=dtype), arch="sm90")


def test_a_config_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Config().tile_m = 256


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"schedule": "fast"}, "schedule='fast' is not allowed: use 'cooperative' or 'pingpong'"),
        ({"tile_m": 32}, "tile_m=32 is not allowed with schedule='cooperative': use 64 or 128 or 192 or 256"),
        ({"tile_n": 100}, "tile_n=100 is not allowed with schedule='cooperative': use 32 or 64"),
        ({"tile_n": 128.0}, "tile_n=128.0 is not allowed"),
        ({"tile_m": 256, "tile_n": 256}, "accumulators, and the limit is 192: use tile_n=192"),
        ({"tile_m": 192, "tile_n": 224}, "the limit is 96: use tile_n=192"),
        ({"tile_n": 256, "stages": 5}, "227 KiB of shared memory: use 4 or fewer"),
        ({"stages": 1}, "stages=1 is not allowed: use an int from 2 to 16"),
        ({"cluster_m": 4}, "cluster_m=4 is not allowed with schedule='cooperative': use 1 or 2"),
        ({"crews": 2}, "crews=2 is not allowed with schedule='cooperative'"),
        ({"schedule": "swapped", "tile_m": 64}, "tile_n=128 is not allowed with a swapped tile_m=64"),
        ({"schedule": "swapped", "crews": 2}, "tile_n=128 is not allowed with crews=2: use 16"),
        ({"schedule": "swapped", "tile_n": 16, "crews": 5}, "crews=5 is not allowed with tile_m=128: use an int"),
        ({"schedule": "swapped", "tile_n": 16, "crews": 3, "stages": 8}, "stages=8 is not allowed with crews=3: use 3"),
        ({"cluster_m": 2, "cluster_k": 5}, "cluster of 10 blocks, and the limit is 8"),
        ({"schedule": "pingpong", "split_k": 2}, "split_k=2 is not allowed with schedule='pingpong'"),
        ({"tile_n": 256, "cluster_k": 6, "stages": 2}, "cluster_k=6 sums in the shared memory of 4 stages"),
        ({"split_k": 2, "stream_k": True}, "each divide the sum over K: use one of them"),
        ({"warp_m": 64}, "warp_m=64 is not allowed with schedule='cooperative': use None"),
        ({"schedule": "multistage", "cluster_m": 2}, "cluster_m=2 is not allowed with schedule='multistage': use 1"),
        ({"schedule": "multistage", "tile_m": 16, "warp_m": 32}, "between 0 warps, and a block has 1 to 8"),
        ({"schedule": "multistage", "tile_m": 256, "tile_n": 256}, "between 16 warps"),
        ({"schedule": "multistage", "warp_m": 128}, "needs 256 registers a thread"),
        ({"band": 0}, "band=0 is not allowed"),
    ],
)  # fmt: skip
def test_an_illegal_config_says_which_limit_it_breaks(fields, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        Config(**fields)


def test_numpy_integers_are_plain_ones():
    assert Config(tile_n=np.int64(64), band=np.uint8(2)) == Config.parse("hopper_cooperative_128x64_c1x1_m2")
