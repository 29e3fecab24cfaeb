"""JAX's tools see and do with `fuse` and the operations what they would without them."""

import functools
import gc
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, jet
from jax.experimental.xla_metadata import set_xla_metadata
from support import F32, assert_close, lower_for_cuda, normal, plan_of, spec

import jax_cutlass as jc
from jax_cutlass.runtime import compiler, ffi

forced = functools.partial(jc.fuse, implementation="cutlass")
rng = np.random.default_rng(0)
X, W = (normal(rng, 16, 16, dtype=F32, scale=0.25) for _ in range(2))


def test_it_is_a_decorator_with_options():
    @jc.fuse(implementation="cutlass")
    def product(x, w):
        """Multiplies."""
        return x @ w

    assert (product.__name__, product.__doc__) == ("product", "Multiplies.")
    assert [plan_of(f, X, W)[0].path for f in (product, jc.fuse(implementation="xla")(jnp.dot))] == ["cutlass", "xla"]
    with pytest.raises(ValueError, match="implementation='fast' is not allowed"):
        jc.fuse(implementation="fast")
    with pytest.raises(TypeError, match="fn=None is not callable"):
        jc.fuse(None)


# Scopes and metadata


def layers(context, layer=lambda x, w: jnp.tanh(x @ w)):
    def model(x, w):
        for index in range(2):
            with context(index):
                x = layer(x, w)
        return jnp.square(x).sum()

    return model


MODELS = {
    "forward": (lambda c: forced(layers(c)), 1),
    "inside grad": (lambda c: jax.grad(forced(layers(c)), (0, 1)), 3),
    "around grad": (lambda c: forced(jax.grad(layers(c), (0, 1))), 3),
    "a jitted layer": (lambda c: forced(layers(c, jax.jit(lambda x, w: jnp.tanh(x @ w)))), 1),
    "fused layers": (lambda c: layers(c, forced(lambda x, w: jnp.tanh(x @ w))), 1),
    "checkpoints": (lambda c: jax.grad(forced(layers(c, jax.checkpoint(lambda x, w: jnp.tanh(x @ w)))), (0, 1)), 4),
    "gemm": (lambda c: jax.grad(layers(c, functools.partial(jc.gemm, activation="tanh")), (0, 1)), 3),
}


@pytest.fixture
def launches(sm90, monkeypatch):
    """Returns a function that gives the HLO of each call of a kernel. The kernels are not compiled."""
    monkeypatch.setattr(compiler, "_build", lambda source: compiler.Binary(b"cubin", ""))

    def lines(function):
        text = lower_for_cuda(function, spec(256, 256), spec(256, 256)).as_text(dialect="hlo", debug_info=True)
        return [line for line in text.splitlines() if f'target="{ffi.TARGET}"' in line]

    yield lines
    jax.clear_caches()


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.thorough
def test_each_kernel_has_the_scope_and_the_metadata_of_its_product(name, launches):
    model, count = MODELS[name]
    for context in (lambda i: jax.named_scope(f"layer{i}"), lambda i: set_xla_metadata(group=f"layer{i}")):
        named = [set(re.findall(r"layer\d", line)) for line in launches(model(context))]
        assert named.count({"layer0"}) >= count - 1 and named.count({"layer1"}) >= count - 1
        assert set(map(frozenset, named)) == {frozenset({"layer0"}), frozenset({"layer1"})}


def test_metadata_that_is_given_to_a_result_reaches_its_kernel(launches):
    (line,) = launches(forced(lambda x, w: jnp.tanh(set_xla_metadata(x @ w, group="tagged"))))
    assert '"tagged"' in line


def test_the_halves_of_a_gate_keep_different_metadata(launches):
    def gate(x, w):
        with set_xla_metadata(group="first"):
            half = x @ w
        with set_xla_metadata(group="second"):
            return jnp.tanh(half) * (x @ (w + 1))

    first, second = launches(forced(gate))
    assert '"first"' in first and '"second"' in second


# Signatures and donation


class Trainer:
    def step(self, state, power=1):
        return state @ state * power

    __call__ = step


def scaled(scale, state, power=1):
    return state @ state * scale * power


CALLABLES = {
    "method": Trainer().step,
    "object": Trainer(),
    "partial": functools.partial(scaled, 2),
    "partial of a method": functools.partial(Trainer.step, Trainer()),
    "jitted": jax.jit(Trainer().step),
}


@pytest.mark.parametrize("name", CALLABLES)
def test_jit_finds_the_arguments_by_name(name):
    plain, state = CALLABLES[name], jnp.array(W)
    assert inspect.signature(jc.fuse(plain)) == inspect.signature(plain)
    result = jax.jit(jc.fuse(plain), donate_argnames="state", static_argnames="power")(state, 3)
    assert state.is_deleted()
    assert_close(result, plain(W, 3), 1e-5)


@pytest.mark.parametrize("name", ["method", "partial"])
def test_the_program_has_the_name_of_the_function(name):
    ours, plain = (jax.jit(f).trace(W).fun_name for f in (jc.fuse(CALLABLES[name]), CALLABLES[name]))
    assert ours == plain


@pytest.mark.parametrize("update", [lambda w, x: w - jnp.tanh(x.T @ x), lambda w, x: w - x], ids=["product", "none"])
def test_a_jitted_function_keeps_its_donation(update, emulated):
    state = jnp.array(W)
    assert_close(forced(jax.jit(update, donate_argnums=0))(state, X), update(W, X), 1e-3)
    assert state.is_deleted() and bool(emulated) == ("dot_general" in str(jax.make_jaxpr(update)(W, X)))


def test_a_donated_argument_can_be_returned():
    assert_close(jc.fuse(jax.jit(lambda w: (w, w @ w), donate_argnums=0))(jnp.array(W))[0], W, 1e-6)


negated = jax.jit(jnp.negative, donate_argnums=0)
DONATIONS = {
    "jit": negated,
    "a jit that multiplies": jax.jit(lambda p: p @ W, donate_argnums=0),
    "a custom derivative": jax.custom_jvp(lambda p: negated(p)),
    "device_put": functools.partial(jax.device_put, donate=True),
}
DONATIONS["a custom derivative"].defjvps(lambda tangent, *_: -tangent)


@pytest.mark.parametrize("name", DONATIONS)
def test_donating_a_copy_deletes_no_other_array(name, emulated):
    def function(p):
        h = p @ W
        return h, DONATIONS[name](h.ravel()), DONATIONS[name](+p)

    p = jnp.array(W[0])
    assert_close(forced(function)(p), function(p), 1e-3)
    jc.fuse(lambda p: DONATIONS[name](p.ravel()))(p)
    assert emulated and not p.is_deleted()


def test_an_array_is_read_before_it_is_donated(emulated):
    def function(x, w):
        before, transposed = jnp.tanh(x @ w), w.T
        return before, jax.jit(jnp.negative, donate_argnums=0)(w), x @ transposed

    assert_close(forced(function)(X, jnp.array(W)), function(X, jnp.array(W)), 1e-3)
    assert emulated


def test_a_donation_inside_another_jit_is_still_ignored():
    outer, state = jax.jit(lambda w: jax.jit(jnp.negative, donate_argnums=0)(w)), jnp.array(W)
    jc.fuse(lambda w: X @ outer(w))(state)
    jc.fuse(jax.jit(negated, inline=True))(state)
    assert not state.is_deleted()


# Checks for errors

ROOTS = {
    "fuse": forced(lambda a, b: jnp.sqrt(a @ b)),
    "a loop": forced(lambda a, b: lax.scan(lambda h, _: (jnp.sqrt(h @ b), None), a, length=1)[0]),
    "a jitted function": forced(jax.jit(lambda a, b: jnp.sqrt(a @ b))),
    "gemm": lambda a, b: jc.gemm(a, b, epilogue=jnp.sqrt),
    "grouped_gemm": lambda a, b: jnp.sqrt(jc.grouped_gemm([(a, b)])[0]),
}
INFINITE = np.full((16, 16), np.inf, F32)


@pytest.mark.parametrize("name", ROOTS)
def test_checkify_names_the_step_that_made_a_nan(name, emulated):
    checked = jax.jit(checkify.checkify(ROOTS[name], checkify.float_checks))
    error, result = checked(abs(X), abs(W))
    assert error.get() is None and emulated
    assert_close(result, np.sqrt(abs(X) @ abs(W)), 1e-3)
    assert "primitive: sqrt" in checked(X, W)[0].get()
    assert "primitive: dot_general" in checked(INFINITE, W)[0].get()


def test_checkify_sees_divisions_and_indices_in_an_epilogue(emulated):
    def function(index, divisor):
        return jc.gemm(X, W, epilogue=lambda acc: acc[index] / divisor)

    checked = jax.jit(checkify.checkify(function, checkify.index_checks | checkify.div_checks))
    assert checked(3, 2.0)[0].get() is None
    assert "out-of-bounds" in checked(16, 2.0)[0].get() and "division by zero" in checked(3, 0.0)[0].get()


def test_checks_of_the_user_leave_an_epilogue_in_its_kernel():
    (operation,) = plan_of(checkify.checkify(ROOTS["gemm"]), X, W)
    assert "sqrt" in str(operation)


@pytest.mark.parametrize("name", ROOTS)
@pytest.mark.parametrize("transform", [jax.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.thorough
def test_debug_nans_names_the_step_that_made_a_nan(name, transform, emulated):
    function = transform(ROOTS[name])
    with jax.debug_nans(True):
        assert_close(function(abs(X), abs(W)), np.sqrt(abs(X) @ abs(W)), 1e-3)
        for a, step in ((X, "sqrt"), (INFINITE, "dot_general")):
            with pytest.raises(FloatingPointError, match="scan" if name == "a loop" else step):
                function(jnp.asarray(a), jnp.asarray(W))
    assert emulated


@pytest.mark.parametrize("transform", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_debug_nans_looks_inside_a_custom_derivative(transform):
    root = jax.custom_jvp(lambda h: jnp.sqrt(h))
    root.defjvps(lambda tangent, result, _: tangent / (2 * result))
    for function in (jc.fuse(lambda a: root(jnp.cumsum(a @ W))), lambda a: jc.gemm(a, W, epilogue=root)):
        with jax.debug_nans(True), pytest.raises(FloatingPointError, match="sqrt"):
            transform(function)(X)


def test_debug_nans_ignores_a_nan_that_is_masked(emulated):
    variance = functools.partial(jnp.var, axis=1)
    with jax.debug_nans(True):
        results = jc.gemm(X, W, epilogue=variance), forced(lambda: variance(X @ jnp.asarray(W)))()
    assert_close(results, (variance(X @ W),) * 2, 1e-2)
    assert emulated


def test_debug_infs():
    with jax.debug_infs(True), pytest.raises(FloatingPointError, match="exp"):
        jax.jit(lambda a: jc.gemm(a, a, epilogue=lambda acc: jnp.exp(1e6 * acc)))(X)


def test_with_jit_disabled_a_fused_function_sees_values():
    with jax.disable_jit():
        assert jc.fuse(lambda a: float((a @ a)[0, 0]))(jnp.ones((2, 2))) == 2
        assert jc.explain(jc.fuse(jnp.matmul), X, W, arch="sm90").operations


@pytest.mark.parametrize("name", ROOTS)
@pytest.mark.thorough
def test_no_tracer_leaks(name, emulated):
    loss = lambda a, b: ROOTS[name](a, b).sum()
    with jax.checking_leaks():
        for transformed in (jax.grad(loss), jc.fuse(jax.grad(loss))):
            jax.eval_shape(jax.vmap(transformed, (0, None)), X[None], W)
        jax.grad(loss)(X, W)
    assert emulated


# Other interpreters

SCALES = np.arange(16, dtype=F32)  # The series of its root is not finite, unless the zero is known to be constant.
SMOOTH = {
    "fuse": jc.fuse(lambda a: jnp.tanh(a @ W) * jnp.sqrt(SCALES)),
    "gemm": lambda a: jc.gemm(a, W, epilogue=lambda acc: jnp.tanh(acc) * jnp.sqrt(SCALES)),
    "a gate": lambda a: jc.gemm(a, np.hstack([W, W]), split="halves", epilogue=lambda g, _: jnp.tanh(g)) * SCALES**0.5,
    "grouped_gemm": lambda a: jnp.tanh(jc.grouped_gemm([(a, W)])[0]) * jnp.sqrt(SCALES),
    "conv": lambda a: jc.conv(a[None], W[None], activation="tanh")[0] * jnp.sqrt(SCALES),
}


@pytest.mark.parametrize("name", SMOOTH)
@pytest.mark.thorough
def test_jet(name):
    series = lambda function: jax.jit(lambda a: jet.jet(function, (a,), ([W, X],)))(X)
    assert_close(series(SMOOTH[name]), series(lambda a: jnp.tanh(a @ W) * jnp.sqrt(SCALES)), 1e-5)


@pytest.mark.thorough
def test_the_series_of_a_fused_function_run_on_kernels():
    operations = plan_of(lambda a: jet.jet(forced(lambda a: jnp.tanh(a @ W)), (a,), ([a],)), X)
    assert operations and {each.path for each in operations} == {"cutlass"}


@pytest.mark.parametrize("is_enabled", [True, False])
@pytest.mark.thorough
def test_the_garbage_collector_is_left_as_the_user_set_it(is_enabled, request):
    request.addfinalizer(gc.enable)
    (gc.enable if is_enabled else gc.disable)()
    seen = []
    jax.jit(jc.fuse(lambda x: (seen.append(gc.isenabled()), x @ x)[1])).lower(jnp.ones((2, 2)))
    assert seen == [is_enabled] == [gc.isenabled()]
