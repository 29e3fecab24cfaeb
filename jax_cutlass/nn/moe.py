"""Implements the mixture-of-experts layer that NNX and Linen share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_cutlass.api import arguments
from jax_cutlass.api.mlp import hidden_function, mlp
from jax_cutlass.api.ragged import ragged_dot
from jax_cutlass.nn import routing
from jax_cutlass.primitives.region import region
from jax_cutlass.variants.gathered.primitives import combine, gather, inverse_of, sorted_by_expert

KERNEL_INIT = jax.nn.initializers.lecun_normal(batch_axis=0)
MATRIX_INIT = jax.nn.initializers.lecun_normal()
BIAS_INIT = jax.nn.initializers.zeros

_EXPERTS, _SHARED = ("gate", "up", "down"), ("shared_gate", "shared_up", "shared_down")
_HIDDEN_BIASES = "gate_bias", "up_bias"


def check(layer: Any) -> None:
    """Validates the layer's options, and raises an error that names the first bad one."""
    arguments.kernel_choice(layer.implementation, layer.config)
    _gated(layer)
    routing.check(layer)
    routing.check_count("shared_features", layer.shared_features, 0)
    arguments.choice("use_bias", layer.use_bias, (False, True))


def parameters(layer: Any, width: int, hidden: int) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Returns each parameter by name, with the layer's argument that initialises it, and its shape."""
    count, shared = layer.num_experts, layer.shared_features
    kinds: dict[str, Mapping[str, tuple[int, ...]]] = {
        "router_init": {"router": (width, count)},
        "kernel_init": dict(zip(_EXPERTS, [(count, width, hidden)] * 2 + [(count, hidden, width)])),
    }
    if layer.use_bias:
        of_hidden = dict.fromkeys(_HIDDEN_BIASES, (count, hidden))
        kinds["bias_init"] = {"router_bias": (count,), **of_hidden, "down_bias": (count, width)}
    if shared:
        kinds["shared_init"] = dict(zip(_SHARED, [(width, shared)] * 2 + [(shared, width)]))
    return {name: (init, shape) for init, shapes in kinds.items() for name, shape in shapes.items()}


def mixture(
    layer: Any, x: Any, params: Mapping[str, jax.Array], selection_bias: Any, with_loss: bool, with_counts: bool
) -> Any:
    """Routes each token to its `top_k` experts, and returns the weighted sum of their outputs.

    `with_loss` and `with_counts` make the result a tuple, which also holds the auxiliary load-balancing loss, and how
    many tokens chose each expert.
    """
    x, router = arguments.array("x", x), params["router"]
    if x.shape[-1:] != router.shape[:1]:
        raise ValueError(f"x has shape {x.shape}, and must have the layer's {len(router)} features on its last axis")
    dtype = jnp.result_type(x, *(params[name].dtype for name in _EXPERTS)) if layer.dtype is None else layer.dtype

    def converted(*names: str) -> list[jax.Array]:
        return [params[name].astype(dtype) for name in names if name in params]

    routes = routing.route(layer, x, router, params.get("router_bias"), selection_bias)
    arrays = x.astype(dtype), routes.shares, routes.experts, *converted(*_EXPERTS, *_HIDDEN_BIASES)
    y = _on_shards(layer, *arrays) if _is_sharded(arrays) else _routed(layer, *arrays)
    terms = [routes.mixed(params["down_bias"])] if layer.use_bias else []
    if layer.shared_features:
        terms.append(_shared(layer, arrays[0], *converted(*_SHARED)))
    if terms:
        y = sum((each.astype(routes.shares.dtype) for each in terms), y.astype(routes.shares.dtype)).astype(y.dtype)
    others = [*([routes.balance_loss()] if with_loss else ()), *([routes.counts()] if with_counts else ())]
    return (y, *others) if others else y


def _gated(layer: Any) -> Callable[..., Any]:
    """Returns the function that gives an expert's hidden values from its gate's and its up projection's."""
    return hidden_function(arguments.activation(layer.activation), gated=True)


def _is_sharded(arrays: Sequence[jax.Array]) -> bool:
    return any(any(jax.typeof(each).sharding.spec) for each in jax.tree.leaves(arrays))


def _mesh_axes(weight: jax.Array, axis: int, x: jax.Array) -> tuple[Any, ...]:
    """Returns the mesh axes that divide an axis of a weight, and not the tokens."""
    of_tokens = jax.tree.leaves(tuple(jax.typeof(x).sharding.spec[:-1]))
    return tuple(name for name in jax.tree.leaves(jax.typeof(weight).sharding.spec[axis]) if name not in of_tokens)


def _token_spec(x: jax.Array) -> PartitionSpec:
    return PartitionSpec(*jax.typeof(x).sharding.spec[:-1], None)


def _mapped(
    function: Callable[..., jax.Array], arrays: Sequence[jax.Array], specs: Sequence[PartitionSpec]
) -> jax.Array:
    """Runs the function on the shards that the specs give. Its result is divided as the first array is."""
    mesh = next(jax.typeof(each).sharding.mesh for each in arrays if _is_sharded([each]))
    placed = (jax.sharding.reshard(x, NamedSharding(mesh, spec)) for x, spec in zip(arrays, specs))
    return jax.shard_map(function, mesh=mesh, in_specs=tuple(specs[: len(arrays)]), out_specs=specs[0])(*placed)


def _shared(layer: Any, *arrays: jax.Array) -> jax.Array:
    """Applies the expert that every token uses, given the tokens and its three matrices."""

    def apply(x: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array) -> jax.Array:
        options = {"precision": layer.precision, "implementation": layer.implementation}
        return mlp(x, (gate, up), down, activation=_gated(layer), **options)

    if not _is_sharded(arrays):
        return apply(*arrays)
    x, gate, *_ = arrays = tuple(map(jnp.asarray, arrays))
    hidden = _mesh_axes(gate, 1, x)
    specs = _token_spec(x), *[PartitionSpec(None, hidden)] * 2, PartitionSpec(hidden, None)
    return _mapped(lambda *own: lax.psum(apply(*own), hidden), arrays, specs)


def _on_shards(layer: Any, *arrays: jax.Array) -> jax.Array:
    """Runs `_routed` under `shard_map`, for arrays that are sharded over Explicit mesh axes.

    Each device routes its own tokens through its share of the experts and of their hidden width, and an all-reduce adds
    the partial results.
    """
    # Quantized experts are dequantized first, since a shard need not hold whole blocks.
    x, _, _, gate, *_ = arrays = tuple(map(jnp.asarray, arrays))
    held, hidden = _mesh_axes(gate, 0, x), _mesh_axes(gate, 2, x)
    weights = *[PartitionSpec(held, None, hidden)] * 2, PartitionSpec(held, hidden, None)

    def run(*own: jax.Array) -> jax.Array:
        first = lax.axis_index(held) * len(own[-1]) if held else None
        return lax.psum(_routed(layer, *own, first=first), held + hidden)

    return _mapped(run, arrays, (*[_token_spec(x)] * 3, *weights, *[PartitionSpec(held, hidden)] * 2))


def _routed(
    layer: Any, x: jax.Array, shares: jax.Array, experts: jax.Array, *weights: jax.Array, first: Any = None
) -> jax.Array:
    """Sends each token through its chosen `experts`, and sums their outputs with the weights in `shares`.

    Each token gets a row for each of its experts, and the rows are sorted by expert for the ragged GEMMs. `weights` are
    the three matrices and any biases of the first two. If they hold only some of the experts, `first` is the index of
    the first of those.
    """
    (gate, up, down, *biases), gated, count = weights, _gated(layer), experts.shape[-1]
    order, sizes = sorted_by_expert(experts, layer.num_experts)
    inverse = inverse_of(order)
    routes = order // count, inverse.reshape(-1, count)
    shares = gather(shares.reshape(-1, 1), order, inverse[:, None])
    options = {"precision": layer.precision, "config": layer.config, "implementation": layer.implementation}
    options["group_offset"] = first

    def both(tokens: jax.Array) -> jax.Array:
        # The shares scale the hidden values, so that no derivative needs the second GEMM's result.
        own: dict[str, Any] = {"bias": tuple(biases) or None, "epilogue": lambda g, u: gated(g, u) * shares}
        hidden = ragged_dot(gather(tokens, *routes), (gate, up), sizes, **own, **options)
        return combine(ragged_dot(hidden, down, sizes, **options), *routes)

    return region(both, [x.reshape(-1, x.shape[-1])]).reshape(x.shape)
