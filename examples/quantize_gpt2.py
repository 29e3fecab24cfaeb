"""Quantizes GPT-2's weights in several formats, and gives its perplexity before and after.

It downloads the weights (550 MB) from Hugging Face. Where it cannot, it uses seeded random ones.
"""

import argparse
import re
from pathlib import Path
from typing import Any

import gpt2
import jax
import jax.numpy as jnp

import jax_cutlass as jc

FORMATS = {
    "int8": (jnp.int8, (-1, 1)),
    "fp8": (jnp.float8_e4m3fn, (-1, 1)),
    "int4": (jnp.int4, (32, 1)),
    "uint4": (jnp.uint4, (128, 1)),  # with zero points
    "mxfp4": (jnp.float4_e2m1fn, (32, 1)),
    "nvfp4": (jnp.float4_e2m1fn, (16, 1)),
}
TEXT = """
The town stands where the river meets the sea, and for most of its history it has lived from both. In the early
morning the fishing boats come back into the harbour, and the people who work at the market are already waiting for
them. By noon most of the catch has been sold, and the streets are quiet again. A hundred years ago there were more
than two hundred boats here. Today there are fewer than thirty, and many of the young people have moved to the city
to find work. Those who stayed have had to think of new ways to make a living. Some of them take visitors out to see
the islands in the summer, while others have opened small hotels and restaurants along the water. The old railway
station, which closed many years ago, is now a museum. It tells the story of the great storm that destroyed half of
the houses in a single night, and of the wall that was built afterwards to make sure that it would never happen
again. The wall is still there, but the sea is higher than it used to be, and the council has not yet decided what
to do about it.
"""


def is_weight(path: str, array: Any) -> bool:
    """The blocks' matrices. The embeddings stay as they are."""
    return re.fullmatch(r"h\.\d+\.(attn|mlp)\.\w+\.weight", path) is not None


@jax.jit
@jc.fuse
def perplexity(params: Any, tokens: jax.Array) -> jax.Array:
    likelihoods = jax.nn.log_softmax(gpt2.logits(params, tokens[:-1]))
    return jnp.exp(-jnp.take_along_axis(likelihoods, tokens[1:, None], 1).mean())


def report(name: str, params: Any, tokens: jax.Array) -> None:
    arrays = jax.tree.leaves([x for path, x in params.items() if is_weight(path, x)])
    size = sum(x.size * jax.dtypes.itemsize_bits(x.dtype) for x in arrays) / 8e6
    print(f"{name:9} perplexity {perplexity(params, tokens):.2f}, weights {size:.1f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help=f"a file to score, of which the first {gpt2.POSITIONS} tokens count")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--small", action="store_true", help="use a small random model, and download nothing")
    options = parser.parse_args()
    if options.text and not options.text.is_file():
        parser.error(f"--text={options.text} is no file")

    params, tokenizer = gpt2.load(options.small)
    text = options.text.read_text(errors="replace") if options.text else " ".join(TEXT.split())
    tokens = jnp.array(list(tokenizer.encode(text).ids if tokenizer else text.encode())[: gpt2.POSITIONS])
    if len(tokens) < 2:
        parser.error(f"--text={options.text} has {len(tokens)} tokens, and needs 2 or more")
    report("bfloat16", params, tokens)
    for name in options.formats:
        dtype, block = FORMATS[name]
        quantized = jc.prepare(jc.quantize_weights(params, dtype, block=block, where=is_weight))
        report(name, quantized, tokens)
    operations = jc.explain(perplexity, quantized, tokens, arch="sm90").operations
    print(f"On an H100, the first product:\n{operations[0]}")


if __name__ == "__main__":
    main()
