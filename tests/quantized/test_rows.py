"""A few rows of float32 run on the kernels that decode, and many rows get a weight that is dequantized once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import BF16, F16, F32, assert_same, integers, lower_for_cuda, normal, plan_of, spec, with_kernels

import jax_cutlass as jc
from jax_cutlass.variants.quantized import many_rows, wide_rows

rng = np.random.default_rng(0)
FORMATS = {
    "int4": (jnp.int4, {"block": (128, 1)}),
    "uint4 with zero points": (jnp.uint4, {"block": (256, 1)}),
    "int8 by channel": (jnp.int8, {"block": (-1, 1)}),
    "fp8 blocks": (jnp.float8_e4m3fn, {"block": (128, 128)}),
}


@pytest.fixture
def at_any_size(monkeypatch, sm90):
    monkeypatch.setattr(wide_rows, "MIN_WEIGHTS", 0)
    monkeypatch.setattr(wide_rows, "MIN_WEIGHTS_BY_HAND", {4: 0, 8: 0})
    monkeypatch.setattr(many_rows, "_DECODING", {4: 1e9, 8: 1e9})


def quantized(name, *shape, dtype=F32):
    values, options = FORMATS[name]
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.tree.map(np.asarray, jc.quantize(normal(rng, *shape, dtype=dtype), values, **options))


def error(found, x, w):
    exact = np.float64(x) @ np.asarray(w).astype(np.float64)
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("rows, bound", [(1, 4e-7), (5, 4e-7), (24, 4e-5)])
@pytest.mark.parametrize("name", FORMATS)
def test_float32_rows_are_as_exact_as_in_plain_jax(name, rows, bound, dtype, at_any_size, on_kernels):
    """XLA multiplies under eight rows in full float32, and others in TF32, whose error is 3e-4."""
    x, q = normal(rng, rows, 1024, dtype=F32), quantized(name, 1024, 256, dtype=dtype)
    found, (kernel,) = with_kernels(jc.gemm, x, q)
    assert kernel.problem.demands.dequant and found.dtype == F32
    assert error(found, x, q.dequantize()) < bound


def test_extreme_rows(at_any_size, on_kernels):
    x, q = normal(rng, 4, 256, dtype=F32), quantized("int4", 256, 64)
    x[0, 3], x[1, 200], x[2] = np.inf, np.uint32(0x7F800001).view(F32), x[2] * 1e30
    found = np.asarray(jax.jit(jc.gemm)(x, q))
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(found[:2], x[:2] @ np.asarray(q.dequantize()))
    assert all(error(found[row], x[row], q.dequantize()) < 4e-7 for row in (2, 3))


def test_several_axes_of_rows_and_terms_with_an_epilogue(at_any_size, emulated):
    x, w = normal(rng, 2, 3, 256, 2, dtype=F32), normal(rng, 3, 256, 64, dtype=F32)
    q, function = (
        jc.quantize(w, jnp.int4, block=(1, 128, 1)),
        lambda x, w: jnp.tanh(jnp.einsum("bhdt,hdn->nbt", x, w) / 30),
    )
    found, (kernel,) = with_kernels(jc.fuse(function), x, q)
    assert kernel.problem.demands.dequant
    np.testing.assert_allclose(found, function(x, q.dequantize()), atol=2e-6)


BY_HAND = {
    "a scale after the product": (lambda x, w, s: x @ w.astype(F32) * s, True),
    "a scale before it": (lambda x, w, s: x @ (w * s), True),
    "rounded to bfloat16": (lambda x, w, s: x @ (w * s).astype(BF16).astype(F32), True),
    "rounded to float16": (lambda x, w, s: x @ (w * s).astype(F16).astype(F32), False),
    "with a fractional zero point": (lambda x, w, s: x @ ((w - 100 * s) * s), False),
}


@pytest.mark.parametrize("name", BY_HAND)
def test_float32_rows_by_hand(name, at_any_size, emulated):
    (function, decodes), w = BY_HAND[name], rng.integers(-128, 128, (512, 64), np.int8)
    arrays = normal(rng, 4, 512, dtype=F32), w, rng.uniform(0.01, 0.02, 64).astype(F32)
    found, kernels = with_kernels(jc.fuse(function), *arrays)
    assert any(kernel.problem.demands.dequant for kernel in kernels) == decodes
    np.testing.assert_allclose(found, jax.jit(function)(*arrays), atol=1e-4)


def test_more_rows_of_float32_and_batch_invariance_get_the_dequantized_weight(monkeypatch):
    q = jax.eval_shape(lambda w: jc.quantize(w, jnp.int4, block=(128, 1)), spec(4096, 4096, dtype=F32))
    decodes = lambda rows: "decodes int4" in str(plan_of(jc.gemm, spec(rows, 4096, dtype=F32), q)[0])
    assert decodes(8) and not decodes(100)
    monkeypatch.setenv("JAX_CUTLASS_BATCH_INVARIANT", "1")
    assert not decodes(8)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.thorough
def test_a_weight_that_is_dequantized_once_gives_the_kernels_own_result(name, at_any_size, on_kernels):
    x, q = integers(rng, 72, 256), jc.prepare(quantized(name, 256, 256, dtype=BF16))
    layer = lambda implementation: lambda x, q: jc.gemm(x, q, activation="relu", implementation=implementation)
    (once, (plain,)), (decoded, (decoding,)) = (with_kernels(layer(each), x, q) for each in ("auto", "cutlass"))
    assert decoding.problem.demands.dequant and not plain.problem.demands.dequant
    assert_same(once, decoded)


def test_only_many_rows_get_that_copy(monkeypatch):
    q = jax.eval_shape(lambda w: jc.quantize(w, jnp.int4, block=(128, 1)), spec(4096, 4096))
    once = lambda rows: "dequantized once" in str(plan_of(jc.gemm, spec(rows, 4096), q)[0])
    assert once(4096) and not once(512)
    monkeypatch.setenv("JAX_CUTLASS_BATCH_INVARIANT", "1")
    assert not once(4096)


def test_code_by_hand_with_blocks_gets_that_copy_too(sm90):
    def by_hand(x, w, scales):
        return x @ (w.astype(BF16).reshape(-1, 128, 4096) * scales[:, None]).reshape(w.shape)

    plan = lambda rows: str(
        plan_of(jc.fuse(by_hand), spec(rows, 4096), spec(4096, 4096, dtype=jnp.int4), spec(32, 4096))
    )
    assert "dequantized once" in plan(4096) and "decodes int4" in plan(512)


@pytest.mark.parametrize("form", ["stored", "transposed", "odd", "stacked"])
@pytest.mark.parametrize("dtype", [jnp.float4_e2m1fn, jnp.int4])
def test_each_value_of_four_bits_is_dequantized_exactly(dtype, form, at_any_size, on_kernels):
    shape = {"stored": (256, 192), "transposed": (192, 256), "odd": (256, 67), "stacked": (3, 256, 192)}[form]
    values, block = rng.integers(0, 16, shape, np.uint8).view(dtype), (32, 1)[:: -1 if form == "transposed" else 1]
    block = (1,) * (len(shape) - 2) + block
    scales = 2.0 ** rng.integers(-1, 1, np.floor_divide(shape, block))
    q, x = jc.QuantizedArray(values, scales.astype(BF16), block=block), integers(rng, 72, 256)
    read = {"transposed": lambda w: w.T, "stacked": lambda w: w[1]}.get(form, lambda w: w)
    found, (kernel,) = with_kernels(
        lambda x, q: jc.gemm(x, read(q), preferred_element_type=F32, activation="relu"), x, q
    )
    assert not kernel.problem.demands.dequant
    assert_same(found, np.maximum(np.float64(x) @ read(values.astype(F32) * np.kron(scales, np.ones(block))), 0))


def test_no_copy_takes_over_a_gibibyte():
    weight = lambda n: jax.eval_shape(lambda w: jc.quantize(w, jnp.int4, block=(128, 1)), spec(8192, n))
    once = lambda n: "dequantized once" in str(plan_of(jc.gemm, spec(4096, 8192), weight(n))[0])
    assert once(2**16) and not once(2**17)


def test_a_stated_precision_keeps_the_rounding_of_a_float16_weight(at_any_size, emulated):
    x, q = normal(rng, 4, 512, dtype=F32), quantized("int4", 512, 64).astype(F16)
    assert error(jax.jit(lambda x, q: jc.gemm(x, q, precision="highest"))(x, q), x, q.dequantize()) < 4e-7


def test_float32_rows_on_a_mesh_that_the_weight_does_not_know(at_any_size):
    mesh = jax.make_mesh((1,), ("data",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:1])
    x = jax.device_put(normal(rng, 4, 512, dtype=F32), jax.NamedSharding(mesh, jax.P("data")))
    assert "jax_cutlass_launch" in lower_for_cuda(jc.gemm, x, quantized("int4", 512, 64)).as_text()
