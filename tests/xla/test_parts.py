"""XLA's GPU compiler makes no pass over a product that `fuse` computes in parts, or together with others."""

import deviceless
import jax
import jax.numpy as jnp
import pytest
from part_layers import layers, with_gradients
from support import spec

import jax_cutlass as jc

M, K = 16384, 1024
LAYERS = layers(M, K)


def cases(*default):
    return [pytest.param(name, marks=() if name in default else pytest.mark.thorough) for name in LAYERS]


@pytest.mark.parametrize("name", cases("qkv"))
def test_only_operands_are_copied(name):
    layer, shapes, sizes = LAYERS[name]
    program = deviceless.compiled(jc.fuse(layer, implementation="cutlass"), *shapes)
    assert not deviceless.copies(program, M * K // 2) and len(deviceless.kernels(program)) >= len(sizes)
    # From jax 0.12 on, XLA's own kernel can take in a lone slice, and then copies nothing. Ours copies an operand's.
    plain, operand = deviceless.temporary_bytes(deviceless.compiled(layer, *shapes)), M * K // 2
    assert deviceless.temporary_bytes(program) <= max(plain, operand)


@pytest.mark.parametrize("name", cases())
def test_a_training_step_needs_no_more_memory(name):
    layer, shapes, _ = LAYERS[name]
    plain, fused = (deviceless.compiled(with_gradients(x, len(shapes)), *shapes) for x in (layer, jc.fuse(layer)))
    assert deviceless.kernels(fused)
    assert deviceless.temporary_bytes(fused) <= 1.02 * deviceless.temporary_bytes(plain)


def test_xla_does_not_merge_parts_that_have_no_epilogue():
    def layer(x, w):
        return jnp.split(x @ w.T, 2, -1)

    program = deviceless.compiled(jc.fuse(layer), spec(M, K), spec(2 * K, K))
    (launch,) = deviceless.kernels(program)
    assert launch.shape.count(f"[{M},{K}]") == 2 and not deviceless.copies(program, M * K // 2)
    assert deviceless.temporary_bytes(program) < M * K


def test_shardings_that_only_jit_is_given_keep_the_product_whole():
    layer, shapes, _ = LAYERS["qkv"]
    rows = jax.NamedSharding(deviceless.mesh(data=2), jax.P("data"))
    whole = rows.update(spec=jax.P())
    text = jax.jit(jc.fuse(layer), in_shardings=(rows, whole, whole)).lower(*shapes).as_text()
    assert "1024x3072xbf16" in text and "<1024x1024xbf16" not in text
