"""Times seeded random products or convolutions with and without `fuse`, which must never be much slower.

A program that loses is timed again, and that time counts. One that XLA compiles to the same operations either way is
not timed.
"""

import argparse
import functools
import re
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import races
import random_convolutions
import random_programs

import jax_cutlass as jc
from jax_cutlass.tuning import bench, discovery, timing
from jax_cutlass.tuning.inputs import normal

Program = random_programs.Program | random_convolutions.Convolution
_DRAWS: dict[str, tuple[Callable[[int], Program], int]] = {  # Each kind has so many seeds by default.
    "products": (random_programs.draw, 300),
    "convolutions": (random_convolutions.draw, 100),
}
_BATCH, _BURST_S = 32, 0.005
_HOST_BOUND_US, _LEAST_SPEED = 20, 0.95
_HEAD = "| Seed | Program | XLA µs | Ours µs | Speed | Difference |\n|--:|---|--:|--:|--:|--:|\n"
_POOL = 2**29  # Every input is cut from so many random numbers.


def _arrays(program: Program, results: Any, pool: jax.Array) -> tuple[Any, Any]:
    """Returns one set of arguments, and a buffer for the results."""
    scale = {"int8": 40, "float8_e4m3fn": 1}

    def cut(index: int, like: Any) -> jax.Array:
        values = pool[index * 64 :][: like.size].reshape(like.shape)
        return (values * scale.get(like.dtype.name, program.terms**-0.5 if index in (1, 2) else 1)).astype(like.dtype)

    return tuple(map(cut, range(5), program.arguments)), jnp.zeros(results.shape, results.dtype)


def _operations(function: Callable[..., Any], arguments: Sequence[Any]) -> Counter[str]:
    """Counts the operations of the optimised HLO, before XLA tunes them, by their types and opcodes."""
    text = jax.jit(function).lower(*arguments).compile(timing.UNTUNED).as_text()
    return Counter(re.findall(r"%\S+ = (.*? [a-z][\w-]*)\(", text or ""))


def race(
    programs: Mapping[int, Program], fuse: Callable[..., Any], rounds: int, pool: jax.Array
) -> Iterator[tuple[int, float, float, float]]:
    """Yields each program's seed, its microseconds in XLA and under `fuse`, and the relative difference of results."""
    gpu, contenders, helpers = bench.require_gpu(), {}, {}
    with ThreadPoolExecutor(4) as threads:
        for seed, program in programs.items():
            arguments, results = program.arguments, jax.eval_shape(program.__call__, *program.arguments)
            count = min(timing.set_count(arguments, results, program.flops, gpu), 16)
            contenders[seed, "xla"] = timing.Contender(program.__call__, arguments, count)
            fused = fuse(program.__call__)
            contenders[seed, "ours"] = timing.Contender(
                fused, arguments, count, discovery.sources_of(fused, arguments, gpu)
            )
            lowered = (
                jax.jit(functools.partial(_arrays, program, results)).lower(pool),
                races.relative_error.lower(results, results),
            )
            helpers[seed] = [threads.submit(each.compile, timing.UNTUNED) for each in lowered]
        compiled = timing.compile_all(contenders)
    for seed in programs:
        both: dict[str, Any] = {name: compiled.pop((seed, name)) for name in ("xla", "ours")}
        for each in both.values():
            if isinstance(each, Exception):
                raise each
        make, difference = (each.result() for each in helpers[seed])
        sets, buffers = zip(*(make(pool) for _ in range(contenders[seed, "xla"].count)))
        state = {"xla": list(buffers), "ours": [make(pool)[1] for _ in buffers]}

        def run(name: str, repeats: int, both: Any = both, sets: Any = sets, state: Any = state) -> None:
            for _ in range(repeats):
                state[name] = both[name].compiled(list(sets), state[name])
            jax.block_until_ready(state[name])

        runs = {name: functools.partial(run, name) for name in both}
        times = timing.medians(runs, rounds, _BURST_S)
        if times["xla"] < _LEAST_SPEED * times["ours"]:
            times = timing.medians(runs, rounds, 2 * _BURST_S)
        xla, ours = (times[name] / len(sets) * 1e6 for name in both)
        yield seed, xla, ours, float(difference(state["ours"][0], state["xla"][0]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kind", choices=_DRAWS, action="append", help="by default both")
    parser.add_argument("--seeds", type=int, nargs=2, metavar=("FIRST", "END"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--implementation", choices=("auto", "cutlass"), default="auto", help="cutlass forces kernels")
    parser.add_argument("--all", action="store_true", help="list every program, and not only the losses")
    options = parser.parse_args()
    print(races.setting(options.rounds))
    fuse = functools.partial(jc.fuse, implementation=options.implementation)
    for kind in options.kind or _DRAWS:
        draw, count = _DRAWS[kind]
        drawn = {seed: draw(seed) for seed in range(*options.seeds or [count])}
        report(kind, drawn, fuse, options.rounds, options.all)


def report(kind: str, drawn: Mapping[int, Program], fuse: Callable[..., Any], rounds: int, lists_all: bool) -> None:
    """Prints a row for each program that loses, or for each that is timed, and then a summary."""
    gpu = bench.require_gpu()
    fused = {seed for seed, x in drawn.items() if discovery.kernels_of(fuse(x.__call__), x.arguments, gpu)}
    seeds = [
        seed
        for seed, x in drawn.items()
        if seed in fused or _operations(fuse(x.__call__), x.arguments) != _operations(x.__call__, x.arguments)
    ]
    pool, speeds, head = normal(_POOL + 512), [], _HEAD
    for start in range(0, len(seeds), _BATCH):
        batch = {seed: drawn[seed] for seed in seeds[start : start + _BATCH]}
        for seed, xla, ours, difference in race(batch, fuse, rounds, pool):
            speeds += [xla / ours] if xla > _HOST_BOUND_US else []
            if lists_all or (xla > _HOST_BOUND_US and xla / ours < _LEAST_SPEED):
                cells = f"{seed} | {drawn[seed]} | {xla:.1f} | {ours:.1f} | {xla / ours:.2f}× | {difference:.1e}"
                print(f"{head}| {cells} |", flush=True)
                head = ""
    print_summary(kind, len(drawn), len(seeds), len(fused), speeds)


def print_summary(kind: str, drawn: int, timed: int, fused: int, speeds: Sequence[float]) -> None:
    mean, losses = statistics.geometric_mean(speeds), sum(speed < _LEAST_SPEED for speed in speeds)
    print(
        f"\nOf {drawn} {kind}, {drawn - timed} compile to the same operations as without `fuse`. Of the others, "
        f"{fused} get a kernel, and {len(speeds)} take XLA over {_HOST_BOUND_US} µs. Those run {mean:.2f}× as fast in "
        f"geometric mean, from {min(speeds):.2f}× to {max(speeds):.2f}×, and {losses} are under {_LEAST_SPEED}×.\n"
    )


if __name__ == "__main__":
    main()
