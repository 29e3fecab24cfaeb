"""Computes a convolution, or either of its gradients, in plain JAX."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutlass.plan import Labels
from jax_cutlass.primitives.product import Product
from jax_cutlass.primitives.references import dot_general
from jax_cutlass.primitives.variant import DENSE
from jax_cutlass.variants.conv.windows import FILTER, IMAGE, RESULT, Convolution, Window, among
from jax_cutlass.variants.ragged.groups import aligned


class _Labelled(NamedTuple):
    """An array with a label for each axis, none of which has the extent 1."""

    array: jax.Array
    labels: Labels

    def reversed(self, labels: Sequence[int]) -> "_Labelled":
        return self._replace(array=lax.rev(self.array, [self.labels.index(x) for x in labels if x in self.labels]))


def reference(lhs: jax.Array, rhs: jax.Array, spec: Product, convolution: Convolution) -> jax.Array:
    compute = functools.partial(_unsharded, spec=replace(spec, sharding=None), convolution=convolution)
    if spec.sharding is None:
        return compute(lhs, rhs)
    with jax.sharding.use_abstract_mesh(spec.sharding.mesh.abstract_mesh):
        return jax.sharding.auto_axes(compute, out_sharding=spec.sharding.spec)(lhs, rhs)


def _unsharded(lhs: jax.Array, rhs: jax.Array, spec: Product, convolution: Convolution) -> jax.Array:
    arrays = [spec.lhs, spec.rhs, spec.out]
    sizes = dict(zip(spec.lhs + spec.rhs, lhs.shape + rhs.shape)) | convolution.sizes
    shape = [sizes[label] for label in spec.out]
    if 0 in sizes.values():
        return lax.full_like(lhs, 0, spec.dtype, shape)
    if grouping := convolution.grouping:
        sizes, arrays = grouping.split_sizes(sizes), list(map(grouping.split, arrays))
    *labels, out = (tuple(x for x in array if sizes[x] != 1) for array in arrays)
    lhs, rhs = (lax.conj(x) if conjugate else x for x, conjugate in zip((lhs, rhs), spec.conjugates))
    operands = [_Labelled(x.reshape([sizes[label] for label in own]), own) for x, own in zip((lhs, rhs), labels)]
    convolution = replace(convolution, grouping=None).oriented
    image, other = operands if convolution.parts[0] == IMAGE else operands[::-1]
    spec = replace(spec, out=out, variant=DENSE, conjugates=(False, False))
    if all(jnp.issubdtype(x.dtype, jnp.inexact) for x in (lhs, rhs)):
        return _by_convolution(image, other, convolution, sizes, spec).reshape(shape)

    def by_im2col() -> jax.Array:
        whole = functools.reduce(_im2col, convolution.windows, image)
        return dot_general(whole.array, other.array, replace(spec, lhs=whole.labels, rhs=other.labels)).reshape(shape)

    if not all(jnp.issubdtype(x, jnp.integer) for x in (lhs.dtype, rhs.dtype, spec.dtype)):
        return by_im2col()
    first, second = (x._replace(array=x.array.astype(spec.dtype)) for x in (image, other))
    # XLA has no convolutions of integers for GPUs.
    return lax.platform_dependent(
        cpu=lambda: _by_convolution(first, second, convolution, sizes, spec).reshape(shape), default=by_im2col
    )


def _im2col(image: _Labelled, window: Window) -> _Labelled:
    """Returns the image with two axes, for the position and the tap, in place of the window's index."""
    (index, tap, position), (extent, taps, positions) = window.labels, window.extents
    offset = jnp.arange(positions)[:, None] * window.stride + jnp.arange(taps)[None] * window.dilation - window.padding
    entry = jnp.where((offset >= 0) & (offset % window.image_dilation == 0), offset // window.image_dilation, extent)
    rest = tuple(label for label in image.labels if label != index)
    array = aligned(image.array, image.labels, (index, *rest))
    array = jnp.take(array, entry.reshape([x for x in entry.shape if x != 1]), 0, mode="fill", fill_value=0)
    return _Labelled(array, (*(label for label, size in ((position, positions), (tap, taps)) if size != 1), *rest))


def _by_convolution(
    image: _Labelled, other: _Labelled, convolution: Convolution, sizes: Mapping[int, Any], spec: Product
) -> jax.Array:
    """Computes the product by `lax.conv_general_dilated`. A wgrad takes the other operand as its filter."""
    backwards = [window.labels[FILTER] for window in convolution.windows if window.dilation < 0]
    windows = [window.forwards for window in convolution.windows]
    if convolution.is_wgrad:
        windows = [window.exchanged for window in windows]
    else:
        other, backwards = other.reversed(backwards), []

    batch, features = among(spec.out, image.labels, other.labels), among(spec.out, other.labels, image.labels)
    channels, shared = among(image.labels, other.labels, spec.out), among(spec.out, image.labels, other.labels, True)
    by_batch = convolution.is_wgrad  # That keeps the groups beside the channels that they divide.
    indices, taps, positions = ([(x.labels[part],) for x in windows] for part in (IMAGE, FILTER, RESULT))
    grouped = [shared + batch, channels] if by_batch else [batch, shared + channels]
    lhs, lhs_axes = _merged(image, [*grouped, *indices], sizes)
    rhs, rhs_axes = _merged(other, [shared + features, channels, *taps], sizes)
    out_labels, _, out_axes = _arranged(spec.out, [batch, shared + features, *positions], sizes)

    common = lhs.dtype if lhs.dtype == rhs.dtype else jnp.result_type(_widened(lhs.dtype), _widened(rhs.dtype))
    summed = common if common == spec.dtype else jnp.result_type(_widened(common), _widened(spec.dtype))
    count = math.prod(sizes[x] for x in shared)

    def convolve(lhs: jax.Array, rhs: jax.Array, cuts: bool) -> jax.Array:
        paddings = []
        for window, axis in zip(windows, lhs_axes[2:]):
            lhs, padding = _cut(lhs, axis, window) if cuts else (lhs, window.paddings)
            paddings.append(padding)
        return lax.conv_general_dilated(
            lhs.astype(common),
            rhs.astype(common),
            [window.stride for window in windows],
            paddings,
            [window.image_dilation for window in windows],
            [window.dilation for window in windows],
            lax.ConvDimensionNumbers(lhs_axes, rhs_axes, out_axes),
            1 if by_batch else count,
            count if by_batch else 1,
            spec.precision,
            common if spec.rounds and common == spec.narrow_dtype == jnp.bfloat16 else summed,
        )

    cut, whole = (functools.partial(convolve, cuts=each) for each in (True, False))
    # The cut would be a copy, where cuDNN's own wgrad skips the image's end.
    is_skipped = convolution.is_wgrad and _hides_only_ends(windows)
    result = lax.platform_dependent(lhs, rhs, cuda=whole, default=cut) if is_skipped else cut(lhs, rhs)
    result = aligned(result.reshape([sizes[x] for x in out_labels]), out_labels, spec.out)
    result = _Labelled(result, spec.out).reversed(backwards).array
    return (result if jnp.issubdtype(spec.dtype, jnp.complexfloating) else result.real).astype(spec.dtype)


def _hides_only_ends(windows: Sequence[Window]) -> bool:
    """Returns whether a wgrad has negative padding, and only at the ends that its stride's last step leaves unread."""
    is_plain = all(x.padding >= 0 and x.image_dilation == 1 and -x.paddings[1] < x.dilation for x in windows)
    return is_plain and any(x.paddings[1] < 0 for x in windows)


def _cut(image: jax.Array, axis: int, window: Window) -> tuple[jax.Array, tuple[Any, ...]]:
    """Returns the image without what negative padding hides, and the padding that is left.

    With negative padding, XLA's CPU code can read garbage.
    """
    extent, image_dilation = image.shape[axis], window.image_dilation
    low, high = (max(0, -(padding // image_dilation)) for padding in window.paddings)
    if low + high < extent:
        left = tuple(padding + cut * image_dilation for padding, cut in zip(window.paddings, (low, high)))
        return lax.slice_in_dim(image, low, extent - high, axis=axis), left
    zeros = jnp.zeros_like(lax.slice_in_dim(image, 0, 1, axis=axis))
    return zeros, (0, (extent - 1) * image_dilation + sum(window.paddings))


def _widened(dtype: Any) -> Any:
    return dtype if dtype.itemsize >= 4 and jnp.issubdtype(dtype, jnp.inexact) else jnp.float32


def _arranged(labels: Labels, axes: Sequence[Labels], sizes: Mapping[int, Any]) -> tuple[Labels, list[Any], Labels]:
    """Returns the labels and the shape of an array with one axis for each run of labels, and where each axis is.

    The axes keep the order that they have in `labels`, so that little has to move.
    """
    runs = [tuple(x for x in run if x in labels) for run in axes]
    order = sorted(range(len(runs)), key=lambda index: labels.index(runs[index][-1]) if runs[index] else -1)
    shape = [math.prod(sizes[x] for x in runs[index]) for index in order]
    return tuple(x for index in order for x in runs[index]), shape, tuple(map(order.index, range(len(runs))))


def _merged(operand: _Labelled, axes: Sequence[Labels], sizes: Mapping[int, Any]) -> tuple[jax.Array, Labels]:
    labels, shape, order = _arranged(operand.labels, axes, sizes)
    return aligned(operand.array, operand.labels, labels).reshape(shape), order
