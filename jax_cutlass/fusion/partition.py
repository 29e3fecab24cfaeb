"""Rewrites a program so that each product, with the elementwise work that follows it, is one kernel.

A step can join only the latest kernel that it depends on, and only if it needs nothing that XLA computes
from that kernel's results. Then no cycle can form, and one pass over the program finds every epilogue.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import jax.numpy as jnp

from jax_cutlass.backends import kernels
from jax_cutlass.backends.planning import MAX_PORTS, MAX_WORK
from jax_cutlass.epilogue import operations
from jax_cutlass.epilogue.build import build
from jax_cutlass.epilogue.extract import Epilogue
from jax_cutlass.epilogue.simplify import simplify, work
from jax_cutlass.fusion.dots import with_kernel_dtypes, without_conjugates, without_transposes
from jax_cutlass.fusion.pairing import pair_up
from jax_cutlass.ir import views
from jax_cutlass.ir.program import Program, Step, Value
from jax_cutlass.lowering import accuracy, dispatch
from jax_cutlass.lowering.dispatch import Decision
from jax_cutlass.lowering.kernel_call import Call
from jax_cutlass.lowering.meshes.sharding import kernel_p
from jax_cutlass.lowering.target import Target
from jax_cutlass.plan.arch import Gpu
from jax_cutlass.primitives.product import Product, product_p
from jax_cutlass.runtime import environment
from jax_cutlass.variants.conv import to_gemm
from jax_cutlass.variants.grouped import call as grouped_call
from jax_cutlass.variants.quantized import rewrite as quantized_rewrite

_NARROW_DTYPES = frozenset(map(jnp.dtype, operations.NARROW_FLOATS))
_FULL = (
    f"the epilogue has more than one kernel holds, which is {MAX_PORTS} arrays, {MAX_WORK} instructions for each "
    "element, and the results that its shared memory can stage"
)


@dataclass(eq=False)
class _Stage:
    """A kernel, and the steps that XLA runs between it and the next one."""

    decision: Decision
    epilogue: Epilogue
    after: list[Step] = field(default_factory=list)


class _Overflow(Exception):
    """Signals an epilogue too large for a kernel. Its arguments are the product and a lower limit on its steps."""


def fuse(program: Program, target: Target, reuse: Collection[int] = ()) -> tuple[Program, list[Decision]]:
    """Returns the program with kernel steps in place of products, and the decision for each product.

    The products that remain are computed by the plain JAX reference. Results may overwrite the inputs whose indices are
    in `reuse`.
    """
    program, grouped = grouped_call.planned(program.undifferentiable(), target)
    program = without_conjugates(without_transposes(with_kernel_dtypes(program))).merged(operations.is_elementwise)
    program = quantized_rewrite.on_values(quantized_rewrite.with_quantizers(program), target)
    program = to_gemm.prepared(program) if target.gpu else program
    fallbacks = {step: dispatch.fallback_reason(step, target) for step in program.steps if step.primitive is product_p}
    program, pairs = pair_up(program, [step for step, reason in fallbacks.items() if reason is None])
    limits: dict[Step, int] = {}
    declined: dict[Step, Step | None] = {}
    while True:
        fuser = _Fuser(program, target, fallbacks, pairs, limits)
        try:
            fused = fuser.rewrite()
        except _Overflow as overflow:
            limits.update([overflow.args])
            continue
        too_large = _reasons(fuser.decisions, _why_too_large)
        slower = _reasons(fuser.decisions, _why_slower) | too_large
        on_shards = {x: slower.pop(tuple(x.products)) for x in fuser.decisions if _is_shared_out(x, slower)}
        if slower:
            tunable = slower.keys() - too_large.keys()
            declined |= {each.products[0]: each.call for each in fuser.decisions if tuple(each.products) in tunable}
            fallbacks |= {step: reason for steps, reason in slower.items() for step in steps}
            pairs = {first: second for first, second in pairs.items() if (first, second) not in slower}
            continue
        for decision in fuser.decisions:
            decision.declined = declined.get(decision.products[0])
        for decision, reason in on_shards.items():
            _leave_shards_to_xla(decision, reason)
        _alias(fused, [program.inputs[index] for index in reuse])
        return fused, grouped + fuser.decisions


def _reasons(decisions: Sequence[Decision], why: Callable[[Step, Step], str | None]) -> dict[tuple[Step, ...], str]:
    """Returns the reasons that `why` gives against the planned kernels, keyed by each kernel's products."""
    return {tuple(x.products): reason for x in decisions if x.call and (reason := why(x.products[0], x.call))}


def _why_too_large(product: Step, call: Step) -> str | None:
    return dispatch.why_too_large(product, call.params["call"])


def _why_slower(product: Step, call: Step) -> str | None:
    return dispatch.why_slower(product, call.params["call"], sharded=call.params["mesh"] is not None)


def _is_shared_out(decision: Decision, slower: Collection[tuple[Step, ...]]) -> bool:
    """Returns whether XLA is to compute the product on a mesh, but must not partition it by itself."""
    unsafe = not decision.products[0].params["spec"].variant.xla_can_partition() and tuple(decision.products) in slower
    return bool(unsafe and decision.call and decision.call.params["mesh"])


def _leave_shards_to_xla(decision: Decision, reason: str) -> None:
    """Changes a decision so that its call is still divided over the mesh, but XLA computes each shard."""
    step = decision.call
    assert step
    call: Call = step.params["call"]
    step.params = {**step.params, "call": replace(call, spec=replace(call.spec, implementation="xla"))}
    decision.fallback, decision.declined, decision.call = reason, step, None


class _Fuser:
    """Makes one attempt to divide a program's steps between kernels and XLA.

    The epilogue of a product in `limits` takes at most that many steps, and absorbs no outside step that computes.
    """

    def __init__(
        self,
        program: Program,
        target: Target,
        fallbacks: Mapping[Step, str | None],
        pairs: Mapping[Step, Step],
        limits: Mapping[Step, int],
    ) -> None:
        self.program, self.target, self.limits = program, target, limits
        self.consumers = program.consumers()
        self.coarse = self._coarse()
        self.decisions: list[Decision] = []
        self.before: list[Step] = []  # These steps depend on no kernel.
        self.stages: list[_Stage] = []
        self.latest: dict[Value, int] = {}  # This is the index of the last stage that each value depends on.
        self.unclaimed: list[Step] = []  # No epilogue took these steps.
        for step in program.steps:
            if step in pairs.values():
                continue
            if step in fallbacks:
                self.decisions.append(Decision([step, pairs[step]] if step in pairs else [step], fallbacks[step]))
            if step in fallbacks and fallbacks[step] is None:
                self._open(self.decisions[-1])
            else:
                self._assign(step)

    def _open(self, decision: Decision) -> None:
        """Starts a new stage for the decision's products."""
        results = [step.outputs[0] for step in decision.products]
        spec: Product = decision.products[0].params["spec"]
        columns = tuple(label for label in spec.rhs if label not in spec.lhs) if spec.variant.can_gate else ()
        self.latest.update(dict.fromkeys(results, len(self.stages)))
        unreduced = functools.partial(dispatch.why_unreduced, decision.products[0])
        self.stages.append(_Stage(decision, Epilogue(results, views.label(results[0], spec.out), columns, unreduced)))

    def _assign(self, step: Step) -> None:
        """Adds the step to the epilogue of the latest kernel that it depends on, or else leaves it to XLA."""
        index = max((self.latest.get(value, -1) for value in step.inputs), default=-1)
        self.latest.update(dict.fromkeys(step.outputs, index))
        if index >= 0 and step.primitive is not product_p:
            stage = self.stages[index]
            held = [value in stage.epilogue.axes for value in step.inputs if self.latest.get(value) == index]
            if any(held):
                if not all(held):
                    reason = "it needs a value that XLA finishes from the whole product"
                elif len(stage.epilogue.steps) >= self.limits.get(
                    stage.decision.products[0], len(self.program.steps) * 2
                ):
                    reason = _FULL
                elif (refusal := stage.epilogue.extend(step)) is None:
                    return
                else:
                    reason = refusal
                if step.name != "reshape" or self.consumers[step.outputs[0]]:  # Reshaping a result is free.
                    stage.decision.unfused.append((step, reason))
        self.unclaimed.append(step)
        (self.stages[index].after if index >= 0 else self.before).append(step)

    def rewrite(self) -> Program:
        """Returns the program with one kernel step for each stage, and without dead steps."""
        # The walk goes backwards, since a kernel writes only what later steps turn out to read.
        needed, steps = set(self.program.outputs), []

        def keep(step: Step) -> None:
            if not needed.isdisjoint(step.outputs):
                steps.append(step)
                needed.update(step.inputs)

        for stage in reversed(self.stages):
            for step in reversed(stage.after):
                keep(step)
            epilogue = stage.epilogue
            stage.decision.call = self._call(stage, [x for x in (*epilogue.products, *epilogue.steps) if x in needed])
            keep(stage.decision.call)
        for step in reversed(self.before):
            keep(step)
        return Program(self.program.inputs, steps[::-1], self.program.outputs)

    def _call(self, stage: _Stage, results: list[Value]) -> Step:
        """Plans the stage's kernel and returns the step that calls it. Raises `_Overflow` if it is too large."""
        step = stage.decision.products[0]
        spec: Product = step.params["spec"]
        absorbed = self._absorbed(stage.epilogue, computing=step not in self.limits)
        assert self.target.gpu
        math = dispatch.math_of(step, self.target.gpu)
        coarse = [x for x in results if x in self.coarse]
        stored = functools.partial(spec.variant.epilogue_input, step, self.program.makers())
        traced, sources = build(stage.epilogue, absorbed, results, coarse, math.accumulator, stored)
        lhs, rhs = (views.labels_of(views.label(*each)) for each in zip(step.inputs, (spec.lhs, spec.rhs)))
        spec = replace(spec, lhs=lhs, rhs=rhs, sharding=None)
        spec, traced, sizes = spec.variant.for_kernel(step, spec, traced, dispatch.sizes_of(step))
        graph = simplify(traced, spec.loose)
        names = tuple(node.op for node in traced.nodes if node.args)
        invariant = environment.batch_invariant()
        fused = kernels.FusedProduct(spec.lhs, spec.rhs, math, graph, spec.variant, spec.conjugates, invariant, names)
        try:
            kernel, spec = _planned(sizes, fused, self.target.gpu, spec)
        except kernels.TooLarge:
            taken = len(stage.epilogue.steps)
            far_over = len(graph.inputs) + len(graph.outputs) > 2 * MAX_PORTS or work(graph) > 2 * MAX_WORK
            fewer = min(taken, self.limits.get(step, taken)) * (4 if far_over else 7) // 8
            raise _Overflow(step, fewer if step in self.limits else taken) from None
        accuracy.warn_if_tuned_in_tf32(spec, kernel)
        stage.decision.unfused[:0] = self._computed_ahead(sources)
        products, named = stage.decision.products, spec.variant.operands
        extras = [products[weight].inputs[2 + named.index(operand)] for operand, weight in fused.extras]
        params = {
            "call": Call(kernel, replace(spec, out=graph.labels), traced),
            "mesh": dispatch.mesh_of(step, self.target),
            "results": tuple(value.aval for value in results),
        }
        return Step(kernel_p, params, [step.inputs[0], *(x.inputs[1] for x in products), *sources, *extras], results)

    def _absorbed(self, epilogue: Epilogue, computing: bool) -> list[Step]:
        """Returns the steps outside the epilogue that save XLA a pass over memory if the kernel runs them.

        Those are the steps that compute nothing and, if `computing` is set, those whose results only this kernel needs.
        """
        inside, found = set(epilogue.steps.values()), []
        from_xla = self.program.downstream(step.outputs[0] for step in filter(_needs_xla, self.unclaimed))
        for step in reversed(self.unclaimed):
            moves = views.is_view(step) or step.name == operations.UNSTACK
            if operations.dtype_refusal(step) if moves else operations.refusal(step):
                continue
            if not moves and step.outputs[0] in from_xla and step.outputs[0].aval.dtype == bool:
                continue  # XLA makes a pass anyway, and a mask is the least that it can write.
            if computing and all(
                value not in self.program.outputs and inside.issuperset(self.consumers[value]) for value in step.outputs
            ):
                inside.add(step)
            if step in inside or moves or operations.widens(step):
                found.append(step)
        return found[::-1]

    def _computed_ahead(self, inputs: Sequence[Value]) -> list[tuple[Step, str]]:
        """Returns the steps that XLA must run to make an epilogue's inputs, each with why a kernel cannot run it."""
        steps = (
            Program((), [step for step in self.unclaimed if step.primitive is not product_p], ())
            .returning(inputs)
            .steps
        )
        return [(step, operations.refusal(step) or "") for step in steps if _needs_xla(step)]

    def _coarse(self) -> set[Value]:
        """Returns the values that are only ever seen after rounding to a 16-bit float."""
        found: set[Value] = set()
        returned = set(self.program.outputs)

        def passes_on(step: Step) -> bool:
            keeps = views.is_view(step) or step.name in ("convert_element_type", "reduce_sum")
            return keeps and step.outputs[0] in found

        for value in (value for step in reversed(self.program.steps) for value in step.outputs):
            narrow = getattr(value.aval, "dtype", None) in _NARROW_DTYPES
            if narrow or (value not in returned and all(map(passes_on, self.consumers[value]))):
                found.add(value)
        return found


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
                whole = not kernel.graph.outputs[position].reduction
                if whole and source == result and call.inputs[index] in free and index not in aliases:
                    aliases[index] = position
                    break
        call.params = {**call.params, "call": replace(call.params["call"], aliases=tuple(aliases.items()))}
