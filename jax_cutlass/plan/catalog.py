"""The tiles that each architecture is offered, which the heuristic and `configs` draw on."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

from jax_cutlass.plan.arch import Architecture
from jax_cutlass.plan.config import Config
from jax_cutlass.plan.geometry import geometry
from jax_cutlass.plan.maths import Math

# The Hopper tiles that were fastest for some measured problem: widths, by schedule and height.
HOPPER_TILES = {
    ("pingpong", 64): (32, 64, 128, 192, 256),
    ("pingpong", 128): (64, 128, 160, 192),
    ("pingpong", 192): (96, 128),
    ("cooperative", 64): (32, 64, 128),
    ("cooperative", 128): (32, 64, 128, 192, 256),
    ("cooperative", 192): (64, 96, 128, 192),
    ("cooperative", 256): (128, 160),
    ("swapped", 128): (16, 32, 64, 128),
    ("swapped", 256): (16, 32, 64, 128),
}
# Swapped tiles of 16 rows for quantized weights: their counts of crews, by tile_m.
CREWS = {64: (4, 6), 128: (2, 3, 4), 256: (2,)}
_CLUSTERS = ((1, 1), (2, 1), (1, 2), (2, 2))
# Each multistage tile, with one warp's part of it. Wide accumulators get those that fit their registers.
WARP_TILES = (
    (16, 32, 16, 32),
    (16, 64, 16, 32),
    (16, 128, 16, 32),
    (16, 128, 16, 64),
    (16, 256, 16, 64),
    (32, 32, 16, 32),
    (32, 64, 16, 32),
    (32, 128, 16, 64),
    (32, 128, 32, 32),
    (64, 32, 16, 32),
    (64, 64, 16, 64),
    (64, 64, 32, 32),
    (64, 128, 32, 32),
    (64, 128, 32, 64),
    (128, 64, 64, 32),
    (128, 128, 32, 64),
    (128, 128, 64, 32),
    (128, 128, 64, 64),
    (128, 256, 64, 64),
    (256, 128, 64, 64),
)
GEMV_TILES = tuple(itertools.product((1, 2, 4), (32, 64, 128)))


@functools.cache
def tiles(architecture: Architecture, math: Math) -> tuple[Config, ...]:
    """One config for each tile, cluster and stage count. Only crews divide K. Some may not suit an epilogue."""
    found = []
    for fields in _fields(architecture, math):
        with contextlib.suppress(ValueError):
            found.append(Config(**fields))
    return tuple(found)


def _fields(architecture: Architecture, math: Math) -> Iterator[dict[str, Any]]:
    if "hopper" in architecture.families and (math.on_wgmma or math.parts_on_wgmma):
        for (schedule, m), widths in HOPPER_TILES.items():
            for n, (cluster_m, cluster_n) in itertools.product(widths, _CLUSTERS):
                yield {"schedule": schedule, "tile_m": m, "tile_n": n, "cluster_m": cluster_m, "cluster_n": cluster_n}
        for m, counts in CREWS.items():
            yield from ({"schedule": "swapped", "tile_m": m, "tile_n": 16, "crews": count} for count in counts)
    for m, n, warp_m, warp_n in WARP_TILES:
        fields: dict[str, Any] = {
            "schedule": "multistage",
            "tile_m": m,
            "tile_n": n,
            "warp_m": warp_m,
            "warp_n": warp_n,
        }
        stage = geometry(Config(**fields)).stage_bytes
        # As many as fit one block on a multiprocessor, and as many as fit two.
        for stages in sorted(
            {min(architecture.shared_bytes // blocks // stage, 8 if m <= 64 else 4) for blocks in (1, 2)}
        ):
            if stages >= 3 or stages == architecture.shared_bytes // stage:
                yield fields | {"stages": stages}
    for m, n in GEMV_TILES if math.on_gemv else ():
        yield {"schedule": "gemv", "tile_m": m, "tile_n": n}
