"""What the tests of attention share: its inputs, and a formula that is independent of the library's."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from support import BF16, F32, assert_close, compiled_kernels, normal, on_cpu, spec

import jax_cutlass as jc

TOLERANCE = 0.015  # Weights, their cotangents and results are each rounded to bfloat16.
BOTH = ["forward", "backward"]

on_kernels = functools.partial(jc.dot_product_attention, implementation="cutlass")


def inputs(rng, batch=2, queries=77, keys=None, heads=4, key_heads=2, width=64, value_width=None, dtype=BF16):
    shapes = (
        (queries, heads, width),
        (keys or queries, key_heads, width),
        (keys or queries, key_heads, value_width or width),
    )
    return [normal(rng, batch, *shape, dtype=dtype) for shape in shapes]


def formula(query, key, value, score_mod=None, mask_mod=None, sinks=None, is_causal=False):
    """Attention in float32, whose two functions get whole arrays of indices."""
    groups = query.shape[2] // key.shape[2]
    key, value = (jnp.repeat(x.astype(F32), groups, 2) for x in (key, value))
    scores = jnp.einsum("btnh,bsnh->bnts", query.astype(F32), key) / float(np.sqrt(query.shape[-1]))
    indices = jnp.indices(scores.shape, sparse=True)
    scores = score_mod(scores, *indices) if score_mod else scores
    scores = jnp.where(mask_mod(*indices), scores, -1e38) if mask_mod else scores
    scores = jnp.where(indices[2] >= indices[3], scores, -1e38) if is_causal else scores
    if sinks is not None:
        scores = jnp.concatenate([scores, jnp.broadcast_to(sinks[:, None, None], (*scores.shape[:3], 1))], -1)
    return jnp.einsum("bnts,bsnh->btnh", jax.nn.softmax(scores)[..., : key.shape[1]], value)


def by_jax(query, key, value, *args, **options):
    return jax.nn.dot_product_attention(*(x.astype(F32) for x in (query, key, value)), *args, **options)


def with_gradients(function):
    """Returns a function that gives the results, and the gradients of all arguments for a fixed cotangent."""

    def both(*args):
        results, pull_back = jax.vjp(function, *args)
        wave = lambda x: jnp.sin(jnp.arange(x.size, dtype=F32) % 97).astype(BF16).astype(x.dtype).reshape(x.shape)
        return results, pull_back(jax.tree.map(wave, results))

    return both


def assert_agrees(model, *args, ours=on_kernels, exact=formula, tolerance=TOLERANCE):
    """`model(attention, *args)` and its gradients are the same with both functions."""
    found = jax.jit(with_gradients(functools.partial(model, ours)))(*args)
    assert_close(found, on_cpu(with_gradients(functools.partial(model, exact)), *args), tolerance)
    return found


def compiled_passes(width=64, value_width=None, dtype=BF16, operands=(), options=lambda: {"is_causal": True}):
    """Returns the source and the binary of each pass. `options` gives the keywords, from arrays of those types."""

    def attention(query, key, value, *arrays):
        return on_kernels(query, key, value, **options(*arrays))

    arrays = (spec(2, 512, *x, dtype=dtype) for x in ((4, width), (2, width), (2, value_width or width)))
    found = compiled_kernels(with_gradients(attention), *arrays, *operands)
    assert [source.name.split("_")[3] for source, _ in found] == BOTH
    return found


def causal(attention, query, key, value):
    return attention(query, key, value, is_causal=True)
