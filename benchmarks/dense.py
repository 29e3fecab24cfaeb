"""Plain bf16 products of real models, forward and in both gradient layouts, against XLA."""

import argparse
import functools
import statistics

import jax
import timing

import jax_cutlass as jc

# Rows, K and N.
SHAPES = {
    "square": [(8192, 8192, 8192)],
    "Llama-3 8B": [
        (8192, 4096, 6144),
        (8192, 4096, 4096),
        (4096, 4096, 28672),
        (4096, 14336, 4096),
        (4096, 4096, 128256),
        (1999, 4096, 4096),
        (1999, 14336, 4096),
    ],
    "Llama-3 70B": [
        (4096, 8192, 10240),
        (4096, 28672, 8192),
        (8192, 8192, 1280),
        (8192, 1024, 8192),
        (8192, 3584, 8192),
    ],
    "Qwen3 0.6B": [
        (8192, 1024, 4096),
        (8192, 2048, 1024),
        (4096, 1024, 6144),
        (24576, 3072, 1024),
        (4096, 1024, 151936),
    ],
    "GPT-2": [(8192, 768, 2304), (8192, 768, 768), (8192, 768, 3072), (8192, 3072, 768), (24576, 768, 768)],
    "DeepSeek-V3": [(8192, 7168, 576)],
}
UNALIGNED = (8192, 768, 50257)
LAYOUTS = ("forward", "input gradient", "weight gradient")


def measure(rows: int, k: int, n: int, layout: str, rounds: int) -> tuple[float, float]:
    """The microseconds of XLA and of this library."""
    x, w, g = (rows, k), (k, n), (rows, n)
    left, right = {"forward": (x, w), "input gradient": (g, w), "weight gradient": (x, g)}[layout]
    trans_a, trans_b = layout == "weight gradient", layout == "input gradient"

    def xla(a: jax.Array, b: jax.Array) -> jax.Array:
        return (a.T if trans_a else a) @ (b.T if trans_b else b)

    ours = functools.partial(jc.gemm, trans_a=trans_a, trans_b=trans_b, implementation="cutlass")
    sets = timing.input_sets(lambda: (timing.normal(*left), timing.normal(*right, scale=k**-0.5)), 2 * rows * k * n)
    results = timing.race({"xla": xla, "ours": ours}, sets, rounds)
    return results["xla"].microseconds, results["ours"].microseconds


def row(model: str, shape: tuple[int, int, int], layouts: tuple[str, ...], rounds: int) -> list[float]:
    rows, k, n = shape
    floor = timing.floor_us(2 * rows * k * n, 2 * (rows * k + k * n + rows * n))
    times = [measure(*shape, layout, rounds) for layout in layouts]
    cells = [f"{ours:.1f} µs, {xla / ours:.2f}×, {floor / ours:.0%}" for xla, ours in times]
    print(f"| {model} | {rows}×{k}→{n} | {' | '.join(cells)} |", flush=True)
    return [xla / ours for xla, ours in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument(
        "--shape",
        type=int,
        nargs=3,
        action="append",
        metavar=("ROWS", "K", "N"),
        help="in place of the suite",
    )
    options = parser.parse_args()
    print(f"{timing.setting()}\nEach cell: time, speed over XLA's, and the floor's share of the time.\n")
    print(f"| Model | Rows×K→N | {' | '.join(map(str.capitalize, LAYOUTS))} |\n|---|---|--:|--:|--:|")
    ratios = []
    for model, shapes in ({"": options.shape} if options.shape else SHAPES).items():
        for shape in shapes:
            ratios += row(model, shape, LAYOUTS, options.rounds)
    if not options.shape:
        row("GPT-2 head, unaligned", UNALIGNED, LAYOUTS, options.rounds)
    print(
        f"\n{len(ratios)} cases: geometric mean {statistics.geometric_mean(ratios):.3f}×, "
        f"from {min(ratios):.2f}× to {max(ratios):.2f}×"
    )


if __name__ == "__main__":
    main()
