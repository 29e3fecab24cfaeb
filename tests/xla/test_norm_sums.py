"""XLA's GPU compiler is left one pass for a norm of a training step."""

import functools

import deviceless
import jax
import jax.numpy as jnp
import pytest
from flax import linen
from support import BF16, F32, spec

import jax_cutlass as jc

pytestmark = pytest.mark.thorough
ROWS, WIDTH, HIDDEN = 8192, 1024, 2048
SHAPES = (spec(HIDDEN, WIDTH), spec(WIDTH), spec(WIDTH, HIDDEN)), spec(ROWS, HIDDEN), spec(ROWS, WIDTH)
RMS_NORM = linen.RMSNorm(dtype=BF16)


def loss(params, x, residual, norm=RMS_NORM):
    down, scale, up = params
    h = residual + x @ down
    y = norm.apply({"params": {"scale": scale}}, h)
    return jnp.sum(jnp.sin((jax.nn.gelu(y @ up) @ down).astype(F32)))


def passes(program):
    """Returns how many of XLA's own kernels read or write an array of the norm's size."""
    everything = deviceless.instructions(program)
    main = {x.name: x for x in everything if x.computation == everything[-1].computation}
    fusions = (x for x in main.values() if x.opcode == "fusion" and "gemm" not in x.name)
    return sum(any(y.elements == ROWS * WIDTH for y in (x, *map(main.get, x.operands))) for x in fusions)


def traffic(program):
    """Returns the bytes for each element of the norm that XLA's own kernels read and write, in arrays of its size."""
    everything = deviceless.instructions(program)
    main = {x.name: x for x in everything if x.computation == everything[-1].computation}
    fusions = (x for x in main.values() if x.opcode == "fusion" and "gemm" not in x.name)
    arrays = (y for x in fusions for y in (x, *map(main.get, x.operands)) if y.elements == ROWS * WIDTH)
    return sum(4 if x.shape.startswith("f32") else 2 for x in arrays)


def test_a_variance_leaves_less_traffic_in_no_more_memory_than_xlas(monkeypatch):
    function = functools.partial(loss, norm=linen.LayerNorm(dtype=BF16, use_bias=False, use_fast_variance=False))
    gradient = lambda wrap: deviceless.compiled(jax.grad(wrap(function), (0, 1, 2)), *SHAPES)
    fused = gradient(jc.fuse)
    assert deviceless.temporary_bytes(fused) <= deviceless.temporary_bytes(gradient(lambda x: x))
    monkeypatch.setattr("jax_cutlass.fusion.idioms.norms._MIN_TERMS", 2**31)
    assert traffic(fused) < traffic(gradient(jc.fuse))


def test_a_pass_is_saved_in_no_more_memory_than_xlas(monkeypatch):
    gradient = lambda wrap: deviceless.compiled(jax.grad(wrap(loss), (0, 1, 2)), *SHAPES)
    fused = gradient(jc.fuse)
    assert deviceless.temporary_bytes(fused) <= deviceless.temporary_bytes(gradient(lambda x: x))
    monkeypatch.setattr("jax_cutlass.fusion.idioms.norms._MIN_TERMS", 2**31)
    assert passes(fused) == passes(gradient(jc.fuse)) - 1


@pytest.mark.parametrize("axes", [("data", None), (None, "data")], ids=["rows", "width"])
def test_a_sharded_norm_has_no_more_collectives(axes, monkeypatch):
    mesh = deviceless.mesh(data=2)
    placed = lambda x, *axes: x.update(sharding=jax.NamedSharding(mesh, jax.P(*axes)))
    shapes = jax.tree.map(placed, SHAPES[0]), placed(SHAPES[1], axes[0]), placed(SHAPES[2], *axes)
    collectives = lambda: deviceless.collectives(deviceless.compiled(jax.grad(jc.fuse(loss), (0, 1, 2)), *shapes))
    found = collectives()
    monkeypatch.setattr("jax_cutlass.fusion.idioms.norms._MIN_TERMS", 2**31)
    assert found and found == collectives()
