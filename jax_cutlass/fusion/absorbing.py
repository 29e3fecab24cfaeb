"""Finds the steps before an epilogue that its kernel runs too, so that XLA need not write their results."""

from collections.abc import Callable, Iterable, Mapping

from jax_cutlass.epilogue import operations
from jax_cutlass.ir import views
from jax_cutlass.ir.program import Step, Value


def is_free(step: Step) -> bool:
    """Returns whether a kernel can read the step's input in place of its result, for no more traffic and no work."""
    return views.is_view(step) or step.name == operations.UNSTACK or operations.widens(step)


def is_zero(value: Value) -> bool:
    """Returns whether the value is the constant scalar 0."""
    return value.constant is not None and value.aval.ndim == 0 and bool(value.constant == 0)


def is_positive_mask(step: Step) -> bool:
    """Returns whether the step is `x > 0`."""
    return step.name == "gt" and is_zero(step.inputs[1])


def is_square(step: Step) -> bool:
    """Returns whether the step is `square(x)`, `x ** 2` with an integer exponent, or `x * x`."""
    if step.name == "mul":
        return step.inputs[0] is step.inputs[1]
    return step.name == "square" or (step.name == "integer_pow" and step.params["y"] == 2)


def upstream(values: Iterable[Value], makers: Mapping[Value, Step], takes: Callable[[Step], bool]) -> set[Step]:
    """Returns the steps that lead to the values, going back for as long as `takes` accepts them.

    A step is offered again for each of its readers that is taken.
    """
    found, pending = set[Step](), list(values)
    while pending:
        step = makers.get(pending.pop())
        if step is not None and step not in found and takes(step):
            found.add(step)
            pending += step.inputs
    return found
