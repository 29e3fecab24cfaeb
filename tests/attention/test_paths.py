"""Which way an attention runs, what `explain` says of it, and the errors for bad input."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attentions import TOLERANCE, assert_agrees, by_jax, causal, inputs, on_kernels, with_gradients
from jax._src.cudnn import fused_attention_stablehlo
from support import F32, assert_close, assert_same, lower_for_cuda, normal, on_cpu, plan_of, spec

import jax_cutlass as jc

rng = np.random.default_rng(0)
attention = jc.dot_product_attention
LARGE = spec(2, 2048, 8, 64), spec(2, 2048, 2, 64), spec(2, 2048, 2, 64)
FLOPS = 4 * 2 * 8 * 2048**2 * 64


def _trained(**options):
    return jax.value_and_grad(lambda *x: attention(*x, **options).astype(F32).sum(), (0, 1, 2))


@pytest.mark.parametrize("wrap", [lambda f: f, jc.fuse], ids=["plain", "fused"])
@pytest.mark.parametrize("implementation", ["auto", None])
def test_explain_lists_both_passes(wrap, implementation):
    explanation = jc.explain(wrap(_trained(is_causal=True, implementation=implementation)), *LARGE, arch="sm90")
    found = [(x.phase, x.path, x.flops) for x in explanation.operations]
    assert found == [("forward", "cutlass", FLOPS), ("backward", "cutlass", 2 * FLOPS)]
    assert "wholly masked are skipped" in repr(explanation) and "test_paths.py" in explanation.operations[0].source


@pytest.mark.parametrize(
    ("arrays", "options", "reason"),
    [
        ([spec(2, 2048, 8, 64, dtype=F32)] * 3, {}, "float32"),
        ([spec(2, 2048, 8, 60)] * 3, {}, "width of 60"),
        (LARGE, {"score_mod": lambda s, *_: jax.lax.digamma(s)}, "digamma"),
        (LARGE, {"score_mod": lambda s, *_: jnp.arange(9.0)[s.astype(int)] + s}, "depends on the score"),
    ],
)
def test_what_kernels_lack_runs_in_xla_or_raises(arrays, options, reason):
    for wrap in (lambda f: f, jc.fuse):
        operations = plan_of(wrap(_trained(**options)), *arrays)
        assert all(x.path == "xla" and reason in x.reason for x in operations)
        assert sum(x.flops for x in operations) == 3 * FLOPS * arrays[0].shape[-1] // 64
    with pytest.raises(NotImplementedError, match=f'"cutlass" needs a kernel for the attention.*{reason}'):
        plan_of(_trained(**options, implementation="cutlass"), *arrays)


def test_a_small_attention_the_cpu_and_the_switch_get_the_reference(monkeypatch):
    assert "no gain" in plan_of(attention, *[spec(1, 40, 1, 64)] * 3)[0].reason
    with pytest.raises(NotImplementedError, match="the platform is cpu"):
        on_kernels(*inputs(rng))
    monkeypatch.setenv("JAX_CUTLASS_DISABLE", "1")
    assert {x.path for x in plan_of(lambda *x: on_kernels(*x), *LARGE)} == {"xla"}


@pytest.mark.parametrize("implementation", ["auto", "xla"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.thorough
def test_the_reference_is_right(implementation, dtype):
    ours = functools.partial(attention, implementation=implementation)
    tolerance = 1e-5 if dtype == "float32" else TOLERANCE
    assert_agrees(causal, *inputs(rng, queries=9, dtype=jnp.dtype(dtype)), ours=ours, exact=by_jax, tolerance=tolerance)


@pytest.mark.thorough
def test_a_table_that_the_score_indexes_gets_its_gradient():
    def model(attention, query, key, value, table):
        return attention(query, key, value, score_mod=lambda s, b, h, q, k: s * table[h, (s > 0).astype(int)])

    assert_agrees(
        model, *inputs(rng, queries=9, dtype=F32), normal(rng, 4, 2, dtype=F32), ours=attention, tolerance=1e-5
    )


@pytest.mark.parametrize("shape", [(0, 3, 5), (2, 0, 5), (2, 3, 0)], ids=str)
@pytest.mark.thorough
def test_empty_arrays(shape):
    batch, queries, keys = shape
    query, key = normal(rng, batch, queries, 2, 8), normal(rng, batch, keys, 1, 8)
    assert_close(attention(query, key, key, is_causal=True), np.zeros(query.shape), 0)


def test_in_a_loop_the_reference_saves_no_more_than_jax_and_multiplies_as_often():
    def measures(attention):
        layer = lambda x, _: (attention(x, x, x, is_causal=True, implementation="xla"), None)
        model, x = lambda x: jax.lax.scan(layer, x, length=3)[0], spec(2, 256, 2, 8)
        saved = jax.tree.leaves(jax.eval_shape(lambda x: jax.vjp(model, x)[1], x))
        return sum(x.size * x.dtype.itemsize for x in saved), jc.explain(with_gradients(model), x).flops

    (size, flops), (plain_size, plain_flops) = measures(attention), measures(jax.nn.dot_product_attention)
    assert size <= plain_size and flops == plain_flops


def test_hoisted_values_have_only_their_own_axes_and_indexing_needs_no_gather():
    def model(query, key, value, documents, slopes):
        score_mod = lambda s, b, h, q, k: s + jnp.exp(slopes[h]) * (q - k)
        return attention(
            query, key, value, score_mod=score_mod, mask_mod=lambda b, h, q, k: documents[b, q] == documents[b, k]
        )

    args = *LARGE, spec(2, 2048, dtype=jnp.int32), spec(8, dtype=F32)
    (operation,) = plan_of(model, *args)
    reads = {"float32[2,4] by head, group", "int32[2,2048] by batch, query", "int32[2,2048] by batch, key"}
    assert {x.removeprefix("reads ") for x in operation.details if x.startswith("reads")} == reads
    assert str(jax.make_jaxpr(model)(*args)).count("gather[") == 1  # That one is for the slopes.


@pytest.fixture
def cudnn(monkeypatch):
    """JAX takes cuDNN to be installed, and programs are lowered for an A100."""
    monkeypatch.setattr(
        fused_attention_stablehlo, "cuda_versions", types.SimpleNamespace(cudnn_get_version=lambda: 91000)
    )
    monkeypatch.setenv("JAX_CUTLASS_ARCH", "sm80")


def test_other_gpus_get_cudnn_for_a_standard_attention(cudnn):
    assert all(x.reason.startswith("cuDNN runs it") for x in jc.explain(_trained(is_causal=True), *LARGE).operations)
    text = lower_for_cuda(_trained(is_causal=True), *LARGE).as_text()
    assert (
        "__cudnn$fmhaSoftmax(" in text.replace('"', "")
        and "__cudnn$fmhaSoftmaxBackward" in text
        and "dot_general" not in text
    )


@pytest.mark.parametrize(
    ("arrays", "options"),
    [
        ([spec(2, 197, 8, 64)] * 3, {}),
        ([spec(2, 256, 8, 256)] * 3, {}),
        ([spec(2, 256, 8, 64), *LARGE[1:]], {"is_causal": True}),
        (LARGE, {"mask": np.ones(2048, bool)}),
        (LARGE, {"key_value_seq_lengths": np.int32([0, 5])}),
        (LARGE, {"return_residual": True}),
        (LARGE, {"sinks": np.zeros(8)}),
    ],
)
def test_cudnn_gets_nothing_that_it_might_compute_otherwise(cudnn, arrays, options):
    assert "cudnn" not in lower_for_cuda(functools.partial(attention, **options), *arrays).as_text()


def test_cudnn_on_request_is_jax_s_own(cudnn):
    options = {"is_causal": True, "local_window_size": (5, 0), "implementation": "cudnn"}
    ours, theirs = (
        lower_for_cuda(functools.partial(f, **options), *LARGE).as_text()
        for f in (attention, jax.nn.dot_product_attention)
    )
    call = lambda text: next(line for line in text.splitlines() if "__cudnn" in line).partition("{")[2]
    assert call(ours) == call(theirs)


@pytest.mark.gpu
def test_cudnn_gives_the_same_results(monkeypatch):
    monkeypatch.setenv("JAX_CUTLASS_ARCH", "sm80")
    arrays, function = inputs(rng, queries=200), functools.partial(causal, attention)
    if "cuDNN" not in jc.explain(function, *arrays).operations[0].reason:
        pytest.skip("needs cuDNN")
    exact = on_cpu(with_gradients(functools.partial(causal, by_jax)), *arrays)
    assert_close(jax.jit(with_gradients(function))(*arrays), exact, TOLERANCE)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"query": np.zeros((2, 5, 4, 8), np.int32)}, TypeError, "query has dtype int32"),
        ({"key": np.zeros((2, 6, 2, 8), np.float16)}, TypeError, "key has dtype float16, and must have the query's"),
        ({"query": np.zeros(8, np.float32)}, ValueError, r"query has shape \(8,\)"),
        ({"query": np.zeros((2, 5, 4, 16), np.float32)}, ValueError, "key has shape .* the width of the query's"),
        (
            {"query": np.zeros((2, 5, 3, 8), np.float32)},
            ValueError,
            "key has 2 heads, and that must divide the query's 3",
        ),
        ({"value": np.zeros((2, 7, 2, 8), np.float32)}, ValueError, "value has shape"),
        ({"bias": np.zeros((2, 5, 6))}, ValueError, r"bias has shape \(2, 5, 6\), and must broadcast"),
        ({"mask": np.zeros((5, 6))}, TypeError, "mask has dtype float32, and must hold bools"),
        ({"scale": np.ones(2)}, ValueError, "scale must be a scalar"),
        ({"is_causal": "yes"}, ValueError, "is_causal='yes' is not allowed"),
        ({"query_seq_lengths": np.ones(2)}, TypeError, "query_seq_lengths has dtype float32"),
        ({"key_value_seq_lengths": np.ones(3, int)}, ValueError, r"key_value_seq_lengths has shape \(3,\)"),
        ({"local_window_size": (1, 2.5)}, TypeError, r"local_window_size=\(1, 2.5\) is not allowed"),
        ({"score_mod": lambda score: score}, TypeError, r"function of \(score, batch, head, query, key\)"),
        ({"score_mod": lambda s, *_: s + jnp.ones(2)}, ValueError, r"score_mod returned the shape \(2,\)"),
        ({"mask_mod": lambda b, h, q, k: q - k}, TypeError, "mask_mod returned the dtype int32"),
        ({"sinks": np.zeros(2)}, ValueError, r"sinks has shape \(2,\)"),
        ({"sinks": np.zeros(4), "implementation": "cudnn"}, ValueError, '"cudnn" is not allowed with sinks'),
        ({"implementation": "flash"}, ValueError, "implementation='flash' is not allowed"),
    ],
)
def test_bad_input(changes, error, message):
    arrays = dict(zip(("query", "key", "value"), inputs(rng, 2, 5, 6, width=8, dtype=np.float32)))
    with pytest.raises(error, match=message):
        attention(**arrays | changes)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.thorough
def test_jax_s_strict_options_and_x64_change_nothing(emulated, dtype):
    arrays, slopes = inputs(rng, queries=9, dtype=jnp.dtype(dtype)), jnp.arange(4, dtype=F32)
    options = {"query_seq_lengths": np.int32([9, 4]), "key_value_seq_lengths": np.int32([7, 9]), "sinks": slopes}
    options |= {"score_mod": lambda s, b, h, q, k: s * slopes[h], "local_window_size": 3, "return_residual": True}
    run = lambda: jax.jit(
        lambda *x: attention(*x, **options, implementation="cutlass" if dtype == "bfloat16" else None)
    )
    plain = run()(*arrays)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"), jax.enable_x64():
        found = run()(*arrays)
    for result, wanted in zip(found, plain):
        assert_same(result, wanted)


@pytest.mark.thorough
def test_export_with_a_symbolic_length_holds_the_reference():
    shape = spec(*jax.export.symbolic_shape("2, length, 2, 8"))
    exported = jax.export.export(jax.jit(with_gradients(functools.partial(causal, attention))))(shape, shape, shape)
    arrays = inputs(rng, queries=9, heads=2, width=8)
    assert_close(exported.call(*arrays), on_cpu(with_gradients(functools.partial(causal, by_jax)), *arrays), TOLERANCE)
