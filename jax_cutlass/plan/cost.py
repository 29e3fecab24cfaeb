"""Estimates a product's time under a config, in cycles of the tensor cores at their full clock.

A family's own model gives the bounds that its kernel sets. Memory bandwidth is one more.
"""

from dataclasses import dataclass

from jax_cutlass.plan import hopper_cost, warp_cost
from jax_cutlass.plan.arch import Gpu
from jax_cutlass.plan.config import Config
from jax_cutlass.plan.division import divide, workspace_bytes
from jax_cutlass.plan.hopper_cost import blend
from jax_cutlass.plan.problem import Problem
from jax_cutlass.plan.resources import Resources


@dataclass(frozen=True)
class Rates:
    """Fitted to timings on an H100: docs/performance.md gives the method."""

    hopper: hopper_cost.Rates = hopper_cost.H100
    warp: warp_cost.Rates = warp_cost.RATES
    bound_blend: float = 2.86
    copy: float = 3500  # to start XLA's copy of an operand
    finish: float = 3500  # to start the kernel that adds partial sums
    partial_byte: float = 0.08  # written and read, by one multiprocessor
    slot: float = 20  # of one tile


RATES = Rates()


def cycles(problem: Problem, config: Config, gpu: Gpu, resources: Resources, rates: Rates = RATES) -> float:
    division, demands = divide(problem, config, resources.wave(gpu)), problem.demands
    byte = 1 / (gpu.architecture.memory_rate * gpu.multiprocessors)
    operands = (problem.m + problem.n) * problem.k * problem.k_repeats * problem.math.item_size
    results = problem.m * problem.n / demands.sides * sum(demands.loads + demands.stores)
    if config.family == "hopper":
        start, *bounds = hopper_cost.bounds(problem, config, gpu, resources, division, rates.hopper)
    else:
        start, *bounds = warp_cost.bounds(problem, config, gpu, resources, division, rates.warp)
    total = start + blend(rates.bound_blend, *bounds, (operands + results) * problem.batch * byte)
    if division.spans:
        partials = workspace_bytes(problem, config, division) / gpu.multiprocessors
        total += rates.finish + partials * rates.partial_byte + division.span_parts / division.span_tiles * rates.slot
    return total + sum(
        rates.copy + 2.2 * items * problem.math.item_size * byte for items in problem.copied_items(config)
    )
