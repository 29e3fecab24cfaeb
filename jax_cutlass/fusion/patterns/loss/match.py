"""Finds the products that feed a loss, and decides whether all that the program reads of each can be replaced."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jax.extend import core
from jax.extend.source_info_util import NameStack

from jax_cutlass.fusion import dots, scope, stages
from jax_cutlass.fusion.patterns.graph import Graph
from jax_cutlass.fusion.patterns.loss.formulas import SHIFTS, Formula, Kind, Linear, parts
from jax_cutlass.fusion.patterns.loss.layout import Layout, Move
from jax_cutlass.fusion.patterns.loss.picks import Pick
from jax_cutlass.fusion.patterns.loss.reading import AtLabel, Largest, Reading, State
from jax_cutlass.fusion.patterns.notes import named
from jax_cutlass.ir.program import DERIVATIVE_CALLS, REGION, Program, Step, Value, holds, inline
from jax_cutlass.primitives.product import Product, product_p, spec_of_dot
from jax_cutlass.primitives.variant import DENSE
from jax_cutlass.variants.quantized.matching import trail

_PASSING = ("reshape", "slice", "name", "sharding_constraint", "reshard", *DERIVATIVE_CALLS)


@dataclass(frozen=True)
class Head:
    """A product of tokens `x` with a matrix `w`. The vocabulary is this axis of its result."""

    step: Step
    spec: Product
    x: Value
    w: Value
    axis: int

    @property
    def vocabulary(self) -> int:
        return int(self.step.outputs[0].aval.shape[self.axis])


@dataclass(frozen=True)
class Match:
    """A loss, with the values that the rest of the program reads of it."""

    head: Head
    logits: Formula
    moves: tuple[Move, ...]
    pick: Pick
    constraints: Sequence[tuple[Layout, Any]]
    results: Mapping[Value, State]
    steps: Sequence[Step]  # A replacement takes the place of these.

    @property
    def tokens(self) -> int:
        """The count of the tokens that have a loss."""
        state = next(iter(self.results.values()))
        return math.prod(state.content.tokens if isinstance(state.content, AtLabel) else state.layout.shape)

    @property
    def smoothing(self) -> float:
        return max(getattr(state.content, "smoothing", 0.0) for state in self.results.values())

    @property
    def reads_terms(self) -> bool:
        """Whether the program reads the log-sum-exp or the label's logit, and not only their difference."""
        states = (state for state in self.results.values() if not isinstance(state.content, Largest))
        return any(x.count(Kind.LOG_SUM, Kind.LOGIT, Kind.PICKED) for state in states for x in _sums_in(state))


def heads(program: Program) -> Iterator[Head]:
    """Yields the products that lead to an exponential element by element, with each axis that could be a vocabulary."""
    makers = functools.cache(program.makers)
    for step in _before_exponentials(program):
        if spec := _spec(step):
            # A tied head is written with the table's transpose, which would be a copy.
            direct = dots.without_transposes(Step(product_p, {"spec": spec}, step.inputs, step.outputs), makers())
            yield from _orientations(step, direct.params["spec"], direct.inputs)


def with_open_heads(program: Program) -> Program:
    """Inlines the regions that an inner fused function or a layer has made of products that could be heads."""
    regions = {
        step.outputs[0]
        for step in _before_exponentials(program)
        if step.name == REGION and scope.is_provisional(step.origin) and "jvp(" not in _names(step)
    }

    def opened(step: Step, steps: list[Step]) -> Sequence[Value] | None:
        if step.origin is None or regions.isdisjoint(step.outputs):
            return None
        inner: list[Step] = []
        results = inline(step.params["program"], step.inputs, inner)
        stack = step.origin.source_info.name_stack.stack
        names = NameStack(tuple(entry for entry in stack if entry != scope.PROVISIONAL))
        steps += [replace(each, origin=scope.renamed(each.origin or step.origin, names)) for each in inner]
        return results

    return program.substituted(opened) if regions else program


def _before_exponentials(program: Program) -> Iterator[Step]:
    """Yields the nearest steps before an exponential that do more than pass elements on."""
    reached: set[Value] = set()
    for step in reversed(program.steps):
        is_reached = not reached.isdisjoint(step.outputs)
        if _exponentiates(step) or (is_reached and (step.name in _PASSING or stages.is_elementwise(step))):
            reached.update(step.inputs)
        elif is_reached:
            yield step


def _exponentiates(step: Step) -> bool:
    return step.name == "exp" or _hides_softmax(step)


def _hides_softmax(step: Step) -> bool:
    """Returns whether the step is a call or a loop that may well hold a log-sum-exp."""
    bodies = list(core.jaxprs_in_params(step.params))
    return bool(bodies) and all(holds(bodies, [name]) for name in ("exp", "log", "reduce_max", "reduce_sum"))


def _spec(step: Step) -> Product | None:
    """Returns the spec of a dense product of unchanged code that may run on a kernel, or None for any other step."""
    avals, choice = [value.aval for value in (*step.inputs, *step.outputs)], scope.choice_of(step.origin)
    if not choice or choice.implementation == "xla":
        return None
    if step.primitive is product_p:
        spec: Product = step.params["spec"]
    elif step.name == "dot_general" and not dots.refusal(avals[:2], avals[2], step.params):
        spec = spec_of_dot(avals[:2], avals[2].dtype, step.params, choice)
    else:
        return None
    is_plain = spec.loose and spec.variant == DENSE and spec.implementation != "xla" and not spec.quantizer
    return spec if is_plain and all(isinstance(n, int) and n for aval in avals for n in aval.shape) else None


def _orientations(step: Step, spec: Product, operands: Sequence[Value]) -> Iterator[Head]:
    for own, (x, w) in ((spec, operands), (spec.commute(), operands[::-1])):
        kept, summed = ([label for label in own.rhs if (label in own.out) == flag] for flag in (True, False))
        if len(kept) == len(summed) == 1 and kept[0] not in own.lhs and len(own.lhs) > 1:
            head = Head(step, own, x, w, own.out.index(kept[0]))
            yield from [head] if head.vocabulary > 1 else []


def is_differentiated(head: Head) -> bool:
    """Returns whether JAX has already differentiated the head, as it has if `fuse` is around `grad`."""
    return "jvp(" in _names(head.step)


def _names(step: Step) -> str:
    return str(step.origin.source_info.name_stack) if step.origin else ""


def matched(graph: Graph, head: Head) -> Match | str | None:
    """Returns the head's loss, or the reason why that cannot be replaced, or None if the head has no loss."""
    reading = Reading(graph, head.step, head.axis)
    readers, obstacles = reading.readers, reading.obstacles
    if not _is_loss(reading):
        hiding = (step for value, step in readers if reading.states[value].layout.axis == len(value.aval.shape) - 1)
        call = next(filter(_hides_softmax, hiding), None)
        return f"its softmax is inside {named(call)}" if call else None
    returned = [value for value in reading.states if value in graph.returned]
    if is_differentiated(head):  # The steps of the derivative would not be there if `fuse` were inside `grad`.
        obstacles = [step for step in obstacles if step.name in (*DERIVATIVE_CALLS, "slice")]
        readers = [(x, step) for x, step in readers if _is_known(reading.states[x]) or not _may_be_derivative(step)]
    if obstacles:
        return _why_in_the_way(obstacles[0])
    uses = [(reading.states[value], step) for value, step in (*((value, None) for value in returned), *readers)]
    if unknown := [(state, step) for state, step in uses if not _is_known(state)]:
        return _why_needed(*max(unknown, key=lambda use: isinstance(use[0].content, AtLabel)))
    results = {value: reading.states[value] for value in (*returned, *(value for value, _ in readers))}
    terms = [term for state in results.values() for linear in _sums_in(state) for term in linear.terms]
    logits = {formula for kind, formula in terms if kind not in SHIFTS}
    moves = {state.layout.moves for state in results.values()}
    if len(reading.picks) != 1:
        return "it does not pick one logit for each token"
    if len(logits) != 1 or len(moves) != 1:
        return "its terms do not all read the same logits of the same tokens"
    match = Match(head, logits.pop(), moves.pop(), reading.picks[0], reading.constraints, results, reading.steps)
    if trail(head.w, graph.makers) or trail(head.x, graph.makers):
        return "an operand of its head is quantized"
    return _why_inexact(match, reading) or match


def _is_loss(reading: Reading) -> bool:
    """Returns whether the program takes a log-sum-exp, and picks a logit or else forms the log-probabilities."""
    contents = (state.content for state in reading.states.values())
    sums = [x for x in contents if isinstance(x, Linear) and x.has(Kind.LOG_SUM) and not x.is_exponential]
    return bool(sums) and (bool(reading.picks) or any(linear.has(Kind.LOGIT) for linear in sums))


def _may_be_derivative(step: Step) -> bool:
    return scope.is_transposed(step.origin) or stages.is_elementwise(step) or step.name == "reduce_sum"


def _sums_in(state: State) -> list[Linear]:
    if isinstance(content := state.content, Largest):
        return [content.linear]
    formula = content.formula if isinstance(content, AtLabel) else content
    return [part for part in parts(formula) if isinstance(part, Linear)]


def _is_known(state: State) -> bool:
    """Returns whether a replacement can compute the value from the vectors that the loss gives."""
    if isinstance(state.content, Largest):
        return True
    is_vector = state.layout.axis is None and not getattr(state.content, "is_exponential", False)
    sums = _sums_in(state)
    return is_vector and bool(sums) and not any(linear.has(*SHIFTS) for linear in sums)


def _why_needed(state: State, reader: Step | None) -> str:
    use = f"read by {named(reader)}" if reader else "returned"
    if state.layout.axis is not None:
        return f"an array as large as the logits is {use}"
    if isinstance(state.content, AtLabel):
        return "it picks from shifted logits, and the shift does not cancel for a label out of range: use log_softmax"
    return f"a value inside its softmax, such as the maximum, is {use}"


def _why_in_the_way(step: Step) -> str:
    if step.name in (*DERIVATIVE_CALLS, "stop_gradient", "name", "sharding_constraint", "reshard", "pvary"):
        return f"its logits pass through {named(step)}"
    if step.name == "slice":
        return "its logits are sliced along the vocabulary: slice the head's weight instead"
    return f"{step.name} joins its logits with another array of their size"


def _why_inexact(match: Match, reading: Reading) -> str | None:
    """Returns why the vectors of the loss do not give the results as accurately as the program does, or None."""
    sums = [x for state in reading.states.values() for x in _sums_in(state) if x.has(Kind.LOGIT, Kind.LOG_SUM)]
    if odd := [x.dtype for x in (match.logits, *sums) if x.dtype.itemsize not in (2, 4)]:  # type: ignore[union-attr]
        return f"its softmax is in {odd[0]}"
    needed = [state for state in match.results.values() if not isinstance(state.content, Largest)]
    if match.smoothing:
        formula = getattr(needed[0].content, "formula", None)
        terms = {(Kind.LOGIT, match.logits): 1, (Kind.LOG_SUM, match.logits): -1}
        if len(needed) != 1 or not isinstance(formula, Linear) or formula.terms != terms or formula.is_exponential:
            return "its labels are smoothed, and it is not only a sum of log-probabilities"
    return None
