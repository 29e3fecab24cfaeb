"""Implements the mixture-of-experts layer that NNX and Linen share."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_cutlass.api import arguments
from jax_cutlass.api.gemm import gemm
from jax_cutlass.api.ragged import ragged_dot
from jax_cutlass.primitives.region import region
from jax_cutlass.variants.ragged import groups
from jax_cutlass.variants.ragged.permute import permute

NAMES = ("gate", "up", "down")
KERNEL_INIT = jax.nn.initializers.lecun_normal(batch_axis=0)
ROUTER_INIT = jax.nn.initializers.lecun_normal()


def check(layer: Any) -> None:
    """Validates the layer's options, and raises an error that names the first bad one."""
    arguments.kernel_choice(layer.implementation, layer.config)
    arguments.function("activation", arguments.activation(layer.activation), "x")
    if not isinstance(layer.num_experts, int | np.integer) or layer.num_experts < 1:
        raise ValueError(f"num_experts={layer.num_experts!r} is not allowed: use an int of 1 or more")
    if not isinstance(layer.top_k, int | np.integer) or not 1 <= layer.top_k <= layer.num_experts:
        raise ValueError(f"top_k={layer.top_k!r} is not allowed: use an int from 1 to num_experts={layer.num_experts}")


def shapes(experts: int, width: int, hidden: int) -> dict[str, tuple[int, int, int]]:
    """Returns the shapes of the experts' stacked gate, up and down weights, by name."""
    return dict(zip(NAMES, [(experts, width, hidden), (experts, width, hidden), (experts, hidden, width)]))


def mixture(layer: Any, x: Any, router: jax.Array, weights: Sequence[jax.Array], return_balance_loss: bool) -> Any:
    """Routes each token to its `top_k` experts, and returns the weighted sum of their outputs.

    `weights` are the experts' gate, up and down matrices. If `return_balance_loss` is true, the result is a pair that
    also holds the auxiliary load-balancing loss.
    """
    x = arguments.array("x", x)
    if x.shape[-1:] != router.shape[:1]:
        raise ValueError(f"x has shape {x.shape}, and must have the layer's {len(router)} features on its last axis")
    dtype = jnp.result_type(x, *(each.dtype for each in weights)) if layer.dtype is None else layer.dtype
    odds = jax.nn.softmax(_logits(layer, x, router))
    shares, experts = lax.top_k(odds, layer.top_k)
    if layer.normalize:
        shares /= shares.sum(-1, keepdims=True)
    arrays = x.astype(dtype), shares, experts, *(each.astype(dtype) for each in weights)
    if any(any(jax.typeof(each).sharding.spec) for each in jax.tree.leaves(arrays)):
        # Quantized experts are dequantized first, since a shard need not hold whole blocks.
        y = _on_shards(layer, *map(jnp.asarray, arrays))
    else:
        y = _routed(layer, *arrays)
    if not return_balance_loss:
        return y
    chosen = groups.one_hot(experts, layer.num_experts).astype(odds.dtype)
    chosen, odds = (each.mean(tuple(range(each.ndim - 1))) for each in (chosen, odds))
    return y, layer.num_experts * jnp.sum(chosen * odds)


def _on_shards(layer: Any, *arrays: jax.Array) -> jax.Array:
    """Runs `_routed` under `shard_map`, for arrays that are sharded over Explicit mesh axes.

    Each device routes its own tokens through its share of the experts and of their hidden width, and an all-reduce adds
    the partial results.
    """
    shardings = [jax.typeof(each).sharding for each in arrays]
    mesh, tokens = next(each.mesh for each in shardings if any(each.spec)), PartitionSpec(*shardings[0].spec[:-1], None)

    def names(*parts: Any) -> tuple[Any, ...]:
        return tuple(jax.tree.leaves(parts))

    held, hidden = (tuple(x for x in names(shardings[3].spec[axis]) if x not in names(*tokens)) for axis in (0, 2))
    specs = *[tokens] * 3, *[PartitionSpec(held, None, hidden)] * 2, PartitionSpec(held, hidden, None)

    @jax.shard_map(mesh=mesh, in_specs=specs, out_specs=tokens)
    def run(*own: jax.Array) -> jax.Array:
        first = lax.axis_index(held) * len(own[-1]) if held else None
        return lax.psum(_routed(layer, *own, first=first), held + hidden)

    return run(*(jax.sharding.reshard(x, NamedSharding(mesh, spec)) for x, spec in zip(arrays, specs)))


def _routed(
    layer: Any, x: jax.Array, shares: jax.Array, experts: jax.Array, *weights: jax.Array, first: Any = None
) -> jax.Array:
    """Sends each token through its chosen `experts`, and sums their outputs with the weights in `shares`.

    Each token gets a row for each of its experts, and the rows are sorted by expert for the ragged GEMMs. If `weights`
    hold only some of the experts, `first` is the index of the first of those.
    """
    order = jnp.argsort(experts.ravel(), stable=True)
    inverse = jnp.zeros_like(order).at[order].set(jnp.arange(order.size, dtype=order.dtype), unique_indices=True)
    sizes = groups.one_hot(experts.ravel(), layer.num_experts).sum(0, jnp.int32)
    rows = jnp.broadcast_to(x[..., None, :], (*experts.shape, x.shape[-1])).reshape(order.size, x.shape[-1])
    rows, shares = (permute(each, order, inverse) for each in (rows, shares.ravel()))
    rows = _through_experts(layer, rows, shares[:, None], sizes, weights, first)
    return permute(rows, inverse, order).reshape(*experts.shape, rows.shape[-1]).sum(-2)


def _logits(layer: Any, tokens: jax.Array, router: jax.Array) -> jax.Array:
    """Returns the router's logits in float32 or wider, since near ties decide the routing."""
    with jax.numpy_dtype_promotion("standard"):
        wide = jnp.result_type(tokens, router, jnp.float32)
    tokens, router = groups.unsharded(tokens, -1), groups.unsharded(groups.unsharded(router, 0), 1)
    options = {"precision": layer.precision, "implementation": layer.implementation}
    return gemm(tokens.astype(wide), router.astype(wide), **options)


def _through_experts(
    layer: Any, rows: jax.Array, shares: jax.Array, sizes: jax.Array, weights: Sequence[jax.Array], first: Any
) -> jax.Array:
    """Applies each expert's gated MLP to its group of the sorted rows, as two ragged GEMMs.

    The routing weights in `shares` scale the hidden values, so that no derivative needs the second GEMM's result.
    """
    gate, up, down = weights
    activation = arguments.activation(layer.activation)
    options = {"precision": layer.precision, "config": layer.config, "implementation": layer.implementation}
    options["group_offset"] = first

    def both() -> jax.Array:
        hidden = ragged_dot(rows, (gate, up), sizes, epilogue=lambda g, u: activation(g) * u * shares, **options)
        return ragged_dot(hidden, down, sizes, **options)

    return region(both, [])
