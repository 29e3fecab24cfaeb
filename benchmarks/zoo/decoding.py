"""Greedy decoding by the zoo's models: the loop over tokens, and a Llama that is written by hand."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from architectures import GatedBlock, Params, ones, rms_norm, rotated
from jax import lax, nn

import jax_cutlass as jc
from jax_cutlass.tuning.inputs import normal
from zoo.model import Size

TOKENS = 16
_SAMPLE = 256  # So many of a token's logits are kept, to compare programs by.
_1B, _8B = GatedBlock(2048, 8192, 32, 8, head=64), GatedBlock(4096, 14336, 32, 8)


class Decoder(NamedTuple):
    """A model in bfloat16 with its cache. A size's batch counts the sequences, and its length the cache's places."""

    size: Size
    start: Callable[[], tuple[Any, Any]]  # Draws the weights and the cache.
    step: Callable[..., tuple[jax.Array, Any]]  # Maps those, some tokens and their place to logits and a cache.
    unread_bytes: int = 0  # These are of an embedding table that is not also the head.

    def generate(self, params: Any, cache: Any) -> tuple[Any, jax.Array, jax.Array]:
        """Returns the cache with its last places filled, the new tokens, and some logits of the first."""

        def one(carry: Any, place: jax.Array) -> Any:
            logits, cache = self.step(params, carry[1], carry[0], place)
            tokens = logits.argmax(-1)
            return (tokens, cache), (tokens, logits[..., :_SAMPLE])

        first, places = (
            1 + jnp.arange(self.size.batch)[:, None],
            jnp.arange(self.size.length - TOKENS, self.size.length),
        )
        (_, cache), (tokens, logits) = lax.scan(one, (first, cache), places)
        return cache, tokens, logits[0]


def drawn(types: Any, unit: int = 1) -> Any:
    """Returns bfloat16 weights of these shapes. Vectors, which scale norms, give scales near 1."""
    return jax.tree.map(lambda x: normal(*x.shape, scale=0.02) + (unit if len(x.shape) == 1 else 0), types)


@jax.jit
def _quantized(weight: jax.Array) -> Any:
    """Returns a matrix in int4, or a stack of them."""
    return lax.map(_quantized, weight) if weight.ndim > 2 else jc.quantize(weight, jnp.int4, block=(128, 1))


def llama(block: GatedBlock, size: Size, stacked: bool = False, int4: bool = False) -> Decoder:
    """Returns a Llama whose head is its embedding table. If `stacked`, its layers run under `scan`.

    With `int4`, its matrices and a head of its own are quantized in blocks of 128 terms.
    """

    def of_layer(*stack: int) -> tuple[Params, Any]:
        params, shape = block.params(normal, *stack), (*stack, size.batch, size.length, block.kv_heads, block.head)
        params = {name: _quantized(x) if int4 and x.ndim == len(stack) + 2 else x for name, x in params.items()}
        return params, (normal(*shape), normal(*shape))

    def start() -> tuple[Params, Any]:
        layers, cache = of_layer(size.layers) if stacked else zip(*(of_layer() for _ in range(size.layers)))
        table = normal(size.vocabulary, block.width, scale=0.02)
        head = {"head": _quantized(table.T)} if int4 else {}
        return {"table": table, "layers": layers, "norm": ones(block.width), **head}, cache

    def step(params: Params, cache: Any, tokens: jax.Array, place: jax.Array) -> tuple[jax.Array, Any]:
        x, layer = params["table"][tokens], functools.partial(_layer, block, place)
        if stacked:
            x, cache = lax.scan(layer, x, (params["layers"], cache))
        else:
            pairs, cache = zip(params["layers"], cache), ()
            for each in pairs:
                x, updated = layer(x, each)
                cache += (updated,)
        return rms_norm(x, params["norm"]) @ (params["head"] if int4 else params["table"].T), cache

    return Decoder(size, start, step, 2 * size.vocabulary * block.width if int4 else 0)


def _layer(block: GatedBlock, place: jax.Array, x: jax.Array, layer: tuple[Params, Any]) -> tuple[jax.Array, Any]:
    p, cache = layer
    h = rms_norm(x, p["norm1"])
    q, k, v = ((h @ p[name]).reshape(*x.shape[:2], -1, block.head) for name in "qkv")
    if block.norm_heads:
        q, k = rms_norm(q, p["norm_q"]), rms_norm(k, p["norm_k"])
    keys, values = (lax.dynamic_update_slice_in_dim(*each, place, 1) for each in zip(cache, (rotated(k, place), v)))
    y = nn.dot_product_attention(rotated(q, place), keys, values, mask=jnp.arange(keys.shape[1]) <= place)
    x += y.reshape(*x.shape[:2], -1) @ p["out"]
    h = rms_norm(x, p["norm2"])
    return x + (nn.silu(h @ p["gate"]) * (h @ p["up"])) @ p["down"], (keys, values)


llama_1b, llama_8b = functools.partial(llama, _1B), functools.partial(llama, _8B)
scanned_8b, int4_8b = functools.partial(llama_8b, stacked=True), functools.partial(llama_8b, int4=True)
scanned_int4_8b = functools.partial(int4_8b, stacked=True)
qwen3 = functools.partial(llama, GatedBlock(1024, 3072, 16, 8, norm_heads=True))
