"""Shows products and regions to `checkify`, and to transformations such as `jet`, as the operations that they hold."""

from typing import Any

from jax.extend import core

from jax_cutlass.attention import primitives as attention
from jax_cutlass.ir.program import Program
from jax_cutlass.primitives.product import Product, product_p
from jax_cutlass.primitives.references import reference
from jax_cutlass.primitives.region import region_p
from jax_cutlass.runtime import jax_internals
from jax_cutlass.variants.grouped.primitive import grouped_p, pairs


def _steps(*args: Any, program: Program, reuse: tuple[int, ...]) -> list[Any]:
    return program(*args)


def _members(*operands: Any, spec: Product) -> list[Any]:
    return [reference(*pair, spec=spec) for pair in pairs(operands)]


def _lax_primitive(spec: Product) -> core.Primitive:
    return spec.variant.as_lax(spec)[0]


# Each of these functions takes its primitive's arguments, and computes the same by simpler operations.
EXPANSIONS: dict[core.Primitive, Any] = {region_p: _steps, product_p: reference, grouped_p: _members}
EXPANSIONS |= dict.fromkeys(attention.ATTENTION, attention.reference)

for _primitive, _expansion in EXPANSIONS.items():
    jax_internals.expand_for_other_interpreters(_primitive, _expansion)
jax_internals.checkify_steps(region_p, _steps)
jax_internals.checkify_results(product_p, _lax_primitive)
jax_internals.checkify_results(grouped_p, _lax_primitive)
for _primitive in attention.ATTENTION:
    jax_internals.checkify_steps(_primitive, attention.reference)
