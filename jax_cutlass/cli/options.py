"""Declares the options that several commands share, and expands them into problems and configs."""

import fnmatch
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from jax_cutlass.cli import kinds, output, problem_file, values
from jax_cutlass.cli.problems import Problem
from jax_cutlass.lowering.target import find_gpu
from jax_cutlass.plan.arch import ARCHITECTURES, NAMES, Gpu
from jax_cutlass.plan.config import Family
from jax_cutlass.tuning import configs
from jax_cutlass.tuning.configs import AnyConfig

Command = Callable[..., None]
Arch = Annotated[str | None, typer.Option(help="Such as sm90. By default the GPU's.", show_default=False)]
_EXTENTS = [kinds.required(op) for op in ("gemm", "conv", "attention")]  # A problem gives every field of one of these.
OPTIONAL = tuple(name for name in kinds.FIELDS if not any(name in each for each in _EXTENTS))


def _flag(name: str) -> str:
    return f"-{name}" if len(name) == 1 else f"--{name.replace('_', '-')}"


def _parameter(name: str, kind: Any, *flags: str, text: str, panel: str | None = "Problems") -> inspect.Parameter:
    """Returns an optional keyword parameter that Typer shows in that panel of the help."""
    annotation = Annotated[kind | None, typer.Option(*flags, help=text, rich_help_panel=panel, show_default=False)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


_JSON = _parameter("as_json", bool, "--json", text="Print JSON.", panel=None)
_CSV = _parameter("as_csv", bool, "--csv", text="Print CSV.", panel=None)
FILE = _parameter("file", Path, "--problems", text="A CSV file whose columns are named as these options.")
FIELDS = [
    _parameter(name, str, *dict.fromkeys((_flag(name), f"--{name}")), text=text)
    for name, (_, text) in kinds.FIELDS.items()
]


def command(*shared: inspect.Parameter) -> Callable[[Command], Command]:
    """Returns a decorator that gives a command the options `--json` and `--csv`, and reports its errors.

    The command's first parameter receives the form of the output, and its `**given` receives the `shared` options. The
    decorator rewrites the signature, since that is where Typer finds options.
    """

    def decorate(function: Command) -> Command:
        @functools.wraps(function)
        def run(as_json: bool, as_csv: bool, **given: Any) -> None:
            with output.reporting():
                if as_json and as_csv:
                    raise ValueError("--json and --csv are both given: use one")
                function("json" if as_json else "csv" if as_csv else "table", **given)

        _, *own = (each for each in inspect.signature(function).parameters.values() if each.kind != each.VAR_KEYWORD)
        parameters = [*own, _JSON, _CSV, *shared]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        return run

    return decorate


def is_pattern(text: str) -> bool:
    return any(mark in text for mark in "*?[")


def gpu_of(arch: str | None) -> Gpu:
    """Returns the GPU that `--arch` names, or else the attached one. Raises a ValueError if it has no kernels."""
    gpu = find_gpu(arch)
    if gpu is None:
        raise ValueError(f"--arch is needed where there is no GPU: use one of {NAMES}")
    if gpu.capability not in ARCHITECTURES:
        raise ValueError(f"--arch='sm{gpu.capability}' has no kernels: use one of {NAMES}")
    return gpu


def selector(text: str, points: str = ".") -> str:
    """Parses one value of `--config`: "auto", "all", a config's name, or a glob pattern. "all" becomes "*"."""
    if text not in ("auto", "all") and not is_pattern(text):
        try:
            configs.parse(text)
        except ValueError as error:
            raise ValueError(f"is not auto, all, a pattern with *, or a config: {error}") from None
    return "*" if text == "all" else text


def family_of(pattern: str) -> Family | None:
    """Returns the family that a pattern starts by naming, if no other pattern matches its kernels.

    Collective kernels are slow to compile, and direct ones suit only narrow groups.
    """
    return "collective" if pattern.startswith("cutlass") else "direct" if pattern.startswith("direct") else None


def selected(problem: Problem, selectors: Sequence[str], gpu: Gpu) -> list[AnyConfig | None]:
    """Returns the distinct configs that the selectors pick for the problem. None stands for the library's choice."""
    found: list[AnyConfig | None] = []
    for text in selectors:
        if is_pattern(text):
            offered = problem.configs(f"sm{gpu.capability}", family_of(text))
            found += [config for config in offered if fnmatch.fnmatchcase(config.name, text)]
        else:
            found.append(None if text == "auto" else configs.parse(text))
    return list(dict.fromkeys(found))


def problems_of(given: Mapping[str, Any]) -> dict[Problem, list[str]]:
    """Expands a command's parameters into every problem that they describe, each with its config selectors.

    The problems are all combinations of the options' values. With `--problems`, each row of the file gives the extents,
    and the options fill the cells that it leaves empty.
    """
    readers = {name: reader for name, (reader, _) in kinds.FIELDS.items()} | {"config": selector}
    texts = {name: given[name] for name in readers if given.get(name) is not None}
    swept = {name: values.sweep(_flag(name), text, readers[name]) for name, text in texts.items()}
    rows: list[tuple[str, dict[str, Any]]] = [("", {})]
    required = kinds.required(swept["op"][0] if "op" in swept else kinds.implied(swept))
    flags = ", ".join(map(_flag, required))
    if given.get("file"):
        if swept.keys() & {*required}:
            raise ValueError(f"--problems gives the extents, and so do {flags}: drop one")
        rows = problem_file.read(Path(given["file"]), readers, _EXTENTS)
    elif missing := [name for name in required if name not in swept]:
        raise ValueError(f"{_flag(missing[0])} is missing: give {flags}, or a file with --problems")
    sweeps = [(place, swept | {name: [value] for name, value in row.items()}) for place, row in rows]
    if (count := sum(math.prod(map(len, sweep.values())) for _, sweep in sweeps)) > values.MAX_PROBLEMS:
        raise ValueError(f"The sweep has {count} problems, and the limit is {values.MAX_PROBLEMS}: list fewer values")
    found: dict[Problem, list[str]] = {}
    for place, sweep in sweeps:
        selectors = sweep.pop("config", ["auto"])
        for combination in itertools.product(*sweep.values()):
            try:
                found.setdefault(kinds.problem_of(dict(zip(sweep, combination))), []).extend(selectors)
            except ValueError as error:
                raise ValueError(f"{place}: {error}".removeprefix(": ")) from None
    return found
