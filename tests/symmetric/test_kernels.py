"""Symmetric products on each tile, against NumPy. Whole numbers make the results exact."""

import ctypes
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from host import library
from support import BF16, F16, F32, assert_close, assert_same, compiled_kernels, integers, spec, wide, with_kernels

import jax_cutlass as jc
from jax_cutlass.backends.structs import EXTENTS
from jax_cutlass.plan import Gpu
from jax_cutlass.tuning import discovery
from jax_cutlass.variants.symmetric.variant import Symmetric, Triangular

pytestmark = pytest.mark.usefixtures("at_any_size")
CONFIGS = [
    "hopper_pingpong_128x128_c1x1_m3",
    "hopper_pingpong_64x64_c2x1_m2",
    "hopper_cooperative_256x128_c1x2_m2",
    "hopper_cooperative_256x128_c2x1_m1",
    "hopper_cooperative_192x192_c2x1_m8",
    "hopper_cooperative_128x128_c2x2_m2",
    "hopper_cooperative_64x64_c1x2_m5",
]
rng = np.random.default_rng(0)


def on_triangle(function, *args):
    results, (kernel,) = with_kernels(jc.fuse(function), *args)
    assert isinstance(kernel.fused.variant, Symmetric)
    return results


@pytest.mark.parametrize("config", CONFIGS)
def test_both_triangles_are_written(config, on_kernels):
    for side in (8, 584, 3080) if on_kernels else (328,):
        x = integers(rng, side, 136)
        assert_same(on_triangle(lambda x: jc.gemm(x, x, trans_b=True, config=config), x), wide(x) @ wide(x).T)


@pytest.mark.parametrize("config", CONFIGS[::2])
def test_an_epilogue_that_is_not_symmetric(config, on_kernels):
    def epilogue(sums, matrix, row, column):
        y = jnp.maximum(sums + matrix, row) - column
        return y, y.sum(-1), y.max(-2)

    def function(x, *arrays):
        options = {"epilogue": lambda y: epilogue(y, *arrays), "config": config, "preferred_element_type": F32}
        return jc.gemm(x, x, trans_a=True, **options)

    side = 1400 if on_kernels else 200
    x, arrays = (
        integers(rng, 2, 72, side),
        [integers(rng, *x, dtype=F32) for x in ((2, side, side), (side,), (side, 1))],
    )
    for found, wanted in zip(on_triangle(function, x, *arrays), epilogue(wide(x).mT @ wide(x), *arrays)):
        assert_same(found, wanted)


@pytest.mark.parametrize("dtype, result", [(F16, F16), (F32, F32), (jnp.int8, jnp.int32), (jnp.float8_e4m3fn, BF16)])
def test_other_dtypes_and_rows_that_are_not_aligned(dtype, result, on_kernels):
    x = integers(rng, 301, 100, dtype=dtype)
    assert_same(on_triangle(lambda x: jnp.matmul(x, x.T, preferred_element_type=result), x), wide(x) @ wide(x).T)


def test_a_sum_over_two_axes_with_a_state(on_kernels):
    x = integers(rng, 3, 264, 40, dtype=F32) / 8
    function = lambda x: jax.nn.logsumexp(jnp.einsum("aik,ajk->ij", x, x), -1)
    assert_close(on_triangle(function, x), function(jax.device_put(x, jax.devices("cpu")[0])), 1e-5)


def test_a_nan_reaches_its_row_and_its_column(on_kernels):
    x = integers(rng, 264, 64)
    x[130, 5] = np.nan
    assert_same(on_triangle(lambda x: x @ x.T, x), wide(x) @ wide(x).T)


def test_the_tuners_kernel_agrees_with_its_reference(on_kernels):
    function = jc.fuse(lambda x: jnp.einsum("bik,kbj->bij", x, x.transpose(2, 0, 1) * 2))
    (task,) = discovery.tasks(discovery.Function(function, [spec(2, 264, 72)]), Gpu.typical(90))
    arrays = next(task.probes())
    assert task.key.startswith("symmetric bfloat16 m=264 n=264 k=72 batch=2")
    assert_same(jax.jit(task.on_kernel(task.shortlist()[0])[0])(*arrays)[0], task.reference(*arrays)[0][0])


@pytest.mark.thorough
@pytest.mark.parametrize("config", CONFIGS[:5:2])
def test_no_registers_spill(config):
    function = jc.fuse(lambda x, c: jc.gemm(x, x, c, beta=0.5, trans_b=True, config=config))
    ((source, binary),) = compiled_kernels(function, spec(512, 512, dtype=F32), spec(512, 512, dtype=F32))
    assert source.name.endswith("_symmetric") and not binary.spilled_bytes


TILES = (64, 64), (128, 64), (64, 256)
WALKS = '#include "variants/symmetric/cuda/triangle.cuh"\n' + "".join(
    f"""extern "C" void walk{height}x{width}(const jc::Extents* extents, unsigned first, jc::Tile* tiles) {{
      for (int i = 0; i < extents->tiles; ++i)
        tiles[i] = jc::locate_in_triangle<true, {height}, {width}>(*extents, first + i);
    }}"""
    for height, width in TILES
)


def walk(tile, side, batch, band, count, first=0):
    extents, tiles = np.zeros(1, EXTENTS), np.zeros((count, 7), np.int32)
    extents["m"], extents["batch"], extents["raster_swizzle"], extents["tiles"] = side, batch, band, count
    getattr(ctypes.CDLL(library(WALKS)), "walk{}x{}".format(*tile))(extents.ctypes, first, tiles.ctypes)
    return list(map(tuple, tiles[:, :5].tolist()))


@pytest.mark.parametrize("seed", range(30))
def test_each_tile_of_the_lower_squares_is_visited_once(seed):
    rng, (height, width) = np.random.default_rng(seed), TILES[seed % 3]
    side, band, batch, square = (
        int(rng.integers(1, 2000)),
        rng.integers(1, 9),
        rng.integers(1, 3, 3),
        max(height, width),
    )
    config = jc.Config(schedule="pingpong", tile_m=height, tile_n=width)
    count, padded = Triangular(side, side, 64, int(batch.prod())).tiles(config), -(-side // square) * square
    every = itertools.product(*map(range, (padded // height, padded // width, *batch)))
    wanted = [x for x in every if x[0] * height // square >= x[1] * width // square]
    assert sorted(walk((height, width), side, batch, band, count)) == wanted


def test_the_last_tile_of_the_largest_triangle():
    assert walk((64, 64), 2**21, (1, 1, 1), 8, 1, 2**15 * (2**15 + 1) // 2 - 1) == [(2**15 - 1, 2**15 - 1, 0, 0, 0)]
