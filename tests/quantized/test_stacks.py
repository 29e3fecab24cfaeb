"""A layer of a stacked 4-bit weight gives the same result however it is taken from the stack."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from stacks import FORMATS, LOOPS, at, layer, scanned, stacked
from support import F32, assert_close, assert_same, normal, on_cpu

pytestmark = pytest.mark.usefixtures("sm90")
rng = np.random.default_rng(0)
ORDERS = {"nested": [0, 1, 2, 3] * 3, "reversed": [3, 2, 1, 0]}


def arguments(format="int4", width=256):
    weights = normal(rng, 4, width, width, scale=2 * width**-0.5)
    return normal(rng, 3, width), jax.jit(stacked, static_argnums=1)(weights, format)


def one_by_one(x, stack, order=range(4)):
    """Each layer is an argument of its own."""
    for index in order:
        x = jax.jit(layer)(x, at(stack, index))
    return x


@pytest.mark.parametrize(("loop", "format"), [*((x, "int4") for x in LOOPS), *(("scan", x) for x in [*FORMATS][1:])])
def test_each_loop(on_kernels, loop, format):
    x, stack = arguments(format)
    assert_close(
        jax.jit(LOOPS[loop])(x, stack), one_by_one(x, stack, ORDERS.get(loop, range(4))), 0.02 * (loop == "fuse")
    )


@pytest.mark.thorough
def test_a_stack_that_is_a_constant_or_is_made_in_the_program(on_kernels):
    x, stack = arguments()
    wanted = one_by_one(x, stack)
    assert_same(jax.jit(lambda x: scanned(x, stack, unroll=3))(x), wanted)
    narrowed = lambda wide: jax.tree.map(lambda each, like: each.astype(like.dtype), wide, stack)
    wide = jax.tree.map(lambda each: each.astype(F32), stack)
    assert_same(jax.jit(lambda x, wide: scanned(x, narrowed(wide)))(x, wide), wanted)


@pytest.mark.parametrize("width", [6, 7])
@pytest.mark.thorough
def test_other_uses_of_four_bit_arrays_keep_their_values(on_kernels, width):
    if on_kernels and width % 2:
        pytest.skip("XLA's GPU compiler cannot scan over layers that end inside a byte")

    def others(codes, index):
        carried, doubled = lax.scan(lambda carry, each: (each, carry.astype(jnp.int8) * 2), codes[0], codes)
        return [each.astype(F32) for each in (carried, doubled, codes[index], codes[1:3], codes[:, 1:], codes[::2])]

    codes, (x, stack) = rng.integers(-8, 8, (4, 3, width)).astype(jnp.int4), arguments()
    found, _ = jax.jit(lambda *args: (others(*args[:2]), scanned(*args[2:])))(codes, 2, x, stack)
    assert_close(found, on_cpu(others, codes, 2), 0)
