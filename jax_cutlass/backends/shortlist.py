"""Lists the configs that are worth timing for a problem."""

from collections import Counter

from jax_cutlass.backends import heuristic
from jax_cutlass.backends.backend import backend_of
from jax_cutlass.plan import Config, Gpu, Problem

_COUNT = 30  # This makes two waves of compiles on 16 cores.
_HOPELESS = 1.6  # A config whose estimate is this many times the best is left out.
# The cost model errs alike on like configs, so each one that is taken counts against the next.
_SAME_TILE, _SAME_SCHEDULE = 1.03, 1.005


def shortlist(problem: Problem, gpu: Gpu) -> list[Config]:
    """Returns the heuristic's choice, and then other configs in the order of their promise."""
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
    """Returns the config with other rasters and other counts of splits, which are only arguments of its kernel."""
    return backend_of(config).neighbours(problem, config)
