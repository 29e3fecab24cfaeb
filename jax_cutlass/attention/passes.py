"""Describes the work of each of attention's primitives, as a function of a flat list of arrays with labelled axes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jax_cutlass.attention import reference
from jax_cutlass.attention.spec import BATCH, GROUP, HEAD, ROWS, Arrays, Attention, Results
from jax_cutlass.plan.layout import Labels

FIRST_OPERAND = 3  # The query, the key and the value come before the score function's operands.
HEADS = (BATCH, HEAD, GROUP)  # Attention is independent along these labels, which are those of the sinks.


def flattened(arrays: Arrays) -> list[Any]:
    return [*arrays[:FIRST_OPERAND], *arrays.operands, *(x for x in (arrays.sinks, arrays.lengths) if x is not None)]


@dataclass(frozen=True)
class Pass:
    """The parameter of a primitive. Its inputs start with attention's own arrays, flattened."""

    spec: Attention
    has_sinks: bool
    name: ClassVar[str]

    @property
    def array_labels(self) -> list[Labels]:
        """The labels of attention's own arrays. Any further axes, such as a width, follow the labelled ones."""
        spec = self.spec
        sinks, lengths = HEADS if self.has_sinks else None, (BATCH,) if spec.has_lengths else None
        return flattened(Arrays(spec.query, spec.key, spec.value, spec.score.operands, sinks, lengths))

    @property
    def input_labels(self) -> list[Labels]:
        raise NotImplementedError

    @property
    def result_labels(self) -> list[Labels]:
        raise NotImplementedError

    def result_types(self, *avals: Any) -> list[Any]:
        raise NotImplementedError

    def reference(self, *inputs: Any) -> list[jax.Array]:
        """Computes the results in plain JAX. It reads none of the forward pass's, so its derivatives are whole."""
        raise NotImplementedError

    def arrays(self, inputs: Sequence[Any]) -> Arrays:
        """Returns attention's own arrays, from the inputs."""
        end = FIRST_OPERAND + len(self.spec.score.operands)
        query, key, value, *operands = inputs[:end]
        sinks = inputs[end] if self.has_sinks else None
        lengths = inputs[end + self.has_sinks] if self.spec.has_lengths else None
        return Arrays(query, key, value, tuple(operands), sinks, lengths)

    def with_operands(self, labels: Sequence[Labels]) -> Self:
        """Returns the same pass for operands that have these labels."""
        return replace(self, spec=replace(self.spec, score=replace(self.spec.score, operands=tuple(labels))))


@dataclass(frozen=True)
class Forward(Pass):
    """Computes `Results`, of which only a derivative needs the remainder."""

    has_remainder: bool = False
    name: ClassVar[str] = "attention"

    @property
    def input_labels(self) -> list[Labels]:
        return self.array_labels

    @property
    def result_labels(self) -> list[Labels]:
        return [self.spec.out, ROWS, ROWS, *([self.spec.out] if self.has_remainder else [])]

    def result_types(self, *avals: Any) -> list[Any]:
        query, _, value = avals[:FIRST_OPERAND]

        def typed(labels: Labels, widths: tuple[int, ...], dtype: Any) -> Any:
            axes = [self.spec.query.index(label) for label in labels]
            spec = PartitionSpec(*(query.sharding.spec[axis] for axis in axes), *(None for _ in widths))
            shape = (*(query.shape[axis] for axis in axes), *widths)
            return query.update(shape=shape, dtype=dtype, weak_type=False, sharding=query.sharding.update(spec=spec))

        statistic = typed(ROWS, (), jnp.dtype(jnp.float32))
        out = typed(self.spec.out, value.shape[-1:], value.dtype)
        return [out, statistic, statistic, *([out] if self.has_remainder else [])]

    def reference(self, *inputs: Any) -> list[jax.Array]:
        return self.listed(reference.attend(self.spec, self.arrays(inputs)))

    def listed(self, results: Results) -> list[jax.Array]:
        """Returns the primitive's results. Only our kernels read the remainder, so other paths give zeros."""
        remainder = jnp.zeros_like(results.out) if results.remainder is None else results.remainder
        return [*results[:3], *([remainder] if self.has_remainder else [])]


@dataclass(frozen=True)
class Derivative(Pass):
    """A linear function, whose inputs are attention's arrays, its `Results`, and then those in which it is linear."""

    moving: tuple[int, ...]  # These are the indices of the arrays that have a tangent or a gradient.

    @property
    def fixed(self) -> int:
        """The count of inputs before the linear ones."""
        return len(self.array_labels) + len(Results._fields)

    def results(self, inputs: Sequence[Any]) -> Results:
        return Results(*inputs[len(self.array_labels) : self.fixed])

    def _differentiable(self, inputs: Sequence[Any]) -> tuple[Any, list[Any]]:
        """Returns the result and `log_sum` as a function of the moving arrays, and those arrays."""

        def function(*varied: Any) -> list[jax.Array]:
            given = dict(enumerate(inputs)) | dict(zip(self.moving, varied))
            out, _, log_sum, _ = reference.attend(self.spec, self.arrays([*given.values()]))
            return [out, log_sum]

        return function, [inputs[index] for index in self.moving]


@dataclass(frozen=True)
class Tangent(Derivative):
    """Computes the tangents of the result and of `log_sum`, from those of the moving arrays."""

    name: ClassVar[str] = "tangent of attention"

    @property
    def input_labels(self) -> list[Labels]:
        own = self.array_labels
        return [*own, self.spec.out, ROWS, ROWS, self.spec.out, *(own[index] for index in self.moving)]

    @property
    def result_labels(self) -> list[Labels]:
        return [self.spec.out, ROWS]

    def result_types(self, *avals: Any) -> list[Any]:
        out, _, log_sum, _ = self.results(avals)
        return [out, log_sum]

    def reference(self, *inputs: Any) -> list[jax.Array]:
        return list(jax.jvp(*self._differentiable(inputs), list(inputs[self.fixed :]))[1])


@dataclass(frozen=True)
class Backward(Derivative):
    """Computes the gradients of the moving arrays, from the cotangent of the result and any of `log_sum`."""

    has_d_log_sum: bool
    name: ClassVar[str] = "gradient of attention"

    @property
    def input_labels(self) -> list[Labels]:
        out = self.spec.out
        return [*self.array_labels, out, ROWS, ROWS, out, out, *([ROWS] if self.has_d_log_sum else [])]

    @property
    def result_labels(self) -> list[Labels]:
        return [self.array_labels[index] for index in self.moving]

    def result_types(self, *avals: Any) -> list[Any]:
        return [avals[index].update(weak_type=False) for index in self.moving]

    def reference(self, *inputs: Any) -> list[jax.Array]:
        function, varied = self._differentiable(inputs)
        cotangents = list(inputs[self.fixed :])
        return list(jax.vjp(lambda *arrays: function(*arrays)[: len(cotangents)], *varied)[1](cotangents))
