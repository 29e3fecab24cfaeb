"""Represents an epilogue as a dataflow graph for one element, with the arrays that feed it. It fits any shape.

A gated epilogue works on two gate halves at once. An array that holds both has an axis of
extent 2 with the label `Graph.pair`, and each of its halves is a separate value in the graph.

An epilogue may instead work along a segment of each row, such as a head. Its nodes then include totals of the segment,
and the leaves "partner" and "side": the accumulator in the segment's other half, and which half the element is in.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace

import jax.numpy as jnp
import numpy as np

from jax_cutlass.ir.program import Step
from jax_cutlass.plan.layout import Labels


@dataclass(frozen=True)
class Node:
    """One scalar operation. `op` is a key of operations.OPERATIONS, or a leaf: "accumulator", "input" or "constant"."""

    op: str
    dtype: str
    args: tuple[int, ...] = ()  # The indices of earlier nodes.
    # This is an accumulator's gate half, an input's index and half, a constant's bytes, or a primitive's one parameter.
    attribute: Hashable = None
    step: Step | None = field(default=None, compare=False, repr=False)  # The step that it was traced from.


def constant(value: float) -> Node:
    return Node("constant", "float32", attribute=np.float32(value).tobytes())


def constant_of(node: Node) -> float:
    """Returns the Python number that a constant node holds."""
    assert isinstance(node.attribute, bytes)
    return np.frombuffer(node.attribute, jnp.dtype(node.dtype))[0].item()


@dataclass(frozen=True)
class Input:
    """An array that the epilogue reads, such as a bias. It is broadcast along the product's labels that it lacks."""

    dtype: str
    labels: Labels
    flipped: bool = False  # Whether an element reads it at its partner's column.


@dataclass(frozen=True)
class Output:
    """An array that the epilogue writes."""

    nodes: tuple[int, ...]  # The node that gives its value, or one for each gate half.
    dtype: str
    labels: Labels
    coarse: bool  # Whether it is only ever seen as a 16-bit float.
    reduction: str | None = None  # A key of operations.REDUCTIONS, which reduces over the labels that it lacks.


@dataclass(frozen=True)
class Segment:
    """The last labels of the product's columns, along which totals run and partners lie. Code holds the extents."""

    labels: Labels
    extents: tuple[int, ...]
    pair: int | None = None  # The label, of extent 2, in which an element and its partner differ.

    @property
    def distance(self) -> int:
        """How many columns lie between partners, or 0 if there are none."""
        return 0 if self.pair is None else math.prod(self.extents[self.labels.index(self.pair) + 1 :])


@dataclass(frozen=True)
class Graph:
    """An epilogue, with its nodes in topological order."""

    nodes: tuple[Node, ...]
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    labels: Labels  # The labels of the product's axes.
    accumulators: int = 1  # This is 2 if the product supplies both gate halves.
    pair: int | None = None  # The label of the gate halves' axis, if it has one.
    accumulator: str = "float32"  # The dtype of the accumulators.
    segment: Segment | None = None

    def relabelled(self, change: Callable[[Labels], Labels]) -> "Graph":
        """Returns the graph with `change` applied to the labels of the product and of every input and output."""
        inputs = tuple(replace(array, labels=change(array.labels)) for array in self.inputs)
        outputs = tuple(replace(array, labels=change(array.labels)) for array in self.outputs)
        return replace(self, inputs=inputs, outputs=outputs, labels=change(self.labels))

    def bare(self) -> "Graph":
        """Returns the epilogue that only writes the product's sums, for a kernel that cannot fuse this one."""
        sums = Output((0,), self.accumulator, self.labels, coarse=False)
        return Graph((Node("accumulator", self.accumulator, attribute=0),), (), (sums,), self.labels)

    def is_per_segment(self, output: Output) -> bool:
        """Returns whether the output has one value for each segment, which a kernel finishes itself."""
        return self.segment is not None and not output.reduction and self.segment.labels[0] not in output.labels

    def halves(self, array: Input | Output) -> int:
        """Returns 2 if the array holds both gate halves, and 1 otherwise."""
        return len(array.nodes) if isinstance(array, Output) else 1 + (self.pair in array.labels)
