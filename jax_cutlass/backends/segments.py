"""Lays out a product whose epilogue works along segments of its rows, and states that work to a kernel."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from jax_cutlass.backends.kernel import FusedProduct
from jax_cutlass.backends.ports import Port
from jax_cutlass.epilogue import rounds
from jax_cutlass.epilogue.graph import Graph
from jax_cutlass.plan import Labels, Layout
from jax_cutlass.plan.layout import OUTER, fold
from jax_cutlass.plan.problem import Segments


def folds(sizes: Mapping[int, int], fused: FusedProduct) -> list[Layout]:
    """Returns the layouts whose columns end with the segment's labels. The first copies least.

    A table does not split the columns, since a kernel repeats it. Nor does a result with a value for each segment.
    """
    graph, segment = fused.graph, fused.graph.segment
    assert segment
    swapped = segment.labels[0] in fused.lhs
    a, b = (fused.rhs, fused.lhs) if swapped else (fused.lhs, fused.rhs)
    columns = [label for label in graph.labels if label not in a]

    def whole(labels: Labels) -> Labels:
        return (*(label for label in labels if label not in segment.labels), *segment.labels)

    def joined(labels: Labels) -> Labels:
        return labels if {*labels}.isdisjoint(segment.labels) else whole(labels)

    inputs = [
        joined(x.labels) if columns[0] in x.labels else tuple(y for y in x.labels if y in a) for x in graph.inputs
    ]
    results = [whole(x.labels) for x in graph.outputs if not x.reduction] or [whole(graph.labels)]
    arrays = [a, b, *results, *inputs, *(joined(x.labels) for x in graph.outputs if x.reduction)]
    plain, merged = (
        replace(fold(sizes, arrays, None, may_swap=False, one_sum=fused.invariant, merges=merges), swapped=swapped)
        for merges in (False, True)
    )
    if plain.groups["n"][-len(segment.labels) :] != segment.labels:
        return [merged]
    batch = {label for role in OUTER[plain.sums_outer :] for label in plain.groups[role]}
    return [plain] if fused.invariant or batch <= {*a} & {*b} else [plain, merged]


def demands(graph: Graph, layout: Layout, ports: Sequence[Port]) -> Segments | None:
    """Returns what the graph's segments demand of a kernel, if it has any."""
    if not (segment := graph.segment):
        return None
    width, tables = math.prod(segment.extents), tuple(port.table for port in ports if port.table)
    return Segments(width, segment.distance, len(rounds.totals(graph)), layout.extent("n") == width, tables)


def constants(graph: Graph, segments: Segments | None, columns: int, ports: Sequence[Port]) -> dict[str, int]:
    """Returns the constants of segments.cuh for a warp that has so many columns, and these ports."""
    if not (graph.segment and segments and (width := segments.width_in(columns))):
        return {}
    early = rounds.early_inputs(graph)
    return {
        "SegmentWidth": width,
        "SegmentMasked": width != segments.width,
        "PartnerDistance": graph.segment.distance,
        "EarlyPorts": sum(1 << index for index, port in enumerate(ports) if port.buffer in early),
    }
