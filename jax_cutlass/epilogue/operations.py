"""The primitives and dtypes that an epilogue can hold, with their C++."""

from collections.abc import Hashable

from jax_cutlass.epilogue.program import Step

# What the function computes with in each dtype's place.
VALUE_TYPES = {"bfloat16": "float", "float16": "float", "float32": "float", "bool": "bool"}
STORABLE = ("bfloat16", "float16", "float32")

EXPRESSIONS = {
    "add": "{0} + {1}",
    "add_any": "{0} + {1}",
    "mul": "{0} * {1}",
    "eq": "{0} == {1}",
    "select_n": "{0} ? {2} : {1}",
    "convert_element_type": "{0}",
}


def refusal(step: Step) -> str | None:
    """Why a kernel cannot run this step on single elements, if it cannot."""
    if step.name not in EXPRESSIONS:
        return "it is not an elementwise operation that kernels have"
    for value in (*step.inputs, *step.outputs):
        if value.aval.dtype.name not in VALUE_TYPES:
            return f"kernels do not compute in {value.aval.dtype.name}"
    return None


def attribute(step: Step) -> Hashable:
    return None
