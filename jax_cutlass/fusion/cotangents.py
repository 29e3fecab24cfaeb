"""Brings float32 cotangents into float16's range, so that the gradients of a float16 product run on its kernels.

The derivative of an epilogue can be far outside that range where the gradient is well inside it. So each line of the
cotangent along the summed axes is scaled by a power of two before it is rounded, and the sums are scaled back. A line's
result depends on no other line, as batch invariance requires.
"""

import functools
from collections.abc import Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutlass.ir import views
from jax_cutlass.ir.program import Program, Step, Value, cast, conversion, emit
from jax_cutlass.plan.layout import Labels
from jax_cutlass.primitives.hoisting import scalar_factor
from jax_cutlass.primitives.product import Product, rewrite_products, vary_alike, with_spec
from jax_cutlass.variants.ragged import groups

_FLOAT16, _FLOAT32 = np.dtype("float16"), np.dtype("float32")
_KEEPING = ("neg", "reshape", "convert_element_type")  # These steps keep a value exact in float16.
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127  # These describe float32.
_TOP_EXPONENT = 14  # A line's largest entry lands in [2^14, 2^15), so rounding cannot take it past 65504.


def in_float16(program: Program) -> Program:
    """Returns the program with two float16 operands for each product whose spec has `scales_cotangent`."""
    return rewrite_products(program, functools.partial(_rewrite, program.makers()))


def _rewrite(makers: Mapping[Value, Step], step: Step, spec: Product, steps: list[Step]) -> Step:
    """Computes the product from two float16 operands, and scales its cotangent where needed."""
    step, dtypes = with_spec(step, scales_cotangent=False), [value.aval.dtype for value in step.inputs[:2]]
    # A derivative of the gradient can have other operands.
    if not spec.scales_cotangent or {*dtypes} != {_FLOAT16, _FLOAT32}:
        return step
    side, inputs, (result,) = dtypes.index(_FLOAT32), list(step.inputs), step.outputs
    cotangent = inputs[side]
    if _is_exact(cotangent, makers):
        inputs[side] = cast(cotangent, _FLOAT16, steps)
        return replace(step, inputs=inputs)
    sums = Value(result.aval.update(dtype=_FLOAT32))
    multiply = replace(with_spec(step, dtype=_FLOAT32), inputs=inputs, outputs=[sums])
    scaling, source = scalar_factor(cotangent, makers) or (None, None)
    if scaling and source and _is_exact(source, makers):
        inputs[side], scaled = cast(source, _FLOAT16, steps), Value(sums.aval)
        operands = [sums if value is source else value for value in scaling.inputs]
        steps += [multiply, replace(scaling, inputs=operands, outputs=[scaled])]
    else:
        normalized = functools.partial(_normalized, labels=(spec.lhs, spec.rhs)[side], out=spec.out)
        inputs[side], factors = emit(normalized, [cotangent], step, steps)
        steps.append(multiply)
        (scaled,) = emit(lambda *arrays: [jnp.multiply(*vary_alike(*arrays))], [sums, factors], step, steps)
    return conversion(scaled, result)


def _is_exact(value: Value, makers: Mapping[Value, Step]) -> bool:
    """Returns whether float16 is known to hold every entry, as it does behind a bias, a residual or a ReLU."""
    pending = [value]
    while pending:
        value = pending.pop()
        maker = makers.get(value)
        if value.aval.dtype == _FLOAT16 or (value.constant is not None and not np.any(value.constant)):
            continue
        if maker and maker.name == "select_n":
            pending += maker.inputs[1:]
        elif maker and (views.is_view(maker) or maker.name in _KEEPING) and value.aval.dtype == _FLOAT32:
            pending.append(maker.inputs[0])
        else:
            return False
    return True


def _normalized(cotangent: jax.Array, labels: Labels, out: Labels) -> list[jax.Array]:
    """Returns the scaled cotangent in float16, and the factors that undo the scaling of the product's sums."""
    summed = tuple(axis for axis, label in enumerate(labels) if label not in out)
    largest = jnp.where(jnp.isfinite(cotangent), abs(cotangent), 0).max(summed, initial=0)
    exponents = (lax.bitcast_convert_type(largest, jnp.int32) >> _MANTISSA_BITS) - _EXPONENT_BIAS
    shifts = jnp.minimum(_TOP_EXPONENT - exponents, _EXPONENT_BIAS - 1)  # Both powers must be normal numbers.
    scaled = cotangent * jnp.expand_dims(_power_of_two(shifts), summed)
    factors = functools.reduce(groups.unsharded, range(shifts.ndim), _power_of_two(-shifts))
    return [scaled.astype(_FLOAT16), groups.aligned(factors, [label for label in labels if label in out], out)]


def _power_of_two(exponents: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type((exponents + _EXPONENT_BIAS) << _MANTISSA_BITS, jnp.float32)
