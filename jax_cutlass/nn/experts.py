"""Sends tokens through their experts, on one device or on one device's shards."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jax_cutlass.api.mlp import mlp
from jax_cutlass.api.ragged import ragged_dot
from jax_cutlass.primitives.region import region
from jax_cutlass.variants.gathered.primitives import combine, gather, inverse_of, sorted_by_expert


@dataclass(frozen=True)
class Experts:
    """The options of a layer's experts."""

    count: int
    gated: Callable[..., Any]  # This gives an expert's hidden values from its gate's and its up projection's.
    precision: Any
    config: Any
    implementation: Any

    def routed(
        self, x: jax.Array, shares: jax.Array, experts: jax.Array, *weights: jax.Array, first: Any = None
    ) -> jax.Array:
        """Sends each token through its chosen `experts`, and sums their outputs with the weights in `shares`.

        Each token gets a row for each of its experts, and the rows are sorted by expert for the ragged GEMMs. `weights`
        are the three matrices and any biases of the first two. If they hold only some of the experts, `first` is the
        index of the first of those.
        """
        (gate, up, down, *biases), count = weights, experts.shape[-1]
        order, sizes = sorted_by_expert(experts, self.count)
        inverse = inverse_of(order)
        routes = order // count, inverse.reshape(-1, count)
        if first is not None:  # The rows of other experts have sums of 0, of which an activation may make a NaN.
            shares = jnp.where((first <= experts) & (experts < first + len(gate)), shares, 0)
        shares = gather(shares.ravel()[:, None], order, inverse[:, None])
        options = {"precision": self.precision, "config": self.config, "implementation": self.implementation}
        options["group_offset"] = first

        def both(tokens: jax.Array) -> jax.Array:
            # The shares scale the hidden values, so that no derivative needs the second GEMM's result.
            own: dict[str, Any] = {"bias": tuple(biases) or None, "epilogue": lambda g, u: self.gated(g, u) * shares}
            hidden = ragged_dot(gather(tokens, *routes), (gate, up), sizes, **own, **options)
            return combine(ragged_dot(hidden, down, sizes, **options), *routes)

        return region(both, [x.reshape(-1, x.shape[-1])]).reshape(x.shape)

    def shared(self, x: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array) -> jax.Array:
        """Applies the expert that every token uses."""
        options = {"precision": self.precision, "implementation": self.implementation}
        return mlp(x, (gate, up), down, activation=self.gated, **options)
