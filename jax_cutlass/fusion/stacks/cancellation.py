"""Finds the sums of a scan's body that would be less accurate if they were computed from stacked operands.

XLA may hand the readers of a 16-bit value the float32 one that it was rounded from, while the stack gets the rounded
one. A difference, such as that of a LayerNorm's input and its mean, can magnify what the two differ by.
"""

from collections.abc import Mapping
from typing import Any

from jax.extend import core

from jax_cutlass.epilogue import operations
from jax_cutlass.fusion.stacks import scans
from jax_cutlass.plan.arch import Gpu

SUMS = ("add", "add_any", "sub")
BOUNDED = ("logistic", "tanh", "erf", "erfc")  # The rounding error of these is small beside the range of their values.
_FIRST_16_BIT_SUMS = 90  # From this capability on, XLA adds and multiplies in bfloat16, and so rounds each result.


def may_cancel(step: core.JaxprEqn, makers: Mapping[Any, core.JaxprEqn], gpu: Gpu) -> bool:
    """Returns whether the step is a sum that may get an operand from before its rounding."""
    is_native = gpu.capability >= _FIRST_16_BIT_SUMS
    harmless = (*BOUNDED, *SUMS, "mul") if is_native else BOUNDED

    def maker_of(atom: Any) -> core.JaxprEqn | None:
        source = scans.unreshaped(atom, makers)
        return makers.get(source) if isinstance(source, core.Var) else None

    def may_be_unrounded(operand: Any) -> bool:
        maker = maker_of(operand)
        if maker and scans.is_widening(maker):
            maker = maker_of(maker.invars[0])
        elif is_native or operand.aval.dtype.itemsize > 2:
            return False
        name = maker.primitive.name if maker else None
        return name in operations.OPERATIONS and name not in harmless

    return step.primitive.name in SUMS and any(map(may_be_unrounded, step.invars))
