"""Traces a fused function, and runs it with marks on its equations and with products in place of its dots.

Each product and its epilogue become a provisional region, whose derivative saves the product and computes the rest
again. That matters where a loop or a call keeps what is saved in memory. Lowering forms the final regions.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import jax
from jax.extend import core, source_info_util

from jax_cutlass.fusion import eager, scope
from jax_cutlass.fusion.patterns.rewrites import with_patterns
from jax_cutlass.fusion.regions import with_provisional_regions
from jax_cutlass.fusion.rewriter import BODIES, Rewriter
from jax_cutlass.ir import closures, rule_errors, scopes
from jax_cutlass.ir.program import DOTS, PRODUCTS, Program, Step, Value, holds
from jax_cutlass.primitives.product import Choice
from jax_cutlass.runtime import jax_internals

_COMPILED = ("jit", "scan", "while", "cond")  # JAX ignores a donation inside these.


def call(function: Callable[[], Any], choice: Choice, donates: bool = False) -> Any:
    """Calls the function with its products rewritten. Results that are not arrays pass through.

    With `donates`, the function is nothing but one call of a jitted function, whose donation is kept.
    """
    calls = rule_errors.Calls()
    trace = functools.partial(closures.trace_results, lambda: calls.trace(function))
    while True:
        closed, rebuild = trace()
        try:
            return rebuild(_run(closed, function, choice, donates))
        except Exception as error:
            if closed.effects or not jax_internals.is_from_custom_rule(error):  # An effect must not happen twice.
                raise
            if not rule_errors.is_repeatable(closed, lambda: trace()[0]):
                raise
            if not calls.raise_next_time(error):
                break
    return function()  # The rule lies in a call or a loop, from which only JAX can raise its error in the right place.


def _run(closed: Any, function: Callable[[], Any], choice: Choice, donates: bool) -> list[Any]:
    """Rewrites and evaluates the function's jaxpr."""
    if jax_internals.is_eager():
        closed = _EagerRewriter(_captured).rewrite(closed if donates else _without_donation(closed), choice)
    else:
        closed = Rewriter(_captured).rewrite(closed, choice)
    names = scope.Mark(choice).after(source_info_util.current_name_stack())
    with source_info_util.set_name_stack(names), jax_internals.locating_nans(function):
        return _evaluate(closed)


def _captured(program: Program) -> Program:
    """Returns the program as JAX is to transform it: with its patterns replaced, and with provisional regions."""
    return with_provisional_regions(with_patterns(program))


class _EagerRewriter(Rewriter):
    """Rewrites a function that runs outside `jit`, so that its calls and loops are compiled as they would have been.

    JAX caches a compilation by its jaxpr, so each body is rewritten only once for as long as it lives.
    """

    # None stands for a body that stays as it is, which as a value would keep its own key alive.
    _bodies: ClassVar = weakref.WeakKeyDictionary[Any, dict[Choice | None, Any]]()

    def rewrite_body(self, body: Any, choice: Choice | None) -> Any:
        if isinstance(body, tuple):
            return tuple(self.rewrite_body(branch, choice) for branch in body)
        known = self._bodies.setdefault(body, {})
        if choice not in known:
            new = Rewriter(_captured).rewrite(body, choice)
            known[choice] = None if new is body else new
        return known[choice] or body

    def inlines(self, equation: core.JaxprEqn) -> bool:
        """Keeps a `jit` that multiplies. Any other may belong to an epilogue, as `jax.nn.silu` does.

        A `jit` also hides from `debug_nans` the NaNs that it masks.
        """
        multiplies = holds(core.jaxprs_in_params(equation.params), DOTS + PRODUCTS)
        return super().inlines(equation) and not (multiplies or eager.is_checking_values())


def _without_donation(jaxpr: Any) -> Any:
    """Returns an equivalent jaxpr that deletes no array when it is evaluated.

    Outside `jit`, a function such as `ravel` may return a new array and yet leave no equation when it is traced. To
    donate its result would then delete its argument.
    """

    def keeping(equation: core.JaxprEqn) -> core.JaxprEqn:
        name, params = equation.primitive.name, equation.params
        new = {key: _without_donation(params[key]) for key in BODIES.get(name, ()) if name not in _COMPILED}
        if any(params.get("donated_invars", ())):
            new["donated_invars"] = (False,) * len(params["donated_invars"])
        if any(each.name == "DONATE_INPUT" for each in params.get("copy_semantics", ())):
            new["copy_semantics"] = tuple(type(each).ALWAYS_COPY for each in params["copy_semantics"])
        return equation.replace(params=params | new) if any(new[key] is not params[key] for key in new) else equation

    inner = getattr(jaxpr, "jaxpr", jaxpr)  # In jax 0.10, a jaxpr that has constants is wrapped.
    kept = list(map(keeping, inner.eqns))
    if all(new is old for new, old in zip(kept, inner.eqns)):
        return jaxpr
    return inner.replace(eqns=kept) if inner is jaxpr else jaxpr.replace(jaxpr=inner.replace(eqns=kept))


def _evaluate(closed: Any) -> list[Any]:
    """Runs a jaxpr that has no arguments. Equations from an `enable_x64` scope are transformed inside one again."""
    jaxpr = closed.jaxpr
    if jax.enable_x64.value or not any(scopes.is_wide(var.aval) for each in jaxpr.eqns for var in each.outvars):
        return jax.core.eval_jaxpr(jaxpr, closed.consts)  # `jaxpr_as_fun` would switch `debug_nans` off.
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
