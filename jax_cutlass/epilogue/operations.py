"""Lists the JAX primitives and dtypes that an epilogue can hold, with their C++, and says why others are refused."""

import functools
import operator
from collections.abc import Hashable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jax_cutlass.ir import views
from jax_cutlass.ir.program import Step
from jax_cutlass.plan.maths import FLOAT8

# The generated function holds a value of each dtype in this C++ type.
VALUE_TYPES = {
    **dict.fromkeys(FLOAT8, "float"),
    "bfloat16": "float",
    "float16": "float",
    "float32": "float",
    "float64": "double",
    "complex64": "jc::math::Complex<float>",
    "complex128": "jc::math::Complex<double>",
    "bool": "bool",
    **{f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32)},
}
NARROW_FLOATS = ("bfloat16", "float16")
ROUNDED_FLOATS = (*NARROW_FLOATS, *FLOAT8)  # The generated function holds these as float32.
COMPLEX = ("complex64", "complex128")

# A node with this attribute asks for full accuracy, so no fast approximation may replace it.
HIGHEST = "highest"

# These name the primitives that join and separate gate halves.
STACK, UNSTACK = "jax_cutlass_stack", "jax_cutlass_unstack"

# These name the reductions that keep a state, which states.py describes. Each maps to its struct in states.cuh.
EXPONENTIALS, MOMENTS = "jax_cutlass_exponentials", "jax_cutlass_moments"
STATES = {EXPONENTIALS: "Exponentials", MOMENTS: "Moments"}

# Each total of a segment maps to the reduction that it is.
TOTALS = {"segment_sum": "reduce_sum", "segment_max": "reduce_max", "segment_min": "reduce_min"}

# Each reduction maps to its value of `Combine` in reductions.cuh.
REDUCTIONS = {
    "reduce_sum": "kSum",
    "reduce_max": "kMax",
    "reduce_min": "kMin",
    "reduce_or": "kMax",
    "reduce_and": "kMin",
    **dict.fromkeys(STATES, "kMerge"),
}


class Formula(NamedTuple):
    """The C++ and the cost of one elementwise primitive.

    `expression` is a format string. It may use the arguments {0}, {1}, ... or {all} of them, the result's {type}, the
    node's {attribute}, and {f}, the suffix of C's float functions. `work` is about how many instructions it takes.
    """

    expression: str
    work: int = 1


# These functions come from C's <math.h>. Each maps to about how many instructions it takes.
_LIBRARY = {
    **{"sin": 60, "cos": 60, "tan": 70, "asin": 25, "acos": 25, "atan": 25, "sinh": 25, "cosh": 18, "tanh": 17},
    **{"asinh": 45, "acosh": 45, "atanh": 40, "exp": 9, "exp2": 5, "expm1": 20, "log": 22, "log1p": 28},
    **{"sqrt": 5, "rsqrt": 5, "cbrt": 15, "erf": 22, "erfc": 42, "lgamma": 200, "floor": 2, "ceil": 2},
}
_OPERATORS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "and": "&", "or": "|", "xor": "^"}

OPERATIONS = {
    **{name: Formula(f"{name}{{f}}({{0}})", work) for name, work in _LIBRARY.items()},
    **{name: Formula(f"{{0}} {operator} {{1}}") for name, operator in _OPERATORS.items()},
    "add": Formula("add({0}, {1})"),
    "add_any": Formula("add({0}, {1})"),
    "sub": Formula("subtract({0}, {1})"),
    "mul": Formula("multiply({0}, {1})"),
    "div": Formula("divide({0}, {1})", 6),
    "rem": Formula("modulo({0}, {1})", 70),
    "neg": Formula("negate({0})", 0),
    "abs": Formula("absolute({0})", 0),
    "sign": Formula("sign({0})", 3),
    "square": Formula("multiply({0}, {0})"),
    "one_minus_square": Formula("(1 + {0}) * (1 - {0})", 3),
    "fma": Formula("fma{f}({0}, {1}, {2})"),
    "fmuladd": Formula("add(multiply({0}, {1}), {2})"),
    "polynomial": Formula("polynomial({all})", 8),
    "integer_pow": Formula("integer_pow<{attribute}>({0})", 2),
    "pow": Formula("pow{f}({0}, {1})", 70),
    "atan2": Formula("atan2{f}({0}, {1})", 50),
    "log2": Formula("log2{f}({0})", 24),
    "erf_inv": Formula("erfinv{f}({0})", 40),
    "logistic": Formula("logistic({0})", 15),
    "round": Formula("{attribute}{f}({0})", 3),
    "max": Formula("maximum({0}, {1})"),
    "min": Formula("minimum({0}, {1})"),
    "clamp": Formula("minimum(maximum({0}, {1}), {2})", 2),
    "is_finite": Formula("is_finite({0})"),
    "not": Formula("invert({0})"),
    "clz": Formula("leading_zeros({0})"),
    "shift_left": Formula("shift_left({0}, {1})", 2),
    "shift_right_logical": Formula("shift_right_logical({0}, {1})", 2),
    "shift_right_arithmetic": Formula("shift_right_arithmetic({0}, {1})", 2),
    "select_n": Formula("{0} ? {2} : {1}"),
    "convert_element_type": Formula("static_cast<{type}>({0})", 0),
    "bitcast_convert_type": Formula("bit_cast<{type}>({0})", 0),
    "reduce_precision": Formula("{0}", 0),
    "conj": Formula("conjugate({0})", 0),
    "real": Formula("{0}.re", 0),
    "imag": Formula("{0}.im", 0),
    "complex": Formula("{type}({0}, {1})", 0),
    # These are not JAX primitives: simplify.py introduces them.
    "truncate": Formula("truncate<{type}>({0})", 5),
    "quick_logistic": Formula("quick_logistic({0})", 6),
    "quick_falling": Formula("quick_falling({0})", 5),
    "quick_erfc": Formula("quick_erfc({0})", 18),
    # Nor are these, which work along a segment. The side that "by_side" selects by is a constant in the kernel.
    "by_side": Formula("{0} ? {2} : {1}", 0),
    **{name: Formula("v.totals[{attribute}]") for name in TOTALS},
}
# These operations are allowed on complex numbers, since they are exact or round as XLA's do.
_ON_COMPLEX = {"add", "add_any", "sub", "mul", "neg", "abs", "square", "eq", "ne", "select_n", "convert_element_type"}
_ON_COMPLEX |= {"conj", "real", "imag", "complex", "reduce_sum", "reduce_max", *STATES}
_MAX_EXPONENT = 2**31 - 1  # The template of integer_pow takes its exponent as an int, and negates it.
_name_of = functools.cache(operator.attrgetter("name"))  # NumPy works out a dtype's name anew each time.


def work(name: str, attribute: Hashable) -> int:
    """Returns about how many instructions the operation takes. A power takes one for each squaring and each product."""
    if name != "integer_pow":
        return OPERATIONS[name].work
    assert isinstance(attribute, int)
    products = attribute.bit_length() + attribute.bit_count() - 2
    return max(OPERATIONS[name].work, products) + (OPERATIONS["div"].work if attribute < 0 else 0)


def refusal(step: Step) -> str | None:
    """Returns the reason why a kernel cannot run this step element by element, or None if it can."""
    if step.name not in OPERATIONS:
        return "it is not an elementwise operation that kernels have"
    if reason := dtype_refusal(step) or _complex_refusal(step):
        return reason
    dtypes = [value.aval.dtype for value in (*step.inputs, *step.outputs)]
    if step.name == "select_n" and (len(step.inputs) != 3 or dtypes[0].name != "bool"):
        return "kernels select only between two values, by a bool"
    if step.name == "bitcast_convert_type":
        alike = dtypes[0].itemsize == dtypes[1].itemsize <= 4 and not any(x.name in ROUNDED_FLOATS for x in dtypes)
        return None if alike else "kernels reinterpret only integers and float32, at one width"
    if step.name == "reduce_precision":  # Rematerialization puts one after each value that it saves.
        own = jnp.finfo(dtypes[0])
        same = (step.params["exponent_bits"], step.params["mantissa_bits"]) == (own.nexp, own.nmant)
        return None if same else "kernels round only to a dtype's own precision"
    if step.name == "integer_pow" and abs(int(step.params["y"])) > _MAX_EXPONENT:
        return f"its exponent is beyond the ±{_MAX_EXPONENT} that kernels take"
    if isinstance(step.params.get("accuracy"), lax.Tolerance):
        return "it asks for a tolerance of its own"
    if step.params.get("out_dtype") is not None:
        return "it has a result dtype of its own"
    return None


def is_elementwise(step: Step) -> bool:
    """Returns whether a kernel can run the step element by element, or the step only moves elements."""
    return views.is_view(step) or refusal(step) is None


def widens(step: Step) -> bool:
    """Returns whether the step is a cast to a dtype with larger items."""
    if step.name != "convert_element_type":
        return False
    return bool(step.outputs[0].aval.dtype.itemsize > step.inputs[0].aval.dtype.itemsize)


def reduction_refusal(step: Step) -> str | None:
    """Returns the reason why a kernel cannot run this reduction on its dtype, or None if it can."""
    if step.name in ("reduce_or", "reduce_and") and step.inputs[0].aval.dtype.name != "bool":
        return "kernels have it only for bools"
    return dtype_refusal(step) or _complex_refusal(step)


def _complex_refusal(step: Step) -> str | None:
    *others, source = (_name_of(value.aval.dtype) in COMPLEX for value in step.inputs)
    result = _name_of(step.outputs[0].aval.dtype) in COMPLEX
    has_complex = result or source or any(others)
    drops_part = step.name == "convert_element_type" and source and not result
    needs_complex = step.name == "conj" and not source
    lacking = drops_part or needs_complex or (has_complex and step.name not in _ON_COMPLEX)
    return "kernels lack it for complex numbers" if lacking else None


def dtype_refusal(step: Step) -> str | None:
    """Returns why a kernel cannot compute in one of the step's dtypes, or None if it has them all."""
    for value in (*step.inputs, *step.outputs):
        if _name_of(value.aval.dtype) not in VALUE_TYPES:
            return f"kernels do not compute in {value.aval.dtype.name}"
    return None


def attribute(step: Step) -> Hashable:
    """Returns the step's one parameter that its node keeps: a rounding function, an accuracy or an exponent."""
    if step.name == "round":
        return "rint" if step.params["rounding_method"].name == "TO_NEAREST_EVEN" else "round"
    if step.params.get("accuracy") is lax.AccuracyMode.HIGHEST:
        return HIGHEST
    return int(step.params["y"]) if step.name == "integer_pow" else None
