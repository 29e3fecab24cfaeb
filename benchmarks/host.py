"""What the library costs the host: a warm eager call, and the tracing and lowering of a step. It needs no GPU."""

import argparse
import dataclasses
import functools
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import architectures
import jax
import jax.numpy as jnp

import jax_cutlass as jc

MODELS: dict[str, Any] = {"GPT-2": architectures.Gpt2(), "Qwen3": architectures.Qwen3()}
SIDES: dict[str, Callable[..., Any]] = {
    "xla": jax.value_and_grad,
    "inside": lambda loss: jax.value_and_grad(jc.fuse(loss)),
    "outside": lambda loss: jc.fuse(jax.value_and_grad(loss)),
}
_BURST, _BURSTS = 200, 100
_ROUND_LAYERS = 36  # A model of fewer layers is lowered several times for each round that is asked for.


def call_seconds(call: Callable[[], jax.Array]) -> float:
    """Returns the processor time that the calling thread spends on one call of a burst."""
    start = time.thread_time()
    for _ in range(_BURST):
        result = call()
    seconds = time.thread_time() - start
    result.block_until_ready()
    return seconds / _BURST


def report_calls() -> None:
    """Prints the table of eager calls. Each burst is compared with one of `jnp.matmul` just before it."""
    x, bias = jnp.ones((8, 8)), jnp.ones(8)
    calls = {
        "`gemm(a, b)`": lambda: jc.gemm(x, x),
        '`gemm(a, b, bias=bias, activation="gelu")`': lambda: jc.gemm(x, x, bias=bias, activation="gelu"),
        "`gemm(a, b, c=c, alpha=0.5)`": lambda: jc.gemm(x, x, c=x, alpha=0.5),
        "`gemm(a, b, c=c, alpha=0.5, beta=0.25)`": lambda: jc.gemm(x, x, c=x, alpha=0.5, beta=0.25),
    }
    print("| Call | Time over `jnp.matmul`'s |\n|---|--:|")
    for title, call in calls.items():
        bursts = [(call_seconds(lambda: jnp.matmul(x, x)), call_seconds(call)) for _ in range(_BURSTS)]
        print(f"| {title} | {statistics.median(ours / plain for plain, ours in bursts):.2f}× |", flush=True)


def lowering_seconds(model: Any, side: str) -> float:
    """Returns the processor time that this process takes to trace and lower the model's step."""
    inputs = jax.eval_shape(lambda: model.inputs(lambda *shape, scale: jnp.zeros(shape, jnp.bfloat16), 8, 1024))
    start = time.process_time()
    jax.jit(SIDES[side](model.loss)).trace(*inputs).lower(lowering_platforms=("cuda",))
    return time.process_time() - start


def raced(pool: ProcessPoolExecutor, model: Any, side: str) -> tuple[float, float]:
    """Returns the seconds of a fused side, and the mean of plain JAX's, which is lowered again and again meanwhile."""
    fused, plain = pool.submit(lowering_seconds, model, side), list[float]()
    while not (plain and fused.done()):
        plain.append(pool.submit(lowering_seconds, model, "xla").result())
    return fused.result(), statistics.mean(plain)


def report_lowering(layers: list[int], rounds: int) -> None:
    """Prints the table of steps. Every measurement has a process of its own.

    A shared machine's speed changes within seconds. So both sides take turns on one core, and see the same speeds.
    """
    os.environ.update(JAX_PLATFORMS="cpu", JAX_CUTLASS_ARCH="sm90")
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    print("| Model | Layers | Plain JAX | `fuse` inside `grad` | `fuse` outside `grad` |\n|---|--:|--:|--:|--:|")
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name, model in MODELS.items():
            deep, sides = functools.partial(dataclasses.replace, model), ("inside", "outside")
            list(pool.map(lowering_seconds, [deep(layers=2)] * 2, sides))  # These fill the cache.
            for count in layers:
                turns = range(rounds * max(1, _ROUND_LAYERS // count))
                races = [[raced(pool, deep(layers=count), side) for _ in turns] for side in sides]
                plain = statistics.median(seconds for each in races for _, seconds in each)
                cells = " | ".join(
                    f"{statistics.median(x for x, _ in each):.2f} s, {statistics.median(x / y for x, y in each):.1f}×"
                    for each in races
                )
                print(f"| {name} | {count} | {plain:.2f} s | {cells} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[12, 120])
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    print(f"Eager calls on {jax.devices()[0].device_kind}, jax {jax.__version__}.\n")
    report_calls()
    print()
    report_lowering(options.layers, options.rounds)
