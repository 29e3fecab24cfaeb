"""Describes the arrays that have an element for each logit, by formulas that hold no such array.

A formula holds for each token and column, so it does not change when the tokens are moved.
"""

import enum
import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutlass.epilogue import operations
from jax_cutlass.fusion.patterns.graph import Graph
from jax_cutlass.fusion.patterns.loss.layout import Layout, Move, Shape, keeps_order, viewed, without
from jax_cutlass.ir.program import Step, Value
from jax_cutlass.loss.logit_map import rebound

_MAX_DEPTH = 48  # This bounds a formula, and so the recursion over it.
_REACH = 8  # The formula of an array that does not depend on the head looks back over at most this many steps.


@dataclass(frozen=True)
class Sums:
    """The head's product."""

    dtype: np.dtype


@dataclass(frozen=True, eq=False)
class Operand:
    """An array that does not depend on the head, with one element, or one for each token, or one for each column."""

    value: Value
    shape: Shape  # This has the rank of the layout, and extents of 1 where the array is broadcast.
    layout: Layout  # Its moves are the last ones before the array meets the head's tokens.
    seen: int  # The head's tokens have had so many moves by then.

    @property
    def has_columns(self) -> bool:
        return self.layout.axis is not None and self.shape[self.layout.axis] != 1

    @property
    def has_rows(self) -> bool:
        return math.prod(without(self.shape, self.layout.axis)) != 1


class Kind(enum.Enum):
    LOGIT = enum.auto()
    LOG_SUM = enum.auto()  # The token's log-sum-exp.
    PICKED = enum.auto()  # The label's logit, or whatever the program reads for a label outside the vocabulary.
    SHIFT = enum.auto()  # A number for each token that is not known, such as its maximum. It must cancel.
    FIXED_SHIFT = enum.auto()  # The same, with no derivative.


SHIFTS = (Kind.SHIFT, Kind.FIXED_SHIFT)
Term = tuple[Kind, Any]  # This has the formula of the logits, or the value that a shift is.


@dataclass(frozen=True, eq=False)
class Linear:
    """A sum of multiples of terms, or the exponential of that."""

    terms: Mapping[Term, int]
    dtype: np.dtype
    is_exponential: bool = False

    def plus(self, other: "Linear", sign: int) -> "Linear":
        sums = {x: self.terms.get(x, 0) + sign * other.terms.get(x, 0) for x in {**self.terms, **other.terms}}
        return replace(self, terms={term: count for term, count in sums.items() if count})

    def count(self, *kinds: Kind) -> int:
        """Returns the sum of the multiples of the terms of these kinds."""
        return sum(count for (kind, _), count in self.terms.items() if kind in kinds)

    def has(self, *kinds: Kind) -> bool:
        return any(kind in kinds for kind, _ in self.terms)

    def with_logit_as(self, kind: Kind) -> "Linear | None":
        """Returns the sum with a term of this kind for its logit, or None unless it has exactly one logit."""
        found = {term: count for term, count in self.terms.items() if term[0] is Kind.LOGIT}
        if list(found.values()) != [1]:
            return None
        (term,) = found
        return self.plus(Linear({term: -1, (kind, term[1]): 1}, self.dtype), 1)


@dataclass(frozen=True, eq=False)
class Applied:
    """An elementwise step on formulas."""

    step: Step
    operands: tuple["Formula", ...]

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.step.outputs[0].aval.dtype)

    @functools.cached_property
    def parts(self) -> tuple["Formula", ...]:
        """The formulas that this one is made of, each after its own parts, and then itself."""
        return (*dict.fromkeys(part for operand in self.operands for part in parts(operand)), self)


Formula = Sums | Operand | Linear | Applied


def parts(formula: Formula) -> tuple[Formula, ...]:
    return formula.parts if isinstance(formula, Applied) else (formula,)


def has_part(formula: Formula, kind: type) -> bool:
    return any(isinstance(part, kind) for part in parts(formula))


def unwidened(formula: Formula) -> Formula:
    """Returns the formula without any last casts that only widen a float."""
    while isinstance(formula, Applied) and operations.widens(formula.step) and _are_floats(formula.step):
        formula = formula.operands[0]
    return formula


def _are_floats(step: Step) -> bool:
    return all(jnp.issubdtype(value.aval.dtype, jnp.floating) for value in (*step.inputs, *step.outputs))


def as_linear(formula: Formula) -> Linear | None:
    """Returns the formula as a sum of terms. An elementwise function of the product is taken for the logits."""
    if isinstance(formula, Linear):
        return formula
    if isinstance(formula, Operand) or not has_part(formula, Sums) or not jnp.issubdtype(formula.dtype, jnp.floating):
        return None
    return Linear({(Kind.LOGIT, unwidened(formula)): 1}, formula.dtype)


class Formulas:
    """Makes the formulas of one head. Those that compute the same are one object."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._known = graph, dict[Hashable, Formula]()
        self._found = functools.cache(self._find)

    def applied(self, step: Step, operands: Sequence[Formula]) -> Formula | None:
        """Returns the formula of an elementwise step, or None if it would be too long."""
        params = tuple(item for item in step.params.items() if item[0] != "sharding")
        formula = self._known.setdefault((step.primitive, params, *operands), Applied(step, tuple(operands)))
        return formula if len(parts(formula)) <= _MAX_DEPTH else None

    def of(self, value: Value, layout: Layout) -> Formula | None:
        """Returns the formula of an array that is broadcast to this layout, or None if it is as large as the logits."""
        return self._found(value, replace(layout, moves=()), len(layout.moves), _REACH)

    def _find(self, value: Value, layout: Layout, seen: int, reach: int) -> Formula | None:
        assert layout.axis is not None
        shape = value.aval.shape or (1,) * len(layout.shape)
        if not _has_both(shape, layout.axis):
            return self._operand(value, shape, layout, seen)
        if not reach or (step := self._graph.makers.get(value)) is None:
            return None
        if step.name == "iota":
            axis, dtype = step.params["dimension"], value.aval.dtype
            numbers = Value(jax.core.ShapedArray((shape[axis],), dtype), np.arange(shape[axis]).astype(dtype))
            return self._operand(numbers, _placed([axis], numbers, len(shape)), layout, seen)
        if step.name == "broadcast_in_dim":
            placed = _placed(step.params["broadcast_dimensions"], step.inputs[0], len(shape))
            if not _has_both(placed, layout.axis):
                return self._operand(step.inputs[0], placed, layout, seen)
        if step.name == "pvary":
            return self._found(step.inputs[0], layout, seen, reach - 1)
        if operations.refusal(step) is None or step.name == "eq":  # A one-hot may compare 64-bit labels.
            operands = [self._found(each, layout, seen, reach - 1) for each in step.inputs]
            return None if None in operands else self.applied(step, operands)  # type: ignore[arg-type]
        source = _source_layout(step, layout)
        return self._found(step.inputs[0], source, seen, reach - 1) if source else None

    def _operand(self, value: Value, shape: Shape, layout: Layout, seen: int) -> Formula:
        while (step := self._graph.makers.get(value)) and keeps_order(step):
            value = step.inputs[0]
        operand = Operand(value, shape, layout, seen)
        if not (operand.has_rows or operand.has_columns) and (constant := self._graph.constant(value)) is not None:
            value = Value(jax.core.ShapedArray((), value.aval.dtype), constant.reshape(()))
            operand = replace(operand, value=value)
        return self._known.setdefault((value.key(), *((shape, layout, seen) if operand.has_rows else ())), operand)


def _has_both(shape: Shape, axis: int) -> bool:
    """Returns whether an array of this shape can differ between tokens and also between columns."""
    return shape[axis] != 1 and math.prod(without(shape, axis)) != 1


def _placed(axes: Sequence[int], value: Value, rank: int) -> Shape:
    extents = dict(zip(axes, value.aval.shape))
    return tuple(extents.get(axis, 1) for axis in range(rank))


def _source_layout(step: Step, layout: Layout) -> Layout | None:
    """Returns the layout of a view's source, with the view's own move before the others, or None for another step."""
    shape = step.inputs[0].aval.shape if len(step.inputs) == len(step.outputs) == 1 else ()
    for axis in range(len(shape)):
        found = viewed(step, Layout(shape, axis))
        if found and (found.shape, found.axis) == (layout.shape, layout.axis):
            return Layout(shape, axis, found.moves + layout.moves)
    return None


def arranged(operand: Operand, array: Any, moves: Sequence[Move], x: Any) -> Any:
    """Returns an operand's array so that it broadcasts to the logits. The moves have given the tokens the type `x`."""
    tokens, sharding = x.shape[:-1], x.sharding.update(spec=jax.P(*x.sharding.spec[:-1], None))
    if not operand.has_rows:
        return array.reshape(*(1 for _ in tokens), -1) if operand.has_columns else array.reshape(())
    rows = jnp.broadcast_to(array.reshape(without(operand.shape, operand.layout.axis)), operand.layout.tokens)[
        ..., None
    ]
    for move in (*operand.layout.moves, *moves[operand.seen :]):
        rows = move.apply(rows)
    is_divided = any(sharding.spec) or any(jax.typeof(rows).sharding.spec)
    return rows.reshape(*tokens, 1, out_sharding=sharding if is_divided else None)


def evaluate(formula: Formula, array_of: Callable[[Any], Any]) -> jax.Array:
    """Computes a formula, from a function that gives the array of each part that is not a step."""
    known: dict[Formula, Any] = {}
    for part in parts(formula):
        if not isinstance(part, Applied):
            known[part] = array_of(part)
            continue
        step, arrays = part.step, [known[operand] for operand in part.operands]
        known[part] = rebound(step, jnp.broadcast_arrays(*arrays) if step.name in ("select_n", "clamp") else arrays)
    return known[formula]  # type: ignore[no-any-return]
