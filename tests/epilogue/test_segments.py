"""Epilogues that work along segments of a row. The sums are small whole numbers, so only the epilogue rounds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from row_patterns import PATTERNS, heads, layer_norm, rms_norm, rope_by_rotate_half, rope_by_split, rope_by_strides
from support import BF16, F16, F32, assert_close, integers, normal, on_cpu, wide, with_kernels

import jax_cutlass as jc

pytestmark = pytest.mark.usefixtures("on_kernels")
rng = np.random.default_rng(0)


def some(cases, quick):
    """The first few run everywhere, and the others on a GPU and in thorough runs."""
    return [pytest.param(*case, marks=[pytest.mark.thorough] * (index >= quick)) for index, case in enumerate(cases)]


def check(epilogue, a, b, *others, fused=True, tolerance=2e-5, **options):
    """`epilogue` takes the accumulators and then the other arrays. Returns the results."""

    def ours(a, b, *others):
        function = lambda acc: epilogue(acc, *others)
        return jc.gemm(a, b, epilogue=function, implementation="cutlass", preferred_element_type=F32, **options)

    results, (kernel,) = with_kernels(ours, a, b, *others)
    assert bool(kernel.graph.segment) == fused
    exact = on_cpu(lambda a, b, *others: epilogue(a.astype(F32) @ b.astype(F32), *others), a, b, *others)
    for result, wanted in zip(jax.tree.leaves(results), jax.tree.leaves(exact), strict=True):
        assert result.shape == wanted.shape and result.dtype == wanted.dtype
        atol = tolerance * np.abs(wide(wanted)[np.isfinite(wide(wanted))]).mean()
        np.testing.assert_allclose(wide(result), wide(wanted), rtol=tolerance, atol=atol)
    return results


def arguments(rows, count, width, terms=40, dtype=F32, batch=()):
    """The operands, a scale, and two tables."""
    tables = (normal(rng, rows, width // 2, dtype=dtype) for _ in range(2))
    return integers(rng, *batch, rows, terms), integers(rng, terms, count * width), normal(rng, width), *tables


def of_heads(pattern, width):
    return lambda acc, *others: PATTERNS[pattern](heads(acc, width), *others)


@pytest.mark.parametrize(("pattern", "width"), some([(x, width) for width in (64, 128) for x in PATTERNS], 11))
@pytest.mark.thorough
def test_each_pattern(pattern, width):
    check(of_heads(pattern, width), *arguments(203, 5, width, batch=(2,)))


CONFIGS = [
    ("normed_halves", 128, "hopper_pingpong_64x256_c2x1_m8"),
    ("normed_pairs", 32, "hopper_cooperative_128x128_c1x1_split3_m8"),
    ("layer_norm", 128, "warp_multistage_64x128_w32x128_m8"),
    ("by_maximum", 32, "hopper_swapped_128x64_c1x1_m8"),
    ("normed_halves", 64, "hopper_pingpong_128x128_c1x2_m8"),
    ("normed_halves", 96, "hopper_cooperative_128x192_c1x1_m8"),
    ("normed_halves", 80, "hopper_pingpong_64x160_c1x1_m8"),
    ("normed_halves", 32, "hopper_swapped_256x32_c1x1_m8"),
    ("normed_halves", 16, "hopper_cooperative_128x64_c1x1_stream_m8"),
    ("normed_halves", 32, "warp_gemv_4x64_m8"),
    ("normed_halves", 64, "warp_multistage_128x128_w32x64_m8"),
    ("normed_halves", 32, "warp_multistage_64x128_w32x64_split2_m8"),
    ("normed_pairs", 128, "hopper_cooperative_128x128_c1x1_k2_m8"),
    ("normed_pairs", 128, "warp_multistage_32x256_w16x128_m8"),
    ("rope_by_strides", 128, "hopper_cooperative_64x64_c1x1_m8"),
    ("rope_by_strides", 20, "warp_multistage_64x64_w32x32_m8"),
    ("rope_by_strides", 128, "hopper_swapped_128x16_c1x1_split4_m8"),
    ("rope_by_split", 128, "hopper_cooperative_128x256_c1x1_m8"),
    ("rope_by_complex", 64, "hopper_cooperative_192x64_c1x1_m8"),
    ("by_maximum", 8, "hopper_cooperative_256x128_c1x1_m8"),
    ("by_maximum", 32, "hopper_cooperative_128x256_c2x1_m8"),
    ("by_maximum", 128, "hopper_pingpong_192x128_c1x1_m8"),
    ("by_maximum", 16, "warp_multistage_128x128_w64x64_split3_m8"),
    ("softmax", 256, "hopper_cooperative_128x256_c1x1_m8"),
    ("softmax", 24, "hopper_pingpong_192x96_c1x1_m8"),
]


@pytest.mark.parametrize(("pattern", "width", "config"), some(CONFIGS, 4))
@pytest.mark.thorough
def test_configs_and_partial_tiles(pattern, width, config):
    check(of_heads(pattern, width), *arguments(333, 7, width, terms=520), config=config)


@pytest.mark.parametrize(("pattern", "width", "config"), some([("normed_halves", 128, None), ("softmax", 32, None)], 0))
def test_many_tiles_for_each_block_give_the_same_bits_on_each_run(pattern, width, config):
    given = arguments(4100, 2048 // width, width, dtype=BF16)
    epilogue = lambda *args: of_heads(pattern, width)(*args).astype(BF16)
    first, second = (check(epilogue, *given, tolerance=2**-7, config=config) for _ in range(2))
    np.testing.assert_array_equal(wide(first), wide(second))


LONE = [
    ("softmax", 10, None),
    ("normed_halves", 80, "hopper_cooperative_128x96_c1x1_m8"),
    ("layer_norm", 130, None),
    ("by_maximum", 27, "warp_multistage_64x128_w32x32_split2_m8"),
    ("normed_pairs", 50, "warp_multistage_64x128_w32x64_m8"),
    ("by_maximum", 64, "hopper_cooperative_128x256_c1x2_m8"),
]


@pytest.mark.parametrize(("pattern", "width", "config"), some(LONE, 2))
def test_a_row_of_any_short_length_is_one_segment(pattern, width, config):
    # The offset would show in a total that took in the zeros beyond the edge.
    epilogue = lambda acc, *others: of_heads(pattern, width)(acc - 300, *others)
    check(epilogue, *arguments(150, 1, width, terms=200), config=config, tolerance=1e-4)


@pytest.mark.parametrize(
    ("width", "config"),
    some([(128, "hopper_cooperative_128x128_c1x1_split2_m8"), (20, None), (512, None), (128, "warp_gemv_4x128_m8")], 2),
)
def test_xla_runs_what_no_warp_can_hold(width, config):
    check(of_heads("normed_halves", width), *arguments(40, 3, width, terms=200), fused=False, config=config)


@pytest.mark.parametrize(
    ("dtype", "rope"), some([(BF16, rope_by_rotate_half), (F16, rope_by_strides), (np.int8, rope_by_split)], 1)
)
def test_tables_of_other_dtypes_with_a_position_for_each_token(dtype, rope):
    a, b, *_ = arguments(70, 6, 64, batch=(3,))
    cos, sin = (integers(rng, 3, 70, 32, dtype=dtype) for _ in range(2))
    check(lambda acc, cos, sin: jax.vmap(rope)(heads(acc, 64), cos, sin), a, b, cos, sin)


@pytest.mark.parametrize(("config",), some([(None,), ("warp_multistage_64x128_w32x64_m8",)], 1))
def test_arrays_before_and_after_the_totals_and_results_of_each_kind(config):
    def epilogue(acc, bias, rows, before, after, scale, cos, sin):
        x = heads(acc * rows + bias + before, 64)
        y = rope_by_split(layer_norm(x, scale), cos, sin).reshape(acc.shape) + after
        return x, y, x.max(-1).astype(BF16), x.sum(0), x.min()

    a, b, *others = arguments(140, 5, 64)
    check(
        epilogue, a, b, *(integers(rng, *x) for x in [(320,), (140, 1), (140, 320), (140, 320)]), *others, config=config
    )


def test_a_long_function_stays_in_a_loop():
    def epilogue(acc, scale, cos, sin):
        x = jnp.arcsinh(jnp.arctan(heads(acc, 64) / 16) + jnp.sin(heads(acc, 64)))
        return rope_by_split(rms_norm(x, scale), cos, sin)

    check(epilogue, *arguments(140, 5, 64), config="hopper_pingpong_128x128_c1x1_m8")


def test_heads_may_come_first_and_halves_may_be_joined_in_another_order():
    def epilogue(acc, scale, cos, sin):
        x = rms_norm(heads(acc, 32), scale).transpose(1, 0, 2)
        return jnp.concatenate([x[..., 1::2] * cos, x[..., ::2] * sin], -1)

    check(epilogue, *arguments(90, 3, 32))


def test_a_nan_or_an_infinity_stays_in_its_segment():
    a, b, *_ = arguments(50, 4, 32)
    offsets = np.zeros((50, 128), np.float32)
    offsets[3, 40], offsets[5, :20], offsets[7, 96:], offsets[9, 70] = np.nan, -np.inf, -np.inf, 3e4
    result = check(lambda acc, offsets: jax.nn.softmax(heads(acc + offsets, 32)), a, b, offsets)
    assert np.isnan(result).sum() == 64


@pytest.mark.parametrize(("pattern",), some([("normed_halves",), ("by_maximum",), ("softmax",), ("normed_pairs",)], 1))
def test_derivatives_and_vmap(pattern):
    epilogue, given = of_heads(pattern, 32), arguments(48, 3, 32, batch=(2,))
    weights, given = normal(rng, 2, 48, 3, 32, dtype=F32), [x.astype(F32) / 4 for x in given]

    def ours(a, b, *others):
        return jc.gemm(a, b, epilogue=lambda acc: epilogue(acc, *others), implementation="cutlass", precision="highest")

    def gradients(function):
        mapped = jax.vmap(function, (0, None, None, None, None))
        return jax.value_and_grad(lambda *args: (jax.tree.leaves(mapped(*args))[0] * weights).sum(), range(5))

    results, kernels = with_kernels(gradients(ours), *given)
    assert kernels[0].graph.segment
    exact = on_cpu(gradients(lambda a, b, *others: epilogue(a @ b, *others)), *given)
    assert_close(results, exact, 1e-4)
