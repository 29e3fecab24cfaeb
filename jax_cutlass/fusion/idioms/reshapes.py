"""Takes reshapes out from between a product and the work that follows it.

The product and that work are computed with one axis for each of their factors (factors.py), where a reshape changes
nothing. Any other reader gets the shape that it had, which moves no element. So do the steps that then stay with XLA,
since what it fuses and what it keeps in memory depend on where the reshapes are.
"""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
from jax import lax

from jax_cutlass.epilogue import operations
from jax_cutlass.fusion.axis_factors import leaves
from jax_cutlass.fusion.idioms.builder import Builder
from jax_cutlass.fusion.idioms.factors import Axes, extents, factored
from jax_cutlass.fusion.idioms.steps import is_fused, is_typed_whole
from jax_cutlass.ir import views
from jax_cutlass.ir.program import DERIVATIVE_CALLS, Program, Step, Value
from jax_cutlass.primitives.product import Product, product, product_p
from jax_cutlass.primitives.region import region_p

Splits = Sequence[tuple[int, ...]]  # These are the extents into which each axis is split.
Originals = Mapping[Value, Step]  # For the first result of a step in split shapes, this gives the step as written.
_MOVES = ("reshape", "squeeze", "broadcast_in_dim", "transpose")


def without_reshapes(program: Program) -> tuple[Program, Originals]:
    """Returns an equivalent program in which no reshape ends an epilogue, wherever the extents divide each other."""
    rewriter = _Rewriter(factored(program))
    for step in program.steps:
        rewriter.add(step)
    return Program(program.inputs, rewriter.steps, rewriter.current(program.outputs)).pruned(), rewriter.originals


def with_original_shapes(program: Program, originals: Originals) -> Program:
    """Returns the program with each step that no region has taken in the shapes in which it was written."""
    if not any(step.outputs and step.outputs[0] in originals for step in program.steps):
        return program
    builder, copies = Builder(), dict[tuple[Value, tuple[int, ...]], Value]()
    # A reshape is made only once something reads it. Until then, this gives its operand and the step behind it.
    pending: dict[Value, tuple[Value, Step]] = {}

    def shaped(value: Value, shape: tuple[int, ...], reader: Step) -> Value:
        if value not in pending and value.aval.shape == shape:
            return value
        source, like = pending.get(value, (value, reader))
        if (source, shape) not in copies:
            copies[source, shape] = builder.reshaped(source, shape, like)
        return copies[source, shape]

    def made(values: Sequence[Value]) -> list[Value]:
        return [shaped(x, x.aval.shape, pending[x][1]) if x in pending else x for x in values]

    for step in program.steps:
        if step.outputs and step.outputs[0] in originals and step.primitive is not region_p:
            original = originals[step.outputs[0]]
            inputs = [shaped(x, y.aval.shape, step) for x, y in zip(step.inputs, original.inputs)]
            results = [Value(value.aval) for value in original.outputs]
            builder.steps.append(Step(original.primitive, original.params, inputs, results, step.origin))
            pending.update({x: (y, step) for x, y in zip(step.outputs, results)})
        elif views.is_reshape(step) and is_fused(step) and is_typed_whole(step):
            (value,) = step.inputs
            pending[step.outputs[0]] = pending[value][0] if value in pending else value, step
        elif pending.keys().isdisjoint(step.inputs):
            builder.steps.append(step)
        else:
            builder.steps.append(step.reading(made(step.inputs)))
    return Program(program.inputs, builder.steps, made(program.outputs))


def _flat(splits: Splits) -> tuple[int, ...]:
    return tuple(itertools.chain(*splits))


def _positions(splits: Splits, axes: Sequence[int]) -> tuple[int, ...]:
    """Returns the positions, in the split array, of the factors of these axes."""
    starts = [0, *itertools.accumulate(map(len, splits))]
    return tuple(position for axis in axes for position in range(starts[axis], starts[axis + 1]))


def _transpose(permutation: tuple[int, ...], array: jax.Array) -> jax.Array:
    return lax.transpose(array, permutation)


def _spread(shape: tuple[int, ...], positions: tuple[int, ...], array: jax.Array) -> jax.Array:
    """Broadcasts the array to the shape, with the factors of its axes at these positions."""
    array = lax.reshape(array, [shape[position] for position in positions])
    array = lax.transpose(array, [positions.index(position) for position in sorted(positions)])
    return lax.broadcast_in_dim(array, shape, sorted(positions))


def _multiply(spec: Product, lhs: jax.Array, rhs: jax.Array, *others: jax.Array) -> jax.Array:
    return product(lhs, rhs, spec, *others)


@dataclass(frozen=True)
class _Binding:
    """A function that applies a step's primitive. It equals those of the steps that do the same."""

    key: Hashable
    step: Step = field(compare=False)

    @classmethod
    def of(cls, step: Step, **changes: Any) -> "_Binding":
        step = replace(step, params={**step.params, **changes})
        return cls((step.operation(), step.origin and step.origin.ctx, *(x.aval for x in step.outputs)), step)

    def __call__(self, *arrays: Any) -> Any:
        return self.step.bind(*arrays)


class _Rewriter(Builder):
    """Copies a program step by step, with the factored values in their split shapes."""

    def __init__(self, factors: Mapping[Value, Axes]) -> None:
        super().__init__()
        self.factors = factors
        self.copies: dict[tuple[Value, tuple[int, ...]], Value] = {}
        self.originals: dict[Value, Step] = {}

    def add(self, step: Step) -> None:
        held = [x for x in (*step.inputs, *step.outputs) if x in self.factors]
        is_split = any(len(each) > 1 for value in held for each in extents(self.factors[value]))
        follows = bool(step.outputs) and step.outputs[0] in self.factors
        if follows and step.primitive is product_p:
            self._product(step)
        elif is_split and follows:
            self._follow(step)
        elif is_split and step.name in operations.REDUCTIONS and is_fused(step):
            splits = extents(self.factors[step.inputs[0]])
            axes = _positions(splits, step.params["axes"])
            self._replace(step, splits, _Binding.of(step, axes=axes))
        else:
            self.keep(step)

    def _replace(self, step: Step, splits: Splits, function: Callable[..., Any], *static: Hashable) -> None:
        """Computes the step by a function of the `static` arguments and of its inputs, which are all split alike."""
        inputs = [self._split(value, splits, step) for value in self.current(step.inputs)]
        self.define(step, self._in_place_of(step, step, function, inputs, *static))

    def _in_place_of(
        self, step: Step, like: Step, function: Callable[..., Any], inputs: Sequence[Value], *static: Hashable
    ) -> list[Value]:
        """Appends a function that does the step's work in split shapes, and records the step as its original."""
        count, results = len(self.steps), self.emit(function, inputs, like, *static)
        if [each.name for each in self.steps[count:]] == [step.name]:
            self.originals[results[0]] = step
        return results

    def _product(self, step: Step) -> None:
        spec: Product = step.params["spec"]
        axes, fresh = self.factors[step.outputs[0]], itertools.count(max(spec.lhs + spec.rhs + spec.out, default=0) + 1)
        splits = dict(zip(spec.out, extents(axes)))
        # A kernel takes the halves of a gate from its right operand.
        is_left = any(x.is_pair for label, axis in zip(spec.out, axes) if label not in spec.rhs for x in leaves(axis))
        exchanges = is_left and spec.variant.commutes
        if not exchanges and all(len(each) == 1 for each in splits.values()):
            return self.keep(step)
        parts = {label: (label, *itertools.islice(fresh, len(own) - 1)) for label, own in splits.items()}
        inputs = self.current(step.inputs)
        for side, labels in enumerate((spec.lhs, spec.rhs)):
            own = [splits.get(label, (extent,)) for label, extent in zip(labels, inputs[side].aval.shape)]
            inputs[side] = self._split(inputs[side], own, step)
        lhs, rhs, out = (_flat([parts.get(x, (x,)) for x in labels]) for labels in (spec.lhs, spec.rhs, spec.out))
        spec = replace(spec, lhs=lhs, rhs=rhs, out=out)
        if exchanges:
            spec, inputs = spec.commute(), inputs[::-1]
        self.define(step, self.emit(_multiply, inputs, step, spec))

    def _follow(self, step: Step) -> None:
        after = extents(self.factors[step.outputs[0]])
        if step.name == operations.STACK:
            axis = step.params["axis"]
            self._replace(step, [*after[:axis], *after[axis + 1 :]], _Binding.of(step, axis=len(_flat(after[:axis]))))
        elif step.name == operations.UNSTACK:
            before = extents(self.factors[step.inputs[0]])
            self._replace(step, before, _Binding.of(step, axis=len(_flat(before[: step.params["axis"]]))))
        elif step.name == "transpose":
            before = extents(self.factors[step.inputs[0]])
            self._replace(step, before, _transpose, _positions(before, step.params["permutation"]))
        elif step.name in _MOVES:
            (source,) = self.current(step.inputs)
            source = self._split(source, extents(self.factors[step.inputs[0]]), step)
            self.define(step, [self.reshaped(source, _flat(after), step)])
        elif step.name not in DERIVATIVE_CALLS:
            self._replace(step, after, _Binding.of(step))
        else:  # Its body has shapes of its own. Nothing is left to differentiate, so that is inlined.
            body = Program(step.inputs, [step], step.outputs).undifferentiable()
            for inner in (replace(each, origin=step.origin) for each in body.steps):
                if inner.name in _MOVES or not inner.outputs[0].aval.ndim:
                    self.keep(inner)
                else:
                    self._replace(inner, after, _Binding.of(inner))
            self.renamed.update(zip(step.outputs, self.current(body.outputs)))

    def _split(self, value: Value, splits: Splits, like: Step) -> Value:
        """Returns the value with its axes split. An axis that broadcasts becomes several of extent 1."""
        splits = [own if extent > 1 else (1,) * len(own) for extent, own in zip(value.aval.shape, splits)]
        shape = _flat(splits)
        if shape == value.aval.shape:
            return value
        if (value, shape) not in self.copies:
            self.copies[value, shape] = self._from_source(value, splits, like)
        return self.copies[value, shape]

    def _from_source(self, value: Value, splits: Splits, like: Step) -> Value:
        """Splits what the value is a view or a widened copy of, so that a kernel can still read that in its place."""
        maker, shape = self.makers.get(value), _flat(splits)
        if maker is None or not is_typed_whole(maker):
            return self.reshaped(value, shape, like)
        if operations.widens(maker):
            return self._in_place_of(maker, like, _Binding.of(maker), [self._split(maker.inputs[0], splits, like)])[0]
        if maker.name not in _MOVES or not views.is_view(maker):
            return self.reshaped(maker.inputs[0] if views.is_reshape(maker) else value, shape, like)
        axes = views.backward(maker, views.label(value, range(value.aval.ndim)))
        source = self._split(maker.inputs[0], [(1,) if axis is None else splits[axis] for axis in axes], like)
        return self.emit(_spread, [source], like, shape, _positions(splits, views.labels_of(axes)))[0]
