"""Assembles the back end of the direct family, which runs only convolutions."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import jax

from jax_cutlass.backends import cost as passes
from jax_cutlass.backends.backend import Backend
from jax_cutlass.backends.kernel import Draft, Kernel
from jax_cutlass.backends.ports import Buffer
from jax_cutlass.plan import Architecture, Config, Demands, Geometry, Math, Resources, Split, ceil_div
from jax_cutlass.plan import Problem as Posed
from jax_cutlass.plan.limits import MAX_BLOCKS, require_all
from jax_cutlass.plan.resources import allocate
from jax_cutlass.primitives import versus_xla
from jax_cutlass.runtime import ffi
from jax_cutlass.runtime.compiler import Source
from jax_cutlass.variants.conv.direct import cost
from jax_cutlass.variants.conv.direct.kernel import MERGING_BYTES, DirectKernel
from jax_cutlass.variants.conv.direct.placing import Placer, axes_of
from jax_cutlass.variants.conv.direct.problem import DTYPES, Oriented, Problem
from jax_cutlass.variants.conv.direct.tiling import suits
from jax_cutlass.variants.conv.windows import IMAGE

_NAME = re.compile(r"direct_(sliding|mma)_(\d+)x(\d+)_s(\d+)")
_FIELDS = {"tile_m": range(1, 17), "tile_n": (1, 2, 4, 8), "stages": range(1, 17), "raster": ("m",), "band": (8,)}


class Direct(Backend):
    """The back end for convolutions whose groups have too few channels to fill a tile of an implicit GEMM."""

    name = "direct"

    def defaults(self, config: Config) -> dict[str, Any]:
        return {"stages": 1}

    def check(self, config: Config) -> None:
        require_all(config, _FIELDS, f" with schedule={config.schedule!r}")  # type: ignore[arg-type]

    def name_of(self, config: Config) -> str:
        return f"direct_{config.schedule}_{config.tile_m}x{config.tile_n}_s{config.stages}"

    def fields_of(self, name: str) -> dict[str, Any] | None:
        match = _NAME.fullmatch(name)
        return match and dict(zip(("tile_m", "tile_n", "stages"), map(int, match.groups()[1:])), schedule=match[1])

    def geometry(self, config: Config, halves: int) -> Geometry:
        return _geometry(config, 128)  # The problem decides the real size of a block.

    def allocate(self, config: Config, math: Math, demands: Demands, architecture: Architecture) -> Resources | str:
        if not demands.im2col or demands.segments:
            return "runs only convolutions, and no work along rows: use one of the hopper or warp family"
        if math.dtype not in DTYPES:
            return f"does not multiply {math.dtype}: use one of the hopper or warp family, or {', '.join(DTYPES)}"
        if config.schedule == "mma" and math.item_size != 2:
            return f"does not multiply {math.dtype}: use schedule='sliding', or 16-bit operands"
        return Resources(self.geometry(config, 1), config.stages or 1, 0, 0)

    def catalog(self, architecture: Architecture, math: Math, demands: Demands) -> Iterable[Config]:
        return cost.catalog()

    def neighbours(self, problem: Posed, config: Config) -> list[Config]:
        return []

    def plan(self, draft: Draft, config: Config) -> Kernel:
        fused, gpu, graph = draft.fused, draft.gpu, draft.graph
        if isinstance(refusal := allocate(config, fused.math, draft.posed.demands, gpu.architecture), str):
            raise ValueError(f"config={config.name!r} {refusal}")
        oriented = Oriented.of(draft)
        if not (reason := oriented.why_unfused(graph)):
            return _planned(draft, config, oriented)
        kernel = _planned(replace(draft, fused=replace(fused, graph=graph.bare())), config, oriented)
        has_work = any(x.reduction for x in graph.outputs) or draft.posed.demands.work
        return replace(kernel, fused=fused, outputs=(), summing=kernel, unfused=reason if has_work else None)

    def emit(self, kernel: Kernel) -> Source:
        return _own(kernel).source()

    def launch(
        self, kernel: Kernel, source: Source, arrays: Sequence[jax.Array], aliases: Mapping[int, int], steady: bool
    ) -> Sequence[jax.Array]:
        own = _own(kernel)
        return own.finished(ffi.launch(source, own.recipe(), arrays, own.results(), aliases, steady))

    def counts(self, kernel: Kernel) -> Iterator[tuple[str, int, int]]:
        grid = _own(kernel).grid
        yield "blocks", grid.blocks, MAX_BLOCKS
        yield "strips of pixels", grid.items + grid.parts * grid.block.slots, MAX_BLOCKS

    def cycles(self, kernel: Kernel) -> float:
        own = _own(kernel)
        placements = (*own.operand_placements, *(each.placement for each in own.outputs))
        sizes = [float(each.size_bytes) for each in placements if each.copied]
        if kernel.summing and not own.grid.tile.problem.is_wgrad:
            sizes.append((own.outputs[0].placement.size_bytes + sum(versus_xla.epilogue_bytes(kernel))) / 2)
        return own.grid.cycles + sum(passes.copying(size, kernel.gpu) for size in sizes)

    def copies(self, kernel: Kernel, types: Sequence[str]) -> Iterator[str]:
        own = _own(kernel)
        names = ["the left operand", "the right operand", *["an input"] * (len(own.operand_placements) - 2)]
        given = [*types[: len(names)], *types[2 + len(kernel.graph.inputs) + len(own.others) :]]
        names += ["a result"] * len(own.outputs)
        for name, described, each in zip(names, given, (*own.operand_placements, *(x.placement for x in own.outputs))):
            if each.copied:
                copy = f"{list(each.shape)} ({each.size_bytes} bytes)"
                yield f"{name} {described} is rearranged to {copy}, since a direct kernel has all channels last"

    def describe_precision(self, kernel: Kernel) -> str | None:
        return "multiplies at full precision" if kernel.problem.math.dtype == "float32" else None

    def details(self, kernel: Kernel) -> Iterator[str]:
        yield _own(kernel).describe()


def _own(kernel: Kernel) -> DirectKernel:
    """Returns the kernel that is launched."""
    return cast(DirectKernel, kernel.summing or kernel)


def _geometry(config: Config, threads: int) -> Geometry:
    return Geometry(config.tile_m, config.tile_n, ceil_div(threads, 32), 1, 1, config.tile_n, threads)


def _planned(draft: Draft, config: Config, oriented: Oriented) -> DirectKernel:
    fused, graph, parts = draft.fused, draft.graph, oriented.convolution.parts
    problem = Problem.of(oriented, draft)
    if not suits(problem, config):
        raise ValueError(
            f"config={config.name!r} needs groups whose channels and features are multiples of 8, and these have "
            f"{problem.channels} and {problem.features}: use schedule='sliding'"
        )
    grid = cost.grid_of(problem, config, draft.gpu)
    place, threads = Placer(oriented, axes_of(grid.tile), draft.layout.sizes).place, grid.block.threads
    shared_bytes = threads * MERGING_BYTES if problem.is_wgrad or problem.reduces else 0
    return DirectKernel(
        **vars(draft),
        config=config,
        problem=draft.posed,
        resources=Resources(
            _geometry(config, threads), grid.tile.stages, shared_bytes, grid.spare_registers, grid.resident
        ),
        split=Split(grid.blocks),
        operands=tuple(place(part, labels, fused.math.dtype) for part, labels in zip(parts, (fused.lhs, fused.rhs))),
        inputs=tuple(Buffer(x.dtype, place(parts[2], x.labels, x.dtype)) for x in graph.inputs),
        outputs=tuple(Buffer(x.dtype, place(parts[2], x.labels, x.dtype)) for x in graph.outputs),
        grid=grid,
        image=parts.index(IMAGE),
    )
