"""Turns an epilogue's steps into a graph."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from jax_cutlass.epilogue import operations
from jax_cutlass.epilogue.extract import Epilogue
from jax_cutlass.epilogue.graph import Graph, Input, Node, Output
from jax_cutlass.ir import views
from jax_cutlass.ir.program import Step, Value
from jax_cutlass.ir.views import Axes

Stored = Callable[[Value, Axes], tuple[Value, Axes]]


class _Element(NamedTuple):
    """The element of a value that one accumulator meets."""

    value: Value
    axes: Axes
    half: int  # This is the gate half, which is 0 unless the value has two.


def build(
    epilogue: Epilogue,
    absorbed: Sequence[Step],
    results: Sequence[Value],
    coarse: Collection[Value],
    accumulator: str,
    stored: Stored,
) -> tuple[Graph, list[Value]]:
    """Returns the graph that computes `results`, and the values that are its inputs.

    `absorbed` are steps from outside, in program order, that the kernel is to run too where it needs them. The results
    in `coarse` are only ever seen in a 16-bit float. `accumulator` is the dtype of the sums. `stored` gives the array
    that the kernel reads for an input.
    """
    steps = [*absorbed, *dict.fromkeys(epilogue.steps.values())]
    if any(step.name == operations.UNSTACK for step in absorbed):
        epilogue.pair_label()
    builder = _Builder(epilogue, results, accumulator, stored)
    roots = {result: builder.roots(result) for result in results}
    builder.add_steps(steps, [root for each in roots.values() for root in each])

    outputs = []
    for result, elements in roots.items():
        axes, reduction = elements[0].axes, None
        if result not in epilogue.axes:
            step = epilogue.steps[result]
            axes, reduction = tuple(x for i, x in enumerate(axes) if i not in step.params["axes"]), step.name
        nodes = tuple(map(builder.node, elements))
        outputs.append(Output(nodes, result.aval.dtype.name, views.labels_of(axes), result in coarse, reduction))
    inputs = tuple(Input(value.aval.dtype.name, labels) for value, labels in builder.inputs)
    labels = views.labels_of(epilogue.axes[epilogue.products[0]])
    accumulators = 2 if len(epilogue.products) == 2 or epilogue.pair in labels else 1
    graph = Graph(tuple(builder.nodes), inputs, tuple(outputs), labels, accumulators, epilogue.pair, accumulator)
    return graph, [value for value, _ in builder.inputs]


class _Builder:
    """Builds a graph's nodes and inputs, with one node for each element that the results need."""

    def __init__(self, epilogue: Epilogue, results: Collection[Value], accumulator: str, stored: Stored) -> None:
        self.epilogue, self.accumulator, self.stored = epilogue, accumulator, stored
        # A 16-bit product is not rounded only to be widened again, unless another reader sees it rounded.
        narrowly_read = {x for step in epilogue.steps.values() if not operations.widens(step) for x in step.inputs}
        self.unrounded = {x for x in epilogue.products if x not in narrowly_read and x not in results}
        self.nodes: list[Node] = []
        self.inputs: dict[tuple[Value, tuple[int, ...]], int] = {}
        self.built: dict[_Element, int] = {}

    def roots(self, result: Value) -> list[_Element]:
        """Returns the elements that the kernel stores or reduces for a result, one for each gate half."""
        value = result if result in self.epilogue.axes else self.epilogue.steps[result].inputs[0]
        axes = self.epilogue.axes[value]
        return [_Element(value, axes, half) for half in range(1 + self._has_halves(axes))]

    def add_steps(self, steps: Sequence[Step], roots: Sequence[_Element]) -> None:
        """Adds the nodes that the roots need.

        A backward pass finds the needed elements and a forward pass builds them, so a long chain needs no recursion.
        """
        needed: dict[Value, dict[_Element, None]] = defaultdict(dict)
        for root in roots:
            needed[root.value][root] = None
        pending = []
        for step in reversed(steps):
            for element in (element for result in step.outputs for element in needed[result]):
                if sources := self._sources(step, element):
                    pending.append((step, element, sources))
                    for source in sources:
                        needed[source.value][source] = None
        for step, element, sources in reversed(pending):
            self.built[element] = self._apply(step, element, sources)

    def node(self, element: _Element) -> int:
        """Returns the index of the element's node, and adds a leaf for it if no step has computed it."""
        if element not in self.built:
            self.built[element] = self._leaf(element)
        return self.built[element]

    def _has_halves(self, axes: Axes) -> bool:
        return self.epilogue.pair in views.labels_of(axes)

    def _sources(self, step: Step, element: _Element) -> list[_Element]:
        """Returns the elements that the step computes this one from, or none if it must be read from memory."""
        _, axes, half = element
        if step.name == operations.UNSTACK:
            if self._has_halves(axes):
                return []
            axes = views.inserted(axes, step.params["axis"], self.epilogue.pair_label())
            return [_Element(step.inputs[0], axes, step.outputs.index(element.value))]
        if step.name == operations.STACK:
            return [_Element(step.inputs[half], tuple(x for x in axes if x != self.epilogue.pair), 0)]
        if views.is_view(step):
            found = [views.backward(step, axes)]
        else:
            found = [views.label(operand, axes) for operand in step.inputs]
        return [_Element(operand, own, half * self._has_halves(own)) for operand, own in zip(step.inputs, found)]

    def _apply(self, step: Step, element: _Element, sources: Sequence[_Element]) -> int:
        dtype = element.value.aval.dtype.name
        if step.name not in operations.OPERATIONS:
            return self.node(sources[0])
        widened = step.name == "convert_element_type" and dtype == self.accumulator == "float32"
        if widened and sources[0].value in self.unrounded:
            return self._accumulator(sources[0])
        return self._add(Node(step.name, dtype, tuple(map(self.node, sources)), operations.attribute(step), step))

    def _leaf(self, element: _Element) -> int:
        """Adds the node for an element that no fused step computes: an accumulator, a constant or an input."""
        value, axes, half = element
        dtype = value.aval.dtype.name
        if value in self.epilogue.products:
            return self._add(Node("convert_element_type", dtype, (self._accumulator(element),)))
        if value.constant is not None and not value.aval.ndim:
            return self._add(Node("constant", dtype, attribute=np.asarray(value.constant, value.aval.dtype).tobytes()))
        value, axes = self.stored(value, axes)
        index = self.inputs.setdefault((value, views.labels_of(axes)), len(self.inputs))
        return self._add(Node("input", dtype, attribute=(index, half)))

    def _accumulator(self, element: _Element) -> int:
        half = self.epilogue.products.index(element.value) + element.half * (len(self.epilogue.products) == 1)
        return self._add(Node("accumulator", self.accumulator, attribute=half))

    def _add(self, node: Node) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1
