"""Joins the three planned kernels of a short filter's backward pass into one call."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax

from jax_cutlass.backends import kernels, storage
from jax_cutlass.backends.backend import backend_of
from jax_cutlass.ir.program import Program, Step
from jax_cutlass.lowering.dispatch import Decision
from jax_cutlass.lowering.kernel_call import Call
from jax_cutlass.lowering.meshes.sharding import kernel_p
from jax_cutlass.plan import Labels
from jax_cutlass.variants.conv.joint import geometry
from jax_cutlass.variants.conv.joint.kernel import JointKernel
from jax_cutlass.variants.conv.windows import FILTER, RESULT


@dataclass(frozen=True, eq=False, kw_only=True)
class JointCall(Call):
    """The fprop's call, with the dgrad's filter after its operands, and both gradients after its results."""

    dgrad: Call
    wgrad: Call
    adjoint: Labels  # The labels of that filter.

    @property
    def operand_labels(self) -> tuple[Labels, ...]:
        return (*super().operand_labels, self.adjoint)

    def run(self, operands: Sequence[jax.Array]) -> list[jax.Array]:
        self.announce()
        kernel = self.kernel
        placed = zip(operands, self.operand_labels, kernel.operand_placements)
        stored = [storage.stored(*each, kernel.layout.sizes) for each in placed]
        written = backend_of(kernel.config).launch(kernel, kernels.emit(kernel), stored, {}, self.spec.steady)
        own = [(x, kernel) for x in kernel.graph.outputs[:-1]]
        own += [(each.kernel.graph.outputs[0], each.kernel) for each in (self.dgrad, self.wgrad)]
        return [
            storage.restored(array, output, buffer.placement, each.layout, each.parts).astype(output.dtype)
            for array, (output, each), buffer in zip(self.guarded(written), own, kernel.outputs)
        ]


def joined(program: Program, decisions: list[Decision]) -> tuple[Program, list[Decision]]:
    """Returns a region's plan with one kernel in place of three, if those are all that it has, and belong together."""
    if len(decisions) != 3 or not all(map(_is_direct, decisions)):
        return program, decisions
    first, *others = decisions
    for second, third in (others, others[::-1]):
        products = [each.products[0] for each in (first, second, third)]
        if geometry.belong_together(*products) and (step := _step(program, first, second, third)):
            replaced = {first.call: [step], second.call: [], third.call: []}
            steps = [x for each in program.steps for x in replaced.get(each, [each])]
            return replace(program, steps=steps), [replace(first, products=products, call=step)]
    return program, decisions


def _is_direct(decision: Decision) -> bool:
    step = decision.call
    return step is not None and step.params["mesh"] is None and step.params["call"].kernel.config.family == "direct"


def _step(program: Program, first: Decision, second: Decision, third: Decision) -> Step | None:
    """Returns the joint call, if the gradients have no epilogues and the fprop's kernel writes their cotangent."""
    assert first.call and second.call and third.call
    fprop, dgrad, wgrad = (each.params["call"] for each in (first.call, second.call, third.call))
    cotangent, filter = geometry.operand(third.products[0], RESULT), geometry.operand(second.products[0], FILTER)
    are_bare = all(x.call and x.call.outputs == list(x.products[0].outputs) for x in (second, third))
    if not (are_bare and cotangent in first.call.outputs and filter in program.inputs) or fprop.kernel.summing:
        return None
    assert cotangent and filter
    graph, place = fprop.kernel.graph, first.call.outputs.index(cotangent)
    is_read = program.readers()[cotangent] > 2
    kept = [index for index in range(len(graph.outputs)) if index != place or is_read]
    graph = replace(graph, outputs=tuple(graph.outputs[index] for index in (*kept, place)))
    kernel = JointKernel.of(
        replace(fprop.kernel, fused=replace(fprop.kernel.fused, graph=graph)), dgrad.kernel, wgrad.kernel
    )
    adjoint = dgrad.operand_labels[list(second.products[0].inputs).index(filter)]
    spec = replace(fprop.spec, config=kernel.config)  # So the tuner leaves it alone.
    call = JointCall(kernel, spec, fprop.traced, dgrad=dgrad, wgrad=wgrad, adjoint=adjoint)
    results = [*(first.call.outputs[index] for index in kept), *second.call.outputs, *third.call.outputs]
    params = {"call": call, "mesh": None, "results": tuple(value.aval for value in results)}
    return Step(kernel_p, params, [*first.call.inputs, filter], results)
