"""Lists the split-K and stream-K configs worth comparing when tiles alone leave multiprocessors idle."""

import functools
from dataclasses import replace

from jax_cutlass.plan.config import Config
from jax_cutlass.plan.problem import Problem
from jax_cutlass.plan.split_k import plan_split


def stream_k(problem: Problem, tile: Config, wave: int) -> list[Config]:
    """Returns the tile with stream-K, if the problem has a few waves and the last is partial.

    Streamed tiles are at different steps of K, and a quantized weight's lines are too short to be read alone.
    """
    if problem.demands.dequant or not wave < 2 * problem.tiles(tile) < 8 * wave:
        return []
    streamed = varied(tile, "stream_k", True)
    return [streamed] if plan_split(problem, streamed, wave).spans else []


def split_k(problem: Problem, tile: Config, wave: int, resident: int = 0) -> list[Config]:
    """Returns the tile with as many splits as fill a wave, with half of those, and with one in `resident` of them."""
    most = min(wave // problem.tiles(tile), problem.steps // 2, 1024)
    return [varied(tile, "split_k", parts) for parts in {most, most // 2, resident and most // resident} if parts > 1]


@functools.lru_cache(maxsize=8192)
def varied(config: Config, field: str, value: int) -> Config:
    """Returns the config with one field changed. The cache saves checking its limits again."""
    return replace(config, **{field: value})  # type: ignore[arg-type]
