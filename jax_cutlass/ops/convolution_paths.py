"""What kernels cannot do for a convolution, and where XLA is faster."""

import math
from collections.abc import Mapping

import jax.numpy as jnp

from jax_cutlass import kernels
from jax_cutlass.ops.product import Product
from jax_cutlass.plan.layout import GROUP, Labels
from jax_cutlass.plan.unfolding import MAX_AXES
from jax_cutlass.plan.windows import FILTER, IMAGE, RESULT

# Of the pixels of an array, the entries of a filter for one feature, and any position along an axis.
MAX_COUNT = 2**30
_NARROW_GROUP = 32


def why_unsupported(spec: Product, sizes: Mapping[int, int], dtype: str) -> str | None:
    assert spec.convolution
    windows, parts, arrays = spec.convolution.windows, spec.convolution.parts, (spec.lhs, spec.rhs, spec.out)
    if not 1 <= len(windows) <= MAX_AXES:
        return f"it has {len(windows)} spatial axes, and kernels take 1 to {MAX_AXES}"
    if spec.convolution.sums_places and jnp.dtype(dtype).itemsize == 1:
        return f"it is a filter's gradient, which kernels do not compute in {dtype}"
    image, filter, result = ({*arrays[parts.index(part)]} for part in (IMAGE, FILTER, RESULT))
    images = math.prod(sizes[x] for x in image & result)
    widths = (math.prod(sizes[x] for x in filter & each) for each in (image, result))
    counts = [images * math.prod(x.extents[part] + x.spread + x.stride for x in windows) for part in (IMAGE, RESULT)]
    counts += [(max(widths) + 64) * math.prod(x.extents[FILTER] for x in windows), *(4 * x.reach for x in windows)]
    return f"it counts to {max(counts)}, which is over the limit of {MAX_COUNT}" if max(counts) > MAX_COUNT else None


def why_unreduced(spec: Product, sizes: Mapping[int, int], labels: Labels) -> str | None:
    assert spec.convolution
    convolution = spec.convolution.oriented
    if convolution.sums_places or convolution.spreads:
        return "it reduces a filter's gradient or a transposed convolution"
    filter = (spec.lhs, spec.rhs)[convolution.parts.index(FILTER)]
    columns = {*filter, *([spec.convolution.grouping.image_channels] if spec.convolution.grouping else [])}
    pixels = {x for x in spec.out if x not in columns and sizes[x] != 1}
    return (
        None if pixels.isdisjoint(labels) or pixels <= {*labels} else "it reduces only some of a convolution's pixels"
    )


def why_slower(spec: Product, kernel: kernels.Kernel, bare: bool) -> str | None:
    """`bare` says that nothing fuses into it."""
    assert spec.convolution and kernel.unfolding
    sizes, problem = kernel.layout.sizes, kernel.problem
    if GROUP in sizes and min(kernel.unfolding.line, problem.n) < _NARROW_GROUP:
        return "XLA is faster for depthwise convolutions, and for others with few channels in a group"
    return None
