"""Models of keras-hub, on Keras's JAX back end and under its mixed bfloat16 policy."""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_cutlass.tuning.inputs import normal
from zoo.decoding import Decoder, drawn
from zoo.model import Model, Size, cross_entropy, images, tokens

os.environ["KERAS_BACKEND"] = "jax"  # Keras reads this on import.

import keras
from keras_hub import models

_POLICY = "mixed_bfloat16"
_LLAMA = {"hidden_dim": 2048, "intermediate_dim": 8192, "num_query_heads": 32, "num_key_value_heads": 8}


def _model(build: Callable[[], Any], batch: Callable[[jax.Array], Any]) -> Model:
    """Returns the model of a Keras task that gives logits. Only `init` draws its weights."""
    with keras.StatelessScope(initialize_variables=False):
        task = build()
    names = [f"{index}:{x.path}" for index, x in enumerate(task.trainable_variables)]  # Paths need not be unique.

    def init(key: jax.Array) -> tuple[Any, Any]:
        keras.utils.set_random_seed(0)
        drawn = build()
        params = {name: x.value for name, x in zip(names, drawn.trainable_variables, strict=True)}
        return params, [x.value for x in drawn.non_trainable_variables]

    def loss(params: Any, buffers: Any, batch: Any) -> tuple[jax.Array, Any]:
        logits, buffers = task.stateless_call([params[name] for name in names], buffers, batch[0], training=True)
        return cross_entropy(logits, batch[1]), buffers

    return Model(init, loss, batch)


def _causal(task: Any, size: Size, **widths: Any) -> Model:
    def build() -> Any:
        backbone = task.backbone_cls(vocabulary_size=size.vocabulary, num_layers=size.layers, dtype=_POLICY, **widths)
        return task(backbone, compile=False)

    def batch(key: jax.Array) -> Any:
        inputs, labels = tokens(size, key)
        return {"token_ids": inputs, "padding_mask": jnp.ones_like(inputs)}, labels

    return _model(build, batch)


def llama(size: Size) -> Model:
    return _causal(models.LlamaCausalLM, size, **_LLAMA)


def llama_decoder(size: Size) -> Decoder:
    """Returns the step of the task's own `generate`. Its cache is one array, which each step takes apart and stacks."""
    with keras.StatelessScope(initialize_variables=False):
        backbone = models.LlamaBackbone(size.vocabulary, size.layers, dtype="bfloat16", **_LLAMA)
        task = models.LlamaCausalLM(backbone, compile=False)
    width, heads = _LLAMA["hidden_dim"], _LLAMA["num_key_value_heads"]
    shape = size.batch, size.layers, 2, size.length, heads, width // _LLAMA["num_query_heads"]

    def step(params: Any, cache: Any, tokens: jax.Array, place: jax.Array) -> tuple[jax.Array, Any]:
        with keras.StatelessScope(list(zip(task.trainable_variables, params))):
            logits, _, cache = task.call_with_cache(tokens, cache, place)
        return logits, cache

    return Decoder(size, lambda: (drawn(task.trainable_variables), normal(*shape)), step, 2 * size.vocabulary * width)


def gpt2(size: Size) -> Model:
    """Returns GPT-2 small, with its dropout of 0.1."""
    return _causal(models.GPT2CausalLM, size, hidden_dim=768, intermediate_dim=3072, num_heads=12)


def vit(size: Size) -> Model:
    def build() -> Any:
        widths = {"patch_size": 16, "hidden_dim": 768, "mlp_dim": 3072, "num_heads": 12}
        backbone = models.ViTBackbone((size.length, size.length, 3), num_layers=size.layers, dtype=_POLICY, **widths)
        return models.ViTImageClassifier(backbone, size.vocabulary, compile=False)

    return _model(build, functools.partial(images, size))
