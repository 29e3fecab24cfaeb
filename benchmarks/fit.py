"""Fits the cost model's rates to the timings of sweep.py, and updates them in jax_cutlass/plan/rates.json."""

import argparse
import contextlib
import json
import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy import optimize

from jax_cutlass.backends import cost
from jax_cutlass.plan import order
from jax_cutlass.plan.arch import Gpu
from jax_cutlass.plan.config import Config
from jax_cutlass.plan.family import family_of
from jax_cutlass.plan.problem import Problem
from jax_cutlass.plan.rates import FILE
from jax_cutlass.plan.resources import Resources, allocate

GPU = Gpu.typical(90)
_NOISE = 0.02  # The relative noise of a timing. Larger errors count less than their squares.
_PRIOR = 0.2  # The error that is charged for multiplying a rate by e, so that a rate stays if no timing depends on it.
_HELD_OUT = 4  # One problem in this many is kept out of the fit, to judge it.
# The rates that ragged products and convolutions have of their own.
_RAGGED = {"outside", "skipped", "l2_fetch", "l2_line", "tile", "store", "deferred_store", "turn", "box_request"}
_RAGGED |= {"power_request", "power_shared_read", "power_pingpong"}
_CONVOLUTIONS = _RAGGED | {
    "gather",
    "unfilled",
    "l2_request",
    "scattered",
    "drift",
    "narrow_box",
    "edge",
    "power_line",
    "shared_read",
}
_CONVOLUTIONS |= {"request", "lone_step", "last_store", "streamed_byte", "latency", "lockstep", "split_sum"}
_OWN = {"m_grouped": _RAGGED, "k_grouped": _RAGGED, "fprop": _CONVOLUTIONS, "wgrad": _CONVOLUTIONS}
_OWN["dequant"] = set(asdict(cost.RATES.dequant)) - {"instruction"}


@dataclass(frozen=True)
class Case:
    """One problem of a sweep, with the configs that were timed."""

    problem: Problem
    configs: dict[Config, Resources]
    logs: np.ndarray  # The logarithm of each config's time.

    def estimates(self, rates: cost.Rates) -> np.ndarray:
        return np.log([cost.cycles(self.problem, config, GPU, each, rates) for config, each in self.configs.items()])

    def loss(self, rates: cost.Rates) -> float:
        """Returns the logarithm of the time of the model's choice over the least time."""
        return self.logs[self.estimates(rates).argmin()] - self.logs.min()

    def errors(self, rates: cost.Rates) -> np.ndarray:
        """Returns each estimate's error, and then a smooth measure of the time that a wrong choice loses.

        The problem's mean error is subtracted, since only the order of its configs matters.
        """
        estimates, behind = self.estimates(rates), self.logs - self.logs.min()
        weights, odds = 1 / (1 + (behind / 0.1) ** 2), np.exp((estimates.min() - estimates) / 0.007)
        errors = estimates - self.logs
        return np.append((errors - np.average(errors, weights=weights)) * weights**0.5, 4 * odds @ behind / odds.sum())


def read(path: Path) -> Iterator[Case]:
    """Yields the timed problems. Each kernel keeps the time of the raster order nearest to the heuristic's."""
    with path.open("rb") as file, contextlib.suppress(EOFError):
        while True:
            problem, times = pickle.load(file)
            kept: dict[Config, float] = {}
            for config in sorted(times, key=lambda x: (x.raster, abs(np.log(x.band / order.band(problem, x, GPU))))):
                kept.setdefault(replace(config, raster="m", band=order.band(problem, config, GPU)), times[config])
            yield Case(problem, {config: _resources(problem, config) for config in kept}, np.log(list(kept.values())))


def _resources(problem: Problem, config: Config) -> Resources:
    resources = allocate(config, problem.math, problem.demands, GPU.architecture)
    assert isinstance(resources, Resources), resources
    return family_of(config).refine(resources, problem, config, GPU.architecture)


def free_rates(kind: str) -> dict[tuple[str, str], float]:
    """Returns the current values of the rates that a fit moves, by their section of the file and their name."""
    rates = asdict(cost.RATES)
    if kind in _OWN:
        return {(kind, name): x for name, x in rates[kind].items() if name in _OWN[kind] and x}
    shared = {("shared", name): x for name, x in rates.items() if not isinstance(x, dict)}
    return shared | {("hopper", name): x for name, x in rates["hopper"].items() if x}


def changed(values: Mapping[tuple[str, str], float]) -> cost.Rates:
    """Returns the current rates with these values in place of theirs."""
    rates = cost.RATES
    for field in {field for field, _ in values}:
        own: Any = {name: x for (owner, name), x in values.items() if owner == field}
        rates = replace(rates, **(own if field == "shared" else {field: replace(getattr(rates, field), **own)}))
    return rates


def fit(cases: Sequence[Case]) -> dict[tuple[str, str], float]:
    """Returns the fitted rates for problems of one kind, to three significant digits."""
    kind = cost.kind_of(cases[0].problem)
    today = free_rates(kind)

    def scaled(logs: np.ndarray) -> dict[tuple[str, str], float]:
        return {key: x * factor for (key, x), factor in zip(today.items(), np.exp(logs))}

    def errors(logs: np.ndarray) -> np.ndarray:
        rates = changed(scaled(logs))
        found = np.concatenate([case.errors(rates) for case in cases]) / _NOISE
        found = np.sign(found) * np.sqrt(2 * np.sqrt(1 + found**2) - 2) * _NOISE
        return np.append(found, logs * _PRIOR / (4 if kind in _OWN else 1))  # A kind's own rates may move further.

    best = scaled(optimize.least_squares(errors, np.zeros(len(today)), max_nfev=8).x)
    return {key: float(f"{x:.3g}") for key, x in best.items()}


def store(values: Mapping[tuple[str, str], float]) -> None:
    """Writes the values that differ from the current rates into the file, and leaves its other lines as they are."""
    sections, today = json.loads(FILE.read_bytes()), asdict(cost.RATES)
    for (section, name), value in values.items():
        if value != (today if section == "shared" else today[section])[name]:
            sections[section][name] = value
    FILE.write_text(json.dumps(sections, indent=2) + "\n")


def summary(cases: Sequence[Case], rates: cost.Rates) -> str:
    losses = [case.loss(rates) for case in cases]
    return f"{np.expm1(np.mean(losses)):.2%} in geometric mean, and {np.expm1(max(losses)):.1%} at worst"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timings", type=Path, help="the file that `sweep.py run` wrote")
    path = parser.parse_args().timings
    kinds: dict[str, list[Case]] = {}
    for case in read(path):
        kinds.setdefault(cost.kind_of(case.problem), []).append(case)
    counts = {kind: len(cases) for kind, cases in kinds.items()}
    if min(counts.values(), default=0) < _HELD_OUT:
        parser.error(f"{path} has too few problems, {counts}: time at least {_HELD_OUT} of each kind that it holds")
    for kind, cases in kinds.items():
        fitted, held_out = [case for index, case in enumerate(cases) if index % _HELD_OUT], cases[::_HELD_OUT]
        values = fit(fitted)
        for name, each in (("fitted", fitted), ("held-out", held_out)):
            print(f"On {len(each)} {name} {kind!r} problems the choice loses {summary(each, changed(values))}.")
            print(f"  With the earlier rates: {summary(each, cost.RATES)}.")
        store(values)
    print(f"Updated {FILE}.")


if __name__ == "__main__":
    main()
