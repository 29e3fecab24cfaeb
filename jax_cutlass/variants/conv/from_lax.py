"""Turns JAX's convolutions into products."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jax_cutlass.ir.program import Step, Value
from jax_cutlass.plan.layout import Labels
from jax_cutlass.primitives.product import Choice, Product, padded
from jax_cutlass.variants.conv.variant import Conv
from jax_cutlass.variants.conv.windows import FILTER, IMAGE, RESULT, Convolution, Grouping, Window

NAME = "conv_general_dilated"
PARAMS = {"window_strides", "padding", "lhs_dilation", "rhs_dilation", "feature_group_count", "batch_group_count"}
_IMAGES, _CHANNELS, _FEATURES, _IMAGE_CHANNELS = range(4)  # The windows' labels come after these.


def window_labels(axis: int) -> tuple[int, int, int]:
    return 4 + 3 * axis, 5 + 3 * axis, 6 + 3 * axis


def labelled(windows: Sequence[Window], groups: int, channels: int, features: int) -> tuple[list[Labels], Convolution]:
    """Returns the labels of the image, the filter and the result, with channels last, and their convolution.

    `channels` are the filter's.
    """
    grouping = (
        Grouping(groups, _IMAGE_CHANNELS, _CHANNELS, _FEATURES, (channels, features // groups)) if groups > 1 else None
    )
    indices, taps, positions = ([window.labels[part] for window in windows] for part in (IMAGE, FILTER, RESULT))
    image = (_IMAGES, *indices, _IMAGE_CHANNELS if grouping else _CHANNELS)
    return [image, (*taps, _CHANNELS, _FEATURES), (_IMAGES, *positions, _FEATURES)], Convolution(
        tuple(windows), grouping=grouping
    )


def spatial_extents(operands: Sequence[Any], params: Mapping[str, Any]) -> list[Any]:
    return [x.shape[axis] for x, axes in zip(operands, params["dimension_numbers"]) for axis in axes[2:]]


def spec_of_convolution(operands: Sequence[Any], result: Any, params: Mapping[str, Any], choice: Choice) -> Product:
    """Returns the spec of a `conv_general_dilated`.

    A wgrad is recognised as JAX writes it: with the batch inside the channels, and a window larger than the result.
    """
    if any(stride < 1 for stride in params["window_strides"]):  # JAX checks this only when it lowers its own primitive.
        strides = tuple(map(int, params["window_strides"]))
        raise ValueError(f"window_strides={strides} is not allowed: a convolution needs a positive stride on each axis")
    numbers, by_features, by_batch = (
        params[x] for x in ("dimension_numbers", "feature_group_count", "batch_group_count")
    )
    shapes = [[x.shape[axis] for axis in axes] for x, axes in zip((*operands, result), numbers)]
    steps = zip(params["window_strides"], params["rhs_dilation"], params["lhs_dilation"], params["padding"])
    windows = [
        Window(window_labels(axis), extents, int(stride), int(dilation), int(image_dilation), int(low))
        for axis, (extents, (stride, dilation, image_dilation, (low, _))) in enumerate(
            zip(zip(*(x[2:] for x in shapes)), steps)
        )
    ]
    span = math.prod((*shapes[1][2:], *params["rhs_dilation"]))
    turned = numbers.lhs_spec[0] > numbers.lhs_spec[1] and span >= math.prod(shapes[2][2:])
    if by_batch > 1 or (by_features == 1 and turned and operands[0].dtype.itemsize > 1):
        windows = [replace(window.exchanged, labels=window.labels) for window in windows]
        (image, filter, out), convolution = labelled(windows, by_batch, *shapes[2][:2])
        arrays = [(image[-1], *image[:-1]), (out[-1], *out[:-1]), (*filter[-2:], *filter[:-2])]
        convolution = convolution.permuted(IMAGE, RESULT, FILTER)
    else:
        (image, filter, out), convolution = labelled(windows, by_features, *shapes[1][1::-1])
        arrays = [(image[0], image[-1], *image[1:-1]), (*filter[:-3:-1], *filter[:-2]), (out[0], out[-1], *out[1:-1])]
    lhs, rhs, out = (tuple(own[index] for index in np.argsort(axes)) for own, axes in zip(arrays, numbers))
    sharding = padded(result.sharding, result.ndim) if result.sharding.mesh.explicit_axes else None
    spec = Product(lhs, rhs, out, result.dtype, params["precision"], sharding=sharding, **vars(choice))
    return replace(spec, variant=Conv(convolution))


def without_reversal(step: Step, makers: Mapping[Value, Step]) -> Step:
    """Returns the step with any reversal of its filter folded in, so that a kernel reads the filter where it lies."""
    spec: Product = step.params["spec"]
    if not isinstance(spec.variant, Conv) or (convolution := spec.variant.convolution).is_wgrad:
        return step
    side, windows = convolution.parts.index(FILTER), convolution.windows
    maker = makers.get(step.inputs[side])
    if maker is None or maker.name != "rev":
        return step
    labels = {(spec.lhs, spec.rhs)[side][axis] for axis in maker.params["dimensions"]}
    if not labels <= convolution.labels:
        return step
    windows = tuple(x.flipped if x.labels[FILTER] in labels else x for x in windows)
    spec = replace(spec, variant=Conv(replace(convolution, windows=windows)))
    return replace(step, params={"spec": spec}, inputs=[*step.inputs[:side], *maker.inputs, *step.inputs[side + 1 :]])
