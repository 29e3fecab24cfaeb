"""Times contenders side by side as a user meets them: many calls inside one jit, on rotating inputs."""

import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import jax
import jax.numpy as jnp

# What an H100 SXM reaches in a short run of a large bf16 product, and of a copy.
PEAK_FLOPS, PEAK_BYTES = 798e12, 3.0e12
_L2_BYTES = 50 * 2**20
_BURST_S = 0.02
_seeds = itertools.count()


def normal(*shape: int, scale: float = 1.0) -> jax.Array:
    """Never zeros: they draw less power, and so run faster."""
    return _normal(next(_seeds), scale, shape)


@jax.jit(static_argnums=2)
def _normal(seed: int, scale: float, shape: tuple[int, ...]) -> jax.Array:
    return (jax.random.normal(jax.random.key(seed, impl="rbg"), shape) * scale).astype(jnp.bfloat16)


def input_sets(make: Callable[[], Any], flops: float) -> list[Any]:
    """Enough sets to overflow L2, and to keep the GPU busy for longer than a dispatch takes."""
    first = make()
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(first))
    count = max(math.ceil(2 * _L2_BYTES / size), min(16, int(6e11 / flops)))
    return [first, *(make() for _ in range(count - 1))]


def floor_us(flops: float, size: float) -> float:
    return max(flops / PEAK_FLOPS, size / PEAK_BYTES) * 1e6


@jax.jit
def relative_error(result: Any, exact: Any) -> jax.Array:
    """The worst over the leaves."""
    pairs = zip(jax.tree.leaves(result), jax.tree.leaves(exact), strict=True)
    wide = [(x.astype(jnp.float32).ravel(), y.astype(jnp.float32).ravel()) for x, y in pairs]
    return jnp.stack([jnp.linalg.norm(x - y) / jnp.linalg.norm(y) for x, y in wide]).max()


def exact_result(function: Callable[..., Any], inputs: Any) -> Any:
    """In float32 at the highest precision. It is not timed, so XLA need not tune it."""
    widened = jax.jit(
        lambda inputs: function(*jax.tree.map(lambda x: x.astype(jnp.float32), inputs)),
        compiler_options={"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False},
    )
    with jax.default_matmul_precision("highest"):
        return widened(inputs)


@dataclass(frozen=True)
class Result:
    microseconds: float  # the median for one call
    error: float


def race(
    contenders: Mapping[str, Callable[..., Any]], sets: Sequence[Any], rounds: int, unchecked: Collection[str] = ()
) -> dict[str, Result]:
    """The first contender is the plain JAX baseline. Raises if another has over twice its error.

    Those in `unchecked` compute something else.
    """
    exact = exact_result(next(iter(contenders.values())), sets[-1])
    compiled, errors = {}, {}
    for name, function in contenders.items():
        run = jax.jit(lambda sets, function=function: [function(*inputs) for inputs in sets])
        compiled[name] = run.lower(sets).compile()
        errors[name] = float(relative_error(compiled[name](sets)[-1], exact))
        if name not in unchecked and not errors[name] <= 2 * next(iter(errors.values())):
            raise AssertionError(f"{name} is wrong. The relative errors are {errors}")
    del exact
    times = medians(compiled, [sets], rounds)
    return {name: Result(times[name] / len(sets) * 1e6, errors[name]) for name in times}


def medians(
    compiled: Mapping[str, Callable[..., Any]], args: Sequence[Any], rounds: int, burst_s: float = _BURST_S
) -> dict[str, float]:
    """The seconds of one call of each."""
    repeats = {name: max(2, round(burst_s / _burst(run, args, 3))) for name, run in compiled.items()}
    times: dict[str, list[float]] = {name: [] for name in compiled}
    for _ in range(rounds):
        # A new order each round: a contender inherits the clocks that the one before it left.
        for name in random.sample(list(compiled), len(compiled)):
            times[name].append(_burst(compiled[name], args, repeats[name]))
    return {name: statistics.median(each) for name, each in times.items()}


def temporary_bytes(function: Callable[..., Any], inputs: Any) -> int:
    """What XLA reserves for one call beside its arguments and results."""
    analysis: Any = jax.jit(function).lower(*inputs).compile().memory_analysis()
    return analysis.temp_size_in_bytes


def _burst(run: Callable[..., Any], args: Sequence[Any], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        result = run(*args)
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / repeats


def setting() -> str:
    """The hardware and the versions. Exits where there is no GPU."""
    if jax.default_backend() != "gpu":
        raise SystemExit("This benchmark needs a GPU.")
    return f"{jax.devices()[0].device_kind}, jax {jax.__version__}, jax-cutlass {metadata.version('jax-cutlass')}"
