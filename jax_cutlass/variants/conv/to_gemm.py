"""Replaces a convolution by a plain product where that suits it: its windows tile an array, or features are few."""

import functools
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jax_cutlass.ir.program import Program, Step, emit
from jax_cutlass.lowering import accuracy
from jax_cutlass.plan import Labels, ceil_div
from jax_cutlass.plan.maths import STAGE_LINE_BYTES
from jax_cutlass.primitives.product import Product, product_p, rewrite_products
from jax_cutlass.primitives.variant import DENSE
from jax_cutlass.runtime import environment
from jax_cutlass.variants.conv.axes import MAX_TMA_STRIDE
from jax_cutlass.variants.conv.images import MAX_PHASES
from jax_cutlass.variants.conv.variant import Conv
from jax_cutlass.variants.conv.windows import FILTER, IMAGE, RESULT, Convolution, Window, among
from jax_cutlass.variants.ragged.groups import aligned

_FEW_CHANNELS = 32
# Up to these, each tap's sums take less time to write than lines take to read.
_FEATURES_PER_LINE, _MOST_FEATURES = 4, 16
_LEAST_LINES = 2**20  # If a kernel would read this many lines, another pass is worth its launch.
_MOST_GROWTH = 6  # The taps' sums may have this many times the image's bytes.


class Rewrite(NamedTuple):
    """A convolution that has become a plain product."""

    original: Step
    passes: tuple[float, ...]  # The bytes that each of XLA's passes around the product reads and writes.


def prepared(program: Program, kept: Collection[Step]) -> tuple[Program, dict[Step, Rewrite]]:
    """Returns the program with plain products in place of the convolutions that suit one, except those in `kept`.

    The second result says what each new product stands for.
    """
    rewrites: dict[Step, Rewrite] = {}

    def rewrite(step: Step, spec: Product, steps: list[Step]) -> Step:
        if not isinstance(spec.variant, Conv) or step in kept:
            return step
        if (found := _replacement(step, spec, spec.variant.convolution)) is None:
            return step
        (function, passes), start = found, len(steps)
        emit(lambda *operands: [function(*operands)], step.inputs, step, steps)
        steps[-1] = replace(steps[-1], outputs=step.outputs)
        rewrites.update({x: Rewrite(step, passes) for x in steps[start:] if x.primitive is product_p})
        return steps.pop()

    return rewrite_products(program, rewrite), rewrites


def _replacement(
    step: Step, spec: Product, convolution: Convolution
) -> tuple[Callable[..., jax.Array], tuple[float, ...]] | None:
    """Returns a function that computes the convolution by a plain product, with the bytes of its passes, or None."""
    values = (*step.inputs, *step.outputs)
    sizes = dict(zip(spec.lhs + spec.rhs + spec.out, (x for value in values for x in value.aval.shape)))
    if convolution.grouping or spec.implementation == "xla" or environment.disabled():
        return None
    if 0 in sizes.values() or not all(isinstance(x, int) for x in convolution.sizes.values()):
        return None
    if accuracy.allows_tf32(step.inputs[0].aval.dtype.name, spec) and accuracy.avoids_tensor_cores(spec, sizes):
        return None  # A plain product would run in TF32.
    dtypes = [value.aval.dtype for value in step.inputs]
    for each in (convolution, convolution.mirrored):
        if _suits_patches(spec, each, sizes):
            image = values[each.parts.index(IMAGE)].aval
            moves = sum(x.extents[FILTER] > 1 for x in each.windows) > 1 or _has_channels_first(spec, each)
            copies = (2 * image.size * dtypes[0].itemsize,) if moves else ()
            return functools.partial(_by_patches, spec, each, sizes), copies
    if _has_few_features(spec, each := convolution.oriented, sizes, dtypes):
        result = step.outputs[0].aval.size
        terms = math.prod(x.extents[IMAGE] * x.extents[FILTER] / x.extents[RESULT] for x in each.windows)
        # One pass adds the taps' sums in float32, and a second puts them in order and rounds them.
        passes = 4 * result * (terms + 1), result * (4 + dtypes[0].itemsize)
        return functools.partial(_tap_by_tap, spec, each, sizes), passes
    return None


def _has_channels_first(spec: Product, convolution: Convolution) -> bool:
    """Returns whether the image ends in a spatial axis, so that the channels of a patch of several taps lie apart."""
    image, _, _ = convolution.by_parts(spec.lhs, spec.rhs, spec.out)
    return image[-1] in convolution.labels and any(x.extents[FILTER] > 1 for x in convolution.windows)


def _suits_patches(spec: Product, convolution: Convolution, sizes: Mapping[int, int]) -> bool:
    """Returns whether the convolution's windows tile its image, and a plain product is faster."""
    if not all(window.tiles for window in convolution.windows):
        return False
    taps = [window.extents[FILTER] for window in convolution.windows]
    _, channels, _, _ = Conv(convolution).kinds(spec).extents(sizes)
    unwieldy = channels < _FEW_CHANNELS or max(taps, default=1) > MAX_TMA_STRIDE or math.prod(taps) > MAX_PHASES
    return math.prod(taps) == 1 or (unwieldy and spec.sharding is None)


def _by_patches(spec: Product, convolution: Convolution, sizes: Mapping[int, int], *operands: jax.Array) -> jax.Array:
    """Computes a convolution whose windows tile its image as a plain product of patches.

    Each index splits into a position and a tap. XLA moves each patch's entries together, and writes none of them twice.
    """
    windows, parts = convolution.windows, convolution.parts
    image, filter, result = convolution.by_parts(spec.lhs, spec.rhs, spec.out)
    single = {x.labels[FILTER] for x in windows if x.extents[FILTER] == 1}
    halves = {x.labels[IMAGE]: (x.labels[RESULT], x.labels[FILTER]) for x in windows}
    split = tuple(x for label in image for x in halves.get(label, (label,)) if x not in single)
    entries_last = (*(x for x in split if x not in filter), *(x for x in filter if x in split))
    patches = split if len(single) == len(windows) else entries_last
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
    # Plain JAX would call cuDNN and not cuBLAS, so `rewriting.py` judges the gain.
    spec = replace(spec, lhs=lhs, rhs=rhs, out=out, variant=DENSE, sharding=sharding, for_gain=False)
    sums = product_p.bind(*(prepared[part](array) for part, array in zip(parts, operands)), spec=spec)
    if parts[2] == FILTER:
        return lax.rev(lax.expand_dims(sums, dropped), backwards)
    return moved(sums, patches, split, image).reshape([sizes[x] for x in image]) if parts[2] == IMAGE else sums


def _has_few_features(spec: Product, convolution: Convolution, sizes: Mapping[int, int], dtypes: list[Any]) -> bool:
    """Returns whether `_tap_by_tap` is faster. That depends on the batch, so batch invariance rules it out."""
    windows = convolution.windows
    if convolution.is_wgrad or any(x.stride > 1 for x in windows) or spec.sharding or environment.batch_invariant():
        return False
    if dtypes[0] != dtypes[1] or any(x.name not in ("bfloat16", "float16", "float32") for x in (dtypes[0], spec.dtype)):
        return False
    if not all(isinstance(x, int) for x in sizes.values()):
        return False
    images, channels, features, shared = Conv(convolution).kinds(spec).extents(sizes)
    taps, pixel_bytes = math.prod(x.extents[FILTER] for x in windows), channels * dtypes[0].itemsize
    pixels = images * shared * math.prod(x.extents[IMAGE] for x in windows)
    lines = ceil_div(pixel_bytes, STAGE_LINE_BYTES)
    is_few = features <= min(_FEATURES_PER_LINE * pixel_bytes / STAGE_LINE_BYTES, _MOST_FEATURES)
    return is_few and 4 * taps * features <= _MOST_GROWTH * pixel_bytes and pixels * taps * lines >= _LEAST_LINES


def _tap_by_tap(spec: Product, convolution: Convolution, sizes: Mapping[int, int], *operands: jax.Array) -> jax.Array:
    """Computes each pixel's sums for every tap by one product, which reads the image once. XLA shifts and adds them."""
    windows, (image, filter, result) = convolution.windows, convolution.by_parts(spec.lhs, spec.rhs, spec.out)
    summed = among(filter, image, result)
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
