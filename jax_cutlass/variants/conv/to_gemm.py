"""Replaces a convolution by a plain product where that is faster: its windows tile an array, or features are few."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import cast

import jax
import numpy as np
from jax import lax

from jax_cutlass.ir.program import Program, Step, emit
from jax_cutlass.lowering import accuracy
from jax_cutlass.plan.layout import Labels
from jax_cutlass.plan.maths import STAGE_LINE_BYTES
from jax_cutlass.plan.problem import ceil_div
from jax_cutlass.primitives.product import Product, product_p
from jax_cutlass.primitives.variant import DENSE
from jax_cutlass.runtime import environment
from jax_cutlass.variants.conv.axes import MAX_TMA_STRIDE
from jax_cutlass.variants.conv.images import MAX_PHASES
from jax_cutlass.variants.conv.variant import Conv
from jax_cutlass.variants.conv.windows import FILTER, IMAGE, RESULT, Convolution, Window
from jax_cutlass.variants.ragged.groups import aligned

_FEW_CHANNELS = 32
# Up to these, each tap's sums take less time to write than lines take to read.
_FEATURES_PER_LINE, _MOST_FEATURES = 4, 16
_LEAST_LINES = 2**20  # If a kernel would read this many lines, another pass is worth its launch.
_MOST_GROWTH = 6  # The taps' sums may have this many times the image's bytes.


def prepared(program: Program) -> Program:
    """Returns the program with each convolution in the form that is fastest on a GPU."""
    steps: list[Step] = []
    for step in program.steps:
        if step.primitive is not product_p or not isinstance(step.params["spec"].variant, Conv):
            steps.append(step)
        elif function := _replacement(step):
            emit(lambda *x, function=function: [function(x)], step.inputs, step, steps)
            steps[-1] = replace(steps[-1], outputs=step.outputs)
        else:
            steps.append(replace(step, params={"spec": replace(step.params["spec"], rounds=_may_round(step, program))}))
    return replace(program, steps=steps)


def _convolution(spec: Product) -> Convolution:
    return cast(Conv, spec.variant).convolution


def _may_round(step: Step, program: Program) -> bool:
    """Returns whether XLA may round the convolution's sums to 16 bits, since no wider result depends on them."""
    shown = program.downstream(step.outputs).intersection(program.outputs)
    return step.params["spec"].implementation != "xla" and all(x.aval.dtype.itemsize <= 2 for x in shown)


def _replacement(step: Step) -> Callable[[Sequence[jax.Array]], jax.Array] | None:
    """Returns a function that computes the convolution faster by a plain product, or None if there is none."""
    spec: Product = step.params["spec"]
    convolution = _convolution(spec)
    shapes = (x for value in (*step.inputs, *step.outputs) for x in value.aval.shape)
    sizes = dict(zip(spec.lhs + spec.rhs + spec.out, shapes))
    if convolution.grouping or spec.implementation == "xla" or environment.disabled():
        return None
    if 0 in sizes.values() or not all(isinstance(x, int) for x in convolution.sizes.values()):
        return None
    if accuracy.allows_tf32(step.inputs[0].aval.dtype.name, spec) and accuracy.avoids_tensor_cores(spec, sizes):
        return None  # A plain product would run in TF32.
    if tiling := _tiling(spec, sizes):
        return functools.partial(_by_patches, spec=replace(spec, variant=Conv(tiling)), sizes=sizes)
    spec = replace(spec, variant=Conv(convolution.oriented))
    if _has_few_features(spec, sizes, [value.aval.dtype for value in step.inputs]):
        return functools.partial(_tap_by_tap, spec=spec, sizes=sizes)
    return None


def _tiling(spec: Product, sizes: Mapping[int, int]) -> Convolution | None:
    """Returns the convolution in the form whose windows tile its image, if it has one and a plain product is faster."""
    convolution = _convolution(spec)
    for each in (convolution, convolution.mirrored):
        if all(window.tiles for window in each.windows):
            taps = [window.extents[FILTER] for window in each.windows]
            image, _, result = Conv(each).by_parts(spec)
            channels = math.prod(sizes[x] for x in image if x not in result and x not in each.labels)
            unwieldy = channels < _FEW_CHANNELS or max(taps, default=1) > MAX_TMA_STRIDE or math.prod(taps) > MAX_PHASES
            if math.prod(taps) == 1 or (unwieldy and spec.sharding is None):
                return each
    return None


def _by_patches(operands: Sequence[jax.Array], spec: Product, sizes: Mapping[int, int]) -> jax.Array:
    """Computes a convolution whose windows tile its image as a plain product of patches.

    Each index splits into a position and a tap. XLA moves each patch's entries together, and writes none of them twice.
    """
    convolution = _convolution(spec)
    windows, parts, (image, filter, result) = convolution.windows, convolution.parts, Conv(convolution).by_parts(spec)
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
        """Reorders the axes by a reshape, since a transpose would be folded into the product again."""
        if old == new:
            return array
        return lax.reshape(array.reshape([sizes[x] for x in old]), [sizes[x] for x in final], [*map(old.index, new)])

    labels = {IMAGE: patches, FILTER: tuple(x for x in filter if x not in single), RESULT: result}
    lhs, rhs, out = (labels[part] for part in parts)
    sharding = spec.sharding
    if sharding and parts[2] == FILTER:
        sharding = sharding.update(spec=jax.P(*(x for x, label in zip(sharding.spec, filter) if label not in single)))
    prepared = {
        IMAGE: lambda array: moved(array, split, patches, patches).reshape([sizes[x] for x in patches]),
        FILTER: lambda array: lax.squeeze(lax.rev(array, backwards), dropped),
        RESULT: lambda array: array,
    }
    spec = replace(spec, lhs=lhs, rhs=rhs, out=out, variant=DENSE, sharding=sharding)
    sums = product_p.bind(*(prepared[part](array) for part, array in zip(parts, operands)), spec=spec)
    if parts[2] == FILTER:
        return lax.rev(lax.expand_dims(sums, dropped), backwards)
    return moved(sums, patches, split, image).reshape([sizes[x] for x in image]) if parts[2] == IMAGE else sums


def _has_few_features(spec: Product, sizes: Mapping[int, int], dtypes: Sequence[np.dtype]) -> bool:
    """Returns whether `_tap_by_tap` is faster. That depends on the batch, so batch invariance rules it out."""
    convolution = _convolution(spec)
    windows, (image, filter, result) = convolution.windows, Conv(convolution).by_parts(spec)
    if convolution.is_wgrad or any(x.stride > 1 for x in windows) or spec.sharding or environment.batch_invariant():
        return False
    if dtypes[0] != dtypes[1] or any(x.name not in ("bfloat16", "float16", "float32") for x in (dtypes[0], spec.dtype)):
        return False
    if not all(isinstance(x, int) for x in sizes.values()):
        return False
    features = math.prod(sizes[x] for x in filter if x in result and x not in image)
    channels = math.prod(sizes[x] for x in filter if x in image and x not in result)
    taps, pixel_bytes = math.prod(x.extents[FILTER] for x in windows), channels * dtypes[0].itemsize
    lines, pixels = ceil_div(pixel_bytes, STAGE_LINE_BYTES), math.prod(sizes[x] for x in image) // channels
    is_few = features <= min(_FEATURES_PER_LINE * pixel_bytes / STAGE_LINE_BYTES, _MOST_FEATURES)
    return is_few and 4 * taps * features <= _MOST_GROWTH * pixel_bytes and pixels * taps * lines >= _LEAST_LINES


def _tap_by_tap(operands: Sequence[jax.Array], spec: Product, sizes: Mapping[int, int]) -> jax.Array:
    """Computes each pixel's sums for every tap by one product, which reads the image once. XLA shifts and adds them."""
    convolution = _convolution(spec)
    windows, (image, filter, result) = convolution.windows, Conv(convolution).by_parts(spec)
    summed = tuple(x for x in filter if x in image and x not in result)
    kept = tuple(x for x in filter if x not in summed)
    labels = (*kept, *(x for x in image if x not in filter))
    pixels, weights = operands if convolution.parts[0] == IMAGE else operands[::-1]
    plain = replace(spec, lhs=image, rhs=kept + summed, out=labels, variant=DENSE, for_gain=False)
    plain = replace(plain, dtype=np.dtype("float32"), narrow_dtype=None)
    sums = product_p.bind(pixels, aligned(weights, filter, plain.rhs), spec=plain)
    for window in windows:
        sums = _shifted_and_added(sums, labels.index(window.labels[FILTER]), labels.index(window.labels[IMAGE]), window)
    # Each tap's label now counts phases. Fused with their interleaving, the reads above would be scattered.
    halves = {x.labels[RESULT]: (x.labels[IMAGE], x.labels[FILTER]) for x in windows}
    sums = aligned(lax.optimization_barrier(sums), labels, tuple(x for y in result for x in halves.get(y, (y,))))
    whole = {x.labels[RESULT]: ceil_div(x.extents[RESULT], x.image_dilation) * x.image_dilation for x in windows}
    sums = sums.reshape([whole.get(x, sizes[x]) for x in result])
    return lax.slice(sums, [0] * len(result), [sizes[x] for x in result]).astype(spec.dtype)


def _shifted_and_added(sums: jax.Array, taps_axis: int, axis: int, window: Window) -> jax.Array:
    """Adds one window's taps. The result has phases in place of taps, and their positions in place of pixels."""
    (extent, taps, positions), phases = window.extents, []
    length = ceil_div(positions, window.image_dilation)
    for phase in range(window.image_dilation):
        parts = []
        for tap in range(taps):
            shift, rest = divmod(phase + tap * window.dilation - window.padding, window.image_dilation)
            pads = [(-shift, length - extent + shift, 0) if x == axis else (0, 0, 0) for x in range(sums.ndim)]
            if not rest:
                parts.append(lax.pad(lax.index_in_dim(sums, tap, taps_axis), np.float32(0), pads))
        shape = [{taps_axis: 1, axis: length}.get(x, size) for x, size in enumerate(sums.shape)]
        phases.append(functools.reduce(lax.add, parts) if parts else lax.full_like(sums, 0, shape=shape))
    return lax.concatenate(phases, taps_axis)
