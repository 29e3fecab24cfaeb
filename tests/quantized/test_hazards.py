"""Long sums of int8, and transposed or uneven weights in the wrong place, give the right number or raise."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from quantized_support import E2M1, E4M3, exact_array, meaning
from support import F32, assert_same, plan_of

import jax_cutlass as jc
from jax_cutlass.lowering import target
from jax_cutlass.plan.arch import Gpu


@pytest.mark.parametrize(
    "terms, dtype, value, ragged",
    [
        (2**17 - 16, "int8", -128, False),
        (2**17, "int8", -128, False),
        (2**17, "int8", -128, True),
        (2**15 + 512, "uint8", 255, False),
    ],
)
@pytest.mark.thorough
def test_a_long_sum_of_the_largest_bytes_does_not_overflow(terms, dtype, value, ragged, emulated):
    def operand(*shape):
        return jc.QuantizedArray(np.full(shape, value, dtype), 2.0**-7, block=(-1,) * len(shape))

    def product(a, b):
        options = {"preferred_element_type": F32, "implementation": "cutlass"}
        return jc.ragged_dot(a, b, jnp.array([2]), **options) if ragged else jc.gemm(a, b, **options)

    a, b = operand(2, terms), operand(1, terms, 16) if ragged else operand(terms, 16)
    assert [each.path for each in plan_of(product, a, b)] == ["cutlass"]
    np.testing.assert_allclose(product(a, b), terms * (value / 128) ** 2, rtol=1e-3)


@pytest.fixture
def mesh():
    return jax.make_mesh((2, 2), ("x", "y"), (AxisType.Auto,) * 2, devices=jax.devices("cpu")[:4])


def dequantized_by_shards(q, mesh, specs, out_specs):
    return jax.jit(jax.shard_map(lambda q: q.dequantize(), mesh=mesh, in_specs=(specs,), out_specs=out_specs))(q)


@pytest.mark.parametrize("spec", [P("x"), P(None, "y"), P("x", "y")])
def test_a_transposed_weight_needs_a_spec_for_each_leaf(spec, mesh):
    q = exact_array(np.random.default_rng(0), (64, 64), E4M3, (16, 16))
    prepared = jc.prepare(q)
    with pytest.raises(ValueError, match="give them a spec each"):
        dequantized_by_shards(prepared, mesh, spec, spec)
    specs = jax.tree.unflatten(jax.tree.structure(prepared), [P(*(*spec, None)[1::-1]), spec])
    assert_same(dequantized_by_shards(prepared, mesh, specs, spec), meaning(q))


@pytest.mark.parametrize("prepare", [jc.prepare, lambda q: q])
def test_a_short_last_block_is_not_divided(prepare, mesh):
    q = prepare(exact_array(np.random.default_rng(0), (112, 64), jnp.int4, (32, 1)))
    with pytest.raises(ValueError, match=r"blocks of 32 do not divide it|a spec each"):
        dequantized_by_shards(q, mesh, P("x"), P("x"))


def test_a_weight_is_prepared_for_the_gpu_that_holds_it(monkeypatch):
    hopper, blackwell = jax.devices("cpu")[:2]
    gpus = {hopper: Gpu.typical(90), blackwell: Gpu.typical(100)}
    monkeypatch.setattr(target, "distinct_gpus", lambda devices: frozenset(map(gpus.get, devices)))
    monkeypatch.delenv("JAX_CUTLASS_ARCH", raising=False)
    q = exact_array(np.random.default_rng(0), (64, 32), E2M1, (16, 1), E4M3)
    shapes = [jax.tree.leaves(jc.prepare(jax.device_put(q, device)))[0].shape for device in gpus]
    assert shapes == [(64, 32), (32, 64)]


def test_a_stock_linen_layer_reads_a_transposed_weight_rightly():
    def apply(q):
        layer = linen.Dense(q.shape[1], use_bias=False, dtype=F32, precision="highest")
        return layer.apply({"params": {"kernel": jc.prepare(q)}}, jnp.eye(32))

    square, oblong = (exact_array(np.random.default_rng(0), (32, n), E4M3, (-1, 1)) for n in (32, 16))
    assert_same(apply(square), meaning(square))
    assert_same(apply(oblong), meaning(oblong))


@pytest.mark.parametrize("values, block", [(E2M1, 16), (jnp.int8, -1)])
def test_a_sum_over_matrices_that_have_a_tensor_scale_each(values, block, emulated):
    x = np.ones((8, 2, 64), jnp.bfloat16)
    q = exact_array(np.random.default_rng(0), (2, 64, 32), values, (1, block, 1), tensor_scale=np.float32([1, 4]))
    product = lambda x, q: jc.einsum("mhe,hed->md", x, q, preferred_element_type=F32)
    assert "its tensor_scale differs along a summed axis" in plan_of(product, x, q)[0].copies[0]
    assert_same(jax.jit(product)(x, q), np.einsum("mhe,hed->md", meaning(x), meaning(q)))
