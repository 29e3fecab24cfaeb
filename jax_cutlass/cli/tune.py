"""Implements `jax-cutlass tune`, which writes each problem's fastest kernel to a tuning file."""

from pathlib import Path
from typing import Annotated, Any

import typer

from jax_cutlass.cli import options, output
from jax_cutlass.cli.problems import Problem
from jax_cutlass.fusion.functions import Function
from jax_cutlass.runtime import environment
from jax_cutlass.tuning import bench, discovery, search, tuner
from jax_cutlass.tuning.tunable import Tunable


@options.command(*options.FIELDS, options.FILE)
def tune(
    form: output.Form,
    target: Annotated[
        Path | None, typer.Option("--output", "-o", help="The tuning file. By default the one that programs read.")
    ] = None,
    budget: Annotated[float | None, typer.Option(min=0, help="Seconds after which no new work begins.")] = None,
    retune: Annotated[bool, typer.Option("--retune", help="Also tune problems that have entries.")] = False,
    collective: Annotated[bool, typer.Option("--collective", help="Also try CUTLASS's own kernels, by nvcc.")] = False,
    **given: Any,
) -> None:
    """Find the fastest kernel for each problem, and write it to a tuning file. Exits with 1 if a candidate failed."""
    problems = options.problems_of(given)
    gpu, path = bench.require_gpu(), tuner.file_of(target)
    keys: dict[Problem, list[str]] = {}

    def find() -> list[Tunable]:
        tasks = []
        for problem in problems:
            with problem.settings():
                own = discovery.tasks(Function(problem.on_kernel(), problem.arguments), gpu)
            keys[problem] = [task.key for task in own]
            tasks += own
        return tasks

    outcomes = {each.problem: each for each in tuner.tune(find, gpu, path, budget, retune, True, collective)}
    rows = [_row(problem, outcomes[key], gpu.model) for problem, own in keys.items() for key in own]
    output.show(rows, form, hidden=["problem", "heuristic_config"], shared=["gpu", *options.OPTIONAL])
    typer.echo(f"The results are in {path}.", err=True)
    if path != environment.tuning_file():
        typer.echo("Set JAX_CUTLASS_TUNING_FILE to it for programs to use them.", err=True)
    found = outcomes.values()
    if any(each.status == "failed" or each.rejected for each in found) or not any(each.path for each in found):
        raise typer.Exit(1)


def _row(problem: Problem, outcome: search.Outcome, gpu: str) -> dict[str, Any]:
    names = ("status", "path", "config", "microseconds", "heuristic_config", "heuristic_microseconds")
    found = {name: getattr(outcome, name) for name in (*names, "xla_microseconds")}
    note = "; ".join(filter(None, [outcome.reason, *outcome.rejected])) or None
    return vars(problem) | found | {"note": note, "problem": outcome.problem, "gpu": gpu}
