"""Rewrites a region's program so that each product, with the elementwise work that follows it, is one kernel."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax.sharding import AbstractMesh

from jax_cutlass.backends import kernels
from jax_cutlass.backends.planning import MAX_PORTS, MAX_WORK
from jax_cutlass.epilogue import operations
from jax_cutlass.epilogue.build import Builder
from jax_cutlass.epilogue.extract import Epilogue
from jax_cutlass.epilogue.simplify import simplify, work
from jax_cutlass.fusion import alternatives
from jax_cutlass.fusion.absorbing import is_free, upstream
from jax_cutlass.fusion.dots import with_kernel_operands
from jax_cutlass.fusion.idioms.reductions import with_original_reductions
from jax_cutlass.fusion.idioms.states import with_states
from jax_cutlass.fusion.segments.graphs import SegmentBuilder
from jax_cutlass.fusion.segments.tracking import SegmentEpilogue, along_segments
from jax_cutlass.fusion.sources import stored_dtype
from jax_cutlass.fusion.stages import Stage, divide
from jax_cutlass.ir import views
from jax_cutlass.ir.program import Program, Step, Value, enclose
from jax_cutlass.lowering import dispatch, outdated_entries
from jax_cutlass.lowering.dispatch import Decision
from jax_cutlass.lowering.kernel_call import Call
from jax_cutlass.lowering.meshes.sharding import kernel_p
from jax_cutlass.lowering.target import Target
from jax_cutlass.plan.arch import Gpu
from jax_cutlass.primitives.product import Product, product_p
from jax_cutlass.runtime import environment
from jax_cutlass.variants.conv import rewriting as conv_rewriting
from jax_cutlass.variants.conv.joint import call as joint_call
from jax_cutlass.variants.gathered.primitives import combine_p
from jax_cutlass.variants.gathered.rewrite import with_gathered_operands
from jax_cutlass.variants.grouped import call as grouped_call
from jax_cutlass.variants.quantized import rewrite as quantized_rewrite
from jax_cutlass.variants.summed.ragged import with_summed_products

_NARROW_DTYPES = frozenset(map(jnp.dtype, operations.NARROW_FLOATS))


class _Overflow(Exception):
    """Signals an epilogue too large for a kernel. Its argument is the share of its steps that is worth trying next."""


class _Fitted(NamedTuple):
    """The call of a stage's kernel, the steps that XLA runs after it, and why those are not fused."""

    call: Step
    after: Sequence[Step]
    unfused: list[tuple[Step, str]]


def partition(program: Program, target: Target, reuse: Collection[int] = ()) -> tuple[Program, list[Decision]]:
    """Returns the program with kernel steps in place of products, and the decision for each product.

    The products that remain are computed by the plain JAX reference. Results may overwrite the inputs whose indices are
    in `reuse`.
    """
    if alternatives.has_alternatives(program):
        return alternatives.chosen(program, target, partition)
    program, grouped = grouped_call.planned(program.undifferentiable(), target)
    program = with_kernel_operands(program, target).merged(operations.is_elementwise)
    program = quantized_rewrite.on_values(quantized_rewrite.with_quantizers(program), target)
    program = with_gathered_operands(with_summed_products(program, target), target)
    program = with_states(program) if target.gpu and not environment.disabled() else program
    plan = functools.partial(_with_kernels, target, reuse)
    fused, decisions = conv_rewriting.planned(program, plan) if target.gpu else plan(program, {})
    fused, decisions = joint_call.joined(fused, decisions)
    return fused, grouped + decisions


def _with_kernels(
    target: Target, reuse: Collection[int], program: Program, declined: Mapping[Step, Decision]
) -> tuple[Program, list[Decision]]:
    """Partitions a program whose patterns have been rewritten. The products in `declined` stay with XLA."""
    undecided = (step for step in program.steps if step.primitive is product_p and step not in declined)
    fallbacks = {step: dispatch.fallback_reason(step, target) for step in undecided}
    decisions = [*declined.values(), *(Decision([step], reason) for step, reason in fallbacks.items() if reason)]
    products = {step for step, reason in fallbacks.items() if not reason}
    before, stages = divide(program, products, set(filter(operations.is_elementwise, program.steps)))
    planner, needed, steps = _Planner(program, target, stages), set(program.outputs), list[Step]()
    for stage in reversed(stages):  # The walk goes backwards, since a kernel writes only what later steps read.
        own, decided = planner.plan(stage, [value for value in stage.values() if value in needed])
        needed.update(value for step in own for value in step.inputs)
        steps += reversed(own)
        decisions += [replace(each, stage=stage.steps) for each in decided]
    fused = with_original_reductions(replace(program, steps=[*before, *reversed(steps)]).pruned())
    _alias(fused, [program.inputs[index] for index in reuse])
    return fused, sorted(decisions, key=lambda each: planner.positions[each.products[0]])


class _Planner:
    """Plans the kernel of each stage of a program."""

    def __init__(self, program: Program, target: Target, stages: Iterable[Stage]) -> None:
        self.program, self.target = program, target
        self.consumers, self.makers, self.returned = program.consumers(), program.makers(), set(program.outputs)
        self.positions = {step: index for index, step in enumerate(program.steps)}
        self.coarse = self._coarse()
        self.epilogues = {stage: stage.epilogue() for stage in stages}
        taken = {step for each in self.epilogues.values() for step in each.steps.values()}
        # These steps are neither products nor part of an epilogue.
        self.unclaimed = {step for step in program.steps if step not in taken and step.primitive is not product_p}
        self.from_xla = program.downstream(step.outputs[0] for step in filter(_needs_xla, self.unclaimed))

    def plan(self, stage: Stage, wanted: Sequence[Value]) -> tuple[list[Step], list[Decision]]:
        """Returns the steps that compute the wanted values of a stage, and what became of its products."""
        first, may_join = stage.products[0], _any_step
        if epilogue := along_segments(stage):
            if fitted := self._along_segments(stage, epilogue, wanted):
                call, after, unfused = fitted
                return [call, *after], [Decision(stage.products, None, call, unfused=unfused)]
            if first.params["spec"].loose:  # XLA's pass for the segments takes in the work that leads up to them.
                may_join = _is_narrow
        call, after, unfused = self._fitted(stage, wanted, may_join)
        planned, mesh = call.params["call"], call.params["mesh"]
        outdated_entries.warn(planned.spec, planned.kernel)
        if (reason := _why_declined(first, planned, mesh)) is None:
            return [call, *after], [Decision(stage.products, None, call, unfused=unfused)]
        if mesh and not first.params["spec"].variant.xla_can_partition():
            # The call is still divided over the mesh, and XLA computes each shard.
            call.params = {**call.params, "call": replace(planned, spec=replace(planned.spec, implementation="xla"))}
            return [call, *after], [Decision(stage.products, reason, declined=call)]
        decisions = [Decision([step], reason) for step in stage.products]
        decisions[0].declined = None if dispatch.why_too_large(first, planned) else call
        return list(Program((), [*stage.products, *stage.steps], ()).returning(wanted).steps), decisions

    def _along_segments(self, stage: Stage, epilogue: SegmentEpilogue, wanted: Sequence[Value]) -> _Fitted | None:
        """Returns the call that runs all of an epilogue along segments, or None if no kernel can, or none gains."""
        inside, (rest, results) = set(epilogue.steps.values()), _divided(stage, epilogue, wanted)
        if not all(epilogue.is_whole(value) or epilogue.is_small(value) for value in results):
            return None
        # A table is not computed again for each segment.
        absorbed = [x for x in self._absorbed(inside, False) if x not in inside and x.name != operations.UNSTACK]
        try:
            call, sources = self._call(stage.products, epilogue, absorbed, results)
        except (_Overflow, ValueError):  # If the plain epilogue's kernel refuses the config too, that raises.
            return None
        planned: Call = call.params["call"]
        spills = planned.may_use_xla and planned.kernel.resources.spare_registers < 0
        if (spills or planned.kernel.unfused) and not planned.kernel.tuned:
            return None
        # Even an explicit operation must gain, since it can still have a kernel for the work before the segments.
        gaining = replace(planned, spec=replace(planned.spec, for_gain=True))
        if _why_declined(stage.products[0], gaining, call.params["mesh"]):
            return None
        outdated_entries.warn(planned.spec, planned.kernel)
        return _Fitted(call, rest, self._unfused(epilogue, sources))

    def _fitted(self, stage: Stage, wanted: Sequence[Value], may_join: Callable[[Step], bool]) -> _Fitted:
        """Returns the call of the longest epilogue that fits, and whose steps may all join it.

        An epilogue that is too large first gives up the outside steps that compute, and then its own last steps.
        """
        epilogue, computing = self.epilogues[stage] if may_join is _any_step else stage.epilogue(may_join), True
        while True:
            inside, (rest, results) = set(epilogue.steps.values()), _divided(stage, epilogue, wanted)
            try:
                call, sources = self._call(stage.products, epilogue, self._absorbed(inside, computing), results)
                return _Fitted(call, rest, self._unfused(epilogue, sources))
            except _Overflow as overflow:
                share = 1 if computing else overflow.args[0]
                epilogue, computing = stage.epilogue(may_join, int(len(epilogue.steps) * share)), False

    def _unfused(self, epilogue: Epilogue, sources: Sequence[Value]) -> list[tuple[Step, str]]:
        """Returns the steps that XLA runs for the kernel's inputs or on its results, each with the reason."""
        ahead = self._in_order(filter(_needs_xla, upstream(sources, self.makers, self.unclaimed.__contains__)))
        unfused = [(step, operations.refusal(step) or "") for step in ahead]
        # Reshaping a result is free, and the pass that combines the rows of experts is no part of an epilogue.
        refused = ((step, why) for step, why in epilogue.refused.items() if step.primitive is not combine_p)
        return unfused + [(x, why) for x, why in refused if x.name != "reshape" or self.consumers[x.outputs[0]]]

    def _call(
        self, products: Sequence[Step], epilogue: Epilogue, absorbed: Sequence[Step], results: list[Value]
    ) -> tuple[Step, list[Value]]:
        """Plans a kernel, and returns the step that calls it with its epilogue's inputs. It may raise `_Overflow`."""
        step = products[0]
        spec: Product = step.params["spec"]
        assert self.target.gpu
        math = dispatch.math_of(step, self.target.gpu)
        coarse = [x for x in results if x in self.coarse]
        lhs, rhs = (views.labels_of(views.label(*each)) for each in zip(step.inputs, (spec.lhs, spec.rhs)))
        sizes: Mapping[int, int] = dispatch.sizes_of(step)
        if isinstance(epilogue, SegmentEpilogue):
            builder = SegmentBuilder(epilogue, results, math.accumulator, max(sizes) + 1)
            traced, sources = builder.build(absorbed, coarse)
            lhs, rhs, sizes = builder.split(lhs), builder.split(rhs), {**sizes, **builder.sizes}
        else:
            stored = functools.partial(spec.variant.epilogue_input, step, self.makers)
            traced, sources = Builder(epilogue, results, math.accumulator, stored).build(absorbed, coarse)
        converted = (stored_dtype(x, self.makers) or known for x, known in zip(step.inputs, spec.sources))
        spec = replace(spec, lhs=lhs, rhs=rhs, sharding=None, sources=tuple(converted))
        spec, traced, sizes = spec.variant.for_kernel(step, spec, traced, sizes)
        graph = simplify(traced, spec.loose)
        names = tuple(node.op for node in traced.nodes if node.args)
        invariant = environment.batch_invariant()
        fused = kernels.FusedProduct(spec.lhs, spec.rhs, math, graph, spec.variant, spec.conjugates, invariant, names)
        try:
            kernel, spec = _planned(sizes, fused, self.target.gpu, spec)
        except kernels.TooLarge:
            far_over = len(graph.inputs) + len(graph.outputs) > 2 * MAX_PORTS or work(graph) > 2 * MAX_WORK
            raise _Overflow(1 / 2 if far_over else 7 / 8) from None
        extras = [products[weight].inputs[2 + spec.variant.operands.index(x)] for x, weight in fused.extras]
        params = {
            "call": Call(kernel, replace(spec, out=graph.labels), traced),
            "mesh": dispatch.mesh_of(step, self.target),
            "results": tuple(value.aval for value in results),
        }
        operands = [step.inputs[0], *(each.inputs[1] for each in products), *sources, *extras]
        return Step(kernel_p, params, operands, results), sources

    def _absorbed(self, epilogue: Collection[Step], computing: bool) -> list[Step]:
        """Returns the steps before the epilogue that save XLA a pass over memory if the kernel runs them.

        Those are the free steps and, if `computing` is set, those whose results only this kernel needs.
        """
        inside, read = set(epilogue), [value for step in epilogue for value in step.inputs]

        def is_private(step: Step) -> bool:
            alone = all(x not in self.returned and inside.issuperset(self.consumers[x]) for x in step.outputs)
            if alone and self._can_absorb(step):
                inside.add(step)
            return step in inside

        private = upstream(read if computing else (), self.makers, is_private).difference(epilogue)
        return self._in_order(
            upstream(read, self.makers, lambda x: x in private or (is_free(x) and self._can_absorb(x)))
        )

    def _can_absorb(self, step: Step) -> bool:
        if step not in self.unclaimed:
            return False
        if views.is_view(step) or step.name == operations.UNSTACK:
            return not operations.dtype_refusal(step)
        # XLA makes a pass for such a mask anyway, and a mask is the least that it can write.
        return not operations.refusal(step) and not (
            step.outputs[0] in self.from_xla and step.outputs[0].aval.dtype == bool
        )

    def _in_order(self, steps: Iterable[Step]) -> list[Step]:
        return sorted(steps, key=self.positions.__getitem__)

    def _coarse(self) -> set[Value]:
        """Returns the values that are only ever seen after rounding to a 16-bit float."""
        found: set[Value] = set()

        def passes_on(step: Step) -> bool:
            keeps = views.is_view(step) or step.name in ("convert_element_type", "reduce_sum")
            return keeps and step.outputs[0] in found

        for value in (value for step in reversed(self.program.steps) for value in step.outputs):
            narrow = getattr(value.aval, "dtype", None) in _NARROW_DTYPES
            if narrow or (value not in self.returned and all(map(passes_on, self.consumers[value]))):
                found.add(value)
        return found


def _divided(stage: Stage, epilogue: Epilogue, wanted: Sequence[Value]) -> tuple[Sequence[Step], list[Value]]:
    """Returns the steps that XLA runs after the epilogue for the wanted values, and the results of its kernel."""
    inside = set(epilogue.steps.values())
    rest = Program((), [step for step in stage.steps if step not in inside], ()).returning(wanted).steps
    read = {*wanted, *enclose(rest, ()).inputs}
    return rest, [value for value in (*epilogue.products, *epilogue.steps) if value in read]


def _why_declined(product: Step, call: Call, mesh: AbstractMesh | None) -> str | None:
    """Returns why the planned kernel is not to run, if it is not."""
    return dispatch.why_too_large(product, call) or dispatch.why_slower(product, call, sharded=mesh is not None)


def _any_step(step: Step) -> bool:
    return True


def _is_narrow(step: Step) -> bool:
    """Returns whether a kernel that stops after the step writes no more than before it."""
    return not operations.widens(step) and step.name not in operations.REDUCTIONS


def _planned(
    sizes: Mapping[int, int], fused: kernels.FusedProduct, gpu: Gpu, spec: Product
) -> tuple[kernels.Kernel, Product]:
    """Returns the planned kernel and its spec. A gradient drops an inherited config that does not suit it."""
    try:
        return kernels.plan(sizes, fused, gpu, spec.config), spec
    except ValueError:
        if not (spec.derived and spec.config):
            raise
    return kernels.plan(sizes, fused, gpu, None), replace(spec, config=None)


def _needs_xla(step: Step) -> bool:
    """Returns whether the step makes a non-scalar array by work that is not elementwise, free or a product."""
    free = step.name in ("iota", "reshape", operations.STACK, operations.UNSTACK) or step.primitive is product_p
    return not (free or operations.is_elementwise(step)) and any(value.aval.ndim for value in step.outputs)


def _alias(fused: Program, reusable: Sequence[Value]) -> None:
    """Lets a result overwrite an input that nothing else reads: one that was offered, or another kernel's result.

    Each warp reads its part of an input before it writes that part of a result.
    """
    readers = fused.readers()
    calls = [step for step in fused.steps if step.primitive is kernel_p]
    free = {value for value in (*reusable, *(x for call in calls for x in call.outputs)) if readers[value] == 1}
    for call in calls:
        kernel: kernels.Kernel = call.params["call"].kernel
        aliases: dict[int, int] = {}
        for position, result in enumerate(kernel.outputs):
            for index, source in enumerate(kernel.inputs, start=len(kernel.operands)):
                output = kernel.graph.outputs[position]
                whole = not (output.reduction or kernel.graph.is_per_segment(output))
                if whole and source == result and call.inputs[index] in free and index not in aliases:
                    aliases[index] = position
                    break
        call.params = {**call.params, "call": replace(call.params["call"], aliases=tuple(aliases.items()))}
