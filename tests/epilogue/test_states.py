"""Reductions that keep a state: `logsumexp` and the variance, of a product that is not written."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import BF16, F32, assert_close, integers, normal, on_cpu, relative_error, with_kernels

import jax_cutlass as jc
from jax_cutlass.epilogue.operations import STATES

pytestmark = pytest.mark.usefixtures("on_kernels")
rng = np.random.default_rng(0)
thorough = pytest.mark.thorough


def run(epilogue, a, b, *others, **options):
    """Returns the results of a kernel that writes only reductions, and those of plain JAX."""

    def ours(a, b, *others):
        return jc.gemm(a, b, epilogue=lambda acc: epilogue(acc, *others), implementation="cutlass", **options)

    results, (kernel,) = with_kernels(ours, a, b, *others)
    reductions = {output.reduction for output in kernel.graph.outputs}
    assert reductions & {*STATES} and None not in reductions
    plain = on_cpu(lambda a, b, *others: epilogue(a.astype(F32) @ b.astype(F32), *others), a, b, *others)
    return results, plain


@pytest.mark.parametrize(
    ("axes", "config"),
    [
        (-1, None),
        (0, None),
        (1, "hopper_pingpong_128x128_c1x1_m8"),
        (None, "hopper_cooperative_128x128_c1x1_split3_m8"),
        pytest.param(-1, "warp_multistage_128x128_w64x64_m8", marks=thorough),
        pytest.param(-1, "hopper_cooperative_192x96_c1x1_stream_m8", marks=thorough),
        pytest.param((0, 2), "hopper_swapped_128x64_c1x1_m8", marks=thorough),
        pytest.param((0, 1), "warp_gemv_4x64_m8", marks=thorough),
        pytest.param((1, 2), "hopper_cooperative_256x128_c2x1_m8", marks=thorough),
        pytest.param((0, 1), "warp_multistage_64x128_w32x64_split2_m8", marks=thorough),
    ],
)
@pytest.mark.thorough
def test_any_axes_and_partial_tiles(axes, config):
    def epilogue(acc):
        x = acc / 32 - 40  # The offset would show in a state that took in the zeros beyond an edge.
        return jax.nn.logsumexp(x, axes), x.mean(axes), jnp.var(x, axes, ddof=1)

    results, plain = run(epilogue, integers(rng, 2, 139, 400), integers(rng, 2, 400, 301), config=config)
    for result, wanted in zip(results, plain):
        np.testing.assert_allclose(result, wanted, rtol=2e-5)


def test_logsumexp_of_huge_masked_and_missing_values():
    offsets = np.zeros((8, 700), np.float32)
    offsets[0, 5], offsets[1], offsets[2, :600], offsets[3] = 3e4, -3e4, -np.inf, -np.inf
    offsets[4, 300], offsets[5, [9, 699]] = np.nan, np.inf
    result, plain = run(
        lambda acc, x: jax.nn.logsumexp(acc + x, -1), integers(rng, 8, 16), integers(rng, 16, 700), offsets
    )
    np.testing.assert_allclose(result, plain, rtol=1e-6)


@pytest.mark.parametrize("offsets", [np.full(2000, 100.3), np.eye(1, 2000)[0] * 1e4], ids=["mean", "column"])
@pytest.mark.thorough
def test_variance_is_as_accurate_as_in_two_passes(offsets):
    a, b, offsets = integers(rng, 256, 64), integers(rng, 64, 2000), offsets.astype(np.float32)

    def epilogue(acc, offsets):
        x = acc * 0.0313 + offsets
        return ((x - x.mean(-1, keepdims=True)) ** 2).mean(-1)

    exact = (a.astype(np.float64) @ b.astype(np.float64) * np.float32(0.0313) + offsets).var(-1)
    ours, theirs = (relative_error(x, exact) for x in run(epilogue, a, b, offsets))
    assert ours <= 2 * theirs + 2**-24


@pytest.mark.parametrize("axes", [-1, None])
def test_equal_values_have_no_variance(axes):
    result, _ = run(lambda acc: acc.std(axes), np.ones((24, 96), BF16), np.ones((96, 450), BF16))
    assert not np.any(result)


def test_squares_about_a_guarded_mean_are_infinite_where_a_value_is():
    def epilogue(acc):
        x = acc + offsets
        return jnp.square(x - jnp.clip(x.mean(-1, keepdims=True), -1, 1)).sum(-1)

    a, b, offsets = integers(rng, 8, 16), integers(rng, 16, 300), np.where(np.eye(8, 300, -4), np.inf, 0)
    result, (_,) = with_kernels(functools.partial(jc.gemm, epilogue=epilogue, implementation="cutlass"), a, b)
    np.testing.assert_allclose(result, epilogue(a.astype(F32) @ b.astype(F32)), rtol=1e-5)


def test_derivatives():
    def epilogue(acc):
        return jax.nn.logsumexp(acc, -1) * acc.var(-1)

    def gradients(multiply):
        return jax.value_and_grad(lambda a, b: multiply(a, b).sum(), (0, 1))

    ours = gradients(lambda a, b: jc.gemm(a, b, epilogue=epilogue, implementation="cutlass", precision="highest"))
    a, b = normal(rng, 24, 16, dtype=F32), normal(rng, 16, 300, dtype=F32)
    results, kernels = with_kernels(ours, a, b)
    assert {*STATES} <= {output.reduction for output in kernels[0].graph.outputs}
    assert_close(results, on_cpu(gradients(lambda a, b: epilogue(a @ b)), a, b), 1e-5)


@pytest.mark.parametrize("kind", ["gated", "ragged", "conv"])
@pytest.mark.thorough
def test_other_kinds_of_product(kind):
    def states(x):
        axes = (0, 1, 2) if kind == "conv" else -1
        return jax.nn.logsumexp(x / 8, axes), x.var(axes)

    def function(a, b, **options):
        if kind == "gated":
            return jc.gemm(a, (b, -b), epilogue=lambda x, y: states(x + jnp.abs(y)), **options)
        if kind == "ragged":
            return jc.ragged_dot(a, b, jnp.array([30, 0, 35]), epilogue=states, **options)
        return jc.conv(a, b, epilogue=states, **options)

    shapes = {
        "gated": [(70, 16), (16, 300)],
        "ragged": [(70, 16), (3, 16, 300)],
        "conv": [(3, 9, 11, 16), (3, 3, 16, 24)],
    }
    args = [integers(rng, *shape) for shape in shapes[kind]]
    results, (kernel,) = with_kernels(functools.partial(function, implementation="cutlass"), *args)
    assert {*STATES} <= {output.reduction for output in kernel.graph.outputs}
    assert_close(results, on_cpu(functools.partial(function, implementation="xla"), *args), 1e-5)
