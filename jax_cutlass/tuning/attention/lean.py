"""Computes a pass of attention in float32, a few queries at a time, so that its memory is linear in the length."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutlass.attention import reference, scalars
from jax_cutlass.attention.passes import Backward, Pass
from jax_cutlass.attention.spec import QUERY, ROWS, Arrays, Attention, Results, Score
from jax_cutlass.plan import ceil_div

_HELD_SCORES = 2**26  # About so many scores are in memory at once.


def run(work: Pass, inputs: Sequence[jax.Array], noise: jax.Array) -> list[jax.Array]:
    """Returns the pass's results, without any remainder. Each score is off by a relative error of up to `noise`.

    Like the kernels, the backward pass takes the result of the forward one from its inputs, whatever that holds.
    """
    wide = [x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x for x in inputs]
    if not isinstance(work, Backward):
        return list(_attend(work.spec, work.arrays(wide), noise)[:3])

    def varied(*moving: jax.Array) -> tuple[jax.Array, jax.Array]:
        arrays = dict(enumerate(wide)) | dict(zip(work.moving, moving))
        out, _, log_sum, _ = _attend(work.spec, work.arrays([*arrays.values()]), noise)
        return out, log_sum

    (out, _), pull_back = jax.vjp(varied, *(wide[index] for index in work.moving))
    d_out, d_log_sum = wide[work.fixed], wide[-1] if work.has_d_log_sum else 0
    # The result enters the gradients only by this sum, which has the opposite effect to a cotangent of `log_sum`.
    given = work.results(wide)
    excess = (d_out * (out - given.out - given.remainder)).sum(-1).transpose([work.spec.out.index(x) for x in ROWS])
    return list(pull_back((d_out, d_log_sum + excess)))


def _attend(spec: Attention, arrays: Arrays, noise: jax.Array) -> Results:
    extents = arrays.extents(spec)
    queries = extents[QUERY]
    parts = min(queries, ceil_div(math.prod(extents.values()), _HELD_SCORES))
    # The last part is filled up with the last query.
    places = jnp.minimum(lax.iota(jnp.int32, parts * ceil_div(queries, parts)), queries - 1).reshape(parts, -1)
    of_part = replace(spec, score=_of_part(spec.score, arrays.operands))

    @jax.checkpoint
    def part(own: jax.Array) -> Results:
        query, *operands = (
            jnp.take(x, own, labels.index(QUERY), mode="clip") if QUERY in labels else x
            for x, labels in zip((arrays.query, *arrays.operands), (spec.query, *spec.score.operands))
        )
        with jax.default_matmul_precision("highest"):
            return reference.attend(of_part, arrays._replace(query=query, operands=(own, noise, *operands)))

    def joined(stacked: jax.Array, axis: int) -> jax.Array:
        moved = jnp.moveaxis(stacked, 0, axis)
        return lax.slice_in_dim(lax.collapse(moved, axis, axis + 2), 0, queries, axis=axis)

    return Results(*map(joined, lax.map(part, places), (labels.index(QUERY) for labels in (spec.out, ROWS, ROWS))))


def _of_part(score: Score, operands: Sequence[Any]) -> Score:
    """Returns the score function with two more operands in front, which are the query's true index and the noise."""
    dtypes = [value.aval.dtype for value in score.program.inputs]

    def function(product: Any, _: Any, key: Any, query: Any, noise: Any, *elements: Any) -> list[Any]:
        # An operand is spread over all scores before it is narrowed again, so that its gradient is summed in float32.
        zero = lax.stop_gradient(product) * 0
        own = (x if x.dtype == dtype else (x + zero).astype(dtype) for x, dtype in zip(elements, dtypes[3:]))
        value, *kept = scalars.evaluate(score.program, [product.astype(dtypes[0]), query, key, *own])
        scattered = jnp.sin(query.astype(jnp.float32) * 12.9898 + key.astype(jnp.float32) * 78.233 + 1)
        return [jnp.asarray(value).astype(jnp.float32) * (1 + noise * scattered), *kept]

    types = (jnp.float32, jnp.int32, jnp.int32, jnp.int32, jnp.float32, *(x.dtype for x in operands))
    program = scalars.traced(function, [jax.core.ShapedArray((), jnp.dtype(x)) for x in types])
    return replace(score, program=program, operands=((QUERY,), (), *score.operands))
