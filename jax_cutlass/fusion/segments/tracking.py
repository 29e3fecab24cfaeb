"""Follows a product through reshapes, totals of segments and exchanges of their halves, as the user wrote those.

Each axis of a value is a run of factors of the product's axes. A total lacks the factors of the segment, and a half
lacks the pair, which is the factor of extent 2 between partners. A kernel computes both again for every element.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence

from jax_cutlass.epilogue import operations
from jax_cutlass.epilogue.extract import Epilogue
from jax_cutlass.fusion import stages
from jax_cutlass.fusion.axis_factors import Factor, Factors, flat, leaves, regrouped
from jax_cutlass.fusion.idioms.factors import Axes
from jax_cutlass.fusion.idioms.halves import halves_of, padded_half
from jax_cutlass.ir import views
from jax_cutlass.ir.program import Step, Value
from jax_cutlass.primitives.product import Product
from jax_cutlass.primitives.variant import DENSE

MAX_WIDTH = 256  # No warp has more columns.
CUTS, JOINS = ("slice", "split", "unstack"), ("concatenate", "stack", "pad")
MOVES = (*CUTS, *JOINS, "rev", "reshape")  # Of the steps that an epilogue takes, only these end a plain one.
_STARTS = (*CUTS, "rev", *operations.TOTALS.values())
_MIXES = "it combines elements of the product that are neither partners nor one segment of a row"


def along_segments(stage: stages.Stage, may_join: Callable[[Step], bool] = lambda _: True) -> "SegmentEpilogue | None":
    """Returns the stage's epilogue if that goes on from a total or from halves to an array of the product's size."""
    if len(stage.products) > 1 or stage.products[0].params["spec"].variant != DENSE:
        return None
    if not any(step.name in _STARTS for step in stage.steps):
        return None
    epilogue = SegmentEpilogue(stage.products[0])
    stage.gather(epilogue, may_join)
    return epilogue if any(map(epilogue.is_whole, epilogue.mixed)) else None


class SegmentEpilogue(Epilogue):
    """An epilogue whose steps may work along one kind of segment. The labels in its `axes` are indices of `runs`."""

    def __init__(self, product: Step) -> None:
        super().__init__(product.outputs, (), None, lambda _: None)
        spec: Product = product.params["spec"]
        shape = product.outputs[0].aval.shape
        self.factors = {label: Factor(extent) for label, extent in zip(spec.out, shape) if extent > 1}
        self._sides = [[y for x, y in self.factors.items() if x not in other] for other in (spec.lhs, spec.rhs)]
        self.runs: list[Sequence[Factor]] = []
        self.totalled: Sequence[Factor] = ()  # The factors that each total runs over.
        self.halved: Factor | None = None  # The pair.
        self.segment: Sequence[Factor] = ()  # The last factors of the columns, which include both of those.
        self.totals: set[Step] = set()
        self.halves: dict[Value, int] = {}  # Which half each result of a cut is, and which half each pad fills.
        self.mixed: set[Value] = set()  # These values depend on a total or on a half.
        self._hold(product.outputs, [[self.factors[x]] if x in self.factors else [] for x in spec.out])

    def factors_of(self, axes: Iterable[int | None]) -> Factors:
        """Returns the smallest factors of these axes, in order."""
        return leaves(factor for axis in axes if axis is not None for factor in self.runs[axis])

    def is_whole(self, value: Value) -> bool:
        """Returns whether a kernel holds the value, and it has an element for each of the product's."""
        return value in self.axes and value.aval.size == self.products[0].aval.size

    def is_small(self, value: Value) -> bool:
        """Returns whether the value has one element for each segment, or is a reduction that a kernel can write."""
        segment = {*leaves(self.segment)}
        if value in self.axes:
            return bool(self.totals) and segment.isdisjoint(self.factors_of(self.axes[value]))
        step = self.steps[value]
        reduced = {*self.factors_of(self.axes[step.inputs[0]][axis] for axis in step.params["axes"])}
        return segment <= reduced or segment.isdisjoint(reduced)

    def extend(self, step: Step) -> str | None:
        source = next(value for value in step.inputs if value in self.axes)
        if not (step.name in (*MOVES, *operations.REDUCTIONS) or stages.is_elementwise(step)):
            return operations.refusal(step) or _MIXES
        if reason := operations.dtype_refusal(step):
            return reason
        if step.name in operations.REDUCTIONS:
            if reason := self._reduce(step, source):
                return reason
        elif (axes := self._followed(step, source)) is not None:
            self._hold(step.outputs, axes)
        else:
            return _MIXES
        if step in self.totals or step.name in (*CUTS, "rev") or not self.mixed.isdisjoint(step.inputs):
            self.mixed.update(step.outputs)
        self.steps.update(dict.fromkeys(step.outputs, step))
        return None

    def _hold(self, values: Iterable[Value], axes: Axes) -> None:
        labels = tuple(len(self.runs) + index if run else None for index, run in enumerate(axes))
        self.runs += axes
        self.axes.update(dict.fromkeys(values, labels))

    def _axes_of(self, value: Value) -> list[Factors]:
        return [self.factors_of([axis]) for axis in self.axes[value]]

    def _reduce(self, step: Step, source: Value) -> str | None:
        """Takes the step as a total of each segment if it is one, and else as a reduction that XLA finishes."""
        if reason := operations.reduction_refusal(step) or (None if self.is_whole(source) else _MIXES):
            return reason
        axes, reduced = self._axes_of(source), step.params["axes"]
        factors = flat(axes[axis] for axis in sorted(reduced))
        is_total = step.name in operations.TOTALS.values() and operations.VALUE_TYPES[source.aval.dtype.name] == "float"
        if self.totalled:
            is_total &= {*factors} == {*leaves(self.totalled)}
        else:
            is_total &= {*factors} >= {*leaves(self.segment)} and self._ends_rows(factors, axes)
        if is_total:
            self.totalled = self.segment = self.totalled or factors
            self.totals.add(step)
            self._hold(step.outputs, [run for axis, run in enumerate(axes) if axis not in reduced])
        return None

    def _ends_rows(self, factors: Factors, axes: Axes) -> bool:
        """Returns whether the factors could be a segment: the last few of an array, and of one side of the product."""
        own, *sides = (leaves(each)[-len(factors) :] for each in (itertools.chain(*axes), *self._sides))
        return 1 < math.prod(x.extent for x in factors) <= MAX_WIDTH and factors == own and factors in sides

    def _followed(self, step: Step, source: Value) -> Axes | None:
        """Returns the factors of the step's results, or None if a kernel cannot run it."""
        axes, shape = self._axes_of(source), step.outputs[0].aval.shape if step.outputs else ()
        if step.name in CUTS:
            return self._cut(step, axes)
        if step.name in JOINS:
            return self._joined(step, axes)
        if step.name == "rev":
            flipped = [factor for axis in step.params["dimensions"] for factor in axes[axis]]
            return axes if self._takes_as_pair(flipped, axes) else None
        if step.name == "transpose":
            return [axes[axis] for axis in step.params["permutation"]]
        if step.name == "broadcast_in_dim":
            moved = dict(zip(step.params["broadcast_dimensions"], axes))
            return self._grown([moved.get(axis, []) for axis in range(len(shape))], shape)
        if views.is_reshape(step) or views.is_view(step):
            return regrouped(axes, shape)
        if step.name == "reshape":  # It permutes the axes too.
            return None
        held = [self._axes_of(value) for value in step.inputs if value in self.axes and value.aval.ndim]
        runs = [{tuple(own[axis]) for own in held if own[axis]} for axis in range(len(shape))]
        return None if any(len(x) > 1 for x in runs) else self._grown([next(iter(x), ()) for x in runs], shape)

    def _grown(self, axes: Axes, shape: Sequence[int]) -> Axes | None:
        """Returns the axes with the factors that they lack in those along which the value is broadcast, if they fit."""
        present = leaves(itertools.chain(*axes))
        if len({*present}) < len(present):
            return None
        empty = [axis for axis, run in enumerate(axes) if not run]
        extents, lacking = [shape[axis] for axis in empty], [x for x in leaves(self.segment) if x not in present]
        for factors in ([], lacking, [factor for factor in lacking if factor is not self.halved]):
            if math.prod(extents) == math.prod(factor.extent for factor in factors):
                found = regrouped([factors], extents)
                return (
                    None if found is None else [found[empty.index(x)] if x in empty else y for x, y in enumerate(axes)]
                )
        return None

    def _cut(self, step: Step, axes: Axes) -> Axes | None:
        if not (halves := list(halves_of(step))):
            return None
        axis, interleaved = halves[0].cut
        half = step.inputs[0].aval.shape[axis] // 2
        parts = regrouped([axes[axis]], (half, 2) if interleaved else (2, half))
        if parts is None or not self._takes_as_pair(parts[interleaved], axes):
            return None
        self.halves.update({value: each.number for value, each in zip(step.outputs, halves)})
        return regrouped([*axes[:axis], parts[not interleaved], *axes[axis + 1 :]], step.outputs[0].aval.shape)

    def _takes_as_pair(self, factors: Sequence[Factor], axes: Axes) -> bool:
        """Returns whether the factors are just the pair. They become it if there is none yet, and a thread has both."""
        if [factor.extent for factor in factors] != [2] or self.halved:
            return list(factors) == [self.halved]
        own = leaves(itertools.chain(*axes))
        segment = own[own.index(factors[0]) :]
        distance = math.prod(factor.extent for factor in segment[1:])
        is_inside = not self.totalled or factors[0] in leaves(self.totalled)
        if is_inside and (distance == 1 or distance % 8 == 0) and self._ends_rows(segment, axes):
            self.halved, self.segment = factors[0], self.totalled or segment
        return self.halved is not None

    def _joined(self, step: Step, axes: Axes) -> Axes | None:
        """Returns the factors of two halves that are joined, or of one that is padded with zeros for the other."""
        if self.halved is None or self.halved in itertools.chain(*axes):
            return None
        if step.name == "pad":
            if not (half := padded_half(step.outputs[0], {step.outputs[0]: step})):
                return None
            self.halves[step.outputs[0]], position = half.number, half.cut.axis + half.cut.interleaved
        elif len(step.inputs) == 2 and all(x in self.axes and self._axes_of(x) == axes for x in step.inputs):
            position = step.params["axis" if step.name == "stack" else "dimension"]
        else:
            return None
        return regrouped([*axes[:position], [self.halved], *axes[position:]], step.outputs[0].aval.shape)
