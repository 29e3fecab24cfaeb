"""Every schedule gives the exact result for every dtype, layout, alignment and way of dividing K."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import BF16, F32, assert_same, random_config

import jax_cutlass as jc
from jax_cutlass.backends import kernels
from jax_cutlass.plan.arch import ARCHITECTURES, Gpu
from jax_cutlass.plan.maths import MATHS
from jax_cutlass.plan.problem import Demands
from jax_cutlass.plan.resources import Resources, allocate
from jax_cutlass.tuning import discovery

WGMMA = ("cooperative", "pingpong", "swapped")
KINDS = [
    (name, schedule)
    for name, math in MATHS.items()
    for schedule in (*WGMMA * math.on_wgmma, "multistage", *["gemv"] * math.on_gemv)
    if math.unit != "fp8"
] + [("e4m3", "cooperative"), ("e4m3_fast", "pingpong"), ("e5m2", "multistage"), ("e5m2_fast", "swapped")]
KINDS.append(UNGATED := ("complex_tf32", "swapped"))


def whole_numbers(rng, dtype, *shape):
    """Sums of their products are exact in every dtype's accumulator, and in TF32."""
    parts = rng.integers(-3 * (dtype != "uint8"), 4, (2, *shape), np.int8)
    return (parts[0] + 1j * parts[1] if "complex" in dtype else parts[0]).astype(jnp.dtype(dtype))


def exact(array):
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def as_on_ampere(monkeypatch):
    """Plans for sm86, which has no dependent launch, the short float64 MMA and 99 KiB, and compiles that for sm90."""
    emit = kernels.emit
    monkeypatch.setenv("JAX_CUTLASS_ARCH", "sm86")
    monkeypatch.setattr(kernels, "emit", lambda x: replace(each := emit(x), flags=("-arch=sm_90", *each.flags[1:])))


@pytest.fixture(autouse=True)
def plain_multiply_adds_as_on_ampere(request, monkeypatch):
    """An H100 multiplies full float32 on its float64 tensor cores."""
    if "schedule" in request.fixturenames and MATHS[request.getfixturevalue("name")].unit == "simt":
        request.getfixturevalue("on_kernels")
        as_on_ampere(monkeypatch)


def precision_for(name):
    if name.endswith("_fast"):
        return jax.lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32_FAST_ACCUM
    return None if MATHS[name].unit == "tf32" else "highest"


def legal_config(rng, name, schedule, demands):
    while True:
        config = random_config(rng, 32 * demands.halves, [schedule])
        if isinstance(
            allocate(config, MATHS[name], demands, ARCHITECTURES[86 if MATHS[name].unit == "simt" else 90]), Resources
        ):
            return config


def options_for(rng, name, schedule, demands):
    return {"config": legal_config(rng, name, schedule, demands), "precision": precision_for(name)}


def extents(rng, schedule, large):
    unit = rng.choice([1, 2, 4, 16, 16])
    limits = (12 if schedule == "gemv" else 1500, 1500, 1500) if large else (150, 150, 200)
    return [int(rng.integers(1, limit) // unit * unit or unit) for limit in limits]


def check_product(rng, name, schedule, large):
    dtype, (m, n, k) = MATHS[name].dtype, extents(rng, schedule, large)
    flips = [[False, True, "conj"][rng.integers(3)] for _ in "ab"]
    batch = [(), (), (3,)][rng.integers(3)]
    a = whole_numbers(rng, dtype, *batch, *(m, k)[:: -1 if flips[0] else 1])
    b = whole_numbers(rng, dtype, *batch, *(k, n)[:: -1 if flips[1] else 1])
    left, right = ({False: x, True: x.mT, "conj": x.mT.conj()}[flip] for x, flip in zip((exact(a), exact(b)), flips))
    options = options_for(rng, name, schedule, Demands(stores=(4,)))
    print(options, a.shape, b.shape, flips)
    assert_same(jax.jit(functools.partial(jc.gemm, trans_a=flips[0], trans_b=flips[1], **options))(a, b), left @ right)


@pytest.mark.parametrize("name, schedule", KINDS)
def test_products(name, schedule, on_kernels, x64):
    for seed in range(4 if on_kernels else 1):
        check_product(np.random.default_rng([seed, KINDS.index((name, schedule))]), name, schedule, large=on_kernels)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "config", ["256x64_c1x1", "256x48_c2x1_split3", "128x64_c1x2", "128x16_c2x2_s2", "256x32_c1x1_stream"]
)
@pytest.mark.parametrize("flips", [(False, False), (True, "conj"), ("conj", False), (False, True), ("conj", "conj")])
def test_complex_numbers_on_wgmma(config, flips, poisoned):
    rng = np.random.default_rng(0)
    layer = functools.partial(jc.gemm, trans_a=flips[0], trans_b=flips[1], config=f"hopper_swapped_{config}_m8")
    a, b = whole_numbers(rng, "complex64", 1402, 410), whole_numbers(rng, "complex64", 410, 2310)
    stored = ({False: x, True: x.T, "conj": x.T.conj()}[flip] for x, flip in zip((a, b), flips))
    assert_same(jax.jit(layer)(*stored), a @ b)


@pytest.mark.parametrize("name, schedule", [*KINDS[:-1:2], UNGATED])
def test_a_sum_over_two_axes(name, schedule, on_kernels, x64):
    rng = np.random.default_rng(KINDS.index((name, schedule)))
    dtype, (m, n, k) = MATHS[name].dtype, extents(rng, schedule, large=False)
    a, b = whole_numbers(rng, dtype, 5, m, k), whole_numbers(rng, dtype, 5, k, n)
    options = options_for(rng, name, schedule, Demands(stores=(4,)))
    product = functools.partial(jc.einsum, "rmk,rkn->mn", preferred_element_type=MATHS[name].accumulator, **options)
    assert_same(jax.jit(product)(a, b), (exact(a) @ exact(b)).sum(0))


@pytest.mark.parametrize(
    "name, schedule, form",
    [
        (*kind, form)
        for kind in KINDS
        if kind[0] not in ("float16", "uint8", "e4m3_fast", "e5m2_fast")
        for form in ["plain", "pair", "halves", "interleaved"][: 1 if kind == UNGATED else None]
    ],
)
def test_every_kind_of_port(name, schedule, form, on_kernels, x64):
    rng = np.random.default_rng([KINDS.index((name, schedule)), len(form)])
    math, halves = MATHS[name], 1 + (form != "plain")
    m, n, k = (min(x, 400) for x in extents(rng, schedule, large=on_kernels))
    a, *weights = (whole_numbers(rng, math.dtype, *shape) for shape in ((2, m, k), (k, n), (k, n)))
    kind = "int8" if math.item_size == 1 else math.dtype
    arrays = [whole_numbers(rng, kind, *shape) for shape in ((n,), (m, 1), (2, m, n), ())]

    def epilogue(sums, bias, scale, residual, shift):
        y = (sums[0] + bias) * scale + residual - shift + 2 * sums[-1]
        return y, y.real > 0, y.sum((0, 1), dtype=y.dtype), y.real.max(2), y.real.min()

    split = form if form in ("halves", "interleaved") else None
    b = {"plain": weights[0], "pair": weights}.get(form, np.stack(weights, 1 + (form != "halves")).reshape(k, 2 * n))
    options = options_for(rng, name, schedule, Demands(loads=(4,), stores=(4, 1), halves=halves))
    print(options, m, n, k)

    def layer(a, b, arrays):
        fused = lambda *sums: epilogue(sums, *(x.astype(sums[0].dtype) for x in arrays))
        return jc.gemm(a, b, epilogue=fused, split=split, **options)

    (operation,) = jc.explain(layer, a, b, arrays, arch="sm86" if math.unit == "simt" else "sm90").operations
    assert not operation.unfused
    wanted = epilogue([exact(a) @ exact(w) for w in weights[:halves]], *map(exact, arrays))
    for found, each in zip(jax.jit(layer)(a, b, arrays), wanted, strict=True):
        assert_same(found, each)


@pytest.mark.parametrize(
    "config, split",
    [
        ("16x32_w16x32_s2", None),
        ("16x256_w16x64", None),
        ("64x128_w32x32_split3", None),
        ("128x128_w64x64_stream", None),
        ("256x64_w32x64", "halves"),
    ],
)
def test_a_weight_whose_lines_start_at_every_offset(config, split, on_kernels):
    rng, halves = np.random.default_rng(0), 2 if split else 1
    epilogue = (lambda x, y: x - 2 * y) if split else (lambda x: x)
    layer = functools.partial(jc.gemm, epilogue=epilogue, split=split, config=f"warp_multistage_{config}_m8")
    for m, k, n in [(19, 331, 257), (3, 40, 3), (70, 64, 515)][: 3 if on_kernels else 1]:
        a, b = whole_numbers(rng, "float16", 3, m, k), whole_numbers(rng, "float16", 3, k, n * halves)
        b[1, 1, 0] = np.inf  # it shares a chunk with the end of the line before
        a[1, :, 1] = 1
        (kernel,) = discovery.kernels_of(layer, (a, b), Gpu.typical(90))
        assert kernel.resources.skewed
        assert_same(jax.jit(layer)(a, b), epilogue(*np.split(exact(a).real @ exact(b).real, halves, -1)))


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name, math in MATHS.items() if "widened" not in name and math.unit != "fp8"])
def test_the_code_for_ampere_when_compiled_for_hopper(name, poisoned, x64, monkeypatch):
    as_on_ampere(monkeypatch)
    rng, dtype, precision = np.random.default_rng(0), MATHS[name].dtype, precision_for(name)
    for m, n, k in ((1500, 1504, 1104), (3, 777, 4096)):
        a, b = whole_numbers(rng, dtype, m, k), whole_numbers(rng, dtype, k, n)
        found = jax.jit(lambda a, b: jc.gemm(a, b, precision=precision, implementation="cutlass"))(a, b)
        assert_same(found, exact(a) @ exact(b))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "config", ["hopper_cooperative_128x256_c2x1", "hopper_swapped_256x64_c1x2", "warp_multistage_128x128_w64x64"]
)
@pytest.mark.parametrize("m, n, k", [(2900, 2904, 520), (2304, 2304, 1032), (4200, 2104, 2048)])
def test_whole_tiles_and_streamed_ones_in_one_product(config, m, n, k, poisoned):
    rng = np.random.default_rng(0)
    a, b, c = (whole_numbers(rng, "bfloat16", *shape) for shape in ((m, k), (k, n), (m, n)))
    epilogue = lambda y: (y.astype(BF16), y.sum(0), y.max(1))
    layer = functools.partial(jc.gemm, epilogue=epilogue, config=f"{config}_stream_m4")
    assert "summed in parts" in str(jc.explain(layer, a, b, c))
    for found, wanted in zip(jax.jit(layer)(a, b, c), epilogue(a.astype(F32) @ b.astype(F32) + c), strict=True):
        assert_same(found, wanted)
