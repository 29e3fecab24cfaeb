"""Answers a question with SmolLM2, written in plain JAX with a cache, layers under `scan` and weights in int4.

It downloads the weights (270 MB) from Hugging Face. Where it cannot, it uses seeded random ones.
"""

import argparse
import functools
import time
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.flax
import tokenizers
from jax import lax, nn

import jax_cutlass as jc

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEAD, CACHE, END_OF_TURN = 64, 1024, 2
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
NAMES = {
    **{name: f"self_attn.{name}_proj" for name in "qkvo"},
    **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    **{"norm1": "input_layernorm", "norm2": "post_attention_layernorm"},
}
Params = dict[str, Any]


def norm(x: jax.Array, scale: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-5)).astype(x.dtype) * scale


def rotated(x: jax.Array, place: jax.Array) -> jax.Array:
    angles = place * 1e5 ** -jnp.linspace(0, 1, HEAD // 2, endpoint=False)
    cos, sin, (first, second) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


def layer(place: jax.Array, x: jax.Array, own: tuple[Params, Any]) -> tuple[jax.Array, Any]:
    p, cache = own
    h = norm(x, p["norm1"])
    q, k, v = ((h @ p[name]).reshape(1, -1, HEAD) for name in "qkv")
    keys, values = (lax.dynamic_update_slice_in_dim(*each, place, 0) for each in zip(cache, (rotated(k, place), v)))
    attended = nn.dot_product_attention(rotated(q, place), keys, values, mask=jnp.arange(CACHE) <= place)
    x += attended.reshape(x.shape) @ p["o"]
    h = norm(x, p["norm2"])
    return x + (nn.silu(h @ p["gate"]) * (h @ p["up"])) @ p["down"], (keys, values)


def generate(params: Params, tokens: jax.Array) -> jax.Array:
    """Returns the tokens with the likeliest one in place of each that is negative. It takes one step for each."""

    def step(place: jax.Array, carry: Any) -> Any:
        tokens, caches = carry
        x = params["table"][tokens[place]][None]
        x, caches = lax.scan(functools.partial(layer, place), x, (params["layers"], caches))
        likeliest = jnp.matmul(norm(x, params["norm"]), params["table"].T, preferred_element_type=jnp.float32).argmax()
        return tokens.at[place + 1].set(jnp.where(tokens[place + 1] < 0, likeliest, tokens[place + 1])), caches

    layers, _, width = params["layers"]["k"].shape
    cache = jnp.zeros((layers, CACHE, width // HEAD, HEAD), jnp.bfloat16)
    return lax.fori_loop(0, len(tokens) - 1, step, (tokens, (cache, cache)))[0]


def download() -> tuple[Params, Any]:
    tokenizer: Any = tokenizers.Tokenizer.from_file(huggingface_hub.hf_hub_download(REPOSITORY, "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # from version 1.0
        tokenizer = tokenizer.compile()
    weights = safetensors.flax.load_file(huggingface_hub.hf_hub_download(REPOSITORY, "model.safetensors"))
    count = sum("input_layernorm" in name for name in weights)
    layers = {
        name: jnp.stack([weights[f"model.layers.{index}.{stored}.weight"].T for index in range(count)])
        for name, stored in NAMES.items()
    }
    params = {"table": weights["model.embed_tokens.weight"], "layers": layers, "norm": weights["model.norm.weight"]}
    return params, tokenizer


def random_weights(count: int, vocabulary: int) -> Params:
    rng, width, kv, hidden = np.random.default_rng(0), 576, 192, 1536

    def normal(*shape: int, mean: float = 0) -> jax.Array:
        return jnp.asarray(mean + 0.02 * rng.standard_normal(shape, np.float32), jnp.bfloat16)

    columns = {"q": width, "k": kv, "v": kv, "o": width, "gate": hidden, "up": hidden}
    layers = {name: normal(count, width, n) for name, n in columns.items()} | {"down": normal(count, hidden, width)}
    layers |= {name: normal(count, width, mean=1) for name in ("norm1", "norm2")}
    return {"table": normal(vocabulary, width), "layers": layers, "norm": normal(width, mean=1)}


def load(small: bool) -> tuple[Params, Any]:
    """Returns the weights in bfloat16, and the tokenizer unless they are random."""
    if small:
        print("Using a small model with seeded random weights.")
        return random_weights(2, 1001), None
    try:
        return download()
    except (OSError, RuntimeError, huggingface_hub.errors.HfHubHTTPError) as error:
        print(f"The weights cannot be had ({type(error).__name__}), so these are seeded random weights.")
        return random_weights(30, 49152), None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=64, help="how many to add at most")
    parser.add_argument("--small", action="store_true", help="use a small random model, and download nothing")
    options = parser.parse_args()

    params, tokenizer = load(options.small)
    prompt = list(tokenizer.encode(CHAT.format(options.question)).ids) if tokenizer else [1]
    if not 1 <= options.tokens <= CACHE - len(prompt):
        parser.error(f"the prompt has {len(prompt)} tokens and --tokens={options.tokens}: use 1 to {CACHE} in all")
    params = jc.quantize_weights(params, jnp.int4, block=(1, 32, 1), where=lambda _, array: array.ndim == 3)
    tokens = jnp.int32(prompt + [-1] * options.tokens)

    fused = jax.jit(jc.fuse(generate))
    answer = fused(params, tokens).tolist()[len(prompt) :]
    start = time.perf_counter()
    fused(params, tokens).block_until_ready()
    rate = (len(tokens) - 1) / (time.perf_counter() - start)
    if tokenizer:
        print(tokenizer.decode(answer[: [*answer, END_OF_TURN].index(END_OF_TURN)]))
    print(f"{rate:.0f} tokens a second on {jax.devices()[0].device_kind}")
    if not tokenizer:
        on_gpu = jax.default_backend() == "gpu"
        print("What ran:" if on_gpu else "No GPU here, so XLA ran it. On an H100:")
        print(jc.explain(fused, params, tokens, arch=None if on_gpu else "sm90"))


if __name__ == "__main__":
    main()
