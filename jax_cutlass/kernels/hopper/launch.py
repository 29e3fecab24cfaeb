"""The recipe that launches a Hopper kernel. Its arguments are in the order that source.py declares them."""

import struct

from jax_cutlass.epilogue.codegen import generate
from jax_cutlass.kernels.hopper.kernel import Kernel, Port
from jax_cutlass.plan.config import TILE_K
from jax_cutlass.plan.layout import OUTER, TMA_ALIGNMENT, Placement
from jax_cutlass.runtime.recipe import Argument, Pointer, Recipe, TensorMap


def recipe(kernel: Kernel) -> Recipe:
    """For a call whose buffers are the left operand, the right one, the graph's inputs and its outputs."""
    config, problem = kernel.config, kernel.problem
    operands = [(0, kernel.lhs), (1, kernel.rhs)]
    a, b = operands[::-1] if kernel.layout.swapped else operands
    arguments: list[Argument] = [
        _extents(kernel),
        _operand_map(kernel, *a, "m", problem.k_major_a, config.tile_m, sharers=config.cluster_n),
        _operand_map(kernel, *b, "n", problem.k_major_b, config.tile_n, sharers=config.cluster_m),
        generate(kernel.graph).constants,
    ]
    for buffer, port in enumerate(kernel.inputs + kernel.outputs, start=len(operands)):
        arguments += _port_arguments(kernel, buffer, port)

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
    return struct.pack("<12i", problem.m, problem.n, problem.k, problem.k_repeats, *batch, *grid)


def _operand_map(
    kernel: Kernel, buffer: int, placement: Placement, free: str, k_major: bool, extent: int, sharers: int
) -> TensorMap:
    """The boxes of Operand in operand.cuh."""
    if k_major:
        return _map(kernel, buffer, placement, ("k", free), (TILE_K, extent // sharers))
    return _map(kernel, buffer, placement, (free, "k"), (32 if extent % 64 else 64, TILE_K // sharers))


def _port_arguments(kernel: Kernel, buffer: int, port: Port) -> list[Argument]:
    placement = port.placement
    if port.mapped:
        return [_map(kernel, buffer, placement, ("n", "m"), (kernel.resources.slice_n, 16))]
    strides = struct.pack("<5q", *(placement.stride(role) for role in ("m", "n", *OUTER)))
    return [Pointer(buffer, placement.size_bytes, placement.item_size), strides]


def _map(kernel: Kernel, buffer: int, placement: Placement, roles: tuple[str, str], box: tuple[int, int]) -> TensorMap:
    outer = OUTER if kernel.layout.batched else ()
    extents = tuple(map(kernel.layout.extent, roles + outer))
    # A stride of 0 broadcasts. That of an axis with one entry is never used, but must look aligned.
    pitches = (
        placement.stride(role) * placement.item_size if extent > 1 else TMA_ALIGNMENT
        for role, extent in zip(roles[1:] + outer, extents[1:])
    )
    strides = (placement.item_size, *pitches)
    return TensorMap(buffer, extents, strides, box + (1,) * len(outer), swizzle=box[0] * placement.item_size)
