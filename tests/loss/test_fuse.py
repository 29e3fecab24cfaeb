"""A recognised loss under JAX's transformations, on hard logits, and where `fuse` decides against it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from losses import assert_as_accurate, head, with_gradients
from support import BF16, F16, F32, assert_close, spec

import jax_cutlass as jc
from jax_cutlass.fusion import switch
from jax_cutlass.fusion.patterns.loss import gain, reading

rng = np.random.default_rng(0)
thorough = pytest.mark.thorough
LARGE = spec(8192, 1024), spec(1024, 32000), spec(8192, dtype=jnp.int32)


def from_logits(logits, labels):
    logits = logits.astype(jnp.promote_types(logits.dtype, F32))
    return jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, labels[..., None], -1)[..., 0]


def losses(x, w, labels):
    return from_logits(x @ w, labels)


def loss(x, w, labels):
    return losses(x, w, labels).mean()


def is_replaced(function, *args):
    """The operation is a jit of this name. A new function keeps JAX from reusing a trace."""
    return "name=_losses" in str(jax.make_jaxpr(lambda *args: function(*args))(*args))


def notes(function, *args):
    return " ".join(jc.explain(function, *args, arch="sm90").notes)


@pytest.fixture
def any_size(monkeypatch, sm90):
    for name in ("_OVERHEAD_CYCLES", "_SCATTER_BYTES", "_COPY_BYTES"):
        monkeypatch.setattr(gain, name, 0)


def check_on_kernels(function, x, w, labels):
    fused = jc.fuse(function, implementation="cutlass")
    assert is_replaced(fused, x, w, labels)
    ours, theirs = (with_gradients(lambda x, w, each=each: each(x, w, labels)) for each in (fused, function))
    assert_as_accurate(ours, theirs, x, w)


def test_a_masked_loss_runs_on_kernels(on_kernels):
    def masked(x, w, labels):
        return jnp.where(labels[:, 1:] < 0, 0, from_logits((x @ w)[:, :-1], labels[:, 1:]))

    x, w, labels = head(rng, vocabulary=509)
    labels[0, :9] = -100
    x[1, 2] *= 300  # Its loss is in the hundreds.
    check_on_kernels(masked, x, w, labels)


@thorough
@pytest.mark.parametrize("case", ["huge logits", "a likely label", "masked columns", "a tied, capped head", "bfloat16"])
def test_hard_cases_are_as_accurate_as_jax(on_kernels, case):
    (x, w, labels), function = head(rng), losses
    if case == "huge logits":
        x = (x * 5e3).astype(BF16)
    elif case == "a likely label":
        x = (5.5 * np.moveaxis(w[:, labels], 0, -1)).astype(BF16)
        assert 0.99 < np.median(np.exp(-losses(x, w, labels))) < 1
    elif case == "masked columns":
        labels %= 500

        def function(x, w, labels):
            return from_logits(jnp.where(jnp.arange(520) < 500, x @ w, -jnp.inf), labels)
    elif case == "bfloat16":

        def function(x, w, labels):
            return -jnp.take_along_axis(jax.nn.log_softmax(x @ w), labels[..., None], -1)
    else:
        w = w.T

        def function(x, w, labels):
            return from_logits(3 * jnp.tanh(x @ w.T / 3), labels)

    check_on_kernels(function, x, w, labels)


@thorough
def test_accuracy_comes_from_the_same_kernel(on_kernels):
    def with_accuracy(x, w, labels):
        logits = x @ w
        return from_logits(logits, labels).mean(), logits.argmax(-1)

    x, w, labels = (np.round(each * 4).astype(each.dtype) if each.dtype == BF16 else each for each in head(rng))
    fused = jc.fuse(with_accuracy, implementation="cutlass")
    assert is_replaced(fused, x, w, labels)
    np.testing.assert_array_equal(jax.jit(fused)(x, w, labels)[1], with_accuracy(x, w, labels)[1])


@pytest.mark.parametrize("case", ["a NaN", "every label ignored"])
def test_a_bad_row_reaches_what_it_reaches_in_jax(any_size, case):
    def masked(x, w):
        return jnp.where(labels < 0, 0, losses(x, w, labels))

    x, w, labels = head(rng, (6,), 8, 40, F32)
    x[2, 3], labels[:] = (np.nan, labels) if case == "a NaN" else (1, -100)
    assert is_replaced(jc.fuse(masked), x, w)
    for result, wanted in zip(*(jax.jit(with_gradients(each))(x, w) for each in (jc.fuse(masked), masked))):
        np.testing.assert_allclose(result, wanted, atol=1e-5)


def test_a_token_whose_logits_are_all_masked_has_no_gradient(any_size):
    def masked(x, w):
        logits = jnp.where(is_kept[:, None], x @ w, -jnp.inf)
        return jnp.where(is_kept, from_logits(logits, labels) + jax.nn.logsumexp(logits, -1) ** 2, 0).sum()

    (x, w, labels), is_kept = head(rng, (6,), 8, 40, F32), np.arange(6) > 1
    labels[0] = -100
    assert is_replaced(jc.fuse(masked), x, w)
    assert_close(jax.jit(gradient(jc.fuse(masked)))(x, w), jax.jit(gradient(masked))(x, w), 1e-5)


def in_scan(x, w, labels):
    return lax.scan(lambda total, each: (total + jax.checkpoint(loss)(each[0], w, each[1]), None), 0.0, (x, labels))[0]


def two_heads(x, w, labels):
    first = losses(x, w, labels)
    return first.mean() + loss(x * first[..., None], w[:, ::-1], labels)


def with_late_labels(x, w, labels):
    logits = x @ w
    total = jax.nn.logsumexp(logits, -1)
    penalty = jnp.square(total).mean()
    jax.debug.callback(lambda _: None, penalty, ordered=True)
    return penalty + (total - jnp.take_along_axis(logits, labels[::-1, :, None], -1)[..., 0]).mean()


def with_parameters(x, w, labels):
    return from_logits((x @ w + w[0]) * jnp.exp(w[1, 1]), labels).mean()


def gradient(function):
    return jax.value_and_grad(function, (0, 1))


def second(function):
    return jax.grad(lambda *args: sum(jnp.square(each).sum() for each in gradient(function)(*args)[1]), (0, 1))


# Each has a function, and what is put around `fuse`.
TRANSFORMED = {
    "jit inside grad": (loss, lambda f: gradient(jax.jit(f))),
    "a checkpoint in a scan": (in_scan, gradient),
    "jvp": (loss, lambda f: lambda x, w, y: jax.jvp(lambda x, w: f(x, w, y), (x, w), (x[::-1], w[::-1]))),
    "vmap": (loss, lambda f: jax.vmap(gradient(f), (0, None, 0))),
    "vmap of weights": (
        loss,
        lambda f: lambda x, w, y: jax.vmap(gradient(f), (None, 0, None))(x, jnp.stack([w, -w]), y),
    ),
    "a second derivative": (loss, second),
    "a checkpoint": (loss, lambda f: gradient(jax.checkpoint(f, policy=jax.checkpoint_policies.dots_saveable))),
    "fuse twice": (loss, lambda f: jc.fuse(gradient(f)) if hasattr(f, "__wrapped__") else gradient(f)),
    "two heads": (two_heads, gradient),
    "labels after an effect": (with_late_labels, gradient),
    "a learned bias and temperature": (with_parameters, gradient),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[thorough] if index > 1 else []) for index, name in enumerate(TRANSFORMED)]
)
def test_transformations_give_what_jax_gives(any_size, name):
    (function, transform), args = TRANSFORMED[name], head(rng, (2, 6), 8, 40, F32)
    assert is_replaced(jc.fuse(function), *args)
    assert "not fused" not in notes(transform(jc.fuse(function)), *args)
    assert_close(jax.jit(transform(jc.fuse(function)))(*args), jax.jit(transform(function))(*args), 1e-5)


@thorough
def test_an_eager_call_is_compiled_once(any_size, caplog):
    args, step = head(rng, (2, 6), 8, 40, F32), gradient(jc.fuse(loss))
    with jax.log_compiles():
        assert_close(step(*args), gradient(loss)(*args), 1e-5)
        assert "Compiling jit(_losses)" in caplog.text
        caplog.clear()
        step(*args)
        assert "Compiling" not in caplog.text


def test_a_policy_still_saves_named_logits(any_size):
    def named(x, w, labels):
        return from_logits(checkpoint_name(x @ w, "logits"), labels).mean()

    def recomputed(*names):
        policy = jax.checkpoint_policies.save_only_these_names(*names)
        explanation = jc.explain(gradient(jax.checkpoint(jc.fuse(named), policy=policy)), *LARGE)
        assert "was recognised" in explanation.notes[0]
        return sum(each.flops for each in explanation.operations if each.phase == "recomputed") / (
            2 * 8192 * 1024 * 32000
        )

    assert recomputed("logits") < recomputed() - 0.9


def test_auto_replaces_only_a_large_loss_on_a_gpu(monkeypatch):
    small = spec(64, 1024), LARGE[1], spec(64, dtype=jnp.int32)
    short = LARGE[0], spec(1024, 1000), LARGE[2]
    assert not is_replaced(jc.fuse(loss), *LARGE)
    monkeypatch.setenv("JAX_CUTLASS_ARCH", "sm90")
    assert [is_replaced(jc.fuse(loss), *args) for args in (LARGE, small, short)] == [True, False, False]
    assert "too few for a gain" in notes(jc.fuse(loss), *small)
    assert is_replaced(jc.fuse(loss, implementation="cutlass"), *small)
    monkeypatch.setenv("JAX_CUTLASS_BATCH_INVARIANT", "1")
    assert [is_replaced(jc.fuse(loss), *args) for args in (LARGE, small, short)] == [True, True, False]


def test_a_pass_over_the_weight_needs_tokens_that_repay_it(sm90):
    def with_z_loss(x, w, labels):
        return from_logits(logits := (x @ w).astype(F32), labels) + jax.nn.logsumexp(logits, -1) ** 2

    def with_bias(x, w, labels):
        return from_logits(x @ w + w[0], labels)

    def replaced(tokens):
        args = spec(tokens, 4096), spec(4096, 65536), spec(tokens, dtype=jnp.int32)
        return [is_replaced(jc.fuse(each), *args) for each in (losses, with_bias, with_z_loss)]

    assert replaced(1024) == [True, False, False]
    assert replaced(4096) == [True, True, False]
    assert replaced(16384) == [True, True, True]


def test_nothing_is_replaced_when_the_library_is_off(monkeypatch, sm90):
    assert not is_replaced(jc.fuse(loss, implementation="xla"), *LARGE)
    assert not is_replaced(jc.fuse(lambda *args: jc.fuse(loss, implementation="xla")(*args)), *LARGE)
    with switch.off(True):
        assert not is_replaced(jc.fuse(loss), *LARGE)
    monkeypatch.setenv("JAX_CUTLASS_DISABLE", "1")
    assert not is_replaced(jc.fuse(loss, implementation="cutlass"), *LARGE)


def test_explain_says_what_became_of_the_loss():
    step = jax.jit(gradient(jc.fuse(loss)))
    step.trace(*LARGE)  # This trace had no GPU, and must not be taken for an H100's.
    explanation = jc.explain(step, *LARGE, arch="sm90")
    assert "The loss at test_fuse.py:" in explanation.notes[0] and "was recognised" in str(explanation).splitlines()[1]
    assert 3 < explanation.flops / (2 * 8192 * 1024 * 32000) < 3.01
    assert [each.flops for each in explanation.operations if each.is_rare] == [0, 0]
    assert explanation.operations[1].epilogue == ("cross_entropy",)
    assert str(explanation).count("rarely run") == 2
    assert "float16 lacks the range" in notes(jc.fuse(loss), *(x.update(dtype=F16) for x in LARGE[:2]), LARGE[2])


def test_explain_says_that_a_learned_temperature_needs_the_logits():
    fused = jc.fuse(lambda x, w, labels, heat: from_logits(x @ w * heat, labels).mean())
    assert "its logits are written" in notes(jax.grad(fused, (0, 1, 3)), *LARGE, spec())
    assert "runs with its head's product" in notes(jax.grad(fused, (0, 1)), *LARGE, spec())


def test_outside_grad_explain_says_where_to_put_fuse(sm90):
    def with_logits(x, w, labels):
        return from_logits(logits := x @ w, labels).mean(), logits

    assert not is_replaced(jc.fuse(gradient(loss)), *LARGE)
    assert not is_replaced(jc.fuse(gradient(jax.checkpoint(loss))), *LARGE)
    for step in (gradient(loss), jax.grad(loss)):
        assert "would be fused with fuse inside grad" in notes(jc.fuse(step), *LARGE)
    assert "logits is returned" in notes(jc.fuse(jax.grad(with_logits, has_aux=True)), *LARGE)


def test_the_search_is_linear_in_the_program(monkeypatch):
    def visits(layers):
        def model(x, w):
            for _ in range(layers):
                x = x + x @ w
            return jax.nn.log_softmax(x)

        seen = []
        monkeypatch.setattr(reading.Reading, "_visit", functools.partialmethod(counted, seen))
        jax.make_jaxpr(jc.fuse(model))(spec(8, 16), spec(16, 16))
        return len(seen)

    def counted(self, seen, step, visit=reading.Reading._visit):
        seen.append(step)
        return visit(self, step)

    assert 0 < visits(64) < 2.2 * visits(32)


@pytest.mark.parametrize("term", ["loss", "smoothed", "logsumexp"])
def test_float32_logits_have_accurate_gradients_where_the_words_have_much_in_common(any_size, term):
    x, w, labels = head(rng, (64,), 32, 512, scale=0.6)
    w = (w + 6 * rng.standard_normal((32, 1))).astype(BF16)

    def terms(x, w):
        logits = jnp.dot(x, w, preferred_element_type=jnp.promote_types(x.dtype, F32))
        if term == "smoothed":
            return -((0.9 * jax.nn.one_hot(labels, 512) + 0.1 / 512) * jax.nn.log_softmax(logits)).sum(-1), ()
        losses = from_logits(logits, labels)
        return (losses, ()) if term == "loss" else (jax.nn.logsumexp(logits, -1), losses)

    def gradients(function):
        return lambda x, w: with_gradients(lambda x, w: function(x, w)[0])(x, w)[1:]

    assert is_replaced(jc.fuse(terms), x, w)
    assert_as_accurate(gradients(jc.fuse(terms)), gradients(terms), x, w)


def test_a_large_vector_of_an_unlikely_word_leaves_the_gradients_accurate(any_size):
    x, w, labels = head(np.random.default_rng(0), (64,), 32, 512)
    x[:, 0], w[0, 0] = 1, -3e3
    function = functools.partial(losses, labels=np.maximum(labels, 1))
    assert is_replaced(jc.fuse(function), x, w)
    assert_as_accurate(with_gradients(jc.fuse(function)), with_gradients(function), x, w)


@pytest.mark.parametrize("case", ["plain", "capped", "a certain label"])
def test_second_derivatives_are_as_accurate_as_jax(any_size, case):
    x, w, labels = head(np.random.default_rng(0), (64,), 32, 512)
    if case == "a certain label":
        x[0] = 80 * w[:, labels[0]]

    def function(x, w):
        return from_logits(8 * jnp.tanh(x @ w / 8) if case == "capped" else x @ w, labels)

    def penalized(function):
        squares = lambda x: jnp.sum(x.astype(jnp.promote_types(x.dtype, F32)) ** 2)
        return jax.grad(lambda *args: sum(map(squares, with_gradients(function)(*args)[1:])), (0, 1))

    assert is_replaced(jc.fuse(function), x, w)
    assert_as_accurate(penalized(jc.fuse(function)), penalized(function), x, w)
