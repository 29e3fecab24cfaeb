"""Applies the arguments of `epilogue(activation(alpha * product + beta * c + bias))`, and picks its dtypes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jax_cutlass.api import arguments, gating
from jax_cutlass.api.results import Preference, finish
from jax_cutlass.primitives import dtypes
from jax_cutlass.primitives.product import Product, product
from jax_cutlass.primitives.region import region


@dataclass(frozen=True)
class Terms:
    """The checked arguments of one call that decide its epilogue and its dtypes."""

    operands: Mapping[str, jax.Array]  # The keys are the arguments' names.
    alpha: Any
    beta: Any
    c: jax.Array | None
    biases: Sequence[jax.Array | None]  # There is one for each product.
    function: Callable[..., Any] | None
    preference: Preference
    split: gating.Split | None = None

    def __post_init__(self) -> None:
        named = {"the product": self.operand_dtype, "alpha": self.alpha, "beta": self.beta, "c": self.c}
        dtypes.check_real(self.dtype, [*named.items(), *(("bias", x) for x in self.biases)])

    @property
    def operand_dtype(self) -> np.dtype:
        return dtypes.multiplied(self.preference.shared, **self.operands)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the result."""
        if self.preference.shared is not None:
            return self.preference.shared
        return dtypes.default_output(self.operand_dtype, dtypes.is_inexact(self.alpha) or dtypes.is_inexact(self.beta))

    def apply(self, spec: Product, lhs: jax.Array, *weights: jax.Array, conj: Sequence[bool] = (False, False)) -> Any:
        """Multiplies by each weight and applies the epilogue, as a region unless there is nothing to fuse.

        `conj` says whether the left operand and the weights are conjugated first.
        """
        dtype, operand_dtype, c = self.dtype, self.operand_dtype, None if is_constant(self.beta, 0) else self.c

        def fused(*addend: jax.Array) -> Any:
            summing = accumulating(spec, operand_dtype, self.preference)
            pairs = ([jnp.conj(x) if flag else x for x, flag in zip((lhs, w), conj)] for w in weights)
            totals = [product(a, b, summing) for a, b in pairs]
            totals = [scale_and_add(total, self.alpha, self.beta, *addend) for total in totals]
            totals = [scale_and_add(total, 1, 1, each) for total, each in zip(totals, self.biases)]
            return finish(self.function, gating.halves(totals, self.split), dtype, self.preference)

        added = any(each is not None for each in (c, *self.biases, self.function, self.preference.each))
        conjugated = operand_dtype.kind == "c" and any(conj)
        if added or conjugated or not is_constant(self.alpha, 1) or not is_direct(operand_dtype, dtype):
            results = region(fused, []) if c is None else region(fused, [c], reuse=[0])
        else:
            results = product(lhs, weights[0], spec)
        unasked = self.preference == Preference() and dtype == operand_dtype and self.function is None
        weak = unasked and all(jax.typeof(x).weak_type for x in self.operands.values())
        return dtypes.weakened(results) if weak else results


def is_direct(operands: np.dtype, result: np.dtype) -> bool:
    """Returns whether a product can give the result's dtype itself. Integers are summed as such whatever that is."""
    return result == operands or (dtypes.is_inexact(result) == dtypes.is_inexact(operands) and result.itemsize > 1)


def accumulating(spec: Product, operands: np.dtype, preference: Preference) -> Product:
    """Returns the spec of the product with its sums left in the dtype that an epilogue gets."""
    asked = [spec.dtype if each is None else each for each in preference.each or [None]]
    widest = max(asked, key=lambda each: each.itemsize)
    return replace(spec, dtype=dtypes.accumulator(operands, widest), narrow_dtype=dtypes.narrow(operands, asked[0]))


def scale(name: str, value: Any, operand: jax.Array) -> Any:
    """Returns a checked alpha or beta.

    In an eager call, a float other than 0 or 1 becomes an array, so that another value does not compile it again.
    """
    checked = arguments.scalar(name, value)
    eager = not isinstance(operand, jax.core.Tracer)
    return jnp.asarray(checked) if eager and isinstance(checked, float) and checked not in (0, 1) else checked


def function_of(activation: Any, epilogue: Any, c: Any, gated: bool) -> Callable[..., Any] | None:
    """Returns one function that applies the activation and then the epilogue, or None if there is neither."""
    if gated:
        for name, value in (("c", c), ("activation", activation)):
            if value is not None:
                raise ValueError(
                    f"{name}={arguments.shortened(value)} is not allowed in a gated product, since it has two "
                    "sides: use it in epilogue, as in epilogue=lambda gate, up: jax.nn.silu(gate) * up + c"
                )
        return arguments.function("epilogue", epilogue, "gate", "up")
    last = None if epilogue is None else arguments.function("epilogue", epilogue, "acc")
    if activation is None:
        return last
    first = arguments.function("activation", arguments.activation(activation), "acc")
    return first if last is None else lambda total: last(first(total))


def is_constant(scalar: Any, number: int) -> bool:
    """Returns whether the scalar is a plain number, not a JAX array, and equals `number`."""
    return not isinstance(scalar, jax.Array) and scalar == number


def scale_and_add(total: jax.Array, alpha: Any, beta: Any, c: jax.Array | None = None) -> jax.Array:
    """Returns `alpha * total + beta * c`, with no multiplication by a constant 1."""
    if not is_constant(alpha, 1):
        total, alpha = dtypes.widened(total, alpha)
        total = total * alpha
    if c is None:
        return total
    total, c = dtypes.widened(total, c)
    c = jnp.expand_dims(c, range(total.ndim - c.ndim))
    if is_constant(beta, 1):
        return total + c
    total, scale = dtypes.widened(total, beta)
    c = c.astype(total.dtype)
    return total + (_scale_unless_zero(scale, c) if isinstance(beta, jax.Array) else scale * c)


@jax.custom_jvp
def _scale_unless_zero(beta: jax.Array, c: jax.Array) -> jax.Array:
    """Returns `beta * c`, or 0 where beta is 0, even if `c` holds a NaN."""
    return jnp.where(beta == 0, 0, beta * c)


def _scale_unless_zero_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """Differentiates as the plain product does. The derivative of `where` with respect to beta would be 0 at 0."""
    (beta, c), (beta_dot, c_dot) = primals, tangents
    terms = [x * dot for x, dot in ((c, beta_dot), (beta, c_dot)) if not isinstance(dot, SymbolicZero)]
    return _scale_unless_zero(beta, c), sum(terms[1:], terms[0])


_scale_unless_zero.defjvp(_scale_unless_zero_jvp, symbolic_zeros=True)
