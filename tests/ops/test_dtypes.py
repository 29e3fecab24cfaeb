"""Which kernel each dtype, precision and GPU gets, and the dtypes' own epilogues and derivatives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from support import F32, assert_close, assert_same, integers, lower_for_cuda, plan_of, spec, wide

import jax_cutlass as jc
from jax_cutlass.plan.arch import ARCHITECTURES
from jax_cutlass.plan.maths import DTYPES

gemm = functools.partial(jc.gemm, implementation="cutlass")
X = spec(1024, 1024, dtype=F32)


def numbers(rng, dtype, *shape):
    parts = rng.standard_normal((2, *shape))
    return (parts[0] + 1j * parts[1] if "complex" in dtype else parts[0]).astype(dtype)


@pytest.mark.parametrize("capability", ARCHITECTURES)
@pytest.mark.thorough
def test_every_dtype_has_a_kernel_on_every_architecture(capability, x64):
    for dtype in DTYPES:
        x = spec(500, 500, dtype=dtype)
        asked = "auto" if "float8" in dtype else "cutlass"
        (operation,) = jc.explain(
            lambda x, asked=asked: jc.gemm(x, x, implementation=asked), x, arch=f"sm{capability}"
        ).operations
        if "float8" in dtype and capability < 89:
            assert operation.path == "xla" and "sm89" in operation.reason
        else:
            assert operation.path == "cutlass" and (capability == 90 or operation.config.family == "warp")


@pytest.mark.parametrize("arch", ["sm75", "sm130"])
def test_another_gpu_gets_the_reference(arch):
    (operation,) = jc.explain(jc.gemm, X, X, arch=arch).operations
    assert operation.path == "xla" and f"the GPU is {arch}, and kernels exist for sm80, sm86" in operation.reason


@pytest.mark.parametrize(
    "precision, default, wanted",
    [
        (None, None, "in TF32"),
        ("high", None, "in TF32"),
        ("tensorfloat32", None, "in TF32"),
        (lax.DotAlgorithmPreset.TF32_TF32_F32, None, "in TF32"),
        ("default", "highest", "in TF32"),
        ("highest", None, "at full precision"),
        (("default", "highest"), None, "at full precision"),
        (lax.DotAlgorithmPreset.F32_F32_F32, None, "at full precision"),
        (None, "highest", "at full precision"),
        (None, "float32", "at full precision"),
        (None, "F32_F32_F32", "at full precision"),
        (lax.DotAlgorithmPreset.BF16_BF16_F32_X3, None, "another algorithm"),
    ],
)
def test_the_precision_decides_forward_and_backward(precision, default, wanted):
    for product in (jc.gemm, jc.fuse(jnp.matmul, implementation="auto" if "another" in wanted else "cutlass")):
        with jax.default_matmul_precision(default):
            step = jax.value_and_grad(lambda a, b, f=product: f(a, b, precision=precision).sum(), (0, 1))
            operations = plan_of(step, X, X)
        assert len(operations) == 3 and all(wanted in str(operation) for operation in operations)


@pytest.mark.thorough
def test_a_default_flax_model_runs_on_kernels_with_its_gradients():
    rngs = nnx.Rngs(0)
    graph, state = nnx.split(nnx.Sequential(jc.nnx.Linear(256, 512, rngs=rngs), jc.nnx.MLP(512, 1024, rngs=rngs)))
    step = jax.grad(lambda state, x: jnp.square(nnx.merge(graph, state)(x)).mean(), (0, 1))
    operations = plan_of(step, state, spec(4096, 256, dtype=F32))
    assert [operation.path for operation in operations] == ["cutlass"] * 9


def test_a_copy_for_the_tensor_cores_is_reported():
    x = spec(1024, 1024, dtype="int8")
    (copy,) = plan_of(jc.gemm, x, x)[0].copies
    assert "the right operand" in copy and "reads int8 only with the summed axis contiguous" in copy
    assert not plan_of(functools.partial(jc.gemm, trans_b=True), x, x)[0].copies
    assert not plan_of(jc.gemm, *[spec(4096, 4096, dtype=F32)] * 2)[0].copies


@pytest.mark.thorough
def test_conjugation_happens_in_the_kernel(sm90):
    x = spec(256, 256, dtype="complex64")
    for product in (
        functools.partial(gemm, trans_a="conj"),
        jc.fuse(lambda a, b: a.conj().T @ b.conj(), implementation="cutlass"),
    ):
        text = lower_for_cuda(product, x, x).as_text()
        assert "jax_cutlass_launch" in text and "negate" not in text and "transpose" not in text


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
@pytest.mark.thorough
def test_scales_biases_and_gradients(dtype, on_kernels, x64):
    rng = np.random.default_rng(0)
    args = [numbers(rng, dtype, *shape) for shape in ((40, 72), (56, 40), (72, 56), (56,), ())]

    def loss(a, b, c, bias, alpha, **options):
        y = jc.gemm(
            a, b, c, alpha=alpha, beta=0.3, bias=bias, trans_a="conj", trans_b="conj", precision="highest", **options
        )
        return jnp.abs(jc.gemm(y, b, epilogue=lambda z: z * z.conj() + z, precision="highest", **options)).sum()

    ours, plain = (jax.value_and_grad(functools.partial(loss, implementation=x), range(5)) for x in ("cutlass", "xla"))
    assert_close(jax.jit(ours)(*args), jax.jit(plain)(*args), 100 * np.finfo(dtype).eps)
    assert all(not operation.unfused for operation in plan_of(functools.partial(loss, implementation="auto"), *args))


UNARY = [
    "sin",
    "cos",
    "tan",
    "sinh",
    "cosh",
    "tanh",
    "arcsinh",
    "arctan",
    "exp",
    "exp2",
    "expm1",
    "floor",
    "ceil",
    "round",
    "cbrt",
    "sign",
    "negative",
    "square",
    "abs",
]


@pytest.mark.thorough
def test_float64_functions_keep_all_their_bits(on_kernels, x64):
    functions = [getattr(jnp, name) for name in UNARY] + [jax.nn.gelu, jax.nn.silu, jax.nn.softplus, lax.erf, lax.erfc]
    functions += [lambda x, f=f: f(abs(x) + 0.1) for f in (jnp.log, jnp.log1p, jnp.sqrt, lax.rsqrt, lambda x: x**1.7)]
    functions += [
        lambda x: x / 3 % 0.7,
        lambda x: (x * 1e9).astype("int32"),
        lambda x: jnp.arctan2(x, 0.3),
        jax.nn.relu,
    ]
    x = numbers(np.random.default_rng(0), "float64", 40, 33)
    for first in range(0, len(functions), 8):
        epilogue = lambda y, chosen=functions[first : first + 8]: [f(y) for f in chosen]
        layer = functools.partial(gemm, epilogue=epilogue)
        assert not plan_of(layer, x, np.eye(33))[0].unfused
        assert_close(jax.jit(layer)(x, np.eye(33)), epilogue(jnp.asarray(x)), 1e-14)


def test_what_kernels_lack_for_complex_numbers_runs_after_them(on_kernels):
    x = numbers(np.random.default_rng(0), "complex64", 24, 24) / 5
    layer = functools.partial(gemm, epilogue=lambda z: jnp.exp(2 * z), precision="highest")
    assert plan_of(layer, x, x)[0].unfused == ("exp, since kernels lack it for complex numbers",)
    assert_close(jax.jit(layer)(x, x), np.exp(2 * x @ x), 1e-5)


def test_integers_with_float_scales_and_jaxs_own_wrapping(on_kernels):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-128, 128, shape, np.int8) for shape in ((33, 70), (70, 45)))
    exact, bias = a.astype(np.int64) @ b, integers(rng, 45, dtype=F32)
    assert_same(gemm(a, b, alpha=0.5, bias=bias), exact * 0.5 + bias)
    np.testing.assert_array_equal(jc.einsum("mk,kn", a, b, implementation="cutlass"), a @ b, strict=True)


def test_batch_invariance_keeps_to_one_way_of_summing(monkeypatch):
    monkeypatch.setenv("JAX_CUTLASS_BATCH_INVARIANT", "1")
    for arch, family in (("sm90", "hopper"), ("sm80", "warp")):
        for rows in (1, 7, 64, 300, 5000):
            (operation,) = jc.explain(jc.fuse(jnp.matmul), spec(rows, 8192), spec(8192, 512), arch=arch).operations
            config = operation.config
            assert config.family == family and config.schedule != "gemv"
            assert (config.cluster_k, config.crews, config.split_k, config.stream_k) == (1, 1, 1, False)


def test_batch_invariance_folds_one_row_as_it_does_several(monkeypatch, emulated):
    monkeypatch.setenv("JAX_CUTLASS_BATCH_INVARIANT", "1")
    rng = np.random.default_rng(0)
    for dtype, heads, n in (("bfloat16", 8, 32), ("complex64", 1, 1)):
        x, w = integers(rng, heads, 2, 72, dtype=dtype), integers(rng, heads, 72, n, dtype=dtype)
        for rows in (1, 2):
            result = jc.einsum("hmd,hdn->mn", x[:, :rows], w, implementation="cutlass")
            assert_same(result, np.einsum("hmd,hdn->mn", wide(x[:, :rows]), wide(w)))
            kernel = emulated[-1]
            assert (kernel.problem.k, kernel.problem.k_repeats, kernel.layout.swapped) == (heads * 72, 1, False)


@pytest.mark.thorough
def test_a_stock_flax_model_runs_on_kernels_under_fuse():
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(1024, 4096, rngs=rngs), jax.nn.gelu, nnx.Linear(4096, 1024, rngs=rngs)
    graph, state = nnx.split(nnx.Sequential(*layers))
    step = jax.grad(lambda state, x: jnp.square(nnx.merge(graph, state)(x)).mean())
    operations = plan_of(jc.fuse(step), state, spec(4096, 1024, dtype=F32))
    # One gradient needs a transposed copy of the widest array, which takes all of its gain.
    assert [operation.path for operation in operations].count("cutlass") == 4


def test_large_products_on_sm100_are_left_to_xla():
    def path(rows, **options):
        product = functools.partial(jc.gemm, activation="gelu", **options)
        return jc.explain(product, spec(rows, 4096), spec(4096, 4096), arch="sm100").operations[0].path

    assert (path(4096), path(16), path(4096, implementation="cutlass")) == ("xla", "cutlass", "cutlass")


def test_few_rows_with_a_large_unaligned_weight_are_left_to_xla_unless_its_kernel_fetches_ahead():
    shapes = (16, 50258), (16, 50257), (16, 50304), (8192, 50258)
    assert [plan_of(jc.gemm, spec(m, 768), spec(768, n))[0].path for m, n in shapes] == ["xla", *["cutlass"] * 3]
