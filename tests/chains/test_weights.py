"""A chain reads weights of every layout and format where they lie, and leaves the others to their own kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import BF16, F16, F32, assert_close, assert_same, integers, normal, on_cpu, plan_of, spec, wide

import jax_cutlass as jc

rng = np.random.default_rng(0)
E4M3, FP4 = jnp.float8_e4m3fn, jnp.float4_e2m1fn


@pytest.mark.parametrize("rows, dtype", [(1, BF16), (5, F16), (16, BF16)])
def test_layouts_and_edges_are_exact(chains, rows, dtype):
    cases = {
        "mk,kn->mn": ((rows, 1000), (1000, 200)),
        "mk,nk->mn": ((rows, 328), (77, 328)),
        "km,kn->nm": ((136, rows), (136, 72)),
        "mk,hkd->hmd": ((rows, 72), (3, 72, 64)),
        "mhd,dhn->mn": ((rows, 3, 24), (24, 3, 40)),
        "nk,mk->nm": ((40, 2056), (rows, 2056)),
    }
    pairs = [[integers(rng, *shape, dtype=dtype) for shape in shapes] for shapes in cases.values()]
    products = lambda pairs: [jnp.einsum(x, *pair, preferred_element_type=F32) for x, pair in zip(cases, pairs)]
    for found, equation, pair in zip(jax.jit(jc.fuse(products))(pairs), cases, pairs):
        assert_same(found, np.einsum(equation, *map(wide, pair)))
    assert chains == [["product"] * len(cases)]


def quantized(dtype, block, shape=(544, 96), **options):
    return lambda: jc.quantize(normal(rng, *shape), dtype, block=block, **options)


FORMATS = [
    quantized(jnp.int4, (128, 1)),
    quantized(jnp.uint4, (32, 1)),
    quantized(FP4, (32, 1)),
    quantized(FP4, (16, 1)),
    quantized(jnp.int8, (-1, 1)),
    quantized(jnp.uint8, (-1, 1)),
    quantized(jnp.int8, (64, 1), scale_dtype=F32),
    quantized(jnp.float8_e5m2, (-1, -1)),
    quantized(E4M3, (128, 128), (256, 512)),
    lambda: jc.prepare(quantized(E4M3, (32, 1))()),
    lambda: jc.prepare(quantized(jnp.uint4, (64, 1))()),
    lambda: jc.QuantizedArray(integers(rng, 64, 96, dtype=jnp.int8), *normal(rng, 2, 2, 96, dtype=F32), block=(32, 1)),
]


@pytest.mark.parametrize("rows, dtype", [(1, BF16), (9, F16)])
@pytest.mark.thorough
def test_quantized_formats(chains, rows, dtype):
    with jax.default_device(jax.devices("cpu")[0]):
        weights = [make().astype(dtype) for make in FORMATS]
        turned = quantized(jnp.int4, (1, 32), (72, 512))().astype(dtype)
        exact = [*(w.astype(F32).dequantize() for w in weights), turned.astype(F32).dequantize().T]
    inputs = [normal(rng, rows, len(w), dtype=dtype) for w in exact]
    products = lambda inputs, weights, turned: [x @ w for x, w in zip(inputs, [*weights, turned.T])]
    found = jax.jit(jc.fuse(products))(inputs, *jax.tree.map(np.asarray, (weights, turned)))
    assert_close(found, [wide(x) @ wide(w) for x, w in zip(inputs, exact)], 2**-8)
    assert chains == [["product"] * len(inputs)]


@pytest.mark.thorough
def test_a_nan_stays_in_its_row_and_its_column(chains):
    x, first, second = normal(rng, 3, 72), normal(rng, 72, 72), normal(rng, 72, 72)
    x[1, 71], second[70, 5] = np.nan, np.nan
    function = lambda x, first, second: x @ first @ second
    found, exact = jax.jit(jc.fuse(function))(x, first, second), on_cpu(function, x, first, second)
    np.testing.assert_array_equal(np.isnan(wide(found)), np.isnan(wide(exact)))
    assert chains


SQUARE = spec(1024, 1024)
OTHERS = {
    "rows": (lambda x, w: x @ w @ w, spec(17, 1024), SQUARE),
    "one product": (lambda x, w: x @ w, spec(1, 1024), SQUARE),
    "small": (lambda x, w: x @ w @ w, spec(1, 256), spec(256, 256)),
    "float32": (lambda x, w: x @ w @ w, spec(1, 1024, dtype=F32), spec(1024, 1024, dtype=F32)),
    "computed weights": (lambda x, w: x @ (w + 1) @ (w + 2), spec(1, 1024), SQUARE),
    "odd lines": (lambda x, w: x @ w @ w, spec(1, 1028), spec(1028, 1028)),
    "a break": (lambda x, w: jnp.sort(x @ w) @ w, spec(1, 1024), SQUARE),
}


def is_chained(function, *args, arch="sm90"):
    return any(each.chain for each in jc.explain(jc.fuse(function), *args, arch=arch).operations)


@pytest.mark.parametrize("name", OTHERS)
def test_what_forms_no_chain(name):
    assert not is_chained(*OTHERS[name])


def test_only_hopper_has_chains_and_not_under_batch_invariance(monkeypatch):
    call = lambda x, w: x @ w @ w, spec(1, 1024), SQUARE
    assert is_chained(*call) and not is_chained(*call, arch="sm80")
    assert not any(each.chain for each in plan_of(jc.fuse(call[0], implementation="xla"), *call[1:]))
    monkeypatch.setenv("JAX_CUTLASS_BATCH_INVARIANT", "1")
    jax.clear_caches()
    assert not is_chained(*call)
