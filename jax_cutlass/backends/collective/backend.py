"""Assembles the back end of the collective family, whose kernels are CUTLASS's own device-level GEMMs."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import jax

from jax_cutlass.backends.backend import Backend
from jax_cutlass.backends.collective import call, catalog, limits, names, planning, resources, source
from jax_cutlass.backends.kernel import Kernel
from jax_cutlass.plan.arch import Architecture
from jax_cutlass.plan.config import Config
from jax_cutlass.plan.geometry import Geometry
from jax_cutlass.plan.maths import Math
from jax_cutlass.plan.problem import Demands, Problem
from jax_cutlass.plan.resources import Resources
from jax_cutlass.runtime import nvcc
from jax_cutlass.runtime.compiler import Source


class Collective(Backend):
    """The back end for CUTLASS's own kernels, which nvcc builds into libraries."""

    name = "collective"
    # A config of this family is also how users ask for a GPU's native instructions, so gradients keep it.
    reads_microscales = suits_gradients = True

    defaults = staticmethod(limits.defaults)
    check = staticmethod(limits.check)
    name_of = staticmethod(names.name_of)
    fields_of = staticmethod(names.fields_of)
    catalog = staticmethod(catalog.tiles)
    plan = staticmethod(planning.plan)

    def geometry(self, config: Config, halves: int) -> Geometry:
        return resources.shape(config)

    def allocate(self, config: Config, math: Math, demands: Demands, architecture: Architecture) -> Resources | str:
        stages = resources.stages(config, math, demands, architecture)
        return stages if isinstance(stages, str) else Resources(resources.shape(config), *stages, 0)

    def check_tools(self) -> None:
        nvcc.find()

    def neighbours(self, problem: Problem, config: Config) -> list[Config]:
        orders = () if config.collective == "sm80" else itertools.product(("m", "n"), (1, 4, 8))
        return [replace(config, raster=raster, band=band) for raster, band in orders]  # type: ignore[arg-type]

    def emit(self, kernel: Kernel) -> Source:
        return source.emit(kernel.summing or kernel)

    def launch(
        self, kernel: Kernel, source: Source, arrays: Sequence[jax.Array], aliases: Mapping[int, int], steady: bool
    ) -> Sequence[jax.Array]:
        return [call.launch(kernel, source, arrays, aliases, steady)]
