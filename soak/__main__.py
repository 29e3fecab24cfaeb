"""Soaks the kernels on a Hopper GPU. All parts run side by side, unless flags choose some."""

import argparse
import collections
import functools
import itertools
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from soak import cases, sanitizers
from soak.tally import Tally
from soak.workers import NVCC_S, Site, Worker, side_by_side

_TOOLS, _PROBLEMS, _REPLAYS = ("memcheck", "racecheck"), "0-2249", 1000
_PROGRAMS, _ATTENTION = "0-1999", "0-215"
_PROBLEM_S, _PROGRAM_S, _PART_S = 60, 180, 150

Batch = Callable[[Worker], None]  # runs jobs that share their kernels, and so are quickest in one process


def _numbers(text: str) -> list[int]:
    ends = [[int(x) for x in each.split("-")] for each in text.split(",")]
    return sorted({number for each in ends for number in range(each[0], each[-1] + 1)})


def _names(text: str) -> list[str]:
    if unknown := [x for x in text.split(",") if x not in cases.TINY]:
        raise argparse.ArgumentTypeError(f"{unknown[0]} is not a case: use some of {', '.join(cases.TINY)}")
    return list(dict.fromkeys(text.split(",")))


def _parsed(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m soak", description=__doc__)
    add, tiny = parser.add_argument, list(cases.TINY)
    add("--problems", nargs="?", type=_numbers, const=_PROBLEMS, metavar="NUMBERS", help=f"by default {_PROBLEMS}")
    add("--programs", nargs="?", type=_numbers, const=_PROGRAMS, metavar="NUMBERS", help=f"by default {_PROGRAMS}")
    add("--attention", nargs="?", type=_numbers, const=_ATTENTION, metavar="NUMBERS", help=f"by default {_ATTENTION}")
    add("--replays", nargs="?", type=int, const=_REPLAYS, metavar="COUNT", help=f"by default {_REPLAYS}")
    add("--threads", action="store_true")
    add("--sanitizers", action="store_true", help="both of the next two")
    for tool in _TOOLS:
        add(f"--{tool}", nargs="?", type=_names, const=tiny, metavar="CASES", help="by default all")
    add("--seed", type=int, default=0)
    workers = max(1, len(os.sched_getaffinity(0)) - 2)
    add("--workers", type=int, default=workers, help="processes for the three random parts")
    add("--seconds", type=float, default=86400, help="when to stop. What has not run by then fails")
    add("--logs", type=Path, help="a folder for the full logs")
    add("--no-collective", action="store_true", help="leave out the kernels that need nvcc")
    add("--compile-only", action="store_true", help="fill the kernel cache for an H100, which needs no GPU")
    options = parser.parse_args(arguments)
    parts = "problems", "programs", "attention", "replays", "threads", "sanitizers", *_TOOLS
    if not any(getattr(options, part) for part in parts):
        options.problems, options.programs, options.attention = map(_numbers, (_PROBLEMS, _PROGRAMS, _ATTENTION))
        options.replays, options.threads, options.sanitizers = _REPLAYS, True, True
    if options.sanitizers:
        options.memcheck, options.racecheck = tiny, tiny[:1] if options.compile_only else tiny  # the same kernels
    return options


class Soak:
    def __init__(self, options: argparse.Namespace, site: Site) -> None:
        self.options, self.site, self.tally = options, site, Tally(site)
        self.built: dict[str, threading.Event] = {}  # for each collective config that a problem is building
        self.needs_solitude = False

    def run(self) -> bool:
        options, tasks = self.options, self._random_parts()
        for tool in _TOOLS:
            names = getattr(options, tool) or []
            if names := [x for x in names if not (options.no_collective and x.startswith("collective"))]:
                self.tally.expect(tool, [sanitizers.PLANTED, *names])
                tasks.append(functools.partial(sanitizers.sanitize, self.tally, tool, names, self._wait))
        if options.replays:
            self.tally.expect("replays", [""])
            tasks.append(self._replays)
        if options.threads and not options.compile_only:  # they have a cache of their own
            self.tally.expect("threads", [""])
            tasks.append(self._threads)
        side_by_side(self.site, tasks)
        if self.needs_solitude:
            side_by_side(self.site, [functools.partial(self._replays, alone=True)])
        return self.tally.conclude()

    def _random_parts(self) -> list[Callable[[], None]]:
        """Each collective kind has a worker of its own. The others share the rest, at a lower priority."""
        grouped = itertools.groupby(self.options.problems or [], lambda number: number // cases.SHAPES)
        kinds, tasks = {kind: list(numbers) for kind, numbers in grouped}, list[Callable[[], None]]()
        for kind, config in enumerate(cases.COLLECTIVE):
            if self.options.no_collective:
                kinds.pop(kind, None)
            elif kind in kinds:
                self.built[config] = threading.Event()
                tasks.append(functools.partial(self._collective, config, kinds[kind]))
        if kinds:
            self.tally.expect("problems", itertools.chain(*kinds.values()))
        others = (numbers for kind, numbers in kinds.items() if kind >= len(cases.COLLECTIVE))
        shared = collections.deque[Batch](functools.partial(self._problems, numbers) for numbers in others)
        if programs := self.options.programs:
            self.tally.expect("programs", programs)
            structures = itertools.groupby(programs, lambda number: number // cases.PROGRAM_SHAPES)
            shared.extend(functools.partial(self._programs, list(numbers)) for _, numbers in structures)
        if attentions := self.options.attention:
            self.tally.expect("attention", attentions)
            alike = itertools.groupby(attentions, lambda number: number // cases.ATTENTION_SHAPES)
            shared.extendleft(functools.partial(self._attentions, list(numbers)) for _, numbers in alike)
        nice = ["nice", "-n", "4"] * bool(shutil.which("nice"))
        workers = [Worker(self.site, f"worker {i}", nice) for i in range(min(self.options.workers, len(shared)))]
        return tasks + [functools.partial(self._share, worker, shared) for worker in workers]

    def _solve(self, worker: Worker, number: int, seconds: float) -> None:
        seed = self.options.seed
        outcome = worker.ask(seconds, job="problem", seed=seed, number=number)
        operation = cases.numbered(seed, number).operation
        self.tally.record("problems", number, outcome, f"--seed {seed} --problems {number}", operation)

    def _problems(self, numbers: list[int], worker: Worker) -> None:
        for number in numbers:
            self._solve(worker, number, _PROBLEM_S)

    def _programs(self, numbers: list[int], worker: Worker) -> None:
        seed = self.options.seed
        for number in numbers:
            outcome = worker.ask(_PROGRAM_S, job="program", seed=seed, number=number)
            self.tally.record_program(number, outcome, f"--seed {seed} --programs {number}")

    def _attentions(self, numbers: list[int], worker: Worker) -> None:
        seed = self.options.seed
        for number in numbers:
            outcome = worker.ask(_PROGRAM_S, job="attention", seed=seed, number=number)
            self.tally.record("attention", number, outcome, f"--seed {seed} --attention {number}", "attention")

    def _share(self, worker: Worker, batches: collections.deque[Batch]) -> None:
        with self.tally.employing(worker):
            worker.start()
            while batch := _taken(batches):
                batch(worker)

    def _collective(self, config: str, numbers: list[int]) -> None:
        try:
            with self.tally.employing(Worker(self.site, config)) as worker:
                for number in numbers:
                    self._solve(worker, number, _PROBLEM_S if self.built[config].is_set() else NVCC_S)
                    self.built[config].set()
        finally:
            self.built[config].set()

    def _wait(self, name: str) -> None:
        if event := self.built.get(cases.TINY[name].fixed.get("config", "")):
            event.wait()

    def _replays(self, alone: bool = False) -> None:
        seed, count = self.options.seed, self.options.replays
        with self.tally.employing(Worker(self.site, "replays")) as worker:
            outcome = worker.ask(_PART_S + count / 20, job="replays", seed=seed, count=count, alone=alone)
            self.needs_solitude = outcome.needs_solitude and not outcome.error
            if self.needs_solitude:
                self.tally.say(f"{outcome.about}. They will run again, alone.")
            else:
                self.tally.record("replays", "", outcome, f"--seed {seed} --replays {count}")

    def _threads(self) -> None:
        with self.tally.employing(Worker(self.site, "threads")) as worker:
            outcome = worker.ask(_PART_S, job="threads", seed=self.options.seed)
            self.tally.record("threads", "", outcome, f"--seed {self.options.seed} --threads")


def _taken(batches: collections.deque[Batch]) -> Batch | None:
    try:
        return batches.popleft()
    except IndexError:
        return None


def main(arguments: Sequence[str] | None = None, command: Sequence[str] = Site.command) -> int:
    options = _parsed(arguments)
    logs = options.logs or Path(tempfile.mkdtemp(prefix="soak-"))
    logs.mkdir(parents=True, exist_ok=True)
    print(f"Logs are in {logs}", flush=True)
    return int(not Soak(options, Site(logs, time.monotonic() + options.seconds, options.compile_only, command)).run())


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the workers end, and the count is printed
    sys.exit(main())
