"""Tunes problems one after another, and stores each result as soon as it has it."""

import math
import os
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import jax

from jax_cutlass.plan import tuning_file
from jax_cutlass.plan.arch import Gpu
from jax_cutlass.runtime import environment, nvcc
from jax_cutlass.tuning import bench, configs, progress, search
from jax_cutlass.tuning.search import Outcome
from jax_cutlass.tuning.tunable import Tunable


def file_of(given: str | os.PathLike[str] | None) -> Path:
    """Returns the absolute path of the given tuning file, or the default file if none is given."""
    return environment.tuning_file() if given is None else Path(os.path.expanduser(given)).absolute()


def tune(
    find: Callable[[], Sequence[Tunable]],
    gpu: Gpu,
    file: Path,
    budget: float | None,
    retune: bool,
    shown: bool,
    collective: bool,
) -> list[Outcome]:
    """Tunes every task that `find` returns, the largest first, and stores the winners in `file`.

    `find` is called again until it returns nothing new, since a product that moves to or from XLA can change the
    epilogues of others. No new work begins after `budget` seconds. `retune` also searches problems that have an entry,
    `shown` displays a progress bar, and `collective` adds the collective family's candidates.
    """
    deadline = time.monotonic() + (math.inf if budget is None else budget)
    if collective:
        nvcc.find()  # If nvcc is missing, this raises an error that says what to install.
    tuning_file.store(file, [])  # A file that is damaged or cannot be written fails here, before any work.
    tuning_file.adopt(file)
    outcomes: dict[str, Outcome] = {}
    try:
        with progress.bar("Tuning", shown) as bar:
            while tasks := {task.key: task for task in find() if task.key not in outcomes}:
                bar.extend(len(tasks))
                for task in sorted(tasks.values(), key=lambda task: -task.flops):
                    with bar.step(task.key):
                        if (entry := _earlier(task, file)) and not retune and entry.collective >= collective:
                            outcomes[task.key] = _kept(entry)
                        else:
                            outcomes[task.key] = _tune(task, gpu, file, deadline, bar.advance, collective)
    finally:
        jax.clear_caches()  # Otherwise functions would keep the kernels that they were lowered with.
    return list(outcomes.values())


def _earlier(task: Tunable, file: Path) -> tuning_file.Entry | None:
    """Returns the entry that this file held when the task was found, unless it came from a partial search."""
    return task.tuned.entry if task.tuned and task.tuned.file == file and not task.tuned.entry.partial else None


def _kept(entry: tuning_file.Entry) -> Outcome:
    return Outcome(
        problem=entry.problem,
        status="kept",
        path=entry.path,
        config=configs.parse(entry.config) if entry.config else None,
        microseconds=entry.microseconds,
        xla_microseconds=entry.xla_microseconds,
    )


def _tune(
    task: Tunable, gpu: Gpu, file: Path, deadline: float, advance: Callable[[float], None], collective: bool
) -> Outcome:
    """Searches one problem, and stores each outcome as it comes. A partial search never replaces a complete one."""
    outcome = Outcome(problem=task.key, status="skipped", reason=search.OUT_OF_BUDGET)
    if time.monotonic() > deadline:
        return outcome
    # A search without the collective family would overwrite its winner with something slower.
    if task.tuned and task.tuned.entry.config and configs.is_collective(configs.parse(task.tuned.entry.config)):
        collective = True
    shortlist = task.shortlist(collective)
    candidates = set(filter(configs.is_collective, shortlist))
    try:
        for outcome, rejected in search.search(task, gpu, deadline, advance, shortlist):
            if not (outcome.status == "partial" and _earlier(task, file)):
                searched = collective and not (candidates and candidates <= rejected)
                tuning_file.store(file, [replace(_entry(outcome, gpu), collective=searched)])
    except bench.TooLarge as error:
        outcome = replace(outcome, reason=str(error))
    except search.Failed as error:
        outcome = replace(outcome, status="failed", reason=str(error))
    for rejection in outcome.rejected:
        warnings.warn(f'A candidate for "{task.key}" is skipped: {rejection}', stacklevel=1)
    return outcome


def _entry(outcome: Outcome, gpu: Gpu) -> tuning_file.Entry:
    assert outcome.path
    ours, xla = (each and round(each, 2) for each in (outcome.microseconds, outcome.xla_microseconds))
    name = outcome.config.name if outcome.config else None
    flags = {"partial": outcome.status != "tuned", "failed": outcome.status == "failed"}
    return tuning_file.Entry(
        gpu.model, outcome.problem, outcome.path, name, ours, xla, **flags, fusion=tuning_file.FUSION
    )
