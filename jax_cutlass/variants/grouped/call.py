"""Plans and launches the kernel of a grouped product."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import jax
import jax.numpy as jnp

from jax_cutlass.backends import kernels, launch
from jax_cutlass.epilogue.graph import Graph, Node, Output
from jax_cutlass.epilogue.simplify import simplify
from jax_cutlass.ir.program import Program, Step
from jax_cutlass.lowering import dispatch, outdated_entries
from jax_cutlass.lowering.dispatch import Decision
from jax_cutlass.lowering.kernel_call import Call
from jax_cutlass.lowering.target import Target
from jax_cutlass.plan import Config, Gpu
from jax_cutlass.primitives.product import Product, product_p, vary_alike
from jax_cutlass.runtime import environment, ffi
from jax_cutlass.variants.grouped.planning import COLUMNS, ROWS, TERMS, plan_members, suits_a_list, tile_list
from jax_cutlass.variants.grouped.primitive import grouped_p, pairs
from jax_cutlass.variants.grouped.variant import Grouped, Members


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
        return list(ffi.launch(kernels.emit(kernel), launch.recipe(kernel), stored, results, {}, self.spec.steady))


def planned(program: Program, target: Target) -> tuple[Program, list[Decision]]:
    """Gives each grouped step its call. A member that is sharded, huge or for XLA becomes a plain product."""
    steps, decisions = [], []
    for step in program.steps:
        if step.primitive is not grouped_p:
            steps.append(step)
            continue
        products = [Step(product_p, step.params, pair, [x]) for pair, x in zip(pairs(step.inputs), step.outputs)]
        joined = [x for x in products if _can_join(x, target)]
        joined = _of_one_precision(joined, target.gpu) if joined and target.gpu else joined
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
    return not alone and suits_a_list(*product.outputs[0].aval.shape)


def _of_one_precision(products: Sequence[Step], gpu: Gpu) -> list[Step]:
    """Returns the members that multiply in TF32, if there are any. Thin ones need full precision, and so run alone."""
    return [each for each in products if dispatch.math_of(each, gpu).unit == "tf32"] or list(products)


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
