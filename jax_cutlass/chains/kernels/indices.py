"""Does arithmetic on the indices of generated code, and keeps track of what they are multiples of."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

# This declares an unsigned variable with the value of an expression, and returns its name.
Namer = Callable[[str], str]


class Term(NamedTuple):
    name: str
    bound: int  # The variable is less than this.
    factor: int


@dataclass(frozen=True)
class Index:
    """A constant plus multiples of some variables, none of which is negative.

    Neighbouring elements then differ only in the constant, so one load of a vector serves them all.

    >>> row, column = (Index.of("v", 64) * 8 + 3).divided(128, lambda text: f"({text})")
    >>> str(row), str(column)
    ('((v) / 16)', '8 * ((v) % 16) + 3')
    """

    terms: tuple[Term, ...] = ()
    constant: int = 0

    @classmethod
    def of(cls, name: str, bound: int) -> "Index":
        return cls((Term(name, bound, 1),) if bound > 1 else ())

    def __add__(self, other: "Index | int") -> "Index":
        if isinstance(other, int):
            return Index(self.terms, self.constant + other)
        return Index(self.terms + other.terms, self.constant + other.constant)

    def __mul__(self, factor: int) -> "Index":
        return Index(tuple(x._replace(factor=x.factor * factor) for x in self.terms), self.constant * factor)

    def __str__(self) -> str:
        terms = [x.name if x.factor == 1 else f"{x.factor} * {x.name}" for x in self.terms]
        return " + ".join([*terms, str(self.constant)] if self.constant or not terms else terms)

    @property
    def largest(self) -> int:
        return self.constant + sum((x.bound - 1) * x.factor for x in self.terms)

    @property
    def unit(self) -> int:
        """The greatest number that divides all but the constant, which is 0 if there is nothing else."""
        return math.gcd(*(x.factor for x in self.terms))

    def divided(self, divisor: int, named: Namer) -> tuple["Index", "Index"]:
        """Returns the quotient and the remainder."""
        whole, left = divmod(self.constant, divisor)
        quotient = Index(_scaled([x for x in self.terms if x.factor % divisor == 0], divisor), whole)
        rest = Index(tuple(x for x in self.terms if x.factor % divisor), left)
        if rest.largest < divisor:
            return quotient, rest
        unit = math.gcd(rest.unit, divisor)
        coarse, count = Index(_scaled(rest.terms, unit), left // unit), divisor // unit
        name = named(str(coarse))
        quotient += Index.of(named(f"{name} / {count}"), coarse.largest // count + 1)
        return quotient, Index.of(named(f"{name} % {count}"), count) * unit + left % unit

    def unraveled(self, shape: Sequence[int], named: Namer) -> list["Index"]:
        """Returns the coordinates of this flat index in an array of that shape."""
        rest, found = self, []
        for axis in reversed(range(len(shape))):
            rest, own = (Index(), rest) if math.prod(shape[:axis]) == 1 else rest.divided(shape[axis], named)
            found.append(own if shape[axis] > 1 else Index())
        return found[::-1]


def raveled(coordinates: Sequence[Index], shape: Sequence[int]) -> Index:
    """Returns the flat index of an element. Along an axis of extent 1, any coordinate is taken for 0."""
    flat = Index()
    for own, extent in zip(coordinates, shape):
        flat = flat * extent + own if extent > 1 else flat
    return flat


def _scaled(terms: Sequence[Term], divisor: int) -> tuple[Term, ...]:
    return tuple(x._replace(factor=x.factor // divisor) for x in terms)
