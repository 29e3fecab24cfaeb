"""Flax NNX layers on kernels. Most are Flax's own with a few more arguments, so its checkpoints load."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax_cutlass.nn import layers, moe, routing

# isort: split
import jax
import jax.numpy as jnp
from flax import nnx

from jax_cutlass.api import arguments
from jax_cutlass.api.arguments import Activation, Implementation
from jax_cutlass.plan.config import Config

__all__ = ["MLP", "Conv", "ConvTranspose", "Linear", "LinearGeneral", "MoE"]


class _Fused(nnx.Module):
    def __init__(
        self,
        *args: Any,
        activation: Activation | None = None,
        implementation: Implementation = "auto",
        config: Config | str | None = None,
        **options: Any,
    ) -> None:
        layers.check(activation, implementation, config)
        super().__init__(*args, **options)
        self.activation, self.implementation, self.config = activation, implementation, config

    def __call__(self, *args: Any, **kwargs: Any) -> jax.Array:
        def run(layer: Any) -> jax.Array:
            stock: Any = super()
            return layers.activated(stock.__call__(*args, **kwargs), layer.activation)

        return layers.on_kernels(self, run)


class _Dense(_Fused):
    def __init__(self, *args: Any, fp8: bool = False, **options: Any) -> None:
        super().__init__(*args, **options)
        self.fp8 = arguments.choice("fp8", fp8, (False, True))


class Linear(_Dense, nnx.Linear):
    """`flax.nnx.Linear` with its bias and an `activation` in one kernel.

    `activation`, `implementation` and `config` are as for `gemm`. With `fp8=True` the product and both of its gradients
    multiply in float8_e4m3fn. The other arguments are Flax's.

    >>> Linear(8, 32, activation="gelu", dtype=jnp.bfloat16, rngs=nnx.Rngs(0))(jnp.ones((4, 8))).shape
    (4, 32)
    """


class LinearGeneral(_Dense, nnx.LinearGeneral):
    """`flax.nnx.LinearGeneral`, for attention's projections, with the added arguments of `Linear`.

    >>> LinearGeneral(8, (2, 16), dtype=jnp.bfloat16, rngs=nnx.Rngs(0))(jnp.ones((4, 8))).shape
    (4, 2, 16)
    """


class Conv(_Fused, nnx.Conv):
    """`flax.nnx.Conv`, with the added arguments of `Linear` other than `fp8`.

    >>> Conv(8, 32, (3, 3), strides=2, activation="silu", rngs=nnx.Rngs(0))(jnp.ones((4, 6, 6, 8))).shape
    (4, 3, 3, 32)
    """


class ConvTranspose(_Fused, nnx.ConvTranspose):
    """`flax.nnx.ConvTranspose`, with the added arguments of `Conv`.

    >>> ConvTranspose(8, 32, (3, 3), strides=2, rngs=nnx.Rngs(0))(jnp.ones((4, 6, 6, 8))).shape
    (4, 12, 12, 32)
    """


class MLP(nnx.Module):
    """`down(activation(up(x)))`, or if gated `down(activation(gate(x)) * up(x))`, fused forward and backward.

    >>> x = jnp.ones((4, 8))
    >>> MLP(8, 32, gated=True, activation="silu", rngs=nnx.Rngs(0))(x, residual=x).shape
    (4, 8)

    Args:
      in_features, hidden_features: The widths.
      out_features: By default `in_features`.
      activation, implementation, config: As for `gemm`.
      gated: Whether there is a gate.
      fp8: As for `Linear`.
      names: The attributes that hold the `flax.nnx.Linear` layers, to match a checkpoint. By default
        `("up", "down")`, or `("gate", "up", "down")`.
      output_options: Those of `options` that differ for the last layer, such as a partitioned `kernel_init`.
      options: The arguments of `flax.nnx.Linear`, `rngs` among them.
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        *,
        activation: Activation = "gelu",
        gated: bool = False,
        fp8: bool = False,
        names: Sequence[str] | None = None,
        output_options: Mapping[str, Any] | None = None,
        implementation: Implementation = "auto",
        config: Config | str | None = None,
        **options: Any,
    ) -> None:
        layers.check(activation, implementation, config, fp8)
        self.activation, self.implementation, self.config, self.fp8 = activation, implementation, config, fp8
        self.names = layers.layer_names(names, gated)
        if taken := [name for name in self.names if hasattr(self, name)]:
            raise ValueError(f"names={names!r} is not allowed: an MLP has an attribute {taken[0]!r} of its own")
        for name in self.names[:-1]:
            setattr(self, name, nnx.Linear(in_features, hidden_features, **options))
        width = in_features if out_features is None else out_features
        setattr(self, self.names[-1], nnx.Linear(hidden_features, width, **{**options, **(output_options or {})}))

    def __call__(self, x: jax.Array, residual: jax.Array | None = None, *, out_sharding: Any = None) -> jax.Array:
        """The last kernel adds `residual`."""
        options = {} if out_sharding is None else {"out_sharding": out_sharding}

        def run(mlp: MLP) -> jax.Array:
            return layers.mlp([getattr(mlp, name) for name in mlp.names], x, mlp.activation, residual, **options)

        return layers.on_kernels(self, run)


class MoE(nnx.Module):
    """A mixture of gated experts. Each token goes to its `top_k` likeliest, and none is dropped.

    An expert computes `down(activation(gate(x)) * up(x))`. The parameters are `router`, and `gate`, `up` and `down`,
    which have the experts on their first axis.

    >>> MoE(8, 32, num_experts=4, top_k=2, rngs=nnx.Rngs(0))(jnp.ones((3, 5, 8))).shape
    (3, 5, 8)

    Args:
      in_features, hidden_features: The widths of the input and the result, and within each expert.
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

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        num_experts: int,
        top_k: int = 2,
        *,
        activation: Activation = "silu",
        normalize: bool = True,
        scoring: routing.Scoring = "softmax",
        routed_scale: float = 1.0,
        num_groups: int = 1,
        top_groups: int | None = None,
        use_bias: bool = False,
        shared_features: int = 0,
        dtype: Any = None,
        param_dtype: Any = jnp.float32,
        precision: Any = None,
        kernel_init: Callable[..., Any] = moe.KERNEL_INIT,
        router_init: Callable[..., Any] = moe.MATRIX_INIT,
        bias_init: Callable[..., Any] = moe.BIAS_INIT,
        shared_init: Callable[..., Any] = moe.MATRIX_INIT,
        implementation: Implementation = "auto",
        config: Config | str | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.num_experts, self.top_k, self.activation, self.normalize = num_experts, top_k, activation, normalize
        self.dtype, self.precision, self.implementation, self.config = dtype, precision, implementation, config
        self.scoring, self.routed_scale, self.num_groups, self.top_groups = (
            scoring,
            routed_scale,
            num_groups,
            top_groups,
        )
        self.use_bias, self.shared_features = use_bias, shared_features
        moe.check(self)
        inits = dict(router_init=router_init, kernel_init=kernel_init, bias_init=bias_init, shared_init=shared_init)
        parameters = moe.parameters(self, in_features, hidden_features)
        self._names = tuple(parameters)
        for name, (init, shape) in parameters.items():
            setattr(self, name, nnx.Param(inits[init](rngs.params(), shape, param_dtype)))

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
        params = {name: getattr(self, name)[...] for name in self._names}
        return moe.mixture(self, x, params, selection_bias, return_balance_loss, return_counts)
