"""Says which steps a chain's kernels compute, element by element."""

import math

from jax_cutlass.epilogue import operations
from jax_cutlass.ir import views
from jax_cutlass.ir.program import Step, Value

FLOATS = (*operations.NARROW_FLOATS, "float32")
DTYPES = frozenset(operations.VALUE_TYPES) - {"float64", *operations.COMPLEX}
# Each reduction maps to its struct in kernels/passes.cuh.
REDUCTIONS = {
    **{"reduce_sum": "Sum", "reduce_max": "Extreme<true>", "reduce_min": "Extreme<false>"},
    **{"argmax": "PlaceOfExtreme<true>", "argmin": "PlaceOfExtreme<false>"},
}
_MOVES = ("transpose", "broadcast_in_dim", "slice", "rev", "concatenate", "pad", "iota")
_JUMPS = ("floor", "ceil", "round", "rem", "sign", "reduce_max", "reduce_min")
_MAX_ELEMENTS = 2**30  # Indices have 32 bits.


def keeps_order(step: Step) -> bool:
    """Returns whether the step's result is its input's elements as they lie. A chain is for one device."""
    if step.name in ("sharding_constraint", "reshard"):
        return step.params.get("layout") is None
    if not (views.is_reshape(step) or views.is_view(step)) or step.inputs[0].aval.size != step.outputs[0].aval.size:
        return False
    if step.name == "transpose":
        order = [axis for axis in step.params["permutation"] if step.inputs[0].aval.shape[axis] != 1]
    else:
        order = list(step.params.get("broadcast_dimensions", ()))
    return order == sorted(order)


def is_move(step: Step) -> bool:
    """Returns whether the step only chooses elements, or counts them."""
    return step.name in _MOVES or keeps_order(step)


def is_readable(value: Value) -> bool:
    return value.aval.dtype.name in DTYPES and 0 < value.aval.size <= _MAX_ELEMENTS


def is_computable(step: Step) -> bool:
    """Returns whether kernels/elements.py has code for the step, given that its arrays have known shapes."""
    if len(step.outputs) != 1 or not all(map(is_readable, (*step.inputs, *step.outputs))):
        return False
    if step.name in REDUCTIONS:
        return step.inputs[0].aval.dtype.name in FLOATS and step.outputs[0].aval.dtype.name in (*FLOATS, "int32")
    if step.name == "pad":
        return all(low >= 0 and high >= 0 and not between for low, high, between in step.params["padding_config"])
    return is_move(step) or operations.refusal(step) is None


def jumps(step: Step) -> bool:
    """Returns whether the least change of an input can show in the step's result."""
    return step.name in _JUMPS or operations.VALUE_TYPES[step.outputs[0].aval.dtype.name] != "float"


def work(step: Step) -> int:
    """Returns about how many instructions the step takes for an element."""
    return operations.work(step.name, operations.attribute(step)) if step.name in operations.OPERATIONS else 0


def terms_of(reduction: Step) -> int:
    return math.prod(reduction.inputs[0].aval.shape[axis] for axis in reduction.params["axes"])
