"""Times many configs for each of many problems, for fit.py.

`prepare` plans and compiles, and needs no GPU. `run` launches the kernels in CUDA graphs of its own, since compiling
an XLA program for each would take fifty times as long as timing it.
"""

import argparse
import functools
import itertools
import math
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import _jax_cutlass_launcher
import convolutions
import decode
import dense
import jax
import jax.numpy as jnp
import numpy as np
import races
import tuning
from cuda.bindings import driver

import jax_cutlass as jc
from jax_cutlass.backends import kernels, shortlist
from jax_cutlass.backends import launch as recipes
from jax_cutlass.plan.arch import Gpu
from jax_cutlass.plan.problem import Problem
from jax_cutlass.runtime import compiler, staging
from jax_cutlass.tuning import discovery, inputs, timing

GPU = Gpu.typical(90)
_SEED = 1000  # tuning.py judges the result on the shapes of other seeds
_STAGING = staging.encode(0, {}, steady=True)
_POOL_BYTES = 4 * 2**30 - 2**20
_PATTERNS: tuple[inputs.Pattern, ...] = ("even", "random", "skewed")  # of group sizes, which take turns
_WEIGHTS: tuple[tuple[Any, tuple[int, int], Any], ...] = (  # the values' dtype, the block, and the scales' dtype
    *[(jnp.int4, (128, 1), None), (jnp.int8, (-1, 1), None)] * 2,
    (jnp.uint4, (64, 1), None),
    (jnp.int4, (128, 1), jnp.float32),
    (jnp.float4_e2m1fn, (32, 1), None),
    (jnp.float4_e2m1fn, (16, 1), None),
    (jnp.float8_e4m3fn, (-1, 1), None),
)
_EPILOGUES: tuple[tuple[int, Callable[..., Any]], ...] = (
    (1, lambda bias, _: lambda acc: jax.nn.gelu(acc + bias)),
    (1, lambda _, residual: lambda acc: acc + residual),
    (2, lambda *_: lambda gate, up: jax.nn.silu(gate) * up),
)


@dataclass(frozen=True)
class Entry:
    kernel: str
    cubin: bytes
    recipe: bytes
    sizes: tuple[tuple[int, bool], ...]  # of each buffer, and whether it is a result
    last_operand: int  # which has any group sizes


@dataclass(frozen=True)
class Case:
    problem: Problem
    sets: int
    burst_s: float
    entries: dict[jc.Config, Entry]


Posed = tuple[Callable[..., Any], list[Any]]  # with its arguments' types, or their shapes in bfloat16


def _dense(count: int) -> Iterator[Posed]:
    """Random products, every fifth with an epilogue, and half of the models' own."""
    rng = np.random.default_rng(_SEED)
    shapes = [tuning.problem(rng) for _ in range(count)]
    models = [
        (m, k, n, "forward") for k, n in itertools.chain(*decode.SHAPES.values()) for m in decode.ROWS if n % 8 == 0
    ]
    for m, k, n in itertools.chain(*dense.SHAPES.values()):
        models += [(m, k, n, "forward"), (m, n, k, "input gradient"), (k, m, n, "weight gradient")]
    for index, (m, k, n, layout) in enumerate(shapes + models[::2]):
        flips = tuning.LAYOUTS[layout]
        operands: list[tuple[int, ...]] = [
            (k, m) if "trans_a" in flips else (m, k),
            (n, k) if "trans_b" in flips else (k, n),
        ]
        if index % 5 or index >= count or "trans_a" in flips:
            yield functools.partial(jc.gemm, implementation="cutlass", **flips), operands
            continue
        sides, make = _EPILOGUES[index // 5 % len(_EPILOGUES)]

        def fused(a: Any, bias: Any, residual: Any, *bs: Any, make: Any = make, flips: Any = flips) -> Any:
            b = bs if len(bs) == 2 else bs[0]
            return jc.gemm(a, b, epilogue=make(bias, residual), implementation="cutlass", **flips)

        yield fused, [operands[0], (n,), (m, n), *[operands[1]] * sides]


def _ragged(count: int) -> Iterator[Posed]:
    """Random layers of experts, a third with too few rows to be trained, and the models' own."""
    rng = np.random.default_rng(_SEED)
    dot = functools.partial(jc.ragged_dot, implementation="cutlass")

    def gradient(which: int, x: Any, w: Any, dy: Any, sizes: Any) -> Any:
        return jax.vjp(lambda x, w: dot(x, w, sizes), x, w)[1](dy)[which]

    def gated(x: Any, gate: Any, up: Any, sizes: Any) -> Any:
        return dot(x, (gate, up), sizes, epilogue=lambda gate, up: jax.nn.silu(gate) * up)

    def layer() -> tuple[int, int, int, int]:
        while True:
            groups, k, n = int(2 ** rng.integers(3, 9)), *(256 * round(2 ** rng.uniform(1, 5.5)) for _ in range(2))
            rows = round(groups * 2 ** (rng.uniform(6, 11) if index % 3 else rng.uniform(0, 6)))
            if 2**25 <= groups * k * n <= 2**29 and rows * k * n <= 4e11:
                return rows, groups, k, n

    models = [*itertools.chain(*races.EXPERTS.values())][1:]  # the first takes too long
    for index in range(count + len(models)):
        rows, groups, k, n = layer() if index < count else models[index - count]
        x, w, dy, sizes = (rows, k), (groups, k, n), (rows, n), (groups,)
        is_gated, is_trained = index % 4 == 0 and index < count, index % 3 or index >= count
        yield (gated, [x, *[(groups, k, n // 2)] * 2, sizes]) if is_gated else (dot, [x, w, sizes])
        if is_trained:
            yield functools.partial(gradient, 1), [x, w, dy, sizes]
        if index % 3 == 1:
            yield functools.partial(gradient, 0), [x, w, dy, sizes]


def _convolutions(count: int) -> Iterator[Posed]:
    """The models' own and random ones, in each direction. Every third forward one has an epilogue."""
    rng = np.random.default_rng(_SEED)

    def shape() -> tuple[Any, ...]:
        while True:
            rank, filter, stride = rng.choice([1, 2, 2, 2, 2, 3]), rng.choice([3, 3, 3, 4, 5]), rng.choice([1, 1, 2])
            channels = int(rng.choice([3, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768]))
            features = max(32, int(channels * rng.choice([0.5, 1, 1, 2])) // 16 * 16)
            batch, side = int(2 ** rng.integers(0, 9)), round(2 ** (rng.uniform(6, 16) / rank))
            found = batch, "x".join([str(side)] * rank), channels, features, str(filter), str(stride)
            problem = convolutions.problem_of(found, "conv")
            if 5e8 <= problem.flops <= 1e11 and timing.size_of([problem.arguments, problem.result]) <= 3e8:
                return found

    shapes = [*itertools.chain(*convolutions.SHAPES.values()), *(shape() for _ in range(count))]
    for index, (each, op) in enumerate(itertools.product(shapes, ("conv", "conv_dgrad", "conv_wgrad"))):
        problem = convolutions.problem_of(each, op)
        options: Any = {"activation": "silu"} if index % 9 == 6 else {}
        yield functools.partial(problem.on_kernel(), **options), list(problem.shapes[:2])


def _quantized(count: int) -> Iterator[Posed]:
    """Weights beside 16-bit activations, mostly of few rows. Every fifth product is gated."""
    rng, gemm = np.random.default_rng(_SEED), functools.partial(jc.gemm, implementation="cutlass")
    for index in range(count):
        m = int(rng.choice([1, 1, 1, 4, 8, 16, 16, 16, 32, 64, 128, 256, 1024]))
        k, n = (round(2 ** rng.uniform(2, most)) * 256 for most in (6.3, 7))
        dtype, block, scales = _WEIGHTS[rng.integers(len(_WEIGHTS))]
        quantize = functools.partial(jc.quantize, dtype=dtype, block=block, scale_dtype=scales)
        flipped = index % 11 == 0  # as a gradient reads it
        w = jax.eval_shape(quantize, jax.ShapeDtypeStruct((n, k) if flipped else (k, n), jnp.bfloat16))
        gated: Any = {} if index % 5 else {"split": "halves", "epilogue": _EPILOGUES[2][1]()}
        yield functools.partial(gemm, trans_b=flipped, **gated), [(m, k), jax.eval_shape(jc.prepare, w)]


# With default counts.
KINDS = {
    "dense": (_dense, 260),
    "ragged": (_ragged, 260),
    "convolutions": (_convolutions, 30),
    "quantized": (_quantized, 200),
}


def _entry(kernel: kernels.Kernel) -> Entry:
    source, (first, *rest) = kernels.emit(kernel), recipes.recipe(kernel).launches
    cubin = compiler.build(source).cubin
    # XLA's graphs let no custom call overlap the one before it.
    recipe = replace(recipes.recipe(kernel), launches=(replace(first, overlaps=False), *rest))
    results = [buffer.placement.size_bytes for buffer in kernel.outputs] + [kernel.workspace_bytes]
    sizes = [(x.size_bytes, False) for x in kernel.operand_placements] + [(size, True) for size in results if size]
    return Entry(source.name, cubin, recipe.encode(cubin), tuple(sizes), len(kernel.operand_placements) - 1)


def prepare(kind: str, count: int | None) -> list[Case]:
    (generate, usual), ragged, planned = KINDS[kind], kind == "ragged", []
    for function, shapes in generate(usual if count is None else count):
        arguments = [jax.ShapeDtypeStruct(x, jnp.bfloat16) if isinstance(x, tuple) else x for x in shapes]
        if ragged:
            arguments[-1] = jax.ShapeDtypeStruct(shapes[-1], jnp.int32)
        (given,) = discovery.kernels_of(function, arguments, GPU)
        problem, configs = given.posed, shortlist.shortlist(given.posed, GPU)
        flops = 2 * problem.m * problem.n * problem.k * problem.k_repeats
        sets = timing.set_count(arguments, jax.eval_shape(function, *arguments), flops, GPU)
        # The clocks take a while to follow a kernel's power, which matters only where that is high.
        hot = problem.m > 192 and flops > 1e10 and kind == "dense"
        if hot:
            configs = configs[:12] + shortlist.neighbours(problem, configs[0])[1:8]
        configs = configs[:22] if kind in ("dense", "quantized") else configs
        plans = [kernels.plan(given.layout.sizes, given.fused, GPU, config) for config in configs]
        planned.append((Case(problem, len(_PATTERNS) if ragged else sets, 0.01 if hot else 0.0012, {}), plans))
    compiler.build_all({kernels.emit(kernel) for _, plans in planned for kernel in plans})
    return [replace(case, entries={kernel.config: _entry(kernel) for kernel in plans}) for case, plans in planned]


def _checked(returned: tuple[Any, ...]) -> Any:
    if returned[0]:
        raise RuntimeError(f"the driver returned {returned[0]!r}")
    return returned[-1]


class _Rig:
    def __init__(self) -> None:
        self.pools = [inputs.normal(_POOL_BYTES // 2).block_until_ready() for _ in range(2)]
        _checked(driver.cuCtxSetCurrent(_checked(driver.cuDevicePrimaryCtxRetain(0))))
        self.stream = _checked(driver.cuStreamCreate(1))
        self.launcher = _jax_cutlass_launcher.Launcher("libcuda.so.1")

    def graph(self, entry: Entry, sets: int, group_sizes: Sequence[jax.Array]) -> Any:
        self._launch(entry, 1, group_sizes)  # which loads the kernel
        _checked(driver.cuStreamBeginCapture(self.stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        self._launch(entry, sets, group_sizes)
        captured = _checked(driver.cuStreamEndCapture(self.stream))
        graph = _checked(driver.cuGraphInstantiate(captured, 0))
        _checked(driver.cuGraphDestroy(captured))
        return graph

    def run(self, graph: Any, repeats: int) -> None:
        for _ in range(repeats):
            _checked(driver.cuGraphLaunch(graph, self.stream))
        _checked(driver.cuStreamSynchronize(self.stream))

    def _launch(self, entry: Entry, sets: int, group_sizes: Sequence[jax.Array]) -> None:
        used = [0, 0]
        for turn in range(sets):
            buffers = []
            for size, is_result in entry.sizes:
                start = used[is_result] if used[is_result] + size <= _POOL_BYTES else 0
                buffers.append((self.pools[is_result].unsafe_buffer_pointer() + start, size, is_result))
                used[is_result] = start + math.ceil(size / 256) * 256
            if group_sizes:
                buffers[entry.last_operand] = group_sizes[turn].unsafe_buffer_pointer(), group_sizes[turn].nbytes, False
            self.launcher.launch(int(self.stream), entry.kernel, entry.cubin, entry.recipe, buffers, _STAGING)


def run(cases: list[Case]) -> Iterator[tuple[Problem, dict[jc.Config, float]]]:
    """The microseconds of each config."""
    rig = _Rig()
    for case in cases:
        problem = case.problem
        rows = problem.m if problem.demands.group_mode == "m_grouped" else problem.k
        patterns = _PATTERNS if problem.groups > 1 else ()
        sizes = jax.block_until_ready([inputs.group_sizes(rows, problem.groups, each) for each in patterns])
        graphs = {config: rig.graph(entry, case.sets, sizes) for config, entry in case.entries.items()}
        seconds = timing.medians({x: functools.partial(rig.run, graph) for x, graph in graphs.items()}, 3, case.burst_s)
        for graph in graphs.values():
            _checked(driver.cuGraphExecDestroy(graph))
        yield problem, {config: each / case.sets * 1e6 for config, each in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=("prepare", "run"))
    parser.add_argument("cases", type=Path, help="written by prepare, and read by run")
    parser.add_argument("--timings", type=Path, default="timings.pickle", help="written by run, a problem at a time")
    parser.add_argument("--count", type=int, help="of random problems")
    parser.add_argument("--kind", choices=KINDS, default="dense", help="of the problems to prepare")
    options = parser.parse_args()
    if options.stage == "prepare":
        options.cases.write_bytes(pickle.dumps(prepare(options.kind, options.count)))
        return
    with options.timings.open("wb") as file:
        for timed in run(pickle.loads(options.cases.read_bytes())):
            pickle.dump(timed, file)
            file.flush()


if __name__ == "__main__":
    main()
