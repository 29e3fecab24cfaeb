"""Reads the steps after a product as arithmetic on logits.

Each value gets a formula. Those of a softmax are sums of a few terms: the logit, the token's log-sum-exp, the label's
logit, and shifts such as the maximum. So every way to write the loss comes to the same sum, in which the shifts have
cancelled. The reading stops at any step that it cannot express, whose inputs a replacement must then compute.
"""

import heapq
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding

from jax_cutlass.epilogue import operations
from jax_cutlass.fusion import scope, stages
from jax_cutlass.fusion.patterns.graph import Graph
from jax_cutlass.fusion.patterns.loss import picks
from jax_cutlass.fusion.patterns.loss.formulas import (
    SHIFTS,
    Formula,
    Formulas,
    Kind,
    Linear,
    Sums,
    as_linear,
    has_part,
)
from jax_cutlass.fusion.patterns.loss.layout import Layout, viewed
from jax_cutlass.fusion.patterns.loss.picks import Miss, OneHot, Pick
from jax_cutlass.ir.program import DERIVATIVE_CALLS, Step, Value, has_effects
from jax_cutlass.primitives import dtypes

_MAX_OBSTACLES = 3  # The reading goes on past so many, to see whether they are in the way of a loss.


@dataclass(frozen=True)
class AtLabel:
    """A formula at each token's label, summed over some axes of the tokens."""

    formula: Formula
    tokens: tuple[int, ...]
    summed: tuple[int, ...] = ()
    smoothing: float = 0.0  # So much of the weight is spread evenly over all columns.
    scale: float = 1.0


@dataclass(frozen=True)
class Largest:
    """The index of each token's largest logit."""

    linear: Linear


class State(NamedTuple):
    """What the reading knows of a value."""

    layout: Layout
    content: Formula | AtLabel | Largest


class Reading:
    """The formulas of all that follows from one product, if this axis of its result is the vocabulary."""

    def __init__(self, graph: Graph, head: Step, axis: int) -> None:
        sums = head.outputs[0]
        self.graph, self._formulas, self._vocabulary = graph, Formulas(graph), sums.aval.shape[axis]
        self.states = {sums: State(Layout(sums.aval.shape, axis), Sums(sums.aval.dtype))}
        self.steps = [head]  # These are the steps that have been expressed.
        self.picks: list[Pick] = []
        self.constraints: list[tuple[Layout, Any]] = []  # These are the shardings that the logits are to have.
        self.obstacles: list[Step] = []  # These keep the tokens and the columns apart, but have no formula.
        self.readers: list[tuple[Value, Step]] = []  # These are the other steps, each with a value that it reads.
        pending, seen = list[int](), set[Step]()
        value: Value | None = sums
        while True:
            for step in (step for step in graph.consumers.get(value, ()) if step not in seen) if value else ():
                seen.add(step)
                heapq.heappush(pending, graph.positions[step])
            if not pending:
                break
            value = self._visit(graph.program.steps[heapq.heappop(pending)])

    def _visit(self, step: Step) -> Value | None:
        """Records the step. Returns its result, if that has a formula."""
        known = [self.states[value] for value in step.inputs if value in self.states]
        is_plain = len(step.outputs) == 1 and not has_effects(step) and scope.choice_of(step.origin)
        rules = (
            self._view,
            self._arithmetic,
            self._reduction,
            self._gather,
            self._einsum,
            self._elementwise,
            self._shift,
        )
        for rule in (*rules, self._obstacle) if is_plain and not any(map(_is_finished, known)) else ():
            if state := rule(step, known[0]):
                self.states[step.outputs[0]] = state
                self.steps.append(step)
                return step.outputs[0]
        self.readers += [(value, step) for value in step.inputs if value in self.states]
        return None

    def _view(self, step: Step, first: State) -> State | None:
        """Reads a step that computes nothing."""
        layout, shape = first.layout, step.outputs[0].aval.shape
        if any(value in self.states for value in step.inputs[1:]):
            return None
        if found := viewed(step, layout):
            return first._replace(layout=found)
        if layout.axis is None and picks.is_whole_gather(self.graph, step):
            return first._replace(layout=layout.reduced(shape))
        if layout.axis is None and step.name == "broadcast_in_dim":
            extents = dict(zip(step.params["broadcast_dimensions"], layout.shape))
            grown = [axis for axis, extent in enumerate(shape) if extent != extents.get(axis, 1)]
            is_row = len(grown) == 1 and shape[grown[0]] == self._vocabulary and list(extents) == sorted(extents)
            return first._replace(layout=Layout(shape, grown[0], layout.moves)) if is_row else None
        if layout.axis is not None and step.name == "sharding_constraint" and step.params["layout"] is None:
            if not isinstance(step.params["sharding"], NamedSharding):
                return None
            self.constraints.append((layout, step.params["sharding"]))
            return first
        return None

    def _arithmetic(self, step: Step, first: State) -> State | None:
        """Reads a step whose result is a sum of terms, or its exponential."""
        if not all(value in self.states for value in step.inputs) or not (layout := self._common_layout(step)):
            return None
        contents: list[Any] = [self.states[value].content for value in step.inputs]
        sums, dtype = list(map(as_linear, contents)), step.outputs[0].aval.dtype
        if step.name != "exp" and not any(isinstance(each, Linear) for each in contents):
            return None
        if None in sums or not jnp.issubdtype(dtype, jnp.floating):
            return None
        found = _combined(step.name, *sums)  # type: ignore[arg-type]
        if step.name == "convert_element_type" and layout.axis is None and not _may_skip_cast(contents[0], step):
            return None
        return State(layout, replace(found, dtype=dtype)) if found else None

    def _reduction(self, step: Step, first: State) -> State | None:
        """Reads a reduction over the vocabulary."""
        (layout, content), result = first, step.outputs[0]
        if step.name not in ("reduce_max", "reduce_sum", "argmax") or layout.axis not in step.params["axes"]:
            return None
        axes, linear = tuple(step.params["axes"]), as_linear(content)  # type: ignore[arg-type]
        reduced = layout.reduced(result.aval.shape)
        if step.name == "reduce_sum" and not (isinstance(content, Linear) and content.is_exponential):
            return self._one_hot_sum(content, layout, axes, result)  # type: ignore[arg-type]
        if len(axes) != 1 or linear is None:
            return None
        if step.name == "reduce_max":
            return State(reduced, Linear({(Kind.SHIFT, result): 1}, linear.dtype))
        if (total := linear.with_logit_as(Kind.LOG_SUM)) is None:
            return None
        if step.name == "reduce_sum":
            return State(reduced, total)
        # Rounding to 16 bits would make ties of log-probabilities whose logits differ.
        is_bounded = linear.has(Kind.LOG_SUM) or not linear.is_exponential
        is_ordered = not isinstance(content, Linear) or (linear.dtype.itemsize > 2 and is_bounded)
        return State(reduced, Largest(linear)) if is_ordered else None

    def _gather(self, step: Step, first: State) -> State | None:
        if step.name != "gather" or first.layout.axis is None or step.inputs[1] in self.states:
            return None
        if (pick := picks.of_gather(self.graph, step, first.layout)) is None:
            return None
        return self._picked(pick, first.content, first.layout, step.outputs[0])  # type: ignore[arg-type]

    def _einsum(self, step: Step, first: State) -> State | None:
        """Reads a dot that is an elementwise product and a sum."""
        if step.name != "dot_general" or any(value.aval.shape != first.layout.shape for value in step.inputs):
            return None
        (summed, others), (kept, other_kept) = (map(tuple, each) for each in step.params["dimension_numbers"])
        rest = tuple(axis for axis in range(len(first.layout.shape)) if axis not in summed)
        if first.layout.axis not in summed or summed != others or not kept == other_kept == rest:
            return None
        wide = dtypes.accumulator(*(value.aval.dtype for value in step.inputs))
        result = Value(step.inputs[0].aval.update(dtype=wide))
        params = {"new_dtype": wide, "weak_type": False, "sharding": None}
        factors = [
            self._formulas.applied(Step(lax.convert_element_type_p, params, [value], [result]), [formula])
            if formula and value.aval.dtype != wide
            else formula
            for value, formula in zip(step.inputs, self._operands(step, first.layout))
        ]
        formula = self._applied(Step(lax.mul_p, {"out_dtype": None}, [result, result], [result]), factors)
        return self._one_hot_sum(formula, first.layout, summed, step.outputs[0]) if formula else None

    def _elementwise(self, step: Step, first: State) -> State | None:
        """Reads any other elementwise step on an array as large as the logits.

        A `checkpoint_name` on the way to the logits stays a step of their formula, where policies still see it.
        """
        is_name = step.name == "name" and has_part(first.content, Sums)  # type: ignore[arg-type]
        if (operations.refusal(step) and not is_name) or not (layout := self._common_layout(step)):
            return None
        if layout.axis is None:
            return None
        formula = self._applied(step, self._operands(step, layout))
        return State(layout, formula) if formula else None

    def _shift(self, step: Step, first: State) -> State | None:
        """Reads an elementwise step on a shift, such as the guards around a maximum. Its result is another shift."""
        is_fixed, result = step.name == "stop_gradient", step.outputs[0]
        if not (is_fixed or operations.refusal(step) is None) or not (layout := self._common_layout(step)):
            return None
        contents: list[Any] = [self.states[value].content for value in step.inputs if value in self.states]
        if layout.axis is not None or not any(each.has(*SHIFTS) for each in contents):
            return None
        is_fixed = is_fixed or (len(contents) == len(step.inputs) and all(map(_is_fixed, contents)))
        return State(layout, Linear({(Kind.FIXED_SHIFT if is_fixed else Kind.SHIFT, result): 1}, result.aval.dtype))

    def _obstacle(self, step: Step, first: State) -> State | None:
        """Passes over a step that has no formula. There is then no replacement, but `explain` can say why."""
        is_same = first.layout.axis is not None and getattr(step.outputs[0].aval, "shape", None) == first.layout.shape
        is_known = step.name in (*DERIVATIVE_CALLS, "name", "sharding_constraint", "reshard")
        is_cut = step.name == "slice" and first.layout.axis is not None
        if len(self.obstacles) == _MAX_OBSTACLES or not (
            is_cut or (is_same and (is_known or stages.is_elementwise(step)))
        ):
            return None
        self.obstacles.append(step)
        return first._replace(layout=replace(first.layout, shape=step.outputs[0].aval.shape))

    def _one_hot_sum(self, formula: Formula, layout: Layout, axes: tuple[int, ...], result: Value) -> State | None:
        """Reads a sum over the vocabulary, and perhaps over tokens, of a formula that has a one-hot."""
        assert layout.axis is not None
        if (hot := OneHot.inside(self.graph, formula)) is None:
            return None
        pick = Pick(hot.labels, Miss.FILL)
        summed = tuple(axis - (axis > layout.axis) for axis in axes if axis != layout.axis)
        if hot.masks(formula):
            return self._picked(pick, hot.selected(formula) or formula, layout, result, summed)
        if (found := hot.weighted(formula)) is None:
            return None
        factor, on, off = found
        scale = on + off * (self._vocabulary - 1)
        if not (scale and 0 < (smoothing := off * self._vocabulary / scale) < 1):
            return None
        self.picks.append(pick)
        return State(layout.reduced(result.aval.shape), AtLabel(factor, layout.tokens, summed, smoothing, scale))

    def _picked(
        self, pick: Pick, formula: Formula, layout: Layout, result: Value, summed: tuple[int, ...] = ()
    ) -> State | None:
        """Returns the state of a formula at the label. A bare logit stays a term, for a log-sum-exp to meet."""
        linear, reduced = as_linear(formula), layout.reduced(result.aval.shape)
        self.picks.append(pick)
        if linear and not (summed or linear.is_exponential or linear.has(Kind.LOG_SUM, Kind.PICKED)):
            # A missing label drops the shift with the logit, and then it does not cancel. A NaN hides its value.
            hides_value = pick.miss is not Miss.FILL or np.isnan(pick.fill)
            dropped = () if pick.miss is Miss.CLAMP else (Kind.SHIFT,) if hides_value else SHIFTS
            if not linear.has(*dropped) and (picked := linear.with_logit_as(Kind.PICKED)):
                return State(reduced, replace(picked, dtype=result.aval.dtype))
        return State(reduced, AtLabel(linear or formula, layout.tokens, summed))

    def _common_layout(self, step: Step) -> Layout | None:
        """Returns the layout of an elementwise step's result, if it pairs the same tokens of all inputs with states."""
        layouts = [self.states[value].layout for value in step.inputs if value in self.states]
        widest = next((layout for layout in layouts if layout.shape == step.outputs[0].aval.shape), None)
        return widest if widest and all(map(widest.holds, layouts)) else None

    def _operands(self, step: Step, layout: Layout) -> list[Any]:
        """Returns the formula of each input, or None for one that has none."""
        states = [self.states.get(value) for value in step.inputs]
        return [
            self._formulas.of(value, layout) if state is None else state.content if layout.holds(state.layout) else None
            for value, state in zip(step.inputs, states)
        ]

    def _applied(self, step: Step, operands: list[Any]) -> Formula | None:
        """Returns the step's formula, unless it reads both the product itself and a softmax of it."""
        formula = None if None in operands else self._formulas.applied(step, operands)
        return None if formula and has_part(formula, Sums) and has_part(formula, Linear) else formula


def _is_finished(state: State) -> bool:
    """Returns whether the program's own steps are to go on from this value, as they do from each token's loss."""
    if not isinstance(content := state.content, Linear):
        return isinstance(content, AtLabel | Largest)
    is_loss = content.has(Kind.PICKED) and not content.count(Kind.LOG_SUM, Kind.PICKED)
    return is_loss and not content.has(Kind.LOGIT, *SHIFTS)


def _is_fixed(linear: Linear) -> bool:
    return all(kind is Kind.FIXED_SHIFT for kind, _ in linear.terms)


def _combined(name: str, first: Linear, *others: Linear) -> Linear | None:
    """Returns the result of the primitive with this name, if that is a sum of terms or an exponential too."""
    forms = tuple(each.is_exponential for each in (first, *others))
    if name == "convert_element_type" or (name, forms) == ("abs", (True,)):
        return first
    if (name, forms) in (("exp", (False,)), ("log", (True,))):
        return replace(first, is_exponential=name == "exp")
    if (name, forms) == ("neg", (False,)):
        return replace(first, terms={}).plus(first, -1)
    if (name, forms) in (("add", (False, False)), ("sub", (False, False)), ("div", (True, True))):
        return first.plus(others[0], 1 if name == "add" else -1)
    return None


def _may_skip_cast(linear: Linear, cast: Step) -> bool:
    """Returns whether the cast of a number for each token is exact, or lies inside the softmax."""
    dtype = cast.outputs[0].aval.dtype
    if linear.is_exponential or linear.has(*SHIFTS) or linear.dtype == dtype or operations.widens(cast):
        return True
    return [(kind, logits.dtype) for kind, logits in linear.terms] == [(Kind.PICKED, dtype)]
