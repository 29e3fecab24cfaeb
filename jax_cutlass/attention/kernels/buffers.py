"""Collects the operands and the results of one of attention's custom calls, and traces that call."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutlass.attention.kernels.launches import Buffer, array, joined, named
from jax_cutlass.attention.spec import KEY, ROWS, SCORES, Arrays, Attention
from jax_cutlass.backends import headers
from jax_cutlass.backends.instance import Binding
from jax_cutlass.epilogue.codegen import generate
from jax_cutlass.epilogue.graph import Graph
from jax_cutlass.plan.layout import Labels
from jax_cutlass.primitives.product import vary_alike
from jax_cutlass.runtime import ffi
from jax_cutlass.runtime.compiler import Source
from jax_cutlass.runtime.recipe import Launch, Recipe

_DRY_RUN = contextvars.ContextVar[list[Source] | None]("dry_run", default=None)


@contextlib.contextmanager
def dry_run() -> Iterator[list[Source]]:
    """Collects the sources of the passes that are traced meanwhile. They compile nothing, and their calls are zeros."""
    token = _DRY_RUN.set(sources := list[Source]())
    try:
        yield sources
    finally:
        _DRY_RUN.reset(token)


class Buffers:
    """The buffers of one call, all operands before any result. `wanted` has the operands that get a gradient."""

    def __init__(self, spec: Attention, arrays: Arrays, graph: Graph, wanted: Sequence[int] = ()) -> None:
        self._spec, self._extents, self._graph, self._wanted = spec, arrays.extents(spec), graph, wanted
        self.operands, self.results, self._aliases = list[jax.Array](), list[Any](), dict[int, int]()
        self.query, *self.keys_and_values = map(self.operand, arrays[:3], (spec.query, spec.key, spec.value))
        self._inputs, self._gradients = list(map(self.operand, arrays.operands, spec.score.operands)), list[Buffer]()

    def operand(self, value: jax.Array, labels: Labels) -> Buffer:
        assert not self.results
        self.operands.append(value)
        return Buffer(len(self.operands) - 1, value, labels)

    def result(self, labels: Labels, dtype: Any, *last: int) -> Buffer:
        self.results.append(jax.ShapeDtypeStruct((*map(self._extents.__getitem__, labels), *last), dtype))
        return Buffer(len(self.operands) + len(self.results) - 1, self.results[-1], labels)

    def add_gradients(self) -> None:
        """Adds the first results, for the terms of the operands' gradients. Those of masked scores stay zero."""
        labels = [SCORES if KEY in self._spec.score.operands[index] else ROWS for index in self._wanted]
        for place in (place for place, own in enumerate(labels) if own == SCORES):
            zeros = jnp.zeros([self._extents[label] for label in SCORES], jnp.float32)
            self._aliases[self.operand(zeros, SCORES).number] = place
        self._gradients = [self.result(own, jnp.float32) for own in labels]

    def score(self) -> Binding:
        """Binds the generated struct `Score`."""
        fill, kinds = self._spec.score.fill, (headers.ELEMENTS[x.aval.dtype.name] for x in self._inputs)
        members = [
            named("Function", "function", generate(self._graph).constants),
            named("float", "fill", np.float32(fill or 0).tobytes()),
            *(array(f"const {kind}::Bits", f"operand{i}", x) for i, (kind, x) in enumerate(zip(kinds, self._inputs))),
            *(array("float", f"gradient{index}", each) for index, each in zip(self._wanted, self._gradients)),
        ]
        return joined("Score", members)

    def trace(self, unit: Source, launches: Sequence[Launch], is_steady: bool) -> list[jax.Array]:
        """Traces the call. Any program may update its results in part."""
        if (sources := _DRY_RUN.get()) is not None:
            sources.append(unit)
            return [jnp.zeros(x.shape, x.dtype) for x in self.results]
        operands, recipe = vary_alike(*self.operands), Recipe(tuple(launches))
        written = ffi.launch(unit, recipe, operands, self.results, self._aliases, is_steady)
        return list(map(lax.optimization_barrier, written))
