"""Flax Linen layers on kernels. Most are Flax's own with a few more fields, so its checkpoints load."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax_cutlass.nn import layers as nn_layers
from jax_cutlass.nn import moe, routing

# isort: split
import jax
import jax.numpy as jnp
from flax import linen

from jax_cutlass.api.arguments import Activation, Implementation
from jax_cutlass.api.quantization.quantized import PreparedArray
from jax_cutlass.plan.config import Config

__all__ = ["MLP", "Conv", "ConvTranspose", "Dense", "DenseGeneral", "MoE"]


def _run(module: Any, function: Callable[[], jax.Array]) -> jax.Array:
    """Parameters must not come from under another trace, so then the call is plain JAX."""
    nn_layers.check(module.activation, module.implementation, module.config, getattr(module, "fp8", False))
    if module.is_initializing() or not module.variables.get("params"):
        return function()
    return nn_layers.on_kernels(module, lambda _: function())


class _TakesQuantized:
    def param(self: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        """Linen would hold a prepared weight's leaves to the shape of the plain one."""
        held = linen.meta.unbox(self.get_variable("params", name))
        return held if isinstance(held, PreparedArray) else linen.Module.param(self, name, *args, **kwargs)


class _Fused(linen.Module):
    """Adds the library's fields to the layer of Flax's that follows it among a class's bases, and fuses its call."""

    activation: Activation | None = None
    implementation: Implementation = "auto"
    config: Config | str | None = None

    @linen.compact
    def __call__(self, *args: Any, **kwargs: Any) -> jax.Array:
        stock: Any = super()
        body = inspect.unwrap(stock.__call__.__func__)  # Linen has wrapped this call already.
        return _run(self, lambda: nn_layers.activated(body(self, *args, **kwargs), self.activation))


class _Dense(_TakesQuantized, _Fused):
    fp8: bool = False


class Dense(_Dense, linen.Dense):
    """`flax.linen.Dense` with its bias and an `activation` in one kernel.

    `activation`, `implementation` and `config` are as for `gemm`. With `fp8=True` the product and both of its gradients
    multiply in float8_e4m3fn. The other fields are Flax's.

    >>> layer, x = Dense(32, activation="gelu", dtype=jnp.bfloat16), jnp.ones((4, 8))
    >>> layer.apply(layer.init(jax.random.key(0), x), x).shape
    (4, 32)
    """


class DenseGeneral(_Dense, linen.DenseGeneral):
    """`flax.linen.DenseGeneral`, for attention's projections, with the added fields of `Dense`.

    >>> layer, x = DenseGeneral((2, 16), dtype=jnp.bfloat16), jnp.ones((4, 8))
    >>> layer.apply(layer.init(jax.random.key(0), x), x).shape
    (4, 2, 16)
    """


class Conv(_Fused, linen.Conv):
    """`flax.linen.Conv`, with the added fields of `Dense` other than `fp8`.

    >>> layer, x = Conv(32, (3, 3), strides=2, activation="silu"), jnp.ones((4, 6, 6, 8))
    >>> layer.apply(layer.init(jax.random.key(0), x), x).shape
    (4, 3, 3, 32)
    """


class ConvTranspose(_Fused, linen.ConvTranspose):
    """`flax.linen.ConvTranspose`, with the added fields of `Conv`.

    >>> layer, x = ConvTranspose(32, (3, 3), strides=2, activation="silu"), jnp.ones((4, 6, 6, 8))
    >>> layer.apply(layer.init(jax.random.key(0), x), x).shape
    (4, 12, 12, 32)
    """


class MLP(linen.Module):
    """`down(activation(up(x)))`, or if gated `down(activation(gate(x)) * up(x))`, fused forward and backward.

    >>> layer, x = MLP(32, gated=True, activation="silu"), jnp.ones((4, 8))
    >>> layer.apply(layer.init(jax.random.key(0), x), x, residual=x).shape
    (4, 8)

    Attributes:
      hidden_features: The inner width.
      features: That of the result. By default the input's.
      activation, implementation, config: As for `gemm`.
      gated: Whether there is a gate.
      fp8: As for `Dense`.
      names: Those of the `flax.linen.Dense` layers, to match a checkpoint. By default `("up", "down")`, or
        `("gate", "up", "down")`.
      use_bias, dtype, param_dtype, precision, kernel_init, bias_init: As for `flax.linen.Dense`.
      output_options: Those of the fields above that differ for the last layer, such as a partitioned `kernel_init`.
    """

    hidden_features: int
    features: int | None = None
    activation: Activation = "gelu"
    gated: bool = False
    names: Sequence[str] | None = None
    use_bias: bool = True
    dtype: Any = None
    param_dtype: Any = jnp.float32
    precision: Any = None
    kernel_init: Callable[..., Any] = linen.Dense.kernel_init
    bias_init: Callable[..., Any] = linen.Dense.bias_init
    output_options: Mapping[str, Any] | None = None
    implementation: Implementation = "auto"
    config: Config | str | None = None
    fp8: bool = False

    @linen.compact
    def __call__(self, x: jax.Array, residual: jax.Array | None = None) -> jax.Array:
        """The last kernel adds `residual`."""
        shared = ("use_bias", "dtype", "param_dtype", "precision", "kernel_init", "bias_init")
        options = {field: getattr(self, field) for field in shared}
        *first, last = nn_layers.layer_names(self.names, self.gated)
        width = x.shape[-1] if self.features is None else self.features
        layers = [_Inner(self.hidden_features, name=name, **options) for name in first]
        layers.append(_Inner(width, name=last, **{**options, **(self.output_options or {})}))
        return _run(self, lambda: nn_layers.mlp([layer.project for layer in layers], x, self.activation, residual))


class _Inner(_TakesQuantized, linen.Dense):
    """Its results stay inside a kernel, so `capture_intermediates`, which records `__call__`, must not see them."""

    @linen.compact
    def project(self, x: jax.Array) -> jax.Array:
        return inspect.unwrap(linen.Dense.__call__)(self, x)


class MoE(_TakesQuantized, linen.Module):
    """A mixture of gated experts. Each token goes to its `top_k` likeliest, and none is dropped.

    An expert computes `down(activation(gate(x)) * up(x))`. The parameters are `router`, and `gate`, `up` and `down`,
    which have the experts on their first axis.

    >>> layer, x = MoE(32, num_experts=4, top_k=2), jnp.ones((3, 5, 8))
    >>> layer.apply(layer.init(jax.random.key(0), x), x).shape
    (3, 5, 8)

    Attributes:
      hidden_features: The width within each expert.
      num_experts, top_k: How many experts there are, and how many each token uses.
      normalize: Whether a token's shares are scaled to sum to 1. If not, they are the router's scores. With
        `top_k=1` pass False, since a share of 1 gives the router no gradient.
      scoring: "softmax" or "sigmoid", which gives the router's scores from its logits.
      routed_scale: This multiplies the shares.
      num_groups, top_groups: The experts form so many equal groups, and a token chooses only within its best
        `top_groups`. A group's score is its best one under a softmax, and the sum of its best two under a sigmoid.
      use_bias: Whether there are `router_bias`, `gate_bias`, `up_bias` and `down_bias`.
      shared_features: The width of an expert that every token uses, or 0 for none. Its parameters are `shared_gate`,
        `shared_up` and `shared_down`.
      activation: As for `mlp`, so it may be a function of the gate and the up projection.
      implementation, config: As for `gemm`. Only the routed experts' products take the `config`.
      dtype, param_dtype, precision: As for Flax's layers. The router's product has float32 operands.
      kernel_init, router_init, bias_init, shared_init: For the experts' arrays, the router's matrix, the biases and
        the shared expert's matrices.
    """

    hidden_features: int
    num_experts: int
    top_k: int = 2
    activation: Activation = "silu"
    normalize: bool = True
    dtype: Any = None
    param_dtype: Any = jnp.float32
    precision: Any = None
    kernel_init: Callable[..., Any] = moe.KERNEL_INIT
    router_init: Callable[..., Any] = moe.MATRIX_INIT
    implementation: Implementation = "auto"
    config: Config | str | None = None
    scoring: routing.Scoring = "softmax"
    routed_scale: float = 1.0
    num_groups: int = 1
    top_groups: int | None = None
    use_bias: bool = False
    shared_features: int = 0
    bias_init: Callable[..., Any] = moe.BIAS_INIT
    shared_init: Callable[..., Any] = moe.MATRIX_INIT

    @linen.compact
    def __call__(
        self,
        x: jax.Array,
        *,
        selection_bias: Any = None,
        return_balance_loss: bool = False,
        return_counts: bool = False,
    ) -> Any:
        """Returns the layer's output, or a tuple of that and whatever else is asked for, in this order.

        Args:
          x: The tokens, with their features on the last axis.
          selection_bias: A number for each expert, which is added to the scores for choosing, and not for the shares.
          return_balance_loss: Also return a scalar to add to the loss, which is 1 if experts are used evenly.
          return_counts: Also return how many tokens chose each expert.
        """
        moe.check(self)
        wanted = moe.parameters(self, x.shape[-1], self.hidden_features).items()
        params = {
            name: self.param(name, getattr(self, init), shape, self.param_dtype) for name, (init, shape) in wanted
        }
        return moe.mixture(self, x, params, selection_bias, return_balance_loss, return_counts)
