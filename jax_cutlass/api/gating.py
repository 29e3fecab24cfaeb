"""Handles the forms that the weights and the bias of a gated product can take."""

from dataclasses import replace
from typing import Any, Literal

import jax
from jax.sharding import NamedSharding

from jax_cutlass.api import arguments, shapes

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


def side_axis(split: Split) -> int:
    """Returns the axis of a product that indexes its gate halves, counted from the end."""
    return -2 if split == "halves" else -1


def divided(array: jax.Array, split: Split, axis: int = -1) -> jax.Array:
    """Reshapes the axis of the columns into two, one of which indexes the gate halves. No element moves."""
    if not array.ndim:
        return array
    axis %= array.ndim
    extents = (2, array.shape[axis] // 2) if array.shape[axis] != 1 else (1, 1)
    return array.reshape(
        *array.shape[:axis], *(extents if split == "halves" else extents[::-1]), *array.shape[axis + 1 :]
    )


def divided_labels(matmul: shapes.Matmul, split: Split) -> shapes.Matmul:
    """Returns the axis labels of the product whose right operand has been reshaped by `divided`."""
    columns, half = matmul.out[-1], max(*matmul.out, *filter(None, matmul.lhs)) + 1
    both = (half, columns) if split == "halves" else (columns, half)
    axis = matmul.rhs.index(columns)
    return replace(matmul, rhs=(*matmul.rhs[:axis], *both, *matmul.rhs[axis + 1 :]), out=matmul.out[:-1] + both)


def divided_sharding(sharding: NamedSharding, split: Split) -> NamedSharding:
    """Returns the sharding of a result whose columns are reshaped by `divided`. The gate halves stay together."""
    *leading, columns = sharding.spec
    last = (None, columns) if split == "halves" else (columns, None)
    return sharding.update(spec=sharding.spec.update(partitions=(*leading, *last)))
