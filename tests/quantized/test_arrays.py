"""Making, checking and saving quantized arrays."""

import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from quantized_support import E2M1, E4M3, E5M2, E8M0, exact_array, meaning
from support import BF16, F16, F32, assert_same, normal, relative_error, wide

import jax_cutlass as jc

# With the scales' dtype, and a bound on the error for normal values.
FORMATS = [
    (jnp.int8, (-1, 1), F32, 0.01),
    (jnp.uint8, (64, 1), BF16, 0.007),
    (jnp.int4, (32, 1), BF16, 0.11),
    (jnp.uint4, (128, 1), BF16, 0.11),
    (E4M3, (128, 128), F32, 0.03),
    (E5M2, (-1, -1), F32, 0.06),
    (E2M1, (32, 1), E8M0, 0.13),
    (E2M1, (16, 1), E4M3, 0.11),
]


@pytest.mark.parametrize("dtype, block, scales, bound", FORMATS)
@pytest.mark.thorough
def test_quantize(dtype, block, scales, bound):
    x = normal(np.random.default_rng(0), 200, 144, dtype=F32, scale=1e-3)
    q = jc.quantize(x, dtype, block=block)
    assert (q.values.dtype, q.scales.dtype, q.dtype, q.shape) == (dtype, scales, F32, x.shape)
    assert relative_error(q.dequantize(), x) < bound
    np.testing.assert_allclose(q.dequantize(), meaning(q), rtol=3e-7)
    again = jc.QuantizedArray(
        q.values, q.scales, q.zero_points, block=q.block, dtype=q.dtype, tensor_scale=q.tensor_scale
    )
    for same in (again, jc.prepare(q), q.mT.mT, pickle.loads(pickle.dumps(q))):
        assert_same(same.dequantize(), q.dequantize())

    x[:128, :128] = 0
    assert not np.any(jc.quantize(x, dtype, block=block).dequantize()[:128, :128])
    assert not np.any(jc.quantize(0 * x, dtype, block=block).dequantize())
    for bad in (np.nan, np.inf):
        x[150, 130] = bad
        assert np.isnan(jc.quantize(x, dtype, block=block).dequantize()[150, 130])


@pytest.mark.parametrize("source", [F16, BF16])
@pytest.mark.parametrize("dtype, block", [each[:2] for each in FORMATS[::2] + FORMATS[3:4] + FORMATS[-1:]])
def test_the_largest_numbers_stay_finite(dtype, block, source):
    x = np.resize(np.float32([1, -1, 0.3, -0.9, 0]) * float(jnp.finfo(source).max), (32, 2)).astype(source)
    found = np.asarray(jc.quantize(x, dtype, block=block).dequantize()).astype(np.float64)
    assert relative_error(found, x.astype(np.float64)) < 0.3


@pytest.mark.parametrize("dtype", [jnp.int8, E4M3])
def test_rows_that_were_quantized_under_vmap_can_be_prepared(dtype):
    q = jax.vmap(lambda row: jc.quantize(row, dtype, block=(32,)))(normal(np.random.default_rng(0), 48, 64))
    assert_same(jc.prepare(q).dequantize(), q.dequantize())


def test_scales_may_lack_their_axes_of_one_block():
    values = np.ones((4, 6), np.int8)
    assert jc.QuantizedArray(values, np.arange(4.0), block=(1, -1)).scales.shape == (4, 1)
    assert jc.QuantizedArray(values, 0.5, block=(-1, -1)).dequantize()[3, 5] == 0.5


@pytest.mark.parametrize(
    "options, message",
    [
        (
            {"scales": np.ones((8, 2))},
            "scales has shape (8, 2), and values of shape (48, 8) with block=(32, 1) need (2, 8)",
        ),
        ({"scales": np.ones(48), "block": (-1, 1)}, "need (1, 8) or (8,)"),
        ({"zero_points": np.ones(8)}, "zero_points has shape (8,)"),
        ({"block": (24, 1)}, "block=(24, 1) is not allowed for the shape (48, 8): use 1, a multiple of 16"),
        ({"block": (0, 1)}, "in place of 0"),
        ({"block": 32}, "block=32 is not allowed for the shape (48, 8): give one int for each of its 2 axes"),
        ({"values": np.ones((48, 8), np.int32)}, "values has dtype int32, and must have one of int4"),
        ({"values": np.ones((48, 8), E4M3), "zero_points": np.ones((2, 8))}, "values of float8_e4m3fn take none"),
        ({"dtype": jnp.int8}, "dtype=int8 is not allowed for the dequantized array"),
        ({"tensor_scale": np.ones(8)}, "tensor_scale has shape (8,)"),
    ],
)
def test_bad_parts(options, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        jc.QuantizedArray(
            **{"values": np.ones((48, 8), np.int8), "scales": np.ones((2, 8)), "block": (32, 1), **options}
        )


def test_bad_calls():
    x = jnp.ones((32, 8))
    for call, message in (
        (lambda: jc.quantize(x, BF16, block=(-1, 1)), "dtype=bfloat16 is not allowed: use one of int4"),
        (lambda: jc.quantize(x.astype(int), jnp.int8, block=(-1, 1)), "x has dtype int32"),
        (lambda: jc.quantize(x, jnp.int8, block=(-1, 1), scale_dtype=jnp.int8), "scale_dtype=int8 is not allowed"),
        (lambda: jc.prepare(x), "use a QuantizedArray"),
        (lambda: pickle.dumps(jc.prepare(jc.quantize(x, jnp.int8, block=(-1, 1)))), "save the QuantizedArray"),
        (lambda: jc.quantize_weights({"w": x}, jnp.int8, block=(-1, 1)), r"picks none .* \['w'\]"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_version_1_of_the_stored_form():
    stored = {
        "values": np.array([[1, 2], [3, 15]], jnp.uint4),
        "scales": np.array([[0.5, 2]], BF16),
        "zero_points": np.array([[1, 8]], jnp.uint4),
        "tensor_scale": np.float32(2),
        "format": '{"version": 1, "block": [-1, 1], "dtype": "float16"}',
    }
    q = jc.QuantizedArray.from_dict(stored)
    assert q.dtype == F16 and wide(q.dequantize()).tolist() == [[0, -24], [2, 28]]
    assert b"jax_cutlass." not in pickle.dumps(q)
    assert [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(q)] == [f".{x}" for x in [*stored][:4]]
    with pytest.raises(TypeError, match="values has dtype float32"):
        jc.QuantizedArray.from_dict(stored | {"values": np.ones((2, 2), np.float32)})
    uneven = '{"version": 1, "block": [16, 1], "dtype": "bfloat16", "uneven": [20, 0]}'
    short = {"values": np.ones((20, 1), np.int8), "scales": np.float32([[1], [3]]), "format": np.array(uneven)}
    q = jc.QuantizedArray.from_dict(short)
    assert wide(q.dequantize()).sum() == 28 and uneven.encode() in pickle.dumps(q)


def test_an_exported_function_takes_one():
    q, x = exact_array(np.random.default_rng(0), (80, 8), jnp.int4, (32, 1)), jnp.ones((2, 80), BF16)
    stored = jax.export.export(jax.jit(jc.gemm))(x, q).serialize()
    assert_same(jax.export.deserialize(stored).call(x, q), meaning(x) @ meaning(q))


@pytest.mark.parametrize("scale_dtype", [None, E4M3, E8M0])
def test_int4_uses_sixteen_levels_and_clips_nothing(scale_dtype):
    x = normal(np.random.default_rng(0), 64, 48, dtype=F32)
    x[:2, :2] = [[9, -9], [-9, 8.5]]
    q = jc.quantize(x, jnp.int4, block=(32, 1), scale_dtype=scale_dtype)
    steps = wide(q.scales).repeat(32, 0) * (1 if q.tensor_scale is None else wide(q.tensor_scale))
    assert {*wide(q.values).flat} == {*range(-8, 8)} and (steps < 0).any() == (scale_dtype != E8M0)
    assert (x / steps).min() > -8.001 and (x / steps).max() < 7.001
    assert (abs(meaning(q) - x) <= 0.501 * abs(steps)).all()
