"""Each operation, and random expressions of them, give JAX's values: at the edges too."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn
from support import BF16, F16, F32, on_cpu, plan_of, wide

import jax_cutlass as jc

pytestmark = pytest.mark.usefixtures("on_kernels")
SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 0.5, 1.5, 2.5, -2.5, 3.0, -3.0, 6.0, 1e-4, -1e-6]
LARGE = [20.0, -20.0, 80.0, -80.0, 200.0, -200.0, 65520.0, 3e9, -3e9, 1e18, -1e18, 1e30, -1e30]

ACTIVATIONS = [
    *("celu", "elu", "gelu", "hard_sigmoid", "hard_swish", "hard_tanh", "identity", "leaky_relu", "log_sigmoid"),
    *("log1mexp", "mish", "relu", "relu6", "selu", "sigmoid", "silu", "soft_sign", "softplus", "sparse_plus"),
    *("sparse_sigmoid", "squareplus", "tanh"),
]
# These subtract numbers as large as 1 or as their argument, so their error is not relative to their value.
CANCELLING = {name: getattr(nn, name) for name in ACTIVATIONS} | {
    "gelu_exact": functools.partial(nn.gelu, approximate=False),
    "lgamma": lambda x: lax.lgamma(jnp.abs(x)),
}
UNARY = {
    **{name: getattr(jnp, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "cbrt")},
    **{name: getattr(jnp, name) for name in ("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh")},
    **{name: getattr(jnp, name) for name in ("acosh", "atanh", "abs", "sign", "negative", "square", "reciprocal")},
    **{name: getattr(jnp, name) for name in ("floor", "ceil", "rint", "trunc", "nan_to_num")},
    **{name: getattr(lax, name) for name in ("rsqrt", "erf", "erfc", "round", "tanh", "logistic")},
    "erf_inv": lambda x: lax.erf_inv(x / 8),
    "cube": lambda x: x**3,
    "inverse square": lambda x: x**-2,
    "clip": lambda x: jnp.clip(x, -1, 2),
    "clamp": lambda x: lax.clamp(-1.0, x, 2.0).astype(x.dtype) if x.dtype == F32 else x,
    "isnan": lambda x: jnp.isnan(x).astype(x.dtype),
    "isinf": lambda x: jnp.isinf(x).astype(x.dtype),
    "isfinite": lambda x: jnp.isfinite(x).astype(x.dtype),
    "signbit": lambda x: jnp.signbit(x).astype(x.dtype),
}
BINARY = {
    **{name: getattr(jnp, name) for name in ("add", "subtract", "multiply", "divide", "maximum", "minimum")},
    **{name: getattr(jnp, name) for name in ("power", "atan2", "fmod", "copysign", "hypot", "logaddexp")},
    "less": lambda x, y: jnp.where(x < y, x, -y),
    "at least": lambda x, y: jnp.where((x >= y) & ~(y > 1), 1.0, y),
    "equal": lambda x, y: jnp.where((x == y) | ((x <= 0) ^ (y != 0)), x, 2.0),
}


def samples(rng, *shape, dtype=F32):
    edges = rng.choice(SPECIAL + LARGE, shape)
    with np.errstate(over="ignore"):
        return np.where(rng.random(shape) < 0.4, edges, 3 * rng.standard_normal(shape)).astype(dtype)


def in_kernel(function, a, b, *others, dtype=None):
    """`function` of the outer product of `a` and `b`, with all of it in the one kernel."""

    def run(a, b, *others):
        epilogue = lambda acc: function(acc, *others)
        return jc.gemm(a, b, epilogue=epilogue, preferred_element_type=dtype, implementation="cutlass")

    (operation,) = plan_of(run, a, b, *others)
    assert not operation.unfused
    return jax.jit(run)(a, b, *others)


def on_values(function, *arrays, dtype=None):
    """Sums have no negative zero, so the values come from matrices. The product only ties them to the kernel."""
    a, b = np.ones((arrays[0].shape[0], 8), BF16), np.ones((8, arrays[0].shape[1]), BF16)
    tied = lambda acc, *xs: function(*(jnp.where(acc > 0, x, jnp.zeros_like(x)) for x in xs))
    return in_kernel(tied, a, b, *arrays, dtype=dtype)


@np.errstate(all="ignore")
def assert_near(result, exact, slack, name, where=True):
    """NaN and the infinities match exactly, and the rest to within `slack` and the result's own rounding."""
    found, rounded, unit = wide(result), wide(exact.astype(result.dtype)), float(jnp.finfo(result.dtype).eps)
    floor = max(float(jnp.finfo(result.dtype).tiny) * unit, 1e-37)
    near = np.abs(found - exact) <= slack + 0.501 * unit * np.abs(exact) + floor
    wrong = ~((found == rounded) | (np.isnan(found) & np.isnan(exact)) | (near & np.isfinite(exact))) & where
    assert not wrong.any(), f"{name}: {found[wrong][:5]} for {exact[wrong][:5]} at {np.argwhere(wrong)[:5].tolist()}"


def in_fours(table):
    names = list(table)
    return pytest.mark.parametrize("names", [names[i : i + 4] for i in range(0, len(names), 4)], ids=",".join)


@in_fours(UNARY)
@pytest.mark.thorough
def test_functions_of_one_value(names):
    x = samples(np.random.default_rng(0), 64, 64)
    function = lambda x: [UNARY[name](x) for name in names]
    for name, result, exact in zip(names, on_values(function, x, dtype=F32), on_cpu(function, x)):
        assert_near(result, exact, 1e-5 * np.abs(exact), name)
        assert (
            name not in ("negative", "sign", "rint", "sqrt") or (np.signbit(result) == np.signbit(exact))[x == 0].all()
        )


@in_fours(BINARY)
@pytest.mark.thorough
def test_functions_of_two_values(names):
    x, y = samples(np.random.default_rng(0), 2, 128, 64)
    function = lambda x, y: [BINARY[name](x, y) for name in names]
    for name, result, exact in zip(names, on_values(function, x, y, dtype=F32), on_cpu(function, x, y)):
        assert_near(result, exact, 2e-6 * np.abs(exact) + 1e-6 * (name == "logaddexp"), name)


@in_fours(CANCELLING)
@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.thorough
def test_activations(names, dtype):
    x = samples(np.random.default_rng(0), 64, 64)
    function = lambda x: [CANCELLING[name](x) for name in names]
    for name, result, exact in zip(names, on_values(function, x, dtype=dtype), on_cpu(function, x)):
        assert result.dtype == dtype
        assert_near(result, exact, 3e-6 * np.abs(exact) + 1e-6 * np.clip(np.abs(x), name == "lgamma", 8), name)


@in_fours({name: function for name, function in CANCELLING.items() if name != "lgamma"})
@pytest.mark.thorough
def test_the_derivatives_of_activations(names):
    """With their custom rules: ReLU's is 0 at 0, where that of its formula is 0.5."""
    x = samples(np.random.default_rng(0), 64, 64)
    x = np.where(np.abs(x) < 100, x, 0)
    function = lambda x: [jax.jvp(CANCELLING[name], (x,), (jnp.ones_like(x),))[1] for name in names]
    for name, result, exact in zip(names, on_values(function, x), on_cpu(function, x)):
        assert_near(result, exact, 1e-5 * np.abs(exact) + 2e-5, name)


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_quick_functions_keep_their_relative_accuracy_in_the_tails(dtype):
    x = np.linspace(-9, 9, 64 * 64, dtype=F32).reshape(64, 64)
    function = lambda x: [nn.gelu(x), nn.gelu(x, approximate=False), nn.silu(4 * x), jnp.tanh(x / 1000)]
    inner = np.sqrt(2 / np.pi) * (x + 0.044715 * x.astype(float) ** 3)
    exact = [x / (1 + np.exp(-2 * inner)), *on_cpu(function, x)[1:]]
    for result, wanted in zip(on_values(function, x, dtype=dtype), exact):
        assert_near(result, wanted, 3e-5 * np.abs(wanted), "tail")


def test_the_highest_accuracy_fuses_and_is_never_quick():
    def fused(accuracy):
        epilogue = lambda y: lax.logistic(y, accuracy=accuracy)
        (operation,) = plan_of(lambda x: jc.gemm(x, x, epilogue=epilogue), np.ones((8, 8), BF16))
        return str(operation)

    assert "fused: quick_logistic" in fused(lax.AccuracyMode.DEFAULT)
    assert "fused: logistic" in fused(lax.AccuracyMode.HIGHEST)
    assert "a tolerance of its own" in fused(lax.Tolerance(ulps=1))


GELUS = {
    "jax": nn.gelu,
    "spelled out": lambda x: 0.5 * x * (1.0 + jnp.tanh(0.7978845608 * x * (1 + 0.044715 * x * x))),
    "other constants": lambda x: 3 * x * (jnp.tanh(0.3 * x**3 + 2 * x) + 1),
}
NEAR_MISSES = {
    "a falling cubic": lambda x: x * (1 + jnp.tanh(x - 0.1 * x**3)),
    "a square": lambda x: x * (1 + jnp.tanh(x + 0.1 * x**2)),
    "another offset": lambda x: x * (1.01 + jnp.tanh(x + 0.1 * x**3)),
    "another factor": lambda x: x * x * (1 - jnp.tanh(x + 0.1 * x**3)),
}


@pytest.mark.parametrize("name", GELUS | NEAR_MISSES)
def test_gelu_and_its_derivative_are_found_however_they_are_written(name):
    x, g = samples(np.random.default_rng(0), 2, 64, 64)
    x, g, gelu = np.where(np.abs(x) < 1e5, x, 0), np.where(np.abs(g) < 10, g, 1), (GELUS | NEAR_MISSES)[name]
    function = lambda x, g: [gelu(x), jax.jvp(gelu, (x,), (g,))[1], *jax.vjp(gelu, x)[1](g)]
    for result, exact in zip(on_values(function, x, g), on_cpu(function, x, g)):
        assert_near(result, exact, 1e-5 * np.abs(exact) + 1e-3, name)
    (operation,) = plan_of(lambda x, g: jc.gemm(*[x.astype(BF16)] * 2, epilogue=lambda y: function(y, g)), x, g)
    assert ("tanh" in str(operation.details)) == (name in NEAR_MISSES)


@pytest.mark.parametrize("dtype", [bool, "int8", "uint8", "int16", "uint16", "int32", "uint32", F16, BF16])
def test_casts_there_and_back(dtype):
    x = samples(np.random.default_rng(0), 48, 64)
    function = lambda x: (x.astype(dtype), x.astype(dtype).astype(F32) * 3)
    results, exact = on_values(function, x, dtype=F32), on_cpu(lambda x: x.astype(dtype), x)
    assert results[0].dtype == dtype
    np.testing.assert_array_equal(np.asarray(results[0], float), exact.astype(float))
    np.testing.assert_array_equal(results[1], exact.astype(F32) * 3)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "uint32"])
@pytest.mark.thorough
def test_integers_wrap_and_divide_as_in_xla(dtype):
    limits = np.iinfo(dtype)
    edges = np.array([limits.min, limits.max, 0, 1, -1, 2, 7, -7, 8, 31, 32, 33]).astype(dtype)
    x, y = np.random.default_rng(0).choice(edges, (2, 48, 64))

    def function(x, y):
        shifted = lax.shift_left(x, y) ^ lax.shift_right_logical(x, y) + lax.shift_right_arithmetic(x, y)
        return x * y + x - y**3, lax.div(x, y) + lax.rem(x, y) * 3, shifted, jnp.maximum(-x, ~y) | jnp.sign(x) & abs(y)

    for result, exact in zip(on_values(function, x, y), on_cpu(function, x, y)):
        np.testing.assert_array_equal(result, exact, strict=True)


@pytest.mark.thorough
def test_sixteen_bit_arithmetic_rounds_at_each_step():
    x, y = samples(np.random.default_rng(0), 2, 48, 64, dtype=BF16)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(wide(on_values(lambda x, y: (x * y + x) * y, x, y)), wide((x * y + x) * y))


def random_expression(rng, leaves):
    """Steps of a function and the earlier values that it takes. Each takes the one before it."""
    pool = [(name, UNARY, 1) for name in UNARY] + [(name, CANCELLING, 1) for name in CANCELLING]
    pool += [(name, BINARY, 2) for name in BINARY] * 4
    steps = []
    for index in range(leaves, leaves + rng.integers(3, 9)):
        name, table, arity = pool[rng.integers(len(pool))]
        steps.append((name, table[name], rng.permutation([index - 1, rng.integers(index)][:arity])))
    return steps


def evaluate(steps, values, disturb=lambda name, result, first: result):
    values = list(values)
    for name, function, args in steps:
        values.append(disturb(name, function(*(values[i] for i in args)), values[args[0]]))
    return values


@pytest.mark.parametrize("seed", range(32))
@pytest.mark.thorough
def test_random_expressions(seed):
    rng = np.random.default_rng(seed)
    a, b = samples(rng, 72, 1, dtype=BF16), np.clip(samples(rng, 1, 80, dtype=BF16), -2, 2).astype(BF16)
    others = [samples(rng, *shape) for shape in ((72, 80), (80,), (72, 1))]
    steps, dtype = random_expression(rng, 4), [F32, BF16, F16][seed % 3]
    result = in_kernel(lambda acc, *others: evaluate(steps, [*others, acc])[-1], a, b, *others, dtype=dtype)

    def disturbed(noise, *leaves):
        """With each step off by as much as a float32 implementation may be."""
        noise = iter(noise)

        def disturb(name, result, first):
            size = 10 * jnp.abs(result) + (name in (*CANCELLING, "logaddexp")) * jnp.clip(jnp.abs(first), 1, 8)
            error = 1e-6 * size * next(noise)
            return jnp.where(jnp.isfinite(error) & (error != 0), result + error, result)

        return evaluate(steps, leaves, disturb)

    with np.errstate(all="ignore"):
        leaves = [*np.broadcast_arrays(*others), wide(a) * wide(b) + 0]
        noise = rng.choice([-1, 1], (13, len(steps), 72, 80)).astype(F32) * (np.arange(13) > 0)[:, None, None, None]
        values = on_cpu(lambda noise: jax.vmap(lambda each: disturbed(each, *leaves))(noise), noise.astype(F32))
        exact, varied = values[-1][0], values[-1][1:]
        spread = np.nan_to_num(np.abs(varied - exact), nan=0, posinf=np.inf).max(0)
        same_kind = (np.isnan(varied) == np.isnan(exact)).all(0) & (
            spread <= 1e-2 * np.nan_to_num(np.abs(exact)) + 1e-4
        )
    # XLA flushes subnormal numbers on the CPU, so a step that underflows there need not do so in a kernel.
    underflows = [
        (np.abs(values[4 + i][0]) < np.finfo(F32).tiny)
        & np.all([np.isfinite(values[j][0]) & (values[j][0] != 0) for j in args], 0)
        for i, (name, _, args) in enumerate(steps)
        if name
        in (
            "exp",
            "exp2",
            "erfc",
            "logistic",
            "power",
            "multiply",
            "divide",
            "square",
            "cube",
            "inverse square",
            "atan2",
        )
    ]
    settled = same_kind & ~np.any(underflows, 0)
    assert settled.sum() > 500  # the others are too ill-conditioned to compare
    assert_near(result, exact, 2 * spread + 1e-5 * np.abs(exact), [step[0] for step in steps], settled)
