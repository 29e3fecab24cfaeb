"""Traces a function of one score and its indices, and divides its steps between the kernel and XLA.

XLA computes a value that does not depend on the score, over only the labels that it depends on, if kernels lack its
step or if it is the same for a whole head. Such a value becomes an operand, through which gradients flow.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jax_cutlass.attention import heads, reference, scalars
from jax_cutlass.attention.spec import BATCH, GROUP, HEAD, KEY, QUERY, Score
from jax_cutlass.ir.program import Program, Step, Value, trace
from jax_cutlass.plan.layout import Labels
from jax_cutlass.primitives.product import vary_alike

INDICES = ((BATCH,), (HEAD, GROUP), (QUERY,), (KEY,))  # These are the labels of the function's four indices.


class Labelled(NamedTuple):
    array: jax.Array
    labels: Labels


def labelled(array: jax.Array, axes: Sequence[Labels], key_heads: int) -> Labelled:
    """Returns an array whose axes are some of `INDICES`, with any axis of query heads split in two."""
    if (HEAD, GROUP) in axes:
        array = heads.split(array, axes.index((HEAD, GROUP)), key_heads)
    return Labelled(array, tuple(label for each in axes for label in each))


def score_of(
    function: Callable[..., Sequence[Any]],
    query: jax.Array,
    extents: Mapping[int, int],
    given: Sequence[Labelled],
    fill: float | None,
) -> tuple[Score, list[jax.Array]]:
    """Returns the score function and its operands.

    `function` takes a product, the indices of `INDICES` and an element of each given array, and returns what the
    program of a `Score` does. Inside `shard_map`, they all vary as the query does.
    """
    sizes = [extents[BATCH], extents[HEAD] * extents[GROUP], extents[QUERY], extents[KEY]]
    indices = [labelled(lax.iota(jnp.int32, size), [own], extents[HEAD]) for size, own in zip(sizes, INDICES)]
    _, *arrays = vary_alike(query, *(x.array for x in (*indices, *given)))
    like = jax.typeof(arrays[0])
    dtypes = [jnp.float64 if query.dtype == jnp.float64 else jnp.float32, *(x.dtype for x in arrays)]
    scalar = like.update(shape=(), sharding=like.sharding.update(spec=PartitionSpec()))
    program, captured = trace(function, [scalar.update(dtype=jnp.dtype(dtype)) for dtype in dtypes])

    product, *others = program.inputs[len(captured) :]
    inputs = {value: Labelled(x, ()) for value, x in zip(program.inputs, captured)}
    inputs |= {value: Labelled(x, own.labels) for value, x, own in zip(others, arrays, (*indices, *given))}
    positions = others[INDICES.index((QUERY,)) : len(INDICES)]
    hoister = _Hoister(program, inputs, dict(zip(others, zip(INDICES, sizes))), extents[HEAD])
    kept = Program((), hoister.steps_of_kernel(product, others[INDICES.index((QUERY,)) :]), program.outputs).pruned()
    made = {product, *positions, *kept.makers()}
    read = [value for value in kept.readers() if value not in made and value.constant is None]
    operands = list(map(hoister.computed, read))
    kept = Program([product, *positions, *read], kept.steps, kept.outputs)
    return Score(kept, tuple(x.labels for x in operands), fill), [x.array for x in operands]


class _Hoister:
    """Computes the values of a program of scalars that do not depend on the score, for all indices at once."""

    def __init__(
        self,
        program: Program,
        inputs: Mapping[Value, Labelled],
        indices: Mapping[Value, tuple[Labels, int]],
        key_heads: int,
    ) -> None:
        self._program, self._known, self._indices, self._key_heads = program, dict(inputs), indices, key_heads
        self._inputs, self._makers = inputs, program.makers()

    def steps_of_kernel(self, product: Value, elements: Sequence[Value]) -> list[Step]:
        """Returns the steps that are not hoisted. `elements` are the other inputs that a kernel reads in any case."""
        program = self._program
        scored, variable = program.downstream([product]), program.downstream(self._inputs)
        placed = program.downstream(elements)

        def stays(step: Step) -> bool:
            if not step.outputs or step.outputs[0] in scored:
                return True
            return not scalars.refusal(step) and (step.outputs[0] in placed or step.outputs[0] not in variable)

        return list(filter(stays, program.steps))

    def computed(self, value: Value) -> Labelled:
        """Returns the value for all indices that it depends on."""
        if value not in self._known:
            self._known[value] = self._indexed(value) or self._mapped(value)
        return self._known[value]

    def _mapped(self, value: Value) -> Labelled:
        program = self._program.returning([value])
        inputs = [self._inputs[x] for x in program.inputs]
        (array,), labels = reference.mapped(program, [x.labels for x in inputs], [x.array for x in inputs])
        return Labelled(jnp.asarray(array), labels)

    def _indexed(self, value: Value) -> Labelled | None:
        """Returns the array itself if the value is `array[batch, query]` or the like, which then needs no gather."""
        squeeze = self._makers.get(value)
        read = squeeze and squeeze.name == "squeeze" and self._makers.get(squeeze.inputs[0])
        if not read or read.name != "dynamic_slice" or value.aval.shape:
            return None
        source, *starts = read.inputs
        found = [self._indices.get(self._unwrapped(start), ((), None)) for start in starts]
        axes, extents = [own for own, _ in found], tuple(extent for _, extent in found)
        if extents != source.aval.shape or len({*axes}) < len(axes):
            return None
        if any(self._inputs[x].labels for x in self._program.returning([source]).inputs):
            return None
        return labelled(self.computed(source).array, axes, self._key_heads)

    def _unwrapped(self, value: Value) -> Value:
        """Returns the index that a value is, if JAX has only wrapped it round in case it is negative."""
        select = self._makers.get(value)
        test = select and select.name == "select_n" and self._makers.get(select.inputs[0])
        if not (select and test and test.name == "lt" and test.inputs[0] is select.inputs[1]):
            return value
        limit = test.inputs[1]
        if (cast := self._makers.get(limit)) and cast.name == "pvary":
            limit = cast.inputs[0]
        return select.inputs[1] if limit.constant is not None and limit.constant == 0 else value
