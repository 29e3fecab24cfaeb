"""benchmarks/fit.py updates the file from which the cost model takes its rates."""

import importlib
import json
import pickle
import runpy
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from jax_cutlass.backends import cost, heuristic
from jax_cutlass.backends.hopper import cost as hopper_cost
from jax_cutlass.plan import order, rates
from jax_cutlass.plan.arch import Gpu
from jax_cutlass.plan.problem import Demands, Problem
from jax_cutlass.variants.ragged.problems import MGrouped

H100 = Gpu.typical(90)
SHAPES = [(2048, 1024, 128), (4096, 768, 256), (8192, 2048, 128), (4096, 4096, 512)]
DENSE = [Problem(*shape) for shape in SHAPES]
RAGGED = [MGrouped(*shape, demands=Demands(group_mode="m_grouped"), groups=8) for shape in SHAPES]


@pytest.fixture
def fit(tmp_path, monkeypatch):
    """The script, which writes to a copy of the file."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    module = importlib.import_module("fit")
    monkeypatch.setattr(module, "FILE", Path(shutil.copy(rates.FILE, tmp_path)))
    monkeypatch.setattr(sys, "argv", ["fit", str(tmp_path / "timings.pickle")])
    return module


def sweep(problems, truth):
    """Writes the timings of a GPU that has exactly those rates."""
    with open(sys.argv[1], "wb") as file:
        for problem in problems:
            candidates, times = heuristic.candidates(problem, H100), {}
            hopper = [config for config in candidates if config.family == "hopper"]
            for config in hopper[:: len(hopper) // 6]:
                timed = replace(config, band=order.band(problem, config, H100))
                times[timed] = cost.cycles(problem, timed, H100, candidates[config], truth) / 1700
            pickle.dump((problem, times), file)


def loaded(file, monkeypatch):
    """The rates that a new process would have with that file."""
    monkeypatch.setattr(rates, "FITTED", json.loads(file.read_text()))
    hopper = runpy.run_path(hopper_cost.__file__)
    return replace(cost.RATES, hopper=hopper["H100"], m_grouped=hopper["M_GROUPED"], **rates.FITTED["shared"])


@pytest.mark.parametrize(
    "kind, problems, sections", [("hopper", DENSE, {"shared", "hopper"}), ("m_grouped", RAGGED, {"m_grouped"})]
)
def test_a_fit_moves_its_own_sections_of_the_file_towards_the_timings(kind, problems, sections, fit, monkeypatch):
    before, own = rates.FITTED, getattr(cost.RATES, kind)
    sweep(problems, replace(cost.RATES, **{kind: replace(own, tile=3 * own.tile)}))
    fit.main()
    found, cases = loaded(fit.FILE, monkeypatch), list(fit.read(Path(sys.argv[1])))
    assert {name for name in before if rates.FITTED[name] != before[name]} == sections
    assert getattr(found, kind).tile > own.tile

    def error(rates):
        return np.linalg.norm(np.concatenate([case.errors(rates) for case in cases]))

    assert error(found) < 0.85 * error(cost.RATES)  # With so few problems, the prior holds the rates back.


@pytest.mark.parametrize("kind", ["hopper", "m_grouped", "k_grouped", "fprop", "wgrad", "dequant"])
def test_storing_the_current_rates_changes_no_byte(kind, fit):
    fit.store(fit.free_rates(kind))
    assert fit.FILE.read_bytes() == rates.FILE.read_bytes()


@pytest.mark.parametrize("problems", [[], DENSE + RAGGED[:1]])
def test_too_short_a_sweep_is_refused_before_anything_is_written(problems, fit, capsys):
    sweep(problems, cost.RATES)
    with pytest.raises(SystemExit):
        fit.main()
    assert "time at least 4 of each kind" in capsys.readouterr().err
    assert fit.FILE.read_bytes() == rates.FILE.read_bytes()
