"""What a Hopper or a warp config must keep to, whatever the problem and the GPU. resources.py checks the rest."""

from typing import TYPE_CHECKING, Any

from jax_cutlass.plan.arch import ARCHITECTURES, HOPPER
from jax_cutlass.plan.geometry import Geometry, geometry

if TYPE_CHECKING:
    from jax_cutlass.plan.config import Config

Allowed = tuple[Any, ...] | range

_STAGES = range(2, 17)
_CLUSTERS: dict[str, Allowed] = {"cluster_m": (1, 2), "cluster_n": (1, 2)}
_SPLITS: dict[str, Allowed] = {"split_k": range(1, 1025), "stream_k": (False, True)}
_WIDTHS = tuple(range(32, 257, 32))
# The values of each field, where a schedule has more than the default.
_FIELDS: dict[str, dict[str, Allowed]] = {
    "cooperative": {"tile_m": (64, 128, 192, 256), "tile_n": _WIDTHS, "cluster_k": range(1, 9), **_CLUSTERS, **_SPLITS},
    "pingpong": {"tile_m": (64, 128, 192), "tile_n": _WIDTHS, **_CLUSTERS},
    "swapped": {
        "tile_m": (64, 128, 256),
        "tile_n": tuple(range(16, 129, 16)),
        "cluster_k": range(1, 9),
        "crews": range(1, 9),
        **_CLUSTERS,
        **_SPLITS,
    },
    "multistage": {
        "tile_m": (16, 32, 64, 128, 256),
        "tile_n": (32, 64, 128, 256),
        "warp_m": (16, 32, 64, 128),
        "warp_n": (32, 64, 128),
        **_SPLITS,
    },
    "gemv": {"tile_m": (1, 2, 4), "tile_n": (32, 64, 128), "split_k": _SPLITS["split_k"], "stages": (None,)},
}
_DEFAULTS: dict[str, Allowed] = {
    **dict.fromkeys(("warp_m", "warp_n", "tile_k", "alignment", "epilogue_schedule"), (None,)),
    **dict.fromkeys(("cluster_m", "cluster_n", "cluster_k", "crews", "split_k"), (1,)),
    "stream_k": (False,),
}
MAX_WARP_REGISTERS = 128  # for the accumulators of a thread of the warp family
_MAX_WARPS, _MAX_CREW_WARPS = 8, 16
# The least that a Hopper kernel's epilogue and barriers need beside the stages.
_MIN_OTHER_BYTES = 13 * 1024


def check(config: "Config") -> None:
    require(config, "schedule", tuple(_FIELDS))
    own = _FIELDS[config.schedule]
    for field, allowed in (own | _DEFAULTS | own).items():
        require(config, field, allowed, f" with schedule={config.schedule!r}")
    require(config, "raster", ("m", "n"))
    require(config, "band", range(1, 1025))
    if config.stages is not None:
        require(config, "stages", _STAGES)
    if (config.cluster_k > 1) + (config.split_k > 1) + config.stream_k > 1:
        raise ValueError(
            f"cluster_k={config.cluster_k}, split_k={config.split_k} and stream_k={config.stream_k} each divide "
            "the sum over K: use one of them"
        )
    if config.schedule == "swapped":
        _check_swapped(config, geometry(config))
    if config.family == "hopper":
        _check_hopper(config, geometry(config))
    elif config.schedule == "multistage":
        _check_multistage(config, geometry(config))


def max_accumulators(shape: Geometry) -> int:
    """What leaves a Hopper thread room for the epilogue. A wgmma must also fit the registers that it starts with."""
    return 96 if shape.groups == 3 else 192


def split_sum_bytes(config: "Config", shape: Geometry) -> int:
    """In which a block collects the partial sums of a cluster that splits K: see shared_sums.cuh."""
    return -(-shape.warps // config.cluster_k) * (config.cluster_k - 1) * 32 * shape.accumulators * 4


def min_stages(config: "Config", shape: Geometry) -> int:
    """Those sums may have to go where the stages were."""
    return max(2, -(-split_sum_bytes(config, shape) // shape.stage_bytes))


def require(config: "Config", field: str, allowed: Allowed, condition: str = "") -> None:
    value = getattr(config, field)
    if type(value) not in map(type, allowed[:2] if isinstance(allowed, range) else allowed) or value not in allowed:
        is_range = isinstance(allowed, range)
        listed = f"an int from {allowed[0]} to {allowed[-1]}" if is_range else " or ".join(map(repr, allowed))
        raise ValueError(f"{field}={value!r} is not allowed{condition}: use {listed}")


def _check_swapped(config: "Config", shape: Geometry) -> None:
    if config.tile_m == 64:
        require(config, "tile_n", (16,), " with a swapped tile_m=64")
    if config.crews == 1:
        return
    condition = f" with crews={config.crews}"
    for field, only in {"tile_n": 16, "cluster_m": 1, "cluster_n": 1, "split_k": 1, "stream_k": False}.items():
        require(config, field, (only,), condition)
    require(config, "crews", range(1, _MAX_CREW_WARPS // shape.warps + 1), f" with tile_m={config.tile_m}")
    if config.stages is not None:
        require(config, "stages", tuple(x for x in _STAGES if x % config.crews == 0), condition)


def _check_hopper(config: "Config", shape: Geometry) -> None:
    hopper, limit = ARCHITECTURES[HOPPER], max_accumulators(shape)
    if shape.accumulators > limit:
        raise ValueError(
            f"a {config.schedule} tile of tile_m={config.tile_m} by tile_n={config.tile_n} needs "
            f"{shape.accumulators} registers a thread for accumulators, and the limit is "
            f"{limit}: use tile_n={limit // shape.row_blocks // 16 * 32} or less"
        )
    if shape.cluster > hopper.max_cluster:
        raise ValueError(
            f"cluster_m={config.cluster_m}, cluster_n={config.cluster_n} and cluster_k={config.cluster_k} make a "
            f"cluster of {shape.cluster} blocks, and the limit is {hopper.max_cluster}"
        )
    if config.crews > 1:  # whose stages are as small as the weight's format makes them
        return
    most = (hopper.shared_bytes - _MIN_OTHER_BYTES) // shape.stage_bytes
    if (config.stages or 2) > most:
        raise ValueError(
            f"stages={config.stages} of {shape.stage_bytes // 1024} KiB each and the epilogue exceed the "
            f"{hopper.shared_bytes // 1024} KiB of shared memory: use {most} or fewer"
        )
    if min_stages(config, shape) > (config.stages or most):
        raise ValueError(
            f"cluster_k={config.cluster_k} sums in the shared memory of {min_stages(config, shape)} stages, and there "
            f"are {config.stages or most}: use a smaller tile, fewer splits or more stages"
        )


def _check_multistage(config: "Config", shape: Geometry) -> None:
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
