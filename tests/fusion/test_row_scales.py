"""In inference, an RMSNorm between two kernels is divided between their epilogues."""

import functools
import types

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bounds import calls_within_bound
from flax import linen
from jax import lax, nn
from jax.sharding import AxisType
from support import BF16, F16, F32, normal, on_cpu, spec

import jax_cutlass as jc
from jax_cutlass.fusion.idioms import norms, row_scales
from jax_cutlass.lowering import kernel_call

thorough = functools.partial(pytest.param, marks=pytest.mark.thorough)
ROWS, TERMS, WIDTH, HIDDEN = (2, 20), 72, 136, 80


@pytest.fixture
def any_size(monkeypatch, sm90):
    """Any norm is divided, however small it is."""
    monkeypatch.setattr(norms, "_MIN_ELEMENTS", 0)
    monkeypatch.setattr(norms, "_MIN_TERMS", 0)
    monkeypatch.setattr(row_scales._Estimates, "gains", lambda *_: True)


def widened(x):
    return x.astype(jnp.promote_types(x.dtype, F32))


def inverse(x, axis=-1):
    return lax.rsqrt(jnp.mean(widened(x) ** 2, axis, keepdims=True) + 1e-6)


def flax_rms(x, scale):
    return linen.RMSNorm(dtype=x.dtype).apply({"params": {"scale": scale}}, x)


def equinox_rms(x, scale):
    layer = equinox.tree_at(lambda x: x.weight, equinox.nn.RMSNorm(x.shape[-1], use_bias=False), scale)
    return jax.vmap(jax.vmap(layer))(x)


NORMS = {
    "Flax": flax_rms,
    "Equinox": equinox_rms,
    "scaled after rounding": lambda x, scale: (widened(x) * inverse(x)).astype(x.dtype) * scale,
    "Gemma": lambda x, scale: (x * inverse(x) * (1 + scale)).astype(x.dtype),
    "divided": lambda x, scale: (3 * x / jnp.sqrt((widened(x) ** 2).sum(-1, keepdims=True)) * scale).astype(x.dtype),
    "no weight": lambda x, _: (x * inverse(x)).astype(x.dtype),
}
LAYERS = {
    "gate": lambda y, gate, up: nn.silu(y @ gate) * (y @ up),
    "bias": lambda y, gate, up: nn.gelu(y @ up + gate[0]),
    "one weight": lambda y, gate, up: (lambda a, b: nn.silu(a) * b)(*jnp.split(y @ jnp.hstack([gate, up]), 2, -1)),
}


def block(norm=flax_rms, layer=LAYERS["gate"]):
    def function(params, x, residual):
        down, scale, gate, up = params
        h = residual + x @ down
        return layer(norm(h, scale), gate, up), h

    return function


def drawn(rows=ROWS, change=lambda x: x):
    draw = functools.partial(normal, np.random.default_rng(0), dtype=BF16)
    params = draw(TERMS, WIDTH, scale=0.1), draw(WIDTH), *(draw(WIDTH, HIDDEN, scale=0.1) for _ in range(2))
    x = draw(*rows, TERMS)
    x[0, 0] = 0
    return params, x, change(draw(*rows, WIDTH).astype(F32)).astype(BF16)


def is_divided(calls):
    """Returns whether a kernel writes the norm's input, its weighted copy and the sums of its squares."""
    return [False, False, True] in (sorted(bool(x.reduction) for x in call.kernel.graph.outputs) for call in calls)


def check(function, *args):
    return is_divided(calls_within_bound(function, jc.fuse(function), *args))


@pytest.mark.parametrize("name", [*list(NORMS)[:1], *map(thorough, list(NORMS)[1:])])
def test_a_norm_is_divided_between_the_kernels_around_it(name, on_kernels, any_size):
    assert check(block(NORMS[name]), *drawn((2, 2500) if on_kernels else ROWS))


@pytest.mark.thorough
@pytest.mark.parametrize("name", list(LAYERS)[1:])
def test_the_scale_comes_before_the_rest_of_an_epilogue(name, emulated, any_size):
    assert check(block(layer=LAYERS[name]), *drawn())


@pytest.mark.thorough
def test_the_input_may_be_float32(emulated, any_size):
    params, x, residual = drawn()
    function = block(lambda h, scale: flax_rms(h, scale).astype(scale.dtype))
    assert check(function, params, x, residual.astype(F32))


HAZARDS = {
    "a mean of 100 deviations": lambda x: x + 100,
    "a column of 1e4": lambda x: np.where(np.arange(WIDTH) == 7, 1e4, x),
    "a row of zeros": lambda x: x * (np.arange(ROWS[1]) > 0)[:, None],
    "values of 1e15": lambda x: x * 1e15,
}


@pytest.mark.parametrize("name", HAZARDS)
def test_hard_inputs_are_as_accurate_as_in_jax(name, emulated, any_size):
    assert check(block(), *drawn(change=HAZARDS[name]))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_nan_stays_in_its_row(value, emulated, any_size):
    params, x, residual = drawn()
    residual[1, 3, 5] = value
    with kernel_call.watching() as calls:
        result, _ = jax.jit(jc.fuse(block()))(params, x, residual)
    assert is_divided(calls)
    np.testing.assert_array_equal(np.isnan(result), np.isnan(on_cpu(block(), params, x, residual)[0]))


def loss(params, x, residual):
    return jnp.sum(jnp.sin(widened(block(layer=LAYERS["bias"])(params, x, residual)[0])))


def scanned(params, x, residual):
    return lax.scan(lambda h, _: block()(params, x, h)[::-1], residual, length=2)


TRANSFORMED = {
    "scan": scanned,
    "vmap": lambda params, *args: jax.vmap(block(NORMS["Gemma"]), (None, 0, 0))(params, *args),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", TRANSFORMED)
def test_transformations_are_as_accurate_as_in_jax(name, emulated, any_size):
    assert check(TRANSFORMED[name], *drawn())


def large(dtype=BF16, terms=2048):
    shapes = (terms, 1024), (1024,), (1024, 3072), (1024, 3072), (8, 1024, terms), (8, 1024, 1024)
    *params, x, residual = (spec(*shape).update(dtype=dtype) for shape in shapes)
    return params, x, residual


def has_scales(function, *args, arch="sm90"):
    """Returns whether the first kernel has two results of the norm's size."""
    first = jc.explain(jc.fuse(function), *args, arch=arch).operations[0]
    return first.description.partition("->")[2].count("float16[8,1024,1024]") == 2


MISSES = {
    "another axis": block(lambda x, scale: (x * inverse(x, 1) * scale).astype(x.dtype)),
    "a bias": block(lambda x, scale: (x * inverse(x) + scale).astype(x.dtype)),
    "a mean": block(lambda x, scale: ((x - widened(x).mean(-1, keepdims=True)) * inverse(x)).astype(x.dtype)),
    "a variance": block(lambda x, scale: (x * lax.rsqrt(widened(x).var(-1, keepdims=True))).astype(x.dtype)),
    "a square": block(lambda x, scale: (x * inverse(x) * x).astype(x.dtype)),
    "a scale that is no norm's": block(lambda x, scale: x * x.max(-1, keepdims=True) * scale),
    "a weight that waits": block(lambda x, scale: (x * inverse(x) * x[0, 0]).astype(x.dtype)),
    "the result is returned": block(layer=lambda y, *weights: (LAYERS["gate"](y, *weights), y)),
    "a bare product": block(layer=lambda y, gate, up: y @ up),
    "float32 sums": block(layer=lambda y, gate, up: nn.gelu(jnp.matmul(y, up, preferred_element_type=F32))),
    "training": jax.grad(loss),
    "training with frozen weights": jax.grad(loss, (1, 2)),
}


@pytest.mark.parametrize("name", MISSES)
def test_near_misses_stay_with_xla(name):
    assert not has_scales(MISSES[name], *large())


@pytest.mark.parametrize("cause", ["sm80", "invariance", "mesh", "float16", "memory", "no gain"])
def test_the_norm_stays_with_xla_elsewhere(cause, monkeypatch):
    assert has_scales(block(), *large())
    params, x, residual = large(F16 if cause == "float16" else BF16, 4096 if cause == "memory" else 2048)
    if cause == "invariance":
        monkeypatch.setenv("JAX_CUTLASS_BATCH_INVARIANT", "1")
    elif cause == "mesh":
        mesh = jax.make_mesh((2,), ("width",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
        residual = residual.update(sharding=jax.NamedSharding(mesh, jax.P(None, None, "width")))
    elif cause == "no gain":
        monkeypatch.setattr(row_scales, "cost", types.SimpleNamespace(moving=lambda *_: -np.inf))
    assert not has_scales(block(), params, x, residual, arch="sm80" if cause == "sm80" else "sm90")


@pytest.mark.thorough
@pytest.mark.parametrize("dtype, terms", [(jnp.int8, -1), (jnp.int4, 32)])
def test_the_next_weight_may_be_quantized(dtype, terms, emulated, any_size):
    params, x, residual = drawn()
    weight = jc.quantize(params[3], dtype, block=(terms, 1))
    function = block(layer=lambda y, *_: nn.gelu(y @ weight.dequantize().astype(y.dtype)))
    assert check(function, params, x, residual)
