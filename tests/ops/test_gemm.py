"""gemm's values, shapes and dtypes, by the reference and on emulated kernels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import BF16, F16, F32, assert_same, integers, spec, wide

import jax_cutlass as jc


def random_shapes(rng):
    m, k, n = rng.choice([1, 3, 8, 16], 3)
    batch = rng.choice([1, 2, 3], rng.integers(6))

    def operand(matrix):
        own = [extent if rng.random() < 0.6 else 1 for extent in batch[rng.integers(len(batch) + 1) :]]
        return (k,) if rng.random() < 0.15 else (*own, *matrix)

    return operand((m, k)), operand((k, n))


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.thorough
def test_random_shapes_and_their_gradients_match_matmul(seed, emulated):
    rng = np.random.default_rng(seed)
    a, b = (integers(rng, *shape) for shape in random_shapes(rng))
    g = integers(rng, *(wide(a) @ wide(b)).shape)
    trans_a, trans_b = (bool(rng.integers(2)) for _ in "ab")

    def flipped(x, flip):
        return x.mT if flip and x.ndim > 1 else x

    def with_gradients(product, a, b, g):
        result, pull_back = jax.vjp(product, flipped(a, trans_a), flipped(b, trans_b))
        return result, *pull_back(g)

    exact = jax.jit(functools.partial(with_gradients, lambda a, b: flipped(a, trans_a) @ flipped(b, trans_b)))
    for implementation in ("cutlass", "xla"):
        ours = functools.partial(jc.gemm, trans_a=trans_a, trans_b=trans_b, implementation=implementation)
        for result, wanted in zip(
            jax.jit(functools.partial(with_gradients, ours))(a, b, g), exact(wide(a), wide(b), wide(g))
        ):
            assert_same(result, wanted)
    assert emulated


def test_more_batch_axes_than_a_tensor_map_has(emulated):
    rng = np.random.default_rng(0)
    a, b, c = (
        integers(rng, 2, 1, 2, 1, 2, 5, 8),
        integers(rng, 3, 1, 3, 2, 8, 7),
        integers(rng, 3, 1, 1, 1, 5, 1),
    )
    assert_same(jc.gemm(a, b, c, implementation="cutlass"), wide(a) @ wide(b) + wide(c))
    assert emulated[0].outputs[0].placement.rearranged


@pytest.mark.parametrize("shape", [(), (24,), (20, 1), (20, 24), (3, 1, 1), (3, 1, 24), (3, 20, 24)])
@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("implementation", ["cutlass", "xla"])
@pytest.mark.thorough
def test_alpha_beta_and_a_broadcast_c(shape, traced, implementation, emulated):
    rng = np.random.default_rng(0)
    a, b, c = integers(rng, 3, 20, 9), integers(rng, 9, 24), integers(rng, *shape, dtype=F32)
    alpha, beta = (jnp.float32(x) if traced else x for x in (0.5, -2.0))
    result = jc.gemm(a, b, c, alpha=alpha, beta=beta, implementation=implementation)
    assert result.dtype == BF16
    assert_same(result, 0.5 * wide(a) @ wide(b) - 2 * c)
    assert len(emulated) == (implementation == "cutlass")


@pytest.mark.parametrize("beta", [0, 0.0, np.float32(0), jnp.zeros])
@pytest.mark.parametrize("implementation", ["cutlass", "xla"])
@pytest.mark.thorough
def test_nan_in_c_is_ignored_where_beta_is_zero(beta, implementation, emulated):
    a, c = jnp.ones((8, 8), BF16), jnp.full((8, 8), jnp.nan, BF16)
    product = functools.partial(jc.gemm, beta=beta(()) if callable(beta) else beta, implementation=implementation)
    assert_same(product(a, a, c), np.full((8, 8), 8))
    for gradient in jax.grad(lambda *args: product(*args).sum(), (0, 1, 2))(a, a, c):
        assert not np.isnan(wide(gradient)).any()


@pytest.mark.parametrize("left, right", [((0, 8), (8, 8)), ((8, 8), (8, 0)), ((0, 8, 8), (8, 8)), ((8, 0), (0, 8))])
def test_empty_extents_launch_nothing(left, right, emulated):
    a, b = np.ones(left, BF16), np.ones(right, BF16)
    assert_same(jc.gemm(a, b, 3.0, beta=2, implementation="cutlass"), wide(a) @ wide(b) + 6)
    assert not emulated


DTYPES = [BF16, F16, F32, jnp.int32, jnp.int16, jnp.complex64, bool]


@pytest.mark.parametrize("left", DTYPES)
@pytest.mark.parametrize("right", DTYPES)
def test_dtypes_promote_as_in_matmul(left, right):
    rng = np.random.default_rng(0)
    a, b = integers(rng, 3, 4, dtype=left), integers(rng, 4, 5, dtype=right)
    result, wanted = jc.gemm(a, b), jnp.matmul(a, b)
    assert result.dtype == wanted.dtype
    np.testing.assert_array_equal(result, wanted)


def test_weak_types_yield_as_in_matmul():
    weak, half = jnp.full((2, 2), 1.0), jnp.ones((2, 2), F16)
    for a, b in ((weak, weak), (weak, half)):
        assert jax.typeof(jc.gemm(a, b)) == jax.typeof(jnp.matmul(a, b))


@pytest.mark.parametrize(
    "operands, options, result",
    [
        (jnp.int8, {}, jnp.int32),
        (jnp.uint8, {"alpha": 2}, jnp.int32),
        (jnp.int8, {"alpha": 0.5}, F32),
        (jnp.int8, {"preferred_element_type": BF16}, BF16),
        (jnp.float8_e4m3fn, {}, BF16),
        (BF16, {"preferred_element_type": F32}, F32),
        (BF16, {"preferred_element_type": F16}, F16),
        (F32, {"preferred_element_type": BF16}, BF16),
        (F16, {"alpha": np.float32(2)}, F16),
    ],
)
def test_the_results_dtype(operands, options, result):
    x = jnp.full((4, 4), 16, operands)
    found = jc.gemm(x, x, **options)
    assert found.dtype == result
    assert_same(found, np.full((4, 4), 1024 * options.get("alpha", 1)))


def test_int8_sums_exactly():
    assert jc.gemm(np.full(1041, 127, np.int8), np.full(1041, 127, np.int8)) == 16790289


def test_float64_is_kept():
    with jax.enable_x64():
        x = jnp.array([[1 + 2**-40]])
        assert jc.gemm(x, x, x, alpha=3.0)[0, 0] == pytest.approx(4 + 7 * 2**-40, abs=2**-48)


def test_conjugation():
    rng = np.random.default_rng(0)
    a, b = (integers(rng, 4, 3, dtype=np.complex64) + 1j * integers(rng, 4, 3, dtype=F32) for _ in "ab")
    np.testing.assert_array_equal(jc.gemm(a, b, alpha=2j, trans_a="conj"), 2j * a.conj().T @ b)
    np.testing.assert_array_equal(jc.gemm(a, b, trans_b="conj"), a @ b.conj().T)


def test_the_default_precision_in_force_reaches_the_reference():
    with jax.default_matmul_precision("highest"):
        assert "HIGHEST" in jax.jit(lambda x: jc.gemm(x, x)).lower(spec(4, 4, dtype=F32)).as_text()
    assert "HIGHEST" not in jax.jit(lambda x: jc.gemm(x, x)).lower(spec(4, 4, dtype=F32)).as_text()


def test_eager_calls_are_lowered_once(emulated):
    x = jnp.ones((8, 8), BF16)
    for scale in (1, 2, 3):
        assert_same(jc.gemm(x, x, x * scale, alpha=jnp.float32(scale)), np.full((8, 8), 9 * scale))
    assert len(emulated) == 1


def test_it_runs_with_jit_disabled():
    with jax.disable_jit():
        assert_same(jc.gemm(jnp.ones((2, 3)), jnp.ones(3), 1.0), np.full(2, 4))


def test_a_result_in_the_other_narrow_float_has_gradients(emulated):
    a, b = np.full((8, 8), 2.0**40, BF16), np.full((8, 8), 2.0**-40, BF16)
    loss = lambda a, b: jc.gemm(a, b, preferred_element_type=F16, implementation="cutlass").astype(F32).sum()
    for gradient, exact in zip(jax.grad(loss, (0, 1))(a, b), (b, a)):
        assert_same(gradient, 8 * wide(exact))


@pytest.mark.parametrize("shape", [(16, 32), (16, 33), (32,)])
def test_bools_as_c_and_beta(shape, on_kernels):
    rng = np.random.default_rng(0)
    a, b, c = integers(rng, 16, 8), integers(rng, 8, shape[-1]), rng.random(shape) < 0.5
    run = jax.jit(lambda c, beta: jc.gemm(a, b, c, beta=beta, implementation="cutlass"))
    for beta in (True, False):
        assert_same(run(c, jnp.asarray(beta)), wide(a) @ wide(b) + c * beta)


def test_the_kernels_own_algorithm_may_be_spelled_out():
    for algorithm, path in [(F32, "cutlass"), (BF16, "xla")]:
        precision = jax.lax.DotAlgorithm(jnp.dtype(BF16), jnp.dtype(BF16), jnp.dtype(algorithm))
        product = functools.partial(jc.gemm, precision=precision)
        assert jc.explain(product, spec(8, 8), spec(8, 8), arch="sm90").operations[0].path == path
