"""Times projections that are followed by work along their rows, with `fuse` against XLA."""

import argparse
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import races
from jax import lax

import jax_cutlass as jc
from jax_cutlass.tuning import bench, discovery
from jax_cutlass.tuning.inputs import normal

BATCH, LENGTH, F32 = 4, 2048, jnp.float32
Work = Callable[..., Any]  # This takes the projection in heads, a scale for a head's columns, and RoPE's two tables.


def _widened(x: jax.Array) -> jax.Array:
    return x.astype(jnp.promote_types(x.dtype, F32))


def halves(x: jax.Array, scale: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    first, second = jnp.split(x, 2, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


def rotate_half(x: jax.Array, scale: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    (first, second), (cos, sin) = jnp.split(x, 2, -1), (jnp.concatenate([y, y], -1).astype(x.dtype) for y in (cos, sin))
    return x * cos + jnp.concatenate([-second, first], -1) * sin


def alternate(x: jax.Array, scale: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    even, odd = x[..., ::2], x[..., 1::2]
    return jnp.stack([even * cos - odd * sin, odd * cos + even * sin], -1).reshape(x.shape).astype(x.dtype)


def normed(x: jax.Array, scale: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    wide = _widened(x)
    wide *= lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-6) * scale
    return halves(wide.astype(x.dtype), scale, cos, sin)


def by_maximum(x: jax.Array, *_: jax.Array) -> Any:
    largest = lax.stop_gradient(jnp.abs(x).max(-1, keepdims=True))
    return x / largest, largest


def logsumexp(x: jax.Array, *_: jax.Array) -> jax.Array:
    return jax.nn.logsumexp(_widened(x[:, :, 0]), -1)


def moments(x: jax.Array, *_: jax.Array) -> Any:
    wide = _widened(x[:, :, 0])
    return wide.mean(-1), wide.var(-1)


def _races(work: Work, terms: int, heads: int, width: int) -> list[races.Race]:
    """Returns the race of the forward pass, and that of both passes."""

    def forward(x: jax.Array, w: jax.Array, *others: jax.Array) -> Any:
        return work((x @ w).reshape(BATCH, LENGTH, heads, width), *others)

    def inputs() -> tuple[jax.Array, ...]:
        angles = normal(LENGTH, 1, width // 2, dtype=F32)
        operands = normal(BATCH, LENGTH, terms), normal(terms, heads * width, scale=terms**-0.5)
        return *operands, normal(width), jnp.cos(angles), jnp.sin(angles)

    def with_backward(function: Callable[..., Any]) -> Callable[..., Any]:
        def both(cotangents: Any, x: jax.Array, w: jax.Array, *others: jax.Array) -> Any:
            results, backward = jax.vjp(lambda x, w: function(x, w, *others), x, w)
            return results, backward(cotangents)

        return both

    def with_cotangents() -> tuple[Any, ...]:
        given = inputs()
        return jax.tree.map(lambda x: normal(*x.shape, dtype=x.dtype), jax.eval_shape(forward, *given)), *given

    contenders, flops = {"xla": forward, "ours": jc.fuse(forward)}, 2 * BATCH * LENGTH * terms * heads * width
    training = {name: with_backward(function) for name, function in contenders.items()}
    return [races.Race(contenders, inputs, flops), races.Race(training, with_cotangents, 3 * flops)]


def cases() -> dict[str, list[races.Race]]:
    return {
        "RoPE by halves, 4096→32×128": _races(halves, 4096, 32, 128),
        "RoPE by `rotate_half`, 2048→32×64": _races(rotate_half, 2048, 32, 64),
        "RoPE by alternate columns, 2048→16×128": _races(alternate, 2048, 16, 128),
        "RMS norm of each head and RoPE, 1024→16×128": _races(normed, 1024, 16, 128),
        "division by the maximum of 32 columns, 2048→8192": _races(by_maximum, 2048, 256, 32),
        "division by the maximum of 128 columns, 2048→8192": _races(by_maximum, 2048, 64, 128),
        "`logsumexp`, 1024→32768": _races(logsumexp, 1024, 1, 32768),
        "mean and variance, 1024→8192": _races(moments, 1024, 1, 8192),
    }


def _is_fused(race: races.Race) -> bool:
    """Returns whether a kernel does the work along the rows."""
    kernels = discovery.kernels_of(race.contenders["ours"], jax.eval_shape(race.inputs), bench.require_gpu())
    return any(x.problem.demands.segments or x.problem.demands.reductions for x in kernels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    print(races.setting(options.rounds))
    print(f"Each has {BATCH}×{LENGTH} rows in bfloat16.\n")
    print("| Projection | Passes | Fused | XLA µs | Ours µs | Speed |\n|---|---|---|--:|--:|--:|")
    entries = [(title, *each) for title, own in cases().items() for each in zip(("forward", "both"), own)]
    for (title, passes, race), results in zip(entries, races.run([race for *_, race in entries], options.rounds)):
        xla, ours, fused = results["xla"].microseconds, results["ours"].microseconds, "yes" if _is_fused(race) else "no"
        print(f"| {title} | {passes} | {fused} | {xla:.1f} | {ours:.1f} | {xla / ours:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
