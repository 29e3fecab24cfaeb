"""Programs that store a kernel's result in a slice and also read it, for which XLA would run the kernel twice."""

import functools

import deviceless
import jax
import jax.numpy as jnp
import pytest
from jax import lax
from support import spec

import jax_cutlass as jc

SHAPES = spec(256, 256), spec(4, 256, 256)
gemm = functools.partial(jc.gemm, implementation="cutlass")
fuse = functools.partial(jc.fuse, implementation="cutlass")


def scanned(layer):
    return lambda x, weights: lax.scan(layer, x, weights)


def with_sine(y):
    return jnp.sin(y), y


def with_two_results(x, w):
    results = gemm(x, w, epilogue=lambda acc: (acc, acc * 2))
    return results[0], results


def in_a_loop(x, weights):
    def step(index, state):
        y = gemm(state[0], weights[index])
        return jnp.sin(y), lax.dynamic_update_index_in_dim(state[1], y, index, 0)

    return lax.fori_loop(0, 4, step, (x, weights * 2))


def with_no_loop(x, weights):
    y = gemm(x, x)
    return jnp.sin(y), lax.dynamic_update_index_in_dim(weights * 2, y, 1, 0)


PROGRAMS = {
    "read": scanned(lambda x, w: with_sine(gemm(x, w))),
    "carried": scanned(lambda x, w: (gemm(x, w),) * 2),
    "stacked twice": scanned(lambda x, w: (x, (y := gemm(x, w), y.reshape(2, 128, 256)))),
    "across calls": scanned(lambda x, w: jax.jit(with_sine)(jax.jit(gemm)(x, w))),
    "read in its region": scanned(fuse(lambda x, w: (jnp.sort(y := x @ w), y))),
    "one of two results": scanned(with_two_results),
    "grouped": scanned(lambda x, w: with_sine(jc.grouped_gemm([(x, w)], implementation="cutlass")[0])),
    "in a loop": in_a_loop,
    "with no loop": with_no_loop,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_kernel_whose_result_is_stored_and_read_runs_once(name):
    assert len(deviceless.kernels(deviceless.compiled(PROGRAMS[name], *SHAPES))) == 1


IDLE = {
    "times one": lambda y: 1.0 * y,
    "over one": lambda y: y / 1,
    "plus zeros": lambda y: y + jnp.zeros_like(y),
    "padded by nothing": lambda y: jnp.pad(y, 0),
    "sliced whole": lambda y: lax.dynamic_slice(y, (0, 0), y.shape),
}


@pytest.mark.parametrize("name", IDLE)
def test_a_kernel_runs_once_if_its_result_is_stored_through_a_step_that_xla_drops(name):
    program = scanned(lambda x, w: (jnp.sin(y := gemm(x, w)), IDLE[name](y)))
    assert len(deviceless.kernels(deviceless.compiled(program, *SHAPES))) == 1


@pytest.mark.parametrize("side", ["inside", "outside"])
def test_training_under_scan_runs_each_product_once(side):
    def loss(weights, x):
        def layer(x, w):
            return x + (jax.nn.silu(x @ w[0]) * (x @ w[1])) @ w[2], None

        return lax.scan(layer, x, weights)[0].astype(jnp.float32).sum()

    step = jax.grad(fuse(loss)) if side == "inside" else fuse(jax.grad(loss))
    shapes = (SHAPES[1],) * 3, SHAPES[0]
    launches = deviceless.lowered(step, *shapes).as_text(dialect="hlo").count("jax_cutlass_launch")
    assert len(deviceless.kernels(deviceless.compiled(step, *shapes))) == launches


@deviceless.passes_slices_in_place
def test_a_result_that_is_only_stored_is_written_in_place_beside_one_that_is_read():
    program = deviceless.compiled(PROGRAMS["one of two results"], *SHAPES)
    (kernel,) = deviceless.kernels(program)
    assert [each.opcode for each in deviceless.beside(program, kernel)].count("dynamic-update-slice") == 1
