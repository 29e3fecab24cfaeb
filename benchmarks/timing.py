"""Times contenders side by side as a user meets them: many calls inside one jit, on rotating inputs."""

import functools
import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import jax
import jax.numpy as jnp

import jax_cutlass as jc

# What an H100 SXM reaches in a short run of a large bf16 product, and of a copy.
PEAK_FLOPS, PEAK_BYTES = 798e12, 3.0e12
_L2_BYTES = 50 * 2**20
_BURST_S = 0.02
_COMPILERS = 12  # threads. XLA times one candidate at a time, however many compile.
_UNTUNED: dict[str, Any] = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}  # for what is not timed
_FLOAT64_ERROR = 1e-14  # allowed where the baseline is the reference itself
_seeds = itertools.count()


def normal(*shape: int, scale: float = 1.0, dtype: Any = jnp.bfloat16) -> jax.Array:
    """Never zeros: they draw less power, and so run faster."""
    return _normal(next(_seeds), scale, shape, dtype)


@jax.jit(static_argnums=(2, 3))
def _normal(seed: int, scale: float, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    wide = jnp.promote_types(dtype, jnp.float32)
    return (jax.random.normal(jax.random.key(seed, impl="rbg"), shape, wide) * scale).astype(dtype)


def _set_count(one: Any, flops: float) -> int:
    """Enough sets to overflow L2, and to keep the GPU busy for longer than a dispatch takes."""
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(one))
    return max(math.ceil(2 * _L2_BYTES / size), min(16, int(1000 / floor_us(flops, size))))


def floor_us(flops: float, size: float) -> float:
    return max(flops / PEAK_FLOPS, size / PEAK_BYTES) * 1e6


@jax.jit
def relative_error(result: Any, exact: Any) -> jax.Array:
    """The worst over the leaves."""
    pairs = zip(jax.tree.leaves(result), jax.tree.leaves(exact), strict=True)
    wide = [(_widened(x).ravel(), _widened(y).ravel()) for x, y in pairs]
    return jnp.stack([jnp.linalg.norm(x - y) / jnp.linalg.norm(y) for x, y in wide]).max()


def _widened(array: jax.Array) -> jax.Array:
    """To float64 where JAX has that switched on, and else to float32."""
    return array.astype(jnp.promote_types(array.dtype, jax.dtypes.canonicalize_dtype(jnp.float64)))


@dataclass(frozen=True)
class Result:
    microseconds: float  # the median for one call
    error: float


@dataclass(frozen=True)
class Race:
    contenders: Mapping[str, Callable[..., Any]]  # the first is the plain JAX baseline
    inputs: Callable[[], Any]  # makes one set of arguments
    flops: float
    unchecked: Collection[str] = ()  # those that compute something else


def run(races: Sequence[Race], rounds: int) -> Iterator[dict[str, Result]]:
    """Compiles all of them, and then times each. Raises if a contender has over twice the baseline's error."""
    with ThreadPoolExecutor(_COMPILERS) as pool:
        programs = list(pool.map(_compile, races))
    for race, (count, reference, checks, compiled) in zip(races, programs):
        sets = [race.inputs() for _ in range(count)]
        exact = reference(sets[-1])
        errors = {name: float(checks[name](each(sets)[-1], exact)) for name, each in compiled.items()}
        del exact
        allowed = max(2 * next(iter(errors.values())), _FLOAT64_ERROR)
        if wrong := [name for name, error in errors.items() if name not in race.unchecked and not error <= allowed]:
            raise AssertionError(f"{wrong[0]} is wrong. The relative errors are {errors}")
        times = medians(compiled, [sets], rounds)
        del sets
        yield {name: Result(times[name] / count * 1e6, errors[name]) for name in times}


def _compile(race: Race) -> tuple[int, Any, dict[str, Any], dict[str, Any]]:
    """The count of input sets, the reference, and each contender's check and program."""
    one, baseline = jax.eval_shape(race.inputs), next(iter(race.contenders.values()))
    count = _set_count(one, race.flops)
    with jax.default_matmul_precision("highest"):
        exact = jax.jit(lambda inputs: baseline(*jax.tree.map(_widened, inputs))).lower(one)
    checks, compiled = {}, {}
    for name, function in race.contenders.items():
        lowered = jax.jit(lambda sets, function=function: [function(*inputs) for inputs in sets]).lower([one] * count)
        compiled[name] = lowered.compile()
        checks[name] = relative_error.lower(lowered.out_info[-1], exact.out_info).compile(_UNTUNED)
    return count, exact.compile(_UNTUNED), checks, compiled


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


def product(
    m: int, k: int, n: int, dtype: Any = jnp.bfloat16, trans_a: bool = False, trans_b: bool = False, **options: Any
) -> Race:
    """A plain product of XLA's against this library's. `options` are those of `gemm`."""

    def xla(a: jax.Array, b: jax.Array) -> jax.Array:
        precision = options.get("precision") if a.dtype == dtype else None
        return jnp.matmul(a.T if trans_a else a, b.T if trans_b else b, precision=precision)

    def inputs() -> tuple[jax.Array, jax.Array]:
        left, right = (k, m) if trans_a else (m, k), (n, k) if trans_b else (k, n)
        return normal(*left, dtype=dtype), normal(*right, scale=k**-0.5, dtype=dtype)

    ours = functools.partial(jc.gemm, trans_a=trans_a, trans_b=trans_b, implementation="cutlass", **options)
    return Race({"xla": xla, "ours": ours}, inputs, 2 * m * k * n)


def print_table(shapes: Sequence[tuple[str, Sequence[tuple[Race, float]]]], rounds: int) -> list[list[float]]:
    """A line for each title, with a cell for each race and its floor. Returns the speeds over XLA's."""
    results, ratios = run([race for _, cells in shapes for race, _ in cells], rounds), []
    for title, cells in shapes:
        times = [
            (each["xla"].microseconds, each["ours"].microseconds, floor) for (_, floor), each in zip(cells, results)
        ]
        texts = (f"{ours:.1f} µs, {xla / ours:.2f}×, {floor / ours:.0%}" for xla, ours, floor in times)
        print(f"| {title} | {' | '.join(texts)} |", flush=True)
        ratios.append([xla / ours for xla, ours, _ in times])
    return ratios


def print_summary(rows: Sequence[Sequence[float]]) -> None:
    ratios = [ratio for row in rows for ratio in row]
    mean = statistics.geometric_mean(ratios)
    print(f"\n{len(ratios)} cases: geometric mean {mean:.3f}×, from {min(ratios):.2f}× to {max(ratios):.2f}×")
