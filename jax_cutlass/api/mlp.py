"""Two products with an activation between them, fused forward and backward."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_cutlass.api import arguments, gating, shapes
from jax_cutlass.api.arguments import Activation, Implementation
from jax_cutlass.api.gating import Split
from jax_cutlass.api.gemm import gemm
from jax_cutlass.api.quantization.quantize import Operand, takes_quantized
from jax_cutlass.plan.config import Config
from jax_cutlass.primitives.region import region


@takes_quantized
def mlp(
    x: Operand,
    w_in: Operand | Sequence[Operand],
    w_out: Operand,
    *,
    activation: Activation = "gelu",
    bias_in: ArrayLike | Sequence[ArrayLike | None] | None = None,
    bias_out: ArrayLike | None = None,
    split: Split | None = None,
    epilogue: Callable[..., Any] | None = None,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | Sequence[DTypeLike | None] | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    config: Config | str | None = None,
    implementation: Implementation = "auto",
) -> Any:
    """Computes `epilogue(activation(x @ w_in + bias_in) @ w_out + bias_out)` in two kernels.

    Under `grad`, the activation's derivative and the gradient of `bias_in` run in the epilogue of the product
    before them, which two calls of `gemm` cannot do.

    >>> x, w = jnp.ones((4, 8), jnp.bfloat16), jnp.ones((8, 8), jnp.bfloat16)
    >>> mlp(x, (w, w), w, activation="relu", epilogue=lambda y: y + 4 * x)[0, 0]
    Array(516, dtype=bfloat16)

    Args:
      x: Has its features on the last axis.
      w_in: A matrix, or for a gated layer the pair `(w_gate, w_up)`, which gives `activation(gate) * up`.
      w_out: The second matrix.
      activation: A name or a function, as for `gemm`. In a gated layer it may take both `gate` and `up`.
      bias_in: Has the form of `w_in`.
      bias_out: Has a value for each column of `w_out`.
      split: "halves" or "interleaved", for a gated layer with both weights in one matrix, the gate's first.
      epilogue, preferred_element_type, out_sharding: As for `gemm`, on the second product. A residual belongs here.
      precision, config, implementation: As for `gemm`, on both.
    """
    x, w_out = arguments.array("x", x), arguments.array("w_out", w_out)
    weights = gating.weights("w_in", w_in, split)
    hidden = _check_shapes(x, weights[0], w_out, split)
    gating.biases("bias_in", bias_in, len(weights), hidden)
    gating.biases("bias_out", bias_out, 1, (*hidden[:-1], w_out.shape[-1]))
    function = hidden_function(arguments.activation(activation), gated=len(weights) == 2 or split is not None)
    options: dict[str, Any] = {"precision": precision, "config": config, "implementation": implementation}

    def layer() -> Any:
        h = gemm(x, w_in, bias=bias_in, epilogue=function, split=split, **options)
        if not isinstance(h, jax.Array):
            raise TypeError(f"activation returned a {type(h).__name__}, and must return one array")
        if h.shape[-1:] != w_out.shape[-2:-1]:
            raise ValueError(f"activation returned the shape {h.shape}, and w_out needs {w_out.shape[-2]} columns")
        last: dict[str, Any] = {"preferred_element_type": preferred_element_type, "out_sharding": out_sharding}
        return gemm(h, w_out, bias=bias_out, epilogue=epilogue, **last, **options)

    return region(layer, [])


def hidden_function(activation: Callable[..., Any], gated: bool) -> Callable[..., Any]:
    """Returns the first product's epilogue. If gated, a one-argument activation gives `activation(gate) * up`."""
    if gated and not arguments.takes(activation, 1):
        return arguments.function("activation", activation, "gate", "up")
    arguments.function("activation", activation, "acc")
    return (lambda gate, up: activation(gate) * up) if gated else activation


def _check_shapes(x: jax.Array, w_in: jax.Array, w_out: jax.Array, split: Split | None) -> tuple[int, ...]:
    """Raises unless the three shapes fit together, and returns the shape of the first product."""
    for name, array, rank in (("x", x, 1), ("w_in", w_in, 2), ("w_out", w_out, 2)):
        if array.ndim < rank:
            raise ValueError(f"{name} has shape {array.shape}, and must have at least {rank} axes")
    if x.shape[-1] != w_in.shape[-2]:
        raise ValueError(f"x has shape {x.shape} and w_in has shape {w_in.shape}: w_in must have {x.shape[-1]} rows")
    if split is not None:
        gating.check_columns("w_in", w_in, False, split)
    width = w_in.shape[-1] // (1 if split is None else 2)
    if w_out.shape[-2] != width:
        raise ValueError(
            f"w_in has shape {w_in.shape} with split={split!r}, and w_out has shape {w_out.shape}: "
            f"w_out must have {width} rows"
        )
    return shapes.matmul(x.shape, w_in.shape, False, False).shape
