"""Plans a grouped product: several products of one dtype and layout, whose tiles the host lists for one launch."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jax_cutlass.backends.backend import backend_of
from jax_cutlass.backends.choice import choose
from jax_cutlass.backends.fused_product import FusedProduct
from jax_cutlass.backends.kernel import Kernel
from jax_cutlass.backends.key import key_of
from jax_cutlass.backends.planning import pose
from jax_cutlass.backends.ports import Kind
from jax_cutlass.backends.structs import ITEM
from jax_cutlass.plan.arch import Gpu
from jax_cutlass.plan.config import Config
from jax_cutlass.plan.problem import Problem, ceil_div
from jax_cutlass.plan.split_k import Split
from jax_cutlass.variants.grouped.variant import Members

MAX_MEMBERS = 64  # One launch's parameters can hold the tensor maps of this many.
# The host lists this many tiles of 128 by 128 for a member at most. A product with more fills a GPU by itself.
MAX_MEMBER_TILES = 2**14
ROWS, COLUMNS, TERMS = range(3)  # These are a member's labels.


def suits_a_list(rows: int, columns: int) -> bool:
    """Returns whether a product is small enough to be a member of a grouped one."""
    return ceil_div(rows, 128) * ceil_div(columns, 128) <= MAX_MEMBER_TILES


def plan_members(
    shapes: Sequence[tuple[int, int, int]], fused: FusedProduct, gpu: Gpu, config: Config | None
) -> Kernel:
    """Plans one kernel for members with these m, n and k. It is based on a member whose result is least aligned."""
    drafts = {shape: pose(dict(enumerate(shape)), fused, gpu, config) for shape in dict.fromkeys(shapes)}

    def joined(problems: Sequence[Problem]) -> Problem:
        largest = max(problems, key=lambda each: (each.m * each.n * each.k, each.m, each.n))
        alignments = {name: min(getattr(each, name) for each in problems) for name in ("alignment_a", "alignment_b")}
        return Members.like(largest, members=tuple(shapes), **alignments)

    posed = joined([each.problem for each in drafts.values()])
    key = key_of(posed, drafts[shapes[0]].layout, fused)
    config, tuned = (config, None) if config else choose(posed, key, gpu)
    distinct = {shape: backend_of(config).plan(draft, config) for shape, draft in drafts.items()}
    members = [distinct[shape] for shape in shapes]
    problem = joined([each.problem for each in members])
    return replace(
        max(members, key=lambda each: each.ports[0].kind is Kind.DIRECT_OUTPUT),
        posed=posed,
        problem=problem,
        key=key,
        tuned=tuned,
        split=Split(problem.tiles(config)),
        members=tuple(members),
    )


def tile_list(kernel: Kernel) -> np.ndarray:
    """Returns the work tiles, as Items of common/list.cuh. The longest sums come first, so the last are short."""
    config, shape = kernel.config, kernel.resources.shape
    size = shape.rows * shape.cluster_rows, shape.columns * shape.cluster_columns
    parts = []
    for index, member in sorted(enumerate(kernel.members), key=lambda each: -each[1].problem.k):
        problem = member.problem
        tiles = np.indices(problem.tile_grid(config)).reshape(2, -1)
        across, along = tiles if config.raster == "m" else tiles[::-1]
        tiles = tiles[:, np.lexsort((across, along, across // config.band))]
        items = np.zeros(tiles.shape[1], ITEM)
        items["row"], items["column"], items["outer"][:, 0] = tiles[0] * size[0], tiles[1] * size[1], index
        items[["m", "n", "last", "steps"]] = problem.m, problem.n, problem.k, problem.steps
        parts.append(items.view((np.int32, ITEM.itemsize // 4)))
    return np.concatenate(parts)
