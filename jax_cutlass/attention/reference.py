"""Computes attention in plain JAX, with every score in memory."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutlass.attention import scalars
from jax_cutlass.attention.spec import BATCH, KEY, QUERY, SCORES, Arrays, Attention, Results
from jax_cutlass.plan.layout import Labels

_WIDTH = len(SCORES)


def mapped(function: Callable[..., Any], labels: Sequence[Labels], arrays: Sequence[Any]) -> tuple[Any, Labels]:
    """Applies a function of scalars to arrays with these labels. Returns its results, and the labels that they have."""
    present = tuple(label for label in SCORES if any(label in own for own in labels))
    for label in reversed(present):
        function = jax.vmap(function, tuple(0 if label in own else None for own in labels))
    ordered = (
        jnp.transpose(x, [*map(own.index, sorted(own)), *range(len(own), jnp.ndim(x))])
        for x, own in zip(arrays, labels)
    )
    return function(*ordered), present


def score_inputs(spec: Attention, arrays: Arrays) -> tuple[list[Labels], list[Any]]:
    """Returns the labels and the arrays of the score function's inputs, other than the product."""
    extents = arrays.extents(spec)
    indices = [lax.iota(jnp.int32, extents[label]) for label in (QUERY, KEY)]
    return [(QUERY,), (KEY,), *spec.score.operands], [*indices, *arrays.operands]


def scores(spec: Attention, arrays: Arrays) -> jax.Array:
    """Returns the float32 scores, with the axes of `SCORES`."""
    program, fill = spec.score.program, spec.score.fill

    def one(product: jax.Array, *inputs: jax.Array) -> jax.Array:
        score, *kept = scalars.evaluate(program, [product.astype(program.inputs[0].aval.dtype), *inputs])
        score = jnp.asarray(score).astype(jnp.float32)
        return score if fill is None else jnp.where(kept[0], score, fill)

    operands: Any = arrays.query, [*spec.query, _WIDTH], arrays.key, [*spec.key, _WIDTH], list(SCORES)
    labels, inputs = score_inputs(spec, arrays)
    # As in `jax.nn`, the algorithm has the gradient's products round their float32 cotangent. The CPU lacks float16's.
    precision = lax.DotAlgorithmPreset.BF16_BF16_F32 if arrays.query.dtype == jnp.bfloat16 else None
    dtype = jnp.float64 if arrays.query.dtype == jnp.float64 else jnp.float32
    products = jnp.einsum(*operands, precision=precision, preferred_element_type=dtype)
    return mapped(one, [SCORES, *labels], [products, *inputs])[0]  # type: ignore[no-any-return]


def cleared(spec: Attention, arrays: Arrays) -> Arrays:
    """Returns the arrays with zeros for the keys past any lengths, and for the values there that are not finite.

    A row that is wholly masked gives the mean of all values, so the finite ones must stay.
    """
    if arrays.lengths is None:
        return arrays

    def is_used(labels: Labels) -> jax.Array:
        def along(label: int, vector: jax.Array) -> jax.Array:
            return lax.expand_dims(vector, [axis for axis, own in enumerate((*labels, _WIDTH)) if own != label])

        return along(KEY, lax.iota(jnp.int32, arrays.extents(spec)[KEY])) < along(BATCH, arrays.lengths)

    value = jnp.where(is_used(spec.value) | jnp.isfinite(arrays.value), arrays.value, 0)
    return arrays._replace(key=jnp.where(is_used(spec.key), arrays.key, 0), value=value)


def attend(spec: Attention, arrays: Arrays) -> Results:
    """Returns the results of attention. JAX can differentiate this to any order."""
    arrays = cleared(spec, arrays)
    each = scores(spec, arrays)
    sinks = () if arrays.sinks is None else (arrays.sinks[..., None],)
    largest = each.max(-1, initial=-jnp.inf)
    maximum = lax.stop_gradient(jnp.maximum(largest, *sinks) if sinks else largest)
    weights = jnp.exp(each - maximum[..., None])
    total = sum((jnp.exp(x - maximum) for x in sinks), weights.sum(-1))
    weights = (weights / total[..., None]).astype(arrays.value.dtype)
    operands: Any = weights, list(SCORES), arrays.value, [*spec.value, _WIDTH], [*spec.out, _WIDTH]
    return Results(jnp.einsum(*operands), maximum, jnp.log(total))
