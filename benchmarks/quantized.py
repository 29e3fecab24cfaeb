"""Quantized products against XLA and PyTorch, on prepared weights. It needs PyTorch.

The last table takes nearly three minutes to compile, on 16 cores.
"""

import argparse
import functools
import os
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs memory too

import graphs
import jax
import jax.numpy as jnp
import races
import torch
from weights import BF16, E4M3, F32, FORMATS, LLAMA, Shape, calls, copies, in_turn, jax_run, widened

import jax_cutlass as jc
from jax_cutlass.runtime import compiler
from jax_cutlass.tuning import bench, discovery, inputs, timing

TRAINING = ((8192, 4096, 6144), (8192, 14336, 4096), (8192, 2048, 7168))
TABLES = {
    "few": "Each cell has the time, the speed over XLA on the same quantized weights, and that over XLA in bfloat16.\n"
    "Those of int4 end with the speed over PyTorch's `_weight_int4pack_mm`.",
    "many": "By many rows, each cell has the time and the speed over XLA in bfloat16.",
    "training": "With two 8-bit operands, each cell has the time, the speed over XLA's, and for fp8 that over\n"
    "`torch._scaled_mm`. Sums are promoted.",
}
ERROR = 4e-3  # allowed. Rounding the weights and the result to bfloat16 gives 2.4e-3.
Run = Callable[[int], None]


def xla(x: Any, w: jc.QuantizedArray) -> jax.Array:
    """As a user would write it. Beside quantized activations the weight is [n, k], which tensor cores need."""
    if not isinstance(x, jc.QuantizedArray):
        y = (x @ w.values.astype(BF16)) * w.scales if w.block[0] == -1 else x @ widened(w, BF16)
        return (y if w.tensor_scale is None else y * w.tensor_scale).astype(BF16)
    if x.block[1] != -1:
        return widened(x, BF16) @ widened(w, BF16).T
    sums = jnp.matmul(x.values, w.values.T, preferred_element_type=F32 if w.values.dtype == E4M3 else jnp.int32)
    return (sums * x.scales * w.scales.T).astype(BF16)


FUNCTIONS: dict[str, Callable[..., jax.Array]] = {
    "ours": functools.partial(jc.gemm, implementation="cutlass"),
    "xla": xla,
    "bf16": jnp.matmul,
}


@functools.partial(jax.jit, static_argnums=0)
def operands(name: str, x: Any, w: jax.Array) -> tuple[dict[str, Any], jax.Array]:
    """Each function's, and the product in float32."""
    form = FORMATS[name]
    q = jc.quantize(w, form.dtype, block=form.block)
    x = jc.quantize(x, form.dtype, block=form.left) if form.left else x
    exact = jnp.matmul(jnp.asarray(x.astype(F32)), q.astype(F32).dequantize(), precision="highest")
    return {"ours": (x, jc.prepare(q)), "xla": (x, q.mT if form.left else q)}, exact


def torch_call(name: str, shape: Shape) -> Callable[[], Any]:
    """On random operands of its own."""
    (m, k, n), uniform = shape, functools.partial(torch.rand, device="cuda")
    if name == "int4":
        packed = torch._convert_weight_to_int4pack((256 * uniform(n, k // 2)).to(torch.uint8), 8)
        x, tables = torch.randn(m, k, device="cuda").bfloat16(), uniform(k // 128, n, 2).bfloat16()
        return lambda: torch._weight_int4pack_mm(x, packed, 128, tables)
    a, b = ((110 * torch.randn(rows, k, device="cuda")).clamp(-448, 448).to(torch.float8_e4m3fn) for rows in (m, n))
    by_rows = name == "fp8 rows"
    scales = (uniform(m, 1), uniform(1, n)) if by_rows else (uniform(k // 128, m).T, uniform(n // 128, k // 128).T)
    return lambda: torch._scaled_mm(a, b.T, *scales, out_dtype=torch.bfloat16)


def torch_run(name: str, shape: Shape) -> Run:
    products = [torch_call(name, shape) for _ in range(copies(shape))]
    return graphs.replay_of(products * (calls(shape) // len(products)))


class Line(NamedTuple):
    shape: Shape
    entries: Sequence[tuple[str, str]]  # who computes, and in which format


def _plain(shape: Shape) -> tuple[Any, ...]:
    return jax.ShapeDtypeStruct(shape[:2], BF16), jax.ShapeDtypeStruct(shape[1:], BF16)


def compiled(lines: Sequence[Line]) -> dict[tuple[Shape, str, str], Future[Any]]:
    """The program of each entry, and under "operands" the one that makes a format's."""
    gpu, programs = bench.require_gpu(), {}
    keys = [(shape, who, name) for shape, entries in lines for who, name in entries if who != "torch"]
    types = {
        (shape, who, name): operands.eval_shape(name, *_plain(shape))[0][who] if name else _plain(shape)
        for shape, who, name in keys
    }
    ours = [key for key in keys if key[1] == "ours"]
    compiler.build_all({x for key in ours for x in discovery.sources_of(FUNCTIONS["ours"], types[key], gpu)})
    with compiler.threads() as pool:
        for shape, who, name in sorted(keys, key=lambda key: key[1] == "ours"):  # XLA's take longest
            x, w = types[shape, who, name]
            lowered = jax.jit(functools.partial(in_turn, FUNCTIONS[who], calls(shape))).lower(x, [w] * copies(shape))
            programs[shape, who, name] = pool.submit(lowered.compile)
        for shape, _, name in ours:
            programs[shape, "operands", name] = pool.submit(
                operands.lower(name, *_plain(shape)).compile, timing.UNTUNED
            )
    return programs


def measured(lines: Sequence[Line], rounds: int) -> Iterator[dict[tuple[str, str], float]]:
    """Microseconds. Raises if a result of ours is wrong."""
    programs = compiled(lines)
    for shape, entries in lines:
        plain = inputs.normal(*shape[:2]), inputs.normal(*shape[1:], scale=shape[1] ** -0.5)
        made = {name: programs[shape, "operands", name].result()(*plain) for who, name in entries if who == "ours"}
        runs: dict[tuple[str, str], Run] = {}
        for who, name in entries:
            if who == "torch":
                runs[who, name] = torch_run(name, shape)
                continue
            x, w = made[name][0][who] if name else plain
            program = programs[shape, who, name].result()
            weights = [jax.device_put(w, may_alias=False) for _ in range(copies(shape))]
            runs[who, name] = functools.partial(jax_run, program, x, weights)
            if who == "ours" and not (error := races.relative_error(program(x, weights)[0], made[name][1])) < ERROR:
                raise AssertionError(f"{name} is wrong for {shape}: the relative error is {error}")
        yield {entry: seconds / calls(shape) * 1e6 for entry, seconds in timing.medians(runs, rounds).items()}


def print_table(lines: Sequence[Line], times: Iterator[Mapping[tuple[str, str], float]]) -> None:
    """A cell for each format: our time, and our speed over each rival's."""
    entries, ratios = lines[0].entries, dict[tuple[str, str], list[float]]()
    rivals = {
        name: [(who, x) for who, x in entries if who != "ours" and x in (name, "")] for who, name in entries if name
    }
    print(f"\n| M×K→N | {' | '.join(rivals)} |\n|---|{'--:|' * len(rivals)}")
    for ((m, k, n), _), found in zip(lines, times):
        cells = []
        for name, others in rivals.items():
            speeds = [found[other] / found["ours", name] for other in others]
            for (who, _), speed in zip(others, speeds):
                ratios.setdefault((name, who), []).append(speed)
            cells.append(", ".join([f"{found['ours', name]:.1f} µs", *(f"{speed:.2f}×" for speed in speeds)]))
        print(f"| {m}×{k}→{n} | {' | '.join(cells)} |", flush=True)
    means = (
        ", ".join(f"{statistics.geometric_mean(ratios[name, who]):.2f}×" for who, _ in others)
        for name, others in rivals.items()
    )
    print(f"| Geometric mean | {' | '.join(means)} |\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--rows", type=int, nargs="+", default=(1, 16), help="of the table of few")
    parser.add_argument("--shape", type=int, nargs=2, action="append", metavar=("K", "N"), help="in place of Llama's")
    options = parser.parse_args()
    print(races.setting(options.rounds, f"PyTorch {torch.__version__}"))
    weights, both = ([name for name, form in FORMATS.items() if bool(form.left) == x] for x in (False, True))
    few = [(who, name) for name in weights for who in ("ours", "xla")] + [("bf16", ""), ("torch", "int4")]
    many = [("ours", name) for name in weights] + [("bf16", "")]
    eight = [(who, name) for name in both for who in ("ours", "xla")] + [("torch", name) for name in both[:2]]
    lines = {
        "few": [Line((m, k, n), few) for m in options.rows for k, n in options.shape or LLAMA],
        "many": [Line((4096, k, n), many) for k, n in options.shape or LLAMA],
        "training": [Line(shape, eight) for shape in TRAINING],
    }
    for name in options.tables:
        print(TABLES[name])
        print_table(lines[name], measured(lines[name], options.rounds))


if __name__ == "__main__":
    main()
