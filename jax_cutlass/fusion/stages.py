"""Orders a program into stages, each a product with the steps that wait for it, and gathers their epilogues.

A step joins only the latest stage that it depends on, and its epilogue only if it needs nothing that XLA computes from
that stage's results. So no cycle can form, and the time is linear in the program.
"""

import functools
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from jax_cutlass.backends.planning import MAX_PORTS, MAX_WORK
from jax_cutlass.epilogue import operations
from jax_cutlass.epilogue.extract import Epilogue
from jax_cutlass.fusion.pairing import gates
from jax_cutlass.ir import views
from jax_cutlass.ir.program import DERIVATIVE_CALLS, Order, Program, Step, Value, has_effects
from jax_cutlass.lowering.dispatch import sizes_of
from jax_cutlass.primitives.product import Product, product_p

_FULL = (
    f"the epilogue has more than one kernel holds, which is {MAX_PORTS} arrays, {MAX_WORK} instructions for each "
    "element, and the results that its shared memory can stage"
)


@dataclass(eq=False)
class Stage:
    """A product, or the two of a gate, with the steps that depend on it and on no later stage."""

    products: list[Step]
    steps: list[Step] = field(default_factory=list)

    def values(self) -> list[Value]:
        return [value for step in (*self.products, *self.steps) for value in step.outputs]

    def epilogue(self, may_join: Callable[[Step], bool] = lambda _: True, limit: float = math.inf) -> Epilogue:
        """Returns the epilogue of all the steps that may and can run on the accumulators, up to `limit` of them."""
        sums = [step.outputs[0] for step in self.products]
        spec: Product = self.products[0].params["spec"]
        columns = tuple(label for label in spec.rhs if label not in spec.lhs) if spec.variant.can_gate else None
        unreduced = functools.partial(spec.variant.why_unreduced, spec, sizes_of(self.products[0]))
        epilogue = Epilogue(sums, views.label(sums[0], spec.out), columns, unreduced)
        self.gather(epilogue, may_join, limit)
        return epilogue

    def gather(self, epilogue: Epilogue, may_join: Callable[[Step], bool], limit: float = math.inf) -> None:
        """Extends the epilogue by each step that may and can join it, and tells it why the others do not."""
        own = set(self.values())
        for step in self.steps:
            held = [value in epilogue.axes for value in step.inputs if value in own]
            if step.primitive is product_p or not any(held) or not may_join(step):
                continue
            if not all(held):
                epilogue.refused[step] = "it needs a value that XLA finishes from the whole product"
            elif reason := (_FULL if len(epilogue.steps) >= limit else epilogue.extend(step)):
                epilogue.refused[step] = reason


def divide(
    program: Program, products: Collection[Step], elementwise: Collection[Step]
) -> tuple[list[Step], list[Stage]]:
    """Returns the steps that wait for none of the products, and the stages. Gates meet in `elementwise` steps."""
    pairs = gates(program, products, elementwise)
    seconds, order = set(pairs.values()), Order()
    before: list[Step] = []
    stages: list[Stage] = []
    for step in program.steps:
        if step not in products:
            index = order.place(step)
            (stages[index].steps if index >= 0 else before).append(step)
        elif step not in seconds:
            stages.append(Stage([step, pairs[step]] if step in pairs else [step]))
            order.latest.update(dict.fromkeys(stages[-1].values(), len(stages) - 1))
    return before, stages


def is_elementwise(step: Step) -> bool:
    """Returns whether the step could run in an epilogue. A function with a custom derivative counts as one step.

    A `checkpoint_name` stays outside, where remat policies can see it.
    """
    if has_effects(step) or step.name == "name":
        return False
    if step.name not in DERIVATIVE_CALLS:
        return operations.is_elementwise(step)
    shapes = {value.aval.shape for value in (*step.inputs, *step.outputs) if value.aval.ndim}
    body = Program(step.inputs, [step], step.outputs).undifferentiable()
    return (
        step.name != "remat2"
        and len(shapes) == 1
        and all(value.aval.ndim for value in step.outputs)
        and all(is_elementwise(inner) and not _moves_elements(inner) for inner in body.steps)
    )


def _moves_elements(step: Step) -> bool:
    return views.is_view(step) and step.inputs[0].aval.ndim > 0 and step.name in ("transpose", "broadcast_in_dim")
