"""The sums of a norm in a training step are taken in the epilogue of the product before it."""

import functools

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bounds import calls_within_bound
from flax import linen
from jax import lax, nn
from jax.sharding import AxisType
from support import BF16, F16, F32, normal, on_cpu, plan_of, spec

import jax_cutlass as jc
from jax_cutlass.fusion.idioms import norms
from jax_cutlass.lowering import kernel_call

thorough = functools.partial(pytest.param, marks=pytest.mark.thorough)
ROWS, WIDTH, HIDDEN = (2, 20), 136, 72


@pytest.fixture
def any_size(monkeypatch, sm90):
    """Kernels take the sums of any norm, however small it is."""
    monkeypatch.setattr(norms, "_MIN_ELEMENTS", 0)
    monkeypatch.setattr(norms, "_MIN_TERMS", 0)


def widened(x):
    return x.astype(jnp.promote_types(x.dtype, F32))


def flax_rms(x, scale, _):
    return linen.RMSNorm(dtype=x.dtype).apply({"params": {"scale": scale}}, x)


def flax_layer(x, scale, bias, **options):
    return linen.LayerNorm(dtype=x.dtype, **options).apply({"params": {"scale": scale, "bias": bias}}, x)


def scaled_after_rounding(x, scale, _, exponent=2):
    return (widened(x) * lax.rsqrt(jnp.mean(widened(x) ** exponent, -1, keepdims=True) + 1e-6)).astype(x.dtype) * scale


def one_row(x, scale, _):
    """Normalizes one row, as Equinox's layers do under `vmap`."""
    wide = widened(x)
    return (scale * (wide * lax.rsqrt(jnp.mean(wide * wide) + 1e-5))).astype(x.dtype)


def equinox_norm(kind, x, scale, bias):
    layer = equinox.tree_at(lambda x: (x.weight, x.bias), kind(x.shape[-1]), (scale, bias))
    return jax.vmap(jax.vmap(layer))(x)


def by_deviation(x, scale, bias):
    """Normalizes one row by hand, with the unbiased deviation."""
    return ((widened(x) - widened(x).mean()) / (widened(x).std(ddof=1) + 1e-6) * scale + bias).astype(x.dtype)


def about_first(x, scale, _):
    """Divides by the distance from the row's first element, which is not its mean."""
    gaps = widened(x) - widened(x[..., :1])
    return (gaps * lax.rsqrt(jnp.mean(gaps * gaps, -1, keepdims=True)) * scale).astype(x.dtype)


equinox_layer = functools.partial(equinox_norm, equinox.nn.LayerNorm)
flax_two_passes = functools.partial(flax_layer, use_fast_variance=False)

# Each has the count of its sums.
NORMS = {
    "Flax's RMSNorm": (flax_rms, 1),
    "Flax's LayerNorm": (flax_layer, 2),
    "Equinox's LayerNorm": (equinox_layer, 2),
    "Equinox's RMSNorm": (functools.partial(equinox_norm, equinox.nn.RMSNorm), 1),
    "Flax's LayerNorm in two passes": (flax_two_passes, 2),
    "std": (jax.vmap(jax.vmap(by_deviation, (0, None, None)), (0, None, None)), 2),
    "another centre": (about_first, 1),
    "scaled after rounding": (scaled_after_rounding, 1),
    "a float exponent, as in Keras": (functools.partial(scaled_after_rounding, exponent=2.0), 1),
    "standardize": (lambda x, scale, bias: (nn.standardize(widened(x)) * scale + bias).astype(x.dtype), 2),
    "vmap": (jax.vmap(jax.vmap(one_row, (0, None, None)), (0, None, None)), 1),
}


def block(norm, params, x, residual):
    down, scale, bias, up = params
    h = residual + x @ down
    return norm(h, scale, bias) @ up, h


def loss_of(norm):
    def loss(params, x, residual):
        y, h = block(norm, params, x, residual)
        return jnp.sum(jnp.sin(widened(y))) + jnp.sum(jnp.sin(widened(h)))

    return loss


def drawn(rows=ROWS, dtype=BF16):
    draw = functools.partial(normal, np.random.default_rng(0), dtype=dtype)
    params = draw(HIDDEN, WIDTH, scale=0.1), draw(WIDTH), draw(WIDTH), draw(WIDTH, HIDDEN, scale=0.1)
    return params, draw(*rows, HIDDEN), draw(*rows, WIDTH)


def row_sums(calls):
    """Returns how many sums of rows each kernel takes, leaving out the kernels that take none."""
    sums = ([x for x in call.kernel.graph.outputs if x.reduction and len(x.labels) == 2] for call in calls)
    return [len(each) for each in sums if each]


def gradient(norm):
    return jax.grad(loss_of(norm), (0, 1, 2))


@pytest.mark.parametrize("inside", [True, thorough(False)])
@pytest.mark.parametrize("name", [*list(NORMS)[:3], *map(thorough, list(NORMS)[3:])])
@pytest.mark.thorough
def test_the_kernel_before_a_norm_takes_its_sums(name, inside, on_kernels, any_size):
    norm, *counts = NORMS[name]
    fused = jax.grad(jc.fuse(loss_of(norm)), (0, 1, 2)) if inside else jc.fuse(gradient(norm))
    assert row_sums(calls_within_bound(gradient(norm), fused, *drawn((2, 2500) if on_kernels else ROWS))) == counts


def with_residual(change, dtype=BF16):
    params, x, residual = drawn(dtype=dtype)
    return params, x, change(residual.astype(F32)).astype(dtype)


def with_constant_row(value):
    """Returns arguments for which the first row of the norm's input is constant, and not exact before it is rounded."""
    (down, *params), x, residual = drawn()
    down[0], x[0, 0], residual[0, 0] = 1, 0, value
    x[0, 0, 0] = value * 2**-10
    return (down, *params), x, residual


HAZARDS = {
    "a mean of 100 deviations": lambda: with_residual(lambda x: x + 100),
    "a column of 1e4": lambda: with_residual(lambda x: np.where(np.arange(WIDTH) == 7, 1e4, x)),
    "float16 whose squares overflow": lambda: with_residual(lambda x: 1000 * x, F16),
    "a row of zeros": lambda: with_constant_row(0),
    "a constant row": lambda: with_constant_row(8192),
}


@pytest.mark.parametrize("norm", [thorough(flax_rms), flax_layer, equinox_layer, thorough(flax_two_passes)])
@pytest.mark.parametrize("name", [*list(HAZARDS)[:1], *map(thorough, list(HAZARDS)[1:])])
@pytest.mark.sampled
@pytest.mark.thorough
def test_hard_inputs_are_as_accurate_as_in_jax(name, norm, emulated, any_size):
    assert len(row_sums(calls_within_bound(gradient(norm), jc.fuse(gradient(norm)), *HAZARDS[name]()))) == 1


@pytest.mark.frameworks
@pytest.mark.parametrize("arguments", [drawn, *HAZARDS.values()], ids=["normal", *HAZARDS])
@pytest.mark.parametrize("name, count", [("LayerNormalization", 2), ("RMSNormalization", 1)])
def test_the_kernel_before_a_keras_norm_takes_its_sums(name, count, arguments, emulated, any_size, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    kind = getattr(pytest.importorskip("keras").layers, name)

    def norm(x, *weights):
        layer = kind(dtype=x.dtype.name)
        layer.build(x.shape)
        return layer.stateless_call(weights[:count], [], x)[0]

    assert row_sums(calls_within_bound(gradient(norm), jc.fuse(gradient(norm)), *arguments())) == [count]


def test_the_mean_is_that_of_the_values_as_they_are_stored(emulated, any_size):
    params, *others = with_constant_row(64)
    function = lambda params, x, residual: flax_layer(residual + x @ params[0], *params[1:3])
    with kernel_call.watching() as calls:
        result = jax.jit(jc.fuse(with_statistics(function)))(params, *others)[0]
    assert row_sums(calls)[0] == 2
    np.testing.assert_array_equal(result[0, 0], params[2])


def with_statistics(function):
    """Returns the function with its derivative, which reads the norm's statistics too."""

    def both(params, *args):
        y, pull = jax.vjp(function, params, *args)
        return y, pull(y @ params[3] @ params[0])

    return both


@pytest.mark.parametrize("norm", [flax_layer, thorough(equinox_layer)])
@pytest.mark.thorough
def test_a_nan_stays_in_its_row(norm, emulated, any_size):
    params, x, residual = drawn()
    residual[1, 3, 5] = np.nan
    with kernel_call.watching() as calls:
        results = jax.jit(jc.fuse(gradient(norm)))(params, x, residual)
    assert row_sums(calls) == [2]
    plain = on_cpu(gradient(norm), params, x, residual)
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(np.isnan(a), np.isnan(b)), results, plain)


def scanned(params, x, residual):
    def layer(h, _):
        return h + block(flax_rms, params, x * h[..., :HIDDEN], h)[0] @ params[0], None

    return jnp.sum(jnp.sin(widened(lax.scan(jax.checkpoint(layer), residual, length=2)[0])))


def with_inner_values(params, x, residual):
    h = residual + x @ params[0]
    squares = jnp.sum(widened(h) ** 2, -1, keepdims=True)
    return (widened(h) * lax.rsqrt(squares)).astype(h.dtype) @ params[3], squares


TRANSFORMED = {
    "jvp": lambda *args: jax.jvp(gradient(flax_rms), args, args),
    "vmap": lambda params, *args: jax.vmap(gradient(flax_rms), (None, 0, 0))(params, *args),
    "a second derivative": jax.grad(lambda *args: jnp.sum(widened(gradient(flax_rms)(*args)[2]) ** 2), (0, 2)),
    "scan and remat": jax.grad(scanned, (0, 1, 2)),
    "vmap of a variance": lambda params, *args: jax.vmap(gradient(flax_two_passes), (None, 0, 0))(params, *args),
    "inner values": with_inner_values,
    "stop_gradient": gradient(lambda x, scale, _: x * lax.stop_gradient(flax_rms(x, scale, _))),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", TRANSFORMED)
def test_transformations_are_as_accurate_as_in_jax(name, emulated, any_size):
    calls = calls_within_bound(TRANSFORMED[name], jc.fuse(TRANSFORMED[name]), *drawn())
    assert calls if name == "jvp" else row_sums(calls)  # A product and its tangent are the halves of one kernel.


def over(axes):
    return lambda x, *_: (widened(x) * lax.rsqrt(jnp.mean(widened(x) ** 2, axes, keepdims=True))).astype(x.dtype)


MISSES = {
    "another axis": over(1),
    "two axes": over((1, 2)),
    "a softmax": lambda x, *_: nn.softmax(widened(x)).astype(x.dtype),
    "a centre for each column": lambda x, scale, bias: (over(-1)(widened(x) - bias) * scale).astype(x.dtype),
    "a variance with frozen weights": lambda x, *weights: equinox_layer(x, *lax.stop_gradient(weights)),
    "cubes": functools.partial(scaled_after_rounding, exponent=3.0),
    "squares in 16 bits": lambda x, *_: x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True)),
}


def has_sums(function, *args, arch="sm90"):
    return any("float32[8,1024]" in x.description for x in jc.explain(function, *args, arch=arch).operations)


LARGE = (spec(2048, 1024), spec(1024), spec(1024), spec(1024, 2048)), spec(8, 1024, 2048), spec(8, 1024, 1024)


@pytest.mark.parametrize("name", MISSES)
def test_near_misses_stay_with_xla(name):
    forward = lambda norm: plan_of(jc.fuse(gradient(norm)), *LARGE)[0]
    assert "mean" in forward(over(-1)).epilogue and forward(MISSES[name]).epilogue == ("residual",)


def test_inference_leaves_the_whole_norm_to_xla():
    assert not has_sums(jc.fuse(functools.partial(block, scaled_after_rounding)), *LARGE)
    assert has_sums(jc.fuse(gradient(scaled_after_rounding)), *LARGE)


@pytest.mark.parametrize("cause", ["sm80", "invariance", "mesh", "few rows"])
def test_the_sums_stay_with_xla_elsewhere(cause, monkeypatch):
    params, x, residual = LARGE
    assert has_sums(jc.fuse(gradient(flax_rms)), *LARGE)
    if cause == "invariance":
        monkeypatch.setenv("JAX_CUTLASS_BATCH_INVARIANT", "1")
    elif cause == "mesh":
        mesh = jax.make_mesh((2,), ("width",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
        residual = residual.update(sharding=jax.NamedSharding(mesh, jax.P(None, None, "width")))
    elif cause == "few rows":
        monkeypatch.setattr(norms, "_MIN_ELEMENTS", 2**24)
    assert not has_sums(jc.fuse(gradient(flax_rms)), params, x, residual, arch="sm80" if cause == "sm80" else "sm90")
