"""Finds the products that XLA would merge, and those for which it would then hold more memory than their results take.

XLA merges the products that share an operand, such as those of queries, keys and values, and its passes read their
slices in place. One slice that a derivative reads then holds the whole merged result, beside any copies of the others.
"""

from collections import defaultdict

from jax_cutlass.fusion.absorbing import upstream
from jax_cutlass.fusion.surroundings import Surroundings
from jax_cutlass.ir.program import Order, Program, Step, Value
from jax_cutlass.lowering.dispatch import may_have_kernel
from jax_cutlass.primitives.product import product_p
from jax_cutlass.primitives.variant import DENSE


def families(program: Program) -> list[list[Step]]:
    """Returns each list of several products that use one operand alike."""
    found = defaultdict[tuple[Value, tuple[bool, ...]], list[Step]](list)
    for step in (step for step in program.steps if step.primitive is product_p):
        spec = step.params["spec"]
        free_axes = (tuple(label in spec.out for label in labels) for labels in (spec.lhs, spec.rhs))
        for use in dict.fromkeys(zip(step.inputs, free_axes)):  # A Gram matrix has the same use twice.
            found[use].append(step)
    return [family for family in found.values() if len(family) > 1]


def shares(program: Program) -> dict[Step, float]:
    """Maps each dense product that has siblings to its part of all their results."""
    dense = (
        [x for x in each if x.params["spec"].variant == DENSE and may_have_kernel(x)] for each in families(program)
    )
    sizes = ({step: step.outputs[0].aval.size for step in family} for family in dense)
    return {step: size / sum(each.values()) for each in sizes for step, size in each.items()}


def held_siblings(around: Surroundings, program: Program) -> set[Step]:
    """Returns the products that have a sibling, and whose result leads to a later product and is read after one."""
    products = [step for step in program.steps if step.primitive is product_p]
    ends = {x: around.positions[family[-1]] for family in families(program) for x in family}
    if not ends:
        return set()
    last_reads = _last_reads(around, program)
    # These steps lead to a product, which a weight's gradient does not.
    leading = upstream((x for step in products for x in step.inputs), around.makers, lambda _: True)
    return {x for x, end in ends.items() if x in leading and last_reads[x.outputs[0]] > end}


def _last_reads(around: Surroundings, program: Program) -> dict[Value, int]:
    """Maps each value to the position of the last product that elementwise work on it waits for, or to -1."""
    order, waits, found = Order(), dict[Step, int](), defaultdict[Value, int](lambda: -1)
    for index, step in enumerate(program.steps):
        if step.primitive is product_p:
            order.latest[step.outputs[0]] = index
        else:
            waits[step] = order.place(step)
    for step in reversed(program.steps):
        if step in around.elementwise or step.name == "reshape":
            latest = max(waits[step], *(found[x] for x in step.outputs))
            found.update({x: max(found[x], latest) for x in step.inputs})
    return found
