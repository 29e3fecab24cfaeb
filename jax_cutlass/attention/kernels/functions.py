"""Turns a score function and its derivative into the graphs that the code for one element is generated from."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutlass.attention.spec import KEY, QUERY, SCORES, Score
from jax_cutlass.epilogue import operations
from jax_cutlass.epilogue.graph import Graph, Input, Node, Output
from jax_cutlass.epilogue.simplify import simplify, widened
from jax_cutlass.ir import scopes, views
from jax_cutlass.ir.program import Program, Value, trace

INDICES = 2  # A graph's first inputs are the indices of the query and of the key.
FIRST_GRADIENT = 3  # Its outputs are the score, whether that is kept, the slope, and then the operands' gradients.
_FLOAT = jax.core.ShapedArray((), jnp.float32)


class Refused(Exception):
    """Signals a score function that kernels cannot run. Its argument is the reason."""


def graph_of(score: Score, wanted: tuple[int, ...] | None = None) -> Graph:
    """Returns the graph of the score and, with `wanted`, of its derivatives by the product and those operands.

    The first accumulator is the product, and the second the cotangent of the score.
    """
    whole, floats = _with_derivatives(score), _floats(score)
    gradients = [whole.outputs[FIRST_GRADIENT + floats.index(index)] for index in wanted or ()]
    outputs = whole.outputs[: FIRST_GRADIENT - 1] if wanted is None else (*whole.outputs[:FIRST_GRADIENT], *gradients)
    return simplify(replace(whole, outputs=outputs))


def _floats(score: Score) -> list[int]:
    """Returns the indices of the operands that can have a gradient."""
    operands = score.program.inputs[1 + INDICES :]
    return [index for index, value in enumerate(operands) if jnp.issubdtype(value.aval.dtype, jnp.floating)]


@functools.lru_cache(maxsize=256)
def _with_derivatives(score: Score) -> Graph:
    """Returns the graph with every derivative.

    Each pass takes its part of this one, since a derivative's comparisons decide which 16-bit values are rounded.
    """
    moving = [INDICES + index for index in _floats(score)]

    def function(product: jax.Array, cotangent: jax.Array, *inputs: jax.Array) -> list[Any]:
        def varied(product: jax.Array, *chosen: jax.Array) -> tuple[jax.Array, Any]:
            value, *kept = score.program(product, *(dict(enumerate(inputs)) | dict(zip(moving, chosen))).values())
            return jnp.asarray(value).astype(jnp.float32), kept[0] if kept else True

        value, pull_back, kept = jax.vjp(varied, product, *(inputs[index] for index in moving), has_aux=True)
        return [value, kept, *(x.astype(jnp.float32) for x in pull_back(cotangent))]

    product, *inputs = (jax.core.ShapedArray((), value.aval.dtype) for value in score.program.inputs)
    graph = _built(_traced(function, [product, _FLOAT, *inputs]), [(QUERY,), (KEY,), *score.operands])
    return widened(graph) if score.loose else graph


def mask_of(score: Score) -> tuple[Program, list[int]]:
    """Returns the program that says whether a score is kept, and the positions of the inputs that it reads."""
    program = score.program.returning(score.program.outputs[1:])
    return program, [score.program.inputs.index(value) - 1 for value in program.inputs]


def _traced(function: Callable[..., Sequence[Any]], avals: Sequence[Any]) -> Program:
    with scopes.as_traced(avals), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        program, captured = trace(function, avals)
    for value, array in zip(program.inputs, captured):
        value.constant = array
    return replace(program, inputs=program.inputs[len(captured) :]).undifferentiable()


def _built(program: Program, labels: Sequence[tuple[int, ...]]) -> Graph:
    """Returns the graph of a program of scalars, whose first two inputs are the accumulators."""
    nodes, known = list[Node](), dict[Value, int]()

    def add(node: Node) -> int:
        if node.dtype not in operations.VALUE_TYPES:
            raise Refused(f"kernels do not compute in {node.dtype}")
        nodes.append(node)
        return len(nodes) - 1

    def node_of(value: Value) -> int:
        if value not in known:
            constant = np.asarray(value.constant, value.aval.dtype).tobytes()
            known[value] = add(Node("constant", value.aval.dtype.name, attribute=constant))
        return known[value]

    for half, value in enumerate(program.inputs[:2]):
        accumulator = add(Node("accumulator", "float32", attribute=half))
        known[value] = add(Node("convert_element_type", value.aval.dtype.name, (accumulator,)))
    inputs = tuple(Input(value.aval.dtype.name, own) for value, own in zip(program.inputs[2:], labels, strict=True))
    for index, value in enumerate(program.inputs[2:]):
        known[value] = add(Node("input", inputs[index].dtype, attribute=(index, 0)))
        if inputs[index].dtype in ("float64", *operations.COMPLEX):
            raise Refused(f"its score function reads an array of {inputs[index].dtype}")
    for step in program.steps:
        result = step.outputs[0]
        if result.aval.size == 1 and views.is_view(step):
            known[result] = node_of(step.inputs[0])
        elif reason := operations.refusal(step):
            raise Refused(f"its score function or the derivative of that has the step {step.name}, and {reason}")
        else:
            arguments = tuple(map(node_of, step.inputs))
            known[result] = add(Node(step.name, result.aval.dtype.name, arguments, operations.attribute(step), step))
    outputs = tuple(Output((node_of(x),), x.aval.dtype.name, SCORES, coarse=False) for x in program.outputs)
    return Graph(tuple(nodes), inputs, outputs, SCORES, accumulators=2)
