"""Marks the equations that belong to a fused function, in a way that JAX's transformations keep.

JAX gives the equations of a derivative, or of a batched form, the name stack of the equation that they come from. So
a mark is an entry of that stack, which adds nothing to the names that a profile shows.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from jax.extend import core
from jax.extend.source_info_util import NameStack

from jax_cutlass.primitives.product import Choice


@dataclass(frozen=True)
class Mark:
    """An entry of a name stack. It marks a fused function with its `choice`, or else a provisional region."""

    choice: Choice | None = None

    def wrap(self, names: list[str]) -> None:
        """Adds no name. JAX calls this to print a name stack."""

    def after(self, names: NameStack) -> NameStack:
        entry: Any = self
        return NameStack((*names.stack, entry))


# This marks the regions that exist only until the program has been differentiated.
PROVISIONAL = Mark()
_in_derivative = ContextVar("in_derivative", default=False)


def _entries(equation: core.JaxprEqn | None) -> tuple[Any, ...]:
    return equation.source_info.name_stack.stack if equation else ()


def choice_of(equation: core.JaxprEqn | None) -> Choice | None:
    """Returns the choice of the innermost fused function that the equation belongs to, or None if there is none."""
    for entry in equation.source_info.name_stack.stack[::-1] if equation else ():
        if isinstance(entry, Mark) and entry.choice:
            return entry.choice
    return None


def is_provisional(equation: core.JaxprEqn | None) -> bool:
    return any(isinstance(entry, Mark) and entry.choice is None for entry in _entries(equation))


def is_differentiated(equation: core.JaxprEqn | None) -> bool:
    """Returns whether JAX has already differentiated the equation, as it has if `fuse` is around `grad`."""
    return _in_derivative.get() or (equation is not None and "jvp(" in str(equation.source_info.name_stack))


def is_transposed(equation: core.JaxprEqn | None) -> bool:
    """Returns whether the equation belongs to a backward pass."""
    return equation is not None and "transpose(" in str(equation.source_info.name_stack)


@contextlib.contextmanager
def inside(equation: core.JaxprEqn) -> Iterator[None]:
    """Within this, the equations of a loop's or a call's body count as differentiated if it is. Their names do not."""
    token = _in_derivative.set(is_differentiated(equation))
    try:
        yield
    finally:
        _in_derivative.reset(token)


def names_of(equation: core.JaxprEqn) -> NameStack:
    """Returns the equation's name stack without its marks."""
    return NameStack(tuple(entry for entry in _entries(equation) if not isinstance(entry, Mark)))


def renamed(equation: core.JaxprEqn, names: NameStack) -> core.JaxprEqn:
    return equation.replace(source_info=equation.source_info.replace(name_stack=names))


def marked(equation: core.JaxprEqn, mark: Mark) -> core.JaxprEqn:
    return renamed(equation, mark.after(equation.source_info.name_stack))
