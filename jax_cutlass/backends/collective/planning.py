"""Plans a product for CUTLASS: matrices with one batch axis, and an epilogue that has one result."""

import math
from collections.abc import Mapping
from dataclasses import replace

import jax.numpy as jnp

from jax_cutlass.backends import scale_factors
from jax_cutlass.backends.collective import resources
from jax_cutlass.backends.collective.resources import Operands
from jax_cutlass.backends.kernel import Draft, FusedProduct, Kernel
from jax_cutlass.backends.ports import Buffer
from jax_cutlass.epilogue.graph import Graph, Input, Output
from jax_cutlass.plan import Config, Labels, Layout, Placement, Problem
from jax_cutlass.plan.layout import OUTER, TMA_ALIGNMENT, Array, ending_in, fold
from jax_cutlass.plan.maths import round_up
from jax_cutlass.plan.resources import allocate
from jax_cutlass.plan.split_k import plan_split

BATCH = OUTER[0]
_FLOATS = ("bfloat16", "float16", "float32")
_MAX_INPUTS = 8


def plan(draft: Draft, config: Config) -> Kernel:
    """Plans a collective kernel. If CUTLASS cannot fuse the epilogue, the kernel writes the sums for XLA to finish."""
    fused, gpu = draft.fused, draft.gpu
    if reason := resources.why_not_problem(config, fused.math, draft.posed.demands, gpu.architecture):
        raise ValueError(f"config={config.name!r} {reason}")
    graph, layout = fused.graph, _folded(draft.layout.sizes, fused)
    if reason := _why_unfused(graph, layout, config):
        kernel = plan(replace(draft, fused=replace(fused, graph=graph.bare())), config)
        operands = kernel.operands + kernel.operands[1:] * fused.two_weights
        return replace(kernel, fused=fused, operands=operands, outputs=(), summing=kernel, unfused=reason)

    inputs, result = ([_buffer(layout, x) for x in arrays] for arrays in (graph.inputs, graph.outputs))
    loads = tuple(x.placement.item_size for x in inputs if {"m", "n"} <= {*x.placement.roles})
    demands = replace(draft.posed.demands, loads=loads, stores=(result[0].placement.item_size,))
    allocated = allocate(config, fused.math, demands, gpu.architecture)
    if isinstance(allocated, str):
        raise ValueError(f"config={config.name!r} {allocated}")

    kinds, (a, b) = Operands.of(fused.math, demands), (fused.lhs, fused.rhs)[:: -1 if layout.swapped else 1]
    first = _operand(layout, a, "m", kinds, resources.needs_k_major(config, kinds))
    placed = [first, _operand(layout, b, "n", kinds, resources.needs_k_major(config, kinds, first.roles[-1] == "k"))]
    units = dict.fromkeys("mnk", 1) | {"n": alignment(config, min(loads + demands.stores))}
    for each in placed:
        units[each.roles[-1]] = math.lcm(units[each.roles[-1]], config.alignment or 1)
    extents = {role: round_up(layout.extent(role), unit) for role, unit in units.items()}
    majors = {f"k_major_{name}": each.roles[-1] == "k" for name, each in zip("ab", placed)}
    problem = replace(draft.posed, **extents, **majors, batch=layout.extent(BATCH), k_repeats=1, demands=demands)  # type: ignore[arg-type]
    if reason := resources.why_too_large(config, problem):
        raise ValueError(f"config={config.name!r} {reason}")
    return Kernel(
        **vars(replace(draft, layout=layout)),
        config=config,
        problem=problem,
        resources=allocated,
        split=plan_split(problem, Config(), 1),
        operands=tuple(placed[:: -1 if layout.swapped else 1]),
        inputs=tuple(inputs),
        outputs=tuple(result),
        scale_factors=tuple(scale_factors.place_microscales(x, kinds.block, layout) for x in fused.scale_factors),
    )


def alignment(config: Config, item_size: int) -> int:
    """Returns the alignment in items that the lines of the result and of the epilogue's arrays need."""
    if config.collective == "sm90" and config.epilogue_schedule == "nosmem":
        return 1
    return min(TMA_ALIGNMENT // item_size, config.alignment or 1) if config.collective == "sm80" else 16 // item_size


def transposes(config: Config, problem: Problem) -> bool:
    """Returns whether CUTLASS gets the transposed product. On sm90 a float32 operand with K outside must be its A."""
    return config.collective == "sm90" and problem.math.unit == "tf32" and problem.k_major_a and not problem.k_major_b


def padded_shape(kernel: Kernel, placement: Placement) -> tuple[int, ...]:
    """Returns the shape to which XLA pads an array, since CUTLASS takes only multiples of its alignments."""
    extents = {role: getattr(kernel.problem, role) for role in "mnk"}
    return tuple(extents.get(role, extent) for role, extent in zip(placement.roles, placement.shape))


def _folded(sizes: Mapping[int, int], fused: FusedProduct) -> Layout:
    """Returns a layout of the product that has at most one batch axis and one summed axis."""
    graph, scaled = fused.graph, bool(fused.scale_factors)
    whole = [output.labels for output in graph.outputs if not output.reduction and graph.accumulators == 1]
    whole = [] if graph.segment else whole
    arrays = [fused.lhs, fused.rhs, whole[0] if whole else graph.labels, *(array.labels for array in graph.inputs)]
    layout = fold(sizes, arrays, None, may_swap=not scaled, one_sum=scaled, merges=scaled)
    if layout.sums_outer or layout.groups[OUTER[1]]:
        return fold(sizes, arrays, None, may_swap=True, one_sum=False, merges=True)
    return layout


def _why_unfused(graph: Graph, layout: Layout, config: Config) -> str | None:
    """Returns why CUTLASS's epilogue cannot run the graph, or None if it can."""
    if graph.accumulators > 1:
        return "CUTLASS's epilogue takes one product"
    if graph.segment:
        return "CUTLASS's epilogue sees one element at a time"
    if len(graph.outputs) > 1 or graph.outputs[0].reduction:
        return "CUTLASS's epilogue has one result, and no reduction"
    arrays: list[Input | Output] = [*graph.inputs, *graph.outputs]
    if any(array.dtype not in _FLOATS for array in arrays):
        return f"CUTLASS's epilogue reads and writes only {', '.join(_FLOATS)}"
    matrices = sum({"m", "n"} <= {*_buffer(layout, array).placement.roles} for array in graph.inputs)
    if matrices > 1 or len(graph.inputs) > _MAX_INPUTS:
        return f"CUTLASS's epilogue reads {_MAX_INPUTS} arrays at most, of which one can be a matrix"
    converts = all(x.op in ("accumulator", "convert_element_type") for x in graph.nodes) and len(graph.nodes) <= 2
    if config.collective == "sm90" and config.epilogue_schedule == "nosmem" and not converts:
        return "CUTLASS fuses nothing with epilogue_schedule='nosmem' on sm90"
    return None


def _buffer(layout: Layout, array: Input | Output) -> Buffer:
    """Places one of the epilogue's arrays with its columns contiguous, or its rows if it has no columns."""
    described = Array(array.labels, jnp.dtype(array.dtype).itemsize)
    roles = layout.roles_of(array.labels)
    if isinstance(array, Output):
        roles = (*(role for role in "mn" if role not in roles), *roles)
    inner = [role for role in "nm" if role in roles][:1]
    return Buffer(array.dtype, layout.arrange(described, (*(role for role in roles if role not in inner), *inner)))


def _operand(layout: Layout, labels: Labels, free: str, kinds: Operands, k_major: bool) -> Placement:
    roles = layout.roles_of(labels)
    inner = free if roles[-1:] == (free,) and not k_major else "k"
    roles = (*(role for role in (free, "k") if role not in roles), *roles)
    placement = layout.arrange(Array(labels, max(1, kinds.bits // 8)), ending_in(roles, inner))
    return replace(placement, packing=2 if kinds.bits == 4 else 1)
