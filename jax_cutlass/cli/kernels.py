"""Implements `jax-cutlass list` and `jax-cutlass emit`, which show kernels and need no GPU."""

import fnmatch
from dataclasses import asdict
from typing import Annotated, Any, Literal

import typer

from jax_cutlass.api.configs import OPERATIONS, offered
from jax_cutlass.backends import kernels
from jax_cutlass.cli import kinds, options, output, values
from jax_cutlass.plan.config import Config
from jax_cutlass.plan.maths import DTYPES
from jax_cutlass.runtime import compiler
from jax_cutlass.tuning import discovery

_EXTENTS = {**dict.fromkeys("mnk", "4096"), "input": "256x256", "channels": "256", "features": "256", "filter": "3"}
OperationName = Literal["gated", *OPERATIONS]  # type: ignore[valid-type]
Code = Literal["cuda", "ptx", "sass"]


@options.command()
def list_(
    form: output.Form,
    pattern: Annotated[str, typer.Argument(help="A part of the name, or a pattern such as 'hopper*128x256*'.")] = "*",
    arch: options.Arch = None,
    op: Annotated[OperationName, typer.Option(case_sensitive=False, help="The operation.")] = "gemm",
    dtype: Annotated[str, typer.Option(help="Of the operands.")] = "bfloat16",
    precision: Annotated[str, typer.Option(help="default or highest.")] = "default",
) -> None:
    """List the kernels for an architecture, an operation and a dtype. Exits with 1 if none matches.

    The collective family is listed for a pattern that starts with `cutlass`, and the direct one for `direct`.
    """
    arch = f"sm{options.gpu_of(arch).capability}"
    dtype = values.read("--dtype", dtype, values.dtype)
    level, gated = values.read("--precision", precision, values.precision), op == "gated"
    family = options.family_of(pattern.lower()) if dtype in DTYPES else "collective"
    found = offered(arch, dtype, level, gated, "gemm" if gated else op, family, dtype not in DTYPES)
    wanted = pattern.lower() if options.is_pattern(pattern) else f"*{pattern.lower()}*"
    rows = [
        {"name": config.name, "arch": arch, "op": op, "dtype": dtype, "family": config.family}
        | asdict(config)
        | {"stages": each.stages or None, "threads": each.shape.threads, "shared_bytes": each.shared_bytes}
        for config, each in found.items()
        if fnmatch.fnmatchcase(config.name, wanted)
    ]
    in_name = [name for name in ("family", *asdict(Config())) if name != "stages"]
    output.show(rows, form, hidden=in_name, shared=["arch", "op", "dtype"])
    if not rows:
        typer.echo(f"None of the {len(found)} kernels for {dtype} on {arch} matches {pattern!r}.", err=True)
        raise typer.Exit(1)


@options.command(*options.FIELDS)
def emit(
    form: output.Form,
    name: Annotated[str | None, typer.Argument(help="A config. By default the one that the problem gets.")] = None,
    code: Annotated[Code, typer.Option("--format", case_sensitive=False, help="What to print.")] = "cuda",
    arch: options.Arch = None,
    **given: Any,
) -> None:
    """Print a kernel's CUDA source, PTX or SASS, with its registers and shared memory. Extents have large defaults."""
    gpu = options.gpu_of(arch)
    op = given["op"] and values.sweep("--op", given["op"], kinds.read_op)[0]
    required = kinds.required(op or kinds.implied([field for field in given if given[field]]))
    if not {*required} <= _EXTENTS.keys():
        raise ValueError("emit takes products and convolutions. For attention, use explain(..., compile=True)")
    problem, *others = options.problems_of(given | {each: given[each] or _EXTENTS[each] for each in required})
    if others:
        raise ValueError(f"The options describe {1 + len(others)} problems, and emit takes one: give single values")
    with problem.settings():
        function = problem.on_kernel(Config.parse(name.lower()) if name else None)
        found = discovery.kernels_of(function, problem.arguments, gpu)
    if not found:
        raise ValueError("JAX_CUTLASS_DISABLE is set, so there is no kernel: unset it")
    kernel, source = found[0], kernels.emit(found[0])
    binary = compiler.build(source)
    text = source.text if code == "cuda" else compiler.ptx(source) if code == "ptx" else compiler.sass(binary)
    facts = {
        "config": kernel.config.name,
        "arch": f"sm{gpu.capability}",
        "kernel": source.name,
        "threads": kernel.resources.shape.threads,
        "registers": binary.registers(source.name),
        "spilled_bytes": binary.spilled_bytes,
        "shared_bytes": kernel.resources.shared_bytes,
    }
    if form == "table":
        typer.echo("".join(f"// {name.replace('_', ' ')}: {value}\n" for name, value in facts.items()) + text)
    else:
        output.show([facts | {"format": code, "code": text}], form)
