"""The formats and shapes of quantized weights, and the programs in which those take turns."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jax_cutlass as jc

LLAMA = ((4096, 6144), (4096, 4096), (4096, 28672), (14336, 4096))  # K and N
BF16, F32, E4M3 = jnp.bfloat16, jnp.float32, jnp.float8_e4m3fn
Shape = tuple[int, int, int]


class Format(NamedTuple):
    dtype: Any
    block: tuple[int, int]
    left: tuple[int, int] | None = None  # the block of the activations, if they are quantized too


FORMATS = {
    "int4": Format(jnp.int4, (128, 1)),
    "MXFP4": Format(jnp.float4_e2m1fn, (32, 1)),
    "NVFP4": Format(jnp.float4_e2m1fn, (16, 1)),
    "int8": Format(jnp.int8, (-1, 1)),
    "fp8 rows": Format(E4M3, (-1, 1), (1, -1)),
    "fp8 blocks": Format(E4M3, (128, 128), (1, 128)),
    "int8 rows": Format(jnp.int8, (-1, 1), (1, -1)),
}


def widened(q: jc.QuantizedArray, dtype: Any) -> jax.Array:
    (rows, columns), scales = q.scales.shape, q.scales.astype(dtype)
    blocks = q.values.astype(dtype).reshape(rows, q.shape[0] // rows, columns, -1)
    return (blocks * scales[:, None, :, None]).reshape(q.shape)


def copies(shape: Shape) -> int:
    """Returns how many copies of the weight a program reads in turn, so that together they overflow L2."""
    return 16 if shape[0] < 1024 else 2


def calls(shape: Shape) -> int:
    """Returns how many products a program runs, which is enough to hide the gap between two programs."""
    return 64 if shape[0] < 1024 else 2


def in_turn(function: Callable[..., jax.Array], count: int, x: Any, weights: Sequence[Any]) -> tuple[jax.Array, ...]:
    """One result, and a corner of each. The host takes longer for each array than these kernels can hide."""
    once, results = jax.jit(function), []
    for _ in range(count):
        # The weight passes the barrier too, or XLA would dequantize it once for all of its turns.
        x, w, y = jax.lax.optimization_barrier((x, weights[0], once(x, weights[0])))
        weights = [*weights[1:], w]
        results.append(y)
    return results[0], jnp.stack([y[0, :8] for y in results])


def jax_run(program: Any, x: Any, weights: Sequence[Any], repeats: int) -> None:
    for _ in range(repeats):
        results = program(x, weights)
    jax.block_until_ready(results)
