"""What XLA's GPU compiler makes of a block whose attention `fuse` has recognised."""

import deviceless
import flax.linen as nn
import jax
import jax.numpy as jnp
from support import F32, spec

import jax_cutlass as jc

BATCH, LENGTH, WIDTH = 2, 4096, 512


def loss(x, weights, segments):
    heads = [jnp.einsum("btd,dhk->bhtk", x, w) for w in weights[:3]]
    query, key, value = heads[0], *(jnp.repeat(each, 4, axis=1) for each in heads[1:])
    mask = nn.combine_masks(nn.make_causal_mask(segments), nn.make_attention_mask(segments, segments, jnp.equal))
    attended = jax.nn.softmax(jnp.where(mask, query @ key.mT / 8, -1e30)) @ value
    return jnp.square(attended.transpose(0, 2, 1, 3).reshape(x.shape) @ weights[3]).astype(F32).sum()


def test_no_mask_is_written_and_no_head_is_transposed_or_repeated(sm90):
    weights = [spec(WIDTH, 8, 64), spec(WIDTH, 2, 64), spec(WIDTH, 2, 64), spec(WIDTH, WIDTH)]
    shapes = spec(BATCH, LENGTH, WIDTH), weights, spec(BATCH, LENGTH, dtype=jnp.int32)
    plain, fused = (deviceless.compiled(jax.grad(each, (0, 1)), *shapes) for each in (loss, jc.fuse(loss)))
    forward, _ = (each for each in deviceless.kernels(fused) if "jax_cutlass_attention" in each.attributes)
    assert f"bf16[{BATCH},{LENGTH},2,4,64]" in forward.shape  # The kernel has two key heads, with four queries each.
    keys = BATCH * LENGTH * 2 * 64
    assert any(each.elements >= keys for each in deviceless.instructions(plain, "transpose"))
    assert not any(each.elements >= keys for each in deviceless.instructions(fused, "transpose"))
    assert deviceless.temporary_bytes(fused) < deviceless.temporary_bytes(plain) / 10
    for program in (plain, fused):
        written = deviceless.instructions(program, "fusion")
        assert any(f"{LENGTH},{LENGTH}]" in each.shape for each in written) == (program is plain)
