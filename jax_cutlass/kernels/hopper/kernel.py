"""Everything that is decided about one Hopper kernel before it is compiled."""

import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass

import jax.numpy as jnp

from jax_cutlass.epilogue.graph import Graph
from jax_cutlass.plan import heuristic
from jax_cutlass.plan.arch import HOPPER_SHARED_BYTES, Gpu
from jax_cutlass.plan.config import Config
from jax_cutlass.plan.layout import OUTER, TMA_ALIGNMENT, Array, Labels, Layout, Placement, fold
from jax_cutlass.plan.problem import Demands, Problem
from jax_cutlass.plan.resources import Resources, allocate

DTYPES = ("bfloat16", "float16")


class Kind(enum.Enum):
    """The port templates of ports.cuh."""

    SCALAR = "ScalarInput"
    MAPPED_INPUT = "MappedInput"
    DIRECT_INPUT = "DirectInput"
    MAPPED_OUTPUT = "MappedOutput"
    DIRECT_OUTPUT = "DirectOutput"


@dataclass(frozen=True)
class Port:
    kind: Kind
    dtype: str
    placement: Placement

    @property
    def mapped(self) -> bool:
        return self.kind in (Kind.MAPPED_INPUT, Kind.MAPPED_OUTPUT)


@dataclass(frozen=True, eq=False)
class Kernel:
    gpu: Gpu
    graph: Graph
    layout: Layout
    lhs: Placement
    rhs: Placement
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    problem: Problem
    config: Config
    resources: Resources

    @property
    def operand_placements(self) -> tuple[Placement, ...]:
        return (self.lhs, self.rhs, *(port.placement for port in self.inputs))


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
    others = [array.labels for array in graph.inputs] + [array.labels for array in graph.outputs]
    layout = fold(sizes, lhs, rhs, graph.outputs[0].labels, others)
    left, k_major_left = layout.place_operand(Array(lhs, 2), "n" if layout.swapped else "m")
    right, k_major_right = layout.place_operand(Array(rhs, 2), "m" if layout.swapped else "n")
    inputs = tuple(_input_port(layout, array.dtype, array.labels) for array in graph.inputs)
    outputs = tuple(_output_port(layout, array.dtype, array.labels) for array in graph.outputs)

    k_repeats = layout.extent(OUTER[0]) if layout.sums_outer else 1
    problem = Problem(
        m=layout.extent("m"),
        n=layout.extent("n"),
        k=layout.extent("k"),
        batch=math.prod(map(layout.extent, OUTER)) // k_repeats,
        k_repeats=k_repeats,
        dtype=dtype,
        k_major_a=k_major_right if layout.swapped else k_major_left,
        k_major_b=k_major_left if layout.swapped else k_major_right,
        demands=Demands(
            loads=tuple(port.placement.item_size for port in inputs if port.mapped),
            stores=tuple(port.placement.item_size for port in outputs),
            direct=sum(port.kind in (Kind.DIRECT_INPUT, Kind.DIRECT_OUTPUT) for port in inputs + outputs),
        ),
    )
    config = config or heuristic.choose(problem, gpu)
    resources = allocate(config, problem.demands)
    if resources is None:
        raise ValueError(
            f"config={config.name!r} leaves too little of the {HOPPER_SHARED_BYTES // 1024} KiB of shared "
            f"memory for an epilogue with {len(problem.demands.loads)} matrices in and "
            f"{len(problem.demands.stores)} out: use a smaller tile or fewer stages"
        )
    return Kernel(gpu, graph, layout, left, right, inputs, outputs, problem, config, resources)


def _input_port(layout: Layout, dtype: str, labels: Labels) -> Port:
    placement = layout.place(Array(labels, jnp.dtype(dtype).itemsize))
    if not {"m", "n"} & {*placement.roles}:
        return Port(Kind.SCALAR, dtype, placement)
    return Port(Kind.MAPPED_INPUT if _mappable(layout, placement) else Kind.DIRECT_INPUT, dtype, placement)


def _output_port(layout: Layout, dtype: str, labels: Labels) -> Port:
    placement = layout.place(Array(labels, jnp.dtype(dtype).itemsize))
    return Port(Kind.MAPPED_OUTPUT if _mappable(layout, placement) else Kind.DIRECT_OUTPUT, dtype, placement)


def _mappable(layout: Layout, placement: Placement) -> bool:
    whole_rows = layout.extent("n") * placement.item_size % TMA_ALIGNMENT == 0
    return whole_rows and layout.mappable(placement, "n")
