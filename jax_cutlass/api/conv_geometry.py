"""Checks the geometry that `conv` and its gradients are given."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import lax
from jax.export import is_symbolic_dim

from jax_cutlass.api.arguments import shortened
from jax_cutlass.plan.layout import Labels
from jax_cutlass.variants.conv import from_lax
from jax_cutlass.variants.conv.windows import Convolution, Window

Shape = tuple[Any, ...]
Steps = int | Sequence[int]
Padding = str | int | Sequence[int | tuple[int, int]]
_PADDINGS = ("SAME", "SAME_LOWER", "VALID")


@dataclass(frozen=True)
class Geometry:
    """The checked shapes, axis labels and windows of a forward convolution."""

    shapes: tuple[Shape, Shape, Shape]  # These are the shapes of the image, the filter and the result.
    labels: Sequence[Labels]
    convolution: Convolution


def group_count(value: Any) -> int:
    if not _is_integer(value) or value < 1:
        raise ValueError(f"groups={shortened(value)} is not allowed: use a positive integer")
    return int(value)


def completed(name: str, given: Any, whole: Shape) -> Shape:
    """Returns a full shape, given either all of it or only its spatial extents, which are None in `whole`."""
    count = sum(extent is None for extent in whole)
    if isinstance(given, Sequence) and len(given) in (count, len(whole)):
        spatial = iter(given if len(given) == count else (x for x, extent in zip(given, whole) if extent is None))
        shape = tuple(next(spatial) if extent is None else extent for extent in whole)
        is_sized = all(
            is_symbolic_dim(x) or (_is_integer(x) and x >= 0) for x, extent in zip(shape, whole) if extent is None
        )
        if is_sized and (len(given) == count or shape == tuple(given)):
            return tuple(int(x) if _is_integer(x) else x for x in shape)
    form = ", ".join("…" if extent is None else str(extent) for extent in whole)
    raise ValueError(f"{name}={shortened(given)} is not allowed: use {count} spatial extents, or the shape ({form})")


def geometry(image: Shape, filter: Shape, strides: Any, padding: Any, dilation: Any, groups: int) -> Geometry:
    """Checks a forward convolution's arguments against the two shapes, and returns its geometry."""
    rank, (channels, features) = len(image) - 2, filter[-2:]
    if image[-1] != channels * groups or features % groups:
        raise ValueError(
            f"the input has shape {image} and the filter {filter}, with groups={groups}: the input's channels must be "
            "the filter's times the groups, and the groups must divide the filter's features"
        )
    if not all(map(_is_integer, (*image[1:-1], *filter[:-2]))):
        raise ValueError(
            f"the input has shape {image} and the filter {filter}, and their spatial extents must be integers: "
            "conv_general_dilated takes symbolic ones"
        )
    if 0 in filter[:-2]:
        raise ValueError(f"the filter has shape {filter}, and its window must have an extent of 1 or more on each axis")
    strides, dilation = _steps("strides", strides, rank), _steps("dilation", dilation, rank)
    spans = [(taps - 1) * step + 1 for taps, step in zip(filter, dilation)]
    pairs = _pairs(padding, image[1:-1], spans, strides)
    windows = []
    for axis, (extent, taps, span, stride, step, (low, high)) in enumerate(
        zip(image[1:], filter, spans, strides, dilation, pairs)
    ):
        if extent + low + high < 0:
            raise ValueError(
                f"padding={shortened(padding)} cuts more than the {extent} entries that the input of shape {image} has "
                f"along spatial axis {axis}: the two paddings must add up to {-extent} or more"
            )
        places = max((extent + low + high - span) // stride + 1, 0)
        windows.append(Window(from_lax.window_labels(axis), (extent, taps, places), stride, step, 1, low))
    result = (image[0], *(window.extents[2] for window in windows), features)
    return Geometry((image, filter, result), *from_lax.labelled(windows, groups, channels, features))


def _is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _listed(value: Any, count: int) -> Sequence[Any]:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    return value if isinstance(value, Sequence) else [value] * count


def _steps(name: str, value: Any, rank: int) -> list[int]:
    steps = _listed(value, rank)
    if len(steps) != rank or not all(_is_integer(step) and step >= 1 for step in steps):
        raise ValueError(f"{name}={shortened(value)} is not allowed: use a positive integer, or {rank} of them")
    return list(map(int, steps))


def _pairs(padding: Any, extents: Shape, spans: Sequence[int], strides: Sequence[int]) -> Sequence[tuple[Any, Any]]:
    """Returns the padding before and after each spatial axis. `spans` are the dilated window's extents."""
    if isinstance(padding, str) and padding.upper() in _PADDINGS:
        return lax.padtype_to_pads(extents, spans, strides, padding.upper())
    pairs = [_listed(entry, 2) for entry in _listed(padding, len(extents))]
    if len(pairs) != len(extents) or not all(len(pair) == 2 and all(map(_is_integer, pair)) for pair in pairs):
        raise ValueError(
            f"padding={shortened(padding)} is not allowed: use {', '.join(map(repr, _PADDINGS))}, an integer, or "
            f"{len(extents)} integers or (before, after) pairs"
        )
    return [(int(low), int(high)) for low, high in pairs]
