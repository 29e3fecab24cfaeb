"""Defines the `jax-cutlass` command and registers its subcommands."""

import typer

from jax_cutlass.cli import cache, doctor, kernels, profile, tune

app = typer.Typer(
    help="CUTLASS kernels for JAX.", no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)
app.command()(doctor.doctor)
app.command("list")(kernels.list_)
app.command()(kernels.emit)
app.command()(profile.profile)
app.command()(tune.tune)
app.add_typer(cache.app, name="cache")
