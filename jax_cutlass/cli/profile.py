"""Implements `jax-cutlass profile`, which times and verifies kernels."""

from pathlib import Path
from typing import Annotated, Any

import typer

from jax_cutlass.cli import options, output, plot
from jax_cutlass.cli.problems import Problem
from jax_cutlass.cli.profiler import Baseline, Measurement, Profiler, Reference
from jax_cutlass.tuning import bench, progress, timing


@options.command(*options.FIELDS, options.FILE)
def profile(
    form: output.Form,
    config: Annotated[
        str | None, typer.Option(help="Names, patterns such as '*pingpong*', all, or auto: the library's choice.")
    ] = None,
    baseline: Annotated[
        Baseline,
        typer.Option(case_sensitive=False, help="XLA as it is, cuBLAS's default or best algorithm, or cuDNN's best."),
    ] = "xla",
    verify: Annotated[
        Reference, typer.Option(case_sensitive=False, help="Against the baseline, or float64 on the host.")
    ] = "baseline",
    rounds: Annotated[int, typer.Option(min=1, help="Each time is the median of so many.")] = 9,
    chart: Annotated[Path | None, typer.Option("--plot", help="Draw speed-ups and a roofline into this file.")] = None,
    **given: Any,
) -> None:
    """Time kernels against a baseline, and verify them. Exits with 1 if any is incorrect or failed, or if none ran."""
    problems = options.problems_of(given | {"config": config})
    if chart:
        plot.check(chart)
    gpu = bench.require_gpu()
    profiler, rows = Profiler(gpu, baseline, verify, rounds), []
    try:
        with progress.bar("Profiling") as bar:
            bar.extend(len(problems))
            for problem, selectors in problems.items():
                with bar.step(str(problem)):
                    configs = options.selected(problem, selectors, gpu)
                    unmatched = Measurement(None, "not supported", f"no config matches {', '.join(selectors)}")
                    found = profiler.measure(problem, configs, bar.advance) if configs else [unmatched]
                    rows += [(problem, _row(problem, each, gpu.model)) for each in found]
    finally:  # What was measured before an interruption is printed too.
        output.show([row for _, row in rows], form, shared=["gpu", "baseline", *options.OPTIONAL])
    timed = [(problem, row) for problem, row in rows if row["microseconds"]]
    if chart and timed:
        plot.draw(chart, timed, gpu)
    if not timed or any(row["verdict"] in ("incorrect", "failed") for _, row in rows):
        raise typer.Exit(1)


def _row(problem: Problem, found: Measurement, gpu: str) -> dict[str, Any]:
    ours, baseline = found.microseconds, found.baseline_microseconds
    return vars(problem) | {
        "config": found.config,
        "microseconds": ours,
        "tflops": ours and problem.flops / ours / 1e6,
        "gbps": ours and timing.size_of([problem.arguments, problem.result]) / ours / 1e3,
        "baseline": found.baseline,
        "baseline_microseconds": baseline,
        "speedup": baseline / ours if ours and baseline else None,
        "error": found.error,
        "verdict": found.verdict,
        "note": found.note,
        "gpu": gpu,
    }
