"""A worker process. It reads a job from each line of the pipe that its last argument names, and prints each answer."""

import faulthandler
import json
import sys
import traceback
from collections.abc import Iterable
from typing import Any
from unittest import mock

import jax

from jax_cutlass.backends import kernels
from jax_cutlass.backends import launch as recipes
from jax_cutlass.lowering.target import attached_gpu
from jax_cutlass.runtime.recipe import Recipe
from soak import cases, planted, replays, threads
from soak.attention.trial import AttentionTrial
from soak.bounds import Wrong
from soak.chains import ChainTrial
from soak.problems import Trial, on_two_clusters
from soak.programs.generator import generate
from soak.programs.trial import ProgramTrial
from soak.workers import ANSWER


def _on_two_clusters(kernel: kernels.Kernel, recipe: Any = recipes.recipe) -> Recipe:
    return on_two_clusters(recipe(kernel))


def _solve(facts: dict[str, Any], trial: Trial | ProgramTrial | AttentionTrial | ChainTrial, launching: bool) -> None:
    try:
        trial.run(launching)
    finally:
        facts |= trial.facts


def _do(facts: dict[str, Any], launching: bool, job: str, **arguments: Any) -> None:
    if job == "problem":
        _solve(facts, Trial(cases.numbered(**arguments)), launching)
    elif job == "program":
        _solve(facts, ProgramTrial(generate(**arguments)), launching)
    elif job == "attention":
        _solve(facts, AttentionTrial(cases.attention(**arguments)), launching)
    elif job == "tiny" and arguments["name"] in cases.TINY_ATTENTION:
        _solve(facts, AttentionTrial(cases.TINY_ATTENTION[arguments["name"]], crowded=True), launching)
    elif job == "tiny" and arguments["name"] in cases.TINY_CHAINS:
        _solve(facts, ChainTrial(**cases.TINY_CHAINS[arguments["name"]].fixed), launching)
    elif job == "tiny":
        with mock.patch.object(recipes, "recipe", _on_two_clusters):
            _solve(facts, Trial(cases.TINY_PRODUCTS[arguments["name"]]), launching)
    elif job == "planted":
        planted.launch(arguments["tool"], launching)
    elif job == "replays":
        replays.replay(facts, launching, **arguments)
    else:
        threads.contend(facts, **arguments)


def _answer(facts: dict[str, Any]) -> None:
    sys.stdout.write(f"{ANSWER}{json.dumps(facts)}\n")
    sys.stdout.flush()


def serve(jobs: Iterable[str], launching: bool) -> None:
    _answer({})
    for line in jobs:
        facts: dict[str, Any] = {}
        try:
            _do(facts, launching, **json.loads(line))
        except Wrong as error:
            facts["error"] = str(error)
        except Exception as error:
            traceback.print_exc()
            # After a fault on the GPU, every later launch of this process would fail.
            facts |= {"error": f"{error!r:.1000}", "spoiled": isinstance(error, jax.errors.JaxRuntimeError)}
        _answer(facts)


if __name__ == "__main__":
    faulthandler.enable()
    launching = "--compile-only" not in sys.argv
    if launching and getattr(attached_gpu(), "capability", None) != 90:
        sys.exit("The soak needs a Hopper GPU, and JAX sees none. --compile-only runs without one.")
    with open(sys.argv[-1]) as jobs:
        serve(jobs, launching)
