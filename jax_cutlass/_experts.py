"""The mixture-of-experts layer that NNX and Linen share."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutlass.ops import activations, arguments
from jax_cutlass.ops.gemm import gemm
from jax_cutlass.ops.permute import permute
from jax_cutlass.ops.ragged import ragged_dot
from jax_cutlass.ops.region import region

NAMES = ("gate", "up", "down")
KERNEL_INIT = jax.nn.initializers.lecun_normal(batch_axis=0)
ROUTER_INIT = jax.nn.initializers.lecun_normal()


def check(layer: Any) -> None:
    arguments.kernel_choice(layer.implementation, layer.config)
    arguments.function("activation", activations.resolve(layer.activation), "x")
    if not isinstance(layer.num_experts, int | np.integer) or layer.num_experts < 1:
        raise ValueError(f"num_experts={layer.num_experts!r} is not allowed: use an int of 1 or more")
    if not isinstance(layer.top_k, int | np.integer) or not 1 <= layer.top_k <= layer.num_experts:
        raise ValueError(f"top_k={layer.top_k!r} is not allowed: use an int from 1 to num_experts={layer.num_experts}")


def shapes(experts: int, width: int, hidden: int) -> dict[str, tuple[int, int, int]]:
    return dict(zip(NAMES, [(experts, width, hidden), (experts, width, hidden), (experts, hidden, width)]))


def mixture(layer: Any, x: Any, router: jax.Array, weights: Sequence[jax.Array], return_balance_loss: bool) -> Any:
    """`weights` are the experts' gate, up and down matrices."""
    x = arguments.array("x", x)
    if x.shape[-1:] != router.shape[:1]:
        raise ValueError(f"x has shape {x.shape}, and must have the layer's {len(router)} features on its last axis")
    dtype = jnp.result_type(x, *weights) if layer.dtype is None else layer.dtype
    tokens = x.reshape(-1, len(router))
    odds = jax.nn.softmax(_logits(layer, tokens, router))
    shares, experts = lax.top_k(odds, layer.top_k)
    if layer.normalize:
        shares /= shares.sum(-1, keepdims=True)

    # Each token has a row for each of its experts, and the rows are sorted by expert.
    experts = experts.ravel()
    order = jnp.argsort(experts, stable=True)
    inverse = jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=order.dtype), unique_indices=True)
    sizes = (experts[:, None] == jnp.arange(layer.num_experts)).sum(0, jnp.int32)
    rows = permute(jnp.repeat(tokens.astype(dtype), layer.top_k, 0), order, inverse)
    rows = _through_experts(layer, rows, permute(shares.reshape(-1, 1), order, inverse), sizes, weights)
    y = permute(rows, inverse, order).reshape(len(tokens), layer.top_k, rows.shape[-1]).sum(1)
    y = y.reshape(*x.shape[:-1], rows.shape[-1])
    if not return_balance_loss:
        return y
    return y, layer.num_experts * jnp.sum(sizes.astype(odds.dtype) / len(order) * odds.mean(0))


def _logits(layer: Any, tokens: jax.Array, router: jax.Array) -> jax.Array:
    """In float32 or wider, since near ties decide the routing."""
    wide = jnp.promote_types(jnp.result_type(tokens, router), jnp.float32)
    return gemm(
        tokens.astype(wide), router.astype(wide), precision=layer.precision, implementation=layer.implementation
    )


def _through_experts(
    layer: Any, rows: jax.Array, shares: jax.Array, sizes: jax.Array, weights: Sequence[jax.Array]
) -> jax.Array:
    """The shares scale the hidden values, so that no derivative needs the second product's result."""
    gate, up, down = (each.astype(rows.dtype) for each in weights)
    activation = activations.resolve(layer.activation)
    options = {"precision": layer.precision, "config": layer.config, "implementation": layer.implementation}

    def both() -> jax.Array:
        hidden = ragged_dot(rows, (gate, up), sizes, epilogue=lambda g, u: activation(g) * u * shares, **options)
        return ragged_dot(hidden, down, sizes, **options)

    return region(both, [])
