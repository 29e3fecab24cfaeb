"""Holds what the package's own families share: NVRTC builds their templates, and the launcher runs a recipe."""

import contextlib
import functools
import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import jax
import jax.numpy as jnp

from jax_cutlass.backends import launch, source
from jax_cutlass.backends.backend import Backend
from jax_cutlass.backends.instance import Binding, Instance
from jax_cutlass.backends.kernel import Draft, Kernel
from jax_cutlass.backends.ports import Parts, Port, connect
from jax_cutlass.plan import Architecture, Config, Demands, Geometry, Gpu, Math, Problem, Resources
from jax_cutlass.plan.family import FAMILIES
from jax_cutlass.plan.limits import MAX_BLOCKS
from jax_cutlass.plan.resources import allocate
from jax_cutlass.plan.split_k import plan_split, slices
from jax_cutlass.runtime import ffi
from jax_cutlass.runtime.compiler import Source
from jax_cutlass.runtime.recipe import TensorMap

_NAME = re.compile(
    r"(?P<schedule>[a-z]+)_(?P<tile_m>\d+)x(?P<tile_n>\d+)"
    r"(?:_c(?P<cluster_m>\d+)x(?P<cluster_n>\d+))?(?:_w(?P<warp_m>\d+)x(?P<warp_n>\d+))?(?:_k(?P<cluster_k>\d+))?"
    r"(?:_crews(?P<crews>\d+))?"
    r"(?:_split(?P<split_k>\d+))?(?P<stream_k>_stream)?(?:_s(?P<stages>\d+))?_(?P<raster>[mn])(?P<band>\d+)"
)
_SPLITS: tuple[dict[str, Any], ...] = ({}, {"cluster_k": 2}, {"cluster_k": 4}, {"split_k": 4}, {"stream_k": True})


class TemplateBackend(Backend):
    """A family whose kernels are this package's templates. The heuristic chooses among these families."""

    arch_suffix = ""  # This is "a" if the kernels use instructions that only one architecture has.
    has_clusters = False  # Whether a config's name states its cluster.

    emit = staticmethod(source.emit)

    @abstractmethod
    def tile_fields(self, architecture: Architecture, math: Math) -> Iterator[dict[str, Any]]:
        """Yields the fields of a config for each tile, cluster and count of stages that is offered."""

    @abstractmethod
    def sensible(self, problem: Problem, tile: Config) -> list[Config]:
        """Returns the forms of an offered tile whose cost is worth estimating for the problem, if any are."""

    @abstractmethod
    def splits(self, problem: Problem, tile: Config, resources: Resources, gpu: Gpu) -> Iterator[Config]:
        """Yields the tile with each way to divide K that would give idle multiprocessors work."""

    @abstractmethod
    def cost_model(self, problem: Problem) -> tuple[Callable[..., tuple[float, float]], str]:
        """Returns the `bounds` function that estimates the problem's kernels, and the name of its set of rates."""

    def refine(self, resources: Resources, problem: Problem, config: Config, architecture: Architecture) -> Resources:
        """Adjusts the result of `allocate` to the layout and the alignment of a problem's operands."""
        return resources

    def runs_any_rows(self, problem: Problem) -> bool:
        """Returns whether the family runs the problem whatever its count of rows, as batch invariance needs."""
        return True

    @abstractmethod
    def sums_in_order(self, config: Config, demands: Demands) -> bool:
        """Returns whether the config adds a row's terms as the family's other tiles do, if it does not divide K."""

    @abstractmethod
    def instance(self, kernel: Kernel) -> Instance:
        """Returns the family's part of the source: its template and constants."""

    @abstractmethod
    def operands(self, kernel: Kernel) -> Binding:
        """Returns the kernel's parameters for A, B and their scale factors."""

    def grid(self, kernel: Kernel) -> tuple[int, bool]:
        """Returns the count of clusters to launch, and whether they are persistent."""
        return kernel.split.items, False

    def parts(self, config: Config, shape: Geometry, halves: int) -> Parts:
        """Returns how much of a tile one partial result of a reduction in the epilogue covers."""
        return Parts(min(16, shape.rows))

    def port_map(self, kernel: Kernel, buffer: int, port: Port) -> TensorMap:
        """Returns the tensor map of an epilogue's load or store. Only a family that `uses_tma` is asked."""
        raise NotImplementedError

    def name_of(self, config: Config) -> str:
        parts = (
            f"{self.name}_{config.schedule}_{config.tile_m}x{config.tile_n}",
            self.has_clusters and f"c{config.cluster_m}x{config.cluster_n}",
            config.warp_m and f"w{config.warp_m}x{config.warp_n}",
            config.cluster_k > 1 and f"k{config.cluster_k}",
            config.crews > 1 and f"crews{config.crews}",
            config.split_k > 1 and f"split{config.split_k}",
            config.stream_k and "stream",
            config.stages and f"s{config.stages}",
            f"{config.raster}{config.band}",
        )
        return "_".join(part for part in parts if isinstance(part, str))

    def fields_of(self, name: str) -> dict[str, Any] | None:
        family, _, rest = name.partition("_")
        if family != self.name or not (match := _NAME.fullmatch(rest)):
            return None
        given = {key: int(text) if text.isdigit() else text for key, text in match.groupdict().items() if text}
        return given | {"stream_k": "stream_k" in given}

    def catalog(self, architecture: Architecture, math: Math, demands: Demands) -> Iterable[Config]:
        return _legal(vars(tile) | split for tile in tiles(self, architecture, math) for split in _SPLITS)

    def neighbours(self, problem: Problem, config: Config) -> list[Config]:
        rows, columns = problem.typical.tile_grid(config)
        found = []
        if rows > 1 and columns > 1:
            found += [replace(config, raster="m", band=min(band, rows)) for band in (1, 2, 4, 8, 16, 32)]
            found += [replace(config, raster="n", band=band) for band in (4, 8, 16) if band < columns]
        if config.split_k > 1:
            counts = (config.split_k * 3 // 4, config.split_k * 3 // 2, config.split_k * 2)
            found += [replace(config, split_k=count) for count in counts if 1 < count <= min(problem.steps, 1024)]
        return list(dict.fromkeys(found))

    def plan(self, draft: Draft, config: Config) -> Kernel:
        gpu, layout, graph = draft.gpu, draft.layout, draft.graph
        resources = allocate(config, draft.posed.math, draft.posed.demands, gpu.architecture)
        if isinstance(resources, str):
            raise ValueError(f"config={config.name!r} {resources}")
        problem, first, second = draft.place_operands(*draft.posed.needs(config))
        resources = self.refine(resources, problem, config, gpu.architecture)
        operands = (second, first) if layout.swapped else (first, second)
        parts = self.parts(config, resources.shape, graph.accumulators)
        buffers, ports = connect(graph, layout, parts, tma=self.uses_tma)
        kernel = Kernel(
            **vars(draft),
            config=config,
            problem=problem,
            resources=resources,
            split=plan_split(problem, config, resources.wave(gpu)),
            operands=(*operands, second) if draft.fused.two_weights else operands,
            inputs=buffers[: len(graph.inputs)],
            outputs=buffers[len(graph.inputs) :],
            ports=ports if config.split_k == 1 else (),
            finish_ports=connect(graph, layout, parts, tma=False)[1] if config.split_k > 1 or config.stream_k else (),
            parts=parts,
        )
        return draft.fused.variant.complete(kernel)

    def launch(
        self, kernel: Kernel, source: Source, arrays: Sequence[jax.Array], aliases: Mapping[int, int], steady: bool
    ) -> Sequence[jax.Array]:
        shapes = [jax.ShapeDtypeStruct(each.placement.shape, jnp.dtype(each.dtype)) for each in kernel.outputs]
        if size := kernel.workspace_bytes:
            shapes.append(jax.ShapeDtypeStruct((size,), jnp.uint8))
        return ffi.launch(source, launch.recipe(kernel), arrays, shapes, aliases, steady)

    def counts(self, kernel: Kernel) -> Iterator[tuple[str, int, int]]:
        yield "tiles and parts of tiles", kernel.split.items * kernel.resources.shape.cluster, MAX_BLOCKS
        yield "slices of partial sums", kernel.split.split_tiles * slices(kernel.problem, kernel.config), MAX_BLOCKS

    def copies(self, kernel: Kernel, types: Sequence[str]) -> Iterator[str]:
        names = ["the left operand", *["the right operand"] * (len(kernel.operands) - 1)]
        scale_factors = dict(enumerate(kernel.scale_factors, len(names) + len(kernel.inputs)))
        names += ["an input"] * (len(kernel.operand_placements) - len(names)) + ["a result"] * len(kernel.outputs)
        placements = [*kernel.operand_placements, *(buffer.placement for buffer in kernel.outputs)]
        for index, (name, given, placement) in enumerate(zip(names, types, placements, strict=True)):
            shape = list(placement.shape)
            if stored := scale_factors.get(index):
                if placement.copied or stored.dtype != stored.factors.dtype:
                    factors = f"the table of {stored.factors.name.replace('_', ' ')} {given}"
                    yield f"{factors} is written as {stored.dtype}{shape}, which is how the kernel reads it"
            elif placement.copied:
                how, why = kernel.fused.variant.why_copied(kernel, index, placement)
                yield f"{name} {given} is {how} to {shape} ({placement.size_bytes} bytes), since {why}"


def backends_on(architecture: Architecture) -> list[TemplateBackend]:
    """Returns the package's own families that the architecture runs, the fastest first."""
    return [cast(TemplateBackend, FAMILIES[name]) for name in architecture.families]


@functools.cache
def tiles(backend: TemplateBackend, architecture: Architecture, math: Math) -> tuple[Config, ...]:
    """Returns the family's offered tiles. Of these only crews divide K, and some may not suit an epilogue."""
    return tuple(_legal(backend.tile_fields(architecture, math)))


def _legal(fields: Iterable[dict[str, Any]]) -> Iterator[Config]:
    for each in fields:
        with contextlib.suppress(ValueError):
            yield Config(**each)
