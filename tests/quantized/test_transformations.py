"""Quantized operands under grad, vmap, scan, fuse and sharding, in layers, and in the tools."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx, serialization
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from quantized_support import E2M1, E4M3, E8M0, exact_array, meaning
from shards import mesh_of
from support import BF16, F16, F32, assert_close, assert_same, compiled_kernels, integers, normal, on_cpu, plan_of, spec

import jax_cutlass as jc
import jax_cutlass.linen
import jax_cutlass.nnx

rng = np.random.default_rng(0)
gemm = functools.partial(jc.gemm, implementation="cutlass")


def dequantized(tree):
    is_quantized = lambda x: isinstance(x, jc.QuantizedArray | jc.PreparedArray)
    return jax.tree.map(jnp.asarray, tree, is_leaf=is_quantized)


def assert_decodes(function, *args, count, copies=0):
    operations = plan_of(function, *args)
    assert sum("decodes" in str(each) for each in operations) == count, operations
    assert sum(len(each.copies) for each in operations) == copies, operations


@pytest.mark.parametrize("dtype, block", [(jnp.uint4, (32, 1)), (jnp.int8, (-1, 1))])
@pytest.mark.thorough
def test_gradients_reach_the_activations_through_frozen_weights(dtype, block, on_kernels):
    x = normal(rng, 40, 128)
    weights = jc.prepare([jc.quantize(normal(rng, 128, 128, scale=0.1), dtype, block=block) for _ in range(3)])

    def gradient(x, weights, implementation="cutlass"):
        layer = lambda x: jc.mlp(x, weights[:2], weights[2], activation="silu", implementation=implementation)
        return jax.grad(lambda x: jnp.sin(layer(x).astype(F32)).sum())(x)

    assert_decodes(gradient, x, weights, count=5)
    assert_close(
        jax.jit(gradient)(x, weights), on_cpu(lambda *args: gradient(*args, "xla"), x, dequantized(weights)), 0.02
    )


@pytest.mark.parametrize("dtype, preferred", [(F32, None), (BF16, F32)])
def test_a_float32_result_leaves_the_weights_quantized_in_the_gradient(dtype, preferred, emulated):
    x, dy = integers(rng, 8, 64), integers(rng, 8, 96, dtype=F32)
    q = exact_array(rng, (64, 96), jnp.int4, (32, 1), dtype=dtype)
    gradient = lambda x, q: jax.vjp(lambda x: gemm(x, q, preferred_element_type=preferred), x)[1](dy)[0]
    assert ["decodes" in str(each) for each in plan_of(gradient, x, q)][-1]
    assert_same(jax.jit(gradient)(x, q), meaning(dy) @ meaning(q).T)


@pytest.mark.parametrize("dtype, decodes", [(E4M3, False), (jnp.uint8, False), (E2M1, True)])
@pytest.mark.thorough
def test_a_tensor_scale_does_not_let_float16_overflow(dtype, decodes, emulated):
    x, w = normal(rng, 8, 64, dtype=F16), normal(rng, 64, 32, dtype=F16, scale=0.02)
    q = jc.prepare(jc.quantize(w, dtype, block=(32, 1), scale_dtype=E4M3))
    assert_close(jax.jit(jc.gemm)(x, q), meaning(x) @ meaning(q.dequantize()), 0.003)
    assert ("decodes" in str(plan_of(jc.gemm, x, q))) == decodes


def test_prepared_weights_of_odd_width_and_those_of_a_stack_are_not_copied(emulated):
    x, q = integers(rng, 8, 64), exact_array(rng, (3, 64, 45), jnp.int4, (1, -1, 1), tensor_scale=np.float32([1, 2, 4]))
    layer = lambda x, q, index: gemm(x, q[index])
    assert_decodes(layer, x, jc.prepare(q), 1, count=1)
    assert [each.tensor_scale for each in q] == [1, 2, 4]
    assert_same(jax.jit(layer)(x, jc.prepare(q), 2), meaning(x) @ meaning(q)[2])


def test_what_is_not_read_in_place_is_refused_with_a_remedy(emulated):
    x, q = integers(rng, 72, 64, dtype=F16), exact_array(rng, (64, 32), E4M3, (-1, 1))
    with pytest.raises(NotImplementedError, match=r"pass q.astype\(jnp.float16\)"):
        jax.jit(gemm)(x, q)
    with pytest.raises(TypeError, match=r"plain array of float8_e4m3fn.*block=\(-1, -1\)"):
        gemm(x.astype(E4M3), q)
    with pytest.raises(NotImplementedError, match="kernels for convolutions"):
        filter = exact_array(rng, (1, 64, 32), jnp.int8, (-1, -1, 1))
        jax.jit(functools.partial(jc.conv, implementation="cutlass"))(x[None].astype(BF16), filter)


def test_no_gradient_reaches_a_quantized_array():
    x, q = normal(rng, 4, 32), jc.quantize(normal(rng, 32, 8), E4M3, block=(-1, 1))
    for each in (q, jc.prepare(q)):
        gradients = jax.grad(lambda q: jc.gemm(x, q, activation="tanh").astype(F32).sum())(each)
        assert not any(np.any(leaf.astype(F32)) for leaf in jax.tree.leaves(gradients))


def test_vmap_and_scan_over_weights(on_kernels):
    x, q = (
        integers(rng, 3, 5, 64),
        exact_array(rng, (3, 64, 64), jnp.int4, (1, 32, 1), tensor_scale=np.float32([1, 2, 4])),
    )
    assert_same(jax.jit(jax.vmap(gemm))(x, q), meaning(x) @ meaning(q))
    assert_same(jax.jit(jax.vmap(gemm, (None, 0)))(x[0], jc.prepare(q)), meaning(x[0]) @ meaning(q))
    scanned = jax.jit(lambda x, q: jax.lax.scan(lambda _, each: (None, gemm(*each)), None, (x, q))[1])
    assert_same(scanned(x, q), meaning(x) @ meaning(q))


def test_a_weight_on_the_left_and_a_sum_over_two_axes(on_kernels):
    q, x = exact_array(rng, (40, 2, 64), jnp.int8, (1, 1, 32)), integers(rng, 7, 2, 64)
    found = jax.jit(functools.partial(jc.einsum, "nhd,mhd->mn", implementation="cutlass"))(q, x)
    assert_same(found, np.einsum("nhd,mhd->mn", meaning(q), meaning(x)))


@pytest.mark.parametrize(
    "left, right, reason",
    [
        (None, (jnp.int8, (1, 1)), "its blocks span a multiple of 16 neither"),
        (F32, (jnp.int4, (32, 1)), "the other operand is float32"),
    ],
)
def test_what_no_kernel_reads_is_dequantized_and_explain_says_so(left, right, reason, emulated):
    x, q = integers(rng, 72, 64, dtype=left or BF16), exact_array(rng, (64, 32), *right)
    assert reason in plan_of(jc.gemm, x, q)[0].copies[0]
    assert_same(jax.jit(jc.gemm)(x, q), meaning(x) @ meaning(q))
    with pytest.raises(NotImplementedError, match=reason):
        jax.jit(gemm)(x, q)


@pytest.mark.parametrize("arch, block", [("sm80", 128), ("sm90", 32)])
def test_fp8_that_no_tensor_core_takes_still_leaves_the_weights_as_they_are(arch, block, emulated, monkeypatch):
    monkeypatch.setenv("JAX_CUTLASS_ARCH", arch)
    a, b = exact_array(rng, (8, 256), E4M3, (1, block), E8M0), exact_array(rng, (256, 32), E4M3, (block, 1), E8M0)
    assert_same(jax.jit(gemm)(a, b), meaning(a) @ meaning(b))
    assert emulated[-1].problem.demands.dequant


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("both", [False, True])
@pytest.mark.parametrize("axes, extents", [((None, "model"), (512, 128)), (("model", None), (256, 256))])
def test_each_device_multiplies_its_shard(axes, extents, both, kind, launched):
    mesh = mesh_of(kind)
    x = exact_array(rng, (16, 512), E4M3, (1, 128), F32) if both else integers(rng, 16, 512)
    q = exact_array(rng, (512, 256), *((E4M3, (-1, 1), F32) if both else (jnp.int8, (64, 1), BF16, jnp.int8)))

    def placed(tree, *names):
        put = lambda x: jax.device_put(
            x, NamedSharding(mesh, P(*(n if e > 1 else None for n, e in zip(names, x.shape))))
        )
        return jax.tree.map(put, tree)

    options = {"out_sharding": P("data", axes[1])} if kind == AxisType.Explicit else {}
    with jax.set_mesh(mesh):
        found = jax.jit(functools.partial(gemm, activation="relu", preferred_element_type=F32, **options))(
            placed(x, "data", axes[0]), placed(q, *axes)
        )
    assert {(each.m, each.k, each.n) for each in launched} == {(4, *extents)}
    assert_same(found, np.maximum(meaning(x) @ meaning(q), 0))


def test_a_shard_never_cuts_a_block(launched):
    mesh, x, q = mesh_of(AxisType.Auto), integers(rng, 8, 200), exact_array(rng, (200, 32), jnp.int8, (64, 1))
    with jax.set_mesh(mesh):
        found = jax.jit(gemm)(jax.device_put(x, P(None, "model")), jax.device_put(q, P("model")))
    assert {each.k for each in launched} == {200}
    assert_same(found, meaning(x) @ meaning(q))


@pytest.mark.parametrize("rows, block", [(448, 128), (192, 128)])
def test_shard_map_may_not_divide_an_axis_whose_last_block_is_short(rows, block):
    q = jc.QuantizedArray.from_dict(exact_array(rng, (32, rows), jnp.int8, (1, block)).to_dict()).mT
    parts = jax.shard_map(jnp.asarray, mesh=mesh_of(AxisType.Auto), in_specs=P("model"), out_specs=P("model"))
    with pytest.raises(ValueError, match=f"a part of {rows // 2} of an axis of {rows}"):
        parts(q)


@pytest.mark.parametrize(
    "dtype, block, scales",
    [(jnp.uint4, (32, 1), ("model", None)), (E4M3, (128, 128), (None, None)), (E2M1, (16, 1), ("model", None))],
)
@pytest.mark.thorough
def test_quantize_under_explicit_axes(dtype, block, scales):
    w, mesh = normal(rng, 384, 128), mesh_of(AxisType.Explicit)
    q = jc.quantize(jax.device_put(w, NamedSharding(mesh, P("model", None))), dtype, block=block)
    assert (q.values.sharding.spec, q.scales.sharding.spec) == (P("model", None), P(*scales))
    assert_same(q.dequantize(), jc.quantize(w, dtype, block=block).dequantize())


def test_inside_shard_map(launched):
    mesh, x, q = mesh_of(AxisType.Auto), integers(rng, 8, 64), exact_array(rng, (64, 32), jnp.int8, (-1, 1))
    layer = jax.shard_map(gemm, mesh=mesh, in_specs=(P("data"), P(None, "model")), out_specs=P("data", "model"))
    assert_same(jax.jit(layer)(x, q), meaning(x) @ meaning(q))
    assert launched and "decodes" in str(plan_of(layer, x, q))


@pytest.mark.parametrize("name, count", [("MLP", 2), ("MoE", 2)])
@pytest.mark.thorough
def test_layers_take_quantized_weights(name, count, on_kernels):
    x, options = normal(rng, 24, 64), {"dtype": BF16, "implementation": "cutlass"}
    options |= {"gated": True} if name == "MLP" else {"num_experts": 4}
    model, layer = getattr(jc.nnx, name)(64, 96, rngs=nnx.Rngs(0), **options), getattr(jc.linen, name)(96, **options)
    variables = layer.init(jax.random.key(0), x)
    for apply, plain, dtype in ((lambda model, x: model(x), model, jnp.uint4), (layer.apply, variables, jnp.int8)):
        quantized = jc.quantize_weights(plain, dtype, block=(32, 1))
        assert_decodes(apply, jc.prepare(quantized), x, count=count)
        assert_close(jax.jit(apply)(jc.prepare(quantized), x), jax.jit(apply)(dequantized(quantized), x), 0.01)
    restored = serialization.from_bytes(quantized, serialization.to_bytes(quantized))
    jax.tree.map(np.testing.assert_array_equal, restored, quantized)


@pytest.mark.thorough
def test_fuse_finds_the_weights_of_stock_layers(emulated):
    layer, x = (
        linen.Sequential([linen.Dense(64, dtype=BF16), nnx.gelu, linen.Dense(32, dtype=BF16)]),
        normal(rng, 8, 64),
    )
    variables = jc.quantize_weights(layer.init(jax.random.key(0), x), E2M1, block=(32, 1))
    assert_close(jax.jit(jc.fuse(layer.apply))(variables, x), layer.apply(variables, x), 0.01)
    assert [kernel.problem.demands.dequant.values for kernel in emulated] == ["float4_e2m1fn"] * 2


@pytest.mark.thorough
def test_fp8_training_has_all_its_products_in_fp8(on_kernels):
    x, options = normal(rng, 2, 48, 64), {"gated": True, "dtype": BF16, "implementation": "cutlass"}
    exact, rounded = (jc.nnx.MLP(64, 96, rngs=nnx.Rngs(0), fp8=fp8, **options) for fp8 in (False, True))
    step = jax.grad(lambda model, x: jnp.sin(model(x).astype(F32)).sum() * 1e-6, (0, 1))
    operations = plan_of(step, rounded, x)
    assert len(operations) == 8 and all("promotes short sums" in str(each) for each in operations)
    found, wanted = (jax.tree.leaves(jax.jit(step)(model, x)) for model in (rounded, exact))
    assert_close(found, wanted, 0.12)  # each product in fp8 adds 4%, and four in a row give about 8%
    with pytest.raises(AssertionError):
        assert_close(found, wanted, 0.01)


@pytest.mark.thorough
def test_fp8_layers_round_where_there_is_no_kernel_too():
    x = normal(rng, 8, 64, dtype=F32)
    variables = linen.Dense(16).init(jax.random.key(0), x)
    w = jc.quantize(variables["params"]["kernel"], E4M3, block=(-1, 1))
    wanted = meaning(jc.quantize(x, E4M3, block=(1, -1))) @ meaning(w)
    assert_close(jc.linen.Dense(16, fp8=True).apply(variables, x), wanted, 1e-6)


def shaped(dtype, block, *shape):
    return jax.eval_shape(lambda x: jc.quantize(x, dtype, block=block), spec(*shape))


@pytest.mark.parametrize(
    "arch, rows, left, right, flipped",
    [
        ("sm90", 16, None, (jnp.uint4, (128, 1)), False),
        ("sm90", 4096, None, (E2M1, (16, 1)), True),
        ("sm90", 4096, (E4M3, (1, 128)), (E4M3, (128, 128)), False),
        ("sm80", 16, None, (E4M3, (128, 128)), False),
        ("sm86", 4096, None, (jnp.int4, (32, 1)), True),
        ("sm89", 4096, (E4M3, (1, 128)), (E4M3, (128, 128)), False),
        ("sm120", 4096, (E4M3, (1, -1)), (E4M3, (-1, 1)), False),
    ],
)
@pytest.mark.thorough
def test_kernels_compile_without_spills_or_serialised_products(arch, rows, left, right, flipped):
    x = shaped(*left, rows, 4096) if left else spec(rows, 4096)
    ((_, binary),) = compiled_kernels(
        functools.partial(gemm, trans_b=flipped), x, shaped(*right, 4096, 4096), arch=arch
    )
    assert binary.spilled_bytes == 0 and "Performance Loss" not in binary.report


@pytest.mark.gpu
@pytest.mark.parametrize("dtype, block", [(jnp.uint4, (128, 1)), (E2M1, (16, 1)), (jnp.int8, (-1, 1))])
def test_no_copy_of_the_weight_is_made_forward_or_backward(dtype, block):
    step = lambda x, q: jax.value_and_grad(lambda x: gemm(x, q, activation="gelu").astype(F32).sum())(x)
    q = jax.eval_shape(jc.prepare, shaped(dtype, block, 4096, 8192))
    assert jax.jit(step).lower(spec(16, 4096), q).compile().memory_analysis().temp_size_in_bytes < 4096 * 8192 // 4
