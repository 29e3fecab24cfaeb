"""Gives a drawn config to a kernel that only lowering makes, for which no argument can name one."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax_cutlass as jc
from jax_cutlass.backends import heuristic
from jax_cutlass.plan import Gpu, Problem
from jax_cutlass.plan.resources import allocate
from soak.draws import Draw


@contextlib.contextmanager
def configured(draw: Draw, is_meant: Callable[[Problem], Any], around: Any) -> Iterator[None]:
    """Within this and the context `around`, each problem that is meant has the first drawn config that can run it."""
    choose = heuristic.choose

    def drawn(problem: Problem, gpu: Gpu) -> jc.Config:
        for config in filter(None, draw.configs if is_meant(problem) else ()):
            if not isinstance(allocate(config, problem.math, problem.demands, gpu.architecture), str):
                draw.chosen["config"] = config
                return config
        return choose(problem, gpu)

    with around, mock.patch.object(heuristic, "choose", drawn):
        yield
