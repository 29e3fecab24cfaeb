"""The description of a kernel that users can hold, print and pass back."""

import re
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

from jax_cutlass.plan.arch import HOPPER_SHARED_BYTES

TILE_K = 64
MAX_STAGES = 16
# The least that the epilogue and the barriers need beside the stages.
_MIN_OTHER_BYTES = 13 * 1024

_NAME = re.compile(
    r"hopper_(?P<schedule>[a-z]+)_(?P<tile_m>\d+)x(?P<tile_n>\d+)_c(?P<cluster_m>\d+)x(?P<cluster_n>\d+)"
    r"(?:_k(?P<split_k>\d+))?(?:_s(?P<stages>\d+))?_(?P<raster>[mn])(?P<band>\d+)"
)


@dataclass(frozen=True, kw_only=True)
class Config:
    """How a Hopper kernel divides a product. Creating an illegal one raises with the limit it breaks.

    >>> config = Config(tile_m=128, tile_n=192, schedule="pingpong", cluster_m=2)
    >>> config.name
    'hopper_pingpong_128x192_c2x1_m8'
    >>> Config.parse(config.name) == config
    True

    Attributes:
      tile_m, tile_n: The rows and columns of accumulators that one block works on at a time.
      schedule: With "cooperative", two or three warpgroups share each tile. With "pingpong" two take tiles
        in turn, which hides the epilogue.
      cluster_m, cluster_n: How many blocks, along each axis, share their loads.
      split_k: How many blocks of a cluster share the sum over K. For products with few tiles.
      stages: The depth of the pipeline. None takes as many as fit.
      raster, band: Tiles are visited in bands that are `band` clusters across, along the axis `raster`.
    """

    tile_m: int = 128
    tile_n: int = 128
    schedule: Literal["cooperative", "pingpong"] = "cooperative"
    cluster_m: int = 1
    cluster_n: int = 1
    split_k: int = 1
    stages: int | None = None
    raster: Literal["m", "n"] = "m"
    band: int = 8

    def __post_init__(self) -> None:
        self._require("schedule", ("cooperative", "pingpong"))
        self._require(
            "tile_m",
            (64, 128, 192) if self.pingpong else (128, 192, 256),
            f" with schedule={self.schedule!r}",
        )
        self._require("tile_n", tuple(range(32, 257, 32)))
        self._require("cluster_m", (1, 2))
        self._require("cluster_n", (1, 2))
        self._require("split_k", (1,) if self.pingpong else range(1, 9), f" with schedule={self.schedule!r}")
        self._require("raster", ("m", "n"))
        self._require("band", range(1, 1025))
        if self.stages is not None:
            self._require("stages", range(2, MAX_STAGES + 1))
        if self.accumulators > self.max_accumulators:
            raise ValueError(
                f"a {self.schedule} tile of tile_m={self.tile_m} by tile_n={self.tile_n} needs "
                f"{self.accumulators} registers a thread for accumulators, and the limit is "
                f"{self.max_accumulators}: use tile_n={self.max_accumulators // self.row_blocks // 16 * 32} or less"
            )
        if self.cluster > 8:
            raise ValueError(
                f"cluster_m={self.cluster_m}, cluster_n={self.cluster_n} and split_k={self.split_k} make a "
                f"cluster of {self.cluster} blocks, and the limit is 8"
            )
        most = (HOPPER_SHARED_BYTES - _MIN_OTHER_BYTES) // self.stage_bytes
        if (self.stages or 2) > most:
            raise ValueError(
                f"stages={self.stages} of {self.stage_bytes // 1024} KiB each and the epilogue exceed the "
                f"{HOPPER_SHARED_BYTES // 1024} KiB of shared memory: use {most} or fewer"
            )
        if self.min_stages > (self.stages or most):
            raise ValueError(
                f"split_k={self.split_k} sums in the shared memory of {self.min_stages} stages, and there are "
                f"{self.stages or most}: use a smaller tile, fewer splits or more stages"
            )

    def _require(self, field: str, allowed: tuple[Any, ...] | range, condition: str = "") -> None:
        value = getattr(self, field)
        if isinstance(value, Integral) and not isinstance(value, bool):  # NumPy's too
            value = int(value)
            object.__setattr__(self, field, value)
        if type(value) is not type(allowed[0]) or value not in allowed:
            listed = (
                f"an int from {allowed[0]} to {allowed[-1]}"
                if isinstance(allowed, range)
                else " or ".join(map(repr, allowed))
            )
            raise ValueError(f"{field}={value!r} is not allowed{condition}: use {listed}")

    @property
    def name(self) -> str:
        split = f"_k{self.split_k}" if self.split_k > 1 else ""
        stages = f"_s{self.stages}" if self.stages else ""
        shape = f"{self.tile_m}x{self.tile_n}_c{self.cluster_m}x{self.cluster_n}"
        return f"hopper_{self.schedule}_{shape}{split}{stages}_{self.raster}{self.band}"

    def __str__(self) -> str:
        return self.name

    @classmethod
    def parse(cls, name: str) -> "Config":
        """The config of that name."""
        match = _NAME.fullmatch(name) if isinstance(name, str) else None
        if not match:
            raise ValueError(f"config={name!r} is not a config's name, such as {cls().name!r}")
        given = {key: text for key, text in match.groupdict().items() if text}
        fields: dict[str, Any] = {key: int(text) if text.isdigit() else text for key, text in given.items()}
        return cls(**fields)

    @property
    def pingpong(self) -> bool:
        return self.schedule == "pingpong"

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n * self.split_k

    @property
    def groups(self) -> int:
        """How many warpgroups multiply."""
        return 3 if self.tile_m == 192 and not self.pingpong else 2

    @property
    def threads(self) -> int:
        return 128 * (self.groups + 1)

    @property
    def max_accumulators(self) -> int:
        """What leaves room for the epilogue. A wgmma must also fit the registers that a thread starts with."""
        return 192 if self.groups == 2 else 96

    @property
    def row_blocks(self) -> int:
        """How many blocks of 64 rows one warpgroup multiplies."""
        return self.tile_m // (64 if self.pingpong else 64 * self.groups)

    @property
    def accumulators(self) -> int:
        return self.row_blocks * self.tile_n // 2

    @property
    def stage_bytes(self) -> int:
        return (self.tile_m + self.tile_n) * TILE_K * 2

    @property
    def min_stages(self) -> int:
        """Split-K collects partial sums where the stages were: see split_k.cuh."""
        warps = -(-4 * self.groups // self.split_k) * (self.split_k - 1)
        return max(2, -(-warps * 32 * self.accumulators * 4 // self.stage_bytes))
