"""`linear_cross_entropy` gives JAX's losses and gradients, for any logits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from losses import assert_as_accurate, head, plain, with_gradients
from support import BF16, F16, F32, assert_close, normal, plan_of, relative_error, spec

import jax_cutlass as jc

rng = np.random.default_rng(0)
fused = functools.partial(jc.linear_cross_entropy, implementation="cutlass")


def cap(logits):
    return 3 * jnp.tanh(logits / 3)


def masked(logits):
    """Masks the last columns, and the first of each sixteenth, which are those that the shift is sampled from."""
    column = jnp.arange(logits.shape[-1])
    return jnp.where((column % 32 < 16) | (column > 500), -jnp.inf, logits)


def check(x, w, labels, *biases, chunk_size=None, **options):
    def losses(function, **own):
        return with_gradients(lambda x, w, bias=None: function(x, w, labels, bias=bias, **options, **own))

    assert_as_accurate(losses(fused, chunk_size=chunk_size), losses(plain), x, w, *biases)


CASES = {
    "plain": {},
    "a tied table": {"trans_w": True},
    "an unaligned vocabulary with all terms": {"vocabulary": 509, "bias": 1, "label_smoothing": 0.1, "z_loss": 0.01},
    "a soft cap and a bias": {"epilogue": cap, "bias": 1, "z_loss": 0.01, "trans_w": True},
    "smoothing under a cap": {"epilogue": cap, "label_smoothing": 0.2, "vocabulary": 301},
    "float16": {"dtype": F16, "bias": 1},
    "float32": {"dtype": F32, "precision": "highest", "vocabulary": 40},
    "uneven chunks": {"chunk_size": 16, "bias": 1},
}


@pytest.mark.parametrize("case", CASES)
def test_losses_and_gradients_are_as_accurate_as_jax(on_kernels, case):
    options = dict(CASES[case])
    x, w, labels = head(rng, **{name: options.pop(name) for name in ("vocabulary", "dtype") if name in options})
    labels[0, :5] = -100
    biases = [normal(rng, w.shape[1], dtype=w.dtype)] if options.pop("bias", None) else []
    check(x, w.T if options.get("trans_w") else w, labels, *biases, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(16))
def test_random_heads(poisoned, seed):
    draw = np.random.default_rng(seed)
    tokens = tuple(draw.integers(1, 70, draw.integers(1, 3)).tolist())
    width, vocabulary = int(draw.choice([40, 77, 256, 1024])), int(draw.integers(2, 20000))
    x, w, labels = head(draw, tokens, width, vocabulary, scale=draw.choice([1, 8, 100]) / width**0.5)
    terms = {"trans_w": True, "z_loss": 1e-3, "label_smoothing": 0.1, "chunk_size": 500, "epilogue": lambda z: z / 2}
    options = {name: value for name, value in terms.items() if draw.random() < 0.4}
    check(x, w.T if "trans_w" in options else w, labels, **options)


def exact_head(logits):
    """Returns an x and a w whose product is these logits, each of which bfloat16 must hold."""
    return np.eye(len(logits), dtype=BF16), np.asarray(logits).astype(BF16)


def test_it_is_right_for_any_logits(on_kernels):
    logits, labels = rng.standard_normal((8, 512)), np.full(8, 17, np.int32)
    logits[0, 17] = -500  # The loss is 500.
    logits[1] = rng.choice([-3e4, 3e4], 512)
    logits[2, 20], logits[3, 20] = 200, 70  # The sample misses these, and only the first overflows.
    logits[4] -= 3e4
    logits[5, 17] = 3e4  # The label is certain.
    logits[6, np.arange(512) % 32 < 16] = -3e4
    check(*exact_head(logits), labels)
    check(*exact_head(logits), labels, z_loss=1e-4)


def test_columns_may_be_masked_with_minus_infinity(on_kernels):
    x, w, labels = head(rng, vocabulary=512)
    check(x, w, labels % 15 * 32 + 20, epilogue=masked)


def test_a_label_of_probability_near_one_has_an_accurate_gradient(on_kernels):
    logits, labels = rng.standard_normal((8, 512)), np.arange(8, dtype=np.int32)
    logits[labels, labels] = 16
    x, w = exact_head(logits)
    assert np.all(plain(x, w, labels) < 2e-4)
    check(x, w, labels)


def test_a_row_that_is_repaired_changes_no_other(on_kernels):
    x, w, labels = head(rng, tokens=(16,))
    run = jax.jit(with_gradients(lambda x: fused(x, w, labels)))
    before, x[0] = run(x), x[0] * 1000
    after = run(x)
    assert np.isfinite(after[0][0]) and after[0][0] > 500
    for one, other in zip(before, after):
        np.testing.assert_array_equal(one[1:], other[1:])


def test_a_nan_stays_in_its_row_and_ignored_tokens_have_no_gradient(on_kernels):
    x, w, labels = head(rng, tokens=(8,))
    run = jax.jit(with_gradients(lambda x, w, labels: fused(x, w, labels)))
    for result in run(x, w, np.full_like(labels, -100))[:3]:
        assert not np.any(result.astype(F32))
    x[1, 3], labels[2], labels[3] = np.nan, -1, 520
    loss, dx, _, _ = run(x, w, labels)
    np.testing.assert_array_equal(np.isnan(loss), np.isin(np.arange(8), [1, 2, 3]))
    np.testing.assert_array_equal(np.isnan(dx).any(-1), np.arange(8) == 1)


@pytest.mark.gpu
def test_each_run_gives_the_same_bits():
    x, w, labels = head(rng, (4, 1000), 256, 50257, scale=0.1)
    run = jax.jit(with_gradients(lambda x, w: fused(x, w, labels, z_loss=1e-4)))
    first = run(x, w)
    assert_close(first, jax.jit(with_gradients(lambda x, w: plain(x, w, labels, z_loss=1e-4)))(x, w), 0.01)
    for _ in range(20):
        assert all(jnp.array_equal(one, other) for one, other in zip(first, run(x, w)))


def second(loss):
    return lambda x, w: jax.grad(lambda x, w: sum(jnp.sum(g**2) for g in jax.grad(loss, (0, 1))(x, w)), (0, 1))(x, w)


def in_scan(loss):
    return jax.grad(lambda x, w: jax.lax.scan(lambda total, s: (total + loss(x * s, w), None), 0.0, jnp.r_[1.0, 99])[0])


TRANSFORMS = {
    "jvp": lambda loss: lambda x, w: jax.jvp(loss, (x, w), (x[::-1], w[::-1])),
    "second": second,
    "forward over reverse": lambda loss: lambda x, w: jax.jvp(jax.grad(loss, (0, 1)), (x, w), (x[::-1], w[::-1])),
    "grad of vmap": lambda loss: jax.grad(lambda x, w: jax.vmap(loss, (0, None))(jnp.stack([x, 99 * x]), w).sum(), 1),
    "vmap of grad": lambda loss: lambda x, w: jax.vmap(jax.grad(loss, (0, 1)), (None, 0))(x, jnp.stack([w, -w])),
    "remat": lambda loss: jax.grad(jax.checkpoint(loss), (0, 1)),
    "scan": in_scan,
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_jax_transforms_it(transform):
    x, w, labels = head(rng, (12,), 8, 300, F32)
    options = {"epilogue": lambda z: z + cap(z), "z_loss": 0.01}
    ours, theirs = (
        TRANSFORMS[transform](lambda x, w, f=f: f(x, w, labels, **options).mean())
        for f in (jc.linear_cross_entropy, plain)
    )
    assert_close(jax.jit(ours)(x, w), jax.jit(theirs)(x, w), 1e-4)


def test_vmap_does_not_run_the_repair():
    x, w, labels = head(rng)
    assert " cond[" in str(jax.make_jaxpr(jax.vmap(lambda x, labels: fused(x, w, labels)))(x, labels))


@pytest.mark.parametrize("chunk_size", [None, 7])
def test_an_epilogue_has_the_gradients_of_what_it_closes_over(chunk_size):
    x, w, labels = head(rng, dtype=F32)
    heat, gains = 1 + rng.random((3, 1, 1), F32), 1 + rng.random(520, F32)

    def losses(function, **options):
        return with_gradients(
            lambda x, heat, gains: function(x, w, labels, epilogue=lambda z: z / heat * gains[None, None], **options)
        )

    ours = losses(jc.linear_cross_entropy, chunk_size=chunk_size)
    assert_close(jax.jit(ours)(x, heat, gains), jax.jit(losses(plain))(x, heat, gains), 1e-5)


@pytest.mark.parametrize("case", ["a learned divisor", "a second derivative"])
def test_a_padded_vocabulary_makes_no_gradient_nan(case):
    x, w, labels = head(rng, (6,), 8, 37, F32)
    divisors = 1 + rng.random(37, F32)

    def derivatives(function):
        def loss(x, w, divisors):
            return function(x, w, labels, epilogue=lambda z: jnp.sqrt(jnp.abs(z)) / divisors).mean()

        if case == "a learned divisor":
            return jax.jit(jax.grad(loss, (0, 1, 2)))(x, w, divisors)
        return jax.jit(second(functools.partial(loss, divisors=divisors)))(x, w)

    assert_close(derivatives(jc.linear_cross_entropy), derivatives(plain), 1e-3)


def test_ignored_tokens_alarm_none_of_jaxs_checks():
    x, w, labels = head(rng, (6,), 8, 40, F32)
    labels[:2] = -100
    step = jax.value_and_grad(lambda x, w: jc.linear_cross_entropy(x, w, labels).sum(), (0, 1))
    assert jax.jit(checkify.checkify(step, checkify.automatic_checks))(x, w)[0].get() is None
    with jax.debug_nans():
        assert np.isfinite(step(x, w)[0])


@pytest.mark.parametrize("options", [{"chunk_size": 4}, {"implementation": "xla"}, {"label_smoothing": 0.1}])
def test_it_promotes_no_dtype_implicitly(options):
    def loss(x, w, labels):
        narrow = functools.partial(jnp.asarray, dtype=BF16)
        return jc.linear_cross_entropy(x, w, labels, bias=w[0], epilogue=narrow, z_loss=0.1, **options).sum()

    with jax.numpy_dtype_promotion("strict"):
        gradients = jax.eval_shape(jax.grad(loss, (0, 1)), spec(6, 8), spec(8, 40), spec(6, dtype=jnp.int16))
    assert [each.dtype for each in gradients] == [BF16, BF16]


def test_the_vocabulary_may_be_symbolic():
    x, w, labels = head(rng, (6,), 8, 40, F32)
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("8, words"), F32)
    exported = jax.export.export(jax.jit(jc.linear_cross_entropy))(x, shape, labels)
    assert_close(exported.call(x, w, labels), plain(x, w, labels), 1e-5)


def test_an_epilogue_that_is_not_elementwise_runs_whole():
    x, w, labels = head(rng, dtype=F32)
    options = {"epilogue": lambda z: jax.nn.softplus(z) / z.std(-1, keepdims=True)}
    assert relative_error(jc.linear_cross_entropy(x, w, labels, **options), plain(x, w, labels, **options)) < 1e-5
    with pytest.raises(ValueError, match="chunk_size=8 is not allowed with this epilogue"):
        jc.linear_cross_entropy(x, w, labels, chunk_size=8, **options)


@pytest.mark.parametrize(("tokens", "vocabulary"), [((), 5), ((0,), 5), ((4,), 1)])
def test_the_smallest_shapes(tokens, vocabulary):
    x, w, labels = head(rng, tokens, 8, vocabulary, F32)
    ours, theirs = (with_gradients(lambda x, w, f=f: f(x, w, labels)) for f in (jc.linear_cross_entropy, plain))
    for result, wanted in zip(jax.jit(ours)(x, w), jax.jit(theirs)(x, w)):
        np.testing.assert_allclose(result, wanted, atol=1e-6)


@pytest.mark.parametrize("vocabulary", [50257, 151936])
def test_every_product_of_the_vocabulary_is_on_a_kernel(vocabulary):
    step = jax.grad(lambda x, w, labels: jc.linear_cross_entropy(x, w, labels, trans_w=True).mean(), (0, 1))
    operations = plan_of(step, spec(8, 1024, 768), spec(vocabulary, 768), spec(8, 1024, dtype=jnp.int32))
    assert len(operations) == 6  # There are the sample, three products, and two that only a repair runs.
    assert all(each.config for each in operations)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": np.zeros((3, 24), F32)}, "labels has dtype float32, and must hold integers"),
        ({"labels": np.zeros(72, int)}, r"labels has shape \(72,\): x must have one more"),
        ({"trans_w": True}, r"w has shape \(32, 520\).* must be \(vocabulary, 32\)"),
        ({"w": np.zeros((32, 9), np.int8)}, "w has dtype int8, and must be a float"),
        ({"bias": np.zeros(3)}, r"bias has shape \(3,\), and must broadcast to the vocabulary's shape \(520,\)"),
        ({"epilogue": lambda z: z[..., 1:]}, r"epilogue returned the shape \(3, 24, 519\)"),
        ({"label_smoothing": 1.5}, "label_smoothing=1.5 is not allowed: use a Python number from 0 to 1"),
        ({"z_loss": -1}, "z_loss=-1 is not allowed"),
        ({"chunk_size": 0}, "chunk_size=0 is not allowed: use None, or an integer from 1"),
        ({"ignore_index": 0.5}, "ignore_index=0.5 is not allowed"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jc.linear_cross_entropy(**dict(zip(("x", "w", "labels"), head(rng))) | change)
