"""Decides how each array of an epilogue lies in memory, and which load or store (port) moves it."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np

from jax_cutlass.epilogue import rounds
from jax_cutlass.epilogue.codegen import member
from jax_cutlass.epilogue.graph import Graph, Input, Output
from jax_cutlass.epilogue.operations import VALUE_TYPES
from jax_cutlass.plan import Labels, Layout, Placement, ceil_div
from jax_cutlass.plan.layout import PAIR, PARTS, TMA_ALIGNMENT, Array, ending_in
from jax_cutlass.plan.maths import round_up
from jax_cutlass.plan.problem import Table

_MAX_STAGING_BYTES = 16 * 1024  # This much for each warp leaves a tile of 128 by 128 three stages.


class Kind(enum.Enum):
    """The port templates of common/, scattered.cuh and hopper/epilogue.cuh."""

    SCALAR = "ScalarLoad"
    ROW_VECTOR = "RowVectorLoad"
    COLUMN_VECTOR = "ColumnVectorLoad"
    MAPPED_INPUT = "TmaLoad"
    DIRECT_INPUT = "DirectLoad"
    TABLE = "TableLoad"
    MAPPED_OUTPUT = "TmaStore"
    CLIPPED_OUTPUT = "ClippedTmaStore"
    VECTOR_OUTPUT = "VectorStore"
    WIDE_OUTPUT = "WideStore"
    DIRECT_OUTPUT = "DirectStore"
    REDUCTION = "ReductionStore"
    SEGMENT_OUTPUT = "SegmentStore"
    SCATTERED_INPUT = "ScatteredLoad"
    SCATTERED_VECTORS = "ScatteredVectorStore"
    SCATTERED_ITEMS = "ScatteredStore"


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

    def sizes(self, role: str, extent: int) -> np.ndarray:
        """Returns how many of so many rows or columns each part has."""
        unit = self.columns if role == "n" else self.rows
        sizes = np.minimum(extent - np.arange(0, extent, unit), unit)
        if role == "n" or self.sliced:
            return sizes
        # The four warps take 16 rows each in turn.
        return (sizes[:, None] // 64 * 16 + np.clip(sizes[:, None] % 64 - np.arange(0, 64, 16), 0, 16)).ravel()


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
    table: Table | None = None

    @property
    def mapped(self) -> bool:
        return self.kind in (Kind.MAPPED_INPUT, Kind.MAPPED_OUTPUT, Kind.CLIPPED_OUTPUT)

    @property
    def addressed(self) -> bool:
        """Whether threads access the array directly, and so need its address."""
        return not self.mapped or self.kind is Kind.CLIPPED_OUTPUT


def connect(graph: Graph, layout: Layout, parts: Parts, tma: bool) -> tuple[tuple[Buffer, ...], tuple[Port, ...]]:
    """Returns the buffers of the inputs and the outputs, and their ports. Only reductions' sizes depend on `parts`."""
    buffers: list[Buffer] = []
    ports: list[Port] = []
    for index, array in enumerate(graph.inputs):
        buffer, port = _table(graph, layout, index) or (_whole(layout, array), None)
        # XLA exchanges the halves of an array that is read at the partner's column.
        buffers.append(
            replace(buffer, placement=replace(buffer.placement, rearranged=True)) if array.flipped else buffer
        )
        ports += [port] if port else _ports(layout, buffers, "in", index)
    # What TMA loads can be read only once, and in the last pass over the accumulators.
    early = rounds.early_inputs(graph)
    ports = [replace(x, kind=Kind.DIRECT_INPUT) if x.mapped and x.buffer in early else x for x in ports]
    for index, output in enumerate(graph.outputs):
        if graph.segment and graph.is_per_segment(output):
            buffers.append(_whole(_with_columns(layout, layout.groups["n"][: -len(graph.segment.labels)]), output))
            ports += [replace(port, kind=Kind.SEGMENT_OUTPUT) for port in _ports(layout, buffers, "out", index)]
            continue
        buffer, reduced = _partial_results(layout, output, parts) if output.reduction else (_whole(layout, output), ())
        buffers.append(buffer)
        found = _ports(layout, buffers, "out", index)
        if reduced:
            found = [replace(port, kind=Kind.REDUCTION, reduction=output.reduction, reduced=reduced) for port in found]
        ports += found

    if not tma or layout.group_mode == "grouped":
        by_threads = {Kind.MAPPED_INPUT: Kind.DIRECT_INPUT, Kind.MAPPED_OUTPUT: Kind.VECTOR_OUTPUT}
        return tuple(buffers), tuple(replace(port, kind=by_threads.get(port.kind, port.kind)) for port in ports)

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
    return tuple(buffers), tuple(ports)


def item_sizes(ports: Sequence[Port], *kinds: Kind) -> tuple[int, ...]:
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


def _whole(layout: Layout, array: Input | Output) -> Buffer:
    return Buffer(array.dtype, layout.place(Array(array.labels, jnp.dtype(array.dtype).itemsize)))


def _with_columns(layout: Layout, labels: Labels) -> Layout:
    return replace(layout, groups={**layout.groups, "n": labels})


def _table(graph: Graph, layout: Layout, index: int) -> tuple[Buffer, Port] | None:
    """Returns the buffer and the port of an input if it is a table: a matrix that is the same for every segment."""
    array, columns = graph.inputs[index], layout.groups["n"]
    roles, item_size = layout.roles_of(array.labels), jnp.dtype(array.dtype).itemsize
    if not graph.segment or not {"m", "n"} <= {*roles} or columns[0] in array.labels:
        return None
    first = min(columns.index(label) for label in array.labels if label in columns)
    # Threads take two columns at a time, so a period of odd length is repeated.
    periods = {start: math.prod(layout.sizes[x] for x in columns[start:]) for start in range(1, first + 1)}
    if not (start := max((each for each in periods if periods[each] % 2 == 0), default=0)):
        return None
    is_paired = layout.sizes[columns[-1]] == 2 and columns[-1] not in array.labels
    own = _with_columns(layout, columns[start : len(columns) - is_paired])
    placement = own.arrange(Array(array.labels, item_size), ending_in(roles, "n"))
    table, members = Table(periods[start], is_paired, item_size), (member("in", index, 0),)
    return Buffer(array.dtype, placement), Port(Kind.TABLE, index, array.dtype, members, placement, table=table)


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
    return round_up(16 * width * item_size, 1024)


def can_stage(loads: tuple[int, ...], stores: tuple[int, ...]) -> bool:
    """Returns whether the least staging for matrices of these item sizes leaves room for a useful pipeline."""
    return sum(box_bytes(32, size) for size in 2 * loads + stores) <= _MAX_STAGING_BYTES
