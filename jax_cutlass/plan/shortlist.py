"""The configs that are worth timing for a problem."""

import itertools
from collections import Counter
from dataclasses import replace

from jax_cutlass.plan import heuristic
from jax_cutlass.plan.arch import Gpu
from jax_cutlass.plan.config import Config
from jax_cutlass.plan.problem import Problem
from jax_cutlass.plan.stand_ins import typical

_COUNT = 30  # two waves of compiles on 16 cores
_HOPELESS = 1.6  # times the best estimate
# The cost model errs alike on like configs, so each one that is taken counts against the next.
_SAME_TILE, _SAME_SCHEDULE = 1.03, 1.005


def shortlist(problem: Problem, gpu: Gpu) -> list[Config]:
    """The heuristic's choice, and then others in the order of their promise."""
    ranking = heuristic.ranked(problem, gpu)
    seen: Counter[object] = Counter()
    promise = {}
    for cycles, config in ranking:
        if cycles <= _HOPELESS * ranking[0][0]:
            tile = config.schedule, config.tile_m, config.tile_n
            promise[config] = cycles * _SAME_TILE ** seen[tile] * _SAME_SCHEDULE ** seen[config.schedule]
            seen.update([tile, config.schedule])
    return list(dict.fromkeys([heuristic.choose(problem, gpu), *sorted(promise, key=promise.__getitem__)]))[:_COUNT]


def neighbours(problem: Problem, config: Config) -> list[Config]:
    """Other orders of its tiles and other counts of parts, which are only other arguments to its kernel."""
    if config.collective:
        orders = () if config.collective == "sm80" else itertools.product(("m", "n"), (1, 4, 8))
        return [replace(config, raster=raster, band=band) for raster, band in orders]  # type: ignore[arg-type]
    rows, columns = typical(problem).tile_grid(config)
    found = []
    if rows > 1 and columns > 1:
        found += [replace(config, raster="m", band=min(band, rows)) for band in (1, 2, 4, 8, 16, 32)]
        found += [replace(config, raster="n", band=band) for band in (4, 8, 16) if band < columns]
    if config.split_k > 1:
        counts = (config.split_k * 3 // 4, config.split_k * 3 // 2, config.split_k * 2)
        found += [replace(config, split_k=count) for count in counts if 1 < count <= min(problem.steps, 1024)]
    return list(dict.fromkeys(found))
