"""Describes what a config takes of a GPU for one problem, or why it cannot run there."""

import functools
from dataclasses import dataclass

from jax_cutlass.plan.arch import Architecture, Gpu
from jax_cutlass.plan.config import Config
from jax_cutlass.plan.family import family_of
from jax_cutlass.plan.geometry import Geometry
from jax_cutlass.plan.maths import Math
from jax_cutlass.plan.problem import Demands

# The share of an H100's multiprocessors that clusters of each size can fill.
_FILL = {1: 1.0, 2: 1.0, 3: 117 / 132, 4: 120 / 132, 5: 110 / 132, 6: 102 / 132, 7: 105 / 132, 8: 120 / 132}


@dataclass(frozen=True)
class Staging:
    """How a warp-specialised block uses the shared memory beside its pipeline's stages.

    Each field becomes a constant of the kernel: `box_n` is kBoxN.
    """

    box_n: int  # How many columns the epilogue moves at a time.
    load_buffers: int
    load_buffer_bytes: int
    store_buffers: int
    store_buffer_bytes: int
    clears: bool  # Whether the accumulators are set to 0 first, which lends their registers to the epilogue.
    defer_stores: bool
    split_sum_bytes: int  # This is 0 if a cluster adds its split-K sums in its stages.
    sliced_k_bytes: int  # The sums of the K slices meet here.

    @property
    def staging_bytes(self) -> int:
        """The staging memory of each warp that multiplies."""
        used = self.load_buffers * self.load_buffer_bytes + self.store_buffers * self.store_buffer_bytes
        return max(used, 1024)  # C++ has no empty arrays.


@dataclass(frozen=True)
class Resources:
    """The pipeline depth, shared memory and registers that one block of a kernel takes."""

    shape: Geometry
    stages: int
    shared_bytes: int
    spare_registers: int  # This is an estimate. Below 0, expect spills.
    resident: int = 1  # How many blocks share a multiprocessor.
    staging: Staging | None = None  # Only warp-specialised kernels have it.
    skewed: bool = False  # Whether the stages have room to align the lines of B.

    def wave(self, gpu: Gpu) -> int:
        """Returns how many clusters run at once."""
        cluster = self.shape.cluster
        return max(1, int(gpu.multiprocessors * _FILL[cluster] + 0.5) // cluster) * self.resident


@functools.lru_cache(maxsize=16384)
def allocate(config: Config, math: Math, demands: Demands, architecture: Architecture) -> Resources | str:
    """Returns what the config takes of the GPU, or else a refusal that is worded to follow the config's name."""
    if (own := demands.policies) and config.family not in own.families:
        return f"does not run {own.work}: use one of the {' or '.join(own.families)} family"
    if own and own.refusal and (reason := own.refusal(config)):
        return reason
    return family_of(config).allocate(config, math, demands, architecture)
