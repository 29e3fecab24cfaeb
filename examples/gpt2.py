"""Generates text with OpenAI's GPT-2, written in plain JAX and run under `fuse`.

It downloads the weights (550 MB) from Hugging Face. Where it cannot, it uses seeded random ones.
"""

import argparse
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import tokenizers
from jax import nn

import jax_cutlass as jc

REPOSITORY = "openai-community/gpt2"
HEAD, POSITIONS = 64, 1024
Params = dict[str, jax.Array]


def logits(params: Params, tokens: jax.Array) -> jax.Array:
    def norm(x: jax.Array, name: str) -> jax.Array:
        scaled = nn.standardize(x.astype(jnp.float32)) * params[f"{name}.weight"]
        return (scaled + params[f"{name}.bias"]).astype(x.dtype)

    def linear(x: jax.Array, name: str) -> jax.Array:
        return x @ params[f"{name}.weight"] + params[f"{name}.bias"]

    x = params["wte.weight"][tokens] + params["wpe.weight"][: len(tokens)]
    for block in (f"h.{index}" for index in range(sum(name.endswith("ln_1.bias") for name in params))):
        qkv = linear(norm(x, f"{block}.ln_1"), f"{block}.attn.c_attn").reshape(len(tokens), 3, -1, HEAD)
        attended = nn.dot_product_attention(*jnp.unstack(qkv, axis=1), is_causal=True)
        x += linear(attended.reshape(x.shape), f"{block}.attn.c_proj")
        x += linear(nn.gelu(linear(norm(x, f"{block}.ln_2"), f"{block}.mlp.c_fc")), f"{block}.mlp.c_proj")
    return jnp.matmul(norm(x, "ln_f"), params["wte.weight"].T, preferred_element_type=jnp.float32)


def download() -> tuple[dict[str, Any], Any]:
    tokenizer: Any = tokenizers.Tokenizer.from_file(huggingface_hub.hf_hub_download(REPOSITORY, "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # from version 1.0
        tokenizer = tokenizer.compile()
    weights = safetensors.numpy.load_file(huggingface_hub.hf_hub_download(REPOSITORY, "model.safetensors"))
    return {name: array for name, array in weights.items() if not name.endswith(".attn.bias")}, tokenizer


def random_weights(width: int, depth: int, vocabulary: int) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    shapes: dict[str, tuple[int, ...]] = {"ln_f": (width,), "wte": (vocabulary, width), "wpe": (POSITIONS, width)}
    for index in range(depth):
        shapes |= {f"h.{index}.ln_1": (width,), f"h.{index}.ln_2": (width,)}
        sides = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
        shapes |= {f"h.{index}.{name}": (k * width, n * width) for name, (k, n) in sides.items()}
    weights = {f"{name}.bias": 0.02 * rng.standard_normal(shape[-1], np.float32) for name, shape in shapes.items()}
    for name, shape in shapes.items():
        weights[f"{name}.weight"] = 0.02 * rng.standard_normal(shape, np.float32) + (len(shape) == 1)
    return weights


def load(small: bool) -> tuple[Params, Any]:
    """The weights in bfloat16, and the tokenizer unless they are random."""
    tokenizer = None
    if small:
        print("Using a small model with seeded random weights.")
        weights = random_weights(128, 1, 1001)
    else:
        try:
            weights, tokenizer = download()
        except (OSError, RuntimeError, huggingface_hub.errors.HfHubHTTPError) as error:
            print(f"The weights cannot be had ({type(error).__name__}), so these are seeded random weights.")
            weights = random_weights(768, 12, 50257)
    return {name: jnp.asarray(array.astype(jnp.bfloat16)) for name, array in weights.items()}, tokenizer


def generate(params: Params, prompt: list[int], count: int) -> list[int]:
    """Greedily. The tokens lie in a buffer of one size, so that one compiled function serves every step."""
    choose = jax.jit(jc.fuse(lambda params, tokens, last: logits(params, tokens)[last].argmax()))
    tokens = np.array(prompt + [0] * count)
    for place in range(len(prompt), len(tokens)):
        tokens[place] = choose(params, tokens, place - 1)
    return tokens.tolist()


def compare(params: Params) -> None:
    tokens = np.random.default_rng(0).integers(len(params["wte.weight"]), size=256)
    plain, fused = (jax.jit(function)(params, tokens) for function in (logits, jc.fuse(logits)))
    print(f"The logits with and without fuse differ by {jnp.linalg.norm(fused - plain) / jnp.linalg.norm(plain):.4f}")
    on_gpu = jax.default_backend() == "gpu"
    print("What ran:" if on_gpu else "No GPU here, so XLA ran both. On an H100:")
    print(jc.explain(jc.fuse(logits), params, tokens, arch=None if on_gpu else "sm90"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The capital of France is")
    parser.add_argument("--tokens", type=int, default=20, help="how many to add")
    parser.add_argument("--small", action="store_true", help="use a small random model, and download nothing")
    options = parser.parse_args()

    params, tokenizer = load(options.small)
    if tokenizer is None:
        compare(params)
        return
    prompt = list(tokenizer.encode(options.prompt).ids)
    if not prompt or not 0 <= options.tokens <= POSITIONS - len(prompt):
        parser.error(f"the prompt has {len(prompt)} tokens and --tokens={options.tokens}: use 1 to {POSITIONS} in all")
    print(tokenizer.decode(generate(params, prompt, options.tokens)))


if __name__ == "__main__":
    main()
