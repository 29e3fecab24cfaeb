"""The direct kernels, whose own source runs on the host too. Whole numbers make the results exact."""

import math
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import (
    BF16,
    F16,
    F32,
    assert_close,
    assert_same,
    command,
    integers,
    lower_for_cuda,
    normal,
    on_cpu,
    plan_of,
    spec,
)
from windows import DIRECTIONS, Case

import jax_cutlass as jc
from jax_cutlass.backends import kernels
from jax_cutlass.lowering.kernel_call import Call, watching
from jax_cutlass.variants.conv.direct import cost

CASES = {
    "7×7": Case((2, 9, 11, 24), (7, 7, 1, 24), groups=24),
    "stride 2": Case((2, 10, 9, 16), (3, 3, 1, 16), 2, groups=16),
    "causal": Case((2, 50, 40), (4, 1, 40), padding=((3, 0),), groups=40),
    "dilated, with a multiplier": Case((2, 13, 12, 5), (3, 2, 1, 15), padding="VALID", dilation=(2, 3), groups=5),
    "three axes": Case((1, 5, 6, 7, 8), (3, 2, 3, 1, 8), (2, 1, 1), groups=8),
    "groups of 4": Case((2, 7, 8, 24), (3, 3, 4, 24), groups=6),
    "a filter too large for the registers": Case((1, 18, 19, 4), (17, 17, 1, 4), groups=4),
    "windows that see only padding": Case((2, 2, 8, 6), (2, 3, 1, 6), (3, 1), ((-1, 9), (7, -2)), groups=6),
}


def check(case, direction, arrays, **options):
    print(case, direction, options)
    function = case.ours(direction, implementation="cutlass", **options)
    assert plan_of(function, *arrays)[0].config.family == "direct"
    assert_same(jax.jit(function)(*arrays), case.exact(direction, *arrays))


def configs_of(schedule):
    return [x for x in jc.configs("sm90", operation="conv", family="direct") if x.schedule == schedule]


def operands(rng, case, direction, dtype=BF16):
    return [integers(rng, *shape, dtype=dtype) for shape in case.shapes(direction)[:2]]


def random_case(rng, large, widths=None, images=(1, 2, 5)):
    pick = lambda *options: options[rng.integers(len(options))]
    while True:
        rank, groups = pick(1, 2, 2, 2, 3), pick(2, 3, 5) if widths else pick(2, 3, 8, 20, *(96, 130) * large)
        longest = {1: 900, 2: 50, 3: 14}[rank] if large else {1: 70, 2: 16, 3: 7}[rank]
        channels, features = widths or pick(
            (1, 1), (1, 1), (1, 1), (1, 2), (1, 3), (2, 1), (4, 4), (3, 2), (16, 1), (8, 8)
        )
        pairs = tuple((pick(0, 0, 1, 1, 2, 6, -1, -2), pick(0, 0, 1, 1, 5, -1)) for _ in range(rank))
        case = Case(
            x=(pick(*images), *(pick(*range(1, longest)) for _ in range(rank)), channels * groups),
            w=(*(pick(1, 2, 3, 3, 4, 5, 7) for _ in range(rank)), channels, features * groups),
            strides=tuple(pick(1, 1, 1, 2, 2, 3) for _ in range(rank)),
            padding=pick("SAME", "VALID", pairs, pairs),
            dilation=tuple(pick(1, 1, 1, 2, 3) for _ in range(rank)),
            groups=groups,
        )
        is_cut = any(extent + low + high < 1 for extent, (low, high) in zip(case.x[1:], pairs))
        if not is_cut and 0 < math.prod(case.y) * math.prod(case.w[:-1]) < (2e8 if large else 2e6) * (
            1 + 2 * bool(widths)
        ):
            return case


@pytest.fixture
def any_runs(monkeypatch):
    """Rows are cut into a random count of runs, and a thread has several items, as they are for large problems."""
    rng, chosen, chosen_grid = np.random.default_rng(0), {}, cost._grid_of

    def grid_of(tile, gpu):
        steps = cost._steps_to_divide(tile)
        runs = -(-steps // chosen.setdefault(tile, int(rng.integers(1, steps + 1))))
        return type(chosen_grid(tile, gpu))(tile, type(gpu)(gpu.capability, 1), runs)

    monkeypatch.setattr(cost, "_grid_of", grid_of)
    yield
    cost.ranked.cache_clear()


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.thorough] * (i > 2)) for i, x in enumerate(CASES)])
@pytest.mark.thorough
def test_each_kind_in_each_direction(name, on_kernels):
    for direction in DIRECTIONS:
        check(CASES[name], direction, operands(np.random.default_rng(0), CASES[name], direction))


@pytest.mark.parametrize("seed", [pytest.param(x, marks=[pytest.mark.thorough] * (x > 1)) for x in range(6)])
@pytest.mark.thorough
def test_random_geometries_and_configs(seed, on_kernels, any_runs):
    rng, offered = np.random.default_rng(seed), configs_of("sliding")
    for _ in range(3 if on_kernels else 1):
        case, dtype = random_case(rng, on_kernels), [BF16, F16, F32][seed % 3]
        for direction in DIRECTIONS:
            check(case, direction, operands(rng, case, direction, dtype), config=offered[rng.integers(len(offered))])


@pytest.mark.parametrize("seed", [pytest.param(x, marks=[pytest.mark.thorough] * (x > 0)) for x in range(4)])
@pytest.mark.thorough
def test_random_geometries_on_the_tensor_cores(seed, on_kernels, any_runs):
    rng, offered = np.random.default_rng([seed, 1]), configs_of("mma")
    for _ in range(3 if on_kernels else 1):
        widths = rng.choice([8, 16, 24, 32, 48], 2).tolist()
        case, dtype = random_case(rng, on_kernels, widths, images=(3, 16, 27)), [BF16, F16][seed % 2]
        for direction in DIRECTIONS:
            check(case, direction, operands(rng, case, direction, dtype), config=offered[rng.integers(len(offered))])


@pytest.mark.parametrize("schedule", ["sliding", "mma"])
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.thorough
def test_the_epilogue_reads_and_writes_arrays_of_any_shape_and_dtype(direction, schedule, on_kernels):
    rng, case = np.random.default_rng(0), Case((11, 5, 6, 24), (3, 3, 8, 24), (1, 2), groups=3)
    arrays, shape = operands(rng, case, direction), case.shapes(direction)[2]
    others = integers(rng, *shape), integers(rng, shape[-1], dtype=F32), integers(rng, shape[0], 1, 1, shape[-1])
    others += (rng.integers(0, 2, (shape[1], 1, 1)).astype(bool), rng.integers(-3, 3, shape, np.int8))

    def work(y, c, bias, scales, rows, counts):
        y = jnp.where(rows, y + c + bias, counts) * scales
        return y, y > 5

    def layer(lhs, rhs, *others):
        options = dict(preferred_element_type=(BF16, None), config=jc.Config(schedule=schedule, tile_m=2, tile_n=4))
        return case.ours(direction, epilogue=lambda y: work(y, *others), **options)(lhs, rhs)

    assert bool(plan_of(layer, *arrays, *others)[0].unfused) == (direction == "conv_wgrad")
    for found, exact in zip(jax.jit(layer)(*arrays, *others), on_cpu(work, case.exact(direction, *arrays), *others)):
        assert_same(found, exact)


def test_reductions_over_all_pixels_are_fused(on_kernels):
    rng, case = np.random.default_rng(0), Case((5, 19, 10, 40), (3, 3, 1, 40), groups=40)
    x, w = (normal(rng, *shape, dtype=F32) for shape in (case.x, case.w))

    def work(y):
        pixels = 0, 1, 2
        return y, y.sum(pixels), y.max(pixels), (y + 1).min(), (y + 1000).var(pixels), y.var(), jax.nn.logsumexp(y)

    layer = case.ours("conv", epilogue=work, implementation="cutlass")
    (operation,) = plan_of(layer, x, w)
    assert operation.config.family == "direct" and not operation.unfused
    for found, exact in zip(jax.jit(layer)(x, w), on_cpu(lambda x, w: work(case.in_lax(x, w)), x, w)):
        assert_close(found, exact, 1e-4)


@pytest.mark.parametrize("work", [lambda y: y.sum(-1), lambda y: (y > 0).any((0, 1, 2))])
def test_other_reductions_run_in_xla(work, on_kernels):
    case = CASES["stride 2"]
    arrays, layer = (
        operands(np.random.default_rng(0), case, "conv"),
        case.ours("conv", epilogue=work, implementation="cutlass"),
    )
    assert plan_of(layer, *arrays)[0].unfused
    assert_same(jax.jit(layer)(*arrays), work(case.exact("conv", *arrays)))


def test_an_infinity_reaches_only_the_taps_and_the_groups_that_meet_it(on_kernels):
    case = Case((1, 6, 7, 8), (3, 3, 2, 8), padding="VALID", groups=4)
    x, dy = np.ones(case.x, BF16), np.ones(case.y, BF16)
    x[0, 0, -1, 0] = x[0, -1, 0, 5] = np.inf
    config = jc.Config(schedule="sliding", tile_m=4, tile_n=4)
    found = jax.jit(case.ours("conv_wgrad", config=config))(x, dy)
    assert np.argwhere(~np.isfinite(F32(found))).tolist() == [[0, 2, 0, 0], [0, 2, 0, 1], [2, 0, 1, 4], [2, 0, 1, 5]]


@pytest.mark.thorough
def test_a_model_with_channels_first_trains_under_vmap(on_kernels):
    rng = np.random.default_rng(0)
    x, w, bias = integers(rng, 3, 2, 12, 9, 8), integers(rng, 3, 12, 1, 3, 3), integers(rng, 12, 1, 1)

    def loss(x, w, bias):
        layer = lambda x, w: lax.conv_general_dilated(x, w, (2, 1), "SAME", feature_group_count=12)
        return jax.nn.relu(jax.vmap(layer)(x, w) + bias).astype(F32).sum()

    fused = jax.grad(jc.fuse(loss, implementation="cutlass"), (0, 1, 2))
    assert [x.config.family for x in plan_of(fused, x, w, bias)] == ["direct"] * 3
    for found, exact in zip(jax.jit(fused)(x, w, bias), on_cpu(jax.grad(loss, (0, 1, 2)), *map(F32, (x, w, bias)))):
        assert_same(found, exact)


def test_a_direct_config_is_refused_for_a_product_and_for_integers():
    config = jc.Config.parse("direct_sliding_4x2_s1")
    with pytest.raises(ValueError, match="runs only convolutions"):
        plan_of(lambda x: jc.gemm(x, x, config=config), spec(64, 64))
    with pytest.raises(ValueError, match="does not multiply int8"):
        plan_of(
            CASES["7×7"].ours("conv", config=config),
            *(spec(*x, dtype=np.int8) for x in CASES["7×7"].shapes("conv")[:2]),
        )
    with pytest.raises(ValueError, match="tile_m=128 is not allowed with schedule='sliding': use an int from 1 to 16"):
        jc.Config(schedule="sliding")


def test_the_command_line_lists_direct_kernels_by_their_name():
    assert "direct_mma_4x2_s1" in command("list direct --op conv --arch sm90 --csv").output
    assert "direct" not in command("list --op conv --arch sm90 --csv").output


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_a_shard_may_have_one_image_and_one_group(direction, monkeypatch):
    monkeypatch.setenv("JAX_CUTLASS_ARCH", "sm90")
    case = Case((2, 5, 6, 4), (3, 3, 1, 4), groups=4)
    with watching() as calls, mock.patch.object(Call, "launch", Call.in_xla):
        lower_for_cuda(case.ours(direction, implementation="cutlass"), *(spec(*x) for x in case.shapes(direction)[:2]))
    (call,) = calls
    shard = call.resized({x: 1 for x in call.spec.lhs if call.shape((x,)) in ((2,), (4,))})
    assert kernels.emit(shard.configured(call.kernel.config).kernel)
