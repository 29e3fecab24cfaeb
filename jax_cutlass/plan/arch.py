"""Describes GPUs for planning, with one row for each architecture that has kernels."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from jax_cutlass.plan import gpu_models

HOPPER = 90
_KIB = 1024
_FULL_RATE_DOUBLES = 2  # This is the ratio of float32 to float64 speed on a GPU that has all its float64 units.
RESERVED_BYTES = _KIB  # The driver takes this much shared memory for each block.


@dataclass(frozen=True, eq=False)
class Architecture:
    """The hardware limits and rates that planning assumes for one compute capability."""

    shared_bytes: int  # The most shared memory that one block can have.
    multiprocessors: int  # The count on a typical GPU, which is assumed where only the architecture is named.
    # The multiply-adds that one multiprocessor's warps do in a cycle, for each unit of plan/maths.py that it has.
    units: Mapping[str, int]
    memory_rate: float  # The bytes of device memory that each multiprocessor gets in a cycle.
    l2_mib: int  # The largest L2 cache of any of its GPUs.
    collectives: tuple[str, ...] = ("sm80",)  # The interfaces of CUTLASS that it runs, the newest first.
    families: tuple[str, ...] = ("warp",)  # The package's own families that it runs, the fastest first.
    overlaps: bool = False  # Whether a kernel can start while its predecessor runs.
    tall_doubles: bool = False  # Whether it has the float64 MMA of 16 rows.
    has_faster_units: bool = False  # Whether it has tensor-core instructions that only collective kernels use.

    @property
    def has_wgmma(self) -> bool:
        """Whether it has Hopper's warpgroup MMAs, and so runs the package's kernels that use them."""
        return "hopper" in self.families

    @property
    def microscales(self) -> bool:
        """Whether its tensor cores multiply NVFP4 and MXFP8."""
        return self.collectives[0] in ("sm100", "sm120")


def _units(half: int, double: int, simt: int, fp8: bool = True) -> dict[str, int]:
    units = {"half": half, "tf32": half // 2, "int8": half * 2, "double": double, "simt": simt}
    return units | {"fp8": half * 2} if fp8 else units


# Rates are the makers' peaks or estimates, except those of sm90, which are measured.
ARCHITECTURES = {
    80: Architecture(163 * _KIB, 108, _units(1024, 64, 64, fp8=False), 12, 40),
    86: Architecture(99 * _KIB, 84, _units(512, 2, 128, fp8=False), 5, 6),
    89: Architecture(99 * _KIB, 128, _units(512, 2, 128), 3, 96),
    90: Architecture(
        227 * _KIB,
        132,
        _units(1280, 128, 128),
        12.5,
        50,
        collectives=("sm90", "sm80"),
        families=("hopper", "warp"),
        overlaps=True,
        tall_doubles=True,
    ),
    100: Architecture(
        227 * _KIB, 148, _units(1024, 64, 128), 26, 126, ("sm100", "sm80"), overlaps=True, has_faster_units=True
    ),
    120: Architecture(99 * _KIB, 170, _units(512, 2, 128), 4, 128, collectives=("sm120", "sm80"), overlaps=True),
}
NAMES = ", ".join(f"sm{capability}" for capability in ARCHITECTURES)


@dataclass(frozen=True)
class Gpu:
    """A GPU that kernels are planned for: an attached one, or a typical one of a named architecture."""

    capability: int  # This is 90 for compute capability 9.0.
    multiprocessors: int
    model: str = ""  # The name in tuning files. A GPU of which only the architecture is known has none.
    double_ratio: int | None = None  # How many times faster float32 is than float64, if the driver has been asked.

    @classmethod
    def typical(cls, capability: int) -> "Gpu":
        return cls(capability, ARCHITECTURES[capability].multiprocessors if capability in ARCHITECTURES else 0)

    @property
    def slowdown_of_doubles(self) -> int:
        """Returns the ratio of float32 to float64 speed: the driver's, or the model's known one if that is larger."""
        return max(self.double_ratio or 0, gpu_models.double_ratio_of(self.model) or _FULL_RATE_DOUBLES)

    @property
    def architecture(self) -> Architecture:
        """Returns the row of its architecture, with this GPU's own rate for float64."""
        return _architecture(self.capability, self.slowdown_of_doubles)

    def room_for(self, cluster: int) -> int:
        """Returns how many multiprocessors clusters of so many blocks can use. Those lie in uneven groups."""
        return self.multiprocessors if cluster <= 2 else max(cluster, self.multiprocessors * 4 // 5)

    def __str__(self) -> str:
        count = f" with {self.multiprocessors} multiprocessors" if self.multiprocessors else ""
        return f"sm{self.capability}{count}"


@functools.cache
def _architecture(capability: int, double_ratio: int) -> Architecture:
    """Returns an architecture's row with the float64 rate that the ratio implies.

    Architectures compare by identity and are the keys of caches, so each is made once.
    """
    row = ARCHITECTURES[capability]
    rate = max(1, row.units["simt"] // double_ratio)
    # The ratio is that of plain multiply-adds. At the full rate, the row's tensor cores may be faster than those.
    if double_ratio <= _FULL_RATE_DOUBLES or rate >= row.units["double"]:
        return row
    return replace(row, units={**row.units, "double": rate})


def parse_capability(name: object, argument: str) -> int:
    """Returns 90 for "sm90", or for its other spellings "sm_90" and "sm_90a"."""
    match = re.fullmatch(r"sm_?([1-9][0-9]{1,2})a?", name.lower()) if isinstance(name, str) else None
    if not match:
        raise ValueError(f"{argument}={name!r} is not an architecture: use a name such as 'sm90'")
    return int(match[1])
