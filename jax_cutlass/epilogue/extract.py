"""Gathers the steps that can run on a product's accumulators, and turns them into a graph."""

from collections.abc import Callable, Sequence

import numpy as np

from jax_cutlass.epilogue import operations, views
from jax_cutlass.epilogue.graph import Graph, Input, Node, Output
from jax_cutlass.epilogue.program import Step, Value
from jax_cutlass.epilogue.views import Axes


class Epilogue:
    """The steps that follow one product inside its kernel. It grows in program order."""

    def __init__(self, product: Value, axes: Axes) -> None:
        self.product = product
        self.axes = {product: axes}  # of every value that the kernel has, an element for each accumulator
        self.steps: dict[Value, Step] = {}  # by their results

    def extend(self, step: Step) -> str | None:
        """Takes in a step that uses some of this epilogue's values, or says why it cannot."""
        held = [value for value in step.inputs if value in self.axes]
        axes: Axes | None = self.axes[held[0]]
        if views.is_view(step):
            axes = views.forward(step, self.axes[held[0]])
        elif reason := operations.refusal(step):
            return reason
        elif any(self.axes[value] != axes for value in held if value.aval.ndim):
            return "it combines different elements of the product"
        if axes is None or step.outputs[0].aval.size != self.product.aval.size:
            return "it broadcasts the product to a larger shape"
        self.axes[step.outputs[0]] = axes if axes else (None,) * step.outputs[0].aval.ndim
        self.steps[step.outputs[0]] = step
        return None

    def graph(self, results: Sequence[Value], absorbable: Callable[[Value], Step | None]) -> tuple[Graph, list[Value]]:
        """The graph that computes `results`, and the values that are its inputs.

        `absorbable` gives the step behind a value from outside, if the kernel should compute that too.
        """
        builder = _Builder(self, absorbable)
        for value in self.steps:  # in order, so that a long chain needs no deep recursion
            builder.node(value, self.axes[value])
        outputs = tuple(
            Output(
                builder.node(value, self.axes[value]),
                value.aval.dtype.name,
                views.labels_of(self.axes[value]),
            )
            for value in results
        )
        inputs = tuple(Input(value.aval.dtype.name, views.labels_of(axes)) for value, axes in builder.inputs)
        return Graph(tuple(builder.nodes), inputs, outputs), [value for value, _ in builder.inputs]


class _Builder:
    def __init__(self, epilogue: Epilogue, absorbable: Callable[[Value], Step | None]) -> None:
        self.epilogue, self.absorbable = epilogue, absorbable
        self.nodes: dict[Node, int] = {}  # equal nodes are one
        self.inputs: list[tuple[Value, Axes]] = []
        self.built: dict[tuple[Value, Axes], int] = {}

    def node(self, value: Value, axes: Axes) -> int:
        if (value, axes) not in self.built:
            self.built[value, axes] = self._build(value, axes)
        return self.built[value, axes]

    def _add(self, node: Node) -> int:
        return self.nodes.setdefault(node, len(self.nodes))

    def _build(self, value: Value, axes: Axes) -> int:
        dtype = value.aval.dtype.name
        if value is self.epilogue.product:
            accumulator = self._add(Node("accumulator", "float32", attribute=0))
            return accumulator if dtype == "float32" else self._add(Node("convert_element_type", dtype, (accumulator,)))
        if value.constant is not None and not value.aval.ndim:
            return self._add(Node("constant", dtype, attribute=np.asarray(value.constant, value.aval.dtype).tobytes()))
        step = self.epilogue.steps.get(value) or self.absorbable(value)
        if step is None:
            self.inputs.append((value, axes))
            return self._add(Node("input", dtype, attribute=len(self.inputs) - 1))
        if views.is_view(step):
            return self.node(step.inputs[0], views.backward(step, axes))
        args = tuple(self.node(operand, views.label(operand, axes)) for operand in step.inputs)
        return self._add(Node(step.name, dtype, args, operations.attribute(step)))
