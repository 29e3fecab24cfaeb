"""Defines the protocol of a back end, which each kernel family implements in its folder's backend.py."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, cast

import jax

from jax_cutlass.backends.kernel import Draft, Kernel
from jax_cutlass.plan import Architecture, Config, Demands, Math, Problem
from jax_cutlass.plan.family import FAMILIES, KernelFamily
from jax_cutlass.runtime.compiler import Source

if TYPE_CHECKING:
    from jax_cutlass.backends.templates import TemplateBackend


class Backend(KernelFamily):
    """Adds a catalog, planning, source and launch to the limits, names and resources that `KernelFamily` has."""

    uses_tma = False  # Whether the package's recipe describes the kernel's arrays by TMA's tensor maps.
    matches_cublas = False  # Whether its large products are known to be about as fast as those of cuBLAS.
    suits_gradients = False  # Whether a gradient product inherits the config that its forward product was given.

    def check_tools(self) -> None:
        """Raises a ToolchainError if the family needs a compiler beyond NVRTC, and that is missing."""

    def loads_library(self, demands: Demands) -> bool:
        """Returns whether the family may run such a problem from a library, which is loaded as the call is lowered."""
        return False

    def can_gather(self, config: Config, math: Math) -> bool:
        """Returns whether the kernel's threads can gather the lines of A from separate addresses."""
        return False

    @abstractmethod
    def catalog(self, architecture: Architecture, math: Math, demands: Demands) -> Iterable[Config]:
        """Returns the configs that `jax_cutlass.configs` may list. `allocate` can still refuse some."""

    @abstractmethod
    def neighbours(self, problem: Problem, config: Config) -> list[Config]:
        """Returns configs that differ from this one only in launch arguments, so that timing them compiles nothing."""

    @abstractmethod
    def plan(self, draft: Draft, config: Config) -> Kernel:
        """Places the arrays of a problem for this config. Raises a ValueError if the config cannot run it."""

    @abstractmethod
    def emit(self, kernel: Kernel) -> Source:
        """Returns the kernel's CUDA source, which holds no extents, so that shapes share what is compiled."""

    @abstractmethod
    def launch(
        self, kernel: Kernel, source: Source, arrays: Sequence[jax.Array], aliases: Mapping[int, int], steady: bool
    ) -> Sequence[jax.Array]:
        """Calls the kernel on arrays that have the shapes of their placements, and returns its results likewise."""

    def counts(self, kernel: Kernel) -> Iterable[tuple[str, int, int]]:
        """Returns the name, the value and the limit of each count that the kernel holds in 32 bits."""
        return ()

    def cycles(self, kernel: Kernel) -> float | None:
        """Returns the time of the kernel and of XLA's passes for it, if the cost model does not describe the family."""
        return None

    def with_waits(self, kernel: Kernel, cycles: float) -> float:
        """Returns the kernel's time for the estimate of gain, given one that leaves out its waits between tiles."""
        return cycles

    # What `explain` says of a kernel.

    @abstractmethod
    def copies(self, kernel: Kernel, types: Sequence[str]) -> Iterable[str]:
        """Returns a remark for each array that XLA copies, given the types of the call's operands and results."""

    def describe_shared_memory(self, kernel: Kernel) -> str:
        return f"{kernel.resources.shared_bytes // 1024} KiB of shared memory"

    def describe_precision(self, kernel: Kernel) -> str | None:
        """Returns how precisely the kernel multiplies and sums, if its dtype leaves a choice."""
        math = kernel.problem.math
        if math.dtype in ("float32", "complex64"):
            return "multiplies in TF32" if math.unit == "tf32" else "multiplies at full precision"
        if math.promotes:
            scaled = ", each times its blocks' scales" if kernel.scale_factors else ""
            return f"promotes short sums to float32{scaled}"
        return "accumulates fast, in about 14 bits" if math.unit == "fp8" else None

    def details(self, kernel: Kernel) -> Iterable[str]:
        """Returns the remarks that only this family's kernels need."""
        return ()


def backend_of(config: Config) -> Backend:
    return cast(Backend, FAMILIES[config.family])


def templates_of(config: Config) -> "TemplateBackend":
    """Returns the back end of a config that is known to be of the package's own families."""
    return cast("TemplateBackend", FAMILIES[config.family])
