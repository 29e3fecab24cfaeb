"""What `fuse` does with work along the rows of a product: norms of heads, RoPE, `logsumexp` and variances."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import shards
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from row_patterns import PATTERNS, heads, rms_norm, rope_by_split
from support import F32, assert_close, normal, on_cpu, plan_of, relative_error, spec, wide, with_kernels

import jax_cutlass as jc
from jax_cutlass.epilogue.operations import STATES

rng = np.random.default_rng(0)
QUICK = ("normed_halves", "rope_by_strides", "by_maximum")
ALL = [pytest.param(name, marks=[pytest.mark.thorough] * (name not in QUICK)) for name in PATTERNS]


def projection(pattern, width):
    return lambda x, w, *others: PATTERNS[pattern](heads(x @ w, width), *others)


def arguments(width=32, count=4, batch=2):
    tables = (normal(rng, 72, width // 2, dtype=F32) for _ in range(2))
    return normal(rng, batch, 72, 64), normal(rng, 64, count * width, scale=1 / 8), normal(rng, width), *tables


def large(width=64, rows=2048):
    return spec(4, rows, 2048), spec(2048, 2048), spec(width), *[spec(rows, width // 2, dtype=F32)] * 2


def with_backward(function):
    def both(cotangent, x, w, *others):
        result, backward = jax.vjp(lambda x, w, scale: function(x, w, scale, *others[1:]), x, w, others[0])
        return result, backward(cotangent)

    return both


def assert_as_accurate(results, function, *args):
    exact = on_cpu(function, *jax.tree.map(wide, args))
    for ours, theirs, wanted in zip(*map(jax.tree.leaves, (results, on_cpu(function, *args), exact)), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if np.any(wanted):
            assert relative_error(ours, wanted) <= 2 * relative_error(theirs, wanted) + 2**-8


@pytest.mark.parametrize("pattern", ALL)
@pytest.mark.thorough
def test_forward_and_backward(pattern, on_kernels):
    function, args = projection(pattern, 32), arguments()
    results, (kernel,) = with_kernels(jc.fuse(function), *args)
    assert kernel.graph.segment and len(kernel.outputs) == len(jax.tree.leaves(results))
    assert_as_accurate(results, function, *args)

    cotangent = jax.tree.map(lambda x: normal(rng, *x.shape, dtype=x.dtype), results)
    for ours in (with_backward(jc.fuse(function)), jc.fuse(with_backward(function))):
        results, kernels = with_kernels(ours, cotangent, *args)
        assert any(kernel.graph.segment for kernel in kernels)
        assert_as_accurate(results, with_backward(function), cotangent, *args)


@pytest.mark.thorough
def test_a_backward_product_applies_the_inverse_rotation(on_kernels):
    def loss(x, w, _, cos, sin, keys):
        scores = jnp.einsum("bshd,tdh->bst", rope_by_split(heads(x @ w, 32), cos, sin), keys.transpose(0, 2, 1))
        return jnp.square(scores.astype(F32)).mean()

    args = (*arguments(), normal(rng, 40, 4, 32))
    results, kernels = with_kernels(jax.grad(jc.fuse(loss), (0, 1)), *args)
    assert sum(bool(kernel.graph.segment) for kernel in kernels) == 2
    assert_as_accurate(results, jax.grad(loss, (0, 1)), *args)


@pytest.mark.thorough
def test_a_value_on_the_way_has_one_definition(on_kernels):
    def function(x, w, others):
        h = jnp.tanh(heads(x @ w, 32))
        shifted = jnp.exp(h - h.max(-1, keepdims=True))
        total = shifted.sum(-1, keepdims=True)
        return shifted / total, (h * others == h.max(-1, keepdims=True)).any(-1)

    x, w, *_ = arguments()
    _, found = jax.jit(jc.fuse(function))(x, w, np.ones((2, 72, 4, 32), x.dtype))
    assert found.all()


@pytest.mark.thorough
def test_states_leave_the_product_unwritten(on_kernels):
    def function(x, w):
        z = x @ w
        return jax.nn.logsumexp(z, -1), z.mean(-1), z.var(-1)

    args = normal(rng, 50, 64), normal(rng, 64, 1001)
    results, (kernel,) = with_kernels(jc.fuse(function), *args)
    assert all(output.reduction for output in kernel.graph.outputs)
    assert_as_accurate(results, function, *args)


@pytest.mark.parametrize("axis", [0, 2], ids=["batch", "heads"])
@pytest.mark.thorough
def test_a_short_reduction_keeps_no_state(axis, emulated):
    def function(x, w):
        z = heads(x @ w, 32).astype(F32)
        return jax.nn.logsumexp(z, axis), z.var(axis)

    args = arguments()[:2]
    results, (kernel,) = with_kernels(jc.fuse(function, implementation="cutlass"), *args)
    assert not any(output.reduction in STATES for output in kernel.graph.outputs)
    assert_as_accurate(results, function, *args)


def words(function, *args):
    return [each.epilogue if each.path == "cutlass" else None for each in plan_of(jc.fuse(function), *args)]


@pytest.mark.parametrize("pattern", QUICK)
def test_a_large_projection_is_expected_to_gain(pattern):
    (operation,) = plan_of(jc.fuse(projection(pattern, 64)), *large())
    assert operation.path == "cutlass" and operation.epilogue and not operation.unfused


def test_nothing_is_fused_where_no_pass_is_saved():
    def gated(x, w, scale, cos, sin, gate):  # XLA's pass for the gate can take in the norm.
        return rms_norm(heads(x @ w, 64), scale) * gate

    def normalized(x, w):  # The row is written in any case, and XLA's one pass takes its variance.
        z = x @ w
        return (z - z.mean(-1, keepdims=True)) / z.std(-1, keepdims=True)

    def scores(x, w, scale, cos, sin, keys):  # XLA transposes the heads in any case.
        return jnp.einsum("bshd,bthd->bhst", rope_by_split(heads(x @ w, 64), cos, sin), keys)

    assert not any(words(scores, *large(), spec(4, 2048, 32, 64)))
    assert not any(words(gated, *large(), spec(4, 2048, 32, 64)))
    assert not any(words(normalized, *large()[:2]))


def test_a_few_rows_keep_their_split_of_k():
    (operation,) = plan_of(
        jc.fuse(projection("normed_halves", 128)), spec(4, 1, 16384), spec(16384, 256), *large(128, 1)[2:]
    )
    assert not operation.epilogue or operation.path == "xla"


def _states(x, w, *_):
    return jax.nn.logsumexp(x @ w, -1), (x @ w).var(-1), (x @ w).var((0, 1))


# Of the activations and of the weight.
STRATEGIES = {
    "rows": (P("data"), P()),
    "heads": (P("data"), P(None, "model")),
    "terms": (P(None, None, "model"), P("model")),
}


@pytest.mark.parametrize(
    ("kind", "strategy", "function", "count"),
    [
        (AxisType.Auto, "heads", projection("normed_halves", 32), 4),
        (AxisType.Auto, "terms", projection("normed_pairs", 32), 4),
        (AxisType.Auto, "heads", projection("softmax", 32), 1),  # Each device has half of a segment.
        (AxisType.Auto, "heads", _states, 10),
        (AxisType.Explicit, "heads", projection("normed_halves", 32), 4),
        (AxisType.Explicit, "rows", projection("by_maximum", 32), 4),
    ],
)
@pytest.mark.thorough
def test_shards_give_the_same_with_no_more_communication(kind, strategy, function, count, launched):
    mesh, args = shards.mesh_of(kind), [x.astype(F32) for x in arguments(count=count, batch=4)]
    placed = [jax.device_put(x, NamedSharding(mesh, y)) for x, y in zip(args, (*STRATEGIES[strategy], P(), P(), P()))]
    with jax.set_mesh(mesh):
        fused = jc.fuse(function, implementation="cutlass")
        ours, theirs = (jax.jit(each).lower(*placed).compile() for each in (fused, function))
        results = ours(*placed)
    assert_close(results, on_cpu(function, *args), 1e-5)
    is_whole = strategy != "terms" and count > 1
    assert launched and any(x.demands.segments or x.demands.reductions for x in launched) == is_whole
    assert shards.collectives(ours).total() <= shards.collectives(theirs).total() * (1 + (function is _states))


@pytest.mark.parametrize("pattern", ["rope_by_strides", "normed_halves"])
def test_a_constraint_before_the_work_divides_its_result(pattern, launched):
    mesh, args = shards.mesh_of(AxisType.Auto), arguments(batch=4)

    def function(x, w, *others):
        z = jax.lax.with_sharding_constraint(x @ w, P("data", None, "model"))
        return PATTERNS[pattern](heads(z, 32), *others)

    with jax.set_mesh(mesh):
        result, plain = jax.jit(jc.fuse(function))(*args), jax.jit(function)(*args)
    assert result.sharding.is_equivalent_to(plain.sharding, 4) and relative_error(result, plain) < 0.01
    assert {(x.m * x.batch, x.n, bool(x.demands.segments)) for x in launched} == {(72, 64, True)}


def test_a_quantized_weight_leaves_the_heads_to_xla(emulated):
    x, w, *others = arguments()
    function, args = projection("rms_norm", 32), (x, jc.quantize(w, jnp.int8, block=(64, 1)), *others)
    result, kernels = with_kernels(jc.fuse(function), *args)
    assert all(output.dtype == "bfloat16" for kernel in kernels for output in kernel.graph.outputs)
    assert relative_error(result, jax.jit(function)(*args)) < 0.01


@pytest.mark.parametrize(("rows", "width"), [(512, 64), (2048, 256)], ids=["small", "too_wide"])
def test_projections_that_would_not_gain_are_planned_as_without_the_work(rows, width):
    def projections(work, x, weights, scale, cos, sin):
        return [work(heads(x @ w, width), cos, sin) for w in weights]

    def plan(work):
        x, _, *others = large(width, rows)
        operations = plan_of(jc.fuse(lambda *args: projections(work, *args)), x, [spec(2048, 768)] * 3, *others)
        return [(each.path, each.config, each.epilogue) for each in operations]

    assert plan(rope_by_split) == plan(lambda x, *_: jnp.cumsum(x, 1))


def _biased(x, w, bias, cos, sin):  # The bias is as large as a product of one row.
    return rope_by_split(heads(x @ w + bias, 64), cos, sin)


def _scores(x, w, bias, cos, sin):  # XLA need not transpose the heads of one token.
    return jnp.einsum(
        "bshd,bthd->bhst", rope_by_split(heads(x @ w, 64), cos, sin), jnp.ones((len(x), 8, 4, 64), x.dtype)
    )


@pytest.mark.parametrize("function", [_biased, _scores])
def test_under_batch_invariance_any_count_of_rows_is_fused(function, emulated, monkeypatch):
    monkeypatch.setenv("JAX_CUTLASS_BATCH_INVARIANT", "1")
    for batch, rows in (1, 1), (3, 1), (2, 32), (2, 40):
        args = spec(batch, rows, 32), spec(32, 256), spec(256), *[spec(rows, 32, dtype=F32)] * 2
        emulated.clear()
        jax.jit(jc.fuse(function)).lower(*args)
        assert any(kernel.graph.segment for kernel in emulated), (batch, rows)


def test_a_head_as_wide_as_the_rows_are_many_is_no_gate(on_kernels):
    function, (x, w, scale, cos, sin) = projection("rope_by_split", 32), arguments()
    args = x[:, :16], w, scale, cos[:16], sin[:16]
    result, (kernel,) = with_kernels(jc.fuse(function), *args)
    assert kernel.graph.segment
    assert_as_accurate(result, function, *args)
