"""Unrolls a `scan` once where a kernel computes its carry from a product of that same carry, as Newton-Schulz does.

The kernel cannot overwrite an operand that its other tiles still read, so XLA would copy the carry on every step. With
two steps in the body, the second writes to the place that the first has read.
"""

from collections.abc import Iterator

from jax.extend import core

from jax_cutlass.fusion.stacks.scans import MIN_BYTES, Scan
from jax_cutlass.lowering.target import Target
from jax_cutlass.primitives.product import product_p
from jax_cutlass.primitives.region import region_p


def applies(equation: core.JaxprEqn) -> bool:
    """Returns whether the equation is such a scan, and has no stack that is as large as that carry."""
    if equation.primitive.name != "scan" or equation.params["unroll"] != 1 or equation.effects:
        return False
    scan = Scan.of(equation)
    if scan.stacked or not isinstance(length := equation.params["length"], int) or length < 2:
        return False
    makers = {atom: step for step in scan.steps for atom in step.outvars}
    carries = (
        (start.inner, end.inner) for start, end in zip(scan.starts, scan.ends) if isinstance(end.inner, core.Var)
    )
    return any(
        _multiplies(makers.get(end), start) and all(x.outer.aval.size < start.aval.size for x in scan.sliced)
        for start, end in carries
    )


def _multiplies(region: core.JaxprEqn | None, array: core.Var) -> bool:
    """Returns whether the equation is a region whose product has this large array as an operand."""
    if region is None or region.primitive is not region_p:
        return False
    program = region.params["program"]
    operands = {value for step in program.steps if step.primitive is product_p for value in step.inputs[:2]}
    read = (inner.aval for outer, inner in zip(region.invars, program.inputs) if outer is array and inner in operands)
    return any(isinstance(aval.size, int) and aval.size * aval.dtype.itemsize >= MIN_BYTES for aval in read)


def replacement(equation: core.JaxprEqn, jaxpr: core.Jaxpr, target: Target) -> Iterator[core.JaxprEqn]:
    yield equation.replace(params={**equation.params, "unroll": 2})
