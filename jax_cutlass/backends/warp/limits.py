"""Checks the limits of a warp config that hold for any problem and GPU. resources.py checks the rest."""

from jax_cutlass.plan import Config, Geometry
from jax_cutlass.plan.geometry import geometry
from jax_cutlass.plan.limits import SPLITS, Allowed, check_fields

# The values of each field, where a schedule has more than the default.
_FIELDS: dict[str, dict[str, Allowed]] = {
    "multistage": {
        "tile_m": (16, 32, 64, 128, 256),
        "tile_n": (32, 64, 128, 256),
        "warp_m": (16, 32, 64, 128),
        "warp_n": (32, 64, 128),
        **SPLITS,
    },
    "gemv": {"tile_m": (1, 2, 4), "tile_n": (32, 64, 128), "split_k": SPLITS["split_k"], "stages": (None,)},
}
MAX_WARP_REGISTERS = 128  # A thread's accumulators may take this many.
_MAX_WARPS = 8


def check(config: Config) -> None:
    check_fields(config, _FIELDS)
    if config.schedule == "multistage":
        _check_multistage(config, geometry(config))


def _check_multistage(config: Config, shape: Geometry) -> None:
    warp = f"warp_m={config.warp_m} by warp_n={config.warp_n}"
    if not 1 <= shape.warps <= _MAX_WARPS:
        raise ValueError(
            f"{warp} divides tile_m={config.tile_m} by tile_n={config.tile_n} between {shape.warps} warps, and a block "
            f"has 1 to {_MAX_WARPS}: use a tile from one warp's part up to 128 by 256"
        )
    if shape.accumulators > MAX_WARP_REGISTERS:
        raise ValueError(
            f"{warp} needs {shape.accumulators} registers a thread for accumulators, and the limit is "
            f"{MAX_WARP_REGISTERS}: use 64 by 64 or less"
        )
