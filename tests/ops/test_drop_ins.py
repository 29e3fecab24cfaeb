"""`dot_general` and `einsum` against JAX's own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import BF16, F16, F32, assert_same, integers, lower_for_cuda, on_cpu, plan_of, spec, wide

import jax_cutlass as jc


def random_dot(rng):
    summed, batch, left, right = (list(rng.choice([1, 2, 3, 8], rng.integers(3))) for _ in range(4))

    def operand(free):
        extents = summed + batch + free
        places = rng.permutation(len(extents))
        shape = [extents[index] for index in np.argsort(places)]
        return shape, tuple(places[: len(summed)]), tuple(places[len(summed) : len(summed + batch)])

    (a, *of_a), (b, *of_b) = operand(left), operand(right)
    return a, b, tuple(zip(of_a, of_b))


@pytest.mark.parametrize("seed", range(24))
def test_random_dimension_numbers_and_their_gradients(seed, on_kernels):
    rng = np.random.default_rng(seed)
    *shapes, numbers = random_dot(rng)
    a, b = (np.asarray(integers(rng, *shape, dtype=[BF16, F16][seed % 2])) for shape in shapes)

    def run(dot, a, b):
        result, pull_back = jax.vjp(lambda a, b: dot(a, b, numbers), a, b)
        return result, *pull_back(jnp.ones_like(result))

    ours = jax.jit(functools.partial(run, functools.partial(jc.dot_general, implementation="cutlass")))(a, b)
    for result, exact in zip(ours, on_cpu(functools.partial(run, lax.dot_general), wide(a), wide(b))):
        assert result.dtype == a.dtype
        assert_same(result, exact)


SIZES = dict(zip("bthdkns", (2, 24, 3, 16, 8, 40, 32)))
WITHOUT_COPIES = ["btd,dhk->bthk", "btd,dhk->bhtk", "bthk,hkd->btd", "bthk,bshk->bhts", "bhts,bshk->bthk", "td,nd->nt"]


def operands(subscripts):
    rng = np.random.default_rng(0)
    return [np.sign(integers(rng, *map(SIZES.get, term))) for term in subscripts.split("->")[0].split(",")]


@pytest.mark.parametrize("subscripts", [*WITHOUT_COPIES, "td,dk,kn->tn", "dd,dn->n", "td->dt", "td,td->", "td,n->tn"])
@pytest.mark.parametrize("epilogue", [None, lambda acc: acc / 2 + 1], ids=["bare", "epilogue"])
def test_einsum(subscripts, epilogue, emulated):
    arrays = operands(subscripts)
    result = jc.einsum(subscripts, *arrays, epilogue=epilogue, implementation="cutlass")
    assert result.dtype == BF16
    assert_same(result, (epilogue or np.asarray)(np.einsum(subscripts, *map(wide, arrays))))


@pytest.mark.parametrize("subscripts", WITHOUT_COPIES)
@pytest.mark.thorough
def test_moves_of_axes_cost_no_copy(subscripts, sm90):
    product = functools.partial(jc.einsum, subscripts, implementation="cutlass")
    step = lambda a, b, g: jax.vjp(product, a, b)[1](g)
    arrays = operands(subscripts)
    for function, args in ((product, arrays), (step, [*arrays, jax.eval_shape(product, *arrays)])):
        text = lower_for_cuda(function, *args).as_text()
        assert "jax_cutlass_launch" in text and "stablehlo.transpose" not in text and "stablehlo.pad" not in text


def test_the_epilogue_gets_unrounded_sums():
    x, w = np.ones((8, 2), BF16), np.array([[1] * 8, [2**-9] * 8], BF16)
    assert_same(jc.einsum("mk,kn->nm", x, w, epilogue=lambda acc: acc - 1), np.full((8, 8), 2**-9))


@pytest.mark.parametrize(
    "dtypes", [("int8", "int8", None), ("int8", "int8", "int32"), (BF16, F32, None), (BF16, BF16, F32)]
)
def test_dtypes_are_jaxs(dtypes):
    a, b = (np.full((8, 8), 7).astype(dtype) for dtype in dtypes[:2])
    for ours, plain, args in (
        (jc.dot_general, lax.dot_general, (a, b, (((1,), (0,)), ((), ())))),
        (jc.einsum, jnp.einsum, ("ij,jk", a, b)),
    ):
        np.testing.assert_array_equal(*(f(*args, preferred_element_type=dtypes[2]) for f in (ours, plain)), strict=True)


def test_as_the_hook_of_jaxs_einsum():
    product = functools.partial(jnp.einsum, "ij,jk->ik", precision="highest", _dot_general=jc.dot_general)
    assert plan_of(product, spec(256, 256), spec(256, 256))[0].path == "cutlass"


def test_errors_are_jaxs():
    with pytest.raises(TypeError, match=r"contracting dimensions to have the same shape, got \(3,\) and \(2,\)"):
        jc.dot_general(np.ones((2, 3)), np.ones((2, 3)), (((1,), (0,)), ((), ())))
    with pytest.raises(TypeError, match="epilogue=3 is not allowed"):
        jc.einsum("i,i", np.ones(2), np.ones(2), epilogue=3)


def test_weak_types_stay_weak():
    assert jax.typeof(jc.einsum(",->", 2.0, 3.0)) == jax.typeof(jnp.einsum(",->", 2.0, 3.0))
