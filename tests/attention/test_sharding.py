"""Attention on eight CPU devices, with the reference in place of each device's kernels."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import shards
from attentions import TOLERANCE, causal, formula, inputs, on_kernels
from jax import P
from jax.sharding import AxisType, NamedSharding
from support import F32, assert_close, normal, on_cpu

import jax_cutlass as jc
from jax_cutlass.attention import reference
from jax_cutlass.attention.kernels import calls

rng = np.random.default_rng(0)
HEADS = P("data", None, "model")
each_kind = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name)


@pytest.fixture
def queries(launched, monkeypatch):
    """The list gets the shape of the query in each pass that a device would launch."""
    shapes = []

    def forward(spec, arrays, gpu, has_remainder=False, columns=None):
        shapes.append(arrays.query.shape)
        return reference.attend(spec, arrays)

    def backward(spec, arrays, results, d_out, d_log_sum, wanted, gpu, columns):
        return jax.vjp(lambda arrays: forward(spec, arrays, gpu).out, arrays)[1](d_out)[0]

    monkeypatch.setattr(calls, "forward", forward)
    monkeypatch.setattr(calls, "backward", backward)
    return shapes


def _run(function, kind, args, specs):
    """Returns the function's results and gradients on a mesh, and the elements that its collectives move."""
    with jax.set_mesh(mesh := shards.mesh_of(kind)):
        placed = [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(args, specs)]

        def both(*args):
            out, pull_back = jax.vjp(function, *args)
            return out, pull_back(out)

        compiled = jax.jit(both).lower(*placed).compile()
        return compiled(*placed), shards.collectives(compiled)


def _exact(function, *args):
    return on_cpu(lambda *x: (lambda out, pull_back: (out, pull_back(out)))(*jax.vjp(function, *x)), *args)


def _model(attention, query, key, value, sinks, slope):
    score_mod = lambda s, b, h, q, k: jax.nn.softplus(s + slope * (h + b) * (q - k))
    return attention(query, key, value, score_mod=score_mod, sinks=sinks, is_causal=True)


def _arguments(key_heads=2):
    return *inputs(rng, 4, 16, key_heads=key_heads, width=8), normal(rng, 4, dtype=F32), np.float32(0.02)


@each_kind
@pytest.mark.parametrize("key_heads", [2, 1])
def test_the_batch_and_the_heads_are_divided_and_only_shared_gradients_are_summed(queries, kind, key_heads):
    args, keys = _arguments(key_heads), HEADS if key_heads == 2 else P("data")
    found, moved = _run(functools.partial(_model, on_kernels), kind, args, [HEADS, keys, keys, P("model"), P()])
    assert_close(found, _exact(functools.partial(_model, formula), *args), 0.03)
    assert queries == [(1, 16, 1, 2, 8)] * 2 and found[0].sharding.is_equivalent_to(found[1][0].sharding, 4)
    shared_keys = 2 * 16 * 8 if key_heads == 1 else 0
    # The sinks and the slope have one term for each head of each sequence, which Explicit axes gather and then sum.
    assert 0 < sum(moved.values()) - shared_keys <= 64 and (kind == AxisType.Explicit or {*moved} == {"all-reduce"})


@pytest.mark.thorough
@each_kind
@pytest.mark.parametrize("spec", [P(None, "data", "model"), P("data", None, None, "model")], ids=["length", "width"])
def test_a_divided_length_or_width_is_gathered(queries, kind, spec):
    args = _arguments()
    found, _ = _run(functools.partial(_model, on_kernels), kind, args, [spec, spec, spec, P(), P()])
    assert_close(found, _exact(functools.partial(_model, formula), *args), 0.03)
    assert len(queries) == 2 and all(shape[1::3] == (16, 8) for shape in queries)


@each_kind
@pytest.mark.parametrize("implementation", ["cutlass", "xla"])
def test_a_bias_and_lengths_move_nothing(queries, kind, implementation):
    def model(attention, query, key, value, bias, lengths):
        lengths = jax.lax.stop_gradient(lengths).astype(jnp.int32)
        return attention(query, key, value, bias, query_seq_lengths=lengths, key_value_seq_lengths=lengths)

    args = *_arguments()[:3], normal(rng, 4, 4, 16, 16, dtype=F32), np.float32([16, 3, 9, 12])
    ours = functools.partial(jc.dot_product_attention, implementation=implementation)
    found, moved = _run(functools.partial(model, ours), kind, args, [HEADS] * 3 + [P("data", "model"), P("data")])
    assert_close(found, _exact(functools.partial(model, jax.nn.dot_product_attention), *args), TOLERANCE)
    assert not moved and len(queries) == (2 if implementation == "cutlass" else 0)


@each_kind
def test_packed_documents(queries, kind):
    def model(attention, query, key, value, documents):
        if jax.typeof(documents).sharding.mesh.explicit_axes:  # JAX takes no single element of a divided axis.
            documents = jax.sharding.reshard(documents, P())
        return attention(query, key, value, mask_mod=lambda b, h, q, k: documents[b, q] == documents[b, k])

    args = *_arguments()[:3], np.sort(rng.integers(0, 3, (4, 16))).astype(np.float32)
    found, moved = _run(functools.partial(model, on_kernels), kind, args, [HEADS] * 3 + [P("data")])
    assert_close(found, _exact(functools.partial(model, formula), *args), TOLERANCE)
    assert queries == [(1, 16, 1, 2, 8)] * 2 and moved == ({} if kind == AxisType.Auto else {"all-gather": 4 * 16})


@each_kind
@pytest.mark.parametrize("mapped", [0, 1], ids=["mapped axis", "batch"])
def test_vmap(queries, kind, mapped):
    args = [np.stack([x, -x, x / 2, 2 * x]) for x in _arguments()[:3]]
    spec = P("data", None, None, "model") if mapped == 0 else P(None, "data", None, "model")
    found, moved = _run(jax.vmap(on_kernels), kind, args, [spec] * 3)
    assert_close(found, _exact(jax.vmap(formula), *args), TOLERANCE)
    assert len(queries) == 2 and (mapped or (not moved and queries[0] == (4, 16, 1, 2, 8)))


@pytest.mark.parametrize("implementation", ["cutlass", "xla"])
@pytest.mark.parametrize("check_vma", [True, False])
def test_inside_shard_map(queries, implementation, check_vma):
    def model(attention, query, key, value, slopes, scale):
        score_mod = lambda s, b, h, q, k: jax.nn.softplus(scale * s + slopes[h] * (q - k))
        return attention(query, key, value, score_mod=score_mod, is_causal=True)

    ours = functools.partial(model, functools.partial(jc.dot_product_attention, implementation=implementation))
    args, specs = (
        (*_arguments()[:3], normal(rng, 4, dtype=F32, scale=0.1), np.float32(1.5)),
        (*[HEADS] * 3, P("model"), P()),
    )
    found, _ = _run(
        jax.shard_map(ours, in_specs=specs, out_specs=HEADS, check_vma=check_vma), AxisType.Auto, args, specs
    )
    assert_close(found, _exact(functools.partial(model, formula), *args), 0.03)
    assert queries == [(1, 16, 1, 2, 8)] * (2 if implementation == "cutlass" else 0)


@pytest.mark.thorough
@each_kind
@pytest.mark.parametrize("has_mesh", [True, False])
def test_eager_calls(queries, kind, has_mesh):
    args, mesh = _arguments()[:3], shards.mesh_of(kind)
    with jax.set_mesh(mesh) if has_mesh else contextlib.nullcontext():
        out, pull_back = jax.vjp(
            functools.partial(causal, on_kernels), *jax.device_put(args, NamedSharding(mesh, HEADS))
        )
        found = out, pull_back(out)
    assert_close(found, _exact(functools.partial(causal, formula), *args), TOLERANCE)
    assert queries == [(1, 16, 1, 2, 8)] * 2
