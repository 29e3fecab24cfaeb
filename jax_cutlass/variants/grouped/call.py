"""Plans and launches a grouped product: several products of one dtype and layout, whose tiles the host lists."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutlass.backends import kernels, launch, planning
from jax_cutlass.backends.backend import backend_of
from jax_cutlass.backends.key import key_of
from jax_cutlass.backends.ports import Kind
from jax_cutlass.backends.structs import ITEM
from jax_cutlass.epilogue.graph import Graph, Node, Output
from jax_cutlass.epilogue.simplify import simplify
from jax_cutlass.ir.program import Program, Step
from jax_cutlass.lowering import dispatch, outdated_entries
from jax_cutlass.lowering.dispatch import Decision
from jax_cutlass.lowering.kernel_call import Call
from jax_cutlass.lowering.target import Target
from jax_cutlass.plan import Config, Gpu, Problem, Split, ceil_div
from jax_cutlass.primitives.product import Product, product_p, vary_alike
from jax_cutlass.runtime import environment, ffi
from jax_cutlass.variants.grouped.primitive import COLUMNS, ROWS, TERMS, grouped_p, pairs
from jax_cutlass.variants.grouped.variant import Grouped, Members

# The host lists this many tiles of 128 by 128 for a member at most. A product with more fills a GPU by itself.
_MAX_MEMBER_TILES = 2**14


class GroupedCall(Call):
    """The call of a grouped kernel. Its operands are the left and the right one of each member in turn."""

    @property
    def members(self) -> list[Call]:
        return [Call(member, self.spec, self.traced) for member in self.kernel.members]

    def configured(self, config: Config) -> Call:
        kernel, shapes = self.kernel, cast(Members, self.kernel.posed).members
        return replace(self, kernel=plan_members(shapes, kernel.fused, kernel.gpu, config))

    def in_xla(self, operands: Sequence[jax.Array]) -> list[jax.Array]:
        return [x for member, pair in zip(self.members, pairs(operands)) for x in member.in_xla(pair)]

    def launch(self, operands: Sequence[jax.Array]) -> list[jax.Array]:
        kernel = self.kernel
        stored = [x for member, pair in zip(self.members, pairs(operands)) for x in member.stored(pair)]
        results = [jax.ShapeDtypeStruct((x.problem.m, x.problem.n), self.spec.dtype) for x in kernel.members]
        stored = vary_alike(*stored, jnp.asarray(tile_list(kernel)))
        written = ffi.launch(kernels.emit(kernel), launch.recipe(kernel), stored, results, {}, self.spec.steady)
        return self.guarded(written)


def planned(program: Program, target: Target) -> tuple[Program, list[Decision]]:
    """Gives each grouped step its call. A member that is sharded, huge or for XLA becomes a plain product."""
    steps, decisions = [], []
    for step in program.steps:
        if step.primitive is not grouped_p:
            steps.append(step)
            continue
        products = [Step(product_p, step.params, pair, [x]) for pair, x in zip(pairs(step.inputs), step.outputs)]
        joined = [x for x in products if _can_join(x, target)]
        # Beside members that multiply in TF32, thin ones run alone, since they need full precision.
        joined = [x for x in joined if target.gpu and dispatch.math_of(x, target.gpu).unit == "tf32"] or joined
        steps += [each for each in products if each not in joined]
        if joined:
            call = _call(joined, target)
            inputs, outputs = [x for each in joined for x in each.inputs], [each.outputs[0] for each in joined]
            steps.append(Step(grouped_p, {"call": call, "mesh": None}, inputs, outputs))
            slower = dispatch.why_slower(joined[0], call, sharded=False)
            decisions.append(Decision(joined, slower, *((None, steps[-1]) if slower else (steps[-1], None))))
    return replace(program, steps=steps), decisions


def _can_join(product: Step, target: Target) -> bool:
    alone = dispatch.fallback_reason(product, target) or dispatch.mesh_of(product, target)
    rows, columns = product.outputs[0].aval.shape
    return not alone and ceil_div(rows, 128) * ceil_div(columns, 128) <= _MAX_MEMBER_TILES


def run(*operands: jax.Array, call: Call, **_: Any) -> list[jax.Array]:
    return call.run(operands)


def _call(products: Sequence[Step], target: Target) -> GroupedCall:
    assert target.gpu
    spec: Product = products[0].params["spec"]
    math, dtype = dispatch.math_of(products[0], target.gpu), spec.dtype.name
    nodes = Node("accumulator", math.accumulator, attribute=0), Node("convert_element_type", dtype, (0,))
    graph = Graph(nodes, (), (Output((1,), dtype, spec.out, coarse=False),), spec.out, accumulator=math.accumulator)
    fused = kernels.FusedProduct(
        spec.lhs, spec.rhs, math, simplify(graph), Grouped(), invariant=environment.batch_invariant()
    )
    shapes = [(sizes[ROWS], sizes[COLUMNS], sizes[TERMS]) for sizes in map(dispatch.sizes_of, products)]
    kernel = plan_members(shapes, fused, target.gpu, spec.config)
    outdated_entries.warn(spec, kernel)
    return GroupedCall(kernel, replace(spec, sharding=None, variant=Grouped()), graph)


def plan_members(
    shapes: Sequence[tuple[int, int, int]], fused: kernels.FusedProduct, gpu: Gpu, config: Config | None
) -> kernels.Kernel:
    """Plans one kernel for members with these m, n and k. It is based on a member whose result is least aligned."""
    drafts = {shape: planning.pose(dict(enumerate(shape)), fused, gpu, config) for shape in dict.fromkeys(shapes)}

    def joined(problems: Sequence[Problem]) -> Problem:
        largest = max(problems, key=lambda each: (each.m * each.n * each.k, each.m, each.n))
        alignments = {name: min(getattr(each, name) for each in problems) for name in ("alignment_a", "alignment_b")}
        return Members.like(largest, members=tuple(shapes), **alignments)

    posed = joined([each.posed for each in drafts.values()])
    key = key_of(replace(drafts[shapes[0]], posed=posed))
    config, tuned = (config, None) if config else planning.choose_config(posed, key, gpu)
    distinct = {shape: backend_of(config).plan(draft, config) for shape, draft in drafts.items()}
    members = tuple(distinct[shape] for shape in shapes)
    problem = joined([each.problem for each in members])
    base = max(members, key=lambda each: each.ports[0].kind is Kind.DIRECT_OUTPUT)
    split = Split(problem.tiles(config))
    return replace(base, posed=posed, problem=problem, key=key, tuned=tuned, split=split, members=members)


def tile_list(kernel: kernels.Kernel) -> np.ndarray:
    """Returns the list of common/tile_list.cuh. The longest sums come first, so the last work tiles are short."""
    config, size = kernel.config, kernel.resources.shape.cluster_tile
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
