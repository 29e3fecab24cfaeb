"""Recognises the ways to pick each token's element at its label: gathers, and sums under a one-hot."""

import enum
import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutlass.fusion.patterns.graph import Graph, on_host
from jax_cutlass.fusion.patterns.loss.formulas import Applied, Formula, Operand, parts, unwidened
from jax_cutlass.fusion.patterns.loss.layout import Layout
from jax_cutlass.ir.program import Step, Value

_CAST = "convert_element_type"


class Miss(enum.Enum):
    """What a label outside the vocabulary picks. A negative index that wraps has done so before the gather."""

    FILL = enum.auto()  # It gives a constant: NaN by default, and 0 under a one-hot.
    CLAMP = enum.auto()  # It picks the nearest column.
    CLAMP_VALUE = enum.auto()  # It picks the nearest column's value, and no derivative. This is indexing's default.


_MISSES = {
    lax.GatherScatterMode.FILL_OR_DROP: Miss.FILL,
    lax.GatherScatterMode.CLIP: Miss.CLAMP,
    lax.GatherScatterMode.PROMISE_IN_BOUNDS: Miss.CLAMP_VALUE,
}


@dataclass(frozen=True)
class Pick:
    """The labels of a loss, and what it reads for one that is outside the vocabulary."""

    labels: Operand
    miss: Miss
    fill: float = 0.0
    gather: Step | None = None  # A one-hot has none.


def of_gather(graph: Graph, step: Step, layout: Layout) -> Pick | None:
    """Returns the pick of a gather that reads one element of each token, in the tokens' order, or None for another."""
    numbers, indices, count = step.params["dimension_numbers"], step.inputs[1], math.prod(layout.tokens)
    is_single = set(step.params["slice_sizes"]) == {1} and step.outputs[0].aval.size == count
    if not is_single or step.params["mode"] not in _MISSES or (columns := _columns(graph, indices)) is None:
        return None
    by_axis, batch = dict(zip(numbers.start_index_map, columns)), indices.aval.shape[:-1]
    batching = dict(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims))
    axes = [axis for axis in range(len(layout.shape)) if axis != layout.axis]
    for axis, wanted in zip(axes, _coordinates(layout.tokens)):
        if axis in by_axis:
            found = graph.constant(by_axis[axis])
        else:
            found = _coordinates(batch)[batching[axis]] if axis in batching else np.zeros(count, int)
        if found is None or not np.array_equal(found.reshape(-1), wanted):
            return None
    if layout.axis not in by_axis:
        return None
    labels = Operand(by_axis[layout.axis], batch, Layout(batch, None), len(layout.moves))
    fill = step.params["fill_value"]
    return Pick(labels, _MISSES[step.params["mode"]], math.nan if fill is None else float(fill), step)


def _coordinates(shape: tuple[int, ...]) -> Any:
    """Returns each element's index along each axis, in row-major order."""
    return np.indices(shape, np.int32).reshape(len(shape), math.prod(shape))


def _columns(graph: Graph, indices: Value) -> list[Value] | None:
    """Returns the arrays that a gather's indices were joined from, one for each indexed axis."""
    if indices.aval.shape[-1] == 1:
        return [indices]
    step = graph.makers.get(indices)
    is_joined = step and step.name == "concatenate" and step.params["dimension"] == indices.aval.ndim - 1
    return list(step.inputs) if step and is_joined and all(x.aval.shape[-1] == 1 for x in step.inputs) else None


def is_whole_gather(graph: Graph, step: Step) -> bool:
    """Returns whether the step is a gather of all of its operand, as `take(0, axis)` is along an axis of extent 1."""
    if step.name != "gather" or step.outputs[0].aval.size != step.inputs[0].aval.size:
        return False
    is_whole = tuple(step.params["slice_sizes"]) == step.inputs[0].aval.shape
    return is_whole and (indices := graph.constant(step.inputs[1])) is not None and not indices.any()


@dataclass(frozen=True)
class OneHot:
    """The comparison of the labels with the numbers of the columns, inside some formula."""

    comparison: Applied
    labels: Operand

    @classmethod
    def inside(cls, graph: Graph, formula: Formula) -> "OneHot | None":
        for part in parts(formula):
            if not (isinstance(part, Applied) and part.step.name == "eq"):
                continue
            for labels, numbers in (part.operands, part.operands[::-1]):
                is_labels = isinstance(labels, Operand) and not labels.has_columns
                if is_labels and _counts_columns(graph, numbers):
                    return cls(part, labels)  # type: ignore[arg-type]
        return None

    def masks(self, formula: Formula) -> bool:
        """Returns whether the formula is 0 in every column but the label's, if its factors are finite."""
        zeros: set[Formula] = {self.comparison}
        for part in parts(formula):
            if _is_zero(part):
                zeros.add(part)
            elif isinstance(part, Applied):
                found, name = [operand in zeros for operand in part.operands], part.step.name
                if name == "select_n":
                    is_zero = found[1] if found[0] else all(found[1:])
                else:
                    is_zero = any(found) if name in ("mul", "and") else name in (_CAST, "neg", "div") and found[0]
                zeros.update([part] if is_zero else [])
        return formula in zeros

    def selected(self, formula: Formula) -> Formula | None:
        """Returns the formula that this one selects at the label and does nothing else to, or None."""
        if not isinstance(formula := unwidened(formula), Applied):
            return None
        if formula.step.name == "select_n":
            which, other, chosen = formula.operands
            return chosen if which is self.comparison and _is_zero(other) else None
        found = self.weighted(formula)
        return found[0] if found and found[1:] == (1, 0) else None

    def weighted(self, formula: Formula) -> tuple[Formula, float, float] | None:
        """Splits a product into a factor, and the two constants that it is multiplied by: at the label, and off it."""
        if isinstance(formula := unwidened(formula), Applied) and formula.step.name == "mul":
            for target, factor in (formula.operands, formula.operands[::-1]):
                on, off = (self._constant(target, is_hit) for is_hit in (True, False))
                if on is not None and off is not None:
                    return factor, float(on), float(off)
        return None

    def _constant(self, formula: Formula, is_hit: bool) -> Any:
        """Returns the formula's value for this result of the comparison, or None if it depends on anything else."""
        known: dict[Formula, Any] = {self.comparison: np.bool_(is_hit)}
        for part in parts(formula):
            if isinstance(part, Operand) and not part.value.aval.ndim:
                known[part] = part.value.constant
            elif isinstance(part, Applied) and all(known.get(each) is not None for each in part.operands):
                known.setdefault(part, on_host(part.step, [known[each] for each in part.operands]))
        return known.get(formula)


def _counts_columns(graph: Graph, formula: Formula) -> bool:
    """Returns whether the formula is each column's number, as an integer."""
    if not (isinstance(formula, Operand) and formula.has_columns):
        return False
    numbers = graph.constant(formula.value) if jnp.issubdtype(formula.value.aval.dtype, jnp.integer) else None
    return numbers is not None and np.array_equal(numbers.reshape(-1), np.arange(numbers.size))


def _is_zero(formula: Formula) -> bool:
    is_number = isinstance(formula, Operand) and not formula.value.aval.ndim and formula.value.constant is not None
    return is_number and bool(formula.value.constant == 0)  # type: ignore[union-attr]
