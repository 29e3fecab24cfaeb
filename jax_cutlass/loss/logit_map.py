"""Holds the elementwise function from a head's product to its logits, in a form that runs on any part of the product.

A traced function has its shapes built in. The loss needs it on a sample of the columns and on chunks of the rows too.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutlass.epilogue import operations
from jax_cutlass.ir.program import IDENTITIES, Program, Step, Value, enclose, has_effects, trace
from jax_cutlass.primitives.product import vary_alike

_CAST = "convert_element_type"
_TYPE_CHANGES = ("pvary", "reshard")  # The map makes its operands' types agree anew wherever it runs.


@dataclass(frozen=True)
class LogitMap:
    """A function of the product and of operands that have its rank, and an extent of 1 where they are broadcast."""

    program: Program = field(compare=False)
    signature: Hashable = field(repr=False)
    logits: Any  # This is the type of the logits that it was traced for.

    @classmethod
    def of(cls, function: Callable[[Any], Any], product: Any) -> "tuple[LogitMap, list[jax.Array]] | None":
        """Returns the map and its operands for a product of this type, or None if the function is not elementwise."""
        traced, captured = trace(lambda z: [function(z)], [product])
        source, (result,) = traced.inputs[-1], traced.outputs
        inner = [step for step in traced.steps if _is_elementwise(step, product.shape)]
        reached, made = traced.downstream([source]), {x for step in inner for x in step.outputs}
        if result not in reached or reached - made != {source} or any(map(has_effects, traced.steps)):
            return None
        body = enclose(inner, [result]).returning([result])
        body = body.substituted(lambda step, _: step.inputs if step.name in _TYPE_CHANGES else None)
        outside = [value for value in body.inputs if value is not source]
        program = Program([source, *outside], body.steps, body.outputs)
        return cls(program, program.signature(), result.aval), _operands(traced, captured, outside, product.ndim)

    def __call__(self, product: jax.Array, operands: Sequence[jax.Array]) -> jax.Array:
        """Returns the logits, without any last casts that only widen them."""
        known = dict(zip(self.program.inputs, (product, *operands), strict=True))
        for step in self.program.steps:
            arrays = (known[x] if x in known else jnp.asarray(x.constant, x.aval.dtype) for x in step.inputs)
            known[step.outputs[0]] = rebound(step, [jnp.broadcast_to(x, product.shape) for x in arrays])
        result, makers = self.program.outputs[0], self.program.makers()
        while result in makers and operations.widens(makers[result]):
            result = makers[result].inputs[0]
        return known[result]

    def bias(self, operands: Sequence[Any]) -> int | None:
        """Returns the index of an operand with a value for each column, which is only added to the product."""
        step = self._addition()
        ends = [self._uncast(value) for value in step.inputs] if step else []
        index = next((i for i, value in enumerate(self.program.inputs[1:]) if value in ends), None)
        return index if index is not None and operands[index].size == operands[index].shape[-1] > 1 else None

    @property
    def bias_dtype(self) -> Any:
        """The dtype in which something is first added to the product, or None if nothing is."""
        step = self._addition()
        return step.outputs[0].aval.dtype if step else None

    @property
    def has_slope(self) -> bool:
        """Whether the logits' derivative with respect to the product may be other than 1."""
        addition = self._addition()
        return any(step is not addition and not _keeps_value(step) for step in self.program.steps)

    def _addition(self) -> Step | None:
        """Returns the step that adds an operand to the product, if nothing else reads either of them."""
        for step in self.program.steps:
            ends = [self._uncast(value) for value in step.inputs] if step.name == "add" else []
            if self.program.inputs[0] in ends and all(value in self.program.inputs for value in ends):
                return step
        return None

    def _uncast(self, value: Value) -> Value | None:
        """Returns the value that this one is a cast of, or None if one on the way has a second reader."""
        makers, readers = self.program.makers(), self.program.readers()
        while readers[value] == 1 and value in makers and _keeps_value(makers[value]):
            value = makers[value].inputs[0]
        return value if readers[value] == 1 else None


def rebound(step: Step, arrays: Sequence[Any]) -> Any:
    """Applies an elementwise step to arrays whose shapes and shardings need not be those that it was traced for."""
    params = {**step.params, "sharding": None} if "sharding" in step.params else step.params
    return Step(step.primitive, params, step.inputs, step.outputs).bind(*vary_alike(*arrays))


def _keeps_value(step: Step) -> bool:
    """Returns whether the step at most rounds a float, and passes its derivative on."""
    is_cast = step.name == _CAST and jnp.issubdtype(step.outputs[0].aval.dtype, jnp.floating)
    return is_cast or step.name in ("copy", "name", "reduce_precision")


def _is_elementwise(step: Step, shape: tuple[int, ...]) -> bool:
    is_known = step.name in (*IDENTITIES, *_TYPE_CHANGES) or operations.refusal(step) is None
    return is_known and step.outputs[0].aval.shape == shape


def _operands(traced: Program, captured: Sequence[Any], values: Sequence[Value], rank: int) -> list[jax.Array]:
    """Computes the values with the product's rank, and without the broadcasts that repeat them."""
    makers = traced.makers()

    def compact(value: Value) -> jax.Array:
        step = makers.get(value)
        if step and step.name == "iota":
            axes = [step.params["dimension"]]
            array = lax.iota(value.aval.dtype, value.aval.shape[axes[0]])
        elif step and step.name == "broadcast_in_dim":
            axes, array = list(step.params["broadcast_dimensions"]), compact(step.inputs[0])
        else:
            (array,) = Program(traced.inputs[:-1], traced.returning([value]).steps, [value])(*captured)
            return jnp.asarray(array, value.aval.dtype)
        return jnp.expand_dims(array, [axis for axis in range(value.aval.ndim) if axis not in axes])

    return [jnp.expand_dims(compact(value), range(rank - value.aval.ndim)) for value in values]
