"""A training step needs no more memory under `fuse`."""

import deviceless
import jax
import jax.numpy as jnp
import pytest
from normed_blocks import LOSSES, batch_norm, chain
from support import spec

import jax_cutlass as jc

CASES = LOSSES | {
    "silu after a batch norm": chain(jax.nn.silu, batch_norm),
    "gelu after a concatenation": chain(jax.nn.gelu, lambda x: jnp.roll(x, 8, 1)),
}


@pytest.mark.parametrize("name", [pytest.param(x, marks=pytest.mark.thorough if "gelu" in x else ()) for x in CASES])
def test_an_activation_that_stays_with_xla_keeps_no_more_arrays(name):
    loss, arguments = CASES[name], ([spec(128, 128)] * 6, spec(2**19, 128))
    plain = deviceless.compiled(jax.grad(loss), *arguments)
    fused = deviceless.compiled(jax.grad(jc.fuse(loss, implementation="cutlass")), *arguments)
    assert len(deviceless.kernels(fused)) == 17
    assert deviceless.temporary_bytes(fused) <= 1.02 * deviceless.temporary_bytes(plain)


@pytest.mark.parametrize("rows", [(16384,), (16, 1024)], ids=["direct", "flattened"])
def test_a_relu_in_an_epilogue_keeps_no_mask_beside_its_result(rows):
    def loss(weights, x):
        for up, down in weights:
            x += jax.nn.relu(x.reshape(*rows, -1) @ up).reshape(16384, -1) @ down
        return jnp.square(x.astype("float32")).mean()

    arguments = [(spec(1024, 2048), spec(2048, 1024))] * 3, spec(16384, 1024)
    plain, fused = (deviceless.compiled(jax.grad(each), *arguments) for each in (loss, jc.fuse(loss)))
    assert deviceless.kernels(fused)
    assert deviceless.temporary_bytes(fused) <= 1.02 * deviceless.temporary_bytes(plain)


def scanned(head):
    """Returns the loss of a stack of wide layers under `scan` and remat, whose embedding is also its head."""

    def loss(params, tokens):
        table, *layers = params
        layer = jax.checkpoint(lambda x, w: (x + jax.nn.gelu(x @ w[0]) @ w[1], None))
        x, _ = jax.lax.scan(layer, table[tokens], layers)
        return jnp.square(head(x, table)).mean(dtype="float32")

    return loss


HEADS = {"rows": lambda x, table: x @ table.T, "columns": lambda x, table: table @ x.T}


@pytest.mark.parametrize("side", ["inside", "outside"])
@pytest.mark.parametrize("head", HEADS)
def test_the_logits_are_not_kept_through_the_backward_loop(head, side):
    arguments = (spec(16384, 512), spec(4, 512, 16384), spec(4, 16384, 512)), spec(16384, dtype="int32")
    loss = scanned(HEADS[head])
    step = jax.grad(jc.fuse(loss)) if side == "inside" else jc.fuse(jax.grad(loss))
    plain, fused = (deviceless.compiled(each, *arguments) for each in (jax.grad(loss), step))
    assert deviceless.temporary_bytes(fused) <= 1.02 * deviceless.temporary_bytes(plain)


def test_an_epilogue_reads_a_rounded_broadcast_from_its_source():
    def function(x, w, rows):
        return x @ w + jnp.broadcast_to(rows[:, None], (4096, 4096)).astype(x.dtype)

    fused = deviceless.compiled(jc.fuse(function), spec(4096, 1024), spec(1024, 4096), spec(4096, dtype="float32"))
    assert len(deviceless.kernels(fused)) == 1
    assert deviceless.temporary_bytes(fused) < 2**20


@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_writes_no_mask_for_each_head(is_causal):
    def loss(q, k, v, bias, mask):
        return jnp.sin(jax.nn.dot_product_attention(q, k, v, bias, mask, is_causal=is_causal)).sum()

    heads = [spec(4, 1024, count, 128) for count in (16, 4, 4)]
    arguments = *heads, spec(1, 16, 1024, 1024), spec(4, 1, 1, 1024, dtype="bool")
    fused = deviceless.compiled(jax.grad(jc.fuse(loss), range(4)), *arguments)
    made = {each.name: each for each in deviceless.instructions(fused)}
    read = (made[name] for kernel in deviceless.kernels(fused) for name in kernel.operands)
    masks = [each.elements for each in read if each.shape.startswith("pred")]
    assert masks and max(masks) <= 4 * 1024 * 1024
