"""Finds products that a program computes twice, as it does when it calls one helper in two places.

XLA merges such twins, so plain JAX gives them the very same bits, and `sqrt(f(x).max() - f(x))` is never NaN. Twins
with epilogues of their own would round in different places. So they get none, and XLA merges them as before.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable

from jax_cutlass.ir.program import IDENTITIES, Step, Value, has_effects
from jax_cutlass.primitives.product import product_p


def twin_products(steps: Iterable[Step]) -> set[Step]:
    """Returns the products whose values another one has too. Their derivatives may differ."""
    numbers: dict[Hashable, int] = {}  # Equal values have one number.
    of_values: dict[Value, int] = {}
    products: dict[int, list[Step]] = defaultdict(list)

    def number(value: Value) -> int:
        if value not in of_values:
            of_values[value] = numbers.setdefault(value.key(), len(numbers))
        return of_values[value]

    for step in steps:
        operands = tuple(map(number, step.inputs))
        if step.name in IDENTITIES:
            of_values[step.outputs[0]] = operands[0]
            continue
        operation = numbers.setdefault((_operation(step), operands), len(numbers))
        of_values.update({x: numbers.setdefault((operation, i), len(numbers)) for i, x in enumerate(step.outputs)})
        if step.primitive is product_p:
            products[operation].append(step)
    return {step for alike in products.values() if len(alike) > 1 for step in alike}


def _operation(step: Step) -> Hashable:
    """Returns the step's operation, or the step itself if no other can be known to compute the same."""
    key = step if has_effects(step) else step.operation()
    try:
        hash(key)
    except TypeError:  # Another library's primitive may have a list among its parameters.
        return step
    return key
