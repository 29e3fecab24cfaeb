"""Attention as a model writes it, and the ways to see what `fuse` makes of it."""

import functools

import jax
import jax.numpy as jnp
from support import BF16, F32, normal, spec

import jax_cutlass as jc
from jax_cutlass.attention.primitives import forward_p
from jax_cutlass.ir.program import equations

B, T, S, H, D = 2, 12, 12, 4, 16  # Queries and keys are equally many, so that to confuse them is no error of shape.
LARGE = (spec(8, 1024, 12, 64),) * 3


def qkv(rng, key_heads=H, dtype=BF16, keys=S):
    return tuple(normal(rng, B, n, heads, D, dtype=dtype) for n, heads in ((T, H), *[(keys, key_heads)] * 2))


def traced(function, *args):
    return list(equations([jax.make_jaxpr(lambda *args: function(*args))(*args).jaxpr]))


def calls(function, *args):
    return [each for each in traced(function, *args) if each.primitive is forward_p]


def notes(function, *args):
    return " ".join(jc.explain(function, *args, arch="sm90").notes)


def attention(q, k, v, score=lambda s: s, softmax=jax.nn.softmax, weights=lambda w: w, **options):
    scores = score(jnp.einsum("bthd,bshd->bhts", q, k, **options) * 0.25)
    return jnp.einsum("bhts,bshd->bthd", weights(softmax(scores)).astype(v.dtype), v)


def variant(**options):
    return functools.partial(attention, **options)


def masked(mask, fill=-1e30):
    return variant(score=lambda s: jnp.where(mask(), s.astype(F32), fill))


def causal():
    return jnp.tri(T, dtype=bool)


def heads_first(q, k, v):
    q, k, v = (x.transpose(0, 2, 1, 3) for x in (q, k, v))
    k, v = (jnp.repeat(x, H // x.shape[1], axis=1) for x in (k, v))
    return (jax.nn.softmax(q @ k.mT / jnp.sqrt(D).astype(q.dtype)) @ v).transpose(0, 2, 1, 3)
