"""The ways to write attention that `fuse` recognises, and the near misses that it must leave alone."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType, NamedSharding
from support import BF16, F16, F32, assert_close, normal, relative_error, spec

import jax_cutlass as jc
from jax_cutlass.attention import gain
from jax_cutlass.attention.primitives import forward_p
from jax_cutlass.attention.spec import BATCH, HEAD, KEY, QUERY
from jax_cutlass.fusion.patterns.notes import notes_of
from jax_cutlass.ir.program import equations

rng = np.random.default_rng(0)
thorough = pytest.mark.thorough
B, T, S, H, D = 2, 12, 12, 4, 16  # Queries and keys are equally many, so that to confuse them is no error of shape.
SEGMENTS = np.sort(np.random.default_rng(1).integers(0, 3, (B, T), np.int32))
MATRIX = (np.random.default_rng(2).random((B, T, S)) < 0.7) | (np.arange(S) == 0)
LARGE = (spec(8, 1024, 12, 64),) * 3


@pytest.fixture
def any_size(monkeypatch, sm90):
    monkeypatch.setattr(gain, "why_slower", lambda *_: None)


def qkv(key_heads=H, dtype=BF16, keys=S):
    return tuple(normal(rng, B, n, heads, D, dtype=dtype) for n, heads in ((T, H), *[(keys, key_heads)] * 2))


def traced(function, *args):
    return list(equations([jax.make_jaxpr(lambda *args: function(*args))(*args).jaxpr]))


def calls(function, *args):
    return [each for each in traced(function, *args) if each.primitive is forward_p]


def notes(function, *args):
    return " ".join(jc.explain(function, *args, arch="sm90").notes)


def with_gradients(function):
    def both(*args):
        out, pull_back = jax.vjp(function, *args)
        return out, *pull_back(np.random.default_rng(0).normal(size=out.shape).astype(BF16).astype(out.dtype))

    return both


def check(function, *args, **options):
    """Checks that each attention is replaced, and the promised bound on the errors of the result and the gradients."""
    fused = jc.fuse(function, **options)
    found = calls(fused, *args)
    assert found, notes(fused, *args)
    assert not any(each.primitive.name == "reduce_max" for each in traced(fused, *args))
    ours = jax.jit(with_gradients(fused))(*args)
    with jax.default_device(jax.devices("cpu")[0]):
        theirs = jax.jit(with_gradients(function), compiler_options={"xla_allow_excess_precision": False})(*args)
        exact = jax.jit(with_gradients(function))(*(x.astype(F32) for x in args))
    for own, other, wanted in zip(ours, theirs, exact, strict=True):
        assert (own.shape, own.dtype) == (other.shape, other.dtype)
        assert relative_error(own, wanted) <= 2 * relative_error(other, wanted) + jnp.finfo(own.dtype).eps / 2
    return found[0]


def attention(q, k, v, score=lambda s: s, softmax=jax.nn.softmax, weights=lambda w: w, **options):
    scores = score(jnp.einsum("bthd,bshd->bhts", q, k, **options) * 0.25)
    return jnp.einsum("bhts,bshd->bthd", weights(softmax(scores)).astype(v.dtype), v)


def variant(**options):
    return functools.partial(attention, **options)


def masked(mask, fill=-1e30):
    return variant(score=lambda s: jnp.where(mask(), s.astype(F32), fill))


def causal():
    return jnp.tri(T, dtype=bool)


def keys_before_heads(q, k, v):
    scores = jnp.einsum("btkgh,bskh->btskg", q.reshape(B, T, 2, -1, D), k) * D**-0.5
    weights = jax.nn.softmax(jnp.where(causal()[..., None, None], scores, -1e30).astype(F32), axis=2)
    return jnp.einsum("btskg,bskh->btkgh", weights.astype(v.dtype), v).reshape(B, T, -1)


def heads_first(q, k, v):
    q, k, v = (x.transpose(0, 2, 1, 3) for x in (q, k, v))
    k, v = (jnp.repeat(x, H // x.shape[1], axis=1) for x in (k, v))
    return (jax.nn.softmax(q @ k.mT / jnp.sqrt(D).astype(q.dtype)) @ v).transpose(0, 2, 1, 3)


def merged_batch(q, k, v):
    q, k, v = (x.transpose(0, 2, 1, 3).reshape(B * H, -1, D) for x in (q, k, v))
    return (jax.nn.softmax(q @ k.mT / 4) @ v).reshape(B, H, T, D).transpose(0, 2, 1, 3)


def divided_last(q, k, v):
    """MaxText merges the heads for its softmax, and compares a float mask."""
    scores = jnp.einsum("btkgd,bskd->bkgts", q.reshape(B, T, 2, 2, D) / 4, k)
    scores = jnp.where(jnp.where(causal(), 0.0, -2e38) >= -1e38, scores, -2e38).reshape(B, H, T, S)
    exponentials = jnp.exp(scores - scores.max(-1, keepdims=True))
    out = jnp.einsum("bkgts,bskd->btkgd", exponentials.reshape(B, 2, 2, T, S), v).reshape(q.shape)
    return out / jnp.moveaxis(exponentials.sum(-1, keepdims=True), 2, 1)


def by_reciprocal(scores):
    exponentials = jnp.exp(scores - jnp.broadcast_to(scores.max(-1, keepdims=True), scores.shape))
    return 1 / exponentials.sum(-1, keepdims=True) * exponentials


def with_custom_softmax(q, k, v):
    with jax.softmax_custom_jvp(True):
        return attention(q, k, v, softmax=lambda s: jax.nn.softmax(s))


def equinox(q, k, v):
    one = functools.partial(eqx.nn._attention.dot_product_attention, mask=causal())
    return jax.vmap(jax.vmap(one, 1, 1))(q, k, v)


def linen(q, k, v):
    ids = jnp.asarray(SEGMENTS)
    mask = nn.combine_masks(nn.make_causal_mask(ids), nn.make_attention_mask(ids, ids, jnp.equal))
    return nn.dot_product_attention(q, k, v, mask=mask)


def repeated(repeat):
    return lambda q, k, v: attention(q, repeat(k), repeat(v))


# Each has its function, its count of key heads, whether it has a mask, and the labels of its operands.
FORMS = {
    "linen": (linen, H, True, {(BATCH, QUERY), (BATCH, KEY)}),
    "nnx": (nnx.dot_product_attention, H, False, set()),
    "equinox": (equinox, H, True, set()),
    "jax.nn": (
        functools.partial(jax.nn.dot_product_attention, is_causal=True, local_window_size=5),
        2,
        True,
        {(QUERY,), (KEY,)},
    ),
    "keys before heads": (keys_before_heads, 2, True, set()),
    "heads first, with repeated keys": (heads_first, 2, False, set()),
    "divided last": (divided_last, 2, True, set()),
    "a merged batch": (merged_batch, H, False, set()),
    "tiled keys": (repeated(lambda x: jnp.tile(x, (1, 1, 2, 1))), 2, False, set()),
    "one key head": (repeated(lambda x: jnp.broadcast_to(x, (B, S, H, D))), 1, False, set()),
    "a reciprocal": (variant(softmax=by_reciprocal), H, False, set()),
    "a custom softmax": (with_custom_softmax, H, False, set()),
    "a named score": (variant(score=lambda s: checkpoint_name(s, "scores")), H, False, set()),
    "a matrix": (masked(lambda: jnp.asarray(MATRIX)[:, None] & causal(), -np.inf), H, True, {(BATCH, QUERY, KEY)}),
    "a transposed mask": (masked(lambda: causal().T), H, True, set()),
    "rows wholly masked": (masked(lambda: jnp.tri(T, k=-3, dtype=bool)), H, True, set()),
    "a small fill": (masked(causal, -2.0), H, False, set()),
    "a mask of the scores": (variant(score=lambda s: jnp.where(s > -1, s, -1e4)), H, False, set()),
    "nested masks": (
        variant(score=lambda s: jnp.where(jnp.tri(T, k=-4, dtype=bool), -1e9, jnp.where(causal(), s, -1e9))),
        H,
        True,
        set(),
    ),
    "two fills": (
        variant(score=lambda s: jnp.where(causal(), jnp.where(jnp.tri(T, k=-3) > 0, s, -2e3), -4e3)),
        H,
        True,
        set(),
    ),
}
QUICK = ("linen", "jax.nn", "heads first, with repeated keys", "divided last", "nested masks")


@pytest.mark.parametrize("name", FORMS)
def test_arrays_are_read_where_they_lie_and_masks_are_computed(any_size, name):
    function, key_heads, has_mask, operands = FORMS[name]
    args = qkv(key_heads)
    (call,) = calls(jc.fuse(function), *args)
    score = call.params["work"].spec.score
    assert (score.fill is not None, set(score.operands)) == (has_mask, operands)
    assert [x.aval.size for x in call.invars[:3]] == [x.size for x in args]
    assert not [x for x in traced(jc.fuse(function), *args) if x.primitive.name == "transpose"]


@pytest.mark.parametrize("name", [pytest.param(name, marks=[] if name in QUICK else thorough) for name in FORMS])
def test_each_form_is_as_accurate_as_jax(any_size, name):
    function, key_heads, *_ = FORMS[name]
    check(function, *qkv(key_heads))


@pytest.mark.parametrize("name", ["linen", pytest.param("divided last", marks=thorough)])
def test_a_recognised_attention_runs_on_kernels(on_kernels, sm90, name):
    function, key_heads, *_ = FORMS[name]
    args = qkv(key_heads)
    check(function, *args, implementation="cutlass")
    operations = jc.explain(with_gradients(jc.fuse(function, implementation="cutlass")), *args, arch="sm90").operations
    assert len(operations) == 2 and all(x.path == "cutlass" and "attention" in x.description for x in operations)


@pytest.mark.parametrize("has_sinks", [False, True])
def test_float32_scores_keep_their_accuracy_where_the_keys_have_a_large_mean(on_kernels, any_size, has_sinks):
    def attention(q, k, v, sinks=None):
        scores = jnp.einsum("bthd,bshd->bhts", q, k, preferred_element_type=F32) / 8
        scores = jnp.where(jnp.tri(300, dtype=bool), scores, -1e30)
        if has_sinks:
            scores = jnp.concatenate([scores, jnp.broadcast_to(sinks[:, None, None], (1, 2, 300, 1))], -1)
        return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores)[..., :300].astype(v.dtype), v)

    q, k, v = (normal(rng, 1, 300, 2, 64) for _ in range(3))
    sinks = [np.float32([1, -1])] if has_sinks else []
    call = check(attention, q, k + 20 * normal(rng, 64), v + normal(rng, 64), *sinks)
    assert call.params["work"].spec.is_precise


def test_a_learned_bias_and_slopes_get_their_gradients(any_size):
    def function(q, k, v, bias, slopes):
        distances = jnp.abs(jnp.arange(T)[:, None] - jnp.arange(S))
        return attention(
            q, k, v, lambda s: 5 * jnp.tanh(s.astype(F32) / 5) + bias.mT - slopes[:, None, None] * distances
        )

    call = check(function, *qkv(), normal(rng, H, S, T, dtype=F32), normal(rng, H, dtype=F32, scale=0.1))
    assert set(call.params["work"].spec.score.operands) == {(HEAD, KEY, QUERY), (HEAD,)}


@pytest.mark.parametrize("dtype", [BF16, pytest.param(F32, marks=thorough)])
def test_a_mask_keeps_the_keys_that_tie_with_its_threshold(on_kernels, any_size, dtype):
    rows, columns = (normal(rng, T, dtype=dtype) for _ in range(2))

    def largest():
        gates = 3 * jnp.tanh(jnp.outer(rows, columns) + jnp.asarray(rows)[:, None])
        return gates >= lax.top_k(gates, 2)[0][:, -1:]

    function, args = masked(largest), qkv()
    assert calls(jc.fuse(function), *args)
    assert_close(jax.jit(jc.fuse(function))(*args), function(*args), 2e-2)


def test_a_mask_that_multiplies_two_vectors_is_computed(any_size):
    ids = SEGMENTS.astype(F32)
    (call,) = calls(jc.fuse(masked(lambda: nn.make_attention_mask(ids, ids) > 0)), *qkv())
    assert set(call.params["work"].spec.score.operands) == {(BATCH, QUERY), (BATCH, KEY)}


@jax.custom_jvp
def steep(x):
    return jnp.tanh(x)


steep.defjvp(lambda primals, tangents: (steep(*primals), 3 * tangents[0]))


@pytest.mark.parametrize(
    "score",
    [steep, *(pytest.param(x, marks=thorough) for x in (jax.nn.softplus, lambda s: s + lax.stop_gradient(s * s)))],
)
def test_the_score_function_keeps_its_own_derivative(any_size, score):
    check(variant(score=score), *qkv())


@pytest.mark.parametrize("first", [False, pytest.param(True, marks=thorough)])
@pytest.mark.parametrize("queries", [T, pytest.param(1, marks=thorough)])
def test_a_joined_column_becomes_sinks(any_size, first, queries):
    def function(q, k, v, sinks):
        def softmax(scores):
            column = jnp.broadcast_to(sinks[:, None, None], (B, H, queries, 1))
            whole = jnp.concatenate([column, scores] if first else [scores, column], -1).astype(F32)
            weights = jax.nn.softmax(whole - whole.max(-1, keepdims=True))
            return weights[..., 1:] if first else weights[..., :-1]

        return attention(q[:, :queries], jnp.repeat(k, 2, 2), jnp.repeat(v, 2, 2), softmax=softmax)

    assert check(function, *qkv(2), normal(rng, H, scale=2.0)).params["work"].has_sinks


@thorough
@pytest.mark.parametrize(
    ("first", "second", "shapes"),
    [
        ("td,sd->ts", "ts,se->te", [(5, 16), (9, 16), (9, 8)]),
        ("abtchd,abschd->abchts", "abchts,abschd->abtchd", [(2, 3, 5, 2, 2, 8), *[(2, 3, 7, 2, 2, 8)] * 2]),
        ("dtb,sbd->bts", "bts,ebs->etb", [(16, 5, 3), (7, 3, 16), (8, 3, 7)]),
        ("td,bsd->bts", "bts,bse->bte", [(4, 16), (3, 7, 16), (3, 7, 8)]),
        ("btde,bsed->bts", "bts,sfg->bfgt", [(2, 5, 4, 4), (2, 7, 4, 4), (7, 2, 4)]),
    ],
)
def test_axes_may_lie_in_any_order(any_size, first, second, shapes):
    def function(q, k, v):
        return jnp.einsum(second, jax.nn.softmax(jnp.einsum(first, q, k) / 4), v)

    check(function, *(normal(rng, *shape) for shape in shapes))


@thorough
def test_the_keys_may_be_the_pixels_of_an_image(any_size):
    def function(q, k, v):
        scores = jnp.einsum("bxyd,buvd->bxyvu", q, k) / 4
        near = jnp.abs(jnp.arange(3)[:, None, None, None] - jnp.arange(3)) < 2
        return jnp.einsum("bxyvu,buvd->bxyd", jax.nn.softmax(jnp.where(near, scores, -1e9), (3, 4)), v)

    check(function, *(normal(rng, 2, 3, 4, D) for _ in range(3)))


def test_it_is_found_inside_loops_checkpoints_and_calls(any_size):
    def function(q, k, v):
        mask = causal()
        layer = jax.checkpoint(lambda x: jax.jit(masked(lambda: mask))(x, k, v))
        return lax.scan(lambda x, _: (layer(x), None), q, length=2)[0]

    assert check(function, *qkv()).params["work"].spec.score.operands == ((QUERY, KEY),)


def test_one_attention_may_feed_another(any_size):
    function = jc.fuse(lambda q, k, v: attention(attention(q, k, v), k, v))
    assert len(calls(function, *qkv())) == 2
    assert not any(each.primitive.name == "exp" for each in traced(function, *qkv()))


@thorough
def test_float16_and_vmap(any_size):
    check(lambda *args: jax.vmap(jc.fuse(attention))(*(jnp.stack([x, -x]) for x in args)), *qkv(dtype=F16, keys=20))


@thorough
@pytest.mark.parametrize("kind", ["auto", "explicit", "manual"])
def test_sharded_heads_and_batches(any_size, kind):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (AxisType.Auto if kind == "auto" else AxisType.Explicit,) * 2)
    heads, args = jax.P("x", None, "y"), qkv()

    def constrained(scores):
        scores = jnp.where(causal(), steep(scores), -1e9)
        return lax.with_sharding_constraint(scores, jax.P("x", "y")) if kind == "auto" else scores

    plain = variant(score=constrained)
    plain = jax.shard_map(plain, mesh=mesh, in_specs=heads, out_specs=heads) if kind == "manual" else plain
    with jax.set_mesh(mesh):
        args = jax.device_put(args, NamedSharding(mesh, heads))
        assert calls(jc.fuse(plain), *args), notes(jc.fuse(plain), *args)
        constraints = [
            x.params["sharding"].spec for x in traced(jc.fuse(plain), *args) if "unconstrained_dims" in x.params
        ]
        assert [(x[0], x[2]) for x in constraints] == ([("x", "y")] if kind == "auto" else [])
        ours, theirs = (
            jax.jit(jax.value_and_grad(lambda *args, f=f: (f(*args).astype(F32) ** 2).sum(), (0, 1, 2)))(*args)
            for f in (jc.fuse(plain), plain)
        )
    assert_close(ours, theirs, 3e-2)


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
    (function, reason), args = MISSES[name], qkv()
    assert not calls(jc.fuse(function), *args)
    assert reason is None or reason in notes(jc.fuse(function), *args)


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
def test_the_gain_is_estimated_for_one_shard(sm90, kind):
    note, heads = functools.partial(note_on_mesh, (kind,) * 2, attention), jax.P("x", None, "y")
    assert calls(jc.fuse(attention), *[spec(8, 512, 2, 64)] * 3)
    assert "no gain" in note((8, 512, 2, 64), heads)
    assert "was recognised" in note((64, 512, 4, 64), heads)
    assert ("no gain" if kind == AxisType.Auto else "was recognised") in note((1, 8192, 1, 64), jax.P())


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
def test_outside_grad_the_program_stays_and_explain_says_so(sm90, function):
    step = jc.fuse(jax.grad(lambda *args: function(*args).astype(F32).sum(), (0, 1, 2)))
    assert "was not fused" not in notes(step, *LARGE)
    assert not calls(step, *LARGE)
    assert "would run without writing its scores with fuse inside grad" in notes(step, *LARGE)


def test_a_router_is_no_attention(any_size):
    def mixture(x, w, experts):
        return jnp.einsum("te,ted->td", jax.nn.softmax(x @ w), experts)

    assert not notes(jc.fuse(mixture), spec(64, 32), spec(32, 8), spec(64, 8, 32))


def test_the_walk_up_a_mask_is_bounded(any_size):
    def mask():
        return functools.reduce(lambda found, k: found ^ jnp.tri(T, k=k % T, dtype=bool), range(300), causal())

    (call,) = calls(jc.fuse(masked(mask)), *qkv())
    score = call.params["work"].spec.score
    assert (QUERY, KEY) in score.operands and len(score.program.steps) < 160
