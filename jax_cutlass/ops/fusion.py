"""Rewrites a program so that each product, with the elementwise work that follows it, is one kernel.

A step can join only the latest kernel that it depends on, and only if it needs nothing that XLA computes
from that kernel's results. Then no cycle can form, and one pass over the program finds every epilogue.
"""

import functools
from dataclasses import dataclass, field

from jax_cutlass.epilogue import operations, views
from jax_cutlass.epilogue.extract import Epilogue
from jax_cutlass.epilogue.program import Program, Step, Value
from jax_cutlass.kernels import hopper
from jax_cutlass.ops import dispatch
from jax_cutlass.ops.kernel_call import kernel_p
from jax_cutlass.ops.product import Product, product_p
from jax_cutlass.ops.target import Target


@dataclass(eq=False)
class Decision:
    """What became of one product."""

    product: Step
    fallback: str | None  # why it runs in XLA
    call: Step | None = None  # or else its kernel
    unfused: list[tuple[Step, str]] = field(default_factory=list)  # steps that stayed out of it, and why


@dataclass(eq=False)
class _Stage:
    """A kernel, and the steps that XLA runs between it and the next one."""

    decision: Decision
    epilogue: Epilogue
    after: list[Step] = field(default_factory=list)


def fuse(program: Program, target: Target, reuse: int | None = None) -> tuple[Program, list[Decision]]:
    """The program with kernel steps in it. Products that remain are for the reference to compute."""
    fuser = _Fuser(program.undifferentiable(), target, None if reuse is None else program.inputs[reuse])
    return fuser.rewrite(), fuser.decisions


class _Fuser:
    def __init__(self, program: Program, target: Target, reusable: Value | None) -> None:
        self.program, self.target, self.reusable = program, target, reusable
        self.consumers = program.consumers()
        self.decisions: list[Decision] = []
        self.before: list[Step] = []  # steps that depend on no kernel
        self.stages: list[_Stage] = []
        self.latest: dict[Value, int] = {}  # the last stage that a value depends on
        self.unclaimed: dict[Value, Step] = {}  # the steps that no epilogue took, by their results
        self.exclusive: dict[tuple[Epilogue, Value], bool] = {}
        for step in program.steps:
            self._assign(step)

    def _assign(self, step: Step) -> None:
        if step.primitive is product_p:
            self.decisions.append(Decision(step, dispatch.fallback_reason(step, self.target)))
            if self.decisions[-1].fallback is None:
                (result,) = step.outputs
                self.latest[result] = len(self.stages)
                epilogue = Epilogue(result, views.label(result, step.params["spec"].out))
                self.stages.append(_Stage(self.decisions[-1], epilogue))
                return
        index = max((self.latest.get(value, -1) for value in step.inputs), default=-1)
        self.latest.update(dict.fromkeys(step.outputs, index))
        if index >= 0:
            stage = self.stages[index]
            if all(value in stage.epilogue.axes for value in step.inputs if self.latest.get(value) == index):
                reason = stage.epilogue.extend(step)
                if reason is None:
                    return
                if step.primitive is not product_p:
                    stage.decision.unfused.append((step, reason))
        self.unclaimed.update(dict.fromkeys(step.outputs, step))
        (self.stages[index].after if index >= 0 else self.before).append(step)

    def rewrite(self) -> Program:
        # Backwards, since a kernel writes only what later steps turn out to read.
        needed, steps = set(self.program.outputs), []

        def keep(step: Step) -> None:
            if not needed.isdisjoint(step.outputs):
                steps.append(step)
                needed.update(step.inputs)

        for stage in reversed(self.stages):
            for step in reversed(stage.after):
                keep(step)
            stage.decision.call = self._call(stage, [value for value in stage.epilogue.axes if value in needed])
            keep(stage.decision.call)
        for step in reversed(self.before):
            keep(step)
        return Program(self.program.inputs, steps[::-1], self.program.outputs)

    def _call(self, stage: _Stage, results: list[Value]) -> Step:
        step = stage.decision.product
        spec: Product = step.params["spec"]
        graph, sources = stage.epilogue.graph(results, functools.partial(self._absorbable, stage.epilogue))
        lhs, rhs = (views.labels_of(views.label(*each)) for each in zip(step.inputs, (spec.lhs, spec.rhs)))
        assert self.target.gpu
        dtype = step.inputs[0].aval.dtype.name
        kernel = hopper.plan(dispatch.sizes_of(step), lhs, rhs, dtype, graph, self.target.gpu, spec.config)
        operands = [*step.inputs, *sources]
        params = {
            "kernel": kernel,
            "labels": (lhs, rhs, *(array.labels for array in graph.inputs)),
            "results": tuple(value.aval for value in results),
            "aliases": self._aliases(kernel, operands),
        }
        return Step(kernel_p, params, operands, results)

    def _absorbable(self, epilogue: Epilogue, value: Value) -> Step | None:
        """The step behind an epilogue's input, if running it in the kernel saves XLA a pass over memory."""
        step = self.unclaimed.get(value)
        if step is None or views.is_view(step):
            return step
        if operations.refusal(step):
            return None
        widens = step.name == "convert_element_type" and value.aval.dtype.itemsize > step.inputs[0].aval.dtype.itemsize
        return step if widens or self._serves_only(epilogue, value) else None

    def _serves_only(self, epilogue: Epilogue, value: Value) -> bool:
        def inside(step: Step) -> bool:
            result = step.outputs[0]
            fusable = result in self.unclaimed and (views.is_view(step) or not operations.refusal(step))
            return result in epilogue.steps or (fusable and self._serves_only(epilogue, result))

        if (epilogue, value) not in self.exclusive:
            returned = value in self.program.outputs
            self.exclusive[epilogue, value] = not returned and all(map(inside, self.consumers[value]))
        return self.exclusive[epilogue, value]

    def _aliases(self, kernel: hopper.Kernel, operands: list[Value]) -> tuple[tuple[int, int], ...]:
        """Each warp reads its part of an input before it writes that part of a result, so they can be one."""
        if operands.count(self.reusable) != 1:  # type: ignore[arg-type]
            return ()
        first = len(operands) - len(kernel.inputs)
        for index, source in enumerate(kernel.inputs, start=first):
            for position, result in enumerate(kernel.outputs):
                alike = (source.dtype, source.placement) == (result.dtype, result.placement)
                if alike and operands[index] is self.reusable:
                    return ((index, position),)
        return ()
