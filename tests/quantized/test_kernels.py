"""Every format gives the dequantized product, in both families, in every layout and with every way of dividing K."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from quantized_support import E2M1, E4M3, E5M2, E8M0, exact_array, meaning
from support import BF16, F16, F32, assert_same, integers, normal, random_config, relative_error, wide

import jax_cutlass as jc

# The arguments of exact_array for a weight [k, n].
WEIGHTS = {
    "int4": dict(values=jnp.int4, block=(128, 1)),
    "int4_32": dict(values=jnp.int4, block=(32, 1), scales=F16, dtype=F16),
    "int4_columns": dict(values=jnp.int4, block=(-1, 1), scales=F32),
    "uint4_zeros": dict(values=jnp.uint4, block=(64, 1), zero_points=jnp.uint4),
    "uint4_float_zeros": dict(values=jnp.uint4, block=(96, 1), zero_points=BF16),
    "int8": dict(values=jnp.int8, block=(-1, 1), scales=F32),
    "uint8_zeros": dict(values=jnp.uint8, block=(-1, 1), scales=F32, zero_points=jnp.uint8),
    "mxfp4": dict(values=E2M1, block=(32, 1), scales=E8M0),
    "nvfp4": dict(values=E2M1, block=(16, 1), scales=E4M3, tensor_scale=0.5),
    "e4m3_blocks": dict(values=E4M3, block=(128, 128), scales=F32),
}
# The same for both operands.
BOTH = {
    "e4m3_tensor": (dict(values=E4M3, block=(-1, -1)), dict(values=E4M3, block=(-1, -1))),
    "mixed_rows": (dict(values=E5M2, block=(1, -1)), dict(values=E4M3, block=(-1, 1))),
    "e4m3_blocks": (dict(values=E4M3, block=(1, 128)), dict(values=E4M3, block=(128, 128))),
    "mixed_lines": (dict(values=E4M3, block=(128, 256)), dict(values=E5M2, block=(128, 1))),
    "right_blocks": (dict(values=E5M2, block=(1, -1)), dict(values=E5M2, block=(128, 128))),
    "int8": (dict(values=jnp.int8, block=(1, -1)), dict(values=jnp.int8, block=(-1, 1))),
}
CASES = [(name, schedule) for name in WEIGHTS for schedule in ("swapped", "multistage")]
CASES += [(f"both_{name}", schedule) for name in BOTH for schedule in ("cooperative", "multistage")]


def operands(rng, name, m, k, n, count=1, left=(), right=()):
    """The left operand, and so many right ones. Each may have leading axes."""

    def made(leading, shape, block, **form):
        return exact_array(rng, (*leading, *shape), block=(*[1] * len(leading), *block), **form)

    if name.startswith("both_"):
        a, b = ({"scales": F32, **form} for form in BOTH[name[5:]])
        return made(left, (m, k), **a), *(made(right, (k, n), **b) for _ in range(count))
    weights = [made(right, (k, n), **WEIGHTS[name]) for _ in range(count)]
    return integers(rng, *left, m, k, dtype=weights[0].dtype), *weights


def on_some_config(rng, schedule, function, *args, width=32):
    """The function's result under a random config that suits it."""
    for _ in range(400):
        config = random_config(rng, width, [schedule])
        try:
            lowered = jax.jit(functools.partial(function, config=config)).lower(*args)
        except ValueError as error:
            assert str(error).startswith(f"config='{config}'"), error
        else:
            print(config, args)
            return lowered.compile()(*args)
    raise AssertionError("no config suits it")


def extents(rng, large):
    return [
        int(rng.integers(2, x)) // unit * unit + unit
        for x, unit in zip((300, 1100, 700) if large else (40, 300, 200), (1, *rng.choice([1, 32, 32], 2)))
    ]


def cases(every):
    """All of them on the GPU. The emulator, which runs no template, takes each `every`th."""
    for index, case in enumerate(CASES):
        yield pytest.param(*case, "poisoned", marks=pytest.mark.gpu, id="-".join((*case, "gpu")))
        if index % every == 0:
            yield pytest.param(*case, "emulated", id="-".join((*case, "emulated")))


@pytest.fixture
def large(where, request):
    request.getfixturevalue(where)
    return where != "emulated"


@pytest.mark.parametrize("form", ["portable", "prepared", "transposed"])
@pytest.mark.parametrize("name, schedule, where", [*cases(3)])
@pytest.mark.thorough
def test_products(name, schedule, form, large):
    rng = np.random.default_rng([CASES.index((name, schedule)), len(form), form == "prepared"])
    batch = [(), (), (2,)][rng.integers(3)]
    a, b = operands(rng, name, *extents(rng, large), left=batch, right=batch[: rng.integers(2)])
    given = {"portable": lambda: b, "prepared": lambda: jc.prepare(b), "transposed": lambda: b.mT}[form]()
    function = functools.partial(jc.gemm, trans_b=form == "transposed", preferred_element_type=F32)
    assert_same(on_some_config(rng, schedule, function, a, given), meaning(a) @ meaning(b))


@pytest.mark.parametrize("name, schedule, where", [*cases(3)])
@pytest.mark.thorough
def test_gated_products(name, schedule, large):
    index = CASES.index((name, schedule))
    rng, split = np.random.default_rng(index), [None, "halves", "interleaved"][index // 2 % 3]
    m, k, n = extents(rng, large)
    a, *bs = operands(rng, name, m, k, n * (1 + bool(split)), count=1 + (not split))
    sums = [meaning(a) @ meaning(b) for b in bs]
    gate, up = {None: sums, "halves": np.split(sums[0], 1 + bool(split), 1)}.get(
        split, (sums[0][:, ::2], sums[0][:, 1::2])
    )
    epilogue = lambda gate, up: (gate - 2 * up, up.max(0))
    function = functools.partial(jc.gemm, split=split, epilogue=epilogue, preferred_element_type=F32)
    bs = jc.prepare(bs) if index % 4 == 1 else bs
    found = on_some_config(rng, schedule, function, a, bs[0] if split else tuple(bs), width=64)
    for result, wanted in zip(found, epilogue(gate, up)):
        assert_same(result, wanted)


@pytest.mark.parametrize("name, schedule, where", [*cases(5)])
@pytest.mark.thorough
def test_ragged_products(name, schedule, large):
    """The rows in no group have scales that are NaN."""
    rng = np.random.default_rng(CASES.index((name, schedule)))
    m, k, n = extents(rng, large)
    sizes, m = np.array([m // 2, 0, 1, m // 3]), m + 140
    a, b = operands(rng, name, m, k, n, right=(4,))
    groups, bias = np.repeat(range(5), [*sizes, m - sizes.sum()]), integers(rng, 4, n)
    wanted = sum((groups == g)[:, None] * (meaning(a) @ meaning(b)[g] + wide(bias[g])) for g in range(4))
    if isinstance(a, jc.QuantizedArray) and a.block[0] == 1:
        a = jc.QuantizedArray(a.values, a.scales.at[sizes.sum() :].set(np.nan), block=a.block)
    function = functools.partial(jc.ragged_dot, bias=bias, preferred_element_type=F32)
    assert_same(on_some_config(rng, schedule, function, a, jc.prepare(b), sizes), wanted)


@pytest.mark.parametrize("name, schedule, where", [x for x in cases(3) if x.values[0] in WEIGHTS])
def test_the_transposed_product_that_a_gradient_needs(name, schedule, large):
    rng = np.random.default_rng(CASES.index((name, schedule)))
    m, k, n = extents(rng, large)
    _, b = operands(rng, name, m, k, n)
    dy, function = (
        integers(rng, m, n, dtype=b.dtype),
        functools.partial(jc.gemm, trans_b=True, preferred_element_type=F32),
    )
    given = jc.prepare(b) if schedule == "swapped" else b
    assert_same(on_some_config(rng, schedule, function, dy, given), meaning(dy) @ meaning(b).T)


@pytest.mark.gpu
@pytest.mark.parametrize("index, name", [*enumerate(WEIGHTS)])
def test_tiles_of_sixteen_rows(index, name, poisoned):
    """They have a loop of their own for eight rows or fewer."""
    rng, fields = np.random.default_rng(index), [{}, {"cluster_k": 3}, {"split_k": 2}][index % 3]
    options = {"epilogue": lambda *sums: sums[0] - 2 * sums[-1], "preferred_element_type": F32}
    config = jc.Config(schedule="swapped", tile_m=256 if index % 2 else 128, tile_n=16)
    for m in (8, 25):
        a, *bs = operands(rng, name, m, 448, 352, count=1 + index % 2)
        given = tuple(jc.prepare(bs)) if index % 2 else bs[0]
        found = jc.gemm(a, given, config=dataclasses.replace(config, **fields), **options)
        assert_same(found, options["epilogue"](*(meaning(a) @ meaning(b) for b in bs)))
    if index % 5 == 0:
        sizes = np.array([9, 8, 0, 1, 24, 17])
        a, b = operands(rng, name, sizes.sum(), 448, 352, right=(6,))
        wanted = np.einsum("mk,mkn->mn", meaning(a), np.repeat(meaning(b), sizes, 0))
        assert_same(jc.ragged_dot(a, jc.prepare(b), sizes, config=config, preferred_element_type=F32), wanted)


CREWS = [(64, 6, 2), (128, 3, 3), (256, 2, 1), (64, 1, 1), (128, 4, 8), (64, 8, 1), (128, 2, 2)]


@pytest.mark.parametrize("where", ["emulated", pytest.param("poisoned", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("index, name", [*enumerate(WEIGHTS)])
def test_crews_share_a_sum(index, name, large):
    """Some crews get no step of the short sum. A stage keeps the NaN of an earlier call beyond the rows of A."""
    rng, (tile, crews, cluster) = np.random.default_rng(index), CREWS[index % len(CREWS)]
    config = jc.Config(schedule="swapped", tile_m=tile, tile_n=16, crews=crews, cluster_k=cluster)
    gated, batch = tile > 64 and index % 3 != 1, (2,) * (index % 4 == 3)
    epilogue = lambda *sums: (sums[0] - 2 * sums[-1], sums[0].max(-2))
    gemm = jax.jit(functools.partial(jc.gemm, config=config, epilogue=epilogue, preferred_element_type=F32))
    for m, k in ((16, 3456), (3, 3456), (12, 192), (21, 960)) if large else ((3, 192),):
        a, *bs = operands(rng, name, m, k, 352, count=1 + gated, left=batch, right=batch)
        given = jc.prepare(bs) if index % 2 else bs
        given = tuple(given) if gated else given[0]
        for found, wanted in zip(gemm(a, given), epilogue(*(meaning(a) @ meaning(b) for b in bs))):
            assert_same(found, wanted)
        if m == 16:
            assert np.isnan(wide(gemm(jnp.full_like(a, np.nan), given)[0])).all()


@pytest.mark.gpu
@pytest.mark.parametrize("index, name", [*enumerate(WEIGHTS)][::2])
def test_the_narrowest_tile_reads_a_weight_transposed(index, name, poisoned):
    rng = np.random.default_rng(index)
    _, b = operands(rng, name, 1, 448, 1088)
    dy, config = integers(rng, 5, 1088, dtype=b.dtype), "hopper_swapped_64x16_c1x1_k2_crews4_m1"
    found = jc.gemm(dy, jc.prepare(b), trans_b=True, config=config, preferred_element_type=F32)
    assert_same(found, meaning(dy) @ meaning(b).T)


@pytest.mark.parametrize("m", [1, 5, 16])
def test_a_cluster_shares_fewer_rows_than_its_tile_has(m, on_kernels):
    a, b = operands(np.random.default_rng(m), "int4", m, 512, 352)
    found = jc.gemm(a, jc.prepare(b), config="hopper_swapped_128x16_c2x1_k2_m1", preferred_element_type=F32)
    assert_same(found, meaning(a) @ meaning(b))


@pytest.mark.parametrize("config", ["hopper_swapped_64x16_c1x1_m8", "hopper_swapped_128x16_c1x1_crews2_m8"])
def test_configs_for_quantized_weights_refuse_others(config, emulated):
    with pytest.raises(ValueError, match="is only for quantized weights"):
        jc.gemm(jnp.ones((4, 64), BF16), jnp.ones((64, 64), BF16), config=config)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("values", [jnp.int4, jnp.uint4, jnp.int8, jnp.uint8, E2M1, E4M3, E5M2])
def test_every_value_is_decoded_and_rounded_as_dequantize_does(values, dtype, poisoned):
    """A column holds one value that is not finite at most, since a product with the identity would spread it."""
    rng, bits = np.random.default_rng(0), jax.dtypes.itemsize_bits(values)
    codes = rng.integers(0, 2**bits, (128, 512), np.uint8).view(values)
    codes[~np.isfinite(wide(codes))] = 0
    each = np.arange(256)
    codes[each % 128, each] = (each % 2**bits).astype(np.uint8).view(values)
    for scales, transposed in ((dtype, False), (F32, True)):
        zeros = (
            rng.integers(0, 2**bits, (4, 512), np.uint8).view(values) if jnp.issubdtype(values, jnp.integer) else None
        )
        factors = rng.uniform(0.3, 1, (4, 512)) * rng.choice([-1, 1], (4, 512))
        q = jc.QuantizedArray(codes, factors.astype(scales), zeros, block=(32, 1), dtype=dtype)
        gemm = functools.partial(jc.gemm, trans_b=transposed, implementation="cutlass")
        found = wide(jax.jit(gemm)(jnp.eye(128, dtype=dtype), q.mT if transposed else q))
        wanted = wide(meaning(q).astype(np.float32).astype(dtype))
        checked = np.isfinite(wanted).all(0) | ~np.isfinite(wanted)
        np.testing.assert_array_equal(found[checked], wanted[checked])


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(4, 512), (512, 4)])
def test_xla_dequantizes_narrow_int4_arrays_that_are_then_transposed(shape):
    q = exact_array(np.random.default_rng(0), shape, jnp.int4, (-1, -1), scales=F32, dtype=F32)
    assert_same(jax.jit(lambda q: q.dequantize().T)(q), meaning(q).T)


@pytest.mark.gpu
@pytest.mark.parametrize("config", [None, "warp_multistage_64x64_w32x32_m8"])
def test_long_positive_sums_of_fp8_are_promoted(config, poisoned):
    rng = np.random.default_rng(0)
    a, b = (rng.uniform(0.5, 2, shape).astype(E4M3) for shape in ((256, 16384), (16384, 256)))
    gemm = functools.partial(jc.gemm, preferred_element_type=F32, implementation="cutlass")
    exact = meaning(a) @ meaning(b)
    assert relative_error(gemm(a, b, config=config), exact) < 4e-4
    if config is None:
        assert relative_error(gemm(a, b, precision="ANY_F8_ANY_F8_F32_FAST_ACCUM"), exact) > 4e-3


@pytest.mark.gpu
@pytest.mark.parametrize("dtype, left, right", [(jnp.int4, None, (128, 1)), (E4M3, (1, 128), (128, 128))])
def test_a_rows_bits_do_not_depend_on_the_batch(dtype, left, right, monkeypatch, poisoned):
    monkeypatch.setenv("JAX_CUTLASS_BATCH_INVARIANT", "1")
    rng, gemm = np.random.default_rng(0), functools.partial(jc.gemm, implementation="cutlass")
    x, w = normal(rng, 900, 1024), jc.prepare(jc.quantize(normal(rng, 1024, 4096), dtype, block=right))
    layer = jax.jit(lambda x, w: gemm(jc.quantize(x, dtype, block=left) if left else x, w, preferred_element_type=F32))
    np.testing.assert_array_equal(layer(x[-3:], w), layer(x, w)[-3:])


@pytest.mark.parametrize("name, m, k, n", [("both_e4m3_blocks", 200, 704, 576), ("int4_32", 5, 2912, 576)])
def test_the_last_blocks_may_be_short(name, m, k, n, on_kernels):
    a, b = operands(np.random.default_rng(0), name, m, k, n)
    assert_same(jc.gemm(a, jc.prepare(b), implementation="cutlass"), meaning(a) @ meaning(b))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["int4", "int8", "nvfp4", "both_e4m3_blocks", "both_mixed_rows"])
@pytest.mark.parametrize("m, k, n", [(3, 2048, 9216), (2100, 512, 4352)])
def test_the_heuristics_choices_for_many_tiles(name, m, k, n, poisoned):
    a, b = operands(np.random.default_rng(0), name, m, k, n)
    assert_same(jc.gemm(a, jc.prepare(b), implementation="cutlass"), meaning(a) @ meaning(b))


@pytest.mark.parametrize("dtype", [E4M3, E5M2, jnp.int8])
def test_an_epilogue_writes_eight_bits_and_their_absolute_maximum(dtype, on_kernels):
    rng = np.random.default_rng(0)
    x, w, scale = integers(rng, 70, 64), integers(rng, 64, 96), normal(rng, 96, dtype=F32, scale=9)
    epilogue = lambda y: (jc.cast(y * scale, dtype), abs(y).max())
    layer = functools.partial(jc.gemm, epilogue=epilogue, implementation="cutlass")
    (operation,) = jc.explain(layer, x, w, arch="sm90").operations
    values, largest = jax.jit(layer)(x, w)
    assert not operation.unfused and (values.dtype, largest.dtype) == (dtype, F32)
    sums, limits = wide(x) @ wide(w), (jnp.iinfo if dtype == jnp.int8 else jnp.finfo)(dtype)
    clipped = np.clip(sums * scale, float(limits.min), float(limits.max))
    assert_same(values, np.rint(clipped) if dtype == jnp.int8 else clipped)
    assert largest == abs(sums).max()
