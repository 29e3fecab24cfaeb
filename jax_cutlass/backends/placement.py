"""Places a problem's arrays for a kernel of the package's own families."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from jax_cutlass.backends.kernel import Kernel, Posed
from jax_cutlass.backends.ports import connect
from jax_cutlass.plan.config import Config
from jax_cutlass.plan.layout import Placement
from jax_cutlass.plan.problem import Needs, Problem
from jax_cutlass.plan.resources import allocate
from jax_cutlass.plan.split_k import plan_split

if TYPE_CHECKING:
    from jax_cutlass.backends.templates import TemplateBackend


def place_operands(posed: Posed, needs: tuple[Needs, Needs] | None = None) -> tuple[Problem, Placement, Placement]:
    """Places A and B as a kernel needs them, or else as they lie. Returns the problem that they then make too."""
    fused, layout, problem = posed.fused, posed.layout, posed.problem
    a, b = (fused.rhs, fused.lhs) if layout.swapped else (fused.lhs, fused.rhs)
    layout_b, (needs_a, needs_b) = layout.of_b(problem.demands.interleaved), needs or (None, None)
    first, k_major_a, alignment_a = fused.variant.place(problem, layout, a, "m", needs_a)
    second, k_major_b, alignment_b = fused.variant.place(problem, layout_b, b, "n", needs_b)
    problem = replace(
        problem, k_major_a=k_major_a, k_major_b=k_major_b, alignment_a=alignment_a, alignment_b=alignment_b
    )
    return problem, first, second


def plan(backend: TemplateBackend, posed: Posed, config: Config) -> Kernel:
    """Plans a kernel of one of the package's own families. Raises a ValueError if the config cannot run it."""
    gpu, fused, layout, graph = posed.gpu, posed.fused, posed.layout, posed.fused.graph
    resources = allocate(config, fused.math, posed.problem.demands, gpu.architecture)
    if isinstance(resources, str):
        raise ValueError(f"config={config.name!r} {resources}")
    problem, first, second = place_operands(posed, posed.problem.needs(config))
    resources = backend.refine(resources, problem, config, gpu.architecture)
    operands = (second, first) if layout.swapped else (first, second)
    parts = backend.parts(config, resources.shape, graph.accumulators)
    buffers, ports = connect(graph, layout, parts, tma=backend.uses_tma)
    kernel = Kernel(
        gpu=gpu,
        fused=fused,
        layout=layout,
        operands=(*operands, second) if fused.two_weights else operands,
        inputs=tuple(buffers[: len(graph.inputs)]),
        outputs=tuple(buffers[len(graph.inputs) :]),
        ports=tuple(ports if config.split_k == 1 else ()),
        finish_ports=tuple(
            connect(graph, layout, parts, tma=False)[1] if config.split_k > 1 or config.stream_k else ()
        ),
        parts=parts,
        posed=posed.problem,
        problem=problem,
        key=posed.key,
        tuned=posed.tuned,
        config=config,
        resources=resources,
        split=plan_split(problem, config, resources.wave(gpu)),
    )
    return fused.variant.complete(kernel)
