"""Attention with `jax.nn`'s signature, and with any function of its scores."""

import functools
from collections.abc import Callable
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_cutlass.api import arguments, attention_arguments
from jax_cutlass.api.attention_arguments import Scoring
from jax_cutlass.attention import heads, placing
from jax_cutlass.attention.hoisting import INDICES, Labelled, labelled, score_of
from jax_cutlass.attention.primitives import attend
from jax_cutlass.attention.spec import BATCH, GROUP, HEAD, KEY, QUERY, Arrays, Attention, Standard
from jax_cutlass.fusion import lower  # noqa: F401  (lowering has rules)
from jax_cutlass.primitives.product import vary_alike

Implementation = Literal["auto", "cutlass", "xla", "cudnn"] | None
ScoreMod = Callable[[jax.Array, jax.Array, jax.Array, jax.Array, jax.Array], ArrayLike]
MaskMod = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], ArrayLike]

_QUERIES, _KEYS = (BATCH, QUERY, HEAD, GROUP), (BATCH, KEY, HEAD)
_FILL = float(np.float32(-0.7 * float(np.finfo(np.float32).max)))  # This is the score that `jax.nn` masks with.


@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    sinks: ArrayLike | None = None,
    implementation: Implementation = "auto",
    return_residual: Literal[False] = False,
) -> jax.Array: ...


@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    sinks: ArrayLike | None = None,
    implementation: Implementation = "auto",
    return_residual: Literal[True],
) -> tuple[jax.Array, jax.Array]: ...


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    sinks: ArrayLike | None = None,
    implementation: Implementation = "auto",
    return_residual: bool = False,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Returns `softmax(score_mod(scale * query @ key.T + bias)) @ value` for each head, as `jax.nn`'s function does.

    Kernels write no scores to memory, and skip the blocks that are wholly masked.

    >>> x = jnp.ones((1, 4, 2, 8), jnp.bfloat16)
    >>> soft_cap = lambda score, batch, head, query, key: 30 * jnp.tanh(score / 30)
    >>> dot_product_attention(x, x, x, is_causal=True, score_mod=soft_cap).shape
    (1, 4, 2, 8)

    Args:
      query: Has the shape (batch, queries, heads, width). The batch may be left out of all three arrays.
      key: Has the shape (batch, keys, key heads, width). The count of key heads divides that of the heads.
      value: Has the key's shape, but may have another width.
      bias: Is added to the scores, and broadcasts to (batch, heads, queries, keys).
      mask: Bools that broadcast as `bias` does, and are true where a query attends to a key.
      scale: A number or an array of rank 0. By default it is the inverse square root of the width.
      is_causal: Whether query `i` attends only to the keys up to `i`.
      query_seq_lengths: An integer for each sequence. Later queries give zeros.
      key_value_seq_lengths: An integer for each sequence. Later keys are masked, and they and their values may be NaN.
      local_window_size: How many keys before and after its own place a query attends to, as a pair or as one number.
      score_mod: A function of scalars, `(score, batch, head, query, key)`, which returns the new score. It gets the
        float32 score after the scale and the bias, and int32 indices. `head` counts the query's heads. It may close
        over arrays, which get gradients.
      mask_mod: A function of those four indices, which returns whether the query attends to the key.
      sinks: A logit for each of the query's heads, which joins each softmax and has no value.
      implementation: "auto" or None picks the fastest way. "cutlass" runs kernels or raises, "xla" runs plain JAX, and
        "cudnn" is `jax.nn`'s own.
      return_residual: Whether to return each row's log-sum-exp too, with the shape (batch, queries, heads), the
        query's dtype and no gradient.
    """
    arguments.choice("implementation", implementation, ("auto", "cutlass", "xla", "cudnn", None))
    arguments.choice("return_residual", return_residual, (False, True))
    arrays, added = attention_arguments.queries_keys_and_values(query, key, value)
    scoring = Scoring.checked(
        *arrays[:2],
        bias=bias,
        mask=mask,
        scale=scale,
        is_causal=is_causal,
        query_seq_lengths=query_seq_lengths,
        key_value_seq_lengths=key_value_seq_lengths,
        local_window_size=local_window_size,
        score_mod=score_mod,
        mask_mod=mask_mod,
        sinks=sinks,
    )
    if implementation == "cudnn":
        results = _by_cudnn(*arrays, scoring, return_residual)
    else:
        choice = arguments.kernel_choice(implementation or "auto", None)
        results = _attention(*arrays, scoring, choice.implementation, return_residual)
    out, *residual = (lax.squeeze(x, range(added)) for x in results)
    return (out, *residual) if return_residual else out  # type: ignore[return-value]


def _by_cudnn(query: jax.Array, key: jax.Array, value: jax.Array, scoring: Scoring, residual: bool) -> list[jax.Array]:
    options = scoring._asdict()
    lacking = [name for name in ("score_mod", "mask_mod", "sinks") if options.pop(name) is not None]
    lacking += ["a scale that is an array"] if isinstance(scoring.scale, jax.Array) else []
    lacking += ["values of another width"] if value.shape != key.shape else []
    if lacking:
        raise ValueError(f'implementation="cudnn" is not allowed with {lacking[0]}: use "auto", "cutlass" or "xla"')
    attention: Any = jax.nn.dot_product_attention
    return jax.tree.leaves(attention(query, key, value, **options, implementation="cudnn", return_residual=residual))


def _attention(
    query: jax.Array, key: jax.Array, value: jax.Array, scoring: Scoring, implementation: str, residual: bool
) -> list[jax.Array]:
    """Returns the result, and the residual if it is asked for. The arrays have four axes."""
    key_heads, given = key.shape[2], _given(scoring, key.shape[2])
    grouped, *_ = vary_alike(heads.split(query, 2, key_heads), key, value, *(x.array for x in given.values()))
    sinks, lengths = None if scoring.sinks is None else _sinks(scoring.sinks, grouped), scoring.key_value_seq_lengths

    def function(product: jax.Array, *inputs: jax.Array) -> list[Any]:
        return _score(scoring, product, *inputs[: len(INDICES)], **dict(zip(given, inputs[len(INDICES) :])))

    extents = dict(zip(_QUERIES, grouped.shape)) | {KEY: key.shape[1]}
    score, operands = score_of(function, grouped, extents, list(given.values()), _FILL if scoring.has_mask else None)
    standard = Standard(scoring.scale, scoring.is_causal) if scoring.is_standard and not residual else None
    spec = Attention(_QUERIES, _KEYS, _KEYS, _QUERIES, score, implementation, standard, has_lengths=lengths is not None)
    out, maximum, log_sum, _ = attend(spec, Arrays(grouped, key, value, operands, sinks, lengths))
    results = [heads.merged(out, 2)]
    if residual:
        results.append(jnp.swapaxes(heads.merged(lax.stop_gradient(maximum + log_sum), 1), 1, 2))
    if mesh := placing.explicit_mesh([query]):
        names = jax.typeof(query).sharding.spec[:3]
        results = [placing.resharded(x, mesh, jax.P(*names, *[None] * (x.ndim - 3))) for x in results]
    if scoring.query_seq_lengths is not None:
        is_used = _within(scoring.query_seq_lengths, query)
        masked = _FILL if scoring.sinks is None else jnp.maximum(lax.stop_gradient(scoring.sinks)[None, None], _FILL)
        results = [jnp.where(is_used, results[0], 0), *(jnp.where(is_used[..., 0], x, masked) for x in results[1:])]
    return [x.astype(query.dtype) for x in results]


def _within(lengths: jax.Array, array: jax.Array) -> jax.Array:
    """Returns which places of the array's sequences are in use."""
    return lax.iota(jnp.int32, array.shape[1])[None, :, None, None] < lengths[:, None, None, None]


def _sinks(sinks: jax.Array, query: jax.Array) -> jax.Array:
    batch, _, key_heads, *_ = query.shape
    return lax.broadcast(heads.split(sinks, 0, key_heads), [batch])


def _given(scoring: Scoring, key_heads: int) -> dict[str, Labelled]:
    """Returns the arguments of which the score function reads an element, without their broadcast axes."""
    found = {}
    for name in ("bias", "mask", "query_seq_lengths", "key_value_seq_lengths"):
        if (array := getattr(scoring, name)) is not None:
            ones = [axis for axis, extent in enumerate(array.shape) if extent == 1]
            axes = [INDICES[axis] for axis in range(array.ndim) if axis not in ones]
            found[name] = labelled(lax.squeeze(array, ones), axes, key_heads)
    return found


def _score(
    scoring: Scoring, product: jax.Array, batch: Any, head: Any, query: Any, key: Any, **elements: jax.Array
) -> list[Any]:
    """Returns one score, and with any mask whether it is kept."""
    score = product * jnp.asarray(scoring.scale, product.dtype)
    if "bias" in elements:
        score += elements["bias"].astype(score.dtype)
    if scoring.score_mod:
        score = attention_arguments.new_score(scoring.score_mod(score, batch, head, query, key))
    tests = [elements["mask"]] if "mask" in elements else []
    if scoring.is_causal:
        tests.append(query >= key)
    if scoring.local_window_size:
        before, after = scoring.local_window_size
        tests += [query - key <= before, key - query <= after]
    if "key_value_seq_lengths" in elements:
        tests.append(key < elements["key_value_seq_lengths"])
    if scoring.mask_mod:
        tests.append(attention_arguments.is_kept(scoring.mask_mod(batch, head, query, key)))
    kept = [functools.reduce(jnp.logical_and, tests)] if tests else []
    if "query_seq_lengths" in elements:
        # An unused row, whose result is replaced, attends to the first key. A wholly masked one would skip no block.
        is_used = query < elements["query_seq_lengths"]
        return [jnp.where(is_used, score, 0), jnp.where(is_used, kept[0] if kept else True, key == 0)]
    return [score, *kept]
