"""Every pair of dtypes against JAX: the values and the dtypes of the result and of both gradients."""

import contextlib
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import BF16, F32

import jax_cutlass as jc

pytestmark = pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
NAMES = "bool int4 int8 uint8 int16 int32 uint32 int64 float8_e4m3fn float8_e5m2 bfloat16 float16 float32 float64"
DTYPES = [jnp.dtype(name) for name in (*NAMES.split(), "complex64", "complex128")]
PAIRS = list(itertools.product(DTYPES, repeat=2))
SIZES = np.array([1, 2], np.int32)


def dot(function):
    return lambda a, b, **options: function(a, b, (((1,), (0,)), ((), ())), **options)


def ragged(function):
    return lambda a, b, **options: function(a, jnp.stack([b, b.T]), SIZES, **options)


def conv(function):
    return lambda a, b, **options: function(a[None], jnp.stack([b, b.T], -1), (1,), "VALID", **options)


unchanged = {"epilogue": lambda acc: acc}
# Ours, and JAX's.
OPERATIONS = {
    "dot_general": (dot(jc.dot_general), dot(lax.dot_general)),
    "dot_general with an epilogue": (dot(functools.partial(jc.dot_general, **unchanged)), dot(lax.dot_general)),
    "einsum": (functools.partial(jc.einsum, "ij,jk->ki"), functools.partial(jnp.einsum, "ij,jk->ki")),
    "fuse": (jc.fuse(jnp.matmul), jnp.matmul),
    "ragged_dot": (ragged(jc.ragged_dot), ragged(lax.ragged_dot)),
    "ragged_dot with an epilogue": (ragged(functools.partial(jc.ragged_dot, **unchanged)), ragged(lax.ragged_dot)),
    "conv": (conv(jc.conv_general_dilated), conv(lax.conv_general_dilated)),
}


def is_inexact(array):
    return jnp.issubdtype(array.dtype, jnp.inexact)


def operand(dtype, seed):
    """Floats hold halves, which an integer would truncate. Every dtype holds the sums exactly."""
    parts = np.random.default_rng(seed).integers(-1, 2, (2, 3, 3)) * (0.5 if jnp.issubdtype(dtype, jnp.inexact) else 1)
    return (parts[0] + 1j * parts[1] if dtype.kind == "c" else abs(parts[0])).astype(dtype)


def with_gradients(operation, a, b):
    result, pull_back = jax.vjp(operation, a, b)
    gradients = pull_back(jnp.ones_like(result)) if is_inexact(result) else ()
    return [result, *(each for each, source in zip(gradients, (a, b)) if is_inexact(source))]


def assert_as_in_jax(name, pairs, preferred=None):
    """Compares the pairs that JAX takes, all in one program."""
    ours, plain = (functools.partial(each, preferred_element_type=preferred) for each in OPERATIONS[name])
    taken = []
    for left, right in pairs:
        with contextlib.suppress(TypeError, ValueError):
            jax.eval_shape(functools.partial(with_gradients, plain), *(arrays := (operand(left, 0), operand(right, 1))))
            taken.append(arrays)
    assert taken
    run = lambda operation: jax.jit(lambda taken: [with_gradients(operation, *each) for each in taken])(taken)
    for (a, b), results, wanted in zip(taken, run(ours), run(plain)):
        for result, exact in zip(results, wanted, strict=True):
            np.testing.assert_array_equal(result, exact, f"{a.dtype} by {b.dtype}", strict=True)


def lowered(operation, pairs):
    """Returns the conversions and the products that XLA is given, by their types."""
    shapes = [[jax.ShapeDtypeStruct((3, 3), dtype) for dtype in pair] for pair in pairs]
    text = jax.jit(lambda shapes: [operation(*each) for each in shapes]).lower(shapes).as_text()
    lines = (line for line in text.splitlines() if "stablehlo.convert" in line or "stablehlo.dot_general" in line)
    return sorted(line.rpartition(" : ")[2] for line in lines)


@pytest.mark.thorough
def test_xla_is_given_what_jax_gives_it_for_every_pair(x64):
    pairs = [(left, right) for left, right in PAIRS if left != right]
    ours, plain = OPERATIONS["dot_general"]
    assert lowered(ours, pairs) == lowered(plain, pairs)


@pytest.mark.parametrize("name", OPERATIONS)
def test_pairs_whose_wider_dtype_is_the_lower_kind(name, x64):
    names = [("int32", "bfloat16"), ("float8_e4m3fn", "int16"), ("int64", "float32"), ("float64", "complex64")]
    assert_as_in_jax(name, [map(jnp.dtype, pair) for pair in (*names, ("float8_e5m2", "float8_e5m2"))])


def test_integers_of_two_signs_into_floats():
    a, b = np.full((3, 3), -1, np.int8), np.ones((3, 3), np.uint32)
    assert np.all(OPERATIONS["ragged_dot with an epilogue"][0](a, b, preferred_element_type=F32) == -3)


def test_two_int4_operands_into_a_wider_result():
    a = np.full((3, 3), -8, jnp.int4)
    np.testing.assert_array_equal(jc.gemm(a, a), np.full((3, 3), 192, np.int32), strict=True)


@pytest.mark.thorough
def test_a_convolution_of_8_bit_floats_into_float32_has_gradients():
    a = operand(jnp.dtype(jnp.float8_e4m3fn), 0)
    ours, plain = (functools.partial(each, preferred_element_type=F32) for each in OPERATIONS["conv"])
    results = jax.jit(functools.partial(with_gradients, ours))(a, a)
    for result, exact in zip(results, with_gradients(plain, *[a.astype(F32)] * 2), strict=True):
        np.testing.assert_array_equal(result.astype(F32), exact)


@pytest.mark.parametrize("multiply", [jc.gemm, lambda a, b, **options: jc.grouped_gemm([(a, b)], **options)[0]])
def test_a_wider_result_keeps_the_digits_that_promotion_would_round(multiply):
    b = np.eye(2, dtype=BF16)
    for a in np.full((2, 2), 257, np.int32), jnp.full((2, 2), 257.0):  # The second is weakly typed.
        for preferred in None, F32:
            result, exact = (f(a, b, preferred_element_type=preferred) for f in (multiply, jnp.matmul))
            np.testing.assert_array_equal(result, exact, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("preferred", [None, F32, BF16])
@pytest.mark.parametrize("name", OPERATIONS)
def test_every_pair(name, preferred, x64):
    """JAX cannot compile a real result of complex operands, or a wider one of two int4 operands."""
    compiles = lambda left, right: "c" not in (left.kind, right.kind) and not left == right == jnp.int4
    assert_as_in_jax(name, [pair for pair in PAIRS if preferred is None or compiles(*pair)], preferred)
