"""Removes dead code also from the bodies of `while` loops, where JAX leaves it to XLA.

XLA drops a stack that nothing reads. It cannot do so once the steps of its scan read their results back from it.
"""

import functools
from typing import Any

from jax import lax
from jax.extend import core
from jax.interpreters import partial_eval

from jax_cutlass.fusion.rewriter import BODIES
from jax_cutlass.fusion.stacks.scans import variables
from jax_cutlass.ir.program import holds


def without_dead_code(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """Returns the jaxpr without what its results and effects do not need, in each loop that holds a scan too."""

    @functools.cache
    def pruned(body: Any) -> Any:
        """A caller is pruned before its bodies, since it decides which of their results are needed."""
        if isinstance(body, tuple):
            return tuple(map(pruned, body))
        body, _ = partial_eval.dce_jaxpr(body, [True] * len(body.outvars), instantiate=True)
        read = set(variables([*body.outvars, *(atom for each in body.eqns for atom in each.invars)]))
        return body.replace(eqns=[with_bodies(each, read) for each in body.eqns])

    def with_bodies(equation: core.JaxprEqn, read: set[Any]) -> core.JaxprEqn:
        inner = list(core.jaxprs_in_params(equation.params))
        if not (holds(inner, ("scan",)) and (equation.primitive is lax.while_p or holds(inner, ("while",)))):
            return equation
        params = _with_idle_carries(equation, read) if equation.primitive is lax.while_p else equation.params
        bodies = {name: pruned(params[name]) for name in BODIES.get(equation.primitive.name, ())}
        return equation.replace(params=params | bodies)

    return pruned(jaxpr)  # type: ignore[no-any-return]


def _with_idle_carries(loop: core.JaxprEqn, read: set[Any]) -> dict[str, Any]:
    """Returns the parameters of a `while` whose body passes each value that nothing needs on as it is."""
    test, body = loop.params["cond_jaxpr"], loop.params["body_jaxpr"]
    first = loop.params["body_nconsts"]
    tested = partial_eval.dce_jaxpr(test, [True])[1][loop.params["cond_nconsts"] :]
    needed, known = [var in read or is_tested for var, is_tested in zip(loop.outvars, tested)], None
    while needed != known:
        known, used = needed, partial_eval.dce_jaxpr(body, needed)[1][first:]
        needed = list(map(max, known, used))
    ends = [end if is_needed else start for start, end, is_needed in zip(body.invars[first:], body.outvars, needed)]
    return loop.params | {"body_jaxpr": body.replace(outvars=ends)}
