"""Writes the C++ that computes one element of a value, from the elements of its sources that it needs."""

import math
from collections.abc import Callable, Sequence
from typing import Protocol

import jax.numpy as jnp

from jax_cutlass.backends import headers
from jax_cutlass.chains import steps
from jax_cutlass.chains.kernels.indices import Index, raveled
from jax_cutlass.epilogue import operations
from jax_cutlass.epilogue.operations import NARROW_FLOATS, OPERATIONS, ROUNDED_FLOATS, VALUE_TYPES
from jax_cutlass.ir.program import Step, Value

_VECTOR_BYTES = 16


class Sources(Protocol):
    """What a kernel knows of its values."""

    def maker(self, value: Value) -> Step: ...

    def is_rounded(self, value: Value) -> bool: ...

    def given(self, body: "Body", value: Value, index: Index) -> str | None:
        """Returns the element if the kernel has it: as a constant, in memory, or as a sum or a reduction of its own."""


class Body:
    """The statements of one function, each of which declares a variable. Equal expressions share one."""

    def __init__(self, sources: Sources, vector: int) -> None:
        """`vector` counts the neighbouring elements that the function computes together."""
        self.lines, self._sources, self._vector = list[str](), sources, vector
        self._names, self._elements = dict[tuple[str, str], str](), dict[tuple[Value, Index], str]()

    def let(self, kind: str, expression: str) -> str:
        if (kind, expression) not in self._names:
            name = self._names[kind, expression] = f"x{len(self._names)}"
            self.lines.append(f"const {kind} {name} = {expression};")
        return self._names[kind, expression]

    def named(self, expression: str) -> str:
        return self.let("unsigned", expression)

    def load(self, pointer: str, dtype: str, index: Index, unit: int) -> str:
        """Returns an item of an array in memory, whose start and size are multiples of `unit` items."""
        element = headers.ELEMENTS[dtype]
        count = math.gcd(_VECTOR_BYTES // jnp.dtype(dtype).itemsize, self._vector, unit, index.unit)
        first = Index(index.terms, index.constant // count * count)
        items = self.let("auto", f"load<{element}, {count}>({pointer}, {first})")
        return f"{element}::decode({items}[{index.constant % count}])"

    def element(self, value: Value, index: Index) -> str:
        """Returns the variable that holds the element with this flat index."""
        if (value, index) not in self._elements:
            found = self._sources.given(self, value, index) or self._computed(self._sources.maker(value), index)
            is_name = found.isidentifier()
            self._elements[value, index] = found if is_name else self.let(VALUE_TYPES[value.aval.dtype.name], found)
        return self._elements[value, index]

    def at(self, value: Value, coordinates: Sequence[Index]) -> str:
        return self.element(value, raveled(coordinates, value.aval.shape))

    def rounded(self, value: Value, expression: str, always: bool = False) -> str:
        """Returns a float as the value's dtype has it. A 16-bit one stays precise unless a reader could tell."""
        dtype = value.aval.dtype.name
        rounds = dtype in ROUNDED_FLOATS and (always or dtype not in NARROW_FLOATS or self._sources.is_rounded(value))
        return f"round_{dtype}({expression})" if rounds else expression

    def _computed(self, step: Step, index: Index) -> str:
        (result,) = step.outputs
        if steps.keeps_order(step):
            return self.element(step.inputs[0], index)
        if step.name in _MOVES:
            return _MOVES[step.name](self, step, index.unraveled(result.aval.shape, self.named))
        arguments = [self._broadcast(operand, result, index) for operand in step.inputs]
        name, kind, source = step.name, VALUE_TYPES[result.aval.dtype.name], step.inputs[0].aval.dtype
        is_cast = name == "convert_element_type" and source != result.aval.dtype
        if is_cast and VALUE_TYPES[source.name] == "float" and "int" in kind:
            name = "truncate"
        options = {"type": kind, "attribute": operations.attribute(step), "f": "f" if kind == "float" else ""}
        expression = OPERATIONS[name].expression.format(*arguments, all=", ".join(arguments), **options)
        return self.rounded(result, expression, always=is_cast or name == "reduce_precision")

    def _broadcast(self, operand: Value, result: Value, index: Index) -> str:
        if operand.aval.size in (1, result.aval.size):
            return self.element(operand, index if operand.aval.size > 1 else Index())
        return self.at(operand, index.unraveled(result.aval.shape, self.named))

    def clamped(self, coordinate: Index, start: int, extent: int) -> Index:
        """Returns the coordinate in a part that starts there. Outside the part, that of its nearest element."""
        return Index.of(self.named(f"least(most(int({coordinate}) - {start}, 0), {extent - 1})"), extent)


def _transposed(body: Body, step: Step, at: list[Index]) -> str:
    return body.at(step.inputs[0], [at[step.params["permutation"].index(axis)] for axis in range(len(at))])


def _broadcast(body: Body, step: Step, at: list[Index]) -> str:
    return body.at(step.inputs[0], [at[axis] for axis in step.params["broadcast_dimensions"]])


def _sliced(body: Body, step: Step, at: list[Index]) -> str:
    moves = zip(at, step.params["strides"] or (1,) * len(at), step.params["start_indices"])
    return body.at(step.inputs[0], [own * int(stride) + int(start) for own, stride, start in moves])


def _reversed(body: Body, step: Step, at: list[Index]) -> str:
    for axis in step.params["dimensions"]:
        extent = step.inputs[0].aval.shape[axis]
        at[axis] = Index.of(body.named(f"{extent - 1} - ({at[axis]})"), extent)
    return body.at(step.inputs[0], at)


def _concatenated(body: Body, step: Step, at: list[Index]) -> str:
    """Computes an element of every part, and chooses one. Parts of one size share the work that they have in common."""
    axis = step.params["dimension"]
    extents = [part.aval.shape[axis] for part in step.inputs]
    which, inside = at[axis].divided(extents[0], body.named) if len({*extents}) == 1 else (None, None)
    found = ""
    for number, part in enumerate(step.inputs):
        start = sum(extents[:number])
        if which and not which.terms and which.constant != number:
            continue
        own = body.at(part, [*at[:axis], inside or body.clamped(at[axis], start, extents[number]), *at[axis + 1 :]])
        found = f"{at[axis]} >= {start} ? {own} : {found}" if found else own
    return found


def _padded(body: Body, step: Step, at: list[Index]) -> str:
    (source, fill), tests = step.inputs, ["true"]
    for axis, (low, high, _) in enumerate(step.params["padding_config"]):
        if low or high:
            tests.append(f"unsigned({at[axis]} - {low}) < {source.aval.shape[axis]}")
            at[axis] = body.clamped(at[axis], low, source.aval.shape[axis])
    return f"{' && '.join(tests)} ? {body.at(source, at)} : {body.element(fill, Index())}"


def _counted(body: Body, step: Step, at: list[Index]) -> str:
    (result,) = step.outputs
    return body.rounded(result, f"{VALUE_TYPES[result.aval.dtype.name]}({at[step.params['dimension']]})", always=True)


_MOVES: dict[str, Callable[[Body, Step, list[Index]], str]] = {
    **{"transpose": _transposed, "broadcast_in_dim": _broadcast, "slice": _sliced, "rev": _reversed},
    **{"concatenate": _concatenated, "pad": _padded, "iota": _counted},
}
