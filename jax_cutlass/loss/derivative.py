"""Computes a head's losses, with a derivative that takes two more products and no other pass over the logits.

The derivative of a token's loss by its row of the product is a scale times its row of one matrix. The forward kernel
stores that matrix, but for one entry in each row. The scale commutes with both gradient products, so they read the
matrix as it is. The rule is linear in the tangents, and JAX transposes it.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jax_cutlass.loss import reference
from jax_cutlass.loss.forward import STORED_SCALE, Logits, Statistics, Sums, all_columns, forward, sample
from jax_cutlass.loss.head import Arrays, Head, Losses, is_label
from jax_cutlass.plan.layout import TMA_ALIGNMENT
from jax_cutlass.primitives.region import region

# The label's entry is written relative to the other logits' weight, so that is at least this share of the label's.
_LEAST_WEIGHT = 2.0**-24


class _Weights(NamedTuple):
    """The derivatives of each token's loss: by the log-sum-exp of its other logits, and by its label's logit."""

    others: jax.Array
    label: jax.Array
    is_empty: jax.Array  # All of the token's logits are -inf. Its loss is then not finite, and has no derivative.


class _Rows(NamedTuple):
    """The derivative of each token's loss by its row of the product, which is `scale` times its row of `matrix`."""

    matrix: jax.Array
    scale: jax.Array
    surplus: jax.Array | None = None  # What rounding has added to the sum of that row, as far as it is known.


def why_recomputed(head: Head, dtype: Any) -> str | None:
    """Returns why the derivative needs the head's product a second time, or None if it does not."""
    if dtype == np.float16:
        return "float16 lacks the range for exponentials that are not yet divided by their sum"
    if head.options.label_smoothing and head.logit_map.has_slope:
        return "label smoothing of mapped logits has a derivative that needs the whole row's sum first"
    return None


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def losses(head: Head, arrays: Arrays) -> Losses:
    """Returns the head's losses. A label beyond the vocabulary picks nothing."""
    return _losses(head, arrays.labels, *forward(head, arrays, stores=False))[0]


def _losses(head: Head, labels: jax.Array, sums: Sums, statistics: Statistics) -> tuple[Losses, _Weights]:
    options, picked, has_label = head.options, statistics.picked, labels < head.vocabulary
    margin = sums.shift - picked + jnp.log(sums.rest)  # With no label, this is the whole log-sum-exp.
    loss = jnp.where(has_label, jax.nn.softplus(margin), options.unlabelled_weight * margin)
    others = jnp.where(has_label, jax.nn.sigmoid(margin), options.unlabelled_weight)
    label = options.label_smoothing - others
    log_sum = jnp.logaddexp(sums.shift + jnp.log(sums.rest), jnp.where(has_label, picked, -np.inf))
    if options.z_loss:
        loss, pull = loss + options.z_loss * jnp.square(log_sum), 2 * options.z_loss * log_sum
        others, label = others + pull * others, label + pull * (1 - others)
    if statistics.total is not None:
        loss += options.label_smoothing * (picked - statistics.total / head.vocabulary)
    results = Losses(loss, statistics.argmax, *((picked, log_sum) if options.separate else ()))
    is_empty = log_sum == -np.inf
    return results, _Weights(jnp.where(is_empty, 0, others), jnp.where(has_label & ~is_empty, label, 0), is_empty)


def _jvp(head: Head, primals: tuple[Arrays], tangents: tuple[Arrays]) -> tuple[Losses, Losses]:
    (arrays,), (changes,) = primals, tangents
    bias = head.logit_map.bias(arrays.operands)
    if any(_moves(each) for index, each in enumerate(changes.operands) if index != bias):
        return _reference_jvp(head, arrays, changes)
    recomputes = why_recomputed(head, arrays.w.dtype) is not None
    sums, statistics = forward(head, arrays, stores=not recomputes)
    results, weights = _losses(head, arrays.labels, sums, statistics)
    # Each of the separate terms has a cotangent of its own, so the matrix then holds only what they share.
    ones = jnp.ones_like(sums.rest)
    held = weights._replace(others=ones, label=0 * ones) if head.options.separate else weights
    if recomputes:
        rows = _Rows(_recomputed(head, arrays, sums, held), ones)
    else:
        rows = _completed(arrays.labels, sums, held, statistics.picked_slope)

    x, w, smooths = arrays.x.astype(jnp.float32), arrays.w, head.options.label_smoothing and not recomputes
    # The derivative by `x` stays wide if terms that may cancel are added to it, or a small cotangent could underflow.
    kept = jnp.float32 if smooths or head.options.separate or w.dtype == np.float16 else w.dtype
    change = picked = jnp.zeros_like(ones)
    bias_change = None if bias is None or not _moves(changes.operands[bias]) else changes.operands[bias]
    for along, table, is_known in _terms(head, x, w, changes, bias_change):
        if is_known:
            change += (along * _by_x(head, arrays, rows, kept).astype(jnp.float32)).sum(-1)
        else:
            change += (along * head.weighted_sum(rows.matrix, table)).sum(-1) * rows.scale
        if smooths:
            change -= head.options.label_smoothing * (along * _mean_vector(head, table, x.ndim)).sum(-1)
        if head.options.separate:
            picked += (along * _vectors(head, table, arrays.labels)).sum(-1)
    picked = picked if statistics.picked_slope is None else picked * statistics.picked_slope
    # In JAX, the `where` that masks a whole row also drops its cotangent, which may be NaN.
    change, picked = (jnp.where(weights.is_empty, 0, each) for each in (change, picked))
    unmoved: Any = None if results.argmax is None else np.zeros(results.argmax.shape, jax.dtypes.float0)
    if not head.options.separate:
        return results, Losses(change, unmoved)
    loss = weights.others * change + weights.label * picked
    return results, Losses(loss, unmoved, picked, weights.others * change + (1 - weights.others) * picked)


losses.defjvp(_jvp, symbolic_zeros=True)


def _moves(tangent: Any) -> bool:
    return not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0


def _terms(
    head: Head, x: jax.Array, w: jax.Array, changes: Arrays, bias_change: jax.Array | None
) -> list[tuple[jax.Array, jax.Array, bool]]:
    """Returns the pairs of operands whose products add up to the product's tangent, and whether each has `w` itself."""
    terms = [(changes.x.astype(jnp.float32), w, True)] if _moves(changes.x) else []
    parts = [(x, changes.w)] if _moves(changes.w) else []
    width_axis = 1 - head.vocabulary_axis
    if bias_change is not None:  # The bias is the weight of one more feature, which is 1. Padding keeps lines aligned.
        padding = [(0, 0), (0, 0)]
        padding[width_axis] = (0, TMA_ALIGNMENT // w.dtype.itemsize - 1)
        weight = jnp.pad(jnp.expand_dims(bias_change.reshape(-1), width_axis).astype(w.dtype), padding)
        parts.append((jnp.ones_like(x, shape=(*x.shape[:-1], weight.shape[width_axis])), weight))
    if parts:
        features, weights = zip(*parts)
        terms.append((jnp.concatenate(features, -1), jnp.concatenate(weights, width_axis), False))
    return terms


def _by_x(head: Head, arrays: Arrays, rows: _Rows, dtype: Any) -> jax.Array:
    """Returns the derivative of each token's loss by its features.

    What the vocabulary's vectors have in common cancels in it, but for a row's surplus. So that is taken out again.
    """
    sampled = lax.stop_gradient(sample(head, arrays, all_columns(head, arrays))[0].w).astype(jnp.float32)
    mean, mean_square = (_mean_vector(head, each, arrays.x.ndim) for each in (sampled, jnp.square(sampled)))
    # A mean within one deviation of 0 may come from a few large vectors, whose words need not be likely.
    common = jnp.where(2 * jnp.square(mean) > mean_square, mean, 0)

    def epilogue() -> jax.Array:
        sums = head.weighted_sum(rows.matrix, arrays.w) * rows.scale[..., None]
        return (sums if rows.surplus is None else sums - rows.surplus[..., None] * common).astype(dtype)

    return region(epilogue, [])


def _mean_vector(head: Head, table: jax.Array, rank: int) -> jax.Array:
    """Returns the mean of the table's vectors, with this rank. Any padding holds zeros, and does not count."""
    count = min(head.vocabulary, table.shape[head.vocabulary_axis])
    return jnp.expand_dims(table.sum(head.vocabulary_axis, jnp.float32) / count, range(rank - 1))


def _vectors(head: Head, table: jax.Array, labels: jax.Array) -> jax.Array:
    """Returns each label's vector. It is gathered in float32, since the transpose adds up those of equal labels."""
    by_label = jnp.moveaxis(table.astype(jnp.float32), head.vocabulary_axis, 0)
    found = by_label.at[jnp.minimum(labels, head.vocabulary - 1)].get(mode="promise_in_bounds")
    return jnp.where(labels[..., None] < head.vocabulary, found, 0)


@jax.custom_jvp
def _completed(labels: jax.Array, sums: Sums, weights: _Weights, slope: jax.Array | None) -> _Rows:
    """Returns the stored matrix with each label's entry written into it."""
    assert sums.stored is not None
    rest = jnp.where(sums.rest == 0, 1, sums.rest) * STORED_SCALE
    label = weights.label if slope is None else weights.label * slope
    least = jnp.maximum(_LEAST_WEIGHT * jnp.abs(label), np.finfo(np.float32).tiny / _LEAST_WEIGHT)
    others = jnp.where(jnp.abs(weights.others) < least, least, weights.others)
    entry = _ratio(label, others) * rest
    # The label's entry is the largest of its row, so the scale makes up for its rounding.
    rounded = lax.reduce_precision(entry, *(getattr(jnp.finfo(sums.stored.dtype), x) for x in ("nexp", "nmant")))
    excess = jnp.where(rounded == 0, 1, entry) / jnp.where(rounded == 0, 1, rounded)
    # A token with no label adds 0 to its last column, since `checkify` would report an index beyond that.
    places = *jnp.indices(labels.shape, jnp.int32, sparse=True), jnp.minimum(labels, sums.stored.shape[-1] - 1)
    matrix = sums.stored.at[places].add(entry.astype(sums.stored.dtype), unique_indices=True, mode="promise_in_bounds")
    growth = excess if sums.stored_sum is None else excess * jnp.where(sums.rest == 0, 1, sums.stored_sum / rest)
    return _Rows(matrix, _ratio(others, rest) * excess, others * (growth - 1) if slope is None else None)


@_completed.defjvp
def _completed_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[_Rows, _Rows]:
    """Puts all of a second derivative into the matrix, and holds the scale still.

    Otherwise the changes of the scale and of the label's entry would have to cancel, after the latter is rounded.
    """
    rows = _completed(*primals)
    scale = jnp.where(rows.scale == 0, 1, rows.scale)

    def matrix(labels: jax.Array, sums: Sums, weights: _Weights, slope: jax.Array | None) -> jax.Array:
        assert sums.stored is not None
        rest = jnp.where(sums.rest == 0, 1, sums.rest) * STORED_SCALE
        others = _ratio(_ratio(weights.others, rest), scale)
        label = _ratio(weights.label if slope is None else weights.label * slope, scale)
        hit = is_label(labels, jnp.arange(sums.stored.shape[-1], dtype=jnp.int32))
        wide = jnp.where(hit, label[..., None], sums.stored.astype(jnp.float32) * others[..., None])
        return wide.astype(sums.stored.dtype)

    return rows, jax.tree.map(jnp.zeros_like, rows)._replace(matrix=jax.jvp(matrix, primals, tangents)[1])


@jax.custom_jvp
def _ratio(x: jax.Array, y: jax.Array) -> jax.Array:
    """Returns `x / y`. Its derivative does not square `y`, which could leave float32's range."""
    return x / y


_ratio.defjvps(lambda change, _, x, y: change / y, lambda change, ratio, x, y: -ratio * (change / y))


def _recomputed(head: Head, arrays: Arrays, sums: Sums, weights: _Weights) -> jax.Array:
    """Returns the derivative of each token's loss by its row of the product, from the product's epilogue."""
    scale = _ratio(weights.others, jnp.where(sums.rest == 0, 1, sums.rest))[..., None]
    columns, uniform = all_columns(head, arrays), head.options.label_smoothing / head.vocabulary

    def epilogue() -> jax.Array:
        logits = Logits(head, arrays, columns)
        by_logit = jnp.where(logits.hit, weights.label[..., None], logits.exponentials(sums.shift) * scale)
        return logits.sloped(logits.unpadded(by_logit - uniform, 0)).astype(arrays.w.dtype)

    return region(epilogue, [])


@jax.named_scope("written_logits")
def _reference_jvp(head: Head, arrays: Arrays, changes: Arrays) -> tuple[Losses, Losses]:
    """Differentiates the reference, which also knows the derivatives by the logit map's other operands."""
    leaves, tree = jax.tree.flatten(arrays)
    moving = {index: each for index, each in enumerate(jax.tree.leaves(changes)) if _moves(each)}

    def function(varied: dict[int, jax.Array]) -> Losses:
        return reference.losses(head, jax.tree.unflatten(tree, [varied.get(i, x) for i, x in enumerate(leaves)]))

    return jax.jvp(function, ({index: leaves[index] for index in moving},), (moving,))
