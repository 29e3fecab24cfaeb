"""Closure conversion of custom derivatives, for functions that the library traces while JAX differentiates them.

Plain `grad` runs a `custom_jvp` or `custom_vjp` rule while the arrays that it closes over still exist. A traced
function's rules run later, when those arrays are tracers of a finished trace. So each call of such a function gets them
as one more argument, and its rules read them from there.
"""

import contextlib
import contextvars
import functools
import gc
import inspect
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.interpreters import ad

from jax_cutlass.ir import rule_errors
from jax_cutlass.runtime import flax_internals, jax_internals

_CONVERTING = contextvars.ContextVar("converting", default=False)
_SEARCHED_OBJECTS = 500  # Past this many, tracing a rule is a quicker way to find its tracers than searching on.
_OPAQUE = (type, types.ModuleType, types.BuiltinFunctionType, jax.Array, np.ndarray, core.Primitive)

Cells = Sequence[tuple[types.CellType, Any]]  # These are closure variables, each with the value that it had.


def make_jaxpr(function: Callable[..., Any], avals: Sequence[Any] = ()) -> Any:
    """Returns the function's jaxpr, whose custom derivatives can run after the trace has ended."""
    with _converting(_CONVERTING.get() or jax_internals.is_differentiating()), flax_internals.guarding_objects():
        return jax.make_jaxpr(function)(*avals)


def trace_results(function: Callable[[], Any]) -> tuple[Any, Callable[[Sequence[Any]], Any]]:
    """Returns the jaxpr of the arrays in the function's result, and a function that makes the result from those."""
    static: list[Any] = []  # This holds no tracer, which `jax.checking_leaks` would report.

    def arrays() -> list[jax.Array]:
        leaves, structure = jax.tree.flatten(function())
        static[:] = structure, [None if isinstance(leaf, jax.Array) else leaf for leaf in leaves]
        return [leaf for leaf in leaves if isinstance(leaf, jax.Array)]

    def rebuild(values: Sequence[Any]) -> Any:
        (structure, leaves), remaining = static, iter(values)
        return jax.tree.unflatten(structure, [next(remaining) if leaf is None else leaf for leaf in leaves])

    return make_jaxpr(arrays), rebuild


@contextlib.contextmanager
def _converting(enabled: bool) -> Iterator[None]:
    if enabled:
        jax_internals.intercept_custom_calls(_call)
    token = _CONVERTING.set(enabled)
    try:
        yield
    finally:
        _CONVERTING.reset(token)


def _call(plain: Callable[..., Any], custom: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a `custom_jvp` or `custom_vjp` function. `plain` is JAX's own `__call__`."""
    is_jvp = isinstance(custom, jax.custom_jvp)
    names = ("jvp",) if is_jvp else ("fwd", "bwd")
    rules: list[Any] = [getattr(custom, name, None) for name in names]
    if not _CONVERTING.get() or not all(rules):
        return plain(custom, *args, **kwargs)
    static = [x for index, x in enumerate(args) if index in custom.nondiff_argnums]
    may_hold_tracers, cells = _search([*rules, *static, *(kwargs.values() if custom.nondiff_argnums else ())])
    custom = _copy(custom)
    # Plain `grad` runs the first rule during the call, before a loop can assign its closure variables again.
    setattr(custom, names[0], _with_cells(rules[0], cells))
    positional = _positional(custom.fun, args, kwargs) if may_hold_tracers else None
    transform = _forward_mode if is_jvp else _reverse_mode
    if positional is not None and (held := _tracers_read(custom, positional, transform)):
        custom = _converted_jvp(custom, held, positional) if is_jvp else _converted_vjp(custom, held)
        args, kwargs = (*positional, held), {}
    setattr(custom, names[0], rule_errors.watched(getattr(custom, names[0])))
    return plain(custom, *args, **kwargs)


def _copy(custom: Any) -> Any:
    """Returns a shallow copy. `copy.copy` fails on a `custom_vjp`, whose `__new__` has arguments."""
    copied = object.__new__(type(custom))
    vars(copied).update(vars(custom))
    return copied


def _search(roots: Sequence[Any]) -> tuple[bool, Cells]:
    """Returns whether a tracer may be reachable from the objects, and the closure variables on the way."""
    queue, seen, cells, found = list(roots), set[int](), list[tuple[types.CellType, Any]](), False
    for each in queue:
        found = found or isinstance(each, jax.core.Tracer)
        if id(each) in seen or isinstance(each, (jax.core.Tracer, *_OPAQUE)):
            continue
        seen.add(id(each))
        if len(seen) > _SEARCHED_OBJECTS:
            return True, cells
        if isinstance(each, types.FunctionType):  # Its globals would lead to every module.
            queue += [*(each.__closure__ or ()), each.__defaults__, each.__kwdefaults__, vars(each)]
            continue
        queue += (referents := gc.get_referents(each))
        if isinstance(each, types.CellType) and referents:
            cells.append((each, each.cell_contents))
    return found, cells


def _with_cells(rule: Callable[..., Any], cells: Cells) -> Callable[..., Any]:
    """Returns the rule, which sees the values that its closure variables had."""

    @functools.wraps(rule, updated=())
    def restored(*args: Any) -> Any:
        assigned = [(cell, old, new) for cell, old in cells for new in gc.get_referents(cell) if new is not old]
        for cell, old, _ in assigned:
            cell.cell_contents = old
        try:
            return rule(*args)
        finally:
            for cell, _, new in assigned:
                cell.cell_contents = new

    return restored


def _positional(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any] | None:
    """Returns the arguments as the rules get them, with any defaults, or None for a call that JAX will refuse."""
    if isinstance(function, functools.partial) and not kwargs:
        return args
    try:
        bound = inspect.signature(function).bind(*args, **kwargs)
    except (TypeError, ValueError):
        return None
    bound.apply_defaults()
    return None if bound.kwargs.keys() & kwargs.keys() else bound.args


def _tracers_read(custom: Any, args: Sequence[Any], transform: Callable[..., Any]) -> list[Any]:
    """Returns the tracers that `transform(function, *arrays)` reads besides the function's arguments."""
    dynamic = [index for index in range(len(args)) if index not in custom.nondiff_argnums]
    leaves, structure = jax.tree.flatten([args[index] for index in dynamic])

    def function(*arrays: Any) -> Any:
        given = dict(zip(dynamic, jax.tree.unflatten(structure, arrays)))
        return custom(*(given.get(index, x) for index, x in enumerate(args)))

    # A rule that raises may never be needed. If it is, it raises again then.
    with _converting(False), contextlib.suppress(Exception):
        closed = jax.make_jaxpr(lambda *arrays: transform(function, *arrays))(*leaves)
        return [x for x in closed.consts if isinstance(x, jax.core.Tracer)]
    return []


def _forward_mode(function: Callable[..., Any], *arrays: Any) -> Any:
    return jax.jvp(function, arrays, tuple(map(_like_tangent, arrays)))


def _reverse_mode(function: Callable[..., Any], *arrays: Any) -> Any:
    results, pull_back = jax.vjp(function, *arrays)
    return results, pull_back(jax.tree.map(_like_tangent, results))


def _like_tangent(array: Any) -> Any:
    return array if jnp.issubdtype(array.dtype, jnp.inexact) else np.zeros(array.shape, jax.dtypes.float0)


def _substituted(function: Callable[[], Any], held: Sequence[Any], values: Sequence[Any]) -> Any:
    """Calls the function with `values` in place of the tracers `held`. Results that are not arrays pass through."""
    # A rule may call the function again, whose own rules a higher derivative runs.
    with _converting(True), jax_internals.readable(held):
        closed, rebuild = trace_results(function)
    replacements = dict(zip(map(id, held), values, strict=True))
    return rebuild(jax.core.eval_jaxpr(closed.jaxpr, [replacements.get(id(x), x) for x in closed.consts]))


def _with_last_argument(custom: Any) -> Any:
    """Returns a copy of the function that takes one more argument, which only its rules will read."""

    def body(*args: Any) -> Any:
        return custom.fun(*args[:-1])

    converted = _copy(custom)
    converted.fun = functools.wraps(custom.fun, updated=())(body)
    del converted.fun.__wrapped__  # JAX would bind the arguments by the signature that this leads to.
    return converted


def _converted_jvp(custom: Any, held: Sequence[Any], args: Sequence[Any]) -> Any:
    """Returns a copy of a `custom_jvp` function whose rule reads the `held` tracers from a new last argument."""

    def jvp(*given: Any) -> Any:
        *static, (*primals, values), (*tangents, changes) = given
        if any(id(x) in in_body and not isinstance(change, SymbolicZero) for x, change in zip(held, changes)):
            raise TypeError(
                f"the custom_jvp function {converted.fun.__name__} closes over an array that is being differentiated, "
                "and its rule covers only its arguments: pass that array as an argument"
            )
        if not custom.symbolic_zeros:
            tangents = jax.tree.map(_instantiated, tangents)
        return _substituted(lambda: custom.jvp(*static, tuple(primals), tuple(tangents)), held, values)

    in_body = set(map(id, _tracers_read(custom, args, lambda function, *arrays: function(*arrays))))
    converted = _with_last_argument(custom)
    converted.jvp, converted.symbolic_zeros = jvp, True
    return converted


def _instantiated(tangent: Any) -> Any:
    return ad.instantiate_zeros(ad.Zero(tangent.aval)) if isinstance(tangent, SymbolicZero) else tangent


def _converted_vjp(custom: Any, held: Sequence[Any]) -> Any:
    """Returns a copy of a `custom_vjp` function whose rules read the `held` tracers from a new last argument."""

    def forward(*given: Any) -> Any:
        values = [x.value for x in given[-1]] if custom.symbolic_zeros else given[-1]
        results, residuals = _substituted(lambda: custom.fwd(*given[:-1]), held, values)
        return results, (residuals, values)

    def backward(*given: Any) -> Any:
        *static, (residuals, values), cotangents = given
        return (*_substituted(lambda: custom.bwd(*static, residuals, cotangents), held, values), None)

    converted = _with_last_argument(custom)
    converted.fwd, converted.bwd = forward, backward
    return converted
