"""Builds the graph of an epilogue that works along segments, with one label for each factor of the product's axes.

An element's partner is computed again from the partner's accumulator, and from inputs whose halves are exchanged.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from jax_cutlass.epilogue import operations
from jax_cutlass.epilogue.build import Builder, Element
from jax_cutlass.epilogue.graph import Graph, Input, Node, Segment
from jax_cutlass.fusion.axis_factors import Factor, leaves
from jax_cutlass.fusion.segments.tracking import CUTS, JOINS, SegmentEpilogue
from jax_cutlass.ir import views
from jax_cutlass.ir.program import Step, Value
from jax_cutlass.plan.layout import Labels

_TOTALS = {reduction: name for name, reduction in operations.TOTALS.items()}


class SegmentBuilder(Builder):
    """A builder whose elements have a `half` of 1 where they lie in the partner's column."""

    epilogue: SegmentEpilogue

    def __init__(self, epilogue: SegmentEpilogue, results: Sequence[Value], accumulator: str, unused: int) -> None:
        """No axis of the product has a label from `unused` on."""
        super().__init__(epilogue, results, accumulator, lambda value, axes: (value, axes))
        self.labels, fresh = dict[Factor, int](), itertools.count(unused)
        for label, factor in epilogue.factors.items():
            self.labels.update(zip(leaves([factor]), itertools.chain([label], fresh)))
        self.sizes = {label: factor.extent for factor, label in self.labels.items()}

    def split(self, labels: Labels) -> Labels:
        """Returns the labels of one of the product's operands, with one for each factor of an axis."""
        factors = self.epilogue.factors
        parts = (
            [self.labels[x] for x in leaves([factors[label]])] if label in factors else [label] for label in labels
        )
        return tuple(itertools.chain(*parts))

    def labels_of(self, axes: views.Axes) -> Labels:
        return tuple(self.labels[factor] for factor in self.epilogue.factors_of(axes))

    def finished(self, graph: Graph) -> Graph:
        labels = tuple(self.labels[factor] for factor in leaves(self.epilogue.segment))
        pair = self.labels[self.epilogue.halved] if self.epilogue.halved else None
        return replace(graph, segment=Segment(labels, tuple(self.sizes[label] for label in labels), pair))

    def roots(self, result: Value) -> list[Element]:
        return super().roots(result)[:1]

    def has_halves(self, axes: views.Axes) -> bool:
        return self.epilogue.halved in self.epilogue.factors_of(axes)

    def sources(self, step: Step, element: Element) -> list[Element]:
        """Returns the step's operands. For a cut or a join, those for an element of each half come in that order."""

        def held(value: Value, flipped: int) -> Element:
            axes = self.epilogue.axes[value]
            return Element(value, axes, flipped * self.has_halves(axes))

        if element.value not in self.epilogue.axes:
            return super().sources(step, element)
        if step.name in CUTS:
            number = self.epilogue.halves[element.value]
            return [held(step.inputs[0], side ^ number) for side in range(2)]
        if step.name in JOINS:
            halves = [held(x, 0) if x in self.epilogue.axes else Element(x, (), 0) for x in step.inputs]
            return halves[::-1] if element.half ^ self.epilogue.halves.get(element.value, 0) else halves
        if step.name not in operations.OPERATIONS:  # It is a total, or only moves elements.
            return [held(step.inputs[0], element.half ^ (step.name == "rev"))]
        return [held(x.value, x.half) if x.value in self.epilogue.axes else x for x in super().sources(step, element)]

    def apply(self, step: Step, element: Element, sources: Sequence[Element]) -> int:
        dtype = element.value.aval.dtype.name
        if step in self.epilogue.totals:
            return self.add(Node(_TOTALS[step.name], dtype, (self.node(sources[0]),)))
        if step.name in (*CUTS, *JOINS):
            return self.add(Node("by_side", dtype, (self.add(Node("side", "bool")), *map(self.node, sources))))
        return super().apply(step, element, sources)

    def accumulator_of(self, element: Element) -> int:
        return self.add(Node("partner", self.accumulator)) if element.half else super().accumulator_of(element)

    def input_of(self, element: Element) -> tuple[int, int]:
        array = Input(element.value.aval.dtype.name, self.labels_of(element.axes), flipped=bool(element.half))
        return self.inputs.setdefault((element.value, array), len(self.inputs)), 0
