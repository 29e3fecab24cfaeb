"""Chooses a config without timing any: it lists candidates, estimates the cost of each, and takes the least."""

import functools
from dataclasses import replace

from jax_cutlass.backends import cost
from jax_cutlass.backends.backend import backend_of, templates_of
from jax_cutlass.backends.splits import varied
from jax_cutlass.backends.templates import backends_on, tiles
from jax_cutlass.plan import Config, Gpu, Problem, Resources, order
from jax_cutlass.plan.geometry import geometry
from jax_cutlass.plan.resources import allocate

# A few rows count as the next of these, so that a decoder whose batch changes compiles few kernels.
_ROW_COUNTS = (1, 2, 4, 16, 32, 64, 128, 192, 256, 384)


def candidates(problem: Problem, gpu: Gpu) -> dict[Config, Resources]:
    """Returns the configs that are worth comparing, each with its resources.

    Configs that would spill registers are a last resort.
    """
    found = {}
    for backend in backends_on(gpu.architecture):
        offered = tiles(backend, gpu.architecture, problem.math)
        for tile in (form for each in offered for form in backend.sensible(problem, each)):
            resources = allocate(tile, problem.math, problem.demands, gpu.architecture)
            if isinstance(resources, str) or (problem.invariant and not is_invariant(problem, tile, gpu)):
                continue
            found[tile] = resources
            may_split = not (problem.invariant or problem.demands.group_mode)
            for config in backend.splits(problem, tile, resources, gpu) if may_split else ():
                split = allocate(config, problem.math, problem.demands, gpu.architecture)
                if isinstance(split, Resources):
                    found[config] = split
    # Splitting K lifts the epilogue out of the kernel, but is no reason to drop all the others.
    enough = min(0, max((x.spare_registers for config, x in found.items() if config.split_k == 1), default=0))
    return {config: each for config, each in found.items() if each.spare_registers >= enough}


def is_invariant(problem: Problem, config: Config, gpu: Gpu) -> bool:
    """Returns whether a row's bits under this config are those that it has in any batch.

    One family must then run every count of rows, with tiles that all add a row's terms in the same order.
    """
    backend = next(each for each in backends_on(gpu.architecture) if each.runs_any_rows(problem))
    return backend_of(config) is backend and not config.divides_k and backend.sums_in_order(config, problem.demands)


def ranked(problem: Problem, gpu: Gpu) -> list[tuple[float, Config]]:
    """Returns each candidate with its estimated cycles, the fastest first."""
    return _ranked(problem, gpu, candidates(problem, gpu))


def _ranked(problem: Problem, gpu: Gpu, found: dict[Config, Resources]) -> list[tuple[float, Config]]:
    costs = []
    for candidate, resources in found.items():
        config = varied(candidate, "band", order.band(problem, candidate, gpu))
        resources = templates_of(config).refine(resources, problem, config, gpu.architecture)
        costs.append((cost.cycles(problem, config, gpu, resources), config))
    return sorted(costs, key=lambda entry: entry[0])


def _contenders(problem: Problem, gpu: Gpu) -> dict[Config, Resources]:
    """Returns the candidates that could be the fastest, which for a large dense problem are not all of them.

    Once WGMMA's largest tiles fill the GPU, those of under a quarter of their size only load more. To skip them
    shortens the lowering of a model.
    """
    found, demands = candidates(problem, gpu), problem.demands
    is_dense = not (demands.dequant or demands.im2col or demands.group_mode)
    is_large = min(problem.m, problem.n, problem.k) >= 768
    if not (is_dense and is_large and gpu.architecture.has_wgmma and problem.math.on_wgmma):
        return found
    blocks = {config: problem.tiles(config) * each.shape.cluster for config, each in found.items()}
    fewest = min(blocks.values(), default=0)
    return {x: each for x, each in found.items() if blocks[x] <= 4 * max(fewest, gpu.multiprocessors)}


@functools.lru_cache(maxsize=4096)
def _leaders(problem: Problem, gpu: Gpu) -> list[tuple[float, Config]]:
    """Returns the best config of each schedule with its cycles, the fastest first."""
    best: dict[str, tuple[float, Config]] = {}
    ranking, fewest = _ranked(problem, gpu, _contenders(problem, gpu)), problem.fewest_rows(gpu)
    for entry in [each for each in ranking if geometry(each[1]).rows >= fewest] or ranking:
        best.setdefault(entry[1].schedule, entry)
    return list(best.values())


def choose(problem: Problem, gpu: Gpu) -> Config:
    """Returns the config with the least estimated time. A small count of rows is rounded up first."""
    rows = next((count for count in _ROW_COUNTS if count >= problem.m), problem.m)
    best = _leaders(replace(problem, m=rows), gpu)[0][1]
    return replace(best, band=order.band(problem, best, gpu))


def can_run(problem: Problem, gpu: Gpu) -> bool:
    """Returns whether any offered config runs the problem."""
    return bool(_leaders(problem, gpu))


def least_cycles(problem: Problem, gpu: Gpu) -> float:
    """Returns the estimated time of the problem under its best config."""
    return _leaders(problem, gpu)[0][0]


def hides_stores(problem: Problem, gpu: Gpu) -> bool:
    """Returns whether ping-pong beats every other kernel. That is so for short sums, where it beats cuBLAS too."""
    (least, chosen), *others = _leaders(problem, gpu)
    several_waves = problem.tiles(chosen) * geometry(chosen).cluster > 2 * gpu.multiprocessors
    return chosen.schedule == "pingpong" and several_waves and all(cycles > 1.02 * least for cycles, _ in others)
