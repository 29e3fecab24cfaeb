"""Trains a small UNet to remove noise, with Flax's layers and with this library's, from the same weights."""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jax_cutlass as jc


def layer(ours: bool, name: str, *args: Any, **options: Any) -> Any:
    """A convolution, its bias and SiLU."""
    if ours:
        return getattr(jc.nnx, name)(*args, activation="silu", dtype=jnp.bfloat16, **options)
    return nnx.Sequential(getattr(nnx, name)(*args, dtype=jnp.bfloat16, **options), nnx.silu)


class UNet(nnx.Module):
    def __init__(self, ours: bool, width: int) -> None:
        rngs = nnx.Rngs(0)
        self.first = layer(ours, "Conv", 3, width, (3, 3), rngs=rngs)
        self.down = layer(ours, "Conv", width, 2 * width, (3, 3), strides=2, rngs=rngs)
        self.middle = layer(ours, "Conv", 2 * width, 2 * width, (3, 3), rngs=rngs)
        self.up = layer(ours, "ConvTranspose", 2 * width, width, (4, 4), strides=2, rngs=rngs)
        self.last = (jc.nnx if ours else nnx).Conv(width, 3, (3, 3), dtype=jnp.bfloat16, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        fine = self.first(x)
        coarse = self.down(fine)
        return self.last(fine + self.up(coarse + self.middle(coarse))).astype(jnp.float32)


@nnx.jit
def step(model: UNet, optimizer: nnx.Optimizer, noisy: jax.Array, clean: jax.Array) -> jax.Array:
    value, gradients = nnx.value_and_grad(lambda model: jnp.square(model(noisy) - clean).mean())(model)
    optimizer.update(model, gradients)
    return value


@jax.jit(static_argnums=(1, 2))
def batch(seed: int, images: int, side: int) -> tuple[jax.Array, jax.Array]:
    """Smooth blobs, with noise and without."""
    blobs, noise = jax.random.split(jax.random.key(seed))
    clean = jax.image.resize(jax.random.normal(blobs, (images, 3, 3, 3)), (images, side, side, 3), "linear")
    return clean + 0.5 * jax.random.normal(noise, clean.shape), clean


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="the default where there is no GPU")
    small = parser.parse_args().small or jax.default_backend() != "gpu"
    width, images, side, steps = (8, 4, 16, 60) if small else (64, 32, 64, 200)

    for name, ours in (("flax", False), ("jax_cutlass", True)):
        model = UNet(ours, width)
        optimizer = nnx.Optimizer(model, optax.adam(0.05 / width), wrt=nnx.Param)
        losses = [step(model, optimizer, *batch(seed, images, side)) for seed in range(steps)]
        print(f"{name:12} loss", *(f"{loss:.4f}" for loss in [*losses[:: steps // 4], losses[-1]]))
    print(jc.explain(model, batch(0, images, side)[0], arch="sm90"))


if __name__ == "__main__":
    main()
