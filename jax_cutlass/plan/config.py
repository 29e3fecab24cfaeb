"""The description of a kernel that users can hold, print and pass back."""

import re
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

from jax_cutlass.plan import limits

Schedule = Literal["cooperative", "pingpong", "swapped", "multistage", "gemv"]

_NAME = re.compile(
    r"(?:hopper|warp)_(?P<schedule>[a-z]+)_(?P<tile_m>\d+)x(?P<tile_n>\d+)"
    r"(?:_c(?P<cluster_m>\d+)x(?P<cluster_n>\d+))?(?:_w(?P<warp_m>\d+)x(?P<warp_n>\d+))?(?:_k(?P<cluster_k>\d+))?"
    r"(?:_crews(?P<crews>\d+))?"
    r"(?:_split(?P<split_k>\d+))?(?P<stream_k>_stream)?(?:_s(?P<stages>\d+))?_(?P<raster>[mn])(?P<band>\d+)"
)


@dataclass(frozen=True, kw_only=True)
class Config:
    """How a kernel divides a product. Creating an illegal one raises with the limit it breaks.

    >>> config = Config(tile_m=128, tile_n=192, schedule="pingpong", cluster_m=2)
    >>> config.name
    'hopper_pingpong_128x192_c2x1_m8'
    >>> Config.parse(config.name) == config
    True
    >>> Config(schedule="multistage", split_k=4).name
    'warp_multistage_128x128_w64x64_split4_m8'

    Attributes:
      tile_m, tile_n: The rows and columns of accumulators that one block works on at a time.
      schedule: Three are of the Hopper family. With "cooperative", up to three warpgroups share each tile. With
        "pingpong" two take tiles in turn, which hides the epilogue. "swapped" computes the transposed product, so
        that `tile_n` and `cluster_n` span the result's rows. Two are of the warp family, which runs on every
        architecture: "multistage", and "gemv" for up to four rows at a time.
      warp_m, warp_n: One warp's part of a multistage tile. None takes up to 64.
      cluster_m, cluster_n: How many Hopper blocks, along each axis, share their loads.
      cluster_k: How many blocks of a Hopper cluster share the sum over K, through their shared memory.
      crews: How many sets of warps share a block's sum over K, for quantized weights and a swapped tile of 16 rows.
      split_k: Into how many parts the sum over K is cut. A second kernel adds them, and runs the epilogue.
      stream_k: Whether the tiles of a last, partial wave are cut along K so that they fill the GPU.
      stages: The depth of the pipeline. None takes as many as are useful and fit.
      raster, band: Tiles are visited in bands that are `band` clusters across, along the result's axis `raster`.
    """

    tile_m: int = 128
    tile_n: int = 128
    schedule: Schedule = "cooperative"
    warp_m: int | None = None
    warp_n: int | None = None
    cluster_m: int = 1
    cluster_n: int = 1
    cluster_k: int = 1
    crews: int = 1
    split_k: int = 1
    stream_k: bool = False
    stages: int | None = None
    raster: Literal["m", "n"] = "m"
    band: int = 8

    def __post_init__(self) -> None:
        for field, value in vars(self).items():
            if isinstance(value, Integral) and not isinstance(value, bool):  # NumPy's too
                object.__setattr__(self, field, int(value))
        for field, tile in (("warp_m", self.tile_m), ("warp_n", self.tile_n)):
            if self.schedule == "multistage" and getattr(self, field) is None and isinstance(tile, int):
                object.__setattr__(self, field, min(tile, 64))
        limits.check(self)

    @property
    def family(self) -> Literal["hopper", "warp"]:
        return "warp" if self.schedule in ("multistage", "gemv") else "hopper"

    @property
    def divides_k(self) -> bool:
        """Whether a result's terms are summed in several parts."""
        return self.cluster_k > 1 or self.crews > 1 or self.split_k > 1 or self.stream_k

    @property
    def name(self) -> str:
        parts = (
            f"{self.family}_{self.schedule}_{self.tile_m}x{self.tile_n}",
            self.family == "hopper" and f"c{self.cluster_m}x{self.cluster_n}",
            self.warp_m and f"w{self.warp_m}x{self.warp_n}",
            self.cluster_k > 1 and f"k{self.cluster_k}",
            self.crews > 1 and f"crews{self.crews}",
            self.split_k > 1 and f"split{self.split_k}",
            self.stream_k and "stream",
            self.stages and f"s{self.stages}",
            f"{self.raster}{self.band}",
        )
        return "_".join(part for part in parts if isinstance(part, str))

    def __str__(self) -> str:
        return self.name

    @classmethod
    def parse(cls, name: str) -> "Config":
        """The config of that name."""
        match = _NAME.fullmatch(name) if isinstance(name, str) else None
        if match:
            given = {key: text for key, text in match.groupdict().items() if text}
            fields: dict[str, Any] = {key: int(text) if text.isdigit() else text for key, text in given.items()}
            fields["stream_k"] = "stream_k" in given
            config = cls(**fields)
            if name.startswith(config.family):
                return config
        raise ValueError(f"config={name!r} is not a config's name, such as {cls().name!r}")
