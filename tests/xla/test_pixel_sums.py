"""XLA's GPU compiler is left one pass in each direction for a norm between convolutions."""

import functools

import bottlenecks
import deviceless
import jax
import jax.numpy as jnp
import pytest
from flax import linen
from support import BF16, F32, spec

import jax_cutlass as jc
from jax_cutlass.fusion import prologues

pytestmark = pytest.mark.thorough
IMAGES, FILTER = spec(16, 64, 64, 128), spec(3, 3, 128, 128)
SHAPES = (FILTER, spec(128, dtype=F32), spec(128, dtype=F32), FILTER), IMAGES
NORMS = {"batch": linen.BatchNorm(False, dtype=BF16), "group": linen.GroupNorm(dtype=BF16)}


def loss(norm, params, x):
    first, scale, bias, second = params
    conv = lambda x, w: linen.Conv(128, (3, 3), use_bias=False).apply({"params": {"kernel": w}}, x)
    variables = {"params": {"scale": scale, "bias": bias}, "batch_stats": {"mean": bias, "var": scale}}
    y, averages = norm.apply(variables, conv(x, first), mutable="batch_stats")
    return jnp.sum(jnp.square(conv(jax.nn.relu(y), second).astype(F32))), averages


def gradient(name, wrap, shapes=SHAPES):
    return deviceless.compiled(jax.grad(wrap(functools.partial(loss, NORMS[name])), has_aux=True), *shapes)


def passes(program):
    """Returns how many of XLA's own kernels read or write an array of the norm's size."""
    everything = deviceless.instructions(program)
    main = {x.name: x for x in everything if x.computation == everything[-1].computation}
    fusions = (x for x in main.values() if x.opcode == "fusion")
    return sum(any(y.elements == IMAGES.size for y in (x, *map(main.get, x.operands))) for x in fusions)


@pytest.mark.parametrize("name", NORMS)
def test_two_passes_are_left_in_no_more_memory_than_xlas(name):
    fused = gradient(name, jc.fuse)
    assert passes(fused) == 2
    assert deviceless.temporary_bytes(fused) <= deviceless.temporary_bytes(gradient(name, lambda x: x))


def test_a_sharded_batch_has_the_collectives_of_plain_jax():
    mesh = deviceless.mesh(data=2)
    placed = lambda x, *axes: x.update(sharding=jax.NamedSharding(mesh, jax.P(*axes)))
    shapes = jax.tree.map(placed, SHAPES[0]), placed(IMAGES, "data")
    fused, plain = (deviceless.collectives(gradient("batch", wrap, shapes)) for wrap in (jc.fuse, lambda x: x))
    assert fused and fused == plain


def test_an_image_that_pointwise_convolutions_compute_takes_no_memory(monkeypatch):
    shapes = bottlenecks.shapes(bottlenecks.LARGE, 64, 256)
    needed = lambda: deviceless.temporary_bytes(deviceless.compiled(jax.grad(jc.fuse(bottlenecks.loss_of())), *shapes))
    with_prologues = needed()
    monkeypatch.setattr(prologues, "MIN_BYTES", 2**40)
    assert needed() - with_prologues >= 0.9 * 2 * shapes[1].size


def test_the_parts_of_a_skip_connection_are_joined_once():
    def joined(params, x):
        stem, first, scale, bias, second = params
        low = bottlenecks.conv(x, stem, (2, 2))
        both = jnp.concatenate([low.repeat(2, 1).repeat(2, 2), bottlenecks.conv(x, stem)], -1)
        y = bottlenecks.conv(jax.nn.silu(bottlenecks.group_norm(both, scale, bias)), first)
        return jnp.sum(jnp.square((y + bottlenecks.conv(both, second)).astype(F32)))

    params = FILTER, spec(3, 3, 256, 128), spec(256), spec(256), spec(1, 1, 256, 128)
    program = deviceless.compiled(jax.grad(jc.fuse(joined)), params, IMAGES)
    assert [x.elements for x in deviceless.instructions(program, "concatenate")].count(2 * IMAGES.size) == 1


def test_a_stems_padded_image_is_not_kept_for_its_filters_gradient():
    def stem(w, x):
        return jnp.sum(jnp.sin(bottlenecks.conv(x, w).astype(F32)))

    program = deviceless.compiled(jax.grad(jc.fuse(stem)), spec(3, 3, 3, 128), spec(16, 128, 128, 3))
    main = [x for x in deviceless.instructions(program) if "main" in x.computation]
    padded = [i for i, x in enumerate(main) if x.opcode == "fusion" and x.elements == 16 * 128 * 128 * 8]
    assert len(padded) == 2 and any(x.is_kernel for x in main[padded[0] : padded[1]])
