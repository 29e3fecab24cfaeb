"""A quantized array stands in for an array in unchanged code, and says so if its leaves were cast."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from quantized_support import E2M1, E4M3, exact_array, meaning
from support import BF16, F16, F32, assert_same, integers

import jax_cutlass as jc
from jax_cutlass.variants.quantized.blocks import reshaped_extents, table_shape

rng = np.random.default_rng(0)


@pytest.mark.parametrize("wrapped", [lambda q: q, jc.prepare, nnx.Param])
def test_operators_and_methods(wrapped):
    x, q = integers(rng, 4, 32, dtype=F32), exact_array(rng, (32, 4), E4M3, (16, 1), dtype=F32)

    def code(x, w):
        products = x @ w, w @ x, w.T @ x.T, w.mT @ w, x @ w.reshape(32, 2, 2).sum(1), x @ w.transpose(1, 0).T
        return *products, 2 * w - w / 2, -w, x.T + w, jnp.sin(0 * w.T) + w.size + len(w)

    for found, wanted in zip(jax.jit(code)(x, wrapped(q)), jax.jit(code)(x, meaning(q).astype(F32)), strict=True):
        assert_same(found, wanted)


@pytest.mark.parametrize("wrapped", [lambda q: q, jc.prepare])
def test_the_functions_of_lax_take_the_dequantized_array(wrapped):
    x, q = integers(rng, 4, 32, dtype=F32), exact_array(rng, (32, 4), E4M3, (16, 1), dtype=F32)

    def code(x, w):
        gradient = jax.grad(lambda x: jax.lax.dot(x, w).sum())(x)
        return jax.lax.dot(x, w), gradient, jax.lax.dynamic_index_in_dim(w, 3), w.at[0].set(1)

    plain = jax.jit(code)(x, meaning(q).astype(F32))
    for found, wanted in zip(jax.jit(code)(x, wrapped(q)), plain, strict=True):
        assert_same(found, wanted)
    assert_same(jax.lax.dot(x, wrapped(q)), plain[0])


def test_comparisons_are_of_the_entries():
    def code(w):
        return jnp.where(w == 0, 1, w % 2), w != w.T.T, w > 1, w <= 0

    q = exact_array(rng, (32, 4), jnp.int4, (16, 1), dtype=F32)
    for found, wanted in zip(jax.jit(code)(q), code(meaning(q).astype(F32)), strict=True):
        assert_same(found, wanted)
    assert q not in (None, "auto") and {q: 1}[q] == 1


def test_numpy_sees_the_dequantized_array():
    x, q = np.ones((4, 32), F32), exact_array(rng, (32, 4), jnp.int4, (16, 1), dtype=F32)
    assert_same(x @ q, x @ meaning(q))
    assert_same(np.asarray(q), meaning(q))


@pytest.mark.parametrize(
    "shape, block, new, wanted",
    [
        ((40, 2, 3), (16, 1, 1), (40, -1), (16, 1)),
        ((2, 32, 3), (1, 16, 1), (64, 3), (16, 1)),
        ((64, 3), (32, 1), (4, 16, 3), (2, -1, 1)),
        ((32, 3), (16, 1), (96,), None),
    ],
)
def test_a_reshape_stays_quantized_where_blocks_stay_blocks(shape, block, new, wanted):
    q = exact_array(rng, shape, jnp.uint4, block, zero_points=jnp.uint4, tensor_scale=2.0)
    assert getattr(q.reshape(new), "block", None) == wanted
    assert_same(jax.jit(lambda q: jnp.asarray(q.reshape(*new)))(q), meaning(q).reshape(new))


def test_a_reshape_keeps_each_tensor_scale_with_its_matrix():
    q = exact_array(rng, (2, 32, 4), E2M1, (1, 16, 1), tensor_scale=np.float32([1, 4]))
    for new in (2, 32, 2, 2), (64, 4):
        assert_same(jax.jit(lambda q: jnp.asarray(q.reshape(new)))(q), meaning(q).reshape(new))  # noqa: B023


def test_reshaped_blocks_hold_the_same_entries():
    def owners(block, shape):
        indices = [index // size for index, size in zip(np.indices(shape), block)]
        return np.ravel_multi_index(indices, table_shape(block, shape)).ravel()

    shapes = [(24,), (4, 6), (6, 4), (2, 12), (1, 8, 3), (2, 3, 4), (3, 1, 8), (4, 3, 2, 1)]
    kept = 0
    for shape, new in itertools.product(shapes, repeat=2):
        for block in itertools.product(*(range(1, extent + 1) for extent in shape)):
            if (found := reshaped_extents(block, shape, new)) is not None:
                assert (owners(block, shape) == owners(found, new)).all(), (block, shape, new)
                kept += 1
    assert kept > 500


def test_a_layer_of_only_some_leaves_is_refused():
    stacked = jc.quantize(jnp.ones((3, 32, 8), BF16), jnp.int4, block=(1, 16, 1), scale_dtype=jnp.float8_e4m3fn)
    layer = jax.tree.map(lambda x: x[1] if x.ndim == 3 else x, stacked)
    with pytest.raises(ValueError, match=r"tensor_scale has shape \(3,\), and values of shape \(32, 8\) need a scalar"):
        jnp.ones((2, 32), BF16) @ layer


def test_leaves_that_were_cast_are_refused():
    q = exact_array(rng, (32, 4), jnp.int4, (16, 1))
    cast, prepared = jax.tree.map(lambda x: x.astype(BF16), [q, jc.prepare(q)])
    uses = jnp.asarray, jc.prepare, jc.QuantizedArray.to_dict, lambda w: w.T, lambda w: jc.gemm(jnp.ones((2, 32)), w)
    for use, each in [*((use, cast) for use in uses), (jnp.asarray, prepared)]:
        with pytest.raises(TypeError, match=r"have dtype bfloat16, and must .* leaves were cast.*is_leaf"):
            use(each)


@pytest.mark.parametrize("scales, given, wanted", [(F16, None, F16), (F16, BF16, BF16), (F32, None, BF16)])
def test_float16_scales_give_a_float16_array(scales, given, wanted):
    assert jc.QuantizedArray(np.ones((2, 2), np.int8), np.ones(2, scales), block=(-1, 1), dtype=given).dtype == wanted
