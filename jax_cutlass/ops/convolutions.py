"""Turns JAX's convolutions into products, and those whose windows do not overlap into plain ones."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import lax

from jax_cutlass.epilogue.program import Program, Step, Value, inline, trace
from jax_cutlass.ops.product import Choice, Product, padded, product_p
from jax_cutlass.plan.axes import MAX_TMA_STRIDE
from jax_cutlass.plan.images import MAX_PHASES
from jax_cutlass.plan.layout import Labels
from jax_cutlass.plan.windows import FILTER, IMAGE, RESULT, Convolution, Grouping, Window

NAME = "conv_general_dilated"
PARAMS = {"window_strides", "padding", "lhs_dilation", "rhs_dilation", "feature_group_count", "batch_group_count"}
_IMAGES, _CHANNELS, _FEATURES, _IMAGE_CHANNELS = range(4)  # labels, after which come the windows'
_FEW_CHANNELS = 32


def window_labels(axis: int) -> tuple[int, int, int]:
    return 4 + 3 * axis, 5 + 3 * axis, 6 + 3 * axis


def labelled(windows: Sequence[Window], groups: int, channels: int, features: int) -> tuple[list[Labels], Convolution]:
    """The labels of the image, the filter and the result, with channels last. `channels` are the filter's."""
    grouping = (
        Grouping(groups, _IMAGE_CHANNELS, _CHANNELS, _FEATURES, (channels, features // groups)) if groups > 1 else None
    )
    indices, taps, places = ([window.labels[part] for window in windows] for part in (IMAGE, FILTER, RESULT))
    image = (_IMAGES, *indices, _IMAGE_CHANNELS if grouping else _CHANNELS)
    return [image, (*taps, _CHANNELS, _FEATURES), (_IMAGES, *places, _FEATURES)], Convolution(
        tuple(windows), grouping=grouping
    )


def spec_of_convolution(operands: Sequence[Any], result: Any, params: Mapping[str, Any], choice: Choice) -> Product:
    """One whose batch lies inside its channels is taken for a filter's gradient, which JAX writes so."""
    numbers, by_features, by_batch = (
        params[x] for x in ("dimension_numbers", "feature_group_count", "batch_group_count")
    )
    shapes = [[x.shape[axis] for axis in axes] for x, axes in zip((*operands, result), numbers)]
    steps = zip(params["window_strides"], params["rhs_dilation"], params["lhs_dilation"], params["padding"])
    windows = [
        Window(window_labels(axis), extents, int(stride), int(dilation), int(spread), int(low))
        for axis, (extents, (stride, dilation, spread, (low, _))) in enumerate(
            zip(zip(*(x[2:] for x in shapes)), steps)
        )
    ]
    if by_batch > 1 or (by_features == 1 and numbers.lhs_spec[0] > numbers.lhs_spec[1]):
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
    return replace(spec, convolution=convolution)


def params_of(spec: Product) -> dict[str, Any]:
    """Those of JAX's primitive for the forward convolution, with channels last."""
    assert spec.convolution
    windows, grouping = spec.convolution.windows, spec.convolution.grouping
    spatial = tuple(range(1, len(windows) + 1))
    image, filter = (0, len(windows) + 1, *spatial), (len(windows) + 1, len(windows), *range(len(windows)))
    return {
        "window_strides": tuple(window.stride for window in windows),
        "padding": tuple(window.forwards.paddings for window in windows),
        "lhs_dilation": tuple(window.spread for window in windows),
        "rhs_dilation": tuple(abs(window.dilation) for window in windows),
        "dimension_numbers": lax.ConvDimensionNumbers(image, filter, image),
        "feature_group_count": grouping.count if grouping else 1,
        "batch_group_count": 1,
    }


def without_reversal(step: Step, makers: Mapping[Value, Step]) -> Step:
    """The convolution reads a reversed filter where it lies."""
    spec: Product = step.params["spec"]
    if spec.convolution is None or spec.convolution.sums_places:
        return step
    side, windows = spec.convolution.parts.index(FILTER), spec.convolution.windows
    maker = makers.get(step.inputs[side])
    if maker is None or maker.name != "rev":
        return step
    labels = {(spec.lhs, spec.rhs)[side][axis] for axis in maker.params["dimensions"]}
    if not labels <= spec.convolution.labels:
        return step
    windows = tuple(x.flipped if x.labels[FILTER] in labels else x for x in windows)
    spec = replace(spec, convolution=replace(spec.convolution, windows=windows))
    return replace(step, params={"spec": spec}, inputs=[*step.inputs[:side], *maker.inputs, *step.inputs[side + 1 :]])


def prepared(program: Program) -> Program:
    """For a GPU. Convolutions whose windows tile an array become plain products, where that is faster."""
    steps: list[Step] = []
    for step in program.steps:
        if step.primitive is product_p and (convolution := _tiling(step)):
            spec = replace(step.params["spec"], convolution=convolution)
            plain, _ = trace(lambda *x, spec=spec: [_plain(x, spec)], [value.aval for value in step.inputs])
            inline(plain, step.inputs, steps)
            steps[-1] = replace(steps[-1], outputs=step.outputs)
        elif step.primitive is product_p and step.params["spec"].convolution:
            steps.append(replace(step, params={"spec": replace(step.params["spec"], rounds=True)}))
        else:
            steps.append(step)
    return replace(program, steps=steps)


def _tiling(step: Step) -> Convolution | None:
    """The convolution, in the form whose windows tile its image."""
    spec: Product = step.params["spec"]
    if spec.convolution is None or spec.convolution.grouping or spec.implementation == "xla":
        return None
    sizes = dict(
        zip(spec.lhs + spec.rhs + spec.out, (x for value in (*step.inputs, *step.outputs) for x in value.aval.shape))
    )
    if 0 in sizes.values() or not all(isinstance(x, int) for x in spec.convolution.sizes.values()):
        return None
    for each in (spec.convolution, spec.convolution.mirrored):
        if all(window.tiles for window in each.windows):
            taps = [window.extents[FILTER] for window in each.windows]
            image, _, result = ((spec.lhs, spec.rhs, spec.out)[each.parts.index(x)] for x in (IMAGE, FILTER, RESULT))
            channels = math.prod(sizes[x] for x in image if x not in result and x not in each.labels)
            unwieldy = channels < _FEW_CHANNELS or max(taps, default=1) > MAX_TMA_STRIDE or math.prod(taps) > MAX_PHASES
            if math.prod(taps) == 1 or (unwieldy and spec.sharding is None):
                return each
    return None


def _plain(operands: Sequence[jax.Array], spec: Product) -> jax.Array:
    """An index is a place and a tap. XLA moves each patch's entries together, which writes none of them twice."""
    assert spec.convolution
    windows, parts, arrays = spec.convolution.windows, spec.convolution.parts, (spec.lhs, spec.rhs, spec.out)
    sizes = dict(zip(spec.lhs + spec.rhs, operands[0].shape + operands[1].shape)) | spec.convolution.sizes
    image, filter = (arrays[parts.index(part)] for part in (IMAGE, FILTER))
    single = {x.labels[FILTER] for x in windows if x.extents[FILTER] == 1}
    halves = {x.labels[IMAGE]: (x.labels[RESULT], x.labels[FILTER]) for x in windows}
    split = tuple(x for label in image for x in halves.get(label, (label,)) if x not in single)
    patches = (
        split
        if len(single) == len(windows)
        else (*(x for x in split if x not in filter), *(x for x in filter if x in split))
    )
    backwards = [filter.index(x.labels[FILTER]) for x in windows if x.dilation < 0 and x.labels[FILTER] in filter]
    backwards = [axis for axis in backwards if filter[axis] not in single]
    dropped = [axis for axis, label in enumerate(filter) if label in single]

    def moved(array: jax.Array, old: Labels, new: Labels, final: Labels) -> jax.Array:
        """Not by a transpose, which would be folded into the product again."""
        if old == new:
            return array
        return lax.reshape(array.reshape([sizes[x] for x in old]), [sizes[x] for x in final], [*map(old.index, new)])

    labels = {IMAGE: patches, FILTER: tuple(x for x in filter if x not in single), RESULT: arrays[parts.index(RESULT)]}
    lhs, rhs, out = (labels[part] for part in parts)
    sharding = spec.sharding
    if sharding and parts[2] == FILTER:
        sharding = sharding.update(spec=jax.P(*(x for x, label in zip(sharding.spec, filter) if label not in single)))
    prepared = {
        IMAGE: lambda array: moved(array, split, patches, patches).reshape([sizes[x] for x in patches]),
        FILTER: lambda array: lax.squeeze(lax.rev(array, backwards), dropped),
        RESULT: lambda array: array,
    }
    spec = replace(spec, lhs=lhs, rhs=rhs, out=out, convolution=None, sharding=sharding)
    sums = product_p.bind(*(prepared[part](array) for part, array in zip(parts, operands)), spec=spec)
    if parts[2] == FILTER:
        return lax.rev(lax.expand_dims(sums, dropped), backwards)
    return moved(sums, patches, split, image).reshape([sizes[x] for x in image]) if parts[2] == IMAGE else sums
