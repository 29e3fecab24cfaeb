"""What XLA does around the loss's kernels: its passes over the logits, its memory and its communication."""

import deviceless
import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from losses import plain
from support import spec

import jax_cutlass as jc

TOKENS, WIDTH = 8192, 256
_NO_WORK = ("parameter", "tuple", "get-tuple-element", "bitcast", "conditional", "while", "scatter")


def step(function, **options):
    def loss(x, w, bias, labels):
        return function(x, w, labels, bias=bias, **options).mean()

    return jax.value_and_grad(loss, (0, 1, 2))


def shapes(vocabulary, tokens=TOKENS):
    return spec(8, tokens // 8, WIDTH), spec(WIDTH, vocabulary), spec(vocabulary), spec(8, tokens // 8, dtype=jnp.int32)


def passes(program, elements):
    """Returns XLA's own instructions that make so many elements. A scatter only writes single entries in place."""
    large = (x for x in deviceless.instructions(program) if x.elements >= elements and not x.is_kernel)
    return [x for x in large if x.opcode not in _NO_WORK and not (x.opcode == "fusion" and "scatter" in x.name)]


def exchanged(program):
    starts = [name + "-start" for name in deviceless.COLLECTIVES]
    return sum(each.elements for each in deviceless.instructions(program, *deviceless.COLLECTIVES, *starts))


def test_only_kernels_touch_the_logits():
    program = deviceless.compiled(step(jc.linear_cross_entropy, epilogue=jnp.tanh, z_loss=1e-4), *shapes(50257))
    assert not passes(program, TOKENS * 50257 // 2)
    assert deviceless.temporary_bytes(program) < 1.15 * 2 * TOKENS * 50257


def test_results_that_overwrite_equal_operands_have_buffers_of_their_own(poisoned):
    """The poison gives each of the sums an equal operand to overwrite, and the sequences are slices."""
    x, w, _, labels = shapes(1024)
    mapped = lambda x, w, labels: jax.lax.map(lambda own: jc.linear_cross_entropy(own[0], w, own[1]), (x, labels))
    program = deviceless.compiled(mapped, x, w, labels)
    sliced = [kernel for kernel in deviceless.kernels(program) if deviceless.beside(program, kernel)]
    assert any(kernel.shape.count("f32") > 1 for kernel in sliced)
    assert all(len(set(kernel.operands)) == len(kernel.operands) for kernel in sliced)


def test_without_a_derivative_no_logits_are_written():
    x, w, _, labels = shapes(65536)
    assert deviceless.temporary_bytes(deviceless.compiled(jc.linear_cross_entropy, x, w, labels)) < TOKENS * 65536 / 16


def test_the_logits_never_take_over_4_gib():
    program = deviceless.compiled(step(jc.linear_cross_entropy), *shapes(131072, 65536))
    assert 4 * 2**30 < deviceless.temporary_bytes(program) < 4.5 * 2**30  # The rest holds sums and gradients.


@pytest.mark.parametrize(("tokens", "words"), [("gpus", None), (None, "gpus")], ids=["tokens", "vocabulary"])
def test_shards_exchange_no_more_than_in_plain_jax(tokens, words):
    mesh = deviceless.mesh(gpus=8)
    placed = [NamedSharding(mesh, each) for each in (P(tokens), P(None, words), P(words), P(tokens))]
    args = [each.update(sharding=where) for each, where in zip(shapes(65536), placed)]
    with jax.set_mesh(mesh):
        ours, theirs = (
            deviceless.compiled(step(each), *args, out_shardings=(P(), tuple(placed[:3])))
            for each in (jc.linear_cross_entropy, plain)
        )
    assert not passes(ours, TOKENS * 65536 // 16)
    assert deviceless.temporary_bytes(ours) < 1.5 * 2 * TOKENS * 65536 / 8
    assert deviceless.collectives(ours).keys() <= deviceless.collectives(theirs).keys()
    assert exchanged(ours) <= (1 + 8 / WIDTH) * exchanged(theirs) + 1  # The bias's gradient is padded to 8 features.
