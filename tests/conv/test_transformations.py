"""The drop-ins, and convolutions under JAX's transformations. Whole numbers make the results exact."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import BF16, F32, assert_close, assert_same, integers, normal, on_cpu, plan_of, spec, wide
from windows import DIRECTIONS, Case, channels_last

import jax_cutlass as jc

NHWC = channels_last(2)
CASE = Case((2, 7, 6, 8), (3, 2, 8, 16), (2, 1))
ON_KERNELS = {"implementation": "cutlass"}


def with_gradients(function):
    def step(x, w):
        y, pull_back = jax.vjp(function, x, w)
        return y, *pull_back(jnp.sign(y))

    return step


def assert_alike(ours, plain, *arrays, kernels=None):
    plan = plan_of(ours, *arrays)
    assert {each.path for each in plan} == {"cutlass"} and kernels in (None, len(plan))
    exact = on_cpu(plain, *map(wide, arrays))
    for found, wanted in zip(jax.tree.leaves(jax.jit(ours)(*arrays)), jax.tree.leaves(exact), strict=True):
        assert_same(found, wanted)


GENERAL = {
    "channels first": ((2, 8, 9, 7), (16, 8, 3, 2), {"window_strides": (2, 1)}),
    "scrambled": ((7, 8, 2, 9), (3, 16, 2, 8), {"dimension_numbers": ("WCNH", "HOWI", "HNWC")}),
    "both dilations": ((2, 5, 6, 8), (3, 3, 8, 8), {"lhs_dilation": (2, 3), "rhs_dilation": (1, 2)}),
    "spread and strided": ((2, 5, 6, 8), (3, 4, 8, 8), {"lhs_dilation": (2, 3), "window_strides": (3, 2)}),
    "feature groups": ((2, 5, 6, 16), (3, 3, 8, 6), {"feature_group_count": 2, "window_strides": (1, 2)}),
    "batch groups": ((4, 5, 6, 8), (3, 3, 8, 6), {"batch_group_count": 2}),
    "1×1": ((3, 7, 5, 24), (1, 1, 24, 40), {"padding": "VALID", "rhs_dilation": (2, 1)}),
    "patches": ((2, 32, 48, 3), (16, 8, 3, 24), {"padding": "VALID", "window_strides": (16, 8)}),
    "wide patches": ((2, 4, 6, 64), (2, 2, 64, 24), {"padding": "VALID", "window_strides": (2, 2)}),
    "one of everything": ((1, 1, 5, 1), (1, 3, 1, 1), {}),
}


@pytest.mark.parametrize("name", GENERAL)
def test_conv_general_dilated(name, on_kernels):
    rng, (x, w, options) = np.random.default_rng(0), GENERAL[name]
    numbers = None if name == "channels first" else NHWC
    options = {"window_strides": (1, 1), "padding": ((1, 2), (2, 0)), "dimension_numbers": numbers} | options
    ours = functools.partial(jc.conv_general_dilated, **options, **ON_KERNELS)
    plain = functools.partial(lax.conv_general_dilated, **options)
    assert_alike(with_gradients(ours), with_gradients(plain), integers(rng, *x), integers(rng, *w), kernels=3)


@pytest.mark.parametrize(
    "x, w, options",
    [
        ((2, 3, 4, 3, 40), (2, 2, 2, 40, 32), {"strides": (2, 2, 2), "padding": "VALID"}),
        ((1, 3, 4, 3, 8), (3, 3, 3, 5, 8), {"strides": (2, 1, 3), "padding": "SAME", "transpose_kernel": True}),
        ((2, 5, 4, 16), (4, 4, 16, 8), {"strides": (2, 2), "padding": "SAME"}),
        ((2, 5, 4, 16), (2, 2, 3, 16), {"strides": (2, 2), "padding": "SAME", "transpose_kernel": True}),
        ((2, 9, 8), (3, 8, 8), {"strides": (4,), "padding": ((3, 1),), "rhs_dilation": (2,)}),
    ],
)
def test_conv_transpose(x, w, options, on_kernels):
    rng = np.random.default_rng(0)
    ours, plain = functools.partial(jc.conv_transpose, **ON_KERNELS), lax.conv_transpose
    steps = (with_gradients(functools.partial(each, **options)) for each in (ours, plain))
    assert_alike(*steps, integers(rng, *x), integers(rng, *w), kernels=3)


def test_no_inserted_zero_is_multiplied(emulated):
    x, w = jnp.ones((2, 8, 8, 64), BF16), jnp.ones((4, 4, 64, 64), BF16)
    jax.jit(with_gradients(lambda x, w: jc.conv_transpose(x, w, (2, 2), "SAME", **ON_KERNELS))).lower(x, w)
    problems = [kernel.problem for kernel in emulated]
    assert [x.m * x.n * x.k * x.k_repeats * x.batch for x in problems] == [x.size * 16 * 64] * 3


@pytest.mark.parametrize("window, stride", [(1, 1), (16, 16)])
def test_a_1x1_filter_or_a_patch_embedding_is_a_plain_product(window, stride):
    layer = lambda x, w: jc.conv(x, w, strides=stride, activation="gelu")
    (operation,) = plan_of(layer, spec(8, 224, 224, 24), spec(window, window, 24, 768))
    assert operation.path == "cutlass" and " @ " in operation.description and not operation.unfused


def test_the_epilogue_of_a_drop_in_gets_unrounded_sums(on_kernels):
    x, w = np.full((1, 3, 257), 1, BF16), np.full((3, 257, 8), 1, BF16)
    found = jc.conv_transpose(x, w, (1,), "SAME", epilogue=lambda y: y - 768, **ON_KERNELS)
    assert found.dtype == BF16 and (found[0, 1] == 3).all()


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_derivatives_of_the_first_and_the_second_order(direction, on_kernels):
    def derivatives(function):
        def run(a, b):
            gradient = jax.grad(lambda a, b: (function(a, b) * jnp.sign(lax.stop_gradient(function(a, b)))).sum())
            return jax.jvp(function, (a, b), (jnp.abs(a), -b)), jax.grad(lambda b: (gradient(a, b) * a).sum())(b)

        return run

    rng = np.random.default_rng(0)
    arrays = [integers(rng, *shape, dtype=F32) for shape in CASE.shapes(direction)[:2]]
    assert_alike(derivatives(CASE.ours(direction, **ON_KERNELS)), derivatives(CASE.plain(direction)), *arrays)


@pytest.mark.parametrize("axes", [(0, None), (None, 1), (2, 0)], ids=str)
@pytest.mark.parametrize("groups", [1, 2])
def test_vmap_of_grad(groups, axes, on_kernels):
    rng, case = np.random.default_rng(0), Case((2, 7, 6, 8 * groups), (3, 2, 8, 16), (2, 1), groups=groups)
    arrays = [
        integers(rng, *shape) if axis is None else np.moveaxis(integers(rng, 3, *shape), 0, axis)
        for shape, axis in zip((case.x, case.w), axes)
    ]
    steps = (jax.vmap(with_gradients(each), axes) for each in (case.ours("conv", **ON_KERNELS), case.in_lax))
    assert_alike(*steps, *arrays, kernels=3)


def test_the_gradients_of_an_epilogue(on_kernels):
    def loss(layer):
        return jax.value_and_grad(lambda *args: jnp.square(layer(*args).astype(F32)).mean(), range(4))

    rng = np.random.default_rng(0)
    args = [normal(rng, *shape, scale=0.4) for shape in (CASE.x, CASE.w, CASE.y, CASE.y[-1:])]
    ours = loss(lambda x, w, c, bias: CASE.ours("conv", bias=bias, activation="silu", **ON_KERNELS)(x, w, c))
    plain = loss(lambda x, w, c, bias: jax.nn.silu(CASE.in_lax(x, w) + c + bias))
    assert_close(jax.jit(ours)(*args), on_cpu(plain, *map(wide, args)), 0.02)
    assert len(plan_of(ours, *args)) == 3


@pytest.mark.parametrize("policy, count", [("nothing_saveable", 4), ("dots_saveable", 3)])
def test_remat_saves_what_its_policy_would_of_jaxs_convolution(policy, count, on_kernels):
    def step(function):
        layer = jax.checkpoint(lambda x, w: jnp.abs(function(x, w)), policy=getattr(jax.checkpoint_policies, policy))
        return with_gradients(layer)

    rng = np.random.default_rng(0)
    arrays = integers(rng, *CASE.x), integers(rng, *CASE.w)
    assert_alike(step(CASE.ours("conv", **ON_KERNELS)), step(CASE.in_lax), *arrays, kernels=count)


def test_a_symbolic_batch_is_left_to_xla():
    rng = np.random.default_rng(0)
    x, w = integers(rng, *CASE.x), integers(rng, *CASE.w)
    exported = jax.export.export(jax.jit(CASE.ours("conv")))(spec(*jax.export.symbolic_shape("b, 7, 6, 8")), w)
    assert_same(exported.call(x, w), CASE.exact("conv", x, w))


def test_symbolic_spatial_extents_are_left_to_xla():
    rng, shape = np.random.default_rng(0), jax.export.symbolic_shape("2, h, w, 8")
    x, w = integers(rng, 2, 7, 6, 8), integers(rng, 3, 3, 8, 8)
    plain = lambda x, w: jax.lax.conv_general_dilated(x, w, (1, 1), "VALID", None, None, ("NHWC", "HWIO", "NHWC"))
    assert_same(jax.export.export(jax.jit(jc.fuse(plain)))(spec(*shape), w).call(x, w), plain(x, w))
    with pytest.raises(ValueError, match="spatial extents must be integers"):
        jax.eval_shape(jc.conv, spec(*shape), w)


def test_steps_may_be_numpy_arrays():
    layer = lambda x, w: jc.conv(x, w, strides=np.array([2, 1]), padding=np.array([[1, 1], [0, 2]]))
    assert jax.eval_shape(layer, spec(2, 8, 6, 8), spec(3, 3, 8, 4)).shape == (2, 4, 6, 4)
