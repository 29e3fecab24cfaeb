"""Every shape, layout and config gives the exact product, and writes all of it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import BF16, F16, F32, assert_same, integers, random_config, wide

import jax_cutlass as jc

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("poisoned")]
gemm = functools.partial(jc.gemm, implementation="cutlass")


def check(rng, m, n, k, batch=(), dtype=BF16, trans_a=False, trans_b=False, with_c=False, **options):
    a = integers(rng, *batch, *((k, m) if trans_a else (m, k)), dtype=dtype)
    b = integers(rng, *batch, *((n, k) if trans_b else (k, n)), dtype=dtype)
    exact = wide(a.mT if trans_a else a) @ wide(b.mT if trans_b else b)
    operands = [a, b]
    if with_c:
        operands.append(integers(rng, *exact.shape, dtype=options.get("preferred_element_type") or dtype))
        exact, options = 0.5 * exact - 2 * wide(operands[2]), options | {"alpha": 0.5, "beta": -2.0}
    assert_same(jax.jit(functools.partial(gemm, trans_a=trans_a, trans_b=trans_b, **options))(*operands), exact)


@pytest.mark.parametrize("seed", range(96))
def test_random_shapes_layouts_and_configs(seed):
    rng = np.random.default_rng(seed)
    unit = rng.choice([1, 8])
    m, n, k = (int(rng.integers(1, limit // unit) * unit) for limit in (2500, 2500, 900))
    dtype = [BF16, F16][rng.integers(2)]
    config = random_config(rng)
    with_c = bool(rng.integers(2))
    options = {
        "batch": [(), (), (3,)][rng.integers(3)],
        "trans_a": bool(rng.integers(2)),
        "trans_b": bool(rng.integers(2)),
        "preferred_element_type": [None, None, F32, BF16][rng.integers(4)],
    }
    check(rng, m, n, k, dtype=dtype, with_c=with_c, config=config, **options)


@pytest.mark.parametrize("schedule", ["pingpong_128x192_c2x1", "cooperative_128x256_c2x1", "cooperative_192x96_c1x2"])
@pytest.mark.parametrize("k", [8, 136, 1096])
@pytest.mark.parametrize("with_c", [False, True])
def test_blocks_that_take_many_tiles(schedule, k, with_c):
    check(np.random.default_rng(0), 4200, 4104, k, with_c=with_c, config=f"hopper_{schedule}_m3")


@pytest.mark.parametrize(
    "m, k, n",
    [(7, 33, 17), (1, 1, 1), (129, 65, 257), (127, 63, 255), (300, 64, 50257), (1, 4096, 520), (520, 4096, 1),
     (64, 16384, 64), (200, 1, 200)],
)  # fmt: skip
@pytest.mark.parametrize("transposed", [False, True])
def test_ragged_edges(m, k, n, transposed):
    check(np.random.default_rng(0), m, n, k, trans_a=transposed, trans_b=transposed)


@pytest.mark.parametrize(
    "left, right",
    [((40,), (40,)), ((40,), (40, 24)), ((24, 40), (40,)), ((40,), (3, 40, 24)), ((3, 24, 40), (40,)),
     ((2, 3, 24, 40), (40, 16)), ((24, 40), (2, 3, 40, 16)), ((2, 1, 24, 40), (1, 3, 40, 16)),
     ((2, 1, 3, 9, 33), (4, 1, 33, 17)), ((2, 1, 2, 1, 2, 8, 8), (3, 1, 3, 2, 8, 8)), ((5, 1, 8), (5, 8, 1))],
)  # fmt: skip
def test_vectors_and_broadcast_batches_with_their_gradients(left, right):
    rng = np.random.default_rng(0)
    a, b = integers(rng, *left), integers(rng, *right)
    g = integers(rng, *(wide(a) @ wide(b)).shape)

    def with_gradients(product, a, b, g):
        result, pull_back = jax.vjp(product, a, b)
        return result, *pull_back(g)

    with jax.default_device(jax.devices("cpu")[0]):
        exact = with_gradients(jnp.matmul, wide(a), wide(b), wide(g))
    for result, wanted in zip(jax.jit(functools.partial(with_gradients, gemm))(a, b, g), exact):
        assert_same(result, wanted)


@pytest.mark.parametrize("shape", [(), (136,), (200, 1), (200, 136), (3, 1, 1), (3, 1, 136), (3, 200, 136)])
@pytest.mark.parametrize("dtype", [BF16, F32])
def test_c_broadcasts(shape, dtype):
    rng = np.random.default_rng(0)
    a, b, c = integers(rng, 3, 200, 72), integers(rng, 72, 136), integers(rng, *shape, dtype=dtype)
    assert_same(jax.jit(gemm)(a, b, c), wide(a) @ wide(b) + wide(c))


@pytest.mark.parametrize("batch", [65535, 65536, 65537])
def test_batches_beyond_a_grid_dimension(batch):
    check(np.random.default_rng(0), 4, 8, 8, batch=(batch,))


@pytest.mark.parametrize("n", [32768, 32769])
def test_more_than_two_to_the_31_elements(n):
    rng = np.random.default_rng(0)
    a, b = integers(rng, 65537, 16), integers(rng, 16, n)
    result = jax.jit(lambda a, b: gemm(a, b))(a, b)
    for rows in (slice(0, 2), slice(32767, 32770), slice(65533, None)):
        assert_same(result[rows], wide(a[rows]) @ wide(b))
    assert not jax.jit(lambda x: jnp.isnan(x).any())(result)


@pytest.mark.parametrize("left, right", [((0, 8), (8, 8)), ((8, 8), (8, 0)), ((0, 8, 8), (8, 8)), ((8, 0), (0, 8))])
def test_empty_extents(left, right):
    a, b = np.ones(left, BF16), np.ones(right, BF16)
    assert_same(gemm(a, b, 3.0), wide(a) @ wide(b) + 3)
