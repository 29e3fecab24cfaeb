"""`fuse` recognises a loss however it is written, and keeps what each form does with a label outside the vocabulary."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import checkify
from losses import head
from support import BF16, F32

import jax_cutlass as jc
from jax_cutlass.fusion.patterns.loss import gain

rng = np.random.default_rng(0)
B, T, V = 3, 5, 40
WEIGHTS = np.linspace(0.5, 1.5, B * T, dtype=np.float32).reshape(B, T)
CLASSES = np.linspace(1, 2, V, dtype=np.float32)


@pytest.fixture(autouse=True)
def any_size(monkeypatch, sm90):
    """Each loss is replaced. On the CPU, its products then run in XLA."""
    for name in ("_OVERHEAD_CYCLES", "_PASSES", "_SCATTER_BYTES", "_COPY_BYTES"):
        monkeypatch.setattr(gain, name, 0)


def take(z, y, **options):
    return jnp.take_along_axis(z, y[..., None], -1, **options)[..., 0]


def indexed(z, y):
    return z[jnp.arange(B)[:, None], jnp.arange(T), y]


def vmapped(z, y):
    return jax.vmap(jax.vmap(lambda row, label: row[label]))(z, y)


def hot(y):
    return nn.one_hot(y, V, dtype=F32)


def biased(z):
    return z + jnp.arange(V, dtype=z.dtype) / 16


def lse(z):
    return nn.logsumexp(z, -1)


def usual(z, y):
    return lse(z) - take(z, y)


def shifted(z, stop=lax.stop_gradient):
    return z - stop(z.max(-1, keepdims=True))


def of_shifted(z, y, pick=take):
    return jnp.log(jnp.exp(z).sum(-1)) - pick(z, y)


def by_hand(z, y):
    top = z.max(-1)
    return top + jnp.log(jnp.exp(z - top[..., None]).sum(-1)) - take(z, y)


def normalised_by_hand(z, y):
    z = shifted(z, stop=lambda top: top)
    return -take(z - jnp.log(jnp.exp(z).sum(-1, keepdims=True)), y)


def flat(z, y):
    return -nn.log_softmax(z.reshape(-1, V))[jnp.arange(B * T), y.reshape(-1)]


def with_z_loss(z, y):
    total = lse(z)
    return total - take(z, y), 0.1 * total**2


def focal(z, y):
    logs = nn.log_softmax(z)
    return -(hot(y) * (1 - jnp.exp(logs)) ** 2 * logs).sum(-1)


def ignoring(z, y):
    """This is Keras's form with `ignore_class`."""
    valid = y != -100
    logs = nn.log_softmax(jnp.where(valid[..., None], z, 0))
    return jnp.where(valid, -(hot(jnp.where(valid, y, 0)) * logs).sum(-1), 0)


def smoothed(z, y):
    return -((0.9 * hot(y) + 0.1 / V) * nn.log_softmax(z)).sum(-1)


def library(name, function):
    return lambda z, y: function(pytest.importorskip(name), z, y)


QUICK = {
    "logsumexp less a gather": usual,
    "logsumexp less an index": lambda z, y: of_shifted(biased(z), y, indexed),
    "an index of flat tokens": flat,
    "one sum under a one-hot": lambda z, y: -(hot(y) * WEIGHTS[..., None] * nn.log_softmax(z)).mean(),
    "a slice, with accuracy": lambda z, y: (usual(z[:, :-1], y[:, 1:]), z[:, :-1].argmax(-1)),
    "smoothed labels": lambda z, y: smoothed(biased(z), y),
}
THOROUGH = {
    "a gather of log_softmax": lambda z, y: -take(nn.log_softmax(z), y),
    "a gather of its negative": lambda z, y: take(-nn.log_softmax(z), y),
    "a gather that clips": lambda z, y: lse(z) - take(z, y, mode="clip"),
    "a gather that fills": lambda z, y: lse(z) - take(z, y, mode="fill", fill_value=2.0),
    "log_softmax that clips": lambda z, y: take(nn.log_softmax(z), y, mode="clip"),
    "an index of log_softmax": lambda z, y: -indexed(nn.log_softmax(z), y),
    "a vmapped index": lambda z, y: -vmapped(nn.log_softmax(z), y),
    "a vmapped loss": jax.vmap(jax.vmap(lambda row, label: nn.logsumexp(row) - row[label])),
    "a one-hot": lambda z, y: -(hot(y) * nn.log_softmax(z)).sum(-1),
    "a one-hot of the logits": lambda z, y: lse(z) - (z * hot(y)).sum(-1),
    "a one-hot of the logits, summed": lambda z, y: lse(z).sum() - (z * hot(y)).sum(),
    "an einsum": lambda z, y: -jnp.einsum("btv,btv->bt", hot(y), nn.log_softmax(z)),
    "an einsum of all axes": lambda z, y: -jnp.einsum("btv,btv->", nn.log_softmax(z), hot(y)),
    "an einsum of the logits": lambda z, y: lse(z) - jnp.einsum("btv,btv->bt", z, hot(y)),
    "a where": lambda z, y: jnp.where(y[..., None] == jnp.arange(V), -nn.log_softmax(z), 0).sum((1, 2)),
    "a full iota": lambda z, y: (
        lse(z) - jnp.where(lax.broadcasted_iota(y.dtype, z.shape, 2) == y[..., None], z, 0).sum(-1)
    ),
    "a moved one-hot": lambda z, y: -(hot(y)[:, 1:].reshape(-1, V) * nn.log_softmax(z)[:, :-1].reshape(-1, V)).sum(-1),
    "class weights": lambda z, y: -(hot(y) * CLASSES * nn.log_softmax(z)).sum(-1),
    "accuracy from probabilities": lambda z, y: (usual(z, y), nn.softmax(z.astype(F32)).argmax(-1)),
    "a focal loss": focal,
    "the log of a softmax": lambda z, y: -take(jnp.log(nn.softmax(z)), y),
    "a maximum by hand": by_hand,
    "log-probabilities by hand": normalised_by_hand,
    "shifted logits": lambda z, y: of_shifted(shifted(z), y),
    "an index of shifted logits": lambda z, y: of_shifted(shifted(z), y, indexed),
    "no shift": of_shifted,
    "a function without its custom derivative": lambda z, y: own_lse.fun(z) - take(z, y),
    "a z-loss": with_z_loss,
    "a z-loss whose label is masked": lambda z, y: with_z_loss(jnp.where(jnp.arange(V) < 32, z, -1e30), y),
    "an ignored class": ignoring,
    "a soft cap": lambda z, y: usual(3 * jnp.tanh(z / 3), y),
    "a temperature for each token": lambda z, y: usual((z / WEIGHTS[..., None])[:, 1:], y[:, 1:]),
    "masked columns": lambda z, y: usual(jnp.where(jnp.arange(V) % 8 == 2, -1e30, z), y | 1),
    "a margin": lambda z, y: usual(z - 0.5 * hot(y), y),
    "a name": lambda z, y: usual(checkpoint_name(z, "logits"), y),
    "transposed tokens": lambda z, y: usual(z.swapaxes(0, 1)[::2], y.T[::2]),
    "the vocabulary first": lambda z, y: -(nn.one_hot(y, V, axis=0) * nn.log_softmax(jnp.moveaxis(z, 2, 0), 0)).sum(0),
    "narrow labels": lambda z, y: usual(z, y.astype(jnp.uint8)),
    "optax": library("optax", lambda optax, z, y: optax.softmax_cross_entropy_with_integer_labels(z, y)),
    "optax under vmap": library("optax", lambda o, z, y: jax.vmap(o.softmax_cross_entropy_with_integer_labels)(z, y)),
    "optax with a one-hot": library("optax", lambda optax, z, y: optax.softmax_cross_entropy(z, hot(y))),
    "optax, smoothed": library("optax", lambda o, z, y: o.softmax_cross_entropy(z, o.smooth_labels(hot(y), 0.2))),
}


@jax.custom_jvp
def doubling(z):
    return z


doubling.defjvp(lambda primals, tangents: (primals[0], 2 * tangents[0]))


@jax.custom_vjp
def own_lse(z):
    return lse(z)


own_lse.defvjp(lambda z: (lse(z), z), lambda z, g: (g[..., None] * z,))

# Each has a part of what `explain` says of it, or None if it is no loss.
NEAR_MISSES = {
    "the logits are returned": (lambda z, y: (usual(z, y), z), "as large as the logits is returned"),
    "the logits are read": (lambda z, y: (usual(z, y), lax.top_k(z, 2)[1]), "is read by top_k"),
    "the probabilities are read": (lambda z, y: (usual(z, y), (nn.softmax(z) ** 2).sum(-1)), "is read by reduce_sum"),
    "the maximum is read": (lambda z, y: (usual(z, y), z.max(-1)), "such as the maximum, is returned"),
    "a stop_gradient": (lambda z, y: lse(lax.stop_gradient(z)) - take(z, y), "pass through stop_gradient"),
    "a custom derivative": (lambda z, y: usual(doubling(z), y), "pass through a function with a custom derivative"),
    "a custom logsumexp": (lambda z, y: own_lse(z) - take(z, y), "with a custom derivative, own_lse: call its .fun"),
    "another axis": (lambda z, y: -take(nn.log_softmax(z, 1), y), None),
    "two axes": (lambda z, y: -take(nn.log_softmax(z, (1, 2)), y), None),
    "other logits": (lambda z, y: lse(z) - take(2 * z, y), "the same logits"),
    "other tokens": (lambda z, y: lse(z[:, 1:]) - take(z[:, :-1], y[:, 1:]), "the same tokens"),
    "other rows": (lambda z, y: -nn.log_softmax(z)[jnp.arange(B)[:, None], 0 * jnp.arange(T), y], "read by gather"),
    "other columns": (lambda z, y: (nn.one_hot(y, V)[..., ::-1] * nn.log_softmax(z)).sum(-1), "another array"),
    "columns counted from 1": (lambda z, y: ((y[..., None] == jnp.arange(V) + 1) * nn.log_softmax(z)).sum(-1), "read"),
    "fewer columns": (lambda z, y: usual(z[..., :32], y), "sliced along the vocabulary"),
    "two labels": (lambda z, y: usual(z, y) - take(z, y[::-1]), "one logit for each token"),
    "a shift that stays": (
        lambda z, y: of_shifted(shifted(z), y, lambda z, y: (hot(y) * z).sum(-1)),
        "shift does not cancel",
    ),
    "a shift's derivative": (lambda z, y: of_shifted(shifted(z, stop=lambda top: top), y), "shift does not cancel"),
    "labels from the logits": (lambda z, y: usual(z, z.argmax(-1)), "depend on logits"),
    "smoothing under a cap": (lambda z, y: smoothed(jnp.tanh(z), y), "label smoothing"),
}


def problem(dtype=F32):
    x, w, labels = head(rng, (B, T), 8, V, dtype)
    labels[0], labels[1, :2] = [-100, -1, V, V + 7, -V - 1], [0, V - 1]
    return x, w, labels


def results_and_gradients(function):
    """Every result has a cotangent, also one that is NaN."""

    def run(x, w, labels):
        def split(x, w):
            leaves = jax.tree.leaves(function(x, w, labels))
            return [leaf for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.floating)], leaves

        floats, pull_back, leaves = jax.vjp(split, x, w, has_aux=True)
        return leaves, pull_back([jnp.linspace(0.5, 1, y.size, dtype=y.dtype).reshape(y.shape) for y in floats])

    return run


def assert_as_jax(function, *args, tolerance=2e-5):
    """Returns what `explain` says of the loss."""
    fused = jax.jit(results_and_gradients(jc.fuse(function)))
    results, wanted = fused(*args), jax.jit(results_and_gradients(function))(*args)
    for result, exact in zip(*map(jax.tree.leaves, (results, wanted)), strict=True):
        assert jax.typeof(result) == jax.typeof(exact)
        np.testing.assert_allclose(np.float32(result), np.float32(exact), rtol=tolerance, atol=tolerance)
    return " ".join(jc.explain(jc.fuse(function), *args).notes)


def cases(quick, thorough):
    marks = pytest.mark.thorough
    return [*quick, *(pytest.param(name, marks=marks) for name in thorough)]


@pytest.mark.parametrize("name", cases(QUICK, THOROUGH))
@pytest.mark.thorough
def test_a_form_is_recognised_and_gives_what_jax_gives(name):
    form = (QUICK | THOROUGH)[name]
    assert "was recognised" in assert_as_jax(lambda x, w, labels: form(x @ w, labels), *problem())


def around_checkpoint(function):
    return jax.grad(jax.checkpoint(function))


# Each has a form, what is put around `fuse`, and whether JAX reports a label out of range.
CHECKED = {
    "a gather": (usual, jax.jit, True),
    "under grad and checkpoint": (flat, around_checkpoint, True),
    "a one-hot": (THOROUGH["a one-hot"], jax.jit, False),
    "a slice, in an outer fuse": (lambda z, y: usual(z[:, :-1], y[:, 1:]), jc.fuse, True),
    "a vmapped index": (THOROUGH["a vmapped index"], jax.jit, True),
    "optax": (THOROUGH["optax"], jax.jit, True),
}


@pytest.mark.parametrize("name", cases([*CHECKED][:2], [*CHECKED][2:]))
def test_checkify_reports_a_label_out_of_range_as_in_jax(name):
    (form, transform, is_reported), (x, w, labels) = CHECKED[name], problem()

    def loss(x, w, labels):
        return form(x @ w, labels).sum()

    assert "was recognised" in jc.explain(transform(jc.fuse(loss)), x, w, labels).notes[0]
    # JAX's own index checks fail on the derivative of many a gather, so the plain loss is not transformed.
    ours, theirs = (jax.jit(checkify.checkify(f, checkify.index_checks)) for f in (transform(jc.fuse(loss)), loss))
    message = ours(x, w, labels)[0].get()
    assert message == theirs(x, w, labels)[0].get() and ("out-of-bounds" in str(message)) == is_reported
    assert ours(x, w, labels % V - V * (labels < 0))[0].get() is None  # A negative index wraps.


# The flag says whether some tokens are ignored. Outside `jit`, plain JAX would stop at the NaNs that they pick.
FINITE = {
    "a gather that could give NaN": (usual, False),
    "ignored labels": (lambda z, y: jnp.where(y < 0, 0, usual(z, y)), True),
    "one finite logit": (lambda z, y: usual(jnp.where(hot(y) > 0, z, -jnp.inf), y), False),
    "huge logits": (lambda z, y: usual(1e4 * z, y), False),
}


@pytest.mark.parametrize("name", cases([*FINITE][:1], [*FINITE][1:]))
@pytest.mark.thorough
def test_debug_nans_raises_only_for_a_nan_in_the_loss(name):
    (form, ignores), (x, w, labels) = FINITE[name], problem()
    labels = np.where((labels == -100) & ignores, labels, labels % V)
    fused = jc.fuse(lambda x, w: form(x @ w, labels).sum())
    assert "was recognised" in jc.explain(fused, x, w).notes[0]
    step = jax.value_and_grad(fused, (0, 1))
    step = jax.jit(step) if ignores else step
    with jax.debug_nans(True):
        with pytest.raises(FloatingPointError):
            step(x, np.full_like(w, np.inf))
        assert np.isfinite(step(x, w)[0])


@pytest.mark.frameworks
@pytest.mark.parametrize("options", [{}, {"ignore_class": -100}])
def test_keras_loss_is_recognised(monkeypatch, options):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    loss = pytest.importorskip("keras").losses.SparseCategoricalCrossentropy(from_logits=True, **options)
    assert "was recognised" in assert_as_jax(lambda x, w, labels: loss(labels, x @ w, WEIGHTS), *problem())


@pytest.mark.thorough
def test_labels_may_have_64_bits(x64):
    x, w, labels = problem()
    labels = labels.astype(np.int64)
    beyond = np.where(labels == V, 2**32 + 1, labels)  # A gather of jax 0.10.0 drops the high bits, and a one-hot none.
    assert "was recognised" in assert_as_jax(lambda x, w, y: usual(x @ w, y), x, w, labels)
    assert "was recognised" in assert_as_jax(lambda x, w, y: (hot(y) * nn.log_softmax(x @ w)).sum(-1), x, w, beyond)
    assert "was not fused" in assert_as_jax(lambda x, w, y: usual((x @ w).astype(np.float64), y), x, w, labels)


HEADS = {
    "tied": lambda x, w: jnp.einsum("btd,vd->btv", x, w.T),
    "the weight on the left": lambda x, w: jax.vmap(jax.vmap(lambda row: w.T @ row))(x),
    "flat tokens": lambda x, w: (x.reshape(B * T, -1) @ w).reshape(B, T, V),
    "the width first": lambda x, w: jnp.einsum("dtb,dv->btv", x.T, w),
    "a jit": jax.jit(lambda x, w: biased(x @ w)),
    "an inner fuse": jc.fuse(lambda x, w: biased(x @ w)),
}


@pytest.mark.parametrize("name", cases([], HEADS))
def test_a_head_is_found(name):
    assert "was recognised" in assert_as_jax(lambda x, w, labels: usual(HEADS[name](x, w), labels), *problem())


@pytest.mark.parametrize("name", cases(QUICK, THOROUGH))
def test_a_form_is_recognised_in_bfloat16(name):
    form = (QUICK | THOROUGH)[name]
    (note,) = jc.explain(jc.fuse(lambda x, w, labels: form(x @ w, labels)), *problem(BF16)).notes
    assert "was recognised" in note


@pytest.mark.parametrize(
    "form",
    [
        lambda z, y: lse(z).astype(F32) - take(z, y).astype(F32),
        lambda z, y: jnp.einsum("btv,btv->bt", nn.one_hot(y, V, dtype=BF16), nn.log_softmax(z)),
    ],
    ids=["a cast", "an einsum"],
)
def test_a_form_is_recognised_under_strict_promotion(form):
    with jax.numpy_dtype_promotion("strict"):
        (note,) = jc.explain(jc.fuse(lambda x, w, labels: form(x @ w, labels)), *problem(BF16)).notes
    assert "was recognised" in note


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_stays_as_it_is(name):
    (form, reason), (x, w, labels) = NEAR_MISSES[name], problem()
    fused = jc.fuse(lambda x, w: form(x @ w, labels))
    assert "cond" not in str(jax.make_jaxpr(fused)(x, w))  # The operation checks its sums in one.
    notes = jc.explain(fused, x, w).notes
    assert notes == () if reason is None else "was not fused" in notes[0] and reason in notes[0], notes
