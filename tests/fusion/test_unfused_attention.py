"""The near misses of attention that `fuse` must leave alone, and where it expects no gain."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType, NamedSharding
from support import BF16, F32, spec
from written_attentions import (
    LARGE,
    H,
    attention,
    calls,
    heads_first,
    masked,
    notes,
    qkv,
    traced,
    variant,
)

import jax_cutlass as jc
from jax_cutlass.attention import gain
from jax_cutlass.fusion.patterns.notes import notes_of

rng = np.random.default_rng(0)


@jax.custom_vjp
def reversing(x):
    return x


reversing.defvjp(lambda x: (x, None), lambda _, cotangent: (-cotangent,))


@jax.custom_jvp
def centring(x):
    return x


centring.defjvp(lambda primals, tangents: (primals[0], tangents[0] - tangents[0].mean(-2, keepdims=True)))


def softmax_with(maximum=lambda m: m, total=lambda t: t):
    def softmax(scores):
        exponentials = jnp.exp(scores - maximum(scores.max(-1, keepdims=True)))
        return exponentials / total(exponentials.sum(-1, keepdims=True))

    return variant(softmax=softmax)


def with_two_shifts(scores):
    maximum = scores.max(-1, keepdims=True)
    return jnp.exp(scores - maximum) / jnp.exp(scores - lax.stop_gradient(maximum)).sum(-1, keepdims=True)


def keeping(place, use):
    def function(q, k, v):
        kept = []
        return attention(q, k, v, **{place: lambda x: kept.append(x) or x}), use(*kept)

    return function


def dropping_a_key(scores):
    return jax.nn.softmax(jnp.concatenate([scores, jnp.zeros_like(scores[..., :1])], -1))[..., 1:]


def wide_result(q, k, v):
    weights = jax.nn.softmax(jnp.einsum("bthd,bshd->bhts", q, k))
    return jnp.einsum("bhts,bshd->bthd", weights, v, preferred_element_type=F32)


MISSES = {
    "returned weights": (keeping("weights", lambda w: w), "the function returns its weights"),
    "the largest score": (keeping("score", jnp.max), "its scores are also read by reduce_max"),
    "dropout": (
        lambda *args: nn.dot_product_attention(*args, dropout_rng=jax.random.key(0), dropout_rate=0.1),
        "its weights are passed through mul",
    ),
    "named weights": (
        variant(weights=lambda w: checkpoint_name(w, "w")),
        "its weights are passed through checkpoint_name",
    ),
    "fixed weights": (variant(weights=lax.stop_gradient), "its weights are passed through stop_gradient"),
    "weights in fp8": (variant(weights=lambda w: w.astype(jnp.float8_e4m3fn)), "its weights are passed through"),
    "a fixed sum": (softmax_with(total=lax.stop_gradient), "its softmax's sum is passed through stop_gradient"),
    "a larger sum": (softmax_with(total=lambda t: t + 1), "its softmax's sum is passed through add"),
    "a floor on the maximum": (
        softmax_with(lambda m: jnp.maximum(m, 0)),
        "its softmax's maximum is passed through max",
    ),
    "a custom_vjp": (variant(score=reversing), "custom derivative, reversing"),
    "a derivative that mixes rows": (variant(score=centring), "custom derivative, centring"),
    "reversed scores": (variant(score=lambda s: s[..., ::-1]), "its scores are passed through rev"),
    "widened operands": (lambda *args: attention(*(x.astype(F32) for x in args)), "its products read float32"),
    "full precision": (variant(precision="highest", preferred_element_type=F32), "full float32"),
    "another algorithm": (variant(precision="F32_F32_F32"), "another algorithm"),
    "a wide result": (wide_result, "its result is kept in float32"),
    "an odd width": (lambda *args: attention(*(x[..., :12] for x in args)), "was not fused, since"),
    "shifts that differ": (variant(softmax=with_two_shifts), None),
    "another row's sum": (softmax_with(total=lambda t: t.mT), None),
    "another row's maximum": (softmax_with(lambda m: m.mT), None),
    "a softmax over the queries": (variant(softmax=functools.partial(jax.nn.softmax, axis=2)), None),
    "a softmax over heads too": (variant(softmax=functools.partial(jax.nn.softmax, axis=(1, 3))), None),
    "transposed weights": (variant(weights=lambda w: w.mT), None),
    "symmetric scores": (variant(score=lambda s: s + s.mT), None),
    "a dropped key": (variant(softmax=dropping_a_key), None),
}


@pytest.mark.parametrize("name", MISSES)
def test_a_near_miss_stays_with_xla(any_size, name):
    (function, reason), args = MISSES[name], qkv(rng)
    assert not calls(jc.fuse(function), *args)
    assert reason is None or reason in notes(jc.fuse(function), *args)


@pytest.mark.thorough
def test_it_is_replaced_only_for_a_gain_on_hopper(monkeypatch):
    fused = jc.fuse(masked(lambda: jnp.tri(1024, dtype=bool)))
    assert not calls(fused, *LARGE)
    assert "was recognised" in notes(fused, *LARGE)
    assert "was not fused" in " ".join(jc.explain(fused, *LARGE, arch="sm80").notes)
    assert not notes(jc.fuse(attention, implementation="xla"), *LARGE)
    monkeypatch.setattr(gain, "why_slower", lambda *_: "it is too small")
    assert "since it is too small" in notes(jc.fuse(attention), *LARGE)
    assert "was recognised" in notes(jc.fuse(attention, implementation="cutlass"), *LARGE)


@pytest.mark.parametrize("key_heads", [32, 4])
@pytest.mark.thorough
def test_decoding_stays_with_xla_at_any_batch(sm90, key_heads):
    args = spec(256, 1, 32, 128), *[spec(256, 4096, key_heads, 128)] * 2
    assert "no gain" in notes(jc.fuse(jax.nn.dot_product_attention), *args)


def note_on_mesh(kinds, function, shape, sharding):
    """Returns the note of a self-attention on a mesh of 8 × 2 devices. It is only traced."""
    mesh = jax.sharding.AbstractMesh((8, 2), ("x", "y"), kinds)
    x = jax.ShapeDtypeStruct(shape, BF16, sharding=NamedSharding(mesh, sharding))
    with jax.sharding.use_abstract_mesh(mesh):
        found = traced(jc.fuse(function), x, x, x)
    return next(note.outcome for each in found for note in notes_of(each))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.thorough
def test_the_gain_is_estimated_for_one_shard(sm90, kind):
    note, heads = functools.partial(note_on_mesh, (kind,) * 2, attention), jax.P("x", None, "y")
    assert calls(jc.fuse(attention), *[spec(8, 512, 2, 64)] * 3)
    assert "no gain" in note((8, 512, 2, 64), heads)
    assert "was recognised" in note((64, 512, 4, 64), heads)
    assert ("no gain" if kind == AxisType.Auto else "was recognised") in note((1, 8192, 1, 64), jax.P())


@pytest.mark.thorough
def test_attention_that_every_device_would_repeat_stays_with_xla(sm90):
    auto, explicit, shape = (AxisType.Auto,) * 2, (AxisType.Explicit,) * 2, (16, 4096, H, 64)

    def constrained(*entries):
        return lambda x: lax.with_sharding_constraint(x, jax.P(*entries))

    def by_rows(q, k, v):
        return attention(jax.sharding.reshard(q, jax.P(None, "x")), k, v)

    def with_query(*entries):
        return lambda q, k, v: heads_first(constrained(*entries)(q), k, v)

    assert "along their length" in note_on_mesh(explicit, by_rows, shape, jax.P())
    assert "along their length" in note_on_mesh(auto, variant(score=constrained(None, None, "x")), shape, jax.P())
    assert "along their length" in note_on_mesh(auto, with_query(None, "x"), shape, jax.P())
    assert "was recognised" in note_on_mesh(auto, with_query("x", None, "y"), shape, jax.P())
    assert "several kinds" in note_on_mesh((AxisType.Explicit, AxisType.Auto), attention, shape, jax.P("x"))


def looped(q, k, v):
    return lax.scan(jax.checkpoint(lambda x, _: (attention(x, k, v), None)), q, length=2)[0]


@pytest.mark.parametrize("function", [attention, looped])
@pytest.mark.thorough
def test_outside_grad_the_program_stays_and_explain_says_so(sm90, function):
    step = jc.fuse(jax.grad(lambda *args: function(*args).astype(F32).sum(), (0, 1, 2)))
    assert "was not fused" not in notes(step, *LARGE)
    assert not calls(step, *LARGE)
    assert "would run without writing its scores with fuse inside grad" in notes(step, *LARGE)


@pytest.mark.thorough
def test_a_router_is_no_attention(any_size):
    def mixture(x, w, experts):
        return jnp.einsum("te,ted->td", jax.nn.softmax(x @ w), experts)

    assert not notes(jc.fuse(mixture), spec(64, 32), spec(32, 8), spec(64, 8, 32))
