"""Finds the operation that keeps a fused function's product from having an epilogue, by reading the final program."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence

from jax.extend import core

from jax_cutlass.api.reports import origins
from jax_cutlass.fusion import alternatives, stages
from jax_cutlass.fusion.decisions import PRIMITIVES, Located, step_of
from jax_cutlass.ir import views
from jax_cutlass.ir.program import DOTS, Step

_REACH = 8  # The search looks this many steps past the product.


class Blockers:
    """Searches the programs of one traced function."""

    def __init__(self, traced: core.Jaxpr) -> None:
        # The final program has lost the marks of fused functions, so its equations are known by their tracebacks.
        found = {(step.origin.source_info.traceback, fused) for step, fused in origins.walk(traced) if step.origin}
        self._outside = {traceback for traceback, _ in found if (traceback, True) not in found}
        self._readers = functools.cache(_readers)

    def find(self, decision: Located) -> str | None:
        """Returns what follows a product that `fuse` planned a kernel for, or None for any other product.

        That is the nearest operation that no epilogue can hold, or else the reason why the result is needed as it is.
        """
        if not (decision.call or decision.declined) or not decision.products[0].params["spec"].loose:
            return None
        if alternatives.feeds_another(decision.equation, decision):
            return "its result goes straight to another product"
        readers, values = self._readers(decision.jaxpr), decision.equation.outvars
        passed: Step | None = None  # This is the first step on the way that computes something.
        for _ in range(_REACH):
            equations = list({id(each): each for value in values for each in readers.get(value, ())}.values())
            steps = [step_of(each) for each in equations if each.source_info.traceback not in self._outside]
            others = [step for step in steps if step.primitive not in PRIMITIVES and step.name not in DOTS]
            if blocker := next((step for step in others if not stages.is_elementwise(step)), None):
                return f"blocked by {_named(blocker)}"
            passed = passed or next(filter(_computes, others), None)
            if not others:
                break
            values = [value for step in others if step.origin for value in step.origin.outvars]
        if passed:
            return f"XLA runs {_named(passed)}"
        if steps:
            return "its result goes straight to another product"
        return "its result leaves the fused function" if equations else "its result is returned as it is"


def _readers(jaxpr: core.Jaxpr) -> Mapping[core.Var, Sequence[core.JaxprEqn]]:
    readers = defaultdict(list)
    for equation in jaxpr.eqns:
        for atom in equation.invars:
            if isinstance(atom, core.Var):
                readers[atom].append(equation)
    return readers


def _computes(step: Step) -> bool:
    return not views.is_view(step) and step.name != "convert_element_type"


def _named(step: Step) -> str:
    name = "a sum of gradients" if step.name == "add_any" else origins.primitive_name(step)
    source = origins.source_of([step.origin] if step.origin else [])
    return f"{name} at {source}" if source else name
