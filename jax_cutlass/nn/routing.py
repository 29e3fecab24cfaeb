"""Chooses each token's experts and their shares, for the mixture-of-experts layer."""

import math
import numbers
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutlass.api import arguments
from jax_cutlass.api.gemm import gemm
from jax_cutlass.plan import ceil_div
from jax_cutlass.primitives.product import Product, product
from jax_cutlass.variants.ragged import groups

Scoring = Literal["softmax", "sigmoid"]


class Routes(NamedTuple):
    """What the router decides. Each array has the tokens' axes first."""

    experts: jax.Array  # Each token has `top_k` of these.
    shares: jax.Array  # The weight of each of those experts' results.
    odds: jax.Array  # A token's scores for all experts, scaled to sum to 1.

    def counts(self) -> jax.Array:
        """Returns how many tokens chose each expert."""
        return self._chosen.sum(tuple(range(self.experts.ndim)), jnp.int32)

    def balance_loss(self) -> jax.Array:
        """Returns the auxiliary loss that is 1 where the experts are used evenly."""
        chosen, odds = (x.mean(tuple(range(x.ndim - 1))) for x in (self._chosen.astype(self.odds.dtype), self.odds))
        return len(odds) * jnp.sum(chosen * odds)

    def mixed(self, rows: jax.Array) -> jax.Array:
        """Returns each token's weighted sum of the rows of its experts, given one row for each expert."""
        weights = jnp.where(self._chosen, self.shares[..., None], 0).sum(-2)
        # A NaN of an expert that no token chose must reach no result.
        rows = jnp.where(self.counts()[:, None] > 0, groups.unsharded(groups.unsharded(rows, 0), 1), 0)
        return jnp.tensordot(weights, rows.astype(weights.dtype), 1, precision="highest")

    @property
    def _chosen(self) -> jax.Array:
        return groups.one_hot(self.experts, self.odds.shape[-1])


def check(layer: Any) -> None:
    """Validates the layer's options for routing, and raises an error that names the first bad one."""
    experts, count, kept = layer.num_experts, layer.num_groups, layer.top_groups
    check_count("num_experts", experts, 1)
    if not _is_count(layer.top_k, 1, experts):
        raise ValueError(f"top_k={layer.top_k!r} is not allowed: use an int from 1 to num_experts={experts}")
    arguments.choice("scoring", layer.scoring, ("softmax", "sigmoid"))
    is_number = isinstance(layer.routed_scale, numbers.Real) and not isinstance(layer.routed_scale, bool)
    if not (is_number and 0 < float(layer.routed_scale) < math.inf):
        raise ValueError(f"routed_scale={layer.routed_scale!r} is not allowed: use a positive number")
    if not _is_count(count, 1, experts) or experts % count:
        raise ValueError(f"num_groups={count!r} is not allowed: use an int that divides num_experts={experts}")
    fewest = ceil_div(layer.top_k * count, experts)
    if (kept is not None or count > 1) and not _is_count(kept, fewest, count):
        raise ValueError(
            f"top_groups={kept!r} is not allowed: use an int from {fewest}, which hold top_k={layer.top_k} experts, "
            f"to num_groups={count}"
        )


def check_count(name: str, value: Any, least: int) -> None:
    if not _is_count(value, least, math.inf):
        raise ValueError(f"{name}={value!r} is not allowed: use an int of {least} or more")


def _is_count(value: Any, least: int, most: float) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and bool(least <= value <= most)


def route(layer: Any, x: jax.Array, router: jax.Array, bias: jax.Array | None, selection_bias: Any) -> Routes:
    """Returns the routes of the tokens. `bias` is added to the logits, and `selection_bias` only to the ranking."""
    logits, is_softmax = _logits(layer, x, router, bias), layer.scoring == "softmax"
    if is_softmax:
        scores = odds = jax.nn.softmax(logits)
    else:  # Scores may underflow, so they are normalized by way of their logarithms.
        scores, odds = jax.nn.sigmoid(logits), jax.nn.softmax(jax.nn.log_sigmoid(logits))
    if selection_bias is None and layer.top_groups is None and is_softmax:
        shares, experts = lax.top_k(scores, layer.top_k)
        shares = shares / shares.sum(-1, keepdims=True) if layer.normalize else shares
    else:
        _, experts = lax.top_k(_ranks(layer, lax.stop_gradient(scores), selection_bias), layer.top_k)
        own = jnp.where(groups.one_hot(experts, layer.num_experts), logits[..., None, :], 0).sum(-1)
        logs = own - jax.nn.logsumexp(logits, -1, keepdims=True) if is_softmax else jax.nn.log_sigmoid(own)
        shares = jax.nn.softmax(logs) if layer.normalize else jnp.exp(logs)
    return Routes(experts, shares if layer.routed_scale == 1 else shares * float(layer.routed_scale), odds)


def _logits(layer: Any, tokens: jax.Array, router: jax.Array, bias: jax.Array | None) -> jax.Array:
    """Returns the router's logits in float32 or wider, since near ties decide the routing."""
    with jax.numpy_dtype_promotion("standard"):
        wide = jnp.result_type(tokens, router, jnp.float32)
    tokens, router = groups.unsharded(tokens, -1), groups.unsharded(groups.unsharded(router, 0), 1)
    options: dict[str, Any] = {"precision": layer.precision, "implementation": layer.implementation}
    options["bias"] = None if bias is None else groups.unsharded(bias, 0).astype(wide)
    if tokens.dtype == router.dtype == jnp.bfloat16 and layer.precision is None:
        # The sums are the same with no wide copy of the tokens. The logits' cotangent is rounded, as every other is.
        labels, narrow = tuple(range(tokens.ndim + 1)), tokens.dtype
        out = (*labels[:-2], labels[-1])
        spec = Product(labels[:-1], labels[-2:], out, wide, None, layer.implementation, narrow_dtype=narrow)
        logits = product(tokens, jnp.asarray(router), spec)
        return logits if bias is None else logits + lax.broadcast_to_rank(options["bias"], logits.ndim)
    return gemm(tokens.astype(wide), router.astype(wide), **options)


def _ranks(layer: Any, scores: jax.Array, selection_bias: Any) -> jax.Array:
    """Returns the numbers by which a token ranks the experts. Those outside its best groups come last."""
    if selection_bias is not None:
        bias = arguments.reals("selection_bias", selection_bias)
        if bias.shape != scores.shape[-1:]:
            raise ValueError(
                f"selection_bias has shape {bias.shape}, and must have num_experts={layer.num_experts} items"
            )
        scores += lax.broadcast_to_rank(groups.unsharded(lax.stop_gradient(bias), 0).astype(scores.dtype), scores.ndim)
    if layer.top_groups is None:
        return scores
    grouped = scores.reshape(*scores.shape[:-1], layer.num_groups, layer.num_experts // layer.num_groups)
    best, _ = lax.top_k(grouped, min(2, grouped.shape[-1]) if layer.scoring == "sigmoid" else 1)
    _, kept = lax.top_k(best.sum(-1), layer.top_groups)
    is_kept = groups.one_hot(kept, layer.num_groups).any(-2)
    return jnp.where(is_kept[..., None], grouped, -jnp.inf).reshape(scores.shape)
