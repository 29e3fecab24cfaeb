"""What an epilogue closes over and returns. The numbers are small and whole, so results compare bit for bit."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import BF16, F16, F32, assert_same, integers, normal, on_cpu, plan_of, random_config, wide

import jax_cutlass as jc
from jax_cutlass.backends.hopper.limits import min_stages
from jax_cutlass.plan.geometry import geometry

pytestmark = pytest.mark.usefixtures("on_kernels")


def check(epilogue, a, b, *others, fused=True, **options):
    """`epilogue` takes the accumulators and then the other arrays."""

    def ours(a, b, *others):
        return jc.gemm(a, b, epilogue=lambda *acc: epilogue(*acc, *others), implementation="cutlass", **options)

    def plain(a, b, *others):
        sides = [wide_dot(a, w) for w in (b if isinstance(b, tuple) else [b])]
        if options.get("split"):
            (both,) = sides
            sides = jnp.split(both, 2, -1) if options["split"] == "halves" else (both[..., ::2], both[..., 1::2])
        return epilogue(*sides, *others)

    def wide_dot(a, w):
        return a.astype(F32) @ (w.mT if options.get("trans_b") else w).astype(F32)

    (operation,) = plan_of(ours, a, b, *others)
    assert operation.path == "cutlass" and bool(operation.unfused) != fused, operation
    results, exact = jax.jit(ours)(a, b, *others), on_cpu(plain, a, b, *others)
    assert jax.tree.structure(results) == jax.tree.structure(exact)
    for result, wanted in zip(jax.tree.leaves(results), jax.tree.leaves(exact)):
        assert_same(result, wanted)
    return operation


def roomy_config(rng, width=32):
    """One that leaves an epilogue of several matrices its shared memory."""
    while True:
        config = random_config(rng, width)
        shape = geometry(config)
        if not config.stages and min_stages(config, shape) == 2 and shape.stage_bytes <= 40960:
            return config


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.sampled
@pytest.mark.thorough
def test_closed_over_arrays_of_every_shape_and_dtype(seed):
    rng = np.random.default_rng(seed)
    unit = [16, 1][seed % 3 == 0]
    m, n, k = (int(rng.integers(2, limit // unit) * unit) for limit in (700, 700, 200))
    shapes = [(), (n,), (m, 1), (m, n), (2, 1, 1), (2, 1, n), (2, m, 1), (2, m, n)]
    dtypes = [BF16, F16, F32, bool, np.int8, np.int32]
    others = [integers(rng, *shapes[i], dtype=dtypes[rng.integers(6)]) for i in rng.permutation(8)[:3]]
    epilogue = lambda acc, x, y, z: jnp.where(z.astype(bool), acc * x, acc - y)
    check(epilogue, integers(rng, 2, m, k), integers(rng, k, n), *others, config=roomy_config(rng))


@pytest.mark.parametrize("seed", range(32))
@pytest.mark.thorough
def test_reductions(seed):
    rng = np.random.default_rng(seed)
    m, n, k = (int(rng.integers(2, limit)) for limit in (600, 600, 100))
    axes = [(0, 1), (2,), None, (1,), (1, 2), (0,), (0, 2)][seed % 7]
    others = [(0, 1), (2,), None][seed % 3]

    def epilogue(acc):
        # No value is 0 and the maximum is negative, so what lies beyond the edge must not count.
        reduced = [(acc + 1).sum(axes), (acc - 999).max(others, keepdims=True), jnp.min(acc + 999, axes)]
        return reduced + [acc] * (seed % 2)

    b = integers(rng, *[(), (2,)][seed % 5 == 0], k, n)
    check(epilogue, integers(rng, 2, m, k), b, config=roomy_config(rng))


@pytest.mark.parametrize("m, n", [(1, 72), (72, 1), (1, 1), (200, 136)])
@pytest.mark.thorough
def test_counts_tests_and_means(m, n):
    rng = np.random.default_rng(0)

    def epilogue(acc):
        whole = acc.astype(jnp.int8)
        return {"count": (acc > 0).sum(0), "any": (acc > 20).any(1), "all": (acc > -20).all(0), "most": whole.max()}

    check(epilogue, integers(rng, m, 16), integers(rng, 16, n))
    check(
        lambda acc: (acc.astype(BF16).max(1), acc.astype(jnp.uint32).min(0)), integers(rng, m, 16), integers(rng, 16, n)
    )


def test_a_nan_reaches_its_own_row_and_reductions_and_relu_keeps_it():
    rng = np.random.default_rng(0)
    a, b = integers(rng, 200, 72), integers(rng, 72, 24)
    a[77, 5] = np.nan
    epilogue = lambda acc: (jax.nn.relu(acc), acc.max(1), jnp.abs(acc).max(), acc.sum(1))
    exact = wide(a) @ wide(b)  # in NumPy, since XLA's maximum on the CPU can lose a NaN
    wanted = np.maximum(exact, 0), exact.max(1), np.abs(exact).max(), exact.sum(1)
    for result, each in zip(jc.gemm(a, b, epilogue=epilogue, implementation="cutlass"), wanted):
        assert_same(result, each)


@pytest.mark.thorough
def test_reductions_give_the_same_bits_each_time(on_kernels):
    rng = np.random.default_rng(0)
    size = 3000 if on_kernels else 200
    a, b = jnp.asarray(normal(rng, size, 64)), jnp.asarray(normal(rng, 64, size))
    epilogue = lambda acc: (acc.sum(0), acc.sum(1), acc.sum())
    run = jax.jit(functools.partial(jc.gemm, epilogue=epilogue, implementation="cutlass"))
    first = jax.device_get(run(a, b))
    np.testing.assert_allclose(first[0], (wide(a) @ wide(b)).sum(0), atol=1e-2)
    assert all(all(map(np.array_equal, run(a, b), first)) for _ in range(20))


@pytest.mark.parametrize("n", [160, 131])
def test_results_of_several_dtypes(n):
    rng = np.random.default_rng(0)
    epilogue = lambda acc: (acc, acc > 0, acc.astype(jnp.int8), acc.astype(jnp.int32), (-acc).astype(F16))
    check(epilogue, integers(rng, 200, 8), integers(rng, 8, n))


@pytest.mark.thorough
def test_transposed_inputs_and_results_and_masks_from_iota():
    rng = np.random.default_rng(0)
    a, b, r = integers(rng, 200, 72), integers(rng, 72, 136), integers(rng, 136, 200)
    check(lambda acc, r: (acc + r.T).T, a, b, r)
    check(lambda acc, r: (acc, acc.T * r, acc.T.sum(0)), a, b, r)
    check(jnp.tril, a, b)


@pytest.mark.parametrize("config", ["pingpong_128x128_c2x1", "cooperative_128x128_c1x1", "cooperative_192x128_c1x2"])
@pytest.mark.parametrize("long", [False, True])
def test_blocks_that_take_many_tiles(on_kernels, config, long):
    rng = np.random.default_rng(0)
    size = 3000 if on_kernels else 300

    def epilogue(acc, row, column, matrix):
        result = acc * row + column - matrix
        result = jnp.fmod(jnp.fmod(result, 37), 11) if long else result
        return result, result.sum(0), result.max(1)

    others = [integers(rng, *shape) for shape in ((size,), (size, 1), (size, size))]
    check(epilogue, integers(rng, size, 72), integers(rng, 72, size), *others, config=f"hopper_{config}_m3")


@pytest.mark.parametrize("seed", range(36))
@pytest.mark.thorough
def test_gated_products(on_kernels, seed):
    rng = np.random.default_rng(seed)
    split, trans_b = [None, "halves", "interleaved"][seed % 3], bool(seed // 3 % 2)
    unit = [8, 8, 1][seed // 6 % 3]
    m, n, k = (int(rng.integers(1, limit // unit) * unit) for limit in (3000 if on_kernels else 300, 1200, 200))
    batch = [(), (), (2,)][rng.integers(3)]
    shape = (*batch, k, n * (1 + bool(split)))
    weights = [integers(rng, *shape).mT.copy() if trans_b else integers(rng, *shape) for _ in range(2)]

    def epilogue(gate, up, row, matrix):
        result = jnp.maximum(gate + row, 0) * up - matrix
        return (result, gate.sum(-2), up.max(-1)) if seed % 4 == 0 else result

    b, others = weights[0] if split else tuple(weights), (integers(rng, n), integers(rng, m, n))
    config = roomy_config(rng, 64) if seed % 5 else None
    operation = check(epilogue, integers(rng, m, k), b, *others, split=split, trans_b=trans_b, config=config)
    assert unit == 1 or not operation.copies


@pytest.mark.parametrize(
    "epilogue, name",
    [
        (lambda acc: acc - acc.max(0, keepdims=True), "sub"),
        (lambda acc: (acc + 1).reshape(-1, 4) * 2, "reshape"),
        (lambda acc: jnp.cumsum(acc, 1), "cumsum"),
        (lambda acc: acc[:, :8] * acc[:, 8:16], "slice"),
        (lambda acc: acc + acc.T, "add"),
        (lambda acc: acc[None] * jnp.arange(3.0)[:, None, None], "mul"),
        (lambda acc: acc.astype(jnp.float8_e4m3fnuz), "convert_element_type"),
        (lambda acc: jnp.argmax(acc, 1), "argmax"),
    ],
)
def test_what_cannot_fuse_runs_after_the_kernel(epilogue, name):
    rng = np.random.default_rng(0)
    operation = check(epilogue, integers(rng, 72, 8), integers(rng, 8, 72), fused=False)
    assert operation.unfused[0].startswith(name)


@pytest.mark.thorough
def test_random_bits_come_from_xla():
    rng = np.random.default_rng(0)

    def dropout(acc, seed):
        return jnp.where(jax.random.bernoulli(jax.random.key(seed), 0.5, acc.shape), 2 * acc, 0)

    operation = check(dropout, integers(rng, 72, 8), integers(rng, 8, 80), 7, fused=False)
    assert [step.split()[0].rstrip(",") for step in operation.unfused] == ["random_bits"]
    assert "fused: mul select_n" in operation.details


@pytest.mark.thorough
def test_more_than_one_kernel_holds():
    rng = np.random.default_rng(0)
    a, b, matrices = integers(rng, 72, 8), integers(rng, 8, 80), [integers(rng, 72, 80) for _ in range(30)]
    check(lambda acc, *matrices: sum(matrices, acc), a, b, *matrices[:10])
    check(lambda acc, *matrices: sum(matrices, acc), a, b, *matrices, fused=False)
    check(lambda acc, *matrices: acc + sum(matrices), a, b, *matrices)
    check(lambda acc: [acc + i for i in range(20)], a, b, fused=False)
    check(lambda acc: functools.reduce(lambda x, _: 1 - x, range(1100), acc), a, b, fused=False)
