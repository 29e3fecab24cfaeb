"""XLA gets a product that has no kernel as plain JAX would give it, so that it makes no other transposes."""

import math
import re

import jax
import jax.numpy as jnp
import pytest
from support import lower_for_cuda, spec

import jax_cutlass as jc
from jax_cutlass.primitives import gain

# The weight comes first in the dots of the last two, and a kernel would want it second.
FUNCTIONS = {
    "attention": lambda x, w, v: jnp.einsum("btkh,bskh->bkts", x, w),
    "a gate of two weights": lambda x, w, v: (
        jnp.tanh(jnp.einsum("bskh,btkh->bkst", w, x)) * jnp.einsum("bskh,btkh->bkst", v, x)
    ),
    "a gate of one weight": lambda x, w, v: jnp.multiply(
        *jnp.split(jnp.einsum("sh,th->st", w[0, :, 0], x[0, :, 0]), 2)
    ),
}
SIDES = {
    "forward": (lambda f: f, jc.fuse),
    "inside": (lambda f: jax.grad(f, (0, 1, 2)), lambda f: jax.grad(jc.fuse(f), (0, 1, 2))),
    "outside": (lambda f: jax.grad(f, (0, 1, 2)), lambda f: jc.fuse(jax.grad(f, (0, 1, 2)))),
}


def left_operands(function):
    """Returns the count of elements in the left operand of each dot. No two kinds of array have the same count."""
    text = lower_for_cuda(function, spec(2, 24, 4, 16), *[spec(2, 40, 4, 16)] * 2).as_text()
    shapes = re.findall(r"stablehlo.dot_general.*\(tensor<([\dx]+)xbf16>", text)
    return sorted(math.prod(map(int, each.split("x"))) for each in shapes)


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_its_operands_are_in_the_order_of_plain_jax(name, side, sm90, monkeypatch):
    monkeypatch.setattr(gain, "LEAST_GAIN", 1e9)
    loss = lambda *args: jnp.sin(FUNCTIONS[name](*args)).astype("float32").sum()
    plain, fused = (left_operands(transform(loss)) for transform in SIDES[side])
    assert plain and fused == plain
