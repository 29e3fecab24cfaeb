"""Defines `Config`, the description of a kernel that users can hold, print and pass back."""

from dataclasses import dataclass
from numbers import Integral
from typing import Literal, get_args

from jax_cutlass.plan.family import FAMILIES, family_of

Family = Literal["hopper", "warp", "direct", "collective"]
HopperSchedule = Literal["cooperative", "pingpong", "swapped"]
WarpSchedule = Literal["multistage", "gemv"]
DirectSchedule = Literal["sliding", "mma"]
# CUTLASS's own kernels, whose configs have the field `collective`, have these and some of the above.
CollectiveSchedule = Literal["warpspecialized", "cpasync", "cpasync_pingpong", "cpasync_cooperative", "1sm", "2sm"]
Schedule = Literal[HopperSchedule, WarpSchedule, DirectSchedule, CollectiveSchedule]
_WARP_SCHEDULES, _DIRECT_SCHEDULES = get_args(WarpSchedule), get_args(DirectSchedule)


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
    >>> Config(collective="sm100", schedule="2sm", tile_m=256, tile_n=256, cluster_m=2).name
    'cutlass3x_sm100_tensorop_gemm_256x256x64_2x1x1_0_align8_2sm_epi_tma'

    Attributes:
      tile_m, tile_n: The rows and columns of accumulators that one block works on at a time.
      schedule: Three are of the Hopper family. With "cooperative", up to three warpgroups share each tile. With
        "pingpong" two take tiles in turn, which hides the epilogue. "swapped" computes the transposed product, so
        that `tile_n` and `cluster_n` span the result's rows. Two are of the warp family, which runs on every
        architecture: "multistage", and "gemv" for up to four rows at a time. Two are of the direct family, for
        convolutions with narrow groups: "sliding", and "mma" for 16 images at a time on the tensor cores. One thread
        then has up to `tile_m` pixels of `tile_n` features.
      warp_m, warp_n: One warp's part of a multistage tile. None takes up to 64.
      cluster_m, cluster_n: How many Hopper blocks, along each axis, share their loads.
      cluster_k: How many blocks of a Hopper cluster share the sum over K, through their shared memory.
      crews: How many sets of warps share a block's sum over K, for quantized weights and a swapped tile of 16 rows.
      split_k: Into how many parts the sum over K is cut. A second kernel adds them, and runs the epilogue.
      stream_k: Whether the tiles of a last, partial wave are cut along K so that they fill the GPU.
      stages: The depth of the pipeline. None takes as many as are useful and fit.
      raster, band: Tiles are visited in bands that are `band` clusters across, along the result's axis `raster`.
      collective: Makes it one of CUTLASS's own kernels, which nvcc builds: "sm90", "sm100" or "sm120" for that
        collective builder, or "sm80" for CUTLASS 2's interface. docs/collective.md gives their schedules and limits.
      tile_k, alignment: Of a collective kernel, in items: the depth of a stage, and what the operands' lines start at
        a multiple of. None suits 16-bit operands, or on sm120 8-bit ones.
      epilogue_schedule: Of a collective builder: "tma" or "nosmem". None takes "tma" where the schedule does.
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
    collective: Literal["sm80", "sm90", "sm100", "sm120"] | None = None
    tile_k: int | None = None
    alignment: int | None = None
    epilogue_schedule: Literal["tma", "nosmem"] | None = None

    def __post_init__(self) -> None:
        for field, value in vars(self).items():
            if type(value) not in (int, bool, str) and isinstance(value, Integral):
                object.__setattr__(self, field, int(value))  # NumPy's integers become ints too.
        for field, value in family_of(self).defaults(self).items():
            if getattr(self, field) is None:
                object.__setattr__(self, field, value)
        family_of(self).check(self)

    @property
    def family(self) -> Family:
        if self.collective is not None:
            return "collective"
        if self.schedule in _DIRECT_SCHEDULES:
            return "direct"
        return "warp" if self.schedule in _WARP_SCHEDULES else "hopper"

    @property
    def divides_k(self) -> bool:
        """Whether a result's terms are summed in several parts."""
        return self.cluster_k > 1 or self.crews > 1 or self.split_k > 1 or self.stream_k

    @property
    def name(self) -> str:
        return family_of(self).name_of(self)

    def __str__(self) -> str:
        return self.name

    @classmethod
    def parse(cls, name: str) -> "Config":
        """Returns the config with that name.

        The name of a kernel of CUTLASS's profiler is accepted too. Its dtypes and layouts are dropped.
        """
        for family in FAMILIES.values() if isinstance(name, str) else ():
            if (fields := family.fields_of(name)) and family_of(config := cls(**fields)) is family:
                return config
        raise ValueError(f"config={name!r} is not a config's name, such as {cls().name!r}")
