"""`dot_product_attention` gives `jax.nn`'s results on kernels. Tests share score functions, since each is compiled."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attentions import BOTH, TOLERANCE, assert_agrees, by_jax, causal, formula, inputs, on_kernels, with_gradients
from support import BF16, F16, F32, assert_close, assert_same, normal, on_cpu, relative_error, wide

rng = np.random.default_rng(0)
as_jax = functools.partial(assert_agrees, exact=by_jax)
thorough = functools.partial(pytest.param, marks=pytest.mark.thorough)


@pytest.mark.parametrize(("queries", "keys"), [(1, 197), (197, 77), thorough(77, 197), thorough(4097, 4097)])
@pytest.mark.thorough
def test_any_lengths(passes, queries, keys):
    arrays = inputs(rng, 1, queries, keys, heads=2, key_heads=1)
    as_jax(lambda attention, *x: attention(*x, is_causal=queries > 1), *arrays)
    assert passes == BOTH


def test_a_single_key_gives_its_value(passes):
    query, key, value = inputs(rng, queries=1, heads=2)
    assert_same(jax.jit(on_kernels)(query, key, value), value)
    assert passes == ["decoding"]


@pytest.mark.parametrize("width", [40, *map(thorough, (72, 80, 96, 192, 256))])
@pytest.mark.thorough
def test_any_width(passes, width):
    as_jax(causal, *inputs(rng, width=width))
    assert passes == BOTH


@pytest.mark.thorough
def test_float16_and_values_of_another_width(passes):
    assert_agrees(causal, *inputs(rng, width=192, value_width=128, dtype=F16), tolerance=0.002)
    assert passes == BOTH


@pytest.mark.thorough
def test_no_batch_an_array_as_scale_a_window_and_the_residual(passes):
    def model(attention, query, key, value, scale):
        return attention(query, key, value, scale=scale, local_window_size=(20, 3), return_residual=True)

    (out, residual), _ = as_jax(model, *(x[0] for x in inputs(rng, queries=197)), np.float32(0.2), tolerance=0.03)
    assert out.dtype == residual.dtype == BF16 and passes == BOTH


@pytest.mark.parametrize("shape", [(2, 4, 77, 90), (4, 1, 90), thorough((77, 90)), thorough((2, 1, 77, 90))], ids=str)
@pytest.mark.thorough
def test_a_learned_bias_and_a_mask_broadcast_over_any_axes(passes, shape):
    mask = rng.random(shape) < 0.7
    as_jax(lambda attention, *x: attention(*x, mask), *inputs(rng, keys=90), normal(rng, *shape, dtype=F32))
    assert passes == BOTH


@pytest.mark.thorough
def test_a_wholly_masked_row_gives_the_mean_of_the_values(passes):
    query, key, value = inputs(rng, 1, 300)
    mask = np.tri(300, dtype=bool) & (np.arange(300) % 150 != 7)[:, None]
    bias = np.zeros(mask.shape, np.float32)
    out, _ = as_jax(lambda attention, *x: attention(*x, mask), query, key, value, bias)
    assert_close(out[0, 7, ::2], wide(value)[0].mean(0), TOLERANCE)
    assert passes == BOTH


def test_a_row_whose_bias_is_minus_infinity_gives_nan(passes):
    bias = np.where(np.arange(77)[:, None] == 5, -np.inf, np.zeros((77, 77), np.float32))
    arrays = *inputs(rng), bias, np.ones(bias.shape, bool)
    out, exact = wide(jax.jit(on_kernels)(*arrays)), on_cpu(by_jax, *arrays)
    assert np.isnan(out[:, 5]).all() and passes == ["forward"]
    np.testing.assert_allclose(out, exact, atol=0.03)


def _padded(attention, query, key, value):
    """The second sequence has used queries that see no used key, and the third has no keys."""
    lengths = {"query_seq_lengths": np.int32([150, 197, 3]), "key_value_seq_lengths": np.int32([197, 30, 0])}
    return attention(query, key, value, local_window_size=(100, 0), return_residual=True, **lengths)


@pytest.mark.thorough
def test_lengths_are_as_in_jax_even_in_rows_that_they_mask_wholly(passes):
    arrays = inputs(rng, 3, 197)
    (out, residual), gradients = jax.jit(with_gradients(functools.partial(_padded, on_kernels)))(*arrays)
    (exact, exact_residual), exact_gradients = on_cpu(with_gradients(functools.partial(_padded, by_jax)), *arrays)
    assert_close([out, out[1, 140:], gradients], [exact, exact[1, 140:], exact_gradients], TOLERANCE)
    np.testing.assert_allclose(wide(residual), exact_residual, rtol=0.01, atol=0.01)
    assert not wide(out)[0, 150:].any() and passes == BOTH


def test_lengths_and_windows_beyond_int32_mask_nothing(passes):
    arrays, large = inputs(rng), jnp.full(2, np.uint32(2**31 + 5))
    options = {"query_seq_lengths": large, "key_value_seq_lengths": large, "local_window_size": large[0]}
    assert_close(jax.jit(functools.partial(on_kernels, **options))(*arrays), on_cpu(by_jax, *arrays), TOLERANCE)
    assert passes == ["forward"]


def test_a_bias_and_a_scale_in_float64_stay_on_kernels(passes, x64):
    model = lambda attention, query, key, value, bias, scale: attention(query, key, value, bias, scale=scale)
    bias = rng.normal(size=(2, 4, 77, 77))  # jaxlib 0.10 crashes on the CPU where a float32 sum becomes float64.
    _, gradients = as_jax(model, *inputs(rng), bias, np.float64(0.2), tolerance=0.03)
    assert gradients[3].dtype == np.float64 and passes == BOTH


@pytest.mark.parametrize("unused", [np.nan, 1e30])
@pytest.mark.thorough
def test_unused_places_of_a_cache_change_nothing(passes, unused):
    query, key, value = inputs(rng, queries=3, keys=197)
    lengths = np.int32([130, 9])
    is_used = (np.arange(197) < lengths[:, None])[..., None, None]
    dirty = [np.where(is_used, x, BF16(unused)) for x in (key, value)]
    run = jax.jit(with_gradients(functools.partial(on_kernels, key_value_seq_lengths=lengths)))
    exact = on_cpu(with_gradients(functools.partial(by_jax, key_value_seq_lengths=lengths)), query, key, value)
    assert_close(run(query, *dirty), exact, TOLERANCE)
    assert passes == BOTH


def test_large_numbers_behind_a_causal_mask_change_nothing(passes):
    query, key, value = inputs(rng, queries=77, keys=197)
    key[:, 77:], value[:, 77:] = 1e30, -1e30
    assert_close(
        jax.jit(functools.partial(causal, on_kernels))(query, key, value),
        on_cpu(functools.partial(causal, by_jax), query, key[:, :77], value[:, :77]),
        TOLERANCE,
    )
    assert passes == ["forward"]


@pytest.mark.thorough
def test_a_soft_cap_and_sinks(passes):
    def model(attention, query, key, value, sinks):
        return attention(query, key, value, score_mod=lambda s, *_: 2 * jnp.tanh(s / 2), sinks=sinks, is_causal=True)

    assert_agrees(model, *inputs(rng), normal(rng, 4, dtype=F32))
    assert passes == BOTH


@pytest.mark.thorough
def test_learned_slopes_in_packed_documents(passes):
    documents = jnp.asarray(np.sort(rng.integers(0, 4, (2, 300))), jnp.int32)

    def model(attention, query, key, value, slopes):
        alibi = lambda s, b, h, q, k: s - jnp.exp(slopes[h]) * jnp.abs(q - k) * 2.0 ** -(h + 3)
        return attention(
            query, key, value, score_mod=alibi, mask_mod=lambda b, h, q, k: documents[b, q] == documents[b, k]
        )

    assert_agrees(model, *inputs(rng, queries=300), normal(rng, 4, dtype=F32), tolerance=0.03)
    assert passes == BOTH


def test_a_learned_table_of_distances_and_a_custom_derivative(passes):
    @jax.custom_jvp
    def tripled_slope(x):
        return jax.nn.relu(x)

    tripled_slope.defjvps(lambda tangent, _, x: 3 * tangent * jax.nn.sigmoid(x))

    def model(attention, query, key, value, table):
        return attention(query, key, value, score_mod=lambda s, b, h, q, k: tripled_slope(s + table[h, q - k]))

    assert_agrees(model, *inputs(rng), normal(rng, 4, 2 * 77, dtype=F32))
    assert passes == BOTH


@pytest.mark.gpu
def test_the_backward_pass_gives_the_same_bits_each_time():
    run = jax.jit(with_gradients(functools.partial(causal, on_kernels)))
    arrays = list(map(jnp.asarray, inputs(rng, 2, 2048, heads=8)))
    first = jax.tree.leaves(run(*arrays))
    for _ in range(100):
        assert all(map(jnp.array_equal, jax.tree.leaves(run(*arrays)), first))


@pytest.mark.gpu
def test_over_two_billion_scores_are_right_to_the_last_row(poisoned):
    query, key, value = inputs(rng, 1, 2**16 + 8, heads=1, key_heads=1)
    last = lambda attention, query, key, value: attention(query, key, value)[:, -64:]
    out, (d_query, *others) = jax.jit(with_gradients(functools.partial(last, on_kernels)))(query, key, value)
    exact = on_cpu(with_gradients(formula), query[:, -64:], key, value)
    assert_close((out, (d_query[:, -64:], *others)), exact, TOLERANCE)


@pytest.mark.gpu
def test_over_two_billion_query_elements_are_right_to_the_last_row():
    tail, key, value = inputs(rng, 1, 64, heads=4, key_heads=4)

    def last(tail, key, value):
        return on_kernels(jnp.pad(tail, [(0, 0), (2**23, 0), (0, 0), (0, 0)]), key, value)[:, -64:]

    assert_close(
        jax.jit(with_gradients(last))(tail, key, value), on_cpu(with_gradients(formula), tail, key, value), TOLERANCE
    )


@pytest.mark.parametrize("mean", [1, 10])
@pytest.mark.thorough
def test_keys_and_values_with_a_common_part_lose_no_accuracy(passes, mean):
    """Each row's cotangents of the scores must sum to zero, or their sum times the keys' mean spoils the query's."""
    query, key, value = inputs(rng, 1, 512, heads=2, key_heads=1)
    key, value = (x + mean * normal(rng, 64) for x in (key, value))
    exact, plain = (
        on_cpu(with_gradients(functools.partial(causal, x)), query, key, value)
        for x in (formula, jax.nn.dot_product_attention)
    )
    found = jax.jit(with_gradients(functools.partial(causal, on_kernels)))(query, key, value)
    for ours, theirs, right in zip(*map(jax.tree.leaves, (found, plain, exact))):
        assert relative_error(ours, right) < 2 * relative_error(theirs, right) + 2**-9
    assert passes == BOTH
