"""The command line."""

import typer

from jax_cutlass import _doctor

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """CUTLASS kernels for JAX."""


@app.command()
def doctor() -> None:
    """Say what was found, and how to fix what was not. Exits with 1 if anything is marked FAIL."""
    failed = False
    for name, finding in _doctor.examine():
        typer.echo(f"{finding.status:<5} {name:<9} {finding.text}")
        if finding.fix:
            typer.echo(f"{'':<15} {finding.fix}")
        failed |= finding.status == "FAIL"
    raise typer.Exit(int(failed))
