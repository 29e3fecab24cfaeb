"""Ragged and grouped products on each schedule, against NumPy. Whole numbers make the results exact."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from groups import CONFIGS, HAZARDS, SUM_CONFIGS, SUMMED, group_ids, random_sizes, rows_by_groups, sums_by_groups
from support import BF16, F16, F32, assert_same, integers, random_config, wide

import jax_cutlass as jc
from jax_cutlass.runtime import ffi

ragged_dot = functools.partial(jc.ragged_dot, implementation="cutlass")
ragged_sum = functools.partial(jc.ragged_dot_general, ragged_dot_dimension_numbers=SUMMED, implementation="cutlass")


def size_patterns(rng):
    """For 700 rows: the hazards, and each choice of empty groups."""
    for kept in itertools.product((0, 1), repeat=6):
        yield np.int32(rng.integers(1, 150, 6) * kept)
    yield from map(np.int32, HAZARDS)


def with_nan(array, sizes):
    """In the rows of no group."""
    return np.where((group_ids(sizes, len(array)) < len(sizes))[:, None], array, np.nan).astype(array.dtype)


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.thorough
def test_one_compiled_function_takes_any_sizes_of_rows(config, on_kernels):
    rng = np.random.default_rng(0)
    x, w = integers(rng, 700, 136), integers(rng, 6, 136, 328)
    compiled = jax.jit(functools.partial(jc.ragged_dot, config=config)).lower(x, w, np.zeros(6, np.int32)).compile()
    for sizes in list(size_patterns(rng))[0 if on_kernels else -10 :]:
        assert_same(compiled(with_nan(x, sizes), w, sizes), rows_by_groups(x, w, sizes))


@pytest.mark.parametrize("config", SUM_CONFIGS)
def test_one_compiled_function_takes_any_sizes_of_sums(config, on_kernels):
    rng = np.random.default_rng(0)
    x, y = integers(rng, 700, 200), integers(rng, 700, 328)
    compiled = jax.jit(functools.partial(ragged_sum, config=config)).lower(x, y, np.zeros(6, np.int32)).compile()
    for sizes in list(size_patterns(rng))[0 if on_kernels else -10 :]:
        assert_same(compiled(with_nan(x, sizes), with_nan(y, sizes), sizes), sums_by_groups(x, y, sizes))


@pytest.mark.parametrize("sizes", HAZARDS, ids=str)
def test_xla_reads_sizes_as_kernels_do(sizes):
    rng, sizes = np.random.default_rng(0), np.int32(sizes)
    x, w = integers(rng, 700, 16), integers(rng, 6, 16, 8)
    assert_same(ragged_dot(x, w, sizes, implementation="xla"), rows_by_groups(x, w, sizes))
    assert_same(ragged_sum(x, x, sizes, implementation="xla"), sums_by_groups(x, x, sizes))


@pytest.mark.gpu
@pytest.mark.parametrize("config", SUM_CONFIGS[::4])
def test_an_exported_function_replays_in_a_cuda_graph_with_new_sizes(config, poisoned):
    def products(x, w, sizes):
        pairs = [(x[: 8 + index], w[index % 6]) for index in range(64)]
        return (
            ragged_dot(x, w, sizes, config=config),
            ragged_sum(x, x, sizes, config=config),
            jc.grouped_gemm(pairs, config=config),
        )

    rng, checks = np.random.default_rng(0), [jax.export.DisabledSafetyCheck.custom_call(ffi.TARGET)]
    x, w = integers(rng, 700, 72), integers(rng, 6, 72, 40)
    stored = jax.export.export(jax.jit(products), disabled_checks=checks)(x, w, np.zeros(6, np.int32)).serialize()
    options = {"xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL", "xla_gpu_graph_min_graph_size": 1}
    replay, kept = jax.jit(jax.export.deserialize(stored).call, compiler_options=options), []
    for sizes in map(np.int32, HAZARDS):
        x = integers(rng, 700, 72)
        kept.append(replay(x, w, sizes))  # kept, so that each replay has new addresses
        assert_same(kept[-1][0], rows_by_groups(x, w, sizes))
        assert_same(kept[-1][1], sums_by_groups(x, x, sizes))
        for index, found in enumerate(kept[-1][2]):
            assert_same(found, wide(x[: 8 + index]) @ wide(w[index % 6]))


@pytest.mark.parametrize("rows", [1, 2, 63, 64, 65, 127, 128, 129])
def test_short_sums_fit_their_windows(rows, on_kernels):
    rng = np.random.default_rng(rows)
    x, y = integers(rng, rows, 72), integers(rng, rows, 40)
    function = jax.jit(functools.partial(ragged_sum, config=SUM_CONFIGS[0]))
    for first in range(0, rows + 1, 1 if on_kernels else 21):
        sizes = np.int32([first, rng.integers(rows - first + 1), rows])
        assert_same(function(x, y, sizes), sums_by_groups(x, y, sizes))


def test_a_nan_stays_in_its_group(on_kernels):
    rng, sizes = np.random.default_rng(0), np.int32([70, 0, 30, 100])
    x, y, w = integers(rng, 200, 64), integers(rng, 200, 64), integers(rng, 4, 64, 64)
    x[70], y[99], w[1], w[2] = np.nan, np.inf, np.nan, np.nan
    assert np.isnan(wide(ragged_dot(y, w, sizes))).any(1).tolist() == [70 <= row < 100 for row in range(200)]
    assert np.isnan(wide(ragged_sum(x, y, sizes))).any((1, 2)).tolist() == [False, False, True, False]


@pytest.mark.parametrize("seed", range(24))
def test_random_shapes_sizes_and_configs(seed, on_kernels):
    rng = np.random.default_rng(seed)
    rows, k, n = (int(np.exp(rng.uniform(0, np.log(most)))) for most in (3000, 400, 900))
    count, summed = int(rng.choice([1, 2, 7, 33, 70 if on_kernels else 3])), seed % 2
    k, n = (k, n) if seed % 3 == 0 else (-(-k // 8) * 8, -(-n // 8) * 8)
    schedules = ("cooperative", "pingpong", "multistage", "swapped")[: 4 - summed]
    config = jc.Config(
        **vars(random_config(rng, schedules=schedules)) | {"cluster_k": 1, "split_k": 1, "stream_k": False}
    )
    x, y = integers(rng, rows, k), integers(rng, *((rows, n) if summed else (count, k, n)))
    function = jax.jit(functools.partial(ragged_sum if summed else ragged_dot, config=config))
    for _ in range(4 if on_kernels else 1):
        sizes = random_sizes(rng, rows, count)
        assert_same(function(x, y, sizes), (sums_by_groups if summed else rows_by_groups)(x, y, sizes))


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1000, 5000])
def test_many_groups_and_many_tiles_for_each_block(count, poisoned):
    rng = np.random.default_rng(count)
    x, w, sizes = integers(rng, 60000, 64), integers(rng, count, 64, 64), random_sizes(rng, 60000, count)
    for config in CONFIGS[:3]:
        assert_same(ragged_dot(x, w, sizes, config=config), rows_by_groups(x, w, sizes))
        assert_same(ragged_sum(x, x, sizes, config=config), sums_by_groups(x, x, sizes))


@pytest.mark.parametrize(
    "dtype, precision, result",
    [
        (F16, None, F16),
        (BF16, None, F32),
        (F32, None, F32),
        (F32, "highest", F32),
        (jnp.int8, None, jnp.int32),
        (jnp.complex64, None, jnp.complex64),
        (jnp.float64, None, jnp.float64),
    ],
)
def test_dtypes(dtype, precision, result, on_kernels, x64):
    rng, sizes = np.random.default_rng(0), np.int64([37, 0, 130, 3])
    x, y, w = (integers(rng, *shape, dtype=dtype) for shape in ((200, 144), (200, 80), (4, 144, 80)))
    options = {"precision": precision, "preferred_element_type": result}
    assert_same(ragged_dot(x, w, sizes, **options), rows_by_groups(x, w, sizes))
    assert_same(ragged_sum(x, y, sizes, **options), sums_by_groups(x, y, sizes))


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("columns", [200, 77])
def test_every_kind_of_port_stops_at_its_group(config, columns, on_kernels):
    rng, sizes = np.random.default_rng(0), np.int32([131, 0, 17, 260, 1])
    x, w, bias = integers(rng, 450, 72), integers(rng, 5, 72, columns), integers(rng, 5, columns)
    router, residual, shift = integers(rng, 450, 1), integers(rng, 450, columns), integers(rng, columns)

    def epilogue(acc):
        y = acc * router + residual + shift
        return y, acc.astype(jnp.int16), y.sum(1), y.max(0)

    sums = rows_by_groups(x, w, sizes) + np.vstack([wide(bias), np.zeros(columns)])[group_ids(sizes, 450)]
    results = jax.jit(lambda: ragged_dot(x, w, sizes, bias=bias, epilogue=epilogue, config=config))()
    for result, wanted in zip(results, epilogue(sums.astype(np.float32)), strict=True):
        assert_same(result, wanted)


@pytest.mark.parametrize("config", [None, "hopper_swapped_256x16_c1x1_m8", "warp_multistage_64x64_w32x64_m8"])
@pytest.mark.parametrize("split", [None, "halves", "interleaved"])
def test_gated_weights(split, config, on_kernels):
    rng, sizes = np.random.default_rng(0), np.int32([131, 0, 17, 260])
    x, w, bias = integers(rng, 450, 72), integers(rng, 4, 72, 400), integers(rng, 4, 400)
    sides = (np.s_[..., ::2], np.s_[..., 1::2]) if split == "interleaved" else (np.s_[..., :200], np.s_[..., 200:])
    sums = rows_by_groups(x, w, sizes) + np.vstack([wide(bias), np.zeros(400)])[group_ids(sizes, 450)]
    w, bias = (each if split else [each[side] for side in sides] for each in (w, bias))
    result = ragged_dot(x, w, sizes, bias=bias, epilogue=lambda gate, up: 2 * gate - up, split=split, config=config)
    assert_same(result, 2 * sums[sides[0]] - sums[sides[1]])


@pytest.mark.parametrize("config", [SUM_CONFIGS[0], SUM_CONFIGS[1], SUM_CONFIGS[-1]])
def test_a_ragged_sum_takes_an_epilogue(config, on_kernels):
    rng, sizes = np.random.default_rng(0), np.int32([131, 0, 17])
    x, y, old = integers(rng, 160, 72), integers(rng, 160, 200), integers(rng, 3, 72, 200, dtype=F32)
    epilogue = lambda acc, other: (acc + old - other, (acc * acc).max((1, 2)))
    results = ragged_sum(x, (y, -y), sizes, epilogue=epilogue, config=config)
    sums = sums_by_groups(x, y, sizes)
    for result, wanted in zip(results, epilogue(sums, -sums), strict=True):
        assert_same(result, wanted)


SHAPES = [(300, 136, 264), (1, 64, 8), (17, 8, 520), (128, 1000, 128), (700, 72, 40)]
UNALIGNED = [(33, 17, 7), (1, 1, 1), (5, 1, 9), (130, 65, 1)]


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("layout", ["nn", "nt", "tn"])
def test_grouped_products(config, layout, on_kernels):
    rng, (trans_a, trans_b) = np.random.default_rng(0), (flip == "t" for flip in layout)
    shapes = SHAPES + UNALIGNED * ((CONFIGS.index(config) + len({*layout})) % 2)
    pairs = [(integers(rng, m, k), integers(rng, k, n)) for m, k, n in shapes]
    stored = [(a.T if trans_a else a, b.T if trans_b else b) for a, b in pairs]
    for result, (a, b) in zip(jc.grouped_gemm(stored, trans_a=trans_a, trans_b=trans_b, config=config), pairs):
        assert_same(result, wide(a) @ wide(b))


@pytest.mark.thorough
def test_more_products_than_one_launch_holds_of_several_dtypes(on_kernels):
    rng, dtypes = np.random.default_rng(0), [BF16] * 66 + [F32, jnp.int8, F32, jnp.complex64]
    shapes = 8 * rng.integers(1, 9, (len(dtypes), 3))
    shapes[3, 0] = shapes[5, 1] = 0
    pairs = [(integers(rng, m, k, dtype=x), integers(rng, k, n, dtype=x)) for (m, k, n), x in zip(shapes, dtypes)]
    pairs += pairs[:2]
    results = jax.jit(functools.partial(jc.grouped_gemm, implementation="cutlass"))(pairs)
    for result, (a, b) in zip(results, pairs, strict=True):
        assert result.dtype == (jnp.int32 if a.dtype == jnp.int8 else a.dtype)
        assert_same(result, wide(a) @ wide(b))
