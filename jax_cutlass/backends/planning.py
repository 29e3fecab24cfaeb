"""Folds a fused product into a problem, chooses its config, and places its arrays."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace

import jax.numpy as jnp

from jax_cutlass.backends import estimate, heuristic, segments
from jax_cutlass.backends.backend import backend_of
from jax_cutlass.backends.kernel import Draft, FusedProduct, Kernel
from jax_cutlass.backends.key import key_of
from jax_cutlass.backends.ports import STORES, Kind, Parts, can_stage, connect, item_sizes
from jax_cutlass.epilogue.graph import Graph
from jax_cutlass.epilogue.operations import EXPONENTIALS, MOMENTS
from jax_cutlass.epilogue.simplify import work
from jax_cutlass.plan import Config, Demands, Gpu, Layout, Problem, tuning_file
from jax_cutlass.plan.layout import OUTER, PAIR
from jax_cutlass.plan.resources import allocate
from jax_cutlass.plan.tuning_file import Tuned
from jax_cutlass.runtime import toolchain

MAX_PORTS, MAX_WORK = 24, 1024
_STATE_WORDS = {EXPONENTIALS: 3, MOMENTS: 5}  # A state takes the registers of so many plain reductions.


class TooLarge(Exception):
    """Raised when an epilogue is more than one kernel can hold."""


def plan(sizes: Mapping[int, int], fused: FusedProduct, gpu: Gpu, config: Config | None) -> Kernel:
    """Plans the product's kernel. With no config, the tuning file or else the heuristic chooses one."""
    draft = pose(sizes, fused, gpu, config)
    if config:
        return backend_of(config).plan(draft, config)
    config, tuned = choose_config(draft.posed, draft.key, gpu)
    if not (tuned and tuned.entry.config):
        own, are_best = fused.variant.own_configs(draft)
        config = own[0] if are_best else config
    return backend_of(config).plan(replace(draft, tuned=tuned), config)


def pose(sizes: Mapping[int, int], fused: FusedProduct, gpu: Gpu, config: Config | None) -> Draft:
    """Folds the product into a problem, and names that. Raises TooLarge if no kernel holds the epilogue."""
    variant = fused.variant
    sizes = {**sizes, **{label: extent for each in variant.operands for label, extent in each.sizes(sizes).items()}}
    drafts = [_draft(layout, fused, gpu) for layout in variant.folds(sizes, fused, gpu, config)]
    first, *others = _holding_segments(drafts, config) if fused.graph.segment else drafts
    # A tuning entry keeps the layout that it was timed with.
    if not others or any(tuning_file.find(gpu.model, first.key)):
        return first
    return min([first, *others], key=_untuned_cycles)


def _holding_segments(drafts: list[Draft], config: Config | None) -> list[Draft]:
    """Returns the drafts whose segments an offered config holds, and of those the ones that suit `config`, if any."""
    if not (drafts := [draft for draft in drafts if heuristic.can_run(draft.posed, draft.gpu)]):
        raise TooLarge
    allocated = (config and allocate(config, x.posed.math, x.posed.demands, x.gpu.architecture) for x in drafts)
    return [draft for draft, each in zip(drafts, allocated) if not isinstance(each, str)] or drafts


def _untuned_cycles(draft: Draft) -> float:
    config = heuristic.choose(draft.posed, draft.gpu)
    return estimate.cycles(backend_of(config).plan(draft, config))


def _draft(layout: Layout, fused: FusedProduct, gpu: Gpu) -> Draft:
    graph, variant = fused.graph, fused.variant
    interleaved = graph.accumulators == 2 and layout.roles_of(fused.rhs)[-2:] == ("n", PAIR)
    k_repeats = layout.extent(OUTER[0]) if layout.sums_outer else 1
    dense = Problem(
        m=layout.extent("m"),
        n=layout.extent("n") * graph.accumulators,
        k=layout.extent("k"),
        batch=math.prod(map(layout.extent, OUTER)) // k_repeats * layout.phases,
        k_repeats=k_repeats,
        math=fused.math,
        demands=replace(_demands(graph, interleaved, layout), policies=variant.policies),
        invariant=fused.invariant,
    )
    draft = Draft(gpu, fused, layout, variant.problem(dense, layout))
    draft = replace(draft, posed=draft.place_operands(None, None)[0])
    return replace(draft, key=key_of(draft))


def _demands(graph: Graph, interleaved: bool, layout: Layout) -> Demands:
    """Returns what the epilogue demands of a kernel, or raises `TooLarge` if no kernel can meet that."""
    _, ports = connect(graph, layout, Parts(), tma=True)

    def count(*kinds: Kind) -> int:
        return len(item_sizes(ports, *kinds))

    reducing = Kind.REDUCTION, Kind.SEGMENT_OUTPUT
    column_sums = len({port.buffer for port in ports if port.reduced == ("m",)})
    demands = Demands(
        loads=item_sizes(ports, Kind.MAPPED_INPUT),
        stores=item_sizes(ports, *STORES),
        direct_loads=count(Kind.DIRECT_INPUT, Kind.SCATTERED_INPUT),
        direct_stores=count(Kind.DIRECT_OUTPUT, Kind.WIDE_OUTPUT, Kind.SCATTERED_ITEMS),
        row_vectors=count(Kind.ROW_VECTOR),
        column_vectors=count(Kind.COLUMN_VECTOR),
        reductions=sum(_STATE_WORDS.get(x.reduction or "", 1) for x in ports if x.kind in reducing),
        column_sums=column_sums if column_sums > 1 else 0,
        work=work(graph),
        halves=graph.accumulators,
        interleaved=interleaved,
        width=max(1, *(jnp.dtype(node.dtype).itemsize // 4 for node in graph.nodes)),
        group_mode=layout.group_mode,
        segments=segments.demands(graph, layout, ports),
    )
    if len(ports) > MAX_PORTS or demands.work > MAX_WORK or not can_stage((), demands.stores):
        raise TooLarge
    return demands


def choose_config(problem: Problem, key: str, gpu: Gpu) -> tuple[Config, Tuned | None]:
    """Returns the config, and the tuning entry if one was used. An unusable entry is skipped with a warning."""
    for file, entry in tuning_file.find(gpu.model, key):
        try:
            config = heuristic.choose(problem, gpu) if entry.config is None else _usable(entry.config, problem, gpu)
            backend_of(config).check_tools()
        except toolchain.ToolchainError as error:
            if entry.path == "xla":
                return heuristic.choose(problem, gpu), Tuned(file, replace(entry, config=None))
            warnings.warn(f'The entry for "{key}" in the tuning file {file} is skipped. {error}', stacklevel=1)
        except ValueError as error:
            tuning_file.warn_skipped(file, key, str(error))
        else:
            return config, Tuned(file, entry)
    return heuristic.choose(problem, gpu), None


def _usable(name: str, problem: Problem, gpu: Gpu) -> Config:
    """Returns the config with that name, or raises a ValueError that says why it cannot run the problem."""
    try:
        config = Config.parse(name)
    except ValueError as error:
        raise ValueError(f"its config {name!r} does not exist ({error})") from None
    if isinstance(reason := allocate(config, problem.math, problem.demands, gpu.architecture), str):
        raise ValueError(f"its config {name!r} {reason}")
    if problem.invariant and not heuristic.is_invariant(problem, config, gpu):
        raise ValueError(f"its config {name!r} is not batch-invariant")
    return config
