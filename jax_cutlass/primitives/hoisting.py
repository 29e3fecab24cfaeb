"""Moves a scale from a cotangent to the result of the gradient's product.

The transpose of `alpha * (a @ b)` scales the cotangent, rounds it to 16 bits, and multiplies. That takes a pass
over memory, and in float16 it can leave the range although the gradient does not.
"""

from collections.abc import Mapping
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from jax_cutlass.ir.program import Program, Step, Value, cast, conversion
from jax_cutlass.primitives.product import Product, product_p, rewrite_products


def hoist_scales(program: Program) -> Program:
    """Returns the program with scalar factors moved from the products' rounded operands to their float32 results."""
    makers = program.makers()
    rounded: dict[Value, Value] = {}

    def hoisted(step: Step, spec: Product, steps: list[Step]) -> Step:
        if not (found := _scaled_operand(step, makers)):
            return step
        operand, scaling, source = found
        if source not in rounded:
            rounded[source] = cast(source, operand.aval.dtype, steps)
        total, scaled = (Value(step.outputs[0].aval.update(dtype=source.aval.dtype)) for _ in range(2))
        spec = replace(spec, dtype=source.aval.dtype, narrow_dtype=operand.aval.dtype)
        inputs = [rounded[source] if x is operand else x for x in step.inputs]
        steps.append(Step(product_p, {"spec": spec}, inputs, [total]))
        steps.append(replace(scaling, inputs=[total if x is source else x for x in scaling.inputs], outputs=[scaled]))
        return conversion(scaled, step.outputs[0])

    return rewrite_products(program, hoisted).pruned()


def _scaled_operand(product: Step, makers: dict[Value, Step]) -> tuple[Value, Step, Value] | None:
    """Finds an operand that is a float32 array scaled by a scalar and then rounded to 16 bits.

    Returns the operand, the step that scales and that array, or None if there is no scale that can safely be moved.
    """
    for operand in product.inputs:
        rounding = makers.get(operand)
        if rounding is None or rounding.name != "convert_element_type" or operand.aval.dtype.itemsize != 2:
            continue
        found = scalar_factor(rounding.inputs[0], makers)
        if found and product.inputs.count(operand) == 1:
            return (operand, *found) if _fits(found[1], operand.aval.dtype, makers) else None
    return None


def scalar_factor(value: Value, makers: Mapping[Value, Step]) -> tuple[Step, Value] | None:
    """If the value is a float32 array times or over a scalar, returns the step that scales and that array."""
    scaling = makers.get(value)
    if scaling is None or scaling.name not in ("mul", "div"):
        return None
    for source, scale in (scaling.inputs, scaling.inputs[::-1]) if scaling.name == "mul" else (scaling.inputs,):
        if source.aval.ndim and not scale.aval.ndim and source.aval.dtype == jnp.float32:
            return scaling, source
    return None


def _fits(value: Value, dtype: np.dtype, makers: dict[Value, Step]) -> bool:
    """Returns whether the value is known to be in the dtype's range before it is scaled."""
    maker = makers.get(value)
    widened = maker is not None and maker.name == "convert_element_type" and maker.inputs[0].aval.dtype == dtype
    return widened or dtype == jnp.bfloat16
