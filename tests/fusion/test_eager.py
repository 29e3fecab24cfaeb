"""Calls outside `jit` compile once, as JAX's own do."""

import contextlib
import functools
import gc
import inspect
import weakref
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import BF16, F32, assert_close, assert_same, integers, normal, wide

import jax_cutlass as jc
from jax_cutlass.api import eager, shapes
from jax_cutlass.plan import tuning_file
from jax_cutlass.runtime import ffi

forced = functools.partial(jc.fuse, implementation="cutlass")
rng = np.random.default_rng(0)
X, W = normal(rng, 16, 16), normal(rng, 16, 16, scale=0.25)


@contextlib.contextmanager
def no_compilation():
    events = []
    jax.monitoring.register_event_duration_secs_listener(listener := lambda event, *_, **__: events.append(event))
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    assert not [event for event in events if event.endswith("backend_compile_duration")]


def layer(h):
    return jnp.tanh(h @ W)


step, unfinished, advance = lambda h, _: (layer(h), None), lambda c: c[0] < 2, lambda c: (c[0] + 1, layer(c[1]))
jitted = jax.jit(lambda h: lax.scan(lambda h, _: (layer(h), None), h, length=2)[0])
CALLS = {
    "scan": lambda x: lax.scan(step, x, length=2)[0],
    "while": lambda x: lax.while_loop(unfinished, advance, (0, x))[1],
    "cond": lambda x: lax.cond(x[0, 0] < 99, layer, jnp.sin, x),
    "jit": jitted,
    "checkpoint": jax.checkpoint(layer),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_fused_function_compiles_once(name, emulated):
    x = jnp.asarray(X)
    assert_close(forced(CALLS[name])(x), CALLS[name](x), 2e-2)
    with no_compilation():
        forced(CALLS[name])(x)
    assert emulated


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.thorough
def test_a_gradient_compiles_once(inside, emulated):
    loss, x = lambda x: jitted(x).astype(F32).sum(), jnp.asarray(X)
    gradient = jax.grad(forced(loss)) if inside else forced(jax.grad(loss))
    assert_close(gradient(x), jax.grad(loss)(x), 3e-2)
    with no_compilation():
        gradient(x)
    assert emulated


@pytest.mark.thorough
def test_a_rewritten_body_lives_no_longer_than_its_function():
    function = jax.jit(lambda x: jnp.tanh(x @ x))
    jc.fuse(function)(X)
    body = weakref.ref(function.trace(X).jaxpr)
    del function
    gc.collect()
    assert body() is None


gemm = functools.partial(jc.gemm, implementation="cutlass")
SCALED = {
    "an epilogue": (lambda x, w, s: gemm(x, w, epilogue=lambda acc: acc * s), lambda y, s: y * s),
    "two numbers": (lambda x, w, s: gemm(x, w, epilogue=lambda acc: acc / s - (s + 9)), lambda y, s: y / s - (s + 9)),
    "alpha": (lambda x, w, s: gemm(x, w, alpha=float(s)), lambda y, s: y * s),
    "fuse": (lambda x, w, s: forced(lambda: jnp.minimum(x @ w, s))(), np.minimum),
}


@pytest.mark.parametrize("name", SCALED)
@pytest.mark.parametrize("numbers", [(0.5, -0.25), (2, 4)])
def test_another_number_compiles_nothing(name, numbers, emulated):
    (ours, plain), (x, w) = SCALED[name], (jnp.asarray(integers(rng, 16, 16)) for _ in range(2))
    results = [ours(x, w, numbers[0])]
    with no_compilation():
        results.append(ours(x, w, numbers[1]))
    for result, number in zip(results, numbers):
        assert_same(result, plain(wide(x) @ wide(w), number))
    assert len(emulated) == 1


def test_gelu_keeps_its_short_form(emulated):
    for scale in (0.3, 0.7):
        result = gemm(X, W, epilogue=lambda acc, scale=scale: jax.nn.gelu(acc) * scale)
        assert_close(result, jax.nn.gelu(wide(X) @ wide(W)) * scale, 1e-2)
    (kernel,) = emulated
    assert "quick_falling" in [node.op for node in kernel.graph.nodes]


NUMBERS = [{"epilogue": lambda acc: acc * 0.3}, {"alpha": 2}, {"bias": 0.3}]


@pytest.mark.parametrize("options", NUMBERS)
def test_a_tuning_entry_applies_to_an_epilogue_with_a_number(options, emulated, sm90, tmp_path, monkeypatch):
    function, name = functools.partial(gemm, **options), "warp_multistage_64x64_w32x32_m8"
    jax.jit(function)(X, W)
    entry = tuning_file.Entry(gpu=emulated[0].gpu.model, problem=emulated[0].key, path="cutlass", config=name)
    tuning_file.store(tmp_path / "tuning.json", [entry])
    monkeypatch.setenv("JAX_CUTLASS_TUNING_FILE", str(tmp_path / "tuning.json"))
    function(jnp.asarray(X), jnp.asarray(W))
    assert not emulated[0].tuned and emulated[-1].tuned


def test_a_damaged_tuning_file_stops_only_a_kernel(emulated, sm90, tmp_path, monkeypatch):
    (tmp_path / "tuning.json").write_text("{")
    monkeypatch.setenv("JAX_CUTLASS_TUNING_FILE", str(tmp_path / "tuning.json"))
    assert_close(jc.gemm(X, W, implementation="xla", **NUMBERS[0]), wide(X) @ wide(W) * 0.3, 1e-2)
    with pytest.raises(tuning_file.TuningFileError):
        gemm(X, W, **NUMBERS[0])


def test_numbers_pass_the_transfer_guard():
    x = jnp.ones((2, 2))
    with jax.transfer_guard("disallow"):
        results = [jc.gemm(x, x, **options) for options in NUMBERS]
        results += [jc.gemm(x, x, alpha=0.5), jc.fuse(lambda: jax.nn.relu6(x @ x))()]
    assert [result[0, 0] for result in results] == pytest.approx([0.6, 4, 2.3, 1, 2])


def test_a_zero_keeps_its_sign():
    x = jnp.ones((2, 2))
    for function in (lambda s: jc.gemm(x, x, alpha=s), lambda s: jc.gemm(x, x, epilogue=lambda acc: acc * s)):
        assert [np.signbit(function(zero)[0, 0]) for zero in (0.0, -0.0)] == [False, True]


def test_a_warm_call_with_plain_options_runs_no_python_of_the_operation():
    x, w = jnp.asarray(X), jnp.asarray(W)
    for options in ({}, {"bias": w[0], "activation": "relu", "preferred_element_type": F32}, {"c": x, "beta": 0.5}):
        first = jc.gemm(x, w, **options)
        with mock.patch.object(shapes, "matmul", side_effect=AssertionError):
            np.testing.assert_array_equal(wide(jc.gemm(x, w, **options)), wide(first))


def test_a_warm_call_reads_the_quantized_array_that_it_is_given():
    x, values = jnp.ones((2, 2), BF16), jnp.array([[1, 2], [3, 4]], jnp.int8)
    first, second = (jc.QuantizedArray(values, jnp.array(scales), block=(-1, 1)) for scales in ([1.0, 2], [3.0, 4]))
    assert jc.gemm(x, first)[0].tolist() == [4, 12]
    with mock.patch.object(shapes, "matmul", side_effect=AssertionError):
        assert jc.gemm(x, second)[0].tolist() == [12, 24]
    assert jc.gemm(x, jc.QuantizedArray(values, jnp.array([1.0, 2]), block=(1, -1)))[0].tolist() == [7, 10]


def test_a_warm_call_has_the_defaults_of_gemm():
    operation = inspect.unwrap(jc.gemm)
    assert jc.gemm.__defaults__ == operation.__defaults__
    assert jc.gemm.__kwdefaults__.items() <= operation.__kwdefaults__.items()


def test_a_warm_call_sees_what_has_changed(monkeypatch):
    x, scale = jnp.ones((2, 2), BF16), [2]
    epilogue = lambda acc: acc * scale[0]
    for scale[0] in (2, 3):
        assert jc.gemm(x, x, epilogue=epilogue)[0, 0] == 2 * scale[0]
    jc.gemm(x, x, trans_a=True)
    with pytest.raises(ValueError, match="trans_a=1 is not allowed"):
        jc.gemm(x, x, trans_a=1)
    with pytest.raises(ValueError, match=r"trans_a=0\.5 is not allowed"):
        jc.gemm(x, x, trans_a=0.5)
    with monkeypatch.context() as patch:
        patch.setenv("JAX_CUTLASS_DISABLE", "1")
        gemm(x, x)
    with pytest.raises(NotImplementedError, match="the platform is cpu"):
        gemm(x, x)


def warm(*args, **options):
    """Returns the result of a call whose numbers are on the device by now."""
    first, _, last = (jc.gemm(*args, **options) for _ in range(3))
    assert first.dtype == last.dtype and first.committed == last.committed and first.sharding == last.sharding
    np.testing.assert_array_equal(first, last)
    return last


def test_a_number_that_recurs_is_transferred_no_more():
    x = jnp.ones((2, 2))
    assert warm(x, x, bias=x[0], alpha=0.75, c=x, beta=0.25)[0, 0] == 2.75
    with mock.patch.object(eager._Call, "with_numbers", side_effect=AssertionError):
        assert jc.gemm(x, x, bias=x[0], alpha=0.75, c=x, beta=0.25)[0, 0] == 2.75


def test_a_number_on_the_device_serves_only_where_it_fits():
    x, (first, second) = jnp.ones((2, 2)), jax.devices("cpu")[:2]
    assert jax.jit(lambda: sum(jc.gemm(x, x, alpha=0.2) for _ in range(3)))()[0, 0] == pytest.approx(1.2)
    assert warm(x, x, alpha=0.2)[0, 0] == pytest.approx(0.4)
    assert jax.jit(lambda: jc.gemm(x, x, alpha=0.2))()[0, 0] == pytest.approx(0.4)
    with jax.enable_x64(True):
        double = x.astype(jnp.float64)
        assert warm(double, double, alpha=0.1)[0, 0] == 0.2
    assert warm(x, x, alpha=0.1).dtype == F32
    with jax.enable_x64(True):
        assert warm(double, double, alpha=0.1)[0, 0] == 0.2
    mesh = jax.make_mesh((2,), ("x",), devices=[first, second])
    for place in (first, second, jax.NamedSharding(mesh, jax.P())):
        y = jax.device_put(x, place)
        with jax.transfer_guard("disallow"):
            result = [jc.gemm(y, y, alpha=0.1) for _ in range(3)][-1]
        assert result.devices() == y.devices() and np.asarray(result)[0, 0] == pytest.approx(0.2)
    with jax.set_mesh(mesh):
        warm(x, x, alpha=0.1), warm(x, x, alpha=0.7)
    assert not warm(x, x, alpha=0.7).committed
    with jax.debug_infs(True):
        assert warm(x, x, bias=-np.inf, activation="relu")[0, 0] == 0


@pytest.mark.parametrize(("transform", "alpha"), [(lambda fn: fn, 0.375), (jax.jit, 0.625), (jc.fuse, 0.875)])
def test_a_number_survives_the_deletion_of_every_array(transform, alpha):
    x = jnp.ones((2, 2))
    before = jax.live_arrays()
    warm(x, x, alpha=alpha)
    for array in [each for each in jax.live_arrays() if not any(each is old for old in before)]:
        array.delete()
    assert transform(lambda: jc.gemm(x, x, alpha=alpha))()[0, 0] == 2 * alpha
    assert warm(x, x, alpha=alpha)[0, 0] == 2 * alpha


@pytest.mark.thorough
def test_a_warm_call_keeps_no_function_of_the_user_s():
    x, activation = jnp.ones((2, 2)), lambda acc: acc + 1
    assert warm(x, x, activation=activation)[0, 0] == 3
    function = weakref.ref(activation)
    del activation
    gc.collect()
    assert function() is None


def test_a_warm_call_overwrites_no_argument(emulated):
    x = jnp.asarray(X)
    with mock.patch.object(ffi, "launch", wraps=ffi.launch) as launch:
        gemm(x, x, x)
    assert launch.call_args.args[4] == {}
