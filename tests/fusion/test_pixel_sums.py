"""The sums of a batch norm or a group norm, and those of its derivative, are taken in the epilogues of convolutions."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bounds import calls_within_bound
from flax import linen
from jax import lax, nn
from support import BF16, F16, F32, normal

import jax_cutlass as jc
from jax_cutlass.backends import cost
from jax_cutlass.fusion.idioms import max_pools
from jax_cutlass.fusion.pixel_sums import frames
from jax_cutlass.lowering import kernel_call
from jax_cutlass.variants.conv import cudnn

thorough = functools.partial(pytest.param, marks=pytest.mark.thorough)
# Neither one image's pixels nor those of the batch fill their last tile.
IMAGES, CHANNELS, GROUPS = (3, 13, 19), 64, 8


@pytest.fixture(autouse=True)
def any_size(monkeypatch, sm90):
    monkeypatch.setattr(frames, "_MIN_ELEMENTS", 0)
    monkeypatch.setattr(max_pools, "_MIN_ELEMENTS", 0)


def widened(x):
    return x.astype(jnp.promote_types(x.dtype, F32))


def conv(x, w, strides=(1, 1), **options):
    return lax.conv_general_dilated(x, w, strides, "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"), **options)


def flax_batch(x, scale, bias, **options):
    """Returns the normalized array, and the running averages, as each of these norms does."""
    averages = {"mean": jnp.zeros_like(widened(bias)), "var": jnp.ones_like(widened(bias))}
    variables = {"params": {"scale": scale, "bias": bias}, "batch_stats": averages}
    return linen.BatchNorm(False, momentum=0.5, dtype=x.dtype, **options).apply(variables, x, mutable="batch_stats")


def flax_group(x, scale, bias, **options):
    return linen.GroupNorm(GROUPS, dtype=x.dtype, **options).apply({"params": {"scale": scale, "bias": bias}}, x), ()


def by_hand(x, scale, bias, axes=(0, 1, 2), through=lambda mean: mean):
    mean = through(widened(x).mean(axes, keepdims=True))
    variance = jnp.square(widened(x) - mean).mean(axes, keepdims=True)
    return ((widened(x) - mean) * lax.rsqrt(variance + 1e-5) * scale + bias).astype(x.dtype), ()


def loss_of(norm, activation=nn.relu, convolve=conv):
    def loss(params, x):
        first, shift, scale, bias, second = params
        y, others = norm(convolve(x, first) + shift, widened(scale), widened(bias))
        return jnp.sum(jnp.sin(widened(convolve(activation(y), second)))), others

    return loss


def drawn(mean=0, taps=3, dtype=BF16):
    draw = functools.partial(normal, np.random.default_rng(0), dtype=dtype)
    first, second = (draw(taps, taps, CHANNELS, CHANNELS, scale=1 / (8 * taps)) for _ in range(2))
    shift = (draw(CHANNELS).astype(F32) + mean).astype(dtype)
    return (first, shift, draw(CHANNELS), draw(CHANNELS), second), draw(*IMAGES, CHANNELS)


def gradient(loss):
    def function(params, x):
        (first, _, *others), returned = jax.grad(loss, has_aux=True)(params, x)
        return first, others, returned  # The shift's gradient is often zero but for roundings.

    return function


def pixel_sums(calls):
    """Returns how many float32 sums over pixels each kernel takes, leaving out the kernels that take none."""
    sums = ([x for x in call.kernel.ports or call.kernel.finish_ports if x.reduced == ("m",)] for call in calls)
    return [len(each) for each in sums if each]


def checked(loss, *args, inside=True):
    fused = gradient(jc.fuse(loss)) if inside else jc.fuse(gradient(loss))
    return pixel_sums(calls_within_bound(gradient(loss), fused, *args))


NORMS = {
    "Flax's BatchNorm": (flax_batch, nn.relu),
    "Flax's GroupNorm": (flax_group, nn.silu),
    "a variance about the mean": (functools.partial(flax_group, use_fast_variance=False), nn.gelu),
    "an instance norm": (functools.partial(by_hand, axes=(1, 2)), nn.silu),
    "no activation": (by_hand, lambda y: y),
}


@pytest.mark.parametrize("inside", [True, thorough(False)])
@pytest.mark.parametrize("name", [*list(NORMS)[:2], *map(thorough, list(NORMS)[2:])])
@pytest.mark.thorough
def test_the_convolutions_around_a_norm_take_its_sums(name, inside, on_kernels):
    assert checked(loss_of(*NORMS[name]), *drawn(), inside=inside) == [2, 2]


@pytest.mark.parametrize("options", [{"mean": 100, "taps": 1}, thorough({"mean": 100}), thorough({"dtype": F16})])
@pytest.mark.parametrize("name", [*map(thorough, list(NORMS)[:2]), list(NORMS)[2]])
@pytest.mark.thorough
def test_hard_inputs_are_as_accurate_as_in_jax(name, options, on_kernels):
    assert checked(loss_of(*NORMS[name]), *drawn(**options)) == [2, 2]


@pytest.mark.parametrize("name", [*list(NORMS)[:1], *map(thorough, list(NORMS)[1:3])])
@pytest.mark.thorough
def test_zeros_a_large_channel_and_squares_beyond_float16_are_as_in_jax(name, on_kernels):
    (first, shift, *others), x = drawn(taps=1, dtype=F16)
    group = CHANNELS // GROUPS
    first[..., :group], shift[:group], shift[-1] = 0, 0, 1e4
    assert checked(loss_of(*NORMS[name]), (first, shift, *others), x * F16(300)) == [2, 2]


def twice(x):
    return jnp.stack([x, -2 * x])


TRANSFORMS = {
    "jvp": lambda f, x: jax.jvp(jax.grad(f), (x,), (x,)),
    "a second derivative": lambda f, x: jax.grad(lambda x: jnp.sum(widened(jax.grad(f)(x)) ** 2))(x),
    "vmap": lambda f, x: jax.vmap(jax.grad(f))(twice(x)),
    "scan": lambda f, x: jax.grad(lambda x: lax.map(f, twice(x)).sum())(x),
}


@pytest.mark.parametrize("name", [*map(thorough, TRANSFORMS)])
def test_transformations_are_as_in_jax(name, on_kernels):
    def function(wrap, params, x):
        return TRANSFORMS[name](wrap(lambda x: loss_of(flax_batch, nn.silu)(params, x)[0]), x)

    plain, fused = (functools.partial(function, wrap) for wrap in (lambda f: f, jc.fuse))
    assert pixel_sums(calls_within_bound(plain, fused, *drawn(taps=1)))


@pytest.mark.thorough
def test_statistics_cross_a_named_axis(on_kernels):
    def loss(params, x):
        each = functools.partial(loss_of(functools.partial(flax_batch, axis_name="i")), params)
        losses, averages = jax.vmap(each, axis_name="i")(twice(x))
        return losses.sum(), averages

    assert len(checked(loss, *drawn())) == 2


def test_xla_is_expected_only_to_read_for_the_sums_of_a_norms_input(emulated):
    (w, shift, scale, bias, _), x = drawn()
    with kernel_call.watching() as calls:
        jax.jit(jc.fuse(lambda *args: flax_batch(conv(x, w) + shift, *args))).lower(widened(scale), widened(bias))
    ((spec, kernel),) = ((call.spec, call.kernel) for call in calls)
    expected = cudnn.epilogue_cycles(spec, kernel, spec.variant.convolution)
    assert pixel_sums(calls) == [2] and expected == cost.copying((x.nbytes + shift.nbytes) / 2, kernel.gpu)


@pytest.mark.parametrize("size", [2.0**70, thorough(2.0**-80)])
def test_an_array_is_scaled_before_it_is_squared(size, on_kernels):
    def function(w, x, sizes):
        y = widened(conv(x, w)) / widened(sizes)
        return y * lax.rsqrt((y * y).mean((1, 2), keepdims=True))

    (w, *_), x = drawn(taps=1)
    calls_within_bound(function, jc.fuse(function), w, (x * size).astype(BF16), np.full(CHANNELS, size, BF16))


def test_a_second_pass_corrects_a_float32_mean(on_kernels):
    def function(w, x):
        y = conv(x, w, preferred_element_type=widened(x).dtype) + 1000
        mean = y.mean((0, 1, 2))
        return y - (mean + (y - mean).mean((0, 1, 2)))

    (w, *_), x = drawn()
    assert pixel_sums(calls_within_bound(function, jc.fuse(function), w, x)) == [1]


def channels_first(x, w):
    return jax.vmap(lambda x: lax.conv_general_dilated(x[None], w.transpose(3, 2, 0, 1), (1, 1), "SAME")[0])(x)


def equinox_group(x, scale, bias):
    equinox = pytest.importorskip("equinox")
    layer = equinox.tree_at(lambda x: (x.weight, x.bias), equinox.nn.GroupNorm(GROUPS, CHANNELS), (scale, bias))
    return jax.vmap(layer)(x).astype(x.dtype), ()


def equinox_batch(x, scale, bias):
    equinox = pytest.importorskip("equinox")
    layer, state = equinox.nn.make_with_state(equinox.nn.BatchNorm)(CHANNELS, "batch", mode="batch", dtype=scale.dtype)
    layer = equinox.tree_at(lambda x: (x.weight, x.bias), layer, (scale, bias))
    y, state = jax.vmap(layer, (0, None), (0, None), axis_name="batch")(widened(x), state)
    return y.astype(x.dtype), state.get(layer.batch_state_index)


@pytest.mark.parametrize("norm", [equinox_group, thorough(equinox_batch)])
@pytest.mark.thorough
def test_equinox_has_its_channels_first(norm, on_kernels):
    (first, shift, *others), x = drawn()
    args = (first, shift[:, None, None], *others), x.transpose(0, 3, 1, 2)
    assert checked(loss_of(norm, nn.silu, channels_first), *args) == [2, 2]


@pytest.mark.frameworks
@pytest.mark.parametrize("name", ["BatchNormalization", "GroupNormalization"])
def test_the_convolutions_around_a_keras_norm_take_its_sums(name, on_kernels, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    kind = getattr(pytest.importorskip("keras").layers, name)

    def norm(x, *weights):
        layer = kind(dtype="mixed_bfloat16" if x.dtype == BF16 else x.dtype.name)
        layer.build(x.shape)
        averages = [each.value for each in layer.non_trainable_variables]
        return layer.stateless_call(weights, averages, x, **({"training": True} if averages else {}))

    assert checked(loss_of(norm), *drawn()) == [2, 2]


def with_inner_values(x, scale, bias):
    y, _ = flax_batch(x, scale, bias)
    return y, (x, y, (y > 0).mean(dtype=widened(x).dtype))


NEAR_MISSES = {
    "inner values are returned": (loss_of(with_inner_values), [2, 2]),
    "a norm of each row of pixels": (loss_of(functools.partial(by_hand, axes=(0, 2))), []),
    "a mean without a derivative": (loss_of(functools.partial(by_hand, through=lax.stop_gradient)), [2, 2]),
    "a comparison with the maximum": (loss_of(flax_batch, lambda y: y * (y == y.max(3, keepdims=True))), [2]),
    "a strided input gradient": (loss_of(flax_batch, convolve=functools.partial(conv, strides=(2, 2))), [2]),
    "a checkpoint": (jax.checkpoint(loss_of(flax_batch)), [2, 2, 2]),
}


@pytest.mark.parametrize("name", [*list(NEAR_MISSES)[:1], *map(thorough, list(NEAR_MISSES)[1:])])
@pytest.mark.thorough
def test_near_misses_are_as_in_jax(name, on_kernels):
    loss, counts = NEAR_MISSES[name]
    assert checked(loss, *drawn()) == counts


@pytest.mark.thorough
def test_the_kernels_that_write_the_parts_of_a_concatenation_take_its_sums(on_kernels):
    def joined(x, w):
        return jnp.concatenate([conv(x, w[..., :24]), conv(nn.tanh(x), w[..., 24:56]), x[..., :8]], 3)

    def loss(params, x):
        first, _, scale, bias, second = params
        y, _ = flax_group(joined(x, first), widened(scale), widened(bias))
        return jnp.sum(jnp.sin(widened(conv(y, second)))), ()

    assert checked(loss, *drawn()) == [2, 2]


def test_a_nan_stays_in_its_image(on_kernels):
    def function(params, x):
        return jax.grad(lambda x: loss_of(flax_group, nn.silu)(params, x)[0])(x)

    params, x = drawn()
    x[1, 0, 0, 0] = np.nan  # The last tile of the first image reads this pixel.
    with kernel_call.watching() as calls:
        result = np.asarray(jax.jit(jc.fuse(function))(params, x), F32)
    assert pixel_sums(calls) == [2, 2]
    assert np.isnan(result[1]).all() and np.isfinite(result[::2]).all()


@pytest.mark.parametrize(
    "window, strides, padding",
    [
        ((3, 3), (2, 2), "SAME"),
        thorough((2, 2), (2, 2), "VALID"),
        thorough((2, 3), (3, 2), ((1, 0), (2, 1))),
        thorough((2, 2), (1, 1), "SAME"),
    ],
)
@pytest.mark.thorough
def test_a_max_pool_keeps_the_taps_that_jax_selects(window, strides, padding, on_kernels):
    def function(x, weights):
        pooled, pull = jax.vjp(lambda x: linen.max_pool(x, window, strides, padding), x)
        return pooled, pull(weights[:, : pooled.shape[1], : pooled.shape[2]]), conv(x, jnp.ones((1, 1, 8, 8), BF16))

    # Small integers give many ties, and exact sums.
    x, weights = np.random.default_rng(0).integers(-3, 3, (2, 2, 12, 15, 8)).astype(BF16)
    x[0, 3, 4, 0], x[1, :4, :4, 1] = np.nan, -np.inf
    fused = jax.jit(jc.fuse(function))
    assert "select_and_scatter" not in fused.lower(x, weights).as_text()
    for ours, theirs in zip(*(jax.tree.leaves(each(x, weights)[:2]) for each in (fused, jax.jit(function)))):
        np.testing.assert_array_equal(np.asarray(ours, F32), np.asarray(theirs, F32))
