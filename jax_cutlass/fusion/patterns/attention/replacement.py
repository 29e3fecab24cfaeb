"""Computes a recognised attention's result by the operation of `attention/`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jax_cutlass.attention.primitives import attend
from jax_cutlass.attention.spec import BATCH, GROUP, HEAD, Arrays
from jax_cutlass.fusion.axis_factors import Factors, flat, leaves
from jax_cutlass.fusion.patterns.attention.factors import Placed
from jax_cutlass.fusion.patterns.attention.labels import arranged, order_within
from jax_cutlass.fusion.patterns.attention.match import Match
from jax_cutlass.fusion.patterns.graph import typed
from jax_cutlass.ir.program import Value
from jax_cutlass.plan.layout import Labels
from jax_cutlass.primitives.product import vary_alike


def inputs_of(match: Match) -> list[Value]:
    """Returns the values that the replacement reads, other than constants."""
    return list(dict.fromkeys(array.value for array in match.arrays if array.value.constant is None))


def arrays_of(match: Match, inputs: Sequence[jax.Array]) -> Arrays:
    """Returns the operation's arrays, with the axes that its spec gives them."""
    spec, known = match.spec, dict(zip(inputs_of(match), inputs, strict=True))

    def read(placed: Placed, labels: Labels, *width: Factors) -> jax.Array:
        array = jnp.asarray(known.get(placed.value, placed.value.constant), placed.value.aval.dtype)
        return arranged(array, placed.axes, match.labelling.axes(labels, *width))

    query = _constrained(read(match.query, spec.query, match.depth), match)
    key, value = read(match.key, spec.key, match.depth), read(match.value, spec.value, match.width)
    sinks = [read(match.sinks, (BATCH, HEAD, GROUP)).astype(jnp.float32)] if match.sinks else []
    query, key, value, *others = vary_alike(query, key, value, *map(read, match.operands, spec.score.operands), *sinks)
    return Arrays(query, key, value, tuple(others[: len(match.operands)]), others[-1] if sinks else None)


def result(match: Match, arrays: Arrays) -> jax.Array:
    """Returns the attention's result, with the type that the program has for it."""
    out, own, axes = attend(match.spec, arrays).out, match.labelling.axes(match.spec.out, match.width), match.out.axes
    if order := order_within(axes, flat(own)):  # The next product can take in a transpose that comes last.
        lying = [axes[axis] for axis in order]
        out, own = arranged(out, own, lying), lying
    return typed(arranged(out, own, axes), match.out.value.aval)


def _constrained(query: jax.Array, match: Match) -> jax.Array:
    """Returns the query with the shardings that the program asks of the scores' rows."""
    for axes, sharding in match.constraints:
        entries: dict[Factors, Any] = {leaves(axis)[:1]: entry for axis, entry in zip(axes, sharding.spec) if axis}
        starts = (leaves(axis)[:1] for axis in match.labelling.axes(match.spec.query, ()))
        spec = PartitionSpec(*(entries.get(start, PartitionSpec.UNCONSTRAINED) for start in starts))
        query = lax.with_sharding_constraint(query, sharding.update(spec=spec))
    return query
