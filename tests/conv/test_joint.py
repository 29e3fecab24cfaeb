"""The backward pass of a short depthwise filter is one kernel, and padding by hand costs no pass."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import BF16, F32, assert_close, normal, on_cpu, plan_of, spec
from windows import channels_last

import jax_cutlass as jc
from jax_cutlass.fusion.idioms import short_filters

SIDES = {"inside": lambda f: jax.grad(jc.fuse(f), (0, 1, 2)), "outside": lambda f: jc.fuse(jax.grad(f, (0, 1, 2)))}


@pytest.fixture
def any_size(monkeypatch, on_kernels, sm90):
    monkeypatch.setattr(short_filters, "MIN_ELEMENTS", 0)


def loss_of(padding, activation=jax.nn.silu, by_hand=False):
    def loss(x, w, bias, weights):
        image = jnp.pad(x, [(0, 0), padding, (0, 0)]) if by_hand else x
        z = lax.conv_general_dilated(
            image, w, (1,), [(0, 0) if by_hand else padding], None, None, channels_last(1), x.shape[-1]
        )
        return (activation(z + bias).astype(F32) * weights).sum()

    return loss


def check(loss, side, shape, taps, padding, dtype):
    rng, (batch, length, channels) = np.random.default_rng(0), shape
    shapes = shape, (taps, 1, channels), (channels,), (batch, length + sum(padding) - taps + 1, channels)
    arrays = [normal(rng, *each, dtype=dtype) for each in shapes]
    for found, exact in zip(jax.jit(SIDES[side](loss))(*arrays), on_cpu(jax.grad(loss, (0, 1, 2)), *map(F32, arrays))):
        assert_close(found, exact, 1e-5 if dtype == F32 else 1e-2)
    return plan_of(SIDES[side](loss), *arrays)


def is_joint(operation):
    return any("both gradients" in line for line in operation.details)


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize(
    "shape, taps, padding, dtype, by_hand",
    [
        ((3, 150, 24), 4, (3, 0), BF16, True),
        ((1, 70, 7), 3, (1, 1), F32, False),
        pytest.param((2, 99, 130), 7, (5, 6), F32, True, marks=pytest.mark.thorough),
        pytest.param((2, 60, 6), 3, (9, 8), F32, False, marks=pytest.mark.thorough),
        pytest.param((2, 80, 6), 2, (-2, -1), F32, False, marks=pytest.mark.thorough),
    ],
)
@pytest.mark.thorough
def test_one_kernel_gives_all_gradients(shape, taps, padding, dtype, by_hand, side, any_size):
    (operation,) = check(loss_of(padding, by_hand=by_hand), side, shape, taps, padding, dtype)
    assert is_joint(operation) and not operation.copies and not operation.unfused
    assert (
        operation.description.count(str(list(shape)).replace(" ", "")) == 2
    )  # The image and its gradient are unpadded.


@pytest.mark.thorough
def test_a_comparison_of_the_sums_is_not_repeated(any_size):
    operations = check(loss_of((3, 0), jax.nn.relu), "inside", (2, 40, 8), 4, (3, 0), F32)
    assert len(operations) == 3 and not any(map(is_joint, operations))


@pytest.mark.parametrize("side", SIDES)
def test_flax_s_causal_padding_costs_no_pass(side):
    layer = nn.Conv(1024, (4,), padding="CAUSAL", feature_group_count=1024)
    loss = lambda x, w, bias: jax.nn.silu(layer.apply({"params": dict(kernel=w, bias=bias)}, x)).sum()
    report = jc.explain(SIDES[side](loss), spec(8, 2048, 1024), spec(4, 1, 1024), spec(1024), arch="sm90")
    (operation,) = report.operations
    assert is_joint(operation) and "2051" not in str(report)


def test_padding_of_no_width_between_two_convolutions_is_folded_once():
    def layers(x, w):
        x = jc.conv_dgrad(x, w, input_shape=x.shape, groups=8)
        return jc.conv(jnp.pad(x, 0), w, groups=8)

    x, w = (normal(np.random.default_rng(0), *shape, dtype=F32) for shape in ((2, 9, 8), (3, 1, 8)))
    assert_close(jax.jit(jc.fuse(layers))(x, w), layers(x, w), 1e-5)


def test_padding_is_folded_inside_shard_map():
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2])
    layer = lambda x, w: jc.conv(jnp.pad(x, [(0, 0), (3, 0), (0, 0)]), w, padding="VALID", groups=1024)
    mapped = jax.shard_map(jc.fuse(layer), mesh=mesh, in_specs=(jax.P("data"), jax.P()), out_specs=jax.P("data"))
    assert "[4,2048,1024] conv" in str(jc.explain(mapped, spec(8, 2048, 1024), spec(4, 1, 1024), arch="sm90"))


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.thorough
def test_flaxs_causal_padding_is_folded_under_vmap(side, any_size):
    rng, layer = np.random.default_rng(0), nn.Conv(8, (4,), padding="CAUSAL", feature_group_count=8)
    arrays = [normal(rng, *shape, dtype=F32) for shape in ((3, 40, 8), (4, 1, 8), (8,))]

    def loss(x, w, bias):
        return jnp.sin(jax.vmap(lambda x: layer.apply({"params": {"kernel": w, "bias": bias}}, x))(x)).sum()

    operations = plan_of(SIDES[side](loss), *arrays)
    assert all(x.path == "cutlass" and "43" not in x.description for x in operations)
    for found, exact in zip(jax.jit(SIDES[side](loss))(*arrays), on_cpu(jax.grad(loss, (0, 1, 2)), *arrays)):
        assert_close(found, exact, 1e-5)
