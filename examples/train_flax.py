"""Trains a transformer from the same weights with Flax's layers, with this library's, and with those in fp8."""

import argparse
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jax_cutlass as jc
import jax_cutlass.nnx

VOCABULARY = 128


class StockMlp(nnx.Module):
    def __init__(self, width: int, hidden: int, *, dtype: jnp.dtype, rngs: nnx.Rngs) -> None:
        self.up = nnx.Linear(width, hidden, dtype=dtype, rngs=rngs)
        self.down = nnx.Linear(hidden, width, dtype=dtype, rngs=rngs)

    def __call__(self, x: jax.Array, residual: jax.Array) -> jax.Array:
        return residual + self.down(nnx.gelu(self.up(x)))


class Block(nnx.Module):
    def __init__(self, layers: ModuleType, width: int, rngs: nnx.Rngs, **options: Any) -> None:
        self.norm1, self.norm2 = (nnx.LayerNorm(width, dtype=jnp.bfloat16, rngs=rngs) for _ in range(2))
        options |= {"dtype": jnp.bfloat16, "rngs": rngs}
        self.qkv = layers.LinearGeneral(width, (3, width // 32, 32), **options)
        self.out = layers.LinearGeneral((width // 32, 32), width, axis=(-2, -1), **options)
        self.mlp = getattr(layers, "MLP", StockMlp)(width, 4 * width, **options)

    def __call__(self, x: jax.Array) -> jax.Array:
        q, k, v = jnp.unstack(self.qkv(self.norm1(x)), axis=2)
        x += self.out(jax.nn.dot_product_attention(q, k, v, is_causal=True))
        return self.mlp(self.norm2(x), residual=x)


class Transformer(nnx.Module):
    def __init__(self, layers: ModuleType, width: int, depth: int, **options: Any) -> None:
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(VOCABULARY, width, dtype=jnp.bfloat16, rngs=rngs)
        self.blocks = nnx.Sequential(*(Block(layers, width, rngs, **options) for _ in range(depth)))
        self.head = layers.Linear(width, VOCABULARY, dtype=jnp.bfloat16, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        return self.head(self.blocks(self.embed(tokens))).astype(jnp.float32)


@nnx.jit
def step(model: Transformer, optimizer: nnx.Optimizer, tokens: jax.Array) -> jax.Array:
    def loss(model: Transformer) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(tokens[:, :-1]), tokens[:, 1:]).mean()

    value, gradients = nnx.value_and_grad(loss)(model)
    optimizer.update(model, gradients)
    return value


def batch(seed: int, rows: int, length: int) -> jax.Array:
    """Each token is the one before it plus 1 or 2, so the least loss is log 2."""
    moves = jax.random.randint(jax.random.key(seed), (rows, length + 1), 1, 3)
    return (moves.cumsum(1) + jnp.arange(rows)[:, None] * 17 + seed) % VOCABULARY


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="the default where there is no GPU")
    small = parser.parse_args().small or jax.default_backend() != "gpu"
    width, depth, rows, length, steps = (64, 1, 8, 32, 60) if small else (512, 4, 32, 256, 200)

    runs = {"flax": (nnx, {}), "jax_cutlass": (jax_cutlass.nnx, {}), "in fp8": (jax_cutlass.nnx, {"fp8": True})}
    for name, (layers, options) in runs.items():
        model = Transformer(layers, width, depth, **options)
        optimizer = nnx.Optimizer(model, optax.adam(0.4 / width), wrt=nnx.Param)
        losses = [step(model, optimizer, batch(seed, rows, length)) for seed in range(steps)]
        print(f"{name:12} loss", *(f"{loss:.3f}" for loss in [*losses[:: steps // 4], losses[-1]]))
    print(jc.explain(lambda x: model.blocks.layers[0](x), model.embed(batch(0, rows, length)), arch="sm90"))


if __name__ == "__main__":
    main()
