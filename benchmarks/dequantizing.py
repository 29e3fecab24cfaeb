"""Quantized weights under "auto": by many rows, dequantized by hand under `fuse`, and beside float32."""

import argparse
import functools
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import races
from weights import BF16, F32, FORMATS, LLAMA, Shape, calls, copies, in_turn, jax_run, widened

import jax_cutlass as jc
from jax_cutlass.runtime import compiler
from jax_cutlass.tuning import inputs, timing

WEIGHTS = "int4", "MXFP4", "NVFP4", "int8"
ERRORS = {BF16: 6e-3, F32: 1e-3}  # So much is allowed. Code by hand also rounds its scales, and XLA's float32 is TF32.


def by_hand(x: jax.Array, w: jc.QuantizedArray) -> jax.Array:
    """The product as a user would write it, given the arrays of a quantized weight."""
    if w.block[0] == -1:
        return x @ w.values.astype(x.dtype) * w.scales
    y = x @ widened(w, x.dtype)
    return y if w.tensor_scale is None else (y * w.tensor_scale).astype(x.dtype)


FUNCTIONS: dict[str, Callable[..., jax.Array]] = {
    "array": jc.gemm,
    "fused": jc.fuse(by_hand),
    "xla": by_hand,
    "plain": jnp.matmul,
}


class Cell(NamedTuple):
    shape: Shape
    dtype: Any
    name: str  # The weight's format.
    contenders: Sequence[str]

    def operands(self, x: jax.Array, w: jax.Array) -> tuple[jc.QuantizedArray, jax.Array]:
        """Returns the quantized weight, and the product in float32."""
        form = FORMATS[self.name]
        q = jc.quantize(w, form.dtype, block=form.block)
        exact = jnp.matmul(x.astype(F32), q.astype(F32).dequantize(), precision="highest")
        return q, exact

    def draw(self) -> tuple[jax.Array, jax.Array]:
        m, k, n = self.shape
        return inputs.normal(m, k, dtype=self.dtype), inputs.normal(k, n, scale=k**-0.5, dtype=self.dtype)


def measured(cells: Sequence[Cell], rounds: int) -> Iterator[dict[str, float]]:
    """Yields the microseconds of each cell's contenders. Raises if one of them is wrong."""
    programs = {}
    with compiler.threads() as pool:
        for cell in cells:
            x, w = jax.eval_shape(cell.draw)
            lowered = jax.jit(cell.operands).lower(x, w)
            programs[cell, "operands"], q = (
                pool.submit(lowered.compile, timing.UNTUNED),
                jax.eval_shape(cell.operands, x, w)[0],
            )
            for who in cell.contenders:
                turns = jax.jit(functools.partial(in_turn, FUNCTIONS[who], calls(cell.shape)))
                weights = [w if who == "plain" else q] * copies(cell.shape)
                programs[cell, who] = pool.submit(turns.lower(x, weights).compile)
    for cell in cells:
        x, w = cell.draw()
        (q, exact), runs = programs[cell, "operands"].result()(x, w), {}
        for who in cell.contenders:
            own, program = w if who == "plain" else q, programs[cell, who].result()
            weights = [jax.device_put(own, may_alias=False) for _ in range(copies(cell.shape))]
            runs[who] = functools.partial(jax_run, program, x, weights)
            if (
                who != "plain"
                and not (error := races.relative_error(program(x, weights)[0], exact)) < ERRORS[cell.dtype]
            ):
                raise AssertionError(f"{who} is wrong for {cell}: the relative error is {error}")
        yield {who: seconds / calls(cell.shape) * 1e6 for who, seconds in timing.medians(runs, rounds).items()}


def print_table(
    lines: Sequence[Sequence[Cell]], times: Iterator[Mapping[str, float]], *ratios: tuple[str, str]
) -> None:
    """Each cell has the time on a `QuantizedArray`, and then each ratio of two contenders' times."""
    print(f"\n| M×K→N | {' | '.join(cell.name for cell in lines[0])} |\n|---|{'--:|' * len(lines[0])}")
    found = []
    for line in lines:
        own = [each for _, each in zip(line, times)]
        found.append([[each[x] / each[y] for x, y in ratios] for each in own])
        cells = (
            ", ".join([f"{each['array']:.1f} µs", *(f"{x:.2f}×" for x in row)]) for each, row in zip(own, found[-1])
        )
        print("| {}×{}→{} |".format(*line[0].shape), " | ".join(cells), "|", flush=True)
    means = (", ".join(f"{statistics.geometric_mean(x):.2f}×" for x in zip(*column)) for column in zip(*found))
    print(f"| Geometric mean | {' | '.join(means)} |\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--shape", type=int, nargs=2, action="append", metavar=("K", "N"), help="in place of Llama's")
    options = parser.parse_args()
    print(races.setting(options.rounds))
    shapes = options.shape or LLAMA
    many = [[Cell((4096, k, n), BF16, x, ("array", "fused", "plain")) for x in WEIGHTS] for k, n in shapes]
    few = [[Cell((16, k, n), BF16, x, ("array", "fused")) for x in WEIGHTS] for k, n in shapes[1:3]]
    wide = [
        [Cell((m, k, n), F32, x, ("array", "fused", "xla")) for x in WEIGHTS[::3]]
        for k, n in shapes[1:3]
        for m in (1, 8, 32)
    ]
    times = measured([cell for line in (*many, *few, *wide) for cell in line], options.rounds)
    print("Each cell has a `QuantizedArray`'s time, its speed over XLA in bfloat16, and the time by hand over it.")
    print_table(many, times, ("plain", "array"), ("fused", "array"))
    print("By few rows, each cell has the first and the last of those.")
    print_table(few, times, ("fused", "array"))
    print("With float32 rows and scales, the speed is over XLA on the same code by hand.")
    print_table(wide, times, ("xla", "array"), ("fused", "array"))


if __name__ == "__main__":
    main()
