"""Trains a mixture of experts to imitate several linear maps, each of which rules one cluster of the inputs."""

import argparse
import time

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jax_cutlass as jc
import jax_cutlass.nnx

CLUSTERS = 8


def batch(step: int, tokens: int, width: int) -> tuple[jax.Array, jax.Array]:
    centres = jax.random.normal(jax.random.key(0), (CLUSTERS, width))
    maps = jax.random.normal(jax.random.key(1), (CLUSTERS, width, width)) / width**0.5
    x = centres[:, None] + 0.5 * jax.random.normal(jax.random.key(2 + step), (CLUSTERS, tokens // CLUSTERS, width))
    return x.astype(jnp.bfloat16), x @ maps


@nnx.jit
def train(layer: jc.nnx.MoE, optimizer: nnx.Optimizer, x: jax.Array, wanted: jax.Array) -> jax.Array:
    def loss(layer: jc.nnx.MoE) -> tuple[jax.Array, jax.Array]:
        y, balance = layer(x, return_balance_loss=True)
        error = jnp.square(y - wanted).mean()
        return error + 0.01 * balance, error

    (_, error), gradients = nnx.value_and_grad(loss, has_aux=True)(layer)
    optimizer.update(layer, gradients)
    return error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a size for the CPU")
    tokens, width, experts = (256, 32, 8) if parser.parse_args().small else (8192, 512, 32)
    layer = jc.nnx.MoE(width, 2 * width, experts, top_k=2, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(layer, optax.adam(0.3 / width), wrt=nnx.Param)
    print(jc.explain(train, layer, optimizer, *batch(0, tokens, width), arch="sm90"))
    start = time.perf_counter()
    errors = [float(train(layer, optimizer, *batch(step, tokens, width))) for step in range(61)]
    print("error", *(f"{error:.3f}" for error in errors[::10]))
    print(f"{time.perf_counter() - start:.1f} s, with compiling")


if __name__ == "__main__":
    main()
