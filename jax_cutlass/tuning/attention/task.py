"""Defines the task through which the tuner times and checks one pass of attention."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp

from jax_cutlass.attention.passes import FIRST_OPERAND, Backward
from jax_cutlass.attention.planned import PassConfig, PlannedPass
from jax_cutlass.attention.primitives import reference
from jax_cutlass.attention.spec import Score
from jax_cutlass.ir import scopes
from jax_cutlass.runtime.compiler import Source
from jax_cutlass.tuning import inputs
from jax_cutlass.tuning.attention import lean, operands
from jax_cutlass.tuning.checking import gap

_XLA_SCORES = 2**28  # XLA would hold gigabytes for more scores than this, and is then no candidate.
# Weights and results are rounded. This is bfloat16's rounding, since float16's weights are subnormal in long rows.
_ROUNDING = 2**-8
_SEEDS = 64  # Each set of inputs has so many seeds to itself.


class AttentionTask:
    """The forward or the backward pass of one attention, as a `Tunable`."""

    def __init__(self, planned: PlannedPass) -> None:
        self._planned, self._work, self._types = planned, planned.work, planned.work.arrays(planned.inputs)
        self._is_backward, self._sets = isinstance(planned.work, Backward), itertools.count(1)
        self.key, self.tuned, self.may_use_xla = planned.key, planned.tuned, planned.may_use_xla
        scores = math.prod(self._types.extents(self._work.spec).values())
        widths = self._types.query.shape[-1] + self._types.value.shape[-1]
        self.flops, self.times_xla = (4.0 if self._is_backward else 2.0) * scores * widths, scores <= _XLA_SCORES
        self.arguments = list(planned.inputs)
        results = self._work.result_types(*(jax.core.ShapedArray(x.shape, x.dtype) for x in planned.inputs))
        self.results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results]
        self.roundings = [_ROUNDING] * len(results)
        if isinstance(self._work, Backward):  # An operand's gradient may be one long sum, whose terms largely cancel.
            self.roundings = [_ROUNDING * (1 if index < FIRST_OPERAND else 4) for index in self._work.moving]

    def settings(self) -> AbstractContextManager[Any]:
        return scopes.as_traced([*self.arguments, *self._work.spec.score.program.avals()])

    def shortlist(self, collective: bool = False) -> list[PassConfig]:
        return list(self._planned.offered)

    def neighbours(self, config: PassConfig) -> list[PassConfig]:
        return []

    def on_kernel(self, config: PassConfig) -> tuple[Callable[..., Any], Collection[Source]]:
        planned = self._planned.configured(config.name)
        return planned.launch, planned.sources()

    def in_xla(self, *arrays: jax.Array) -> Any:
        return reference(*arrays, work=self._work)

    def sample(self) -> list[jax.Array]:
        return self._drawn(next(self._sets) * _SEEDS, has_gaps=False)

    def probes(self) -> Iterator[list[jax.Array]]:
        """Yields random arguments. The first set's mask has gaps, which the second lacks in case they leave a NaN."""
        yield self._drawn(0, has_gaps=True)
        if self._permissive:
            yield self._drawn(0, has_gaps=False)

    def reference(self, *arrays: jax.Array) -> list[tuple[jax.Array, jax.Array]]:
        """Returns each result in float32, with each element's absolute slack.

        The slack allows for what a rounding of every score does, which is much where scores are large. It also allows
        for roundings at the size of the element's own row, since under a causal mask the first rows are the largest.
        """
        noise = max(float(_coarsest(self._work.spec.score).eps) / 2, 2**-20)
        both = jax.lax.map(functools.partial(lean.run, self._work, arrays), jnp.asarray([0, noise], jnp.float32))
        found = []
        for place, (exact, noisy) in enumerate(both):
            is_logarithm, change = not self._is_backward and place > 0, gap(exact, noisy)
            # A row with few keys may change little by chance, so it gets at least the usual change of all.
            usual = jnp.maximum(_of_rows(change), _of_rows(jnp.where(jnp.isfinite(change), change, 0).ravel()).sum())
            slack = 2 * change + 10 * usual + 2 * _ROUNDING * (1 if is_logarithm else _of_rows(exact))
            found.append((exact, jnp.where(jnp.isfinite(exact) & jnp.isfinite(slack), slack, jnp.inf)))
        if len(found) < len(self.results):  # The remainder is a rounding error, so only its size can be checked.
            out, slack = found[0]
            limit = 4 * _ROUNDING * (abs(out) + slack) + 2**-23
            found.append((out - out.astype(self.results[0].dtype), jnp.where(jnp.isfinite(limit), limit, jnp.inf)))
        return found

    @functools.cached_property
    def _permissive(self) -> dict[int, Any]:
        return operands.permissive(self._work.spec, self._types)

    @functools.cached_property
    def _forward(self) -> Callable[..., list[jax.Array]]:
        forward = self._planned.forward
        untuned = forward.configured(forward.offered[0].name)
        return jax.jit(lambda *arrays: untuned.launch(*arrays))

    def _drawn(self, seed: int, has_gaps: bool) -> list[jax.Array]:
        """Returns random arguments. A backward pass gets the statistics that the forward kernel finds for them.

        Its forward result stays random. With the true one, some gradients would be zero but for their rounding errors.
        """
        given = operands.drawn(self._work.spec, self._types, self._permissive, seed + FIRST_OPERAND, has_gaps)
        known = dict(enumerate(given, FIRST_OPERAND))
        if (lengths := self._types.lengths) is not None:  # The mask may keep any key, so all must be in use.
            known[len(self._work.array_labels) - 1] = jnp.full(lengths.shape, jnp.iinfo(jnp.int32).max, jnp.int32)
        arrays = [
            known[index] if index in known else inputs.normal(*x.shape, dtype=x.dtype, seed=seed + index)
            for index, x in enumerate(self.arguments)
        ]
        if self._is_backward:
            count = len(self._work.array_labels)
            arrays[count + 1 : count + 3] = self._forward(*arrays[:count])[1:3]
        return arrays


def _of_rows(array: jax.Array) -> jax.Array:
    """Returns the root mean square along the last axis, if there is one."""
    return jnp.sqrt(jnp.mean(array**2, -1, keepdims=True)) if array.ndim else abs(array)


def _coarsest(score: Score) -> Any:
    """Returns the `finfo` of the least precise float that the score function computes in."""
    program = score.program.undifferentiable()
    program = program.returning(program.outputs[:1])
    dtypes = [jnp.float32, score.program.inputs[0].aval.dtype, *(value.aval.dtype for value in program.makers())]
    return max((jnp.finfo(x) for x in dtypes if jnp.issubdtype(x, jnp.floating)), key=lambda x: float(x.eps))
