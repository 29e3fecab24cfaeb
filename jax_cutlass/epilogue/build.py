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
from jax_cutlass.plan.layout import Labels

Stored = Callable[[Value, Axes], tuple[Value, Axes]]


class Element(NamedTuple):
    """The element of a value that one accumulator meets."""

    value: Value
    axes: Axes
    half: int  # This is the gate half, which is 0 unless the value has two.


class Builder:
    """Builds a graph's nodes and inputs, with one node for each element that the results need."""

    def __init__(self, epilogue: Epilogue, results: Sequence[Value], accumulator: str, stored: Stored) -> None:
        """`accumulator` is the dtype of the sums. `stored` gives the array that the kernel reads for an input."""
        self.epilogue, self.results, self.accumulator, self.stored = epilogue, results, accumulator, stored
        # A 16-bit product is not rounded only to be widened again, unless another reader sees it rounded.
        narrowly_read = {x for step in epilogue.steps.values() if not operations.widens(step) for x in step.inputs}
        self.unrounded = {x for x in epilogue.products if x not in narrowly_read and x not in results}
        self.nodes: list[Node] = []
        self.inputs: dict[tuple[Value, Input], int] = {}
        self.built: dict[Element, int] = {}

    def build(self, absorbed: Sequence[Step], coarse: Collection[Value]) -> tuple[Graph, list[Value]]:
        """Returns the graph that computes the results, and the values that are its inputs.

        `absorbed` are steps from outside, in program order, that the kernel is to run too where it needs them. The
        results in `coarse` are only ever seen in a 16-bit float.
        """
        epilogue = self.epilogue
        steps = [*absorbed, *dict.fromkeys(epilogue.steps.values())]
        if any(step.name == operations.UNSTACK for step in absorbed):
            epilogue.pair_label()
        roots = {result: self.roots(result) for result in self.results}
        self.add_steps(steps, [root for each in roots.values() for root in each])

        outputs = []
        for result, elements in roots.items():
            axes, reduction = elements[0].axes, None
            if result not in epilogue.axes:
                step = epilogue.steps[result]
                axes, reduction = tuple(x for i, x in enumerate(axes) if i not in step.params["axes"]), step.name
            nodes = tuple(map(self.node, elements))
            outputs.append(Output(nodes, result.aval.dtype.name, self.labels_of(axes), result in coarse, reduction))
        inputs, labels = tuple(array for _, array in self.inputs), self.labels_of(epilogue.axes[epilogue.products[0]])
        accumulators = 2 if len(epilogue.products) == 2 or epilogue.pair in labels else 1
        graph = Graph(tuple(self.nodes), inputs, tuple(outputs), labels, accumulators, epilogue.pair, self.accumulator)
        return self.finished(graph), [value for value, _ in self.inputs]

    def finished(self, graph: Graph) -> Graph:
        return graph

    def labels_of(self, axes: Axes) -> Labels:
        """Returns the graph's labels for an array with these axes."""
        return views.labels_of(axes)

    def roots(self, result: Value) -> list[Element]:
        """Returns the elements that the kernel stores or reduces for a result, one for each gate half."""
        value = result if result in self.epilogue.axes else self.epilogue.steps[result].inputs[0]
        axes = self.epilogue.axes[value]
        return [Element(value, axes, half) for half in range(1 + self.has_halves(axes))]

    def add_steps(self, steps: Sequence[Step], roots: Sequence[Element]) -> None:
        """Adds the nodes that the roots need.

        A backward pass finds the needed elements and a forward pass builds them, so a long chain needs no recursion.
        """
        needed: dict[Value, dict[Element, None]] = defaultdict(dict)
        for root in roots:
            needed[root.value][root] = None
        pending = []
        for step in reversed(steps):
            for element in (element for result in step.outputs for element in needed[result]):
                if sources := self.sources(step, element):
                    pending.append((step, element, sources))
                    for source in sources:
                        needed[source.value][source] = None
        for step, element, sources in reversed(pending):
            self.built[element] = self.apply(step, element, sources)

    def node(self, element: Element) -> int:
        """Returns the index of the element's node, and adds a leaf for it if no step has computed it."""
        if element not in self.built:
            self.built[element] = self._leaf(element)
        return self.built[element]

    def has_halves(self, axes: Axes) -> bool:
        return self.epilogue.pair in views.labels_of(axes)

    def sources(self, step: Step, element: Element) -> list[Element]:
        """Returns the elements that the step computes this one from, or none if it must be read from memory."""
        _, axes, half = element
        if step.name == operations.UNSTACK:
            if self.has_halves(axes):
                return []
            axes = views.inserted(axes, step.params["axis"], self.epilogue.pair_label())
            return [Element(step.inputs[0], axes, step.outputs.index(element.value))]
        if step.name == operations.STACK:
            return [Element(step.inputs[half], tuple(x for x in axes if x != self.epilogue.pair), 0)]
        if views.is_view(step):
            found = [views.backward(step, axes)]
        else:
            found = [views.label(operand, axes) for operand in step.inputs]
        return [Element(operand, own, half * self.has_halves(own)) for operand, own in zip(step.inputs, found)]

    def apply(self, step: Step, element: Element, sources: Sequence[Element]) -> int:
        dtype = element.value.aval.dtype.name
        if step.name not in operations.OPERATIONS:
            return self.node(sources[0])
        widened = step.name == "convert_element_type" and dtype == self.accumulator == "float32"
        if widened and sources[0].value in self.unrounded:
            return self.accumulator_of(sources[0])
        return self.add(Node(step.name, dtype, tuple(map(self.node, sources)), operations.attribute(step), step))

    def _leaf(self, element: Element) -> int:
        """Adds the node for an element that no fused step computes: an accumulator, a constant or an input."""
        value = element.value
        dtype = value.aval.dtype.name
        if value in self.epilogue.products:
            return self.add(Node("convert_element_type", dtype, (self.accumulator_of(element),)))
        if value.constant is not None and not value.aval.ndim:
            return self.add(Node("constant", dtype, attribute=np.asarray(value.constant, value.aval.dtype).tobytes()))
        return self.add(Node("input", dtype, attribute=self.input_of(element)))

    def input_of(self, element: Element) -> tuple[int, int]:
        """Returns the index of the input that holds the element, and its gate half there."""
        value, axes = self.stored(element.value, element.axes)
        array = Input(value.aval.dtype.name, self.labels_of(axes))
        return self.inputs.setdefault((value, array), len(self.inputs)), element.half

    def accumulator_of(self, element: Element) -> int:
        half = self.epilogue.products.index(element.value) + element.half * (len(self.epilogue.products) == 1)
        return self.add(Node("accumulator", self.accumulator, attribute=half))

    def add(self, node: Node) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1
