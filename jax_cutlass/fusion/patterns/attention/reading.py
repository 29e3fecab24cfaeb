"""Reads the steps after a product as a softmax, as far as a second product that sums over the same axis."""

import enum
import heapq
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jax_cutlass.epilogue import operations
from jax_cutlass.fusion import dots, scope
from jax_cutlass.fusion.axis_factors import Factors, flat, leaves
from jax_cutlass.fusion.patterns.attention import factors, scalars
from jax_cutlass.fusion.patterns.attention.factors import Axes, Placed
from jax_cutlass.fusion.patterns.graph import Graph
from jax_cutlass.ir.program import DOTS, PRODUCTS, Step, Value, has_effects
from jax_cutlass.primitives.product import Product, product_p, spec_of_dot
from jax_cutlass.primitives.variant import DENSE

_MAX_STEPS = 256  # A reading gives up after so many, which keeps the search linear in the program.


class Kind(enum.Enum):
    """The values of a softmax, in the order in which they are computed."""

    SCORES = "scores"
    MAXIMUM = "softmax's maximum"
    SHIFTED = "shifted scores"
    EXPONENTIALS = "exponentials"
    SUM = "softmax's sum"
    RECIPROCAL = "softmax's reciprocal sum"
    WEIGHTS = "weights"
    UNDIVIDED = "undivided result"  # This is the product of the exponentials with the values.
    RESULT = "result"


_STATISTICS = (Kind.MAXIMUM, Kind.SUM, Kind.RECIPROCAL)
_MATRICES = (Kind.SCORES, Kind.SHIFTED, Kind.EXPONENTIALS, Kind.WEIGHTS)


class Sinks(NamedTuple):
    """A column that is joined to the scores, at this place of an axis that has `keys` without it and `whole` with."""

    column: Placed
    place: int
    keys: Factors
    whole: Factors


class Softmax(NamedTuple):
    """Tells softmaxes apart. A quotient gives weights only if both of its terms have the same one."""

    scores: Value  # This is the last value that is more than a view or a widening of another.
    sinks: Sinks | None = None
    over: Factors = ()
    shifts: tuple[Hashable, ...] = ()  # These name the maxima that have been subtracted.


class Weighting(NamedTuple):
    """The second product, with the values that it reads and the factors of their width."""

    step: Step
    spec: Product
    values: Placed
    width: Factors


@dataclass(frozen=True)
class State:
    """What the reading knows of a value."""

    kind: Kind
    axes: Axes
    softmax: Softmax
    shift: Hashable = None  # This names a maximum. With a `stop_gradient` it is another one.
    weighting: Weighting | None = None
    obstacle: Step | None = None  # The value has passed through this step, which attention cannot express.


def dense_spec(step: Step) -> Product | None:
    """Returns the spec of a dense product of unchanged code that may run on a kernel, or None for any other step."""
    avals, choice = [value.aval for value in (*step.inputs, *step.outputs)], scope.choice_of(step.origin)
    if choice and step.primitive is product_p:
        spec: Product = step.params["spec"]
    elif choice and step.name == "dot_general" and not dots.refusal(avals[:2], avals[2], step.params):
        spec = spec_of_dot(avals[:2], avals[2].dtype, step.params, choice)
    else:
        return None
    is_plain = spec.loose and spec.variant == DENSE and spec.implementation != "xla"
    return spec if is_plain and all(isinstance(n, int) and n for aval in avals for n in aval.shape) else None


class Reading:
    """The states of the values that follow from one product. `result` is that of its attention, if it has one."""

    def __init__(self, graph: Graph, product: Step, spec: Product) -> None:
        self.graph, self.product, self.spec = graph, product, spec
        shapes = [value.aval.shape for value in product.inputs]
        extents = dict(zip((*spec.lhs, *spec.rhs), (*shapes[0], *shapes[1])))
        named = {label: factors.fresh(extent) for label, extent in extents.items()}
        lhs, rhs, out = (tuple(named[label] for label in labels) for labels in (spec.lhs, spec.rhs, spec.out))
        self.operands = Placed(product.inputs[0], lhs), Placed(product.inputs[1], rhs)
        self.depth = tuple(factor for label in spec.lhs if label not in spec.out for factor in named[label])
        self.states = {product.outputs[0]: State(Kind.SCORES, out, Softmax(product.outputs[0]))}
        self.result = self._search()

    def path(self, value: Value) -> list[Step]:
        """Returns the steps from the product to a value that has a state, in their order."""
        found, pending = set[Step](), [value]
        while pending:
            if (step := self.graph.makers[pending.pop()]) not in found:
                found.add(step)
                pending += [each for each in step.inputs if each in self.states]
        return sorted(found, key=self.graph.positions.__getitem__)

    def _search(self) -> Value | None:
        graph = self.graph
        pending, seen = [graph.positions[self.product]], {self.product}
        while pending and len(seen) < _MAX_STEPS:
            step = graph.program.steps[heapq.heappop(pending)]
            if step is not self.product and not self._visit(step):
                continue
            if self.states[step.outputs[0]].kind is Kind.RESULT:
                return step.outputs[0]
            for reader in (reader for reader in graph.consumers.get(step.outputs[0], ()) if reader not in seen):
                seen.add(reader)
                heapq.heappush(pending, graph.positions[reader])
        return None

    def _visit(self, step: Step) -> bool:
        """Records the state of the step's result. Returns whether it has one."""
        if len(step.outputs) != 1 or has_effects(step) or not hasattr(step.outputs[0].aval, "shape"):
            return False
        known = [self.states[value] for value in step.inputs if value in self.states]
        rules: tuple[Callable[[Step, State], State | None], ...]
        rules = self._view, self._cast, self._reduction, self._sinks, self._product, self._elementwise, self._obstacle
        state = next(filter(None, (rule(step, known[0]) for rule in rules)), None)
        if state:
            obstacle = next(filter(None, (each.obstacle for each in (*known, state))), None)
            self.states[step.outputs[0]] = replace(state, obstacle=obstacle)
        return state is not None

    def _view(self, step: Step, first: State) -> State | None:
        """Reads a step that computes nothing. Only a statistic may be repeated."""
        if is_constraint(step) or (step.name == "name" and first.kind is Kind.SCORES):
            return first
        if step.name == "stop_gradient" and first.kind is Kind.MAXIMUM:
            return replace(first, shift=(first.shift, step.name))
        if (axes := factors.after(step, first.axes)) is None:
            return None
        is_whole = first.kind in _STATISTICS or step.outputs[0].aval.size == step.inputs[0].aval.size
        return replace(first, axes=axes) if is_whole else None

    def _cast(self, step: Step, first: State) -> State | None:
        """Reads a cast that is exact, or that lies inside the softmax."""
        if step.name != "convert_element_type" or not is_float(step.outputs[0]) or not is_float(step.inputs[0]):
            return None
        is_exact = operations.widens(step) or step.inputs[0].aval.dtype == step.outputs[0].aval.dtype
        return first if is_exact or first.kind not in (Kind.SCORES, Kind.MAXIMUM) else None

    def _reduction(self, step: Step, first: State) -> State | None:
        if step.name not in ("reduce_max", "reduce_sum"):
            return None
        softmax, summed = first.softmax, step.params["axes"]
        over = flat(first.axes[axis] for axis in summed)
        axes = tuple(each for axis, each in enumerate(first.axes) if axis not in summed)
        if not over or not _are_same(over, softmax.over or (softmax.sinks.whole if softmax.sinks else over)):
            return None
        if step.name == "reduce_sum":
            return State(Kind.SUM, axes, softmax) if first.kind is Kind.EXPONENTIALS else None
        if first.kind not in (Kind.SCORES, Kind.SHIFTED) or not is_float(step.inputs[0]):
            return None
        return State(Kind.MAXIMUM, axes, softmax._replace(over=softmax.over or over), shift=step.outputs[0])

    def _sinks(self, step: Step, first: State) -> State | None:
        """Reads the concatenation of one more column to the scores, and the slice that drops its weight."""
        sinks, axes = first.softmax.sinks, first.axes
        if step.name == "concatenate" and first.kind is Kind.SCORES and not sinks and len(step.inputs) == 2:
            axis, index = step.params["dimension"], int(step.inputs[0] in self.states)
            column, shape = step.inputs[index], step.outputs[0].aval.shape
            if column in self.states or column.aval.shape[axis] != 1 or not axes[axis]:
                return None
            placed, whole = Placed(column, factors.of_operand(column, axes)), factors.fresh(shape[axis])
            softmax = first.softmax._replace(sinks=Sinks(placed, index * (shape[axis] - 1), axes[axis], whole))
            return State(Kind.SCORES, (*axes[:axis], whole, *axes[axis + 1 :]), softmax)
        if step.name != "slice" or not sinks or sinks.whole not in axes or first.kind not in _MATRICES[2:]:
            return None
        axis, shape = axes.index(sinks.whole), step.inputs[0].aval.shape
        is_cut = step.outputs[0].aval.shape == (*shape[:axis], shape[axis] - 1, *shape[axis + 1 :])
        is_sink = step.params["start_indices"][axis] == int(sinks.place == 0)
        is_dense = all(stride == 1 for stride in step.params["strides"] or ())
        found = replace(first, axes=(*axes[:axis], sinks.keys, *axes[axis + 1 :]))
        return found if is_cut and is_sink and is_dense else None

    def _product(self, step: Step, first: State) -> State | None:
        """Reads a product that sums over the keys, of values that the queries do not index."""
        if first.kind not in (Kind.EXPONENTIALS, Kind.WEIGHTS) or not (spec := dense_spec(step)):
            return None
        if scope.is_transposed(step.origin) and not scope.is_transposed(self.product.origin):
            return None  # The gradient of a head's input is a softmax times the head's weight.
        side = int(step.inputs[0] in self.states)
        values, (own, other) = step.inputs[side], (spec.lhs, spec.rhs) if side else (spec.rhs, spec.lhs)
        named = dict(zip(own, first.axes))
        summed = flat(named[label] for label in own if label not in spec.out)
        if values in self.states or not _are_same(summed, keys_of(first.softmax)) or not (keys := self.keys(summed)):
            return None
        if not {*flat(named[label] for label in other if label in own)} <= {*keys.factors}:
            return None
        width = {label: factors.fresh(extent) for label, extent in zip(other, values.aval.shape) if label not in own}
        named |= width
        weighting = Weighting(step, spec, Placed(values, tuple(named[label] for label in other)), flat(width.values()))
        kind = Kind.RESULT if first.kind is Kind.WEIGHTS else Kind.UNDIVIDED
        return State(kind, tuple(named[label] for label in spec.out), first.softmax, weighting=weighting)

    def keys(self, over: Factors) -> Placed | None:
        """Returns the operand of the first product that alone has these factors, if there is one."""
        wanted = {*leaves(over)}
        pairs = self.operands, self.operands[::-1]
        return next((x for x, y in pairs if wanted <= {*x.factors} and wanted.isdisjoint(y.factors)), None)

    def _elementwise(self, step: Step, first: State) -> State | None:
        """Reads a step of the score function, or of the softmax's own arithmetic."""
        known, result = [self.states[value] for value in step.inputs if value in self.states], step.outputs[0]
        if all(each.kind is Kind.SCORES for each in known):
            is_score = not any(each.softmax.sinks for each in known) and scalars.is_pointwise(step)
            found = State(Kind.SCORES, (), Softmax(result)) if is_score else None
        else:
            found = self._arithmetic(step, first) if operations.refusal(step) is None else None
        axes = factors.joined([each.axes for each in known]) if found else None
        read = [value for value in step.inputs if value in self.states]
        large = [value for value in read if self.states[value].kind not in _STATISTICS]
        is_whole = all(value.aval.shape == result.aval.shape for value in large or read)
        return replace(found, axes=axes) if found and axes is not None and is_whole else None

    def _arithmetic(self, step: Step, first: State) -> State | None:
        states = [self.states.get(value) for value in step.inputs]
        kinds, last = tuple(state and state.kind for state in states), states[-1] or first
        if (step.name, kinds) == ("exp", (Kind.SHIFTED,)):
            return replace(first, kind=Kind.EXPONENTIALS)
        if step.name == "max" and {*kinds} == {Kind.MAXIMUM, None}:  # This is the maximum's `initial`.
            initial = self._number(step.inputs[kinds.index(None)])
            return first if initial <= float(jnp.finfo(step.outputs[0].aval.dtype).min) else None
        if step.name == "sub" and kinds in ((Kind.SCORES, Kind.MAXIMUM), (Kind.SHIFTED, Kind.MAXIMUM)):
            softmax = last.softmax._replace(shifts=(*last.softmax.shifts, last.shift))
            is_own = first.softmax._replace(over=last.softmax.over) == last.softmax
            return State(Kind.SHIFTED, (), softmax) if is_own else None
        is_inverse = (step.name, kinds) == ("div", (None, Kind.SUM)) and self._number(step.inputs[0]) == 1
        if is_inverse or (step.name, kinds, step.params.get("y")) == ("integer_pow", (Kind.SUM,), -1):
            return replace(first, kind=Kind.RECIPROCAL)
        if step.name == "mul" and first.kind is Kind.RECIPROCAL:
            first, last, kinds = last, first, kinds[::-1]
        divided = {Kind.EXPONENTIALS: Kind.WEIGHTS, Kind.UNDIVIDED: Kind.RESULT}.get(first.kind)
        is_quotient = (step.name, *kinds[1:]) in (("div", Kind.SUM), ("mul", Kind.RECIPROCAL))
        return replace(first, kind=divided) if divided and is_quotient and first.softmax == last.softmax else None

    def _obstacle(self, step: Step, _: State) -> State | None:
        """Passes over any other step that keeps a shape. There is then no replacement, but `explain` can say why."""
        shape = step.outputs[0].aval.shape
        alike = [self.states[value] for value in step.inputs if value in self.states and value.aval.shape == shape]
        if not alike or step.name in (*DOTS, *PRODUCTS):
            return None
        return replace(max(alike, key=lambda state: list(Kind).index(state.kind)), obstacle=step)

    def _number(self, value: Value) -> float:
        """Returns the constant that fills the array, or NaN if none is known to."""
        while (step := self.graph.makers.get(value)) and step.name in ("broadcast_in_dim", "pvary"):
            value = step.inputs[0]
        constant: Any = self.graph.constant(value) if value.aval.size == 1 else None
        return np.nan if constant is None else float(constant.item())


def keys_of(softmax: Softmax) -> Factors:
    """Returns the factors of the keys' axis."""
    return leaves(softmax.sinks.keys if softmax.sinks else softmax.over)


def is_constraint(step: Step) -> bool:
    if step.name != "sharding_constraint":
        return False
    return step.params["layout"] is None and isinstance(step.params["sharding"], NamedSharding)


def is_float(value: Value) -> bool:
    """Returns whether a softmax in the value's dtype is no more accurate than one in float32, nor far less."""
    return value.aval.dtype in (jnp.bfloat16, jnp.float16, jnp.float32)


def _are_same(first: Factors, second: Factors) -> bool:
    return {*leaves(first)} == {*leaves(second)}
