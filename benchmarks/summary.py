"""The chart and the README's table, from the tables of the performance page."""

import re
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import matplotlib
from matplotlib.figure import Figure


class Selection(NamedTuple):
    title: str
    rival: str
    suite: str
    columns: str  # a pattern for their heads
    rows: str = ""  # a pattern for the whole line
    place: int = 0  # of the ratio in its cell
    table: int = 0


class Group(NamedTuple):
    title: str
    rival: str
    speeds: Sequence[float]


_DIRECTIONS = "Forward$|gradient"
SELECTIONS = (
    Selection("the zoo's whole steps, with fuse inside grad", "XLA", "training", "Speed", r"\| inside \|"),
    Selection("the zoo's whole steps, with fuse outside grad", "XLA", "training", "Speed", r"\| outside \|"),
    Selection("a head and its loss under fuse", "XLA", "loss", "^`fuse`$", "^(?!.*repair)"),
    Selection("attention and its gradients", "XLA", "attention", "XLA"),
    Selection("attention and its gradients", "cuDNN", "attention", "cuDNN", r"(× \|.*){3}"),
    Selection("attention and its gradients", "FlexAttention", "attention", "Flex"),
    Selection("a token of decoding under fuse", "XLA", "generation", "Speed", "^(?!.*(`scan`|int4))"),
    Selection("attention over a cache", "XLA", "cached_attention", "Speed"),
    Selection("training steps under fuse", "XLA", "models", "Speed"),
    Selection("products with activations, and MLP layers", "XLA", "fused", "Speed"),
    Selection("RoPE, norms of heads and other work along rows", "XLA", "row_epilogues", "Speed"),
    Selection("plain products", "XLA", "dense", _DIRECTIONS, "^(?!.*unaligned)"),
    Selection("plain products", "CUTLASS's own", "dense", _DIRECTIONS, "^(?!.*unaligned)", place=1),
    Selection("GPT-2's unaligned head", "XLA", "dense", _DIRECTIONS, "unaligned"),
    Selection("1 to 256 rows", "XLA", "decode", "M ="),
    Selection("long sums, float32, float64 and complex", "XLA", "kinds", "Speed", "^(?!.*warp family)"),
    Selection("ragged products and their gradients", "PyTorch", "ragged", _DIRECTIONS),
    Selection("ragged products", "Pallas", "ragged", "Pallas"),
    Selection("512 rows over 128 experts", "PyTorch", "ragged", "Speed", table=1),
    Selection("symmetric products under fuse", "XLA", "symmetric", "Speed", "^(?!.*Muon)"),
    Selection("Muon's update under fuse", "XLA", "symmetric", "Speed", "Muon"),
    Selection("convolutions and their gradients", "XLA", "convolutions", f"{_DIRECTIONS}|SiLU", "^(?!.*(ViT|stem))"),
    Selection("depthwise and narrow groups, with both gradients", "XLA", "depthwise", "Speed", "^(?!.*(Mamba|stride))"),
    Selection("4-bit weights, 1 and 16 rows", "XLA", "quantized", "4"),
    Selection("4-bit weights, 1 and 16 rows", "XLA in bfloat16", "quantized", "4", place=1),
    Selection("int4 weights, 1 and 16 rows", "PyTorch", "quantized", "int4", place=2),
    Selection("int8 weights, 1 and 16 rows", "XLA", "quantized", "int8"),
    Selection("4-bit and int8 weights, 4096 rows", "XLA in bfloat16", "dequantizing", "4|8"),
    Selection("fp8 and int8 with scales", "XLA", "quantized", "8", table=2),
    Selection("fp8 with scales", "PyTorch", "quantized", "fp8", place=1, table=2),
)


def _speeds(selection: Selection, text: str) -> list[float]:
    head, _, *lines = re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE)[selection.table].splitlines()
    cases = [x for x in lines if re.search(selection.rows, x) and not x.startswith(("| Geometric mean", "| Least"))]
    return [
        float(re.findall(r"([\d.]+)×", cell)[selection.place])
        for line in cases
        for title, cell in zip(head.split("|"), line.split("|"), strict=True)
        if re.search(selection.columns, title.strip())
    ]


def groups(blocks: Mapping[str, str]) -> list[Group]:
    """`blocks` holds what each benchmark printed. One that has not been run is left out."""
    return [Group(x.title, x.rival, _speeds(x, blocks[x.suite])) for x in SELECTIONS if blocks[x.suite].strip()]


def table(groups: Sequence[Group]) -> str:
    lines = ["| Cases | Count | Against | Geometric mean | Worst | Best |", "|---|--:|---|--:|--:|--:|"]
    for title, rival, speeds in groups:
        figures = " | ".join(f"{summary(speeds):.2f}×" for summary in (statistics.geometric_mean, min, max))
        lines.append(f"| {title} | {len(speeds)} | {rival} | {figures} |")
    return "\n".join(lines)


def draw(groups: Sequence[Group], path: Path) -> None:
    figure = Figure(figsize=(9.5, 1.2 + 0.3 * len(groups)), layout="constrained")
    axes = figure.subplots()
    for row, (_, _, speeds) in enumerate(groups):
        heights = [row + (index * 0.618 % 1 - 0.5) / 2 for index in range(len(speeds))]
        axes.scatter(speeds, heights, 12, ["#d55e00" if x < 1 else "#0072b2" for x in speeds], alpha=0.7, linewidths=0)
        mean = statistics.geometric_mean(speeds)
        axes.vlines(mean, row - 0.38, row + 0.38, "black")
        axes.text(1.01, row, f"{mean:.2f}×", va="center", transform=axes.get_yaxis_transform())
    axes.axvline(1, color="gray", linewidth=0.8, zorder=0)
    axes.set(xscale="log", xlabel="speed: a dot for each case, orange if it loses, and a bar for their geometric mean")
    least, most = axes.get_xlim()
    ticks = [x for x in (0.25, 0.5, 0.7, 1, 1.5, 2, 3, 5, 10, 20) if least <= x <= most]
    axes.set_xticks(ticks, [f"{x}×" for x in ticks])
    axes.set_yticks(range(len(groups)), [f"{title}, against {rival}" for title, rival, _ in groups])
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.hashsalt": "jax-cutlass", "svg.fonttype": "none"}):  # the same bytes each time
        figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)
