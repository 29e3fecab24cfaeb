"""The derivative of a gather by a permutation is a gather, and that of any other gather stays a scatter."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import BF16, F16, F32, assert_same, integers

import jax_cutlass as jc
from jax_cutlass.fusion.idioms import permutations

TOKENS, COPIES = 12, 4
COUNT = TOKENS * COPIES


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(permutations, "MIN_BYTES", 0)


def inverted(order):
    return jnp.zeros_like(order).at[order].set(jnp.arange(COUNT))


def repeated(x):
    return x.repeat(COPIES, 0)


GATHERS = {
    "a quotient": lambda x, order: x[order // COPIES],
    "a remainder": lambda x, order: x[order % TOKENS],
    "a table": lambda x, order: x[jnp.repeat(jnp.arange(TOKENS), COPIES)[order], :],
    "jnp.take": lambda x, order: jnp.take(x, (jnp.arange(COUNT) // COPIES)[order], axis=0),
    "the order": lambda x, order: repeated(x)[order],
    "a second sort": lambda x, order: repeated(x)[order.argsort()],
    "the inverse": lambda x, order: repeated(x)[inverted(order)],
    "negative indices": lambda x, order: repeated(x)[order - COUNT],
}
SCATTERS = {
    "indices that repeat": lambda x, order: repeated(x)[order // 2],
    "indices out of range": lambda x, order: jnp.take(x, order // 3, axis=0, mode="fill", fill_value=0),
    "clipped indices": lambda x, order: jnp.take(x, order, axis=0, mode="clip"),
    "a part of the order": lambda x, order: x[order[:24] // COPIES],
    "a function of the place": lambda x, order: repeated(x)[jnp.maximum(order, jnp.arange(COUNT))],
    "a function of the data": lambda x, order: repeated(x)[order + (order[0] > 99) - 1],
    "the order as a table": lambda x, order: repeated(x)[(order % 47)[order]],
    "sorted values": lambda x, order: repeated(x)[jnp.sort(order // 2)],
    "an inverse with gaps": lambda x, order: repeated(x)[inverted(order // 2)],
    "a sort of each row": lambda x, order: repeated(x)[order.reshape(4, -1).argsort().ravel()],
    "indices that wrap around": lambda x, order: repeated(x)[(order * 16).astype(jnp.uint8) // 16],
}


def loss(gather, x, experts, w):
    return jnp.sum(gather(x, experts.argsort())[:, :32] @ w * jnp.arange(len(gather(x, experts)))[:, None], dtype=F32)


def scatters_of_rows(gather, inside=True, dtype=F32):
    """Checks the gradient against plain JAX's, and returns how many scatters of floats compute it."""
    rng, function = np.random.default_rng(0), functools.partial(loss, gather)
    arrays = integers(rng, TOKENS, 32, dtype=dtype), rng.integers(0, 5, COUNT), np.eye(32, 8, dtype=dtype)
    fused = jax.jit(jax.grad(jc.fuse(function)) if inside else jc.fuse(jax.grad(function)))
    assert_same(fused(*arrays), jax.jit(jax.grad(function))(*arrays))
    return len(re.findall(r"\}\) : \(tensor<\d+x32x\w+>, tensor<\d+x1x\w+>, tensor", fused.lower(*arrays).as_text()))


@pytest.mark.parametrize("name", GATHERS)
def test_a_permutations_derivative_is_a_gather(name):
    assert scatters_of_rows(GATHERS[name]) == 0


@pytest.mark.gpu
def test_that_holds_on_the_gpu():
    assert scatters_of_rows(GATHERS["a table"], dtype=BF16) == 0


def test_that_holds_outside_grad_and_in_16_bits():
    assert scatters_of_rows(GATHERS["a quotient"], inside=False, dtype=BF16) == 0


@pytest.mark.parametrize("name", SCATTERS)
@pytest.mark.thorough
def test_other_indices_keep_their_scatter(name):
    assert scatters_of_rows(SCATTERS[name]) == 1


def added(start, rows, order_of=jnp.argsort):
    """Returns the start with two rows added to each of its own, with and without `fuse`."""

    def function(start, rows, experts):
        return start.at[order_of(experts) // 2].add(rows), jnp.ones((8, 8)) @ jnp.ones((8, 8))

    experts = np.random.default_rng(0).integers(0, 5, 2 * len(start))
    return (jax.jit(each)(start, rows, experts)[0] for each in (jc.fuse(function), function))


def test_an_order_whose_dtype_cannot_hold_its_count():
    rows = integers(np.random.default_rng(0), 128, 32, dtype=F32)
    assert_same(*added(jnp.zeros((64, 32)), rows, lambda x: jnp.argsort(x, dtype="int8")))


def test_terms_beyond_float16_may_cancel_the_start():
    fused, _ = added(jnp.full((4, 32), -60000, F16), jnp.full((8, 32), 40000, F16))
    assert (fused == 20000).all()


def test_a_weak_result_stays_weak():
    fused, plain = added(jnp.full((4, 32), 1.0), jnp.full((8, 32), 2.0))
    assert fused.weak_type and plain.weak_type and (fused == 5).all()


@pytest.mark.thorough
def test_a_table_of_symbolic_length_is_left_alone():
    def function(x, experts, table):
        return jnp.sum(x[jnp.take(jnp.arange(table.shape[0]) // COPIES, experts.argsort(), mode="clip")] @ x.T)

    table = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), F32)
    arrays = np.ones((TOKENS, 32), F32), np.arange(COUNT)
    exported = jax.export.export(jax.jit(jax.grad(jc.fuse(function))))(*arrays, table)
    assert_same(exported.call(*arrays, np.ones(40, F32)), jax.grad(function)(*arrays, np.ones(40, F32)))
