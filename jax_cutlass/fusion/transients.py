"""Finds the values that XLA never writes, since it computes them inside each reader from arrays that it keeps anyway.

The factors of an activation's derivative after a norm are such values: XLA keeps the norm's input, and derives them
from it in the norm's own backward pass. For a kernel to read them, XLA would write each in the forward pass and keep it
too.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import islice
from typing import Protocol

from jax_cutlass.ir import views
from jax_cutlass.ir.program import Step, Value

_REACH = 64  # A search visits at most so many values, which keeps fusion linear in the program.


class Surroundings(Protocol):
    """What this module needs to know of the program around an epilogue."""

    consumers: Mapping[Value, list[Step]]
    makers: dict[Value, Step]
    positions: dict[Step, int]
    elementwise: set[Step]

    def is_stored(self, value: Value) -> bool:
        """Returns whether a kernel writes the value, or something reads it that XLA cannot fuse it into."""


def is_transient(around: Surroundings, value: Value, product: Step, epilogue: Collection[Step]) -> bool:
    """Returns whether the value is computed from full-size arrays that other work needs after the product has run."""

    def is_derived(each: Value) -> bool:
        step = around.makers.get(each)
        return (
            step is not None and (step in around.elementwise or views.is_reshape(step)) and not around.is_stored(each)
        )

    def operands(each: Value) -> list[Value]:
        return [x for x in around.makers[each].inputs if _is_as_large(x, value)] if is_derived(each) else []

    def derived(each: Value) -> list[Value]:
        return [x for step in around.consumers[each] for x in step.outputs if x is not value and is_derived(x)]

    def is_kept(array: Value) -> bool:
        readers = (step for each in islice(_reached(array, derived), _REACH) for step in around.consumers[each])
        others = (step for step in readers if step not in epilogue and step not in own)
        return any(around.positions[step] > around.positions[product] for step in others)

    behind = list(islice(_reached(value, operands), _REACH))
    arrays = [each for each in behind if not is_derived(each)]
    own = {around.makers[each] for each in behind if is_derived(each)}
    is_computed = not all(map(views.is_reshape, own))  # An array in another shape needs no memory of its own.
    return is_computed and bool(arrays) and len(behind) < _REACH and all(map(is_kept, arrays))


def _is_as_large(value: Value, like: Value) -> bool:
    return bool(value.aval.size == like.aval.size)


def _reached(start: Value, neighbours: Callable[[Value], Iterable[Value]]) -> Iterator[Value]:
    """Yields each value that can be reached from the first, the nearest first."""
    found = [start]
    for value in found:
        yield value
        found += [each for each in dict.fromkeys(neighbours(value)) if each not in found]
