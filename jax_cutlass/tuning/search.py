"""Finds the fastest correct way to run one problem.

A heat times many candidates briefly, and a final then times the best few for longer.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jax_cutlass.plan.arch import Gpu
from jax_cutlass.tuning import bench, checking, timing
from jax_cutlass.tuning.configs import AnyConfig
from jax_cutlass.tuning.tunable import Tunable

Candidate = AnyConfig | None  # None stands for XLA.
_HEAT_ROUNDS, _HEAT_BURST_S = 3, 0.004
_FINAL_ROUNDS = 11
_LEADERS, _FINALISTS = 2, 4
OUT_OF_BUDGET = "the budget ran out"
_MARGIN = 1.01  # A smaller gain is noise, and no reason to leave the heuristic's choice, or a kernel for XLA.


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """The result of tuning one problem. Times are in microseconds, and None where nothing was timed.

    Attributes:
      problem: Its key in the tuning file.
      status: "tuned"; "partial" if the budget cut its search short; "kept" if it had been tuned before; "skipped"
        if the budget had run out or it does not fit the GPU; "failed" if no kernel was right or none could be checked.
      reason: More about the status.
      path: What "auto" runs from now on, "cutlass" or "xla".
      config, microseconds: The fastest kernel that was right. That is a `Config`, or for attention an object with
        a `name`.
      heuristic_config, heuristic_microseconds: The kernel that runs without tuning.
      xla_microseconds: The time of the same operation in plain JAX, unless that takes too much memory.
      rejected: Each candidate that failed or gave wrong values, with the cause.
    """

    problem: str
    status: Literal["tuned", "partial", "kept", "skipped", "failed"]
    reason: str | None = None
    path: Literal["cutlass", "xla"] | None = None
    config: Any = None
    microseconds: float | None = None
    heuristic_config: Any = None
    heuristic_microseconds: float | None = None
    xla_microseconds: float | None = None
    rejected: tuple[str, ...] = ()

    def __str__(self) -> str:
        times = (
            (self.config, self.microseconds),
            (f"the heuristic's {self.heuristic_config}", self.heuristic_microseconds),
            ("XLA", self.xla_microseconds),
        )
        path = f", runs in {self.path}" if self.path else ""
        reason = f": {self.reason}" if self.reason else ""
        lines = [self.status + path + reason]
        lines += [f"{microseconds:.1f} µs: {name}" for name, microseconds in times if microseconds]
        lines += [f"rejected: {each}" for each in self.rejected]
        return "\n".join([self.problem, *(f"   {line}" for line in lines)])


class Failed(Exception):
    """Raised when there is no reference to check kernels against, or no XLA program to compare them with."""


def search(
    task: Tunable, gpu: Gpu, deadline: float, advance: Callable[[float], None], shortlist: Sequence[AnyConfig]
) -> Iterator[tuple[Outcome, set[Candidate]]]:
    """Yields the outcome after the heat, and again after the final unless the deadline has passed by then.

    Each comes with the candidates that have been rejected. Before the final, the leaders' neighbouring configs get a
    heat of their own. `deadline` is a time of `time.monotonic`, and `advance` is called with each share of the work.
    """
    count = timing.set_count(task.arguments, task.results, task.flops, gpu)
    size = (count + 1) * timing.size_of(task.arguments) + (count + 8) * timing.size_of(task.results)
    with bench.alone(size), task.settings():
        field = _Field(task, count, deadline)
        entered = [None, *shortlist] if task.times_xla else shortlist
        field.enter(entered, lambda: advance(0.6 / len(entered)))
        times = field.time(field.programs, _HEAT_ROUNDS, _HEAT_BURST_S)
        advance(0.1)
        if _fastest(times) or field.rejected:  # Otherwise the deadline came before any kernel's turn.
            yield field.outcome(times, shortlist[0], final=False), {*field.rejected}
        if time.monotonic() > deadline:
            return
        leaders = _fastest(times)[:_FINALISTS]
        others = [each for config in leaders[:_LEADERS] for each in task.neighbours(config) if each not in times]
        if others:
            field.enter(others, lambda: advance(0.15 / len(others)))
            leaders = _fastest(field.time([*leaders, *others], _HEAT_ROUNDS, _HEAT_BURST_S))[:_FINALISTS]
        times = field.time([None, shortlist[0], *leaders], _FINAL_ROUNDS, timing.BURST_S)
        yield field.outcome(times, shortlist[0], final=not field.cut_short), {*field.rejected}


def _fastest(times: dict[Candidate, float]) -> list[AnyConfig]:
    """Returns the timed kernels' configs, fastest first. XLA is left out."""
    return sorted(filter(None, times), key=times.__getitem__)


def _probe(task: Tunable) -> tuple[list[jax.Array], Any]:
    """Returns the arguments with which candidates are checked, and the reference for them.

    They are the task's first probe on which every result varies, or else its first on which enough of each is finite.
    """

    @jax.jit(compiler_options=timing.UNTUNED | {"xla_allow_excess_precision": False})
    def judged(arrays: list[jax.Array]) -> Any:
        reference = task.reference(*arrays)
        return reference, jnp.stack([checking.worth(*each) for each in reference]).min()

    fallback = None
    for arrays in task.probes():
        try:
            reference, worth = jax.block_until_ready(judged(arrays))
        except jax.errors.JaxRuntimeError as error:
            raise error if bench.is_out_of_memory(error) else Failed(f"no reference: {bench.headline(error)}") from None
        if worth == 2:
            return arrays, reference
        fallback = fallback or (arrays if worth else None)
    if fallback is None:
        raise Failed("a result is not finite on any test input, so no kernel can be checked")
    return fallback, judged(fallback)[0]


class _Field:
    """The candidates of one search. Those that compile and give the reference's results are kept for timing."""

    def __init__(self, task: Tunable, count: int, deadline: float) -> None:
        self.task, self.count, self.deadline = task, count, deadline
        self.programs: dict[Candidate, timing.Program] = {}
        self.rejected: dict[Candidate, str] = {}
        self.cut_short = False
        self.rig = timing.Rig([task.sample() for _ in range(count)])
        self.probe, self.reference = _probe(task)

    def enter(self, candidates: Iterable[Candidate], tick: Callable[[], None]) -> None:
        """Compiles and checks the candidates, and files each under `programs` or `rejected`.

        Those that have not begun to compile by the deadline are dropped, which sets `cut_short`.
        """
        contenders = {}
        for candidate in candidates:
            try:
                function, sources = self.task.on_kernel(candidate) if candidate else (self.task.in_xla, ())
                contenders[candidate] = timing.Contender(function, self.task.arguments, self.count, sources)
            except ValueError as error:
                self.rejected[candidate] = bench.headline(error)
        compiled = timing.compile_all(contenders, self.deadline, tick)
        self.cut_short |= len(compiled) < len(contenders)
        for candidate, program in compiled.items():
            reason = self._admit(candidate, program)
            if reason and candidate:
                self.rejected[candidate] = reason
            elif reason and not bench.is_out_of_memory(Failed(reason)):  # XLA's ragged products can be too large.
                raise Failed(f"XLA {reason}")

    def time(self, candidates: Iterable[Candidate], rounds: int, burst_s: float) -> dict[Candidate, float]:
        return self.rig.microseconds({x: self.programs[x] for x in candidates if x in self.programs}, rounds, burst_s)

    def outcome(self, times: dict[Candidate, float], heuristic: AnyConfig, final: bool) -> Outcome:
        """Judges the candidates that were timed together. `final` says that every candidate has had its turn.

        The heuristic's choice wins a near tie with another kernel, and a kernel wins one with XLA.
        """
        handicapped = {each: x / (_MARGIN if each == heuristic else 1) for each, x in times.items() if each}
        best = min(handicapped, key=handicapped.__getitem__, default=None)
        outcome = Outcome(
            problem=self.task.key,
            status="tuned" if final else "partial",
            reason=None if final else OUT_OF_BUDGET,
            config=best,
            heuristic_config=heuristic,
            heuristic_microseconds=times.get(heuristic),
            xla_microseconds=times.get(None),
            rejected=tuple(f"{config} {reason}" for config, reason in self.rejected.items()),
        )
        if best is None:
            return replace(outcome, status="failed", reason="no kernel was right", path="xla")
        xla_wins = self.task.may_use_xla and times.get(None, math.inf) * _MARGIN < times[best]
        return replace(outcome, path="xla" if xla_wins else "cutlass", microseconds=times[best])

    def _admit(self, candidate: Candidate, program: timing.Program | Exception) -> str | None:
        """Adds the program to `programs` if it runs and is correct, and otherwise returns the reason why not."""
        if isinstance(program, Exception):
            return f"failed to compile: {bench.headline(program)}"
        try:
            results = self.rig.result(program, self.probe)
        except Exception as error:
            if bench.is_out_of_memory(error) and candidate:
                raise
            return f"failed to run: {bench.headline(error)}"
        # XLA's own program may round more than the reference does, and is right by definition.
        for result, (wanted, slack), unit in zip(results if candidate else (), self.reference, self.task.roundings):
            if not (difference := checking.difference(result, wanted, slack)).within(unit):
                return f"gave wrong values: {difference}"
        self.programs[candidate] = program
        return None
