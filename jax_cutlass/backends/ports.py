"""Decides how each array of an epilogue lies in memory, and which load or store (port) moves it."""

import enum
from dataclasses import dataclass, replace

import jax.numpy as jnp

from jax_cutlass.epilogue.codegen import member
from jax_cutlass.epilogue.graph import Graph, Output
from jax_cutlass.epilogue.operations import VALUE_TYPES
from jax_cutlass.plan.layout import PAIR, PARTS, TMA_ALIGNMENT, Array, Layout, Placement
from jax_cutlass.plan.problem import ceil_div

_MAX_STAGING_BYTES = 16 * 1024  # This much for each warp leaves a tile of 128 by 128 three stages.


class Kind(enum.Enum):
    """The port templates of inputs.cuh, outputs.cuh, reductions.cuh, scattered.cuh and hopper/mapped.cuh."""

    SCALAR = "ScalarInput"
    ROW_VECTOR = "RowVectorInput"
    COLUMN_VECTOR = "ColumnVectorInput"
    MAPPED_INPUT = "MappedInput"
    DIRECT_INPUT = "DirectInput"
    MAPPED_OUTPUT = "MappedOutput"
    CLIPPED_OUTPUT = "ClippedOutput"
    VECTOR_OUTPUT = "VectorOutput"
    WIDE_OUTPUT = "WideOutput"
    DIRECT_OUTPUT = "DirectOutput"
    REDUCTION = "Reduction"
    SCATTERED_INPUT = "ScatteredInput"
    SCATTERED_VECTORS = "ScatteredVectors"
    SCATTERED_ITEMS = "ScatteredItems"


# These stores pass through shared memory.
STORES = (Kind.MAPPED_OUTPUT, Kind.CLIPPED_OUTPUT, Kind.VECTOR_OUTPUT, Kind.DIRECT_OUTPUT, Kind.SCATTERED_VECTORS)
SCATTERED = (Kind.SCATTERED_INPUT, Kind.SCATTERED_VECTORS, Kind.SCATTERED_ITEMS)


@dataclass(frozen=True)
class Parts:
    """The area that one partial result of a reduction covers: a subtile, or else all that a warp has of a tile."""

    rows: int = 16  # If it is not `sliced`, these are the rows that the four warps of a warpgroup share.
    columns: int = 32
    sliced: bool = True

    def count(self, role: str, extent: int) -> int:
        return (
            ceil_div(extent, self.columns) if role == "n" else ceil_div(extent, self.rows) * (1 if self.sliced else 4)
        )


@dataclass(frozen=True)
class Buffer:
    dtype: str
    placement: Placement


@dataclass(frozen=True)
class Port:
    """One load or store of the epilogue, which moves one of its arrays or one gate half of it."""

    kind: Kind
    buffer: int  # Its index among the graph's inputs and then its outputs.
    dtype: str
    members: tuple[str, ...]  # It has two where both halves of a gate move as one item.
    placement: Placement  # The placement of the items that it moves.
    offset: int = 0  # This is in bytes.
    reduction: str | None = None
    reduced: tuple[str, ...] = ()  # The roles that it reduces: "m", "n" or both.

    @property
    def mapped(self) -> bool:
        return self.kind in (Kind.MAPPED_INPUT, Kind.MAPPED_OUTPUT, Kind.CLIPPED_OUTPUT)

    @property
    def addressed(self) -> bool:
        """Whether threads access the array directly, and so need its address."""
        return not self.mapped or self.kind is Kind.CLIPPED_OUTPUT


def connect(graph: Graph, layout: Layout, parts: Parts, tma: bool) -> tuple[list[Buffer], list[Port]]:
    """Returns the buffers of the inputs and the outputs, and their ports. Only reductions' sizes depend on `parts`."""
    buffers: list[Buffer] = []
    ports: list[Port] = []
    for index, array in enumerate(graph.inputs):
        buffers.append(Buffer(array.dtype, layout.place(Array(array.labels, jnp.dtype(array.dtype).itemsize))))
        ports += _ports(layout, buffers, "in", index)
    for index, output in enumerate(graph.outputs):
        if output.reduction:
            buffer, reduced = _partial_results(layout, output, parts)
        else:
            buffer, reduced = (
                Buffer(output.dtype, layout.place(Array(output.labels, jnp.dtype(output.dtype).itemsize))),
                (),
            )
        buffers.append(buffer)
        found = _ports(layout, buffers, "out", index)
        if reduced:
            found = [replace(port, kind=Kind.REDUCTION, reduction=output.reduction, reduced=reduced) for port in found]
        ports += found

    if not tma or layout.group_mode == "grouped":
        by_threads = {Kind.MAPPED_INPUT: Kind.DIRECT_INPUT, Kind.MAPPED_OUTPUT: Kind.VECTOR_OUTPUT}
        return buffers, [replace(port, kind=by_threads.get(port.kind, port.kind)) for port in ports]

    if layout.group_mode == "m_grouped":
        ports = [replace(x, kind=Kind.CLIPPED_OUTPUT) if x.kind is Kind.MAPPED_OUTPUT else x for x in ports]

    # Threads read the matrices that find no room in shared memory themselves.
    stores = item_sizes(ports, *STORES)
    loads: list[int] = []
    for index, port in enumerate(ports):
        if port.kind is Kind.MAPPED_INPUT:
            if can_stage((*loads, port.placement.item_size), stores):
                loads.append(port.placement.item_size)
            else:
                ports[index] = replace(port, kind=Kind.DIRECT_INPUT)
    return buffers, ports


def item_sizes(ports: list[Port], *kinds: Kind) -> tuple[int, ...]:
    return tuple(port.placement.item_size for port in ports if port.kind in kinds)


def _ports(layout: Layout, buffers: list[Buffer], direction: str, index: int) -> list[Port]:
    """Returns the port of the last of the buffers, or one for each half of a gate."""
    dtype, placement = buffers[-1].dtype, buffers[-1].placement
    members = tuple(member(direction, index, half) for half in range(1 + (PAIR in placement.roles)))
    if placement.roles[-1:] == (PAIR,) and placement.item_size == 2:
        placement = Placement(placement.labels[:-1], placement.shape[:-1], placement.roles[:-1], item_size=4)
        return [Port(_kind(layout, placement, direction), len(buffers) - 1, dtype, members, placement)]
    kind, pitch = _kind(layout, placement, direction), placement.stride(PAIR) * placement.item_size
    return [Port(kind, len(buffers) - 1, dtype, (name,), placement, half * pitch) for half, name in enumerate(members)]


def _kind(layout: Layout, placement: Placement, direction: str) -> Kind:
    whole_rows = layout.extent("n") * placement.item_size % TMA_ALIGNMENT == 0
    wide = placement.item_size > 4
    mappable = whole_rows and layout.mappable(placement, "n") and not wide
    if direction == "out" and layout.scattered:
        return Kind.SCATTERED_VECTORS if mappable else Kind.SCATTERED_ITEMS
    if direction == "out":
        return Kind.WIDE_OUTPUT if wide else Kind.MAPPED_OUTPUT if mappable else Kind.DIRECT_OUTPUT
    if "m" not in placement.roles:
        return Kind.ROW_VECTOR if "n" in placement.roles else Kind.SCALAR
    if layout.scattered:
        return Kind.SCATTERED_INPUT
    if "n" not in placement.roles:
        return Kind.COLUMN_VECTOR
    return Kind.MAPPED_INPUT if mappable else Kind.DIRECT_INPUT


def _partial_results(layout: Layout, output: Output, parts: Parts) -> tuple[Buffer, tuple[str, ...]]:
    """Returns the buffer that the kernel writes for a reduction, and the roles that it reduces. XLA does the rest."""
    reduced = tuple(role for role in "mn" if layout.groups[role] and {*layout.groups[role]}.isdisjoint(output.labels))
    kept = (role for role in "mn" if role not in reduced)
    roles = (*reduced, *layout.result_roles[::-1], *[PAIR] * (len(output.nodes) == 2), *kept)
    labels = tuple(label for role in roles for label in ((PARTS[role],) if role in reduced else layout.groups[role]))
    shape = tuple(parts.count(role, layout.extent(role)) if role in reduced else layout.extent(role) for role in roles)
    dtype = output.dtype
    if jnp.dtype(dtype).itemsize < 4:
        dtype = "float32" if VALUE_TYPES[dtype] == "float" else "int32"
    return Buffer(dtype, Placement(labels, shape, roles, jnp.dtype(dtype).itemsize)), reduced


def box_bytes(width: int, item_size: int) -> int:
    """Returns the staging memory for 16 rows. Boxes start every 1024 bytes, where the widest swizzle repeats."""
    return ceil_div(16 * width * item_size, 1024) * 1024


def can_stage(loads: tuple[int, ...], stores: tuple[int, ...]) -> bool:
    """Returns whether the least staging for matrices of these item sizes leaves room for a useful pipeline."""
    return sum(box_bytes(32, size) for size in 2 * loads + stores) <= _MAX_STAGING_BYTES
