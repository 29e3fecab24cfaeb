"""Convolutions on kernels, in all three directions, against `jax.lax`. Whole numbers make the results exact."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import BF16, F16, F32, assert_close, assert_same, integers, normal, on_cpu, plan_of, random_config, spec
from windows import DIRECTIONS, Case, random_case

import jax_cutlass as jc
from jax_cutlass.backends.backend import backend_of
from jax_cutlass.plan.maths import MATHS
from jax_cutlass.tuning import direct
from jax_cutlass.variants.conv import to_gemm
from jax_cutlass.variants.conv.variant import Conv


def operands(rng, case, direction, dtype=BF16):
    return [integers(rng, *shape, dtype=dtype) for shape in case.shapes(direction)[:2]]


def check(rng, case, direction, dtype=BF16, **options):
    print(case, direction, options)
    arrays = operands(rng, case, direction, dtype)
    assert_same(jax.jit(case.ours(direction, **options))(*arrays), case.exact(direction, *arrays))


def config_for(rng, case, direction, schedules, dtype=BF16, **options):
    """A random one that is legal."""
    arrays = [spec(*shape, dtype=dtype) for shape in case.shapes(direction)[:2]]
    for _ in range(100):
        with contextlib.suppress(ValueError):
            plan_of(case.ours(direction, config=(config := random_config(rng, 32, schedules)), **options), *arrays)
            return config
    return config_for(rng, case, direction, ["multistage"], dtype, **options)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.thorough
def test_random_geometries(seed, on_kernels):
    rng = np.random.default_rng(seed)
    for _ in range(3 if on_kernels else 2):
        case = random_case(rng, large=on_kernels)
        for direction in DIRECTIONS:
            check(rng, case, direction, [BF16, F16, F32][seed % 3], implementation="cutlass")


@pytest.mark.parametrize("schedule", ["cooperative", "pingpong", "swapped", "multistage"])
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.thorough
def test_random_configs(direction, schedule, on_kernels):
    rng = np.random.default_rng([len(schedule), DIRECTIONS.index(direction)])
    for _ in range(8 if on_kernels else 1):
        case, dtype = random_case(rng, on_kernels, overlapping=True), [BF16, BF16, F16, F32][rng.integers(4)]
        check(rng, case, direction, dtype, config=config_for(rng, case, direction, [schedule], dtype))


@pytest.mark.parametrize("schedule", ["cooperative", "pingpong", "multistage"])
@pytest.mark.parametrize("direction", ["conv", "conv_wgrad"])
def test_thin_images_have_their_taps_packed(direction, schedule, on_kernels):
    rng = np.random.default_rng([len(schedule), len(direction)])
    for rank in (2, 1, 3, 2)[: 4 if on_kernels else 1]:
        channels, groups, side = (
            int(rng.choice([1, 3, 4, 8, 13])),
            int(rng.choice([1, 1, 3])),
            round(3000 ** (1 / rank)),
        )
        strides, dilation = (tuple(rng.integers(1, 3, rank).tolist()) for _ in range(2))
        window = [int(rng.choice([3, 5])) for _ in range(rank)]
        case = Case(
            (3, *[side] * rank, channels * groups), (*window, channels, 72 * groups), strides, "SAME", dilation, groups
        )
        config = config_for(rng, case, direction, [schedule])
        while not backend_of(config).can_gather(config, MATHS["bfloat16"]):
            config = config_for(rng, case, direction, [schedule])
        check(rng, case, direction, config=config)


HAZARDS = {
    "dilation with stride": Case((2, 19, 17, 16), (3, 3, 16, 24), (2, 3), dilation=(3, 2)),
    "uneven padding": Case((2, 9, 8, 64), (3, 2, 64, 8), padding=((0, 3), (4, 1))),
    "negative padding": Case((2, 12, 11, 8), (3, 3, 8, 8), (1, 2), ((-2, 1), (-1, -3))),
    "a filter larger than the input": Case((3, 2, 3, 8), (5, 7, 8, 16)),
    "3 channels at stride 2": Case((2, 21, 18, 3), (7, 7, 3, 64), 2),
    "5 channels at stride 2": Case((2, 10, 9, 5), (3, 3, 5, 7), 2),
    "windows that see only padding": Case((2, 1, 8, 8), (2, 3, 8, 8), (3, 1), ((-1, 3), (0, 0))),
    "a stride and a padding beyond TMA's": Case((1, 40, 9, 8), (2, 3, 8, 16), (11, 1), ((200, 1), (1, 1))),
    "more phases than a kernel has": Case((1, 20, 20, 8), (3, 3, 8, 8), 9),
    "a strided 1×1 filter": Case((2, 9, 8, 64), (1, 1, 64, 32), 2),
    "depthwise": Case((2, 9, 8, 6), (3, 3, 1, 12), groups=6),
    "groups of whole lines": Case((2, 7, 6, 128), (3, 3, 64, 48), 2, groups=2),
}


@pytest.mark.parametrize("name", HAZARDS)
@pytest.mark.thorough
def test_hazards(name, on_kernels):
    rng = np.random.default_rng(0)
    for direction in DIRECTIONS:
        check(rng, HAZARDS[name], direction, implementation="cutlass")
        for schedule in ["cooperative", "multistage"] * on_kernels:
            check(rng, HAZARDS[name], direction, config=config_for(rng, HAZARDS[name], direction, [schedule]))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.thorough
def test_both_references(seed):
    rng = np.random.default_rng([seed, 1])
    for case in [random_case(rng), *list(HAZARDS.values())[seed::4]]:
        rank = len(case.x) - 2
        strides, dilation = (np.broadcast_to(each, rank) for each in (case.strides, case.dilation))
        pairs = case.padding
        if isinstance(pairs, str):
            pairs = jax.lax.padtype_to_pads(case.x[1:-1], (np.array(case.w[:-2]) - 1) * dilation + 1, strides, pairs)
        geometry = {"strides": strides, "padding": pairs, "dilation": dilation, "groups": case.groups}
        for direction in DIRECTIONS:
            arrays = operands(rng, case, direction, F32)
            exact = getattr(direct, direction)(*map(np.float64, arrays), case.shapes(direction)[2], **geometry)
            assert_same(jax.jit(case.ours(direction, implementation="xla"))(*arrays), exact)
            assert_same(case.exact(direction, *arrays), exact)


def test_the_reference_with_padding_that_misleads_xla():
    check(np.random.default_rng(0), Case((5, 6, 70), (1, 70, 70), 2, ((-2, 1),)), "conv", F32, implementation="xla")


@pytest.mark.parametrize("implementation", ["cutlass", "xla"])
@pytest.mark.parametrize("channels", [3, 160])
def test_int8_sums_into_int32(channels, implementation, on_kernels):
    rng, case = np.random.default_rng(0), Case((2, 9, 10, channels), (3, 3, channels, 40), (1, 2))
    x, w = (rng.integers(-128, 128, shape, np.int8) for shape in (case.x, case.w))
    found = jax.jit(case.ours("conv", implementation=implementation))(x, w)
    geometry = {"strides": (1, 2), "padding": ((1, 1), (0, 1)), "dilation": (1, 1), "groups": 1}
    np.testing.assert_array_equal(found, direct.conv(np.int32(x), np.int32(w), case.y, **geometry), strict=True)


def test_xla_does_not_round_the_sums_of_a_wide_result(emulated, monkeypatch):
    x, w = np.array([[[256] * 2, [0] * 2, [1] * 2]], BF16), np.ones((3, 1, 2), BF16)
    options = {"epilogue": lambda y: (y, y), "preferred_element_type": (None, F32)}
    monkeypatch.setattr(Conv, "why_slower", lambda *_: "XLA is faster")
    _, sums = jc.conv(x, w, groups=2, **options)
    assert sums[0, 1, 0] == 257 and jc.conv(x, w, groups=2, bias=-256, implementation="xla")[0, 1, 0] == 1
    assert not emulated


def test_integers_are_not_unfolded_in_memory():
    args = spec(2, 56, 56, 16, dtype=np.int8), spec(7, 7, 1, 16, dtype=np.int8)
    layer = jax.jit(lambda x, w: jc.conv(x, w, groups=16))
    assert plan_of(layer, *args)[0].path == "cutlass"
    assert layer.lower(*args).compile().memory_analysis().temp_size_in_bytes < 16 * args[0].size


@pytest.mark.parametrize("dtype", [np.int8, F32])
def test_a_batch_inside_the_channels_is_no_filter_gradient(dtype):
    layer = lambda x, w: jc.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("CHWN", "HWIO", "NHWC"))
    (found,) = plan_of(layer, spec(64, 8, 8, 4, dtype=dtype), spec(3, 3, 64, 64, dtype=dtype))
    assert found.path == "cutlass" and " conv " in found.description


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_full_precision_keeps_every_bit_of_the_operands(direction, on_kernels):
    rng, case = np.random.default_rng(0), Case((2, 9, 10, 12), (3, 3, 12, 20), 2)
    arrays = [normal(rng, *shape, dtype=F32) for shape in case.shapes(direction)[:2]]
    found = jax.jit(case.ours(direction, precision="highest", implementation="cutlass"))(*arrays)
    assert_close(found, on_cpu(case.plain(direction), *arrays), 1e-6)


@pytest.mark.parametrize("channels, stride, groups", [(64, 1, 1), (3, 2, 1), (24, 2, 2)])
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.thorough
def test_every_term_of_the_epilogue(direction, channels, stride, groups, on_kernels):
    rng = np.random.default_rng(0)
    case = Case((3, 11, 10, channels * groups), (3, 3, channels, 40 * groups), stride, groups=groups)
    arrays, shape = operands(rng, case, direction), case.shapes(direction)[2]
    c, bias, scales = integers(rng, *shape), integers(rng, shape[-1]), integers(rng, shape[0], 1, 1, shape[-1])

    def layer(lhs, rhs, c, bias, scales, **options):
        options |= {"alpha": 2, "beta": -3, "bias": bias, "activation": "relu"}
        return case.ours(direction, epilogue=lambda y: (y * scales, y > 5), **options)(lhs, rhs, c)

    exact = np.maximum(2 * case.exact(direction, *arrays) - 3 * F32(c) + F32(bias), 0)
    for schedule in ["pingpong", "cooperative", "multistage"][: 3 if on_kernels else 1]:
        config = config_for(rng, case, direction, [schedule], epilogue=lambda y: (y * c + scales, y > 5))
        function = lambda *args, config=config: layer(*args, config=config)
        scaled, mask = jax.jit(function)(*arrays, c, bias, scales)
        assert_same(scaled, exact * F32(scales))
        assert_same(mask, exact > 5)
        assert not plan_of(function, *arrays, c, bias, scales)[0].unfused


@pytest.mark.parametrize(
    "direction, case",
    [
        ("conv", Case((2, 9, 8, 128), (3, 2, 128, 3), dilation=(2, 1))),
        ("conv", Case((2, 5, 4, 3, 32), (3, 1, 3, 32, 1), padding=((-1, 4), (0, 0), (2, 2)))),
        ("conv_dgrad", Case((2, 21, 18, 3), (7, 7, 3, 64), 2)),
        ("conv_dgrad", Case((2, 11, 7, 2), (2, 3, 2, 64), (3, 2), dilation=(1, 2))),
    ],
)
@pytest.mark.thorough
def test_few_features_are_summed_tap_by_tap(direction, case, on_kernels, monkeypatch):
    monkeypatch.setattr(to_gemm, "_LEAST_LINES", 1)
    arrays = operands(np.random.default_rng(0), case, direction)
    layer = case.ours(direction, bias=1, activation="relu", implementation="cutlass")
    assert " @ " in plan_of(layer, *arrays)[0].description
    assert_same(jax.jit(layer)(*arrays), np.maximum(case.exact(direction, *arrays) + 1, 0))
    doubled = jax.jit(jax.vmap(layer))(*(np.stack([x, x]) for x in arrays))
    assert_same(doubled[1], np.maximum(case.exact(direction, *arrays) + 1, 0))


@pytest.mark.parametrize("axes", [(0, 1, 2), (3,), (1, 2)], ids=str)
def test_reductions_of_the_result(axes, on_kernels):
    rng, case = np.random.default_rng(0), Case((3, 11, 10, 16), (3, 3, 16, 40))
    arrays = operands(rng, case, "conv")
    layer = case.ours("conv", epilogue=lambda y: (y, y.sum(axes)), implementation="cutlass")
    assert bool(plan_of(layer, *arrays)[0].unfused) == (axes == (1, 2))
    y, total = jax.jit(layer)(*arrays)
    assert_same(y, case.exact("conv", *arrays))
    assert_same(total, case.exact("conv", *arrays).sum(axes))


@pytest.mark.parametrize("channels, groups", [(3, 1), (24, 2), (64, 2)])
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_a_nan_reaches_only_the_sums_that_it_is_in(direction, channels, groups, on_kernels):
    rng = np.random.default_rng(0)
    case = Case((2, 12, 12, channels * groups), (3, 3, channels, 24 * groups), 2, "VALID", groups=groups)
    lhs, rhs = operands(rng, case, direction)
    marked = np.zeros(lhs.shape, np.float32)
    marked[1, 3, 3, -1] = marked[0, -1, -1, -1] = 1
    reached = case.exact(direction, marked, np.ones(rhs.shape)) > 0
    found = jax.jit(case.ours(direction, implementation="cutlass"))(np.where(marked, BF16(np.nan), lhs), rhs)
    assert_same(found, np.where(reached, np.nan, case.exact(direction, lhs, rhs)))


@pytest.mark.parametrize(
    "case",
    [Case((0, 5, 4), (3, 4, 8)), Case((2, 5, 0), (3, 0, 8)), Case((2, 2, 4), (3, 4, 8), padding="VALID")],
    ids=["no images", "no channels", "no window fits"],
)
def test_empty_arrays(case, on_kernels):
    for direction in DIRECTIONS:
        *given, result = case.shapes(direction)
        found = case.ours(direction, bias=1, implementation="cutlass")(*(jnp.ones(shape, BF16) for shape in given))
        assert_same(found, np.ones(result))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        Case((32, 56, 56, 64), (3, 3, 64, 64)),
        Case((16, 224, 224, 3), (7, 7, 3, 64), 2),
        Case((32, 28, 28, 256), (3, 3, 256, 256), 2),
        Case((1, 32, 32, 32, 32), (3, 3, 3, 32, 64)),
        Case((8, 3000, 80), (3, 80, 384)),
    ],
    ids=str,
)
def test_many_waves_and_the_same_bits_each_time(case, poisoned):
    rng = np.random.default_rng(0)
    for direction in DIRECTIONS:
        function = jax.jit(case.ours(direction, implementation="cutlass"))
        arrays = operands(rng, case, direction)
        assert_same(function(*arrays), case.exact(direction, *arrays))
        arrays = [jnp.asarray(normal(rng, *each.shape)) for each in arrays]
        np.testing.assert_array_equal(function(*arrays), function(*arrays))


@pytest.mark.gpu
def test_an_image_of_over_2_to_the_31_entries():
    x, w = jnp.ones((130, 512, 512, 64), BF16).at[-1, -1, -1].set(2), jnp.ones((3, 3, 64, 8), BF16)
    for config in (None, "warp_multistage_128x64_w64x32_s4_m8"):
        y = jc.conv(x, w, padding="VALID", config=config, implementation="cutlass")
        assert (y[-1, -1, -1] == 640).all() and (y != 576).sum() == 8
