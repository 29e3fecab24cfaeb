"""Relates the axes of a convolution's result to those of its reshapes, such as the groups of a group norm."""

import itertools
import math
import operator
from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax
from jax import lax

from jax_cutlass.epilogue import operations
from jax_cutlass.fusion.idioms.steps import is_fused, is_typed_whole
from jax_cutlass.ir.program import Step
from jax_cutlass.primitives.product import product_p
from jax_cutlass.primitives.region import region_p
from jax_cutlass.variants.conv.variant import Conv

Shape = tuple[int, ...]

_MIN_ELEMENTS = 2**20  # A pass over fewer elements takes no longer than the kernel that adds the partial sums.


class Piece(NamedTuple):
    """A factor of one axis of a convolution's result that is also a factor of one axis of a reshape."""

    extent: int
    own: int
    reshaped: int


Pieces = tuple[Piece, ...]


class Frame(NamedTuple):
    """The shape of a convolution's result, with the axes that count its images, and the pixels of each."""

    shape: Shape
    images: frozenset[int]
    pixels: frozenset[int]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def summed(self, all_images: bool) -> Shape:
        """Returns the axes of a sum over the pixels of each image, or of all images."""
        return tuple(sorted(self.pixels | self.images if all_images else self.pixels))

    def pieces(self, shape: Shape) -> Pieces | None:
        """Returns the factors that both shapes merge, or None if the extents of the two do not divide each other."""
        own, other = (list(itertools.accumulate(each, operator.mul)) for each in (self.shape, shape))
        ends = sorted({1, *own, *other})
        if math.prod(shape) != self.size or any(end % start for start, end in itertools.pairwise(ends)):
            return None
        return tuple(
            Piece(end // start, sum(x < end for x in own), sum(x < end for x in other))
            for start, end in itertools.pairwise(ends)
        )

    def covered(self, shape: Shape, axes: Collection[int]) -> frozenset[int]:
        """Returns the axes that lie wholly within these axes of a reshape."""
        pieces = self.pieces(shape) or ()
        return frozenset({x.own for x in pieces} - {x.own for x in pieces if x.reshaped not in axes})

    def touched(self, shape: Shape, small: Shape) -> frozenset[int]:
        """Returns the axes along which an array varies that broadcasts from the `small` shape to a reshape."""
        return frozenset(x.own for x in self.pieces(shape) or () if small[x.reshaped] > 1)


def convolution_of(region: Step) -> tuple[Step, Frame] | None:
    """Returns the product of a region with its frame, if that is a large 16-bit fprop or dgrad of a fused function."""
    if region.primitive is not region_p or not (is_fused(region) and is_typed_whole(region)):
        return None
    products = [step for step in region.params["program"].steps if step.primitive is product_p]
    if len(products) != 1:
        return None
    spec, result = products[0].params["spec"], products[0].outputs[0].aval
    if not (isinstance(spec.variant, Conv) and spec.loose and spec.implementation != "xla" and not spec.config):
        return None
    convolution, dtypes = spec.variant.convolution, {x.aval.dtype.name for x in products[0].inputs}
    if convolution.is_wgrad or result.size < _MIN_ELEMENTS or not dtypes <= {*operations.NARROW_FLOATS}:
        return None
    images, pixels = (
        frozenset(axis for axis, label in enumerate(spec.out) if label in labels and result.shape[axis] > 1)
        for labels in (spec.variant.kinds(spec).images, convolution.labels)
    )
    return (products[0], Frame(result.shape, images, pixels)) if pixels else None


def spread(frame: Frame, shape: Shape, small: Shape, array: jax.Array) -> jax.Array:
    """Returns an array that broadcasts to the frame, as this one in the `small` shape does to a reshape of that."""
    pieces, touched = frame.pieces(shape) or (), frame.touched(shape, small)
    array = lax.reshape(array, [x.extent if small[x.reshaped] > 1 else 1 for x in pieces])
    array = lax.broadcast_in_dim(array, [x.extent if x.own in touched else 1 for x in pieces], range(len(pieces)))
    return lax.reshape(array, [extent if axis in touched else 1 for axis, extent in enumerate(frame.shape)])


def finished(pieces: Pieces, done: Collection[int], axes: Sequence[int], sums: jax.Array) -> jax.Array:
    """Returns the sums over these axes of a reshape, in pieces, given those over the frame's axes that are `done`."""
    left = [x for x in pieces if x.own not in done]
    sums = lax.reshape(sums, [x.extent for x in left])
    return lax.reduce_sum(sums, [index for index, x in enumerate(left) if x.reshaped in axes])
