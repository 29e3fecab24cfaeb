"""Applies the arguments of `epilogue(activation(alpha * product + beta * c + bias))`, and picks its dtypes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutlass.api import activations, arguments
from jax_cutlass.api.results import Preference, finish
from jax_cutlass.api.scaling import is_constant, scale_and_add
from jax_cutlass.primitives import dtypes
from jax_cutlass.primitives.product import Product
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

    def apply(
        self,
        spec: Product,
        multiply: Callable[[Product], list[jax.Array]],
        halves: Callable[[list[jax.Array]], list[jax.Array]] = list,
        plain: bool = True,
    ) -> Any:
        """Computes the products and their epilogue, as a region unless there is nothing to fuse.

        `multiply` returns the products for a spec. `plain` is false if it does other work too, which then needs a
        region. `halves` turns the sums into the arguments of the epilogue function, such as the two gate halves.
        """
        dtype, operand_dtype, c = self.dtype, self.operand_dtype, None if is_constant(self.beta, 0) else self.c
        unasked = self.preference == Preference() and dtype == operand_dtype and self.function is None
        weak = unasked and all(jax.typeof(x).weak_type for x in self.operands.values())
        added = any(each is not None for each in (c, *self.biases, self.function, self.preference.each))
        same_kind = dtypes.is_inexact(dtype) == dtypes.is_inexact(operand_dtype) and dtype.itemsize > 1
        if plain and not added and is_constant(self.alpha, 1) and (same_kind or dtype == operand_dtype):
            results = multiply(spec)[0]
            return dtypes.weakened(results) if weak else results

        def fused(*addend: jax.Array) -> Any:
            totals = multiply(accumulating(spec, operand_dtype, self.preference))
            totals = [scale_and_add(total, self.alpha, self.beta, *addend) for total in totals]
            totals = [scale_and_add(total, 1, 1, each) for total, each in zip(totals, self.biases)]
            return finish(self.function or (lambda total: total), halves(totals), dtype, self.preference)

        results = region(fused, []) if c is None else region(fused, [c], reuse=[0])
        return dtypes.weakened(results) if weak else results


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
    first = arguments.function("activation", activations.resolve(activation), "acc")
    return first if last is None else lambda total: last(first(total))
