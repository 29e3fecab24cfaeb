"""Folds a fused product into a problem, chooses its config, and places its arrays."""

import math
from collections.abc import Mapping
from dataclasses import replace

import jax.numpy as jnp

from jax_cutlass.backends.backend import backend_of
from jax_cutlass.backends.choice import choose
from jax_cutlass.backends.fused_product import FusedProduct
from jax_cutlass.backends.kernel import Kernel, Posed
from jax_cutlass.backends.key import key_of
from jax_cutlass.backends.placement import place_operands
from jax_cutlass.backends.ports import STORES, Kind, Parts, Port, can_stage, connect, item_sizes
from jax_cutlass.epilogue.graph import Graph
from jax_cutlass.epilogue.simplify import work
from jax_cutlass.plan.arch import Gpu
from jax_cutlass.plan.config import Config
from jax_cutlass.plan.layout import (
    OUTER,
    PAIR,
    Array,
    Layout,
)
from jax_cutlass.plan.problem import Demands, Problem

MAX_PORTS, MAX_WORK = 24, 1024


class TooLarge(Exception):
    """Raised when an epilogue is more than one kernel can hold."""


def plan(sizes: Mapping[int, int], fused: FusedProduct, gpu: Gpu, config: Config | None) -> Kernel:
    """Plans the product's kernel. With no config, the tuning file or else the heuristic chooses one."""
    posed = pose(sizes, fused, gpu, config)
    config, tuned = (config, None) if config else choose(posed.problem, posed.key, gpu)
    return backend_of(config).plan(replace(posed, tuned=tuned), config)


def pose(sizes: Mapping[int, int], fused: FusedProduct, gpu: Gpu, config: Config | None) -> Posed:
    """Folds the product into a problem, and names that. Raises TooLarge if no kernel holds the epilogue."""
    graph, variant = fused.graph, fused.variant
    sizes = {**sizes, **{label: extent for each in variant.operands for label, extent in each.sizes(sizes).items()}}
    whole = next((output.labels for output in graph.outputs if not output.reduction), graph.labels)
    others = [array.labels for array in graph.inputs] + [array.labels for array in graph.outputs]
    layout = variant.fold(sizes, fused, [fused.lhs, fused.rhs, whole, *others], gpu, config)
    weight = Array(fused.rhs, fused.math.item_size)
    interleaved = graph.accumulators == 2 and layout.place(weight).roles[-2:] == ("n", PAIR)
    k_repeats = layout.extent(OUTER[0]) if layout.sums_outer else 1
    dense = Problem(
        m=layout.extent("m"),
        n=layout.extent("n") * graph.accumulators,
        k=layout.extent("k"),
        batch=math.prod(map(layout.extent, OUTER)) // k_repeats * layout.phases,
        k_repeats=k_repeats,
        math=fused.math,
        demands=_demands(graph, connect(graph, layout, Parts(), tma=True)[1], interleaved, layout),
        invariant=fused.invariant,
    )
    posed = Posed(gpu, fused, sizes, layout, variant.problem(dense, layout), key="")
    problem, *_ = place_operands(posed)
    return replace(posed, problem=problem, key=key_of(problem, layout, fused))


def _demands(graph: Graph, ports: list[Port], interleaved: bool, layout: Layout) -> Demands:
    """Returns what the epilogue demands of a kernel, or raises `TooLarge` if no kernel can meet that."""

    def count(*kinds: Kind) -> int:
        return len(item_sizes(ports, *kinds))

    demands = Demands(
        loads=item_sizes(ports, Kind.MAPPED_INPUT),
        stores=item_sizes(ports, *STORES),
        direct_loads=count(Kind.DIRECT_INPUT, Kind.SCATTERED_INPUT),
        direct_stores=count(Kind.DIRECT_OUTPUT, Kind.WIDE_OUTPUT, Kind.SCATTERED_ITEMS),
        row_vectors=count(Kind.ROW_VECTOR),
        column_vectors=count(Kind.COLUMN_VECTOR),
        reductions=count(Kind.REDUCTION),
        work=work(graph),
        halves=graph.accumulators,
        interleaved=interleaved,
        width=max(1, *(jnp.dtype(node.dtype).itemsize // 4 for node in graph.nodes)),
        group_mode=layout.group_mode,
    )
    if len(ports) > MAX_PORTS or demands.work > MAX_WORK or not can_stage((), demands.stores):
        raise TooLarge
    return demands
