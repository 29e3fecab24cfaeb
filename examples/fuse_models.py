"""Speeds up the training steps of an NNX model and an Equinox one. Neither knows of this library."""

import argparse
import time
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jax_cutlass as jc


class SwiGlu(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        options: dict = {"use_bias": False, "dtype": jnp.bfloat16, "rngs": rngs}
        self.norm = nnx.RMSNorm(width, dtype=jnp.bfloat16, rngs=rngs)
        self.gate, self.up = nnx.Linear(width, 3 * width, **options), nnx.Linear(width, 3 * width, **options)
        self.down = nnx.Linear(3 * width, width, **options)

    def __call__(self, x: jax.Array) -> jax.Array:
        h = self.norm(x)
        return x + self.down(nnx.silu(self.gate(h)) * self.up(h))


def loss(model: Callable[..., jax.Array], x: jax.Array) -> jax.Array:
    return jnp.square(model(x).astype(jnp.float32) - jnp.sin(x)).mean()


def nnx_step(model: nnx.Module, optimizer: nnx.Optimizer, x: jax.Array) -> jax.Array:
    value, gradients = nnx.value_and_grad(loss)(model, x)
    optimizer.update(model, gradients)
    return value


def equinox_step(model: Any, x: jax.Array) -> tuple[jax.Array, Any]:
    value, gradients = eqx.filter_value_and_grad(lambda model: loss(jax.vmap(model), x))(model)
    return value, eqx.apply_updates(model, jax.tree.map(lambda gradient: -gradient, gradients))


def report(title: str, step: Callable[[], jax.Array], steps: int) -> None:
    step().block_until_ready()
    start = time.perf_counter()
    last = float([step() for _ in range(steps)][-1])
    print(f"{title:16} loss {last:.4f}, {(time.perf_counter() - start) / steps * 1e3:.2f} ms a step")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="the default where there is no GPU")
    small = parser.parse_args().small or jax.default_backend() != "gpu"
    rows, width, depth, steps = (256, 128, 1, 3) if small else (32768, 768, 2, 30)
    x = jax.random.normal(jax.random.key(0), (rows, width), jnp.bfloat16)
    if jax.default_backend() != "gpu":
        print("No GPU here: XLA runs both, and the plan below is for an H100.")

    def run_nnx(title: str, step: Callable[..., jax.Array]) -> None:
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(*(SwiGlu(width, rngs) for _ in range(depth)))
        optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
        report(title, lambda: step(model, optimizer, x), steps)

    run_nnx("NNX", nnx.jit(nnx_step))
    run_nnx("NNX, fused", nnx.jit(jc.fuse(nnx_step)))

    initial = eqx.nn.MLP(width, width, 2 * width, depth, jax.nn.gelu, dtype=jnp.bfloat16, key=jax.random.key(0))

    def run_equinox(title: str, step: Callable[..., Any]) -> None:
        model = initial

        def advance() -> jax.Array:
            nonlocal model
            value, model = step(model, x)
            return value

        report(title, advance, steps)

    run_equinox("Equinox", eqx.filter_jit(equinox_step))
    run_equinox("Equinox, fused", eqx.filter_jit(jc.fuse(equinox_step)))
    print(jc.explain(jc.fuse(equinox_step), initial, x, arch="sm90"))


if __name__ == "__main__":
    main()
