"""Everything that is decided about one Hopper kernel before it is compiled."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from jax_cutlass.epilogue.graph import Graph
from jax_cutlass.epilogue.simplify import work
from jax_cutlass.kernels.hopper.ports import STORES, Buffer, Kind, Port, connect, item_sizes
from jax_cutlass.plan import heuristic
from jax_cutlass.plan.arch import HOPPER_SHARED_BYTES, Gpu
from jax_cutlass.plan.config import Config
from jax_cutlass.plan.layout import OUTER, PAIR, Array, Labels, Layout, Placement, fold
from jax_cutlass.plan.problem import Demands, Problem
from jax_cutlass.plan.resources import Resources, allocate, can_stage

DTYPES = ("bfloat16", "float16")
MAX_PORTS, MAX_WORK = 24, 1024


class TooLarge(Exception):
    """The epilogue is more than one kernel can hold."""


@dataclass(frozen=True, eq=False)
class Kernel:
    """Its buffers are the left operand, one or two right ones, the graph's inputs and its outputs."""

    gpu: Gpu
    graph: Graph
    layout: Layout
    operands: tuple[Placement, ...]
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    ports: tuple[Port, ...]
    interleaved: bool  # whether the right operand has the two sides in alternate columns
    problem: Problem
    config: Config
    resources: Resources

    @property
    def operand_placements(self) -> tuple[Placement, ...]:
        return (*self.operands, *(buffer.placement for buffer in self.inputs))


def plan(
    sizes: Mapping[int, int],
    lhs: Labels,
    rhs: Labels,
    dtype: str,
    graph: Graph,
    gpu: Gpu,
    config: Config | None,
) -> Kernel:
    """The kernel for a product of operands with these labels, followed by `graph`."""
    gated = graph.accumulators == 2
    whole = [output.labels for output in graph.outputs if not output.reduction]
    others = [array.labels for array in graph.inputs] + [array.labels for array in graph.outputs]
    layout = fold(sizes, lhs, rhs, whole[0] if whole else graph.labels, others, graph.pair, gated)
    interleaved = layout.place(Array(rhs, 2)).roles[-2:] == ("n", PAIR)
    left, k_major_left = layout.place_operand(Array(lhs, 2), "n" if layout.swapped else "m")
    right, k_major_right = (layout.interleaved() if interleaved else layout).place_operand(
        Array(rhs, 2), "m" if layout.swapped else "n"
    )

    k_repeats = layout.extent(OUTER[0]) if layout.sums_outer else 1
    problem = Problem(
        m=layout.extent("m"),
        n=layout.extent("n") * graph.accumulators,
        k=layout.extent("k"),
        batch=math.prod(map(layout.extent, OUTER)) // k_repeats,
        k_repeats=k_repeats,
        dtype=dtype,
        k_major_a=k_major_right if layout.swapped else k_major_left,
        k_major_b=k_major_left if layout.swapped else k_major_right,
        demands=_demands(graph, connect(graph, layout, Config())[1], interleaved),
    )
    config = config or heuristic.choose(problem, gpu)
    resources = _allocate(config, problem.demands)
    buffers, ports = connect(graph, layout, config)
    operands = (left, right, right) if gated and graph.pair not in rhs else (left, right)
    inputs, outputs = tuple(buffers[: len(graph.inputs)]), tuple(buffers[len(graph.inputs) :])
    return Kernel(gpu, graph, layout, operands, inputs, outputs, tuple(ports), interleaved, problem, config, resources)


def _demands(graph: Graph, ports: list[Port], interleaved: bool) -> Demands:
    def count(*kinds: Kind) -> int:
        return len(item_sizes(ports, *kinds))

    demands = Demands(
        loads=item_sizes(ports, Kind.MAPPED_INPUT),
        stores=item_sizes(ports, *STORES),
        direct_loads=count(Kind.DIRECT_INPUT),
        direct_stores=count(Kind.DIRECT_OUTPUT),
        row_vectors=count(Kind.ROW_VECTOR),
        column_vectors=count(Kind.COLUMN_VECTOR),
        reductions=count(Kind.REDUCTION),
        work=work(graph),
        sides=graph.accumulators,
        interleaved=interleaved,
    )
    if len(ports) > MAX_PORTS or demands.work > MAX_WORK or not can_stage((), demands.stores):
        raise TooLarge
    return demands


def _allocate(config: Config, demands: Demands) -> Resources:
    if config.tile_n % (32 * demands.sides):
        raise ValueError(
            f"config={config.name!r} has tile_n={config.tile_n}, and a gated product gives half of a tile to "
            "each side: use a multiple of 64"
        )
    resources = allocate(config, demands)
    if resources is None:
        raise ValueError(
            f"config={config.name!r} leaves too little of the {HOPPER_SHARED_BYTES // 1024} KiB of shared "
            f"memory for an epilogue with {len(demands.loads)} matrices in and {len(demands.stores)} out: "
            "use a smaller tile or fewer stages"
        )
    return resources
