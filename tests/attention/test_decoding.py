"""A few queries attend to a cache on the decoding kernel. Without a GPU, its own source runs on the host."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import simt_emulator
from attentions import TOLERANCE, by_jax, formula, inputs, on_kernels, with_gradients
from support import BF16, F16, F32, assert_close, assert_same, compiled_kernels, normal, on_cpu, spec, wide

import jax_cutlass as jc
from jax_cutlass.attention.decoding.configs import DecodingConfig
from jax_cutlass.fusion.functions import Function
from jax_cutlass.plan import Gpu
from jax_cutlass.plan.arch import ARCHITECTURES
from jax_cutlass.tuning import configs, discovery

rng = np.random.default_rng(0)
thorough = functools.partial(pytest.param, marks=pytest.mark.thorough)


@pytest.fixture(params=[1, 4, 16], ids="split{}".format)
def splits(request, monkeypatch):
    """Four form a cluster, and sixteen need a second launch."""
    jax.clear_caches()
    monkeypatch.setattr("jax_cutlass.attention.decoding.configs.offered", lambda *_: [DecodingConfig(request.param)])


def assert_decodes(passes, model, *args, exact=formula, tolerance=TOLERANCE):
    found = jax.jit(functools.partial(model, on_kernels))(*args)
    assert_close(found, on_cpu(functools.partial(model, exact), *args), tolerance)
    assert passes == ["decoding"]
    return found


def up_to(attention, query, key, value, ends):
    """The queries are the last places of each sequence."""
    return attention(query, key, value, mask_mod=lambda b, h, q, k: k <= ends[b] - query.shape[1] + q)


@pytest.mark.parametrize(("queries", "heads"), [(1, 8), (1, 2), (3, 8), thorough(4, 14), thorough(16, 4)])
@pytest.mark.thorough
def test_any_few_rows(passes, splits, queries, heads):
    assert_decodes(passes, up_to, *inputs(rng, 2, queries, 613, heads), jnp.int32([613, 131]))


@pytest.mark.parametrize(
    ("width", "value_width", "dtype"),
    [(40, 72, F16), thorough(8, 8, BF16), thorough(128, 128, BF16), thorough(192, 128, F16), thorough(256, 256, BF16)],
)
def test_any_widths(passes, width, value_width, dtype):
    arrays = inputs(rng, 1, 5, 150, 2, 1, width, value_width, dtype)
    assert_decodes(passes, lambda attention, *x: attention(*x), *arrays, tolerance=0.002 if dtype == F16 else TOLERANCE)


def test_a_cap_slopes_a_window_and_sinks(passes, splits):
    def model(attention, query, key, value, slopes, sinks):
        score_mod = lambda score, b, h, q, k: 5 * jnp.tanh(score / 5) - slopes[h] * (300 + q - k)
        mask_mod = lambda b, h, q, k: (k <= 300 + q) & (k > 200 + q)
        return attention(query, key, value, score_mod=score_mod, mask_mod=mask_mod, sinks=sinks)

    assert_decodes(
        passes, model, *inputs(rng, 2, 2, 400), jnp.float32([0.1, 0.03, 0.01, 0]), jnp.float32([3, -2, 0, 9])
    )


@pytest.mark.thorough
def test_arrays_as_bias_and_mask_a_wholly_masked_row_and_the_residual(passes, splits):
    mask = (rng.random((2, 1, 2, 300)) < 0.7) & (np.arange(300) < 90)
    mask[1, 0, 1] = False
    query, key, value = inputs(rng, 2, 2, 300)

    def model(attention, *arrays):
        out, residual = attention(*arrays, mask, return_residual=True)
        return out, residual[0]

    out, _ = assert_decodes(passes, model, query, key, value + 1, normal(rng, 4, 1, 300, dtype=F32), exact=by_jax)
    assert_close(out[1, 1, ::2], wide(value + 1)[1].mean(0), TOLERANCE)


@pytest.mark.parametrize("junk", [np.nan, np.inf, 3e38])
@pytest.mark.thorough
def test_the_places_past_the_lengths_may_hold_anything(passes, splits, junk):
    (query, key, value), lengths = inputs(rng, 3, 1, 200), np.int32([200, 37, 0])
    is_used = (np.arange(200) < lengths[:, None])[..., None, None]
    is_used[2] = np.isfinite(junk)  # The sequence with no keys gets the mean of its finite values.
    dirty, clean = ([np.where(is_used, x, np.asarray(y, BF16)) for x in (key, value)] for y in (junk, 0))
    found = jax.jit(on_kernels)(query, *dirty, key_value_seq_lengths=lengths)
    assert_close(found, on_cpu(functools.partial(by_jax, key_value_seq_lengths=lengths), query, *clean), TOLERANCE)
    assert passes == ["decoding"]


@pytest.mark.thorough
def test_huge_values_reach_no_row_that_masks_them(passes, splits):
    """The second step of keys has places for the second query only, and the third query has none."""
    query, key, value = inputs(rng, 1, 3, 300)
    mask, dirty = np.arange(300) < np.int32([16, 18, 0])[:, None], value.copy()
    dirty[:, 18:] = jnp.finfo(BF16).max
    found = jax.jit(on_kernels)(query, key, dirty, mask=mask)
    assert_close(found[:, :2], on_cpu(by_jax, query, key, value, None, mask)[:, :2], TOLERANCE)
    assert passes == ["decoding"]


@pytest.mark.thorough
def test_mapped_queries_share_a_cache(passes):
    def model(attention, queries, key, value, sinks, ends):
        one = lambda query, end: attention(query, key, value, mask_mod=lambda b, h, q, k: k < end + h, sinks=sinks)
        return jax.vmap(one)(queries, ends)

    arrays = (
        normal(rng, 3, 2, 1, 4, 64),
        *inputs(rng, keys=200)[1:],
        jnp.float32([3, -2, 0, 9]),
        jnp.int32([9, 190, 70]),
    )
    assert_decodes(passes, model, *arrays)
    (only,) = planned(functools.partial(model, on_kernels), *arrays)
    assert only.inputs[1].shape == arrays[1].shape


@pytest.mark.thorough
def test_a_nan_reaches_only_the_rows_that_see_it(passes, splits):
    query, key, value = inputs(rng, 2, 1, 300)
    query[0, 0, 1, 5], key[1, 250, 0, 0], value[0, 17, 1, 3] = np.nan, np.nan, np.nan
    found, exact = wide(jax.jit(on_kernels)(query, key, value)), on_cpu(by_jax, query, key, value)
    np.testing.assert_allclose(found, exact, atol=0.01)
    assert np.isnan(found).sum() == 3 * 64 + 2 and passes == ["decoding"]


def test_large_scores_pick_one_value(passes, splits):
    query, key, value = inputs(rng, 1, 1, 500, heads=2)
    largest = np.einsum("hd,shd->hs", wide(query)[0, 0], wide(key)[0]).argmax(1)
    assert_same(jax.jit(functools.partial(on_kernels, scale=1e30))(query, key, value)[0, 0], value[0, largest, [0, 1]])
    assert passes == ["decoding"]


def test_it_reads_each_key_head_once_and_stops_at_the_length(emulated, splits):
    arrays, step = inputs(rng, 1, 1, 4096, heads=16), jax.jit(functools.partial(up_to, on_kernels))
    jax.block_until_ready([step(*arrays, jnp.int32([end])) for end in (16, 1600)])
    assert simt_emulator.loaded_bytes[-1] - simt_emulator.loaded_bytes[-2] == (1600 - 16) * 2 * (2 * 64 * 2)


def planned(function, *shapes, arch=90):
    return discovery.passes_of(Function(function, shapes), Gpu.typical(arch))


def cache(batch, keys, queries=1, heads=32, key_heads=8, width=128):
    return spec(batch, queries, heads, width), *[spec(batch, keys, key_heads, width)] * 2


def test_the_keys_are_divided_only_where_the_heads_leave_blocks_idle():
    chosen = lambda *extents: planned(jc.dot_product_attention, *cache(*extents))[0].config
    assert chosen(64, 4096) == chosen(1, 100) == DecodingConfig(1) and chosen(1, 32768).splits >= 16
    assert configs.parse(chosen(1, 32768).name) == chosen(1, 32768)
    with pytest.raises(ValueError, match="config='warp_attention_split3' is not one of decoding's: use one of warp_"):
        configs.parse("warp_attention_split3")


def test_gradients_many_rows_and_batch_invariance_take_the_other_kernels(monkeypatch):
    decodes = lambda *args: [isinstance(each.config, DecodingConfig) for each in planned(*args)]
    assert decodes(on_kernels, *cache(2, 512, queries=8)) == [True]
    assert decodes(on_kernels, *cache(2, 512, queries=9)) == [False]
    assert decodes(with_gradients(on_kernels), *cache(2, 512)) == [False, False]
    monkeypatch.setenv("JAX_CUTLASS_BATCH_INVARIANT", "1")
    assert decodes(lambda *x: on_kernels(*x), *cache(2, 512)) == [False]


def test_many_sequences_of_very_few_keys_stay_with_xla():
    (operation,) = jc.explain(jc.dot_product_attention, *cache(4096, 8), arch="sm90").operations
    assert "too few keys" in operation.reason


@pytest.mark.parametrize("capability", [x if x in (80, 90) else thorough(x) for x in ARCHITECTURES])
@pytest.mark.parametrize(("queries", "width"), [(4, 128), thorough(1, 64), thorough(1, 192), thorough(1, 256)])
@pytest.mark.sampled
def test_it_compiles_for_each_gpu_without_spills(capability, queries, width):
    step = lambda *x: jc.dot_product_attention(*x[:3], key_value_seq_lengths=x[3])
    shapes = *cache(2, 2048, queries, width=width), spec(2, dtype=jnp.int32)
    ((source, binary),) = compiled_kernels(step, *shapes, arch=f"sm{capability}")
    assert "decoding" in source.name and binary.spilled_bytes == 0
