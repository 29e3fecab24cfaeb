"""XLA's GPU compiler copies nothing for the products of a shared input, forward or backward."""

import deviceless
import jax
import jax.numpy as jnp
import pytest
from support import spec

import jax_cutlass as jc

ROWS, WIDTH = 8192, 1024
SHAPES = [spec(WIDTH, n) for n in (2048, 1024, 1024)], spec(ROWS, WIDTH)


def both_passes(weights, x):
    projected, pull = jax.vjp(lambda weights, x: [x @ w for w in weights], weights, x)
    return pull(jax.lax.optimization_barrier(projected))


def test_three_launches_run_nine_products_in_no_more_memory():
    plain, fused = (deviceless.compiled(x, *SHAPES) for x in (both_passes, jc.fuse(both_passes)))
    names = [each.attributes for each in deviceless.kernels(fused)]
    assert [sum(word in name for name in names) for word in ("_members", "_summed", "")] == [2, 1, 3]
    assert deviceless.copies(plain, WIDTH**2) and not deviceless.copies(fused, WIDTH**2)
    assert deviceless.temporary_bytes(fused) <= deviceless.temporary_bytes(plain)


def test_a_sharded_program_has_no_more_collectives():
    mesh = deviceless.mesh(data=2, tensor=2)
    placed = lambda x, *axes: x.update(sharding=jax.NamedSharding(mesh, jax.P(*axes)))
    shapes = [placed(w, None, "tensor") for w in SHAPES[0]], placed(SHAPES[1], "data")
    plain, fused = (deviceless.compiled(x, *shapes) for x in (both_passes, jc.fuse(both_passes)))
    assert deviceless.collectives(fused) <= deviceless.collectives(plain)


def with_maxima(xs, weights):
    operands = list(map(jnp.sin, xs))
    return sum(map(jnp.matmul, operands, weights)), [each.max() for each in operands]


WEIGHTS = [spec(2048, 1024)] * 4
WRITTEN = {
    "masked weights": (lambda x, ws: [x @ (w * (w > 0)) for w in ws], spec(256, 16384), [spec(16384, 4096)] * 3),
    "parts": (lambda x, ws: sum(map(jnp.matmul, jnp.split(x, 4, 1), ws)), spec(16384, 8192), WEIGHTS),
    "another reader": (with_maxima, [spec(16384, 2048)] * 4, WEIGHTS),
}


@pytest.mark.parametrize("name", WRITTEN)
def test_operands_that_xla_writes_in_turn_are_not_held_together(name):
    function, *shapes = WRITTEN[name]
    plain, fused = (deviceless.compiled(x, *shapes) for x in (function, jc.fuse(function)))
    assert deviceless.temporary_bytes(fused) <= 1.02 * deviceless.temporary_bytes(plain)
