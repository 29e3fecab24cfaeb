"""Computes a product on the CPU, whose back end lacks some of the dots that a GPU's has."""

import jax
import jax.numpy as jnp

from jax_cutlass.ir import scopes
from jax_cutlass.primitives.product import Product
from jax_cutlass.primitives.references import reference
from jax_cutlass.primitives.variant import DENSE


def reference_on_cpu(lhs: jax.Array, rhs: jax.Array, *others: jax.Array, spec: Product) -> jax.Array:
    """Computes the reference, with bfloat16 operands widened if their sums are float32. That changes no term.

    XLA compiles such a dot for the CPU, but cannot run it for some orders of its axes.
    """
    with scopes.as_traced([lhs, rhs, *others, spec]):
        (lhs, rhs, *rest), spec = spec.variant.dequantized((lhs, rhs, *others), spec)
    if spec.variant == DENSE and lhs.dtype == rhs.dtype == jnp.bfloat16 and spec.dtype == jnp.float32:
        lhs, rhs = lhs.astype(jnp.float32), rhs.astype(jnp.float32)
    return reference(lhs, rhs, *rest, spec=spec)
