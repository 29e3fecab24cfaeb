"""Lists the collective configs that each architecture is offered, and those worth timing for a problem."""

import functools
from collections.abc import Iterator
from typing import Any

from jax_cutlass.backends.collective import resources
from jax_cutlass.backends.collective.limits import tile_blocks
from jax_cutlass.backends.collective.resources import Operands
from jax_cutlass.plan import Architecture, Config, Demands, Gpu, Math, Problem, Resources

_COUNT = 12  # Each of these configs takes about a minute of one core to compile.
# Each row has the schedule, the tile's rows and columns, and the cluster's. A last entry turns on stream-K.
_BUILDERS: dict[str, tuple[tuple[Any, ...], ...]] = {
    "sm90": (
        ("cooperative", 128, 256, 2, 1),
        ("cooperative", 128, 256, 1, 2),
        ("cooperative", 256, 128, 1, 2),
        ("cooperative", 128, 256, 2, 1, True),
        ("cooperative", 128, 192, 2, 1),
        ("cooperative", 128, 128, 2, 1),
        ("cooperative", 128, 128, 1, 1, True),
        ("pingpong", 128, 192, 2, 1),
        ("pingpong", 128, 128, 2, 1),
        ("pingpong", 64, 256, 2, 1),
        ("pingpong", 64, 128, 2, 1),
        ("pingpong", 64, 64, 1, 1),
    ),
    "sm100": (
        ("2sm", 256, 256, 2, 1),
        ("2sm", 256, 256, 4, 4),
        ("2sm", 256, 256, 2, 1, True),
        ("2sm", 256, 192, 2, 1),
        ("2sm", 256, 128, 2, 2),
        ("2sm", 128, 256, 2, 1),
        ("2sm", 128, 128, 4, 2),
        ("1sm", 128, 256, 1, 1),
        ("1sm", 128, 128, 1, 2),
        ("1sm", 128, 128, 1, 1, True),
        ("1sm", 64, 128, 1, 4),
        ("1sm", 64, 64, 1, 1),
    ),
    "sm120": (
        ("cooperative", 128, 128, 1, 1),
        ("cooperative", 128, 128, 1, 1, True),
        ("cooperative", 128, 64, 1, 1),
        ("pingpong", 128, 128, 1, 1),
        ("pingpong", 64, 128, 1, 1),
        ("pingpong", 64, 64, 1, 1),
    ),
}
# Each row has the tile's rows and columns, its depth in bytes, and the stages. A last entry turns on stream-K.
_THREADBLOCKS = (
    (128, 256, 128, 3),
    (128, 256, 64, 3),
    (256, 128, 64, 3),
    (128, 128, 64, 4),
    (128, 128, 64, 4, True),
    (64, 128, 64, 6),
    (64, 64, 128, 5),
    (64, 64, 128, 5, True),
)


@functools.cache
def tiles(architecture: Architecture, math: Math, demands: Demands) -> tuple[Config, ...]:
    """Returns the offered configs that are legal for these demands, with those of the newest interface first."""
    bits = Operands.of(math, demands).bits
    configs = (Config(**x) for name in architecture.collectives for x in _fields(name, bits) if bits <= 32)
    return tuple(x for x in configs if isinstance(resources.allocate(x, math, demands, architecture), Resources))


def _fields(collective: str, bits: int) -> Iterator[dict[str, Any]]:
    shared = {"collective": collective, "alignment": 128 // bits}
    for row in _BUILDERS.get(collective, ()):
        names = "schedule", "tile_m", "tile_n", "cluster_m", "cluster_n", "stream_k"
        yield shared | dict(zip(names, row), tile_k=1024 // bits)
    for m, n, depth, stages, *stream_k in _THREADBLOCKS if collective == "sm80" and bits > 4 else ():
        own = {"tile_m": m, "tile_n": n, "tile_k": depth * 8 // bits, "stages": stages, "stream_k": bool(stream_k)}
        narrow = {"warp_n": 32} if bits == 8 and m == n == 128 else {}  # Narrow warps leave room to promote sums.
        yield shared | own | narrow | {"schedule": "multistage"}


def shortlist(problem: Problem, gpu: Gpu) -> list[Config]:
    """Returns configs of the newest interface that takes the problem, in the order of a rough estimate."""
    offered = tiles(gpu.architecture, problem.math, problem.demands)
    legal = [config for config in offered if not resources.why_too_large(config, problem)]
    newest = [config for config in legal if config.collective == legal[0].collective and not problem.invariant]
    return sorted(newest, key=lambda config: _cost(problem, config, gpu))[:_COUNT]


def _cost(problem: Problem, config: Config, gpu: Gpu) -> float:
    """Returns a rough cost: the waves of tiles, times a tile's products and loads."""
    waves = problem.tiles(config) * config.cluster_m * config.cluster_n / gpu.multiprocessors
    waves = waves + 0.25 if config.stream_k else -(-waves // 1)
    return waves * (config.tile_m * config.tile_n + 32 * (config.tile_m + config.tile_n)) / tile_blocks(config)
