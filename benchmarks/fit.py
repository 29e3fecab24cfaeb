"""Fits the cost model's rates to the timings of sweep.py, and prints them."""

import argparse
import contextlib
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
from scipy import optimize

from jax_cutlass.plan import cost, order
from jax_cutlass.plan.arch import Gpu
from jax_cutlass.plan.config import Config
from jax_cutlass.plan.problem import Problem
from jax_cutlass.plan.resources import Resources, allocate

GPU = Gpu.typical(90)
_NOISE = 0.02  # of a timing. Larger errors count less than their squares.
_PRIOR = 0.2  # the error that it costs to multiply a rate by e, so that those which the timings leave open stay


@dataclass(frozen=True)
class Case:
    problem: Problem
    configs: dict[Config, Resources]
    logs: np.ndarray  # of their times

    def estimates(self, rates: cost.Rates) -> np.ndarray:
        return np.log([cost.cycles(self.problem, config, GPU, each, rates) for config, each in self.configs.items()])

    def loss(self, rates: cost.Rates) -> float:
        return self.logs[self.estimates(rates).argmin()] - self.logs.min()

    def errors(self, rates: cost.Rates) -> np.ndarray:
        """With a free scale, since only the order matters. The last is about what a wrong choice loses."""
        estimates, behind = self.estimates(rates), self.logs - self.logs.min()
        weights, odds = 1 / (1 + (behind / 0.1) ** 2), np.exp((estimates.min() - estimates) / 0.007)
        errors = estimates - self.logs
        return np.append((errors - np.average(errors, weights=weights)) * weights**0.5, 4 * odds @ behind / odds.sum())


def read(path: Path) -> Iterator[Case]:
    """Of each tile, the order that is nearest to the heuristic's."""
    with path.open("rb") as file, contextlib.suppress(EOFError):
        while True:
            problem, times = pickle.load(file)
            kept: dict[Config, float] = {}
            for config in sorted(times, key=lambda x: (x.raster, abs(np.log(x.band / order.band(problem, x, GPU))))):
                kept.setdefault(replace(config, raster="m", band=order.band(problem, config, GPU)), times[config])
            resources = {config: allocate(config, problem.math, problem.demands, GPU.architecture) for config in kept}
            yield Case(problem, resources, np.log(list(kept.values())))  # type: ignore[arg-type]


def scaled(logs: np.ndarray) -> cost.Rates:
    """Today's rates, with the shared ones and Hopper's multiplied by the exponentials."""
    factors = iter(np.exp(logs))
    own, hopper = (
        {name: x * next(factors) for name, x in asdict(rates).items() if not isinstance(x, dict)}
        for rates in (cost.RATES, cost.RATES.hopper)
    )
    return replace(cost.RATES, hopper=replace(cost.RATES.hopper, **hopper), **own)


def fit(cases: Sequence[Case]) -> cost.Rates:
    def errors(logs: np.ndarray) -> np.ndarray:
        rates = scaled(logs)
        found = np.concatenate([case.errors(rates) for case in cases]) / _NOISE
        return np.append(np.sign(found) * np.sqrt(2 * np.sqrt(1 + found**2) - 2) * _NOISE, logs * _PRIOR)

    count = len(asdict(cost.RATES)) - 2 + len(asdict(cost.RATES.hopper))
    return scaled(optimize.least_squares(errors, np.zeros(count), max_nfev=8).x)


def summary(cases: Sequence[Case], rates: cost.Rates) -> str:
    losses = [case.loss(rates) for case in cases]
    return f"{np.expm1(np.mean(losses)):.2%} in geometric mean, and {np.expm1(max(losses)):.1%} at worst"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timings", type=Path)
    cases = list(read(parser.parse_args().timings))
    fitted, held_out = [case for index, case in enumerate(cases) if index % 4], cases[::4]
    rates = fit(fitted)
    for name, each in (("fitted", fitted), ("held-out", held_out)):
        print(f"On {len(each)} {name} problems the choice loses {summary(each, rates)}.")
        print(f"  With today's rates: {summary(each, cost.RATES)}.")
    for title, values in (("cost.py", asdict(rates)), ("hopper_cost.py", asdict(rates.hopper))):
        print(title, *(f"{name}={x:.3g}" for name, x in values.items() if not isinstance(x, dict)))


if __name__ == "__main__":
    main()
