"""Finds the products that share an operand and meet in elementwise work, as the two halves of a gate do."""

import itertools
from collections.abc import Collection, Mapping

from jax_cutlass.ir.program import Order, Program, Step, Value
from jax_cutlass.plan.operand import RIGHT
from jax_cutlass.primitives.product import Product

_REMEMBERED = 4  # Each value remembers at most this many of the products that it is computed from elementwise.


def gates(program: Program, products: Collection[Step], elementwise: Collection[Step]) -> dict[Step, Step]:
    """Maps the first product of each pair to the second, which must be able to run as early as the first.

    If they share the right operand, their operands are exchanged in place.
    """
    order, pairs, paired = Order(), dict[Step, Step](), set[Step]()
    numbers: dict[Step, int] = {}
    origins: dict[Value, list[Step]] = {}
    # Two layers cast their one input apart. The casts stay apart too, or their gradients would sum in 16 bits.
    sources = {step.outputs[0]: step.inputs[0] for step in program.steps if step.name == "convert_element_type"}
    for step in program.steps:
        if step in products:
            numbers[step] = order.latest[step.outputs[0]] = len(numbers)
            origins[step.outputs[0]] = [step]
            continue
        order.place(step)
        if step not in elementwise:
            continue
        met = {product for value in step.inputs for product in origins.get(value, ())}
        recent = sorted(met, key=numbers.__getitem__)[-_REMEMBERED:]
        origins.update(dict.fromkeys(step.outputs, recent))
        for first, second in itertools.combinations(recent, 2):
            side = _shared_side(first, second, sources) if paired.isdisjoint((first, second)) else None
            if side is not None and all(order.latest.get(value, -1) < numbers[first] for value in second.inputs):
                paired.update((first, second))
                pairs[first] = second
                for each in (first, second) if side == 1 else ():
                    each.params, each.inputs = {"spec": each.params["spec"].commute()}, each.inputs[::-1]
    return pairs


def _shared_side(first: Step, second: Step, sources: Mapping[Value, Value]) -> int | None:
    """Returns which operand two products of one form share: 0 for the left, 1 for the right, or None.

    The operands of an explicit operation stay in the order that its caller chose.
    """
    spec: Product = first.params["spec"]
    same_types = [x.aval for x in first.inputs] == [x.aval for x in second.inputs]
    others = zip(spec.variant.operands, first.inputs[2:], second.inputs[2:])
    same_others = all(x is y for operand, x, y in others if operand.side != RIGHT)
    if not (same_types and same_others and first.params == second.params and spec.variant.can_gate):
        return None
    if first.origin and second.origin and first.origin.ctx != second.origin.ctx:  # A call has one XLA metadata.
        return None
    sides = enumerate(zip(first.inputs[: 2 if spec.variant.commutes and spec.loose else 1], second.inputs))
    return next((side for side, (x, y) in sides if sources.get(x, x) is sources.get(y, y)), None)
