"""Declares and binds a direct kernel's arrays, and generates the struct through which it runs its epilogue."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutlass.backends import headers
from jax_cutlass.backends.instance import Binding, braced
from jax_cutlass.backends.ports import Buffer
from jax_cutlass.epilogue import operations, states
from jax_cutlass.epilogue.codegen import generate, member
from jax_cutlass.epilogue.graph import Graph
from jax_cutlass.plan import Placement
from jax_cutlass.runtime.recipe import Pointer
from jax_cutlass.variants.conv.direct.placing import has_channels, strides_of, varies_in_item
from jax_cutlass.variants.conv.direct.problem import STATES


class Array(NamedTuple):
    """An `Array` of arrays.cuh, of which a thread moves so many neighbours. Its buffer may hold several copies."""

    name: str
    buffer: int
    dtype: str
    placement: Placement
    neighbours: int
    copies: int = 1

    @property
    def type(self) -> str:
        return self.name.capitalize()

    @property
    def items(self) -> int:
        return self.neighbours if has_channels(self.placement) else 1

    def declaration(self) -> list[str]:
        strides = ", ".join(f"k{role} = {stride}" for role, stride in strides_of(self.placement).items())
        alias = f"using {self.type} = Array<{headers.ELEMENTS[self.dtype]}, {self.items}, {self.type}Strides>;"
        return [f"struct {self.type}Strides {{ static constexpr int64_t {strides}; }};", alias]

    def binding(self) -> Binding:
        size = self.placement.item_size * self.items
        pointer = Pointer(self.buffer, self.placement.size_bytes * self.copies, alignment=min(size & -size, 16))
        return Binding(braced([self.name]), {f"{headers.ELEMENTS[self.dtype]}::Bits* {self.name}": pointer})


def joined(bindings: Sequence[Binding]) -> Binding:
    parameters = {declaration: value for each in bindings for declaration, value in each.parameters.items()}
    return Binding(", ".join(each.arguments for each in bindings), parameters)


@dataclass(frozen=True)
class Ports:
    """The arrays of an epilogue, for so many lanes of so many features. A reduction has a state for each part."""

    graph: Graph
    inputs: Sequence[Buffer]
    outputs: Sequence[Buffer]  # Only so many of the graph's first outputs are written.
    features: int
    lanes: int
    parts: int
    first_output: int  # This is the number of a buffer. The inputs follow the two operands.

    @property
    def _read(self) -> list[Array]:
        return [Array(f"in{i}", 2 + i, x.dtype, x.placement, self.features) for i, x in enumerate(self.inputs)]

    @property
    def _written(self) -> dict[Array, str | None]:
        """Each output with its reduction, if it has one."""
        return {
            Array(f"out{i}", self.first_output + i, own.dtype, own.placement, self.features): output.reduction
            for i, (own, output) in enumerate(zip(self.outputs, self.graph.outputs))
        }

    def results(self) -> list[jax.ShapeDtypeStruct]:
        return [
            jax.ShapeDtypeStruct((self.parts, self.lanes * self.features, STATES[reduction].words), jnp.float32)
            if reduction
            else jax.ShapeDtypeStruct(array.placement.shape, jnp.dtype(array.dtype))
            for array, reduction in self._written.items()
        ]

    def finished(self, written: Sequence[jax.Array], elements: int) -> list[jax.Array]:
        """Returns the outputs of a product of so many elements. XLA merges the parts of each reduction."""
        return [
            _merged(reduction, each, array.placement.shape, elements) if reduction else each
            for (array, reduction), each in zip(self._written.items(), written)
        ]

    def binding(self) -> Binding:
        bindings = [Binding("function", {"Function function": generate(self.graph).constants})]
        bindings += [array.binding() for array in self._read]
        for (array, reduction), result in zip(self._written.items(), self.results()):
            pointer = Pointer(array.buffer, 4 * result.size, alignment=4)
            bindings.append(Binding(array.name, {f"void* {array.name}": pointer}) if reduction else array.binding())
        found = joined(bindings)
        return Binding(braced([found.arguments]), found.parameters)

    def declaration(self, more: Iterable[str] = ()) -> Iterator[str]:
        """Yields the lines of the structs `Function` and `Epilogue`. The second ends in the lines of `more`."""
        read, written = self._read, self._written
        stored, reduced = (
            [x for x, kind in written.items() if not kind],
            {x: kind for x, kind in written.items() if kind},
        )
        fetched, arrays = [x for x in read if varies_in_item(x.placement)], [*read, *written]
        yield from (generate(self.graph).text, "struct Epilogue {")
        yield from (f"  {line}" for array in (*read, *stored) for line in array.declaration())
        yield f"  struct Inputs {{ {' '.join(f'{x.type}::Own {x.name};' for x in read)} }};"
        totals = (f"Total<C, {STATES[kind].struct}> {x.name};" for x, kind in reduced.items())
        yield f"  struct Totals {{ {' '.join(totals)} }};"
        yield "  const Function& function;"
        yield from (f"  {'void*' if x in reduced else x.type} {x.name};" for x in arrays)
        moved = (x.name if x in reduced else f"{x.name}.from(at)" for x in arrays)
        yield from method("Epilogue from(const Place& at)", [f"return {braced(['function', *moved])};"])
        reads = [f"held.{x.name} = {x.name}.moved(0, 0, images).read();" for x in read if x not in fetched]
        yield from method("void hold(Inputs& held, int images)", reads)
        reads = [f"own.{x.name} = {x.name}.moved(by).read();" for x in fetched]
        yield from method("void fetch(Inputs& own, Distance by)", reads)
        body = [f"{operations.VALUE_TYPES[x.dtype]} {x.name}_values[{self.features}];" for x in stored]
        body += self.for_features(_taken(index, x, kind) for index, (x, kind) in enumerate(written.items()))
        body += [f"{x.name}.moved(by).write({x.name}_values);" for x in stored]
        yield from method(f"void finish({self.parameters}, Distance by, Totals& totals)", body)
        writes = [f"totals.{x.name}.write(thread, {x.name});" for x in reduced]
        yield from method("void write(const Thread<C>& thread, const Totals& totals)", writes)
        yield from (*more, "};\n")

    @property
    def parameters(self) -> str:
        """The parameters of a method that has `for_features`."""
        return f"const float (&sums)[{self.features}], const Inputs& held, const Inputs& own"

    def for_features(self, uses: Iterable[str]) -> list[str]:
        """Returns a loop that computes the function's values `v` for each feature `i`, and ends in these lines."""
        lines = ["Function::Values v;", "v.acc0 = sums[i];"]
        for index, array in enumerate(self._read):
            inputs, item = "own" if varies_in_item(array.placement) else "held", "i" if array.items > 1 else "0"
            lines.append(f"v.{member('in', index, 0)} = {inputs}.{array.name}[{item}];")
        body = (f"  {line}" for line in (*lines, "function(v);", *uses))
        return ["#pragma unroll", f"for (int i = 0; i < {self.features}; ++i) {{", *body, "}"]


def method(signature: str, body: Iterable[str]) -> list[str]:
    return [f"  JC_INLINE {signature} const {{", *(f"    {line}" for line in body), "  }"]


def _taken(index: int, array: Array, reduction: str | None) -> str:
    value = f"v.{member('out', index, 0)}"
    if not reduction:
        return f"{array.name}_values[i] = {value};"
    # The function makes the state of one value, which is that state's first number.
    return f"totals.{array.name}.add(i, {value}{'.re' * (reduction in operations.STATES)});"


def _merged(name: str, parts: jax.Array, shape: tuple[int, ...], elements: int) -> jax.Array:
    """Returns a reduction of that shape, given the floats of each part's state for each feature."""
    first, *others = jnp.unstack(parts.reshape(-1, math.prod(shape), parts.shape[-1]), axis=-1)
    if name not in operations.STATES:
        return getattr(lax, name)(first, [0]).reshape(shape)
    total, greatest = (lambda x: x.sum(0, keepdims=True)), (lambda x: x.max(0, keepdims=True))
    first, second, counts = (first + others[0], others[1], others[2]) if len(others) > 1 else (first, others[0], None)
    count = elements // math.prod(shape)
    return states.merged(name, lax.complex(first, second), counts, count, total, greatest, first[:1]).reshape(shape)
