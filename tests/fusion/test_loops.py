"""A loop of layers waits for a product that frees more memory than it takes, and for no other."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from forcing import SIDES, assert_right
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import F32, normal, spec

rng = np.random.default_rng(0)


def stack_with_a_head(head):
    def loss(table, weights, tokens):
        x, _ = lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), table[tokens], weights)
        return jnp.square(head(x, table)).mean(dtype=F32)

    return loss


def barriers_of_several(function, *args):
    """Counts the barriers that tie arrays together. One after a kernel holds a single array."""
    return len(re.findall(r"optimization_barrier %[\w#]+, ", jax.jit(function).lower(*args).as_text()))


HEADS = {"rows": lambda x, table: x @ table.T, "columns": lambda x, table: table @ x.T}


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("head", HEADS)
def test_the_backward_loop_waits_for_the_gradient_of_the_head(head, side, emulated, sm90):
    loss = stack_with_a_head(HEADS[head])
    args = normal(rng, 128, 32), normal(rng, 2, 32, 32, scale=0.1), rng.permutation(256) % 128
    assert barriers_of_several(SIDES[side](loss, 2), *args) == 1
    assert_right(SIDES[side](loss, 2), jax.value_and_grad(loss, (0, 1)), *args)


@pytest.mark.thorough
def test_a_loop_does_not_wait_for_a_product_that_frees_less_than_it_takes(emulated, sm90):
    step = SIDES["inside"](stack_with_a_head(HEADS["rows"]), 2)
    assert not barriers_of_several(step, spec(256, 64), spec(2, 64, 64), spec(16, dtype="int32"))


def test_a_loop_on_a_mesh_does_not_wait_for_the_sum_of_a_gradient(emulated, sm90):
    rows = NamedSharding(Mesh(np.array(jax.devices("cpu")[:2]), ("data",)), P("data"))
    tokens = jax.ShapeDtypeStruct((256,), "int32", sharding=rows)
    step = SIDES["inside"](stack_with_a_head(HEADS["rows"]), 2)
    assert not barriers_of_several(step, spec(128, 32), spec(2, 32, 32), tokens)
