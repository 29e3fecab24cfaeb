"""Trains a small language model on the source of Python's own library, with and without `fuse` around its loss."""

import argparse
import re
import sysconfig
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

import jax_cutlass as jc


class Model(nn.Module):
    vocabulary: int
    width: int
    depth: int

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        narrow: dict[str, Any] = {"dtype": jnp.bfloat16}
        table = nn.Embed(self.vocabulary, self.width, **narrow)
        x = table(tokens) + nn.Embed(tokens.shape[1], self.width, **narrow)(jnp.arange(tokens.shape[1]))
        for _ in range(self.depth):
            x += nn.MultiHeadAttention(4, **narrow)(nn.RMSNorm(**narrow)(x), mask=nn.make_causal_mask(tokens))
            x += nn.Dense(self.width, **narrow)(nn.gelu(nn.Dense(4 * self.width, **narrow)(nn.RMSNorm(**narrow)(x))))
        return table.attend(nn.RMSNorm(**narrow)(x))


def read_tokens(vocabulary: int) -> np.ndarray:
    """Returns the library's words and signs by their rank in frequency. The rarest share the last number."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    words = [word for file in files for word in re.findall(rb"\w+|\S", file.read_bytes())]
    ranks = {word: rank for rank, (word, _) in enumerate(Counter(words).most_common(vocabulary - 1))}
    return np.array([ranks.get(word, vocabulary - 1) for word in words], np.int32)


def batches(text: np.ndarray, rows: int, length: int, steps: int) -> Iterator[np.ndarray]:
    for starts in np.random.default_rng(0).integers(len(text) - length, size=(steps, rows, 1)):
        yield text[starts + np.arange(length + 1)]


def train(loss: Callable[..., jax.Array], params: Any, data: Iterator[np.ndarray], rate: optax.Schedule) -> np.ndarray:
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate))

    @jax.jit
    def step(params: Any, state: Any, tokens: jax.Array) -> tuple[Any, Any, jax.Array]:
        value, gradients = jax.value_and_grad(loss)(params, tokens)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, value

    state, losses = optimizer.init(params), []
    for tokens in data:
        params, state, value = step(params, state, tokens)
        losses.append(value)
    return np.array(losses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="the default where there is no GPU")
    small = parser.parse_args().small or jax.default_backend() != "gpu"
    model, rows, length, steps = (Model(512, 32, 1), 8, 32, 200) if small else (Model(16384, 256, 2), 32, 256, 400)

    def loss(params: Any, tokens: jax.Array) -> jax.Array:
        logits = jnp.asarray(model.apply(params, tokens[:, :-1]), jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    fused = jc.fuse(loss)
    text, rate = read_tokens(model.vocabulary), optax.warmup_cosine_decay_schedule(0, 0.4 / model.width, 20, steps)
    tokens = next(batches(text, rows, length, 1))
    params = jax.jit(model.init)(jax.random.key(0), tokens[:, :-1])
    for name, function in (("plain", loss), ("fused", fused)):
        losses = train(function, params, batches(text, rows, length, steps), rate)
        print(f"{name} loss", *(f"{part.mean():.3f}" for part in np.split(losses, 10)))
    print(jc.explain(jax.grad(fused), params, tokens, arch="sm90"))


if __name__ == "__main__":
    main()
