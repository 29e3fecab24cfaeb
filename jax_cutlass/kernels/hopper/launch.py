"""The recipe that launches a Hopper kernel. Its arguments are in the order that source.py declares them."""

import struct
from dataclasses import replace

from jax_cutlass.epilogue.codegen import generate
from jax_cutlass.kernels.hopper.kernel import Kernel
from jax_cutlass.kernels.hopper.ports import Port
from jax_cutlass.plan.config import TILE_K
from jax_cutlass.plan.layout import OUTER, PAIR, TMA_ALIGNMENT, Layout, Placement
from jax_cutlass.runtime.recipe import Argument, Pointer, Recipe, TensorMap


def recipe(kernel: Kernel) -> Recipe:
    config, problem = kernel.config, kernel.problem
    arguments: list[Argument] = [_extents(kernel), *_operand_maps(kernel), generate(kernel.graph).constants]
    for port in kernel.ports:
        arguments += _port_arguments(kernel, port)

    persistent = config.split_k == 1
    clusters = problem.tiles(config)
    if persistent:
        clusters = min(clusters, max(1, kernel.gpu.multiprocessors // config.cluster))
    return Recipe(
        blocks=clusters * config.cluster,
        threads=config.threads,
        cluster=config.cluster,
        shared_bytes=kernel.resources.shared_bytes,
        persistent=persistent,
        overlaps=True,
        arguments=tuple(arguments),
    )


def _extents(kernel: Kernel) -> bytes:
    """Extents in scheduler.cuh."""
    config, problem = kernel.config, kernel.problem
    batch = [kernel.layout.extent(role) for role in OUTER]
    batch[0] //= problem.k_repeats
    rows, columns = problem.tile_grid(config)
    band = min(config.band, rows if config.raster == "m" else columns)
    grid = (rows, columns, problem.tiles(config), band, config.raster == "m")
    return struct.pack("<12i", problem.m, kernel.layout.extent("n"), problem.k, problem.k_repeats, *batch, *grid)


def _operand_maps(kernel: Kernel) -> list[TensorMap]:
    """A's map, and one for each part of B."""
    config, problem, layout = kernel.config, kernel.problem, kernel.layout
    operands = list(enumerate(kernel.operands))
    a, *bs = operands[::-1] if layout.swapped else operands
    maps = [_operand_map(layout, *a, "m", problem.k_major_a, config.tile_m, sharers=config.cluster_n)]
    if kernel.interleaved:
        return [
            *maps,
            _operand_map(layout.interleaved(), *bs[0], "n", problem.k_major_b, config.tile_n, config.cluster_m),
        ]
    width = config.tile_n // problem.demands.sides
    maps += [_operand_map(layout, *b, "n", problem.k_major_b, width, sharers=config.cluster_m) for b in bs]
    if pitch := bs[0][1].stride(PAIR):
        maps.append(replace(maps[-1], offset=pitch * bs[0][1].item_size))
    return maps


def _operand_map(
    layout: Layout, buffer: int, placement: Placement, free: str, k_major: bool, extent: int, sharers: int
) -> TensorMap:
    """The boxes of Operand in operand.cuh."""
    if k_major:
        return _map(layout, buffer, placement, ("k", free), (TILE_K, extent // sharers))
    return _map(layout, buffer, placement, (free, "k"), (32 if extent % 64 else 64, TILE_K // sharers))


def _port_arguments(kernel: Kernel, port: Port) -> list[Argument]:
    buffer, placement = len(kernel.operands) + port.buffer, port.placement
    if port.mapped:
        box = (kernel.resources.box_n, 16)
        return [replace(_map(kernel.layout, buffer, placement, ("n", "m"), box), offset=port.offset)]
    strides = struct.pack("<5q", *(placement.stride(role) for role in ("m", "n", *OUTER)))
    return [Pointer(buffer, placement.size_bytes - port.offset, placement.item_size, port.offset), strides]


def _map(layout: Layout, buffer: int, placement: Placement, roles: tuple[str, str], box: tuple[int, int]) -> TensorMap:
    outer = OUTER if layout.batched else ()
    extents = tuple(map(layout.extent, roles + outer))
    # A stride of 0 broadcasts. That of an axis with one entry is never used, but must look aligned.
    pitches = (
        placement.stride(role) * placement.item_size if extent > 1 else TMA_ALIGNMENT
        for role, extent in zip(roles[1:] + outer, extents[1:])
    )
    strides = (placement.item_size, *pitches)
    return TensorMap(buffer, extents, strides, box + (1,) * len(outer), swizzle=box[0] * placement.item_size)
