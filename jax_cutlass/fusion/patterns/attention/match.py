"""Finds the products that begin an attention, and decides whether one operation can stand for all of it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from jax_cutlass.attention.spec import BATCH, GROUP, HEAD, KEY, QUERY, ROWS, Attention
from jax_cutlass.epilogue import operations
from jax_cutlass.fusion.axis_factors import Factors
from jax_cutlass.fusion.patterns.attention import factors
from jax_cutlass.fusion.patterns.attention.factors import Axes, Placed
from jax_cutlass.fusion.patterns.attention.labels import Labelling, with_width_last
from jax_cutlass.fusion.patterns.attention.reading import Kind, Reading, dense_spec, is_constraint, keys_of
from jax_cutlass.fusion.patterns.attention.score import ScoreBuilder
from jax_cutlass.fusion.patterns.graph import Graph
from jax_cutlass.fusion.patterns.notes import named
from jax_cutlass.fusion.scope import is_differentiated
from jax_cutlass.ir.program import DOTS, PRODUCTS, Program, Step, Value
from jax_cutlass.primitives import precisions
from jax_cutlass.primitives.product import Product

_KEYS = BATCH, HEAD, KEY


@dataclass(frozen=True)
class Match:
    """An attention, with the arrays that it reads where they lie, and the value that the program reads of it."""

    spec: Attention
    labelling: Labelling
    query: Placed
    key: Placed
    value: Placed
    operands: Sequence[Placed]
    sinks: Placed | None
    out: Placed
    depth: Factors  # These are the factors of the query's and the key's width,
    width: Factors  # and these are those of the value's.
    constraints: Sequence[tuple[Axes, Any]]  # These are the shardings that the scores are to have.

    @property
    def arrays(self) -> list[Placed]:
        return [self.query, self.key, self.value, *self.operands, *filter(None, [self.sinks])]


def first_products(program: Program) -> Iterator[tuple[Step, Product]]:
    """Yields the products that lead to a maximum with no other product in between, from the last to the first."""
    reached: set[Value] = set()
    for step in reversed(program.steps):
        if step.name == "reduce_max":
            reached.update(step.inputs)
        elif reached.isdisjoint(step.outputs):
            continue
        elif step.name not in (*DOTS, *PRODUCTS):
            reached.update(step.inputs)
        elif spec := dense_spec(step):
            yield step, spec


def matched(reading: Reading) -> Match | str:
    """Returns the attention that the reading has found, or the reason why that cannot be replaced."""
    assert reading.result
    state, makers = reading.states[reading.result], reading.graph.makers
    assert state.weighting
    out, path = _last_form(reading), reading.path(reading.result)
    if reason := _why_needed(reading, path) or _why_inexact(reading, out):
        return reason
    keys = keys_of(state.softmax)
    pair = reading.operands if reading.keys(keys) is reading.operands[1] else reading.operands[::-1]
    query, key, value = (factors.source(each, makers) for each in (*pair, state.weighting.values))
    sinks = state.softmax.sinks and _sinks(state.softmax.sinks.column, reading.graph)
    written = reading.states[reading.product.outputs[0]].axes
    depth, width = reading.depth, state.weighting.width
    lying = list(map(with_width_last, (query, key, value, out), (depth, depth, width, width)))
    labelling = Labelling.of(lying, keys, width, written)
    if sinks and QUERY in labelling.labels_in(sinks):  # With one query, its place has gone to the heads.
        labelling = Labelling({**labelling.factors, QUERY: labelling.factors[GROUP], GROUP: labelling.factors[QUERY]})
    if sinks and QUERY in labelling.labels_in(sinks):
        return "the column that is joined to its scores differs between queries"
    score, operands = ScoreBuilder(reading, labelling).build(state.softmax.scores)
    of_query, of_key, of_value, of_out = map(labelling.ordered, lying, (ROWS, _KEYS, _KEYS, ROWS))
    spec = Attention(
        of_query, of_key, of_value, of_out, score, reading.spec.implementation, is_precise=_keeps_cotangents(reading)
    )
    constraints = [(reading.states[x.outputs[0]].axes, x.params["sharding"]) for x in path if is_constraint(x)]
    return Match(spec, labelling, query, key, value, operands, sinks, out, depth, width, constraints)


def _keeps_cotangents(reading: Reading) -> bool:
    """Returns whether the program multiplies the scores' cotangents with more digits than the keys' dtype has.

    Those of a float32 product go to TF32, which has as many as float16, unless an algorithm rounds them.
    """
    is_narrow = reading.product.inputs[0].aval.dtype == jnp.bfloat16
    return (
        is_narrow and reading.spec.dtype == jnp.float32 and not precisions.rounds_to("bfloat16", reading.spec.precision)
    )


def _last_form(reading: Reading) -> Placed:
    """Returns the result after the transposes and the rounding that it has before anything else reads it."""
    assert reading.result
    graph = reading.graph
    found = array = Placed(reading.result, reading.states[reading.result].axes)
    while array.value not in graph.returned and len(readers := graph.consumers.get(array.value, [])) == 1:
        step = readers[0]
        is_rounding = step.name == "convert_element_type" and array.value.aval.dtype == jnp.float32
        is_rounding = is_rounding and step.outputs[0].aval.dtype == reading.product.inputs[0].aval.dtype
        axes = array.axes if is_rounding else factors.after(step, array.axes)
        if axes is None or step.outputs[0].aval.size != array.value.aval.size:
            break
        array = Placed(step.outputs[0], axes)
        found = found if factors.keeps_order(step) else array
    return found


def _sinks(column: Placed, graph: Graph) -> Placed:
    """Returns the array that the column repeats. Sinks are float32, so it may be from before a widening."""
    column = factors.source(column, graph.makers)
    step = graph.makers.get(column.value)
    is_wide = step and operations.widens(step) and column.value.aval.dtype == jnp.float32
    return _sinks(column._replace(value=step.inputs[0]), graph) if step and is_wide else column


def _why_needed(reading: Reading, path: Sequence[Step]) -> str | None:
    """Returns why the program needs a value that lies inside the attention, or None if it needs only the result."""
    assert reading.result
    states, graph, inside = reading.states, reading.graph, set(path)
    if step := states[reading.result].obstacle:
        return f"its {_with_verb(states[step.outputs[0]].kind)} passed through {named(step)}"
    if is_differentiated(reading.product.origin):  # With `fuse` inside `grad`, the derivative would not read them.
        return None
    values = [step.outputs[0] for step in reversed(path[:-1])]
    for value in values:
        if reader := next((step for step in graph.consumers[value] if step not in inside), None):
            return f"its {_with_verb(states[value].kind)} also read by {named(reader)}"
    if returned := [states[value].kind for value in values if value in graph.returned]:
        return f"the function returns its {returned[0].value}"
    return None


def _with_verb(kind: Kind) -> str:
    return f"{kind.value} {'are' if kind.value.endswith('s') else 'is'}"


def _why_inexact(reading: Reading, out: Placed) -> str | None:
    """Returns why 16-bit tensor cores and a 16-bit result are less accurate than the program, or None."""
    assert reading.result
    weighting = reading.states[reading.result].weighting
    assert weighting
    products = (reading.product, reading.spec), (weighting.step, weighting.spec)
    dtypes = sorted({value.aval.dtype.name for step, _ in products for value in step.inputs})
    if len(dtypes) > 1 or dtypes[0] not in operations.NARROW_FLOATS:
        return f"its products read {' and '.join(dtypes)}, and kernels need all in bfloat16 or all in float16"
    for _, spec in products:
        if reason := precisions.refusal(dtypes[0], spec.precision):
            return reason
        if precisions.is_full(spec.precision) and spec.dtype.itemsize > 2:
            return "its precision asks for gradients in full float32"
        if spec.dtype.name not in (dtypes[0], "float32"):
            return f"a product of {dtypes[0]} gives {spec.dtype.name}"
    if out.value.aval.dtype.name != dtypes[0]:
        return f"its result is kept in {out.value.aval.dtype.name}, and kernels round it to {dtypes[0]}"
    return None
