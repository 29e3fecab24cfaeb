"""Builds the score function from the steps before the softmax, with as much of each mask and bias as it can compute."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jax_cutlass.attention.scalars import portable
from jax_cutlass.attention.spec import KEY, QUERY, Score
from jax_cutlass.epilogue import operations
from jax_cutlass.fusion.axis_factors import leaves
from jax_cutlass.fusion.patterns.attention import factors, scalars
from jax_cutlass.fusion.patterns.attention.factors import Placed
from jax_cutlass.fusion.patterns.attention.labels import Labelling
from jax_cutlass.fusion.patterns.attention.reading import Reading, is_float
from jax_cutlass.fusion.patterns.graph import on_host
from jax_cutlass.ir.program import Program, Step, Value, conversion

_MAX_DEPTH, _MAX_VALUES = 40, 160  # The walk up the masks and the biases of one attention goes no further.
_MAX_FILL = -1000  # A larger constant does not make its weights zero, so no block could be skipped.
_MARKERS = ("name", "sharding_constraint")  # These mean nothing for an array that is never written.
_CAST = "convert_element_type"
_EXACT = (_CAST, "select_n", "neg", "abs", "max", "min", "stop_gradient")
_JUMPS = ("floor", "ceil", "round", "sign", "rem")


class _Mask(NamedTuple):
    kept: Value
    fill: float


class ScoreBuilder:
    """Gives each array on the way to the scores a scalar, which stands for its element at one query and one key."""

    def __init__(self, reading: Reading, labelling: Labelling) -> None:
        self._reading, self._labelling, self._graph = reading, labelling, reading.graph
        self._product = scalars.scalar(reading.product.outputs[0].aval.dtype)
        self._indices = {label: scalars.scalar(np.int32) for label in (QUERY, KEY)}
        self._steps: list[Step] = []
        self._known: dict[Hashable, Value] = {}
        self._operands: dict[Value, Placed] = {}
        self._reads: dict[Value, frozenset[Value]] = {}  # Each scalar maps to the operands that it depends on.
        self._roundings: dict[Value, int] = {}  # After more than one, a scalar may differ from XLA's in its last bits.

    def build(self, scores: Value) -> tuple[Score, list[Placed]]:
        """Returns the function that gives these scores, and the arrays that are its operands."""
        score, mask = self._unmasked(self._score(scores))
        body = Program([*self._operands], self._steps, ()).returning([score, mask.kept] if mask else [score])
        program = Program([self._product, *self._indices.values(), *body.inputs], body.steps, body.outputs)
        operands = [self._operands[value] for value in body.inputs]
        labels = tuple(map(self._labelling.labels_in, operands))
        return portable(Score(_unrounded(program), labels, mask.fill if mask else None, loose=True)), operands

    def _score(self, scores: Value) -> Value:
        """Returns the scalar of a value that depends on the product."""
        reading, states = self._reading, self._reading.states
        found = {reading.product.outputs[0]: self._product}
        for step in reading.path(scores)[1:]:
            result, state = step.outputs[0], states[step.outputs[0]]
            if state.softmax.scores is not result and step.name != _CAST:
                found[result] = found[step.inputs[0]]
                continue
            operands = (Placed(value, factors.of_operand(value, state.axes)) for value in step.inputs)
            inputs = [found.get(each.value) or self._element(each, _MAX_DEPTH) for each in operands]
            found[result] = self._applied(step, inputs)
        return found[scores]

    def _element(self, array: Placed, depth: int) -> Value:
        """Returns the scalar of an array that does not depend on the product."""
        key = array.value, array.factors
        if key not in self._known:
            self._known[key] = self._computed(array, depth) or self._operand(array)
        return self._known[key]

    def _computed(self, array: Placed, depth: int) -> Value | None:
        """Returns the array's scalar as the result of earlier ones, or None if the array is better read."""
        value, step = array.value, self._graph.makers.get(array.value)
        if not array.factors and (constant := self._graph.constant(value)) is not None:
            return scalars.scalar(value.aval.dtype, constant)
        if step is None or not depth or len(self._known) > _MAX_VALUES:
            return None
        if step.name == "iota":
            return self._index(step, array)
        axes = array.axes if step.name in _MARKERS and self._is_matrix(array) else factors.before(step, array.axes)
        if axes is not None:
            return self._element(Placed(step.inputs[0], axes), depth - 1)
        if not (scalars.is_pointwise(step) if self._is_matrix(array) else _is_index_arithmetic(step)):
            return None
        inputs = [self._element(Placed(x, factors.of_operand(x, array.axes)), depth - 1) for x in step.inputs]
        roundings = max(self._roundings.get(each, 0) for each in inputs)
        if roundings > 1 and _jumps(step):  # A tie, as with the threshold of a top-k, must fall as it does in XLA.
            return None
        read = [self._operands[x] for x in frozenset().union(*(self._reads.get(each, ()) for each in inputs))]
        if self._is_matrix(array):
            is_cheaper = sum(_bytes(each.value) for each in read if self._is_matrix(each)) <= _bytes(value)
        else:
            is_cheaper = not read
        if not is_cheaper:
            return None
        result = self._applied(step, inputs)
        self._roundings[result] = 0 if _jumps(step) else roundings + _roundings(step)
        return result

    def _is_matrix(self, array: Placed) -> bool:
        return {QUERY, KEY} <= {*self._labelling.labels_in(array)}

    def _index(self, iota: Step, array: Placed) -> Value:
        """Returns the query's or the key's index if that is what the iota counts, and otherwise an operand."""
        axis, dtype = array.axes[iota.params["dimension"]], array.value.aval.dtype
        if not axis:
            return scalars.scalar(dtype, 0)
        for label, index in self._indices.items():
            step = conversion(index, scalars.scalar(dtype))
            if leaves(axis) == leaves(self._labelling.factors[label]) and operations.refusal(step) is None:
                return self._applied(step, [index])
        numbers = np.arange(array.value.aval.shape[iota.params["dimension"]]).astype(dtype)
        return self._operand(Placed(Value(jax.core.ShapedArray(numbers.shape, dtype), numbers), (axis,)))

    def _operand(self, array: Placed) -> Value:
        value = scalars.scalar(array.value.aval.dtype)
        self._operands[value], self._reads[value] = array, frozenset([value])
        return value

    def _applied(self, step: Step, inputs: Sequence[Value]) -> Value:
        """Returns the scalar of a pointwise step's result. Arithmetic on constants is done at once."""
        dtype = step.outputs[0].aval.dtype
        if step.name == _CAST and inputs[0].aval.dtype == dtype:
            return inputs[0]
        is_constant = all(value.constant is not None for value in inputs)
        if is_constant and (constant := on_host(step, [value.constant for value in inputs])) is not None:
            return scalars.scalar(dtype, constant)
        result = scalars.applied(step, inputs, self._steps)
        self._reads[result] = frozenset().union(*(self._reads.get(value, ()) for value in inputs))
        return result

    def _unmasked(self, score: Value) -> tuple[Value, _Mask | None]:
        """Takes the last selections of a large negative constant out of the score. Returns the rest, and their mask."""
        whole = Program((), self._steps, ())
        makers, varying = whole.makers(), whole.downstream([self._product])
        mask, casts, inner = None, list[Step](), score

        def rounded(value: Value) -> Value:
            for step in reversed(casts):
                value = self._applied(step, [value])
            return value

        while step := makers.get(inner):
            if step.name == _CAST and is_float(step.inputs[0]):
                casts, inner = [*casts, step], step.inputs[0]
                continue
            if step.name != "select_n" or step.inputs[0] in varying:
                break
            kept, *cases = step.inputs
            side = int(cases[1].constant is not None)
            fill = np.nan if cases[side].constant is None else float(rounded(cases[side]).constant)
            if not fill <= _MAX_FILL or (mask and mask.fill != fill):
                break
            kept = self._logical(lax.not_p, kept) if side else kept
            mask, inner = _Mask(self._logical(lax.and_p, mask.kept, kept) if mask else kept, fill), cases[1 - side]
            score = rounded(inner)
        return score, mask

    def _logical(self, primitive: core.Primitive, *inputs: Value) -> Value:
        return self._applied(Step(primitive, {}, inputs, [scalars.scalar(np.bool_)]), inputs)


def _is_index_arithmetic(step: Step) -> bool:
    """Returns whether the step is so cheap that to repeat it for each score beats reading its result."""
    is_whole = not any(jnp.issubdtype(value.aval.dtype, jnp.inexact) for value in step.inputs)
    return is_whole and operations.refusal(step) is None and operations.OPERATIONS[step.name].work <= 1


def _jumps(step: Step) -> bool:
    """Returns whether the last bit of a float that the step reads can change its result by much."""
    return step.name in _JUMPS or not jnp.issubdtype(step.outputs[0].aval.dtype, jnp.inexact)


def _roundings(step: Step) -> int:
    """Returns 0 for an exact step, 1 for one that is correctly rounded, and 2 for one that kernels may approximate."""
    if step.name in _EXACT:
        return 0
    return 1 if step.name in ("add", "sub", "mul") and step.outputs[0].aval.dtype == np.float32 else 2


def _bytes(value: Value) -> int:
    return int(value.aval.size * value.aval.dtype.itemsize)


def _unrounded(program: Program) -> Program:
    """Returns the program with a float32 product, if all that it does with a narrower one is to widen or return it."""
    product, wide = program.inputs[0], scalars.scalar(np.float32)
    readers = [step for step in program.steps if product in step.inputs]
    if not all(step.name == _CAST and step.outputs[0].aval.dtype == np.float32 for step in readers):
        return program
    same = {product, *(step.outputs[0] for step in readers)}

    def renamed(values: Sequence[Value]) -> list[Value]:
        return [wide if value in same else value for value in values]

    steps = [step.reading(renamed(step.inputs)) for step in program.steps if step not in readers]
    return Program(renamed(program.inputs), steps, renamed(program.outputs))
