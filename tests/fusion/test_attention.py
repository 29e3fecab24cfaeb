"""The ways to write attention that `fuse` recognises."""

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
from support import BF16, F16, F32, assert_close, normal, relative_error
from written_attentions import (
    B,
    D,
    H,
    S,
    T,
    attention,
    calls,
    causal,
    heads_first,
    masked,
    notes,
    qkv,
    traced,
    variant,
)

import jax_cutlass as jc
from jax_cutlass.attention.spec import BATCH, HEAD, KEY, QUERY

rng = np.random.default_rng(0)
thorough = pytest.mark.thorough
SEGMENTS = np.sort(np.random.default_rng(1).integers(0, 3, (B, T), np.int32))
MATRIX = (np.random.default_rng(2).random((B, T, S)) < 0.7) | (np.arange(S) == 0)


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


def keys_before_heads(q, k, v):
    scores = jnp.einsum("btkgh,bskh->btskg", q.reshape(B, T, 2, -1, D), k) * D**-0.5
    weights = jax.nn.softmax(jnp.where(causal()[..., None, None], scores, -1e30).astype(F32), axis=2)
    return jnp.einsum("btskg,bskh->btkgh", weights.astype(v.dtype), v).reshape(B, T, -1)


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
    args = qkv(rng, key_heads)
    (call,) = calls(jc.fuse(function), *args)
    score = call.params["work"].spec.score
    assert (score.fill is not None, set(score.operands)) == (has_mask, operands)
    assert [x.aval.size for x in call.invars[:3]] == [x.size for x in args]
    assert not [x for x in traced(jc.fuse(function), *args) if x.primitive.name == "transpose"]


@pytest.mark.parametrize("name", [pytest.param(name, marks=[] if name in QUICK else thorough) for name in FORMS])
@pytest.mark.thorough
def test_each_form_is_as_accurate_as_jax(any_size, name):
    function, key_heads, *_ = FORMS[name]
    check(function, *qkv(rng, key_heads))


@pytest.mark.parametrize("name", ["linen", pytest.param("divided last", marks=thorough)])
@pytest.mark.thorough
def test_a_recognised_attention_runs_on_kernels(on_kernels, sm90, name):
    function, key_heads, *_ = FORMS[name]
    args = qkv(rng, key_heads)
    check(function, *args, implementation="cutlass")
    operations = jc.explain(with_gradients(jc.fuse(function, implementation="cutlass")), *args, arch="sm90").operations
    assert len(operations) == 2 and all(x.path == "cutlass" and "attention" in x.description for x in operations)


@pytest.mark.parametrize("has_sinks", [False, True])
@pytest.mark.thorough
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


@pytest.mark.thorough
def test_a_learned_bias_and_slopes_get_their_gradients(any_size):
    def function(q, k, v, bias, slopes):
        distances = jnp.abs(jnp.arange(T)[:, None] - jnp.arange(S))
        return attention(
            q, k, v, lambda s: 5 * jnp.tanh(s.astype(F32) / 5) + bias.mT - slopes[:, None, None] * distances
        )

    call = check(function, *qkv(rng), normal(rng, H, S, T, dtype=F32), normal(rng, H, dtype=F32, scale=0.1))
    assert set(call.params["work"].spec.score.operands) == {(HEAD, KEY, QUERY), (HEAD,)}


@pytest.mark.parametrize("dtype", [BF16, pytest.param(F32, marks=thorough)])
@pytest.mark.thorough
def test_a_mask_keeps_the_keys_that_tie_with_its_threshold(on_kernels, any_size, dtype):
    rows, columns = (normal(rng, T, dtype=dtype) for _ in range(2))

    def largest():
        gates = 3 * jnp.tanh(jnp.outer(rows, columns) + jnp.asarray(rows)[:, None])
        return gates >= lax.top_k(gates, 2)[0][:, -1:]

    function, args = masked(largest), qkv(rng)
    assert calls(jc.fuse(function), *args)
    assert_close(jax.jit(jc.fuse(function))(*args), function(*args), 2e-2)


def test_a_mask_that_multiplies_two_vectors_is_computed(any_size):
    ids = SEGMENTS.astype(F32)
    (call,) = calls(jc.fuse(masked(lambda: nn.make_attention_mask(ids, ids) > 0)), *qkv(rng))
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
    check(variant(score=score), *qkv(rng))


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

    assert check(function, *qkv(rng, 2), normal(rng, H, scale=2.0)).params["work"].has_sinks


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


@pytest.mark.thorough
def test_it_is_found_inside_loops_checkpoints_and_calls(any_size):
    def function(q, k, v):
        mask = causal()
        layer = jax.checkpoint(lambda x: jax.jit(masked(lambda: mask))(x, k, v))
        return lax.scan(lambda x, _: (layer(x), None), q, length=2)[0]

    assert check(function, *qkv(rng)).params["work"].spec.score.operands == ((QUERY, KEY),)


def test_one_attention_may_feed_another(any_size):
    function = jc.fuse(lambda q, k, v: attention(attention(q, k, v), k, v))
    assert len(calls(function, *qkv(rng))) == 2
    assert not any(each.primitive.name == "exp" for each in traced(function, *qkv(rng)))


@thorough
def test_float16_and_vmap(any_size):
    check(
        lambda *args: jax.vmap(jc.fuse(attention))(*(jnp.stack([x, -x]) for x in args)), *qkv(rng, dtype=F16, keys=20)
    )


@thorough
@pytest.mark.parametrize("kind", ["auto", "explicit", "manual"])
def test_sharded_heads_and_batches(any_size, kind):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (AxisType.Auto if kind == "auto" else AxisType.Explicit,) * 2)
    heads, args = jax.P("x", None, "y"), qkv(rng)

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


def test_the_walk_up_a_mask_is_bounded(any_size):
    def mask():
        return functools.reduce(lambda found, k: found ^ jnp.tri(T, k=k % T, dtype=bool), range(300), causal())

    (call,) = calls(jc.fuse(masked(mask)), *qkv(rng))
    score = call.params["work"].spec.score
    assert (QUERY, KEY) in score.operands and len(score.program.steps) < 160
