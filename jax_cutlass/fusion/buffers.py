"""Finds which variables of a program XLA may keep in one buffer, by a union-find over its equations."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from jax.extend import core

LOOPS = ("scan", "while")
STATIC_READS, WRITES = ("slice", "split"), ("dynamic_update_slice", "scatter")
_MAY_VANISH = (
    *("add", "add_any", "sub", "mul", "div", "pow", "max", "min", "clamp", "select_n", "complex", "concatenate"),
    *("and", "or", "xor", "shift_left", "shift_right_logical", "shift_right_arithmetic", *WRITES),
)


class Buffers:
    """The sets of variables that may share a buffer, as far as some equations show."""

    def __init__(self, equations: Iterable[core.JaxprEqn]) -> None:
        self._parents: dict[Any, Any] = {}
        for equation in equations:
            for one, other in _may_share(equation):
                self.merge(one, other)

    def of(self, atom: Any) -> Any:
        """Returns the variable that stands for the atom's set. A literal is in a set of its own."""
        if isinstance(atom, core.Literal):
            return id(atom)
        while (parent := self._parents.get(atom, atom)) is not atom:
            self._parents[atom] = self._parents.get(parent, parent)
            atom = parent
        return atom

    def merge(self, one: Any, other: Any) -> None:
        if not isinstance(one, core.Literal) and not isinstance(other, core.Literal):
            self._parents[self.of(one)] = self.of(other)


def _may_share(equation: core.JaxprEqn) -> Iterator[tuple[Any, Any]]:
    """Yields the pairs of atoms that may be one buffer because of the equation."""
    name = equation.primitive.name
    inputs: list[Any] = equation.invars
    outputs: list[Any] = equation.outvars
    # XLA inlines calls, updates arrays in place, and merges a static slice with the slice that it is taken from.
    for inner in core.jaxprs_in_params(equation.params):
        yield from (*zip(inputs[::-1], inner.invars[::-1]), *zip(outputs, inner.outvars))
    if name in STATIC_READS + WRITES:
        yield from ((inputs[0], output) for output in outputs)
    # It may also drop any operation that keeps an array's size, such as a cast there and back, or a product by 1.
    arrays = [atom for atom in inputs if getattr(atom.aval, "ndim", 0)]
    for source, output in itertools.product(arrays if len(arrays) == 1 or name in _MAY_VANISH else (), outputs):
        if source.aval.size == getattr(output.aval, "size", None):
            yield source, output
