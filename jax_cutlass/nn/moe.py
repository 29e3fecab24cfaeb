"""Implements the mixture-of-experts layer that NNX and Linen share."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jax_cutlass.api import arguments
from jax_cutlass.api.mlp import hidden_function
from jax_cutlass.nn import placed, routing
from jax_cutlass.nn.experts import Experts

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

    experts = Experts(layer.num_experts, _gated(layer), layer.precision, layer.config, layer.implementation)
    routes = routing.route(layer, x, router, params.get("router_bias"), selection_bias)
    arrays = x.astype(dtype), routes.shares, routes.experts, *converted(*_EXPERTS, *_HIDDEN_BIASES)
    y = placed.routed(experts, *arrays)
    terms = [routes.mixed(params["down_bias"])] if layer.use_bias else []
    if layer.shared_features:
        terms.append(placed.shared(experts, arrays[0], *converted(*_SHARED)))
    if terms:
        y = sum((each.astype(routes.shares.dtype) for each in terms), y.astype(routes.shares.dtype)).astype(y.dtype)
    others = [*([routes.balance_loss()] if with_loss else ()), *([routes.counts()] if with_counts else ())]
    return (y, *others) if others else y


def _gated(layer: Any) -> Callable[..., Any]:
    """Returns the function that gives an expert's hidden values from its gate's and its up projection's."""
    return hidden_function(arguments.activation(layer.activation), gated=True)
