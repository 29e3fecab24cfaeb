"""Models of the `gemma` package. They compute in their parameters' dtype, so the loss casts the master weights."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jax_cutlass.tuning.inputs import normal
from zoo.decoding import Decoder, drawn
from zoo.model import Model, Size, cross_entropy, from_linen, tokens
from zoo.placeholders import placeholders

with placeholders("clu", "dialog", "gemma.gm.ckpts", "tensorflow"):
    from gemma import gm
    from kauldron import kd

    # Both packages import their parts on first use.
    _GEMMA2, _GEMMA3, _GEMMA4, _ = gm.nn.Gemma2_2B, gm.nn.Gemma3_1B, gm.nn.Gemma4_26B_A4B, kd.nn.Identity


def _config(kind: Any, size: Size, **changes: Any) -> Any:
    layers = kind.config.attention_types[-size.layers :]
    return dataclasses.replace(kind.config, attention_types=layers, num_embed=size.vocabulary, **changes)


def _model(kind: Any, size: Size, **changes: Any) -> Model:
    model = from_linen(
        kind(config=_config(kind, size, **changes), dtype=jnp.float32),
        functools.partial(tokens, size),
        lambda outputs, labels: cross_entropy(outputs.logits, labels),
    )

    def loss(params: Any, buffers: Any, batch: Any) -> tuple[jax.Array, Any]:
        return model.loss(optax.tree.cast(params, jnp.bfloat16), buffers, batch)

    return model._replace(loss=loss)


def gemma2(size: Size) -> Model:
    return _model(_GEMMA2, size)


def gemma3(size: Size) -> Model:
    return _model(_GEMMA3, size)


def gemma4_moe(size: Size) -> Model:
    """Returns Gemma 4 26B-A4B with a quarter of its 128 experts, which leaves room for AdamW's state."""
    model = _model(_GEMMA4, size, vision_encoder=None, num_experts=32)

    # Only its keys' norm scales the scores. At 1, each token attends to one other, which a rounding can change.
    def softened(path: Any, weight: jax.Array) -> jax.Array:
        return weight * weight.size**-0.5 if "key_norm" in jax.tree_util.keystr(path) else weight

    return model._replace(init=lambda key: jax.tree.map_with_path(softened, model.init(key)))


def gemma3_decoder(size: Size) -> Decoder:
    model = _GEMMA3(config=_config(_GEMMA3, size))
    types = jax.eval_shape(model.init, jax.random.key(0), jnp.ones((1, 1), jnp.int32))

    def start() -> tuple[Any, Any]:
        cache = model.init_cache(batch_size=size.batch, dtype=jnp.bfloat16, cache_length=size.length)
        for layer in cache.values():
            layer |= {name: normal(*layer[name].shape) for name in "kv"}
            layer["positions"] += jnp.arange(size.length)
        return drawn(types, unit=0), cache

    def step(params: Any, cache: Any, tokens: jax.Array, place: jax.Array) -> tuple[jax.Array, Any]:
        cache = {name: layer | {"end_index": jnp.full(size.batch, place)} for name, layer in cache.items()}
        mask = jnp.broadcast_to(jnp.arange(size.length) <= place, (size.batch, 1, size.length))
        found = model.apply(params, tokens, positions=jnp.full_like(tokens, place), cache=cache, attention_mask=mask)
        return found.logits, found.cache

    return Decoder(size, start, step)
