"""Finds the elementwise function that gives an operand from one array of its shape and some vectors."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jax_cutlass.epilogue import operations
from jax_cutlass.epilogue.graph import Graph, Input, Node, Output
from jax_cutlass.ir import views
from jax_cutlass.ir.program import IDENTITIES, Program, Step, Value

_MAX_VECTORS = 4  # A thread holds the items of its channels in registers.


class Function(NamedTuple):
    """A graph whose accumulator stands for an element of `source`, and whose inputs for the items of `vectors`."""

    traced: Graph
    source: Value
    vectors: Sequence[Value]  # Each has an item for each entry of the source's last axis, or only one item.


def function_of(program: Program, small: Callable[[Value], Value | None]) -> Function | None:
    """Returns the function that a program of elementwise steps computes, or None if no prologue can hold it.

    `small` gives the vector or the scalar of which an input is a broadcast, if it is one.
    """
    (result,), program = program.outputs, program.undifferentiable()
    smalls = {value: found for value in program.inputs if (found := small(value))}
    sources = [value for value in program.inputs if value not in smalls]
    vectors = list(dict.fromkeys(x for x in smalls.values() if not _is_number(x)))
    if [x.aval for x in sources] != [result.aval] or not 0 < len(vectors) <= _MAX_VECTORS:
        return None
    if not all(x.aval.dtype.name in ("float32", *operations.NARROW_FLOATS) for x in vectors):
        return None
    nodes = _Nodes(smalls, vectors)
    if not all(map(nodes.add, program.steps)):
        return None
    inputs = tuple(Input(x.aval.dtype.name, ()) for x in vectors)
    output = Output((nodes.index(program.outputs[0]),), result.aval.dtype.name, (), coarse=True)
    return Function(Graph(tuple(nodes.nodes), inputs, (output,), ()), sources[0], vectors)


def _is_number(value: Value) -> bool:
    return value.constant is not None and value.aval.ndim == 0


class _Nodes:
    """Collects a node for each value of a program."""

    def __init__(self, smalls: Mapping[Value, Value], vectors: Sequence[Value]) -> None:
        self.nodes: list[Node] = []
        self._smalls, self._vectors, self._indices = smalls, vectors, dict[Value, int]()

    def add(self, step: Step) -> bool:
        """Adds the step's node. Returns False if the step has none, or reads a constant array."""
        if any(x.constant is not None and x.aval.ndim and x not in self._smalls for x in step.inputs):
            return False
        if step.name in IDENTITIES or (views.is_view(step) and not step.inputs[0].aval.ndim):
            self._indices[step.outputs[0]] = self.index(step.inputs[0])
            return True
        if operations.refusal(step):
            return False
        args, dtype = tuple(map(self.index, step.inputs)), step.outputs[0].aval.dtype.name
        self._indices[step.outputs[0]] = len(self.nodes)
        self.nodes.append(Node(step.name, dtype, args, operations.attribute(step), step))
        return True

    def index(self, value: Value) -> int:
        """Returns the index of the value's node, and adds a leaf for it if no step has computed it."""
        if value not in self._indices:
            self._indices[value] = len(self.nodes)
            self.nodes.append(self._leaf(self._smalls.get(value, value)))
        return self._indices[value]

    def _leaf(self, value: Value) -> Node:
        dtype = value.aval.dtype
        if _is_number(value):
            return Node("constant", dtype.name, attribute=np.asarray(value.constant, dtype).tobytes())
        if value in self._vectors:
            return Node("input", dtype.name, attribute=(self._vectors.index(value), 0))
        return Node("accumulator", dtype.name, attribute=0)
