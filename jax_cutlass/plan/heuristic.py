"""Chooses a config in three steps: candidates, cost, choice."""

import functools

from jax_cutlass.plan.arch import Gpu
from jax_cutlass.plan.config import Config
from jax_cutlass.plan.problem import Problem


@functools.lru_cache(maxsize=4096)
def choose(problem: Problem, gpu: Gpu) -> Config:
    return Config()
