"""Convolutions under `fuse`, against JAX's own. Whole numbers make the results exact."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import lax
from support import BF16, assert_close, assert_same, integers, normal, on_cpu, plan_of, spec, wide

import jax_cutlass as jc

NHWC = ("NHWC", "HWIO", "NHWC")


def convolution(strides=(1, 1), padding="VALID", numbers=NHWC, **options):
    return functools.partial(
        lax.conv_general_dilated, window_strides=strides, padding=padding, dimension_numbers=numbers, **options
    )


@pytest.mark.parametrize(
    "x, w, function",
    [
        ((3, 7, 5, 24), (1, 1, 24, 40), convolution(padding="SAME", rhs_dilation=(2, 1))),
        ((2, 32, 48, 3), (16, 8, 3, 24), convolution((16, 8), "SAME")),
        ((2, 6, 4, 5), (7, 2, 5, 4), convolution((2, 1), numbers=("NHWC", "OHIW", "NHWC"))),
        ((2, 4, 3, 6, 8), (2, 1, 3, 8, 16), convolution((2, 1, 3), numbers=("NDHWC", "DHWIO", "NDHWC"))),
        ((1, 12, 1), (4, 1, 8), convolution((4,), numbers=("NWC", "WIO", "NWC"))),
    ],
)
def test_one_whose_windows_tile_the_input_is_a_product(x, w, function, on_kernels):
    def step(function, x, w):
        y, pull_back = jax.vjp(function, x, w)
        return y, *pull_back(jnp.sign(y))

    rng = np.random.default_rng(0)
    x, w = integers(rng, *x), integers(rng, *w)
    fused = functools.partial(step, jc.fuse(function, implementation="cutlass"))
    assert [each.path for each in plan_of(fused, x, w)] == ["cutlass"] * 3
    for found, exact in zip(jax.jit(fused)(x, w), on_cpu(functools.partial(step, function), wide(x), wide(w))):
        assert_same(found, exact)


@pytest.mark.parametrize(
    "w, function, reason",
    [
        ((3, 3, 8, 8), convolution(), "do not tile"),
        ((3, 3, 8, 8), convolution((3, 3)), "do not tile"),
        ((1, 1, 8, 8), convolution((1, 2)), "do not tile"),
        ((1, 1, 8, 8), convolution(padding=((0, 0), (1, -1))), "do not tile"),
        ((1, 1, 8, 8), convolution(padding=((0, 0),) * 2, lhs_dilation=(2, 1)), "do not tile"),
        ((2, 2, 8, 8), convolution((2, 2), rhs_dilation=(1, 2)), "do not tile"),
        ((1, 1, 4, 8), convolution(feature_group_count=2), "grouped"),
        ((1, 1, 8, 8), convolution(batch_group_count=2), "grouped"),
        ((1, 1, 8, 8), convolution(numbers=("NCHW", "HWIO", "NHWC")), "in that order"),
        ((1, 1, 8, 8), convolution(numbers=("NHWC", "HWIO", "NWHC")), "in that order"),
    ],
)
def test_any_other_stays_with_xla_and_explain_says_why(w, function, reason):
    rng = np.random.default_rng(0)
    x, w = integers(rng, 2, 8, 8, 8), integers(rng, *w)
    (operation,) = plan_of(jc.fuse(function), x, w)
    assert operation.path == "xla" and reason in operation.reason and "convolved with" in operation.description
    assert_same(jax.jit(jc.fuse(function))(x, w), jax.jit(function)(x, w))


def test_a_flax_block_gets_its_biases_and_activations_fused(on_kernels):
    widths = ((16, (1, 1)), (16, (3, 3)), (64, (1, 1)))
    model = linen.Sequential([x for each in widths for x in (linen.Conv(*each, dtype=BF16), jax.nn.silu)])
    x = normal(np.random.default_rng(0), 2, 9, 9, 64)
    params = jax.tree.map(lambda each: each + 0.1, on_cpu(model.init, jax.random.PRNGKey(0), x))
    fused = jc.fuse(model.apply, implementation="cutlass")
    plan = plan_of(fused, params, x)
    assert [(each.path, "fused: add" in str(each)) for each in plan] == [
        ("cutlass", True),
        ("xla", False),
        ("cutlass", True),
    ]
    assert_close(jax.jit(fused)(params, x), on_cpu(model.apply, params, x), 0.02)


def test_a_patch_embedding_copies_nothing():
    function = jc.fuse(lambda x, w, bias: convolution((16, 16))(x, w) + bias)
    (operation,) = plan_of(function, spec(8, 224, 224, 3), spec(16, 16, 3, 768), spec(768))
    assert operation.path == "cutlass" and not operation.copies


def test_a_batch_that_is_sharded_or_symbolic():
    rng, function = np.random.default_rng(0), convolution((2, 2))
    x, w = integers(rng, 8, 4, 4, 8), integers(rng, 2, 2, 8, 8)
    exported = jax.export.export(jax.jit(jc.fuse(function)))(spec(*jax.export.symbolic_shape("b, 4, 4, 8")), w)
    assert_same(exported.call(x, w), function(x, w))
    with jax.set_mesh(jax.make_mesh((8,), ("data",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu"))):
        found = jax.jit(jc.fuse(function))(jax.device_put(x, jax.P("data")), w)
    assert found.sharding.spec[0] == "data"
    assert_same(found, function(x, w))
