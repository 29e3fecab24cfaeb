"""`fuse` finds the products whose sums are symmetric, and no others."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from shards import mesh_of
from support import BF16, F32, assert_close, assert_same, integers, normal, on_cpu, plan_of, spec, with_kernels

import jax_cutlass as jc

SIDE = 136  # So any tile that the heuristic chooses leaves a square to be mirrored.
EYE = lambda: jnp.eye(SIDE)


def gram(x):
    return x @ x.T


def squared(a):
    return a @ a


# Each has its count of symmetric products. `x` and `y` are square, and `v` is a vector.
FORMS = {
    "of columns": (lambda x, y, v: x.T @ x, 1),
    "batched": (lambda x, y, v: jax.vmap(gram)(jnp.stack([x, y])), 1),
    "scaled": (lambda x, y, v: (-x / 2) @ (x.T * v[0]), 1),
    "with weighted terms": (lambda x, y, v: (x * v) @ x.T, 1),
    "converted on both sides": (lambda x, y, v: x.astype(BF16) @ x.T.astype(BF16), 1),
    "the square of one": (lambda x, y, v: squared(gram(x)), 2),
    "a scaled square": (lambda x, y, v: v[0] * gram(x) @ gram(x), 2),
    "with a diagonal": (lambda x, y, v: squared(jax.nn.relu(gram(x) - 3 * EYE())), 2),
    "scaled on both sides": (lambda x, y, v: squared(gram(x) * v * v[:, None]), 2),
    "a sum with its transpose": (lambda x, y, v: squared(x + x.T), 1),
    "a mask of that": (lambda x, y, v: squared(((x + x.T) * (v * v[:, None]) > 9).astype(F32)), 1),
    "a mask that roundings could tip": (lambda x, y, v: squared(((x + x.T) * v * v[:, None] > 9).astype(F32)), 0),
    "two matrices": (lambda x, y, v: x @ y.T, 0),
    "a plain square": (lambda x, y, v: squared(x), 0),
    "with weighted rows": (lambda x, y, v: (x * v[:, None]) @ x.T, 0),
    "rounded on one side": (lambda x, y, v: (x * 259).astype(BF16).astype(F32) @ (x * 259).T / 2**16, 0),
    "reversed": (lambda x, y, v: x[::-1] @ x.T, 0),
    "two symmetric matrices": (lambda x, y, v: gram(x) @ gram(y), 2),
    "with a bias": (lambda x, y, v: squared(gram(x) + v), 1),
    "a triangle": (lambda x, y, v: squared(jnp.tril(gram(x))), 1),
    "a shifted diagonal": (lambda x, y, v: squared(gram(x) + jnp.eye(SIDE, k=1)), 1),
    "a difference times a sum": (lambda x, y, v: (x - x.T) @ (x + x.T), 0),
    "a quotient": (lambda x, y, v: squared(gram(x) / 2**v), 1),
    "over the batch": (lambda x, y, v: jnp.einsum("aik,bjk->abij", jnp.stack([x, y]), jnp.stack([x, y])), 0),
}


def triangles(operations):
    return sum("symmetric" in " ".join(each.details) for each in operations)


@pytest.mark.parametrize("name", FORMS)
def test_forms(name, at_any_size, emulated):
    function, count = FORMS[name]
    rng = np.random.default_rng(0)
    arrays = *np.sign(integers(rng, 2, SIDE, SIDE, dtype=F32)), integers(rng, SIDE, dtype=F32) + 4
    found, kernels = with_kernels(jc.fuse(function), *arrays)
    assert triangles(plan_of(jc.fuse(function), *arrays)) == count
    assert any(kernel.key.startswith("symmetric") for kernel in kernels) == bool(count)
    assert_close(found, on_cpu(function, *arrays), 1e-6)


def newton_schulz(x, coefficients=(3.4445, -4.775, 2.0315)):
    def step(_, x):
        a = x @ x.T.conj()
        return coefficients[0] * x + (coefficients[1] * a + coefficients[2] * a @ a) @ x

    return lax.fori_loop(0, 3, step, x / jnp.linalg.norm(x))


@pytest.mark.thorough
def test_a_newton_schulz_iteration(at_any_size, on_kernels):
    x = normal(np.random.default_rng(0), 2, 264, 520, dtype=F32)
    found, kernels = with_kernels(jc.fuse(jax.vmap(newton_schulz)), x)
    assert [kernel.key.startswith("symmetric") for kernel in kernels] == [True, True, False]
    assert_close(found, on_cpu(jax.vmap(newton_schulz), x), 3e-3 if on_kernels else 1e-5)


@pytest.mark.parametrize("inside", [True, False])
def test_derivatives_are_those_of_the_whole_product(inside, at_any_size, emulated):
    rng = np.random.default_rng(0)
    x, weights = integers(rng, SIDE, 40, dtype=F32), integers(rng, SIDE, SIDE, dtype=F32)
    loss = lambda x: (jax.nn.relu(gram(x) - 0.5) * weights).sum()
    found, kernels = with_kernels(jax.grad(jc.fuse(loss)) if inside else jc.fuse(jax.grad(loss)), x)
    assert sum(kernel.key.startswith("symmetric") for kernel in kernels) == 1
    assert_same(found, on_cpu(jax.grad(loss), x))


def test_large_products_gain_and_copy_nothing():
    operations = plan_of(jc.fuse(newton_schulz), spec(4096, 14336, dtype=F32))
    assert triangles(operations) == 2 and not any(each.copies for each in operations)


@pytest.mark.parametrize(
    "shape, dtype, options",
    [
        ((512, 2**17), BF16, {}),
        ((128, 512), BF16, {}),
        ((4096, 4096), F32, {"precision": "highest"}),
        ((4096, 4096), jnp.complex64, {}),
    ],
)
def test_those_that_would_not_gain_or_have_no_such_kernel_stay_whole(shape, dtype, options):
    assert not triangles(plan_of(jc.fuse(lambda x: jnp.matmul(x, x.T, **options)), spec(*shape, dtype=dtype)))


def test_batch_invariance_and_other_gpus_keep_the_whole_product(monkeypatch):
    assert not triangles(jc.explain(jc.fuse(gram), spec(4096, 4096), arch="sm80").operations)
    monkeypatch.setenv("JAX_CUTLASS_BATCH_INVARIANT", "1")
    assert not triangles(plan_of(jc.fuse(gram), spec(4096, 4096)))


def test_a_mesh_divides_the_whole_product_and_a_shard_map_has_triangles(at_any_size, launched):
    mesh, x = mesh_of(jax.sharding.AxisType.Auto), integers(np.random.default_rng(0), 8, SIDE, 64, dtype=F32)
    function, rows = jc.fuse(lambda x: jax.nn.relu(x @ x.mT)), jax.P(("data", "model"))
    for each, name in (
        (function, "Problem"),
        (jax.shard_map(function, mesh=mesh, in_specs=rows, out_specs=rows), "Triangular"),
    ):
        assert_same(jax.jit(each)(jax.device_put(x, jax.NamedSharding(mesh, rows))), np.maximum(x @ x.mT, 0))
        assert type(launched[-1]).__name__ == name
