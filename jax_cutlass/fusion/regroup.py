"""Forms the regions of a whole program, once JAX's transformations are done with it.

By then a loss and its derivative lie side by side. So they get the same kernels, on whichever side of `grad` the
function was fused.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax import lax
from jax.extend import core
from jax.interpreters import partial_eval
from jax.sharding import AxisType

from jax_cutlass.fusion import alternatives, launches, scope, stages, sums
from jax_cutlass.fusion.chaining.loops import ChainingRewriter
from jax_cutlass.fusion.experts.gathers import with_gathers_in_regions
from jax_cutlass.fusion.experts.sums import with_ragged_sums
from jax_cutlass.fusion.idioms.rewrites import with_final_regions
from jax_cutlass.fusion.partition import partition
from jax_cutlass.fusion.prologues import with_prologues
from jax_cutlass.fusion.rewriter import BODIES, Rewriter
from jax_cutlass.fusion.softmax_calls import with_open_calls
from jax_cutlass.fusion.stacks.lean import with_lean_stacks
from jax_cutlass.fusion.symmetry.rewrite import with_symmetric_products
from jax_cutlass.ir.program import DOTS, IDENTITIES, Program, Step, Value, has_effects, holds, inline
from jax_cutlass.lowering.target import Target
from jax_cutlass.primitives.product import product_p
from jax_cutlass.primitives.region import region_p
from jax_cutlass.runtime import jax_internals

# These give equal results for equal operands. Another library's primitive may not, though it declares no effect.
_PURE = {each for each in vars(lax).values() if isinstance(each, core.Primitive)} | {product_p}
_PURE -= {lax.rng_uniform_p, lax.optimization_barrier_p}


def regrouped(closed: Any, target: Callable[[], Target]) -> Any:
    """Returns a new closed jaxpr without its dead code, and with the final regions in the code of fused functions.

    The regions are right on any device. Only a rewrite whose gain depends on the GPU asks for the `target`.
    """
    closed = jax_internals.expanded(closed)
    live, _ = partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(closed.jaxpr.outvars), instantiate=True)
    live = with_lean_stacks(live, Rewriter(lambda program: program.substituted(_dissolved)), target)
    distinct: dict[Hashable, Program] = {}
    grouper = alternatives.Grouper(target, partition, distinct)

    def regroup(with_chains: Callable[[Program], Program], program: Program) -> Program:
        program, _ = with_open_calls(program)
        # Merging undoes the copies that a derivative made in order to compute an epilogue again.
        program = with_final_regions(with_chains(program.substituted(_dissolved).merged(_context_if_pure)), target)
        program = with_gathers_in_regions(with_ragged_sums(program, target), target)
        program = with_symmetric_products(with_prologues(program, target, partition), target, partition)
        program = replace(program, steps=[_finished(step, distinct) for step in program.steps])
        return launches.with_shared_launches(sums.with_alternatives(program, grouper), grouper)

    rewriter = ChainingRewriter(lambda x, chaining: tracking_variation(functools.partial(regroup, chaining), x), target)
    return rewriter.rewrite(live.replace() if closed.jaxpr is closed else closed.replace(jaxpr=live))


def tracking_variation(transform: Callable[[Program], Program], program: Program) -> Program:
    """Returns the transformed program. If its types say which values vary between devices, so do those of new steps.

    JAX tracks that only while it traces a `shard_map`, so the transform then runs inside an empty one.
    """
    avals = (aval for aval in program.avals() if isinstance(aval, jax.core.ShapedArray))
    mesh = next((aval.sharding.mesh for aval in avals if aval.manual_axis_type.varying), None)
    if mesh is None:
        return transform(program)
    outer, found = mesh.update_axis_types(dict.fromkeys(mesh.manual_axes, AxisType.Auto)), list[Program]()
    inside = jax.shard_map(
        lambda: found.append(transform(program)), in_specs=(), out_specs=jax.P(), axis_names=set(mesh.manual_axes)
    )
    with jax.sharding.use_abstract_mesh(outer):
        jax.make_jaxpr(inside)()
    return found[0]


def _dissolved(step: Step, steps: list[Step]) -> Sequence[Value] | None:
    """Inlines a provisional region, or drops a step that only steers derivatives. Returns what replaces its results."""
    assert step.origin
    if step.primitive is region_p and scope.is_provisional(step.origin):
        inner: list[Step] = []
        results, names = inline(step.params["program"], step.inputs, inner), step.origin.source_info.name_stack
        for each in inner:
            each.origin = scope.renamed(each.origin or step.origin, names)
        steps += inner
        return results
    return step.inputs if step.name in IDENTITIES and scope.choice_of(step.origin) else None


def _context_if_pure(step: Step) -> Hashable:
    """Returns the options that the step was traced with, or None if it must not be merged with an equal step."""
    assert step.origin
    is_plain = step.primitive in _PURE and not has_effects(step) and not any(core.jaxprs_in_params(step.params))
    return step.origin.ctx if scope.choice_of(step.origin) and (is_plain or stages.is_elementwise(step)) else None


def _finished(step: Step, distinct: dict[Hashable, Program]) -> Step:
    """Returns the step without its marks, unless it hides a dot from fusion, which `explain` is to list.

    Equal regions get one program from `distinct`, so that they are planned and lowered once.
    """
    assert step.origin
    if step.name in DOTS or (step.name not in BODIES and holds(core.jaxprs_in_params(step.params), DOTS)):
        return step
    params = dict(step.params)
    if step.primitive is region_p and scope.is_provisional(step.origin):
        program = params["program"].undifferentiable()
        params["program"] = distinct.setdefault(program.signature(), program)
    origin = scope.renamed(step.origin, scope.names_of(step.origin))
    return type(step)(step.primitive, params, step.inputs, step.outputs, origin)
