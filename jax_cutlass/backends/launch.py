"""Builds the recipe that launches a kernel. Its arguments are in the order that source.py declares them."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, cast

from jax_cutlass.backends.kernel import Kernel
from jax_cutlass.backends.ports import SCATTERED, Kind, Port
from jax_cutlass.backends.source import FINISH
from jax_cutlass.backends.structs import EXTENTS, STRIDES, pack
from jax_cutlass.backends.variant import Arguments
from jax_cutlass.epilogue.codegen import generate
from jax_cutlass.plan.family import family_of
from jax_cutlass.plan.layout import OUTER
from jax_cutlass.plan.problem import ceil_div
from jax_cutlass.plan.split_k import finish_teams, slices, slot_shape
from jax_cutlass.runtime.recipe import Argument, Launch, Pointer, Recipe

if TYPE_CHECKING:
    from jax_cutlass.backends.templates import TemplateBackend


def templates_of(kernel: Kernel) -> "TemplateBackend":
    return cast("TemplateBackend", family_of(kernel.config))


def recipe(kernel: Kernel) -> Recipe:
    """Returns the launches of one call: any of the variant's, the main kernel, and any reduction of partial sums."""
    problem, split, shape = kernel.problem, kernel.split, kernel.resources.shape
    grid, extents, overlaps = templates_of(kernel).grid(kernel), _extents(kernel), kernel.gpu.architecture.overlaps
    dense = Arguments(extents, grid.arguments, list(port_arguments(kernel, kernel.ports)))
    _, operands, ports, before = kernel.fused.variant.arguments(kernel, dense)
    shared: list[Argument] = [generate(kernel.graph).constants]
    launches = list(before)
    if kernel.finish_ports:
        shared.insert(0, workspace(kernel) if kernel.workspace_bytes else bytes(8))
    launches.append(
        Launch(
            blocks=grid.clusters * shape.cluster,
            threads=shape.threads,
            cluster=shape.cluster,
            shared_bytes=kernel.resources.shared_bytes,
            persistent=grid.persistent,
            overlaps=overlaps,
            arguments=(extents, *operands, *shared, *ports),
        )
    )
    if split.spans:
        launches.append(
            Launch(
                blocks=split.split_tiles * slices(problem, kernel.config),
                threads=128 * finish_teams(problem, split),
                overlaps=overlaps,
                arguments=(extents, *shared, *port_arguments(kernel, kernel.finish_ports)),
                suffix=FINISH,
            )
        )
    return Recipe(tuple(launches))


def workspace(kernel: Kernel) -> Pointer:
    return Pointer(len(kernel.operand_placements) + len(kernel.outputs), kernel.workspace_bytes, alignment=16)


def _extents(kernel: Kernel) -> bytes:
    config, problem, split = kernel.config, kernel.problem, kernel.split
    batch = [kernel.layout.extent(role) for role in OUTER]
    batch[0] = kernel.layout.phases if kernel.layout.sums_outer else batch[0]
    rows, columns = problem.tile_grid(config)
    band = min(config.band, rows if config.raster == "m" else columns)
    # A block of a cluster that would have no step of its own multiplies zeros from beyond the end of K.
    per_repeat = max(ceil_div(problem.k, problem.math.tile_k), ceil_div(config.cluster_k, problem.k_repeats))
    steps = per_repeat * problem.k_repeats
    height, width = slot_shape(problem, config)
    part_steps, longer_parts = divmod(split.span_tiles * steps, split.span_parts)
    return pack(
        EXTENTS,
        **dict(m=problem.m, n=kernel.layout.extent("n"), k=problem.k, k_repeats=problem.k_repeats, batch=batch),
        **dict(tile_rows=rows, tile_columns=columns, tiles=problem.tiles(config), tile_height=height, tile_width=width),
        **dict(band=band, bands_of_rows=config.raster == "m", steps_per_repeat=per_repeat, steps=steps),
        **dict(vars(split), items=split.items, part_steps=part_steps, longer_parts=longer_parts),
    )


def port_arguments(kernel: Kernel, ports: Sequence[Port]) -> Iterator[Argument]:
    """Yields the kernel arguments for the epilogue's loads and stores."""
    for port in ports:
        is_input, placement = port.buffer < len(kernel.inputs), port.placement
        buffer = port.buffer + (
            len(kernel.operands) if is_input else len(kernel.operand_placements) - len(kernel.inputs)
        )
        if port.addressed:
            in_vectors = port.kind in (Kind.VECTOR_OUTPUT, Kind.CLIPPED_OUTPUT, Kind.SCATTERED_VECTORS)
            alignment = 16 if in_vectors else placement.item_size
            yield Pointer(buffer, placement.size_bytes - port.offset, alignment, port.offset)
            row, column, *outer = map(placement.stride, ("m", "n", *OUTER))
            yield pack(STRIDES, row=row, column=column, outer=outer)
        if port.kind in SCATTERED:
            yield kernel.fused.variant.scatter(kernel)
        if port.mapped:
            yield templates_of(kernel).port_map(kernel, buffer, port)
