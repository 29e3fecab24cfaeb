"""Handles the forms that the weights and the bias of a gated product can take."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import jax

from jax_cutlass.api import arguments
from jax_cutlass.primitives.gate_halves import unstack
from jax_cutlass.primitives.product import Product

Split = Literal["halves", "interleaved"]


def weights(name: str, value: Any, split: Any) -> list[jax.Array]:
    """Returns the checked weights as a list: one array, or the two of a pair."""
    arguments.choice("split", split, (None, "halves", "interleaved"))
    if not isinstance(value, tuple | list):
        return [arguments.array(name, value)]
    if len(value) != 2:
        raise TypeError(
            f"{name} must be an array or a pair of them, but it is a {type(value).__name__} of {len(value)}"
        )
    if split is not None:
        raise ValueError(f"split={split!r} divides one matrix, and {name} is a pair already: drop split")
    first, second = (arguments.array(f"{name}[{index}]", each) for index, each in enumerate(value))
    if first.shape != second.shape:
        raise ValueError(
            f"{name}[0] has shape {first.shape} and {name}[1] has shape {second.shape}: they must be equal"
        )
    return [first, second]


def biases(
    name: str, value: Any, count: int, shape: tuple[int, ...], what: str = arguments.PRODUCT
) -> list[jax.Array | None]:
    """Returns a checked bias, or None, for each of `count` weights."""
    if value is None:
        return [None] * count
    if count == 1:
        return [arguments.broadcastable(name, value, shape, what)]
    if not isinstance(value, tuple | list) or len(value) != 2:
        found = f"has shape {value.shape}" if hasattr(value, "shape") else f"is {arguments.shortened(value)}"
        raise TypeError(f"{name} {found}, and must be a pair, as the weights are. Either entry may be None")
    return [None if x is None else arguments.broadcastable(f"{name}[{i}]", x, shape, what) for i, x in enumerate(value)]


def check_columns(name: str, weight: jax.Array, transposed: bool, split: Split) -> None:
    """Raises unless the weight is a matrix whose columns can be split into two gate halves."""
    if weight.ndim < 2 or weight.shape[-1 - transposed] % 2:
        raise ValueError(
            f"{name} has shape {weight.shape}, and split={split!r} needs a matrix with an even number of "
            f"{'rows' if transposed else 'columns'}"
        )


def divided(array: jax.Array, split: Split, axis: int = -1) -> jax.Array:
    """Reshapes the axis of the columns into two, one of which indexes the gate halves. No element moves."""
    if not array.ndim:
        return array
    axis %= array.ndim
    extents = (2, array.shape[axis] // 2) if array.shape[axis] != 1 else (1, 1)
    return array.reshape(*array.shape[:axis], *_in_order(*extents, split), *array.shape[axis + 1 :])


def divided_spec(spec: Product, split: Split) -> Product:
    """Returns the spec of the product whose right operand has been reshaped by `divided`.

    Its result is reshaped likewise. The gate halves stay together in a shard.
    """
    columns, half = spec.out[-1], max(*spec.out, *spec.lhs) + 1
    both, axis = _in_order(half, columns, split), spec.rhs.index(columns)
    if sharding := spec.sharding:
        *leading, last = sharding.spec
        sharding = sharding.update(spec=sharding.spec.update(partitions=(*leading, *_in_order(None, last, split))))
    return replace(spec, rhs=spec.rhs[:axis] + both + spec.rhs[axis + 1 :], out=spec.out[:-1] + both, sharding=sharding)


def halves(totals: list[jax.Array], split: Split | None) -> Sequence[jax.Array]:
    """Returns the arguments of the epilogue: the sums of each product, or the gate halves of one that was divided."""
    return totals if split is None else unstack(totals[0], totals[0].ndim - (2 if split == "halves" else 1))


def _in_order(half: Any, columns: Any, split: Split) -> tuple[Any, Any]:
    """Orders what belongs to the axis of the gate halves and what belongs to that of their columns."""
    return (half, columns) if split == "halves" else (columns, half)
