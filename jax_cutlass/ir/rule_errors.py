"""Lets a traced function catch the errors of its custom derivatives' rules, as it can under plain `grad`.

Plain `grad` runs the first rule during the call, so the caller's `except` can choose another way. A traced function's
rules run after it has returned, and only then is it known which of them are needed. So the function is traced again,
and this time the call whose rule failed raises that error. That is right only if tracing it changes nothing.
"""

import contextvars
import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.extend import core

_CURRENT = contextvars.ContextVar["Calls | None"]("calls", default=None)


class Calls:
    """Numbers the calls with custom derivatives that one function makes itself, outside any `jit` or loop."""

    def __init__(self) -> None:
        self._count = 0
        self._trace: Any = None
        self._failed: dict[int, Exception] = {}  # Maps the number of a call to the error that its rule has had.
        self._raising: dict[int, Exception] = {}

    def trace(self, function: Callable[[], Any]) -> Any:
        """Calls the function, under the trace that its own calls will have."""
        self._count, self._trace = 0, core.get_opaque_trace_state()
        origins = [(error, error.__traceback__) for error in self._raising.values()]
        token = _CURRENT.set(self)
        try:
            result = function()
        finally:
            _CURRENT.reset(token)
            self._trace = None
        for error, origin in origins:  # A caught error has gained the function's frames, which hold its tracers.
            error.__traceback__ = origin
        return result

    def raise_next_time(self, error: Exception) -> bool:
        """Makes the call whose rule had this error raise it in later traces. Returns whether there is one."""
        found = {number: error for number, own in self._failed.items() if own is error}
        self._raising, self._failed = self._raising | found, {}
        return bool(found)

    def watched(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        if core.get_opaque_trace_state() != self._trace:
            return rule
        number = self._count = self._count + 1
        if number in self._raising:
            raise self._raising[number]

        @functools.wraps(rule, updated=())
        def noting(*args: Any) -> Any:
            try:
                return rule(*args)
            except Exception as error:
                self._failed[number] = error
                raise

        return noting


def watched(rule: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the first rule of a call that is being traced. Raises its error, if it had one after the last trace."""
    calls = _CURRENT.get()
    return calls.watched(rule) if calls else rule


def is_repeatable(closed: Any, trace: Callable[[], Any]) -> bool:
    """Returns whether tracing a function again gives the same closed jaxpr.

    It does not if the function draws from an iterator, or from the names or random streams of a Linen module around it.
    """
    try:
        again = trace()
        texts = {re.sub(r" at 0x\w+", "", str(each.jaxpr)) for each in (closed, again)}
        pairs = zip(closed.consts, again.consts)
        return len(texts) == 1 and all(x is y or np.asarray(x).tobytes() == np.asarray(y).tobytes() for x, y in pairs)
    except Exception:  # Either the function has used something up, or it has closed over another tracer.
        return False
