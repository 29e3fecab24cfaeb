"""Checks the arguments of `dot_product_attention`."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutlass.api import arguments

_FARTHEST = 2**31 - 1  # No two indices are further apart.


def queries_keys_and_values(query: Any, key: Any, value: Any) -> tuple[tuple[jax.Array, jax.Array, jax.Array], int]:
    """Returns the three arrays with four axes each, and how many the query has gained. Raises unless they fit."""
    given = {name: arguments.array(name, x) for name, x in (("query", query), ("key", key), ("value", value))}
    for name, array in given.items():
        if not jnp.issubdtype(array.dtype, jnp.floating) or array.dtype.itemsize < 2:
            raise TypeError(f"{name} has dtype {array.dtype}, and must be a float of at least 16 bits")
        if array.dtype != given["query"].dtype:
            raise TypeError(f"{name} has dtype {array.dtype}, and must have the query's, {given['query'].dtype}")
        if not 2 <= array.ndim <= 4:
            raise ValueError(f"{name} has shape {array.shape}, and must be ([batch,] length, heads, width)")
    query, key, value = map(_with_four_axes, given.values())
    shapes = {name: array.shape for name, array in given.items()}
    if (key.shape[0], key.shape[3]) != (query.shape[0], query.shape[3]):
        raise ValueError(
            f"key has shape {shapes['key']}, and must have the batch and the width of the query's {shapes['query']}"
        )
    if value.shape[:3] != key.shape[:3]:
        raise ValueError(
            f"value has shape {shapes['value']}, and must have the key's {shapes['key']} but for its width"
        )
    if key.shape[2] == 0 or query.shape[2] % key.shape[2] != 0:
        raise ValueError(f"key has {key.shape[2]} heads, and that must divide the query's {query.shape[2]}")
    return (query, key, value), 4 - given["query"].ndim


def _with_four_axes(array: jax.Array) -> jax.Array:
    return lax.expand_dims(array, range(4 - array.ndim)) if array.ndim < 4 else array


class Scoring(NamedTuple):
    """The arguments that say how scores are made and masked, under their own names."""

    bias: jax.Array | None
    mask: jax.Array | None
    scale: Any
    is_causal: bool
    query_seq_lengths: jax.Array | None
    key_value_seq_lengths: jax.Array | None
    local_window_size: tuple[Any, Any] | None
    score_mod: Callable[..., Any] | None
    mask_mod: Callable[..., Any] | None
    sinks: jax.Array | None

    @classmethod
    def checked(cls, query: jax.Array, key: jax.Array, **given: Any) -> "Scoring":
        """Returns the arguments in one form each, or raises. The query and the key have four axes."""
        batch, queries, heads, width = query.shape
        scores, indices = (batch, heads, queries, key.shape[1]), ("batch", "head", "query", "key")
        checks: dict[str, Callable[[str, Any], Any]] = {
            "bias": lambda name, x: _for_each_score(name, _narrowed(arguments.reals(name, x), query), scores),
            "mask": lambda name, x: _for_each_score(name, _bools(name, x), scores),
            "scale": _scale,
            "is_causal": _flag,
            "query_seq_lengths": lambda name, x: _lengths(name, x, batch),
            "key_value_seq_lengths": lambda name, x: _lengths(name, x, batch),
            "local_window_size": _window,
            "score_mod": lambda name, x: arguments.function(name, x, "score", *indices),
            "mask_mod": lambda name, x: arguments.function(name, x, *indices),
            "sinks": lambda name, x: _sinks(name, x, heads),
        }
        values: dict[str, Any] = {name: x if x is None else checks[name](name, x) for name, x in given.items()}
        found = cls(**values)
        scale = 1 / math.sqrt(max(width, 1)) if found.scale is None else found.scale
        return found._replace(scale=scale, is_causal=bool(found.is_causal))

    @property
    def has_mask(self) -> bool:
        masks = self.mask, self.query_seq_lengths, self.key_value_seq_lengths, self.local_window_size, self.mask_mod
        return self.is_causal or any(x is not None for x in masks)

    @property
    def is_standard(self) -> bool:
        """Whether there is only a positive scale and perhaps a causal mask, so that no row is wholly masked."""
        is_plain = all(x is None for x in self._replace(scale=None, is_causal=None))  # type: ignore[arg-type]
        return is_plain and isinstance(self.scale, float) and self.scale > 0


def _for_each_score(name: str, array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return _with_four_axes(arguments.broadcastable(name, array, shape, "(batch, heads, queries, keys), which is"))


def _bools(name: str, value: Any) -> jax.Array:
    if (array := arguments.array(name, value)).dtype != np.bool_:
        raise TypeError(f"{name} has dtype {array.dtype}, and must hold bools. Pass an additive mask as bias")
    return array


def _flag(name: str, value: Any) -> bool:
    return bool(arguments.choice(name, bool(value) if isinstance(value, np.bool_) else value, (False, True)))


def _narrowed(array: jax.Array, query: jax.Array) -> jax.Array:
    """Returns a float64 array as float32, like the scores of a 16-bit query, since kernels read no float64."""
    return array.astype(jnp.float32) if array.dtype == np.float64 and query.dtype.itemsize == 2 else array


def _scale(name: str, value: Any) -> Any:
    number = arguments.scalar(name, value)
    return float(number) if isinstance(number, int | float) else arguments.reals(name, number)


def _lengths(name: str, value: Any, batch: int) -> jax.Array:
    array = arguments.array(name, jnp.asarray(value) if isinstance(value, list | tuple) else value)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} has dtype {array.dtype}, and must hold integers")
    if array.shape != (batch,):
        raise ValueError(f"{name} has shape {array.shape}, and must have a length for each sequence: {(batch,)}")
    return _saturated(array)


def _saturated(array: jax.Array) -> jax.Array:
    """Returns integers as int32. Those that it cannot hold become its limits, and do not wrap round."""
    limits, own = np.iinfo(np.int32), jnp.iinfo(array.dtype)
    if own.max > limits.max:
        array = jnp.clip(array, *np.array([max(own.min, limits.min), limits.max], array.dtype))
    return array.astype(jnp.int32)


def _window(name: str, value: Any) -> tuple[Any, Any]:
    sides = tuple(value) if isinstance(value, tuple | list) else (value, value)

    def is_integer(x: Any) -> bool:
        is_number = isinstance(x, int | np.integer | jax.Array)
        return is_number and np.shape(x) == () and jnp.issubdtype(getattr(x, "dtype", type(x)), jnp.integer)

    if len(sides) != 2 or not all(map(is_integer, sides)):
        raise TypeError(f"{name}={arguments.shortened(value)} is not allowed: use an integer, or a pair of them")
    before, after = (
        _saturated(x) if isinstance(x, jax.Array) else max(-_FARTHEST, min(int(x), _FARTHEST)) for x in sides
    )
    return before, after


def _sinks(name: str, value: Any, heads: int) -> jax.Array:
    if (array := arguments.reals(name, value)).shape != (heads,):
        raise ValueError(
            f"{name} has shape {array.shape}, and must have a logit for each of the query's heads: {(heads,)}"
        )
    return array.astype(jnp.float32)


def new_score(result: Any) -> jax.Array:
    """Returns the result of `score_mod` in float32, or raises unless it is one real number."""
    score = _one("score_mod", arguments.reals("the result of score_mod", result))
    if score.dtype == np.bool_:
        raise TypeError("score_mod returned a bool, and must return a score. Pass a mask as mask_mod")
    return score.astype(jnp.float32)


def is_kept(result: Any) -> jax.Array:
    """Returns the result of `mask_mod`, or raises unless it is one bool."""
    kept = _one("mask_mod", arguments.array("the result of mask_mod", result))
    if kept.dtype != np.bool_:
        raise TypeError(f"mask_mod returned the dtype {kept.dtype}, and must return a bool")
    return kept


def _one(name: str, result: jax.Array) -> jax.Array:
    if result.shape:
        raise ValueError(
            f"{name} returned the shape {result.shape}, and must return a scalar: it sees one score at a time"
        )
    return result
