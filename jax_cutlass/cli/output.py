"""Prints rows as a table, JSON or CSV, and turns errors into messages and exit codes."""

import contextlib
import csv
import json
import math
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import rich.box
import rich.console
import rich.table
import typer

from jax_cutlass.plan.tuning_file import TuningFileError
from jax_cutlass.runtime.toolchain import CompileError, ToolchainError
from jax_cutlass.tuning.bench import NoGpu

Row = Mapping[str, Any]
Form = Literal["table", "json", "csv"]


@contextlib.contextmanager
def reporting() -> Iterator[None]:
    """Prints warnings and expected errors without a traceback. Bad input exits with 2, and failed work with 1."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: typer.echo(f"Warning: {message}", err=True)
        try:
            yield
        except BrokenPipeError:
            raise
        except (ValueError, NotImplementedError, OSError, NoGpu, CompileError, ToolchainError) as error:
            typer.echo(f"Error: {error}", err=True)
            is_input = isinstance(error, ValueError | NotImplementedError) and not isinstance(error, TuningFileError)
            raise typer.Exit(1 + is_input) from error


def show(rows: Sequence[Row], form: Form, hidden: Sequence[str] = (), shared: Sequence[str] = ()) -> None:
    """Prints the rows to the standard output. JSON and CSV have every column.

    A table drops empty columns and those in `hidden`. A column in `shared` that has the same value in every row is
    printed once, above the table.
    """
    columns = dict.fromkeys(name for row in sorted(rows, key=len, reverse=True) for name in row)
    rows = [{name: _plain(row.get(name)) for name in columns} for row in rows]
    if form == "json":
        typer.echo(json.dumps(rows, indent=2))
    elif form == "csv" and rows:
        writer = csv.DictWriter(sys.stdout, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    elif rows:
        names = [name for name in rows[0] if name not in hidden and any(row[name] is not None for row in rows)]
        constant = [name for name in names if name in shared and len({row[name] for row in rows}) == 1]
        if constant:
            typer.echo(", ".join(f"{name}: {_cell(rows[0][name])}" for name in constant))
        _table(rows, [name for name in names if name not in constant])


def _table(rows: Sequence[Row], names: Sequence[str]) -> None:
    table = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in names:
        is_number = any(isinstance(row[name], int | float) for row in rows)
        title = name.replace("microseconds", "µs").replace("tflops", "TFLOP/s").replace("gbps", "GB/s")
        table.add_column(title.replace("_", " "), justify="right" if is_number else "left")
    for row in rows:
        table.add_row(*(_cell(row[name]) for name in names))
    # The console is too wide to shorten any cell, since a config's name that is cut cannot be pasted.
    console = rich.console.Console(width=10**4, markup=False, highlight=False)
    with console.capture() as captured:
        console.print(table)
    typer.echo("\n".join(line.rstrip() for line in captured.get().splitlines()))


def _plain(value: Any) -> Any:
    """Returns the value in a form that JSON can hold: a finite number, a string or None."""
    if isinstance(value, float):
        return float(f"{value:.12g}") if math.isfinite(value) else None
    return value if isinstance(value, int | str | None) else str(value).strip("()")


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.1f}" if abs(value) >= 10 else f"{value:.2f}" if abs(value) >= 0.1 else f"{value:.2g}"
    return "" if value is None else str(value)
