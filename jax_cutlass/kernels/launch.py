"""The recipe that launches a kernel. Its arguments are in the order that source.py declares them."""

import struct
from collections.abc import Iterator, Sequence

from jax_cutlass.epilogue.codegen import generate
from jax_cutlass.kernels.hopper import launch as hopper
from jax_cutlass.kernels.kernel import Kernel
from jax_cutlass.kernels.ports import Kind, Port
from jax_cutlass.kernels.source import FINISH
from jax_cutlass.kernels.warp import launch as warp
from jax_cutlass.plan.division import finish_teams, slices, slot_shape
from jax_cutlass.plan.layout import OUTER
from jax_cutlass.plan.problem import ceil_div
from jax_cutlass.runtime.recipe import Argument, Launch, Pointer, Recipe

_FAMILIES = {"hopper": hopper.grid, "warp": warp.grid}


def recipe(kernel: Kernel) -> Recipe:
    problem, division, shape = kernel.problem, kernel.division, kernel.resources.shape
    grid, extents, overlaps = (
        _FAMILIES[kernel.config.family](kernel),
        _extents(kernel),
        kernel.gpu.architecture.overlaps,
    )
    shared: list[Argument] = [generate(kernel.graph).constants]
    if kernel.workspace_bytes:
        buffer = len(kernel.operand_placements) + len(kernel.outputs)
        shared.insert(0, Pointer(buffer, kernel.workspace_bytes, alignment=16))
    elif kernel.finish_ports:
        shared.insert(0, bytes(8))
    launches = [
        Launch(
            blocks=grid.clusters * shape.cluster,
            threads=shape.threads,
            cluster=shape.cluster,
            shared_bytes=kernel.resources.shared_bytes,
            persistent=grid.persistent,
            overlaps=overlaps,
            arguments=(extents, *grid.arguments, *shared, *_port_arguments(kernel, kernel.ports)),
        )
    ]
    if division.spans:
        launches.append(
            Launch(
                blocks=division.split_tiles * slices(problem, kernel.config),
                threads=128 * finish_teams(problem, division),
                overlaps=overlaps,
                arguments=(extents, *shared, *_port_arguments(kernel, kernel.finish_ports)),
                suffix=FINISH,
            )
        )
    return Recipe(tuple(launches))


def _extents(kernel: Kernel) -> bytes:
    """Extents in scheduler.cuh."""
    config, problem, division = kernel.config, kernel.problem, kernel.division
    batch = [kernel.layout.extent(role) for role in OUTER]
    batch[0] //= problem.k_repeats
    rows, columns = problem.tile_grid(config)
    band = min(config.band, rows if config.raster == "m" else columns)
    # A block of a cluster that would have no step of its own multiplies zeros from beyond the end of K.
    per_repeat = max(ceil_div(problem.k, problem.math.tile_k), ceil_div(config.cluster_k, problem.k_repeats))
    steps = per_repeat * problem.k_repeats
    return struct.pack(
        "<23i",
        *(problem.m, kernel.layout.extent("n"), problem.k, problem.k_repeats, *batch),
        *(rows, columns, problem.tiles(config), band, config.raster == "m", *slot_shape(problem, config)),
        *(per_repeat, steps),
        *(division.whole_tiles, division.spans, division.span_tiles, division.span_parts, division.items),
        *divmod(division.span_tiles * steps, division.span_parts),
    )


def _port_arguments(kernel: Kernel, ports: Sequence[Port]) -> Iterator[Argument]:
    for port in ports:
        buffer, placement = len(kernel.operands) + port.buffer, port.placement
        if port.mapped:
            yield hopper.port_map(kernel, buffer, port)
        else:
            alignment = 16 if port.kind is Kind.VECTOR_OUTPUT else placement.item_size
            yield Pointer(buffer, placement.size_bytes - port.offset, alignment, port.offset)
            yield struct.pack("<5q", *(placement.stride(role) for role in ("m", "n", *OUTER)))
