"""Implements `jax-cutlass cache`, which shows, clears and fills the cache of compiled kernels."""

from collections.abc import Collection
from dataclasses import replace
from typing import Annotated, Any

import typer

from jax_cutlass.cli import options, output
from jax_cutlass.cli.problems import Problem
from jax_cutlass.runtime import compiler, environment, toolchain
from jax_cutlass.runtime.cache import Cache
from jax_cutlass.tuning.configs import AnyConfig

app = typer.Typer(help="Show, clear or fill the cache of compiled kernels.", no_args_is_help=True)


@app.command()
@options.command()
def show(form: output.Form) -> None:
    """Say where the cache is, and how full."""
    cache = Cache.default()
    sizes = [status.st_size for _, status in cache.entries()]
    row = {"folder": cache.folder, "kernels": len(sizes), "bytes": sum(sizes), "capacity_bytes": cache.capacity}
    output.show([row], form)


@app.command()
@options.command()
def clear(form: output.Form) -> None:
    """Remove the compiled kernels. A tuning file in the folder stays, as any other file does."""
    cache = Cache.default()
    sizes = cache.clear()
    output.show([{"folder": cache.folder, "removed_kernels": len(sizes), "removed_bytes": sum(sizes)}], form)


@app.command()
@options.command(*options.FIELDS, options.FILE)
def fill(
    form: output.Form,
    config: Annotated[str | None, typer.Option(help="As for profile.")] = None,
    arch: options.Arch = None,
    multiprocessors: Annotated[
        int | None, typer.Option(min=1, help="Of that GPU, as its `doctor` says. By default a typical count.")
    ] = None,
    model: Annotated[
        str | None, typer.Option("--gpu", help="Its model, for the tuning file's entries to count.")
    ] = None,
    **given: Any,
) -> None:
    """Compile the kernels of problems ahead of time, for any GPU. It needs none."""
    gpu = options.gpu_of(arch)
    if model and model != gpu.model:  # What the driver says of this machine's GPU does not hold for that one.
        gpu = replace(gpu, model=model, double_ratio=None)
    gpu = replace(gpu, multiprocessors=multiprocessors or gpu.multiprocessors)
    planned: list[tuple[Problem, AnyConfig, Collection[compiler.Source]]] = []
    for problem, selectors in options.problems_of(given | {"config": config}).items():
        for each in () if environment.disabled() else options.selected(problem, selectors, gpu):
            with problem.settings():
                planned.append((problem, *problem.planned(each, gpu)[1:]))
    if not planned:
        raise ValueError(f"There is no kernel to compile: --config={config!r} matches none, or kernels are disabled")
    compiler.build_all({source for *_, sources in planned for source in sources})
    cache, nvrtc = Cache.default(), toolchain.load_nvrtc()[1]
    stored = [all(cache.get(compiler.cache_key(x, nvrtc)) is not None for x in sources) for *_, sources in planned]
    rows = [
        vars(problem) | {"arch": f"sm{gpu.capability}", "config": chosen, "stored": is_stored}
        for (problem, chosen, _), is_stored in zip(planned, stored)
    ]
    output.show(rows, form, shared=["arch", *options.OPTIONAL])
    if not all(stored):
        raise OSError(f"{cache.folder} did not keep every kernel: make it writable, or raise JAX_CUTLASS_CACHE_MB")
