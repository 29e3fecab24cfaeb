"""Traces a fused function, and runs it with marks on its equations and with products in place of its dots.

Each product and its epilogue become a provisional region, whose derivative saves the product and computes the rest
again. That matters where a loop or a call keeps what is saved in memory. Lowering forms the final regions.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core, source_info_util

from jax_cutlass.fusion import scope
from jax_cutlass.fusion.regions import with_regions
from jax_cutlass.fusion.rewriter import Rewriter
from jax_cutlass.ir import closures, scopes
from jax_cutlass.ir.program import Step, Value
from jax_cutlass.primitives.product import Choice


def call(function: Callable[[], Any], choice: Choice) -> Any:
    """Calls the function with its products rewritten. Results that are not arrays pass through."""
    closed, rebuild = closures.trace_results(function)
    closed = Rewriter(with_regions).rewrite(closed, choice)
    with source_info_util.set_name_stack(scope.Mark(choice).after(source_info_util.current_name_stack())):
        results = _evaluate(closed)
    return rebuild(results)


def _evaluate(closed: Any) -> list[Any]:
    """Runs a jaxpr that has no arguments. Equations from an `enable_x64` scope are transformed inside one again."""
    jaxpr = closed.jaxpr
    if jax.enable_x64.value or not any(scopes.is_wide(var.aval) for each in jaxpr.eqns for var in each.outvars):
        return core.jaxpr_as_fun(closed)()
    known = dict(zip(jaxpr.constvars, closed.consts))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else known[atom]

    for equation in jaxpr.eqns:
        inputs, outputs = ([Value(atom.aval) for atom in atoms] for atoms in (equation.invars, equation.outvars))
        step = Step(equation.primitive, equation.params, inputs, outputs, equation)
        with source_info_util.set_name_stack(source_info_util.current_name_stack() + equation.source_info.name_stack):
            results = step.bind(*map(read, equation.invars))
        known.update(zip(equation.outvars, results if equation.primitive.multiple_results else [results]))
    return list(map(read, jaxpr.outvars))
