"""Ways to run the layers of a stacked, quantized weight, and a decoder whose caches are stacked."""

import jax
import jax.numpy as jnp
from jax import lax

import jax_cutlass as jc

FORMATS = {"int4": (jnp.int4, (128, 1)), "uint4": (jnp.uint4, (64, 1)), "fp4": (jnp.float4_e2m1fn, (32, 1))}


def stacked(weights, format):
    dtype, block = FORMATS[format]
    return jax.vmap(lambda w: jc.quantize(w, dtype, block=block))(weights)


def layer(x, w):
    return jc.gemm(x, w, epilogue=jnp.tanh, implementation="cutlass")


def count(stack):
    return len(jax.tree.leaves(stack)[0])


def at(stack, index):
    return jax.tree.map(lambda leaf: leaf[index], stack)


def scanned(x, stack, layer=layer, **options):
    return lax.scan(lambda x, w: (layer(x, w), None), x, stack, **options)[0]


def unrolled(x, stack):
    for index in range(count(stack)):
        x = layer(x, at(stack, index))
    return x


def decoded(x, scales, keys, values, **options):
    """Runs four steps of layers that only attend. Returns the last result and the caches, and every layer's mean."""

    def step(carry, place):
        def layer(x, each):
            scale, *cache = each
            new = x[:, :, :2] * scale, x[:, :, 2:4]
            keys, values = (lax.dynamic_update_slice_in_dim(*pair, place, 1) for pair in zip(cache, new))
            x += jax.nn.dot_product_attention(x, keys, values, mask=jnp.arange(keys.shape[1]) <= place)
            return x, (keys, abs(x).mean(), values)

        x, (keys, means, values) = lax.scan(layer, carry[0], (scales, *carry[1:]), **options)
        return (x, keys, values), means

    return lax.scan(step, (x, keys, values), jnp.arange(200, 204))


LOOPS = {
    "scan": scanned,
    "fuse": jc.fuse(lambda x, stack: scanned(x, stack, lambda x, w: jnp.tanh(x @ w)), implementation="cutlass"),
    "nested": lambda x, stack: lax.fori_loop(0, 3, lambda _, x: scanned(x, stack), x),
    "reversed": lambda x, stack: scanned(x, stack, reverse=True),
    "indexed": lambda x, stack: lax.fori_loop(0, count(stack), lambda index, x: layer(x, at(stack, index)), x),
    "unrolled": unrolled,
}
