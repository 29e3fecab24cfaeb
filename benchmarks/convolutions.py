"""Convolutions that `fuse` turns into products, with their channels last, against the same code without it."""

import argparse
from collections.abc import Callable
from typing import Any

import jax
import races
from jax import lax

import jax_cutlass as jc
from jax_cutlass.tuning.inputs import normal

BATCH = 128
# The input's side and channels, the window's side, which is also the stride, and the result's channels.
SHAPES = [(56, 64, 1, 256), (14, 1024, 1, 256), (7, 512, 1, 2048), (224, 3, 16, 768)]


def convolve(x: jax.Array, w: jax.Array, bias: jax.Array, stride: int = 1) -> jax.Array:
    return lax.conv_general_dilated(x, w, (stride,) * 2, "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")) + bias


def layer(window: int, channels: int, features: int) -> tuple[jax.Array, jax.Array]:
    return normal(window, window, channels, features, scale=(window**2 * channels) ** -0.5), normal(features)


def race(function: Callable[..., Any], inputs: Callable[[], Any], flops: float) -> races.Race:
    return races.Race({"xla": function, "ours": jc.fuse(function)}, inputs, flops)


def single(side: int, channels: int, window: int, features: int) -> races.Race:
    return race(
        lambda x, weights: jax.nn.silu(convolve(x, weights[0], weights[1], window)),
        lambda: (normal(BATCH, side, side, channels), layer(window, channels, features)),
        2.0 * BATCH * side**2 * channels * features,
    )


def bottlenecks(side: int, width: int, count: int, backward: bool) -> races.Race:
    """ResNet's, with batch norm folded in. Their 3×3 convolutions stay with XLA."""

    def blocks(x: jax.Array, weights: Any) -> jax.Array:
        for down, middle, up in weights:
            x = jax.nn.relu(x + convolve(jax.nn.relu(convolve(jax.nn.relu(convolve(x, *down)), *middle)), *up))
        return x

    def step(x: jax.Array, weights: Any) -> Any:
        y, pull_back = jax.vjp(blocks, x, weights)
        return pull_back(y)

    layers = (1, 4 * width, width), (3, width, width), (1, width, 4 * width)
    return race(
        step if backward else blocks,
        lambda: (normal(BATCH, side, side, 4 * width), [[layer(*each) for each in layers] for _ in range(count)]),
        2.0 * BATCH * side**2 * 17 * width**2 * count * (3 if backward else 1),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    cases = {f"{s}², {c}→{f}, {w}×{w}, bias, SiLU": single(s, c, w, f) for s, c, w, f in SHAPES}
    cases["two ResNet bottlenecks at 28², 512 wide"] = bottlenecks(28, 128, 2, backward=False)
    cases["the same, forward and backward"] = bottlenecks(28, 128, 2, backward=True)
    print(f"{races.setting()}\n\n| Case | XLA µs | Ours µs | Speed |\n|---|--:|--:|--:|")
    for name, found in zip(cases, races.run(list(cases.values()), rounds)):
        xla, ours = (each.microseconds for each in found.values())
        print(f"| {name} | {xla:.1f} | {ours:.1f} | {xla / ours:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
