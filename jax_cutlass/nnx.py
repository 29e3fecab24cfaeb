"""Flax NNX layers on kernels. They are Flax's own with three more arguments, so its checkpoints load unchanged."""

from collections.abc import Mapping, Sequence
from typing import Any

from jax_cutlass import _layers  # first, for its message where Flax is missing

# isort: split
import jax
from flax import nnx

from jax_cutlass.ops.activations import Activation
from jax_cutlass.ops.gemm import Implementation
from jax_cutlass.plan.config import Config

__all__ = ["MLP", "Linear", "LinearGeneral"]


class _Fused(nnx.Module):
    def __init__(
        self,
        *args: Any,
        activation: Activation | None = None,
        implementation: Implementation = "auto",
        config: Config | str | None = None,
        **options: Any,
    ) -> None:
        _layers.check(activation, implementation, config)
        super().__init__(*args, **options)
        self.activation, self.implementation, self.config = activation, implementation, config

    def __call__(self, *args: Any, **kwargs: Any) -> jax.Array:
        def run(layer: Any) -> jax.Array:
            stock: Any = super()
            return _layers.activated(stock.__call__(*args, **kwargs), layer.activation)

        return _layers.on_kernels(self, run)


class Linear(_Fused, nnx.Linear):
    """`flax.nnx.Linear` with its bias and an `activation` in one kernel.

    `activation`, `implementation` and `config` are as for `gemm`. The other arguments are Flax's.

    >>> Linear(8, 32, activation="gelu", dtype=jnp.bfloat16, rngs=nnx.Rngs(0))(jnp.ones((4, 8))).shape
    (4, 32)
    """


class LinearGeneral(_Fused, nnx.LinearGeneral):
    """`flax.nnx.LinearGeneral`, for attention's projections, with the added arguments of `Linear`.

    >>> LinearGeneral(8, (2, 16), dtype=jnp.bfloat16, rngs=nnx.Rngs(0))(jnp.ones((4, 8))).shape
    (4, 2, 16)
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
        names: Sequence[str] | None = None,
        output_options: Mapping[str, Any] | None = None,
        implementation: Implementation = "auto",
        config: Config | str | None = None,
        **options: Any,
    ) -> None:
        _layers.check(activation, implementation, config)
        self.activation, self.implementation, self.config = activation, implementation, config
        self.names = _layers.layer_names(names, gated)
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
            return _layers.mlp([getattr(mlp, name) for name in mlp.names], x, mlp.activation, residual, **options)

        return _layers.on_kernels(self, run)
