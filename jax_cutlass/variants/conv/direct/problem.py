"""Reduces a convolution and its epilogue to what a direct kernel's tiling depends on."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Self, cast

import jax.numpy as jnp

from jax_cutlass.backends.kernel import Draft
from jax_cutlass.epilogue.graph import Graph
from jax_cutlass.epilogue.operations import EXPONENTIALS, MOMENTS, NARROW_FLOATS
from jax_cutlass.epilogue.simplify import work
from jax_cutlass.plan import Labels
from jax_cutlass.variants.conv.windows import FILTER, IMAGE, RESULT, Convolution, Kinds, Window

if TYPE_CHECKING:
    from jax_cutlass.variants.conv.variant import Conv

DTYPES = (*NARROW_FLOATS, "float32")


class State(NamedTuple):
    """How a thread keeps a reduction: its struct in totals.cuh, its floats, and the instructions for each term."""

    struct: str
    words: int = 1
    work: int = 1


STATES = {
    **{"reduce_sum": State("Sum"), "reduce_max": State("Extreme<true>"), "reduce_min": State("Extreme<false>")},
    **{EXPONENTIALS: State("Exponentials", 2, 10), MOMENTS: State("Moments", 4, 12)},
}


class Oriented(NamedTuple):
    """A convolution with its image among the operands, and its windows in the image's order."""

    convolution: Convolution
    windows: tuple[Window, ...]
    kinds: Kinds

    @classmethod
    def of(cls, draft: Draft) -> Self:
        """The draft must be a convolution's."""
        convolution, arrays = cast("Conv", draft.fused.variant).convolution.oriented, draft.fused.arrays[:3]
        order = {label: axis for axis, label in enumerate(arrays[convolution.parts.index(IMAGE)])}
        windows = sorted(convolution.windows, key=lambda window: order.get(window.labels[IMAGE], -1))
        return cls(convolution, tuple(windows), convolution.kinds(*arrays))

    def has_pixels(self, labels: Labels) -> bool:
        return not {*labels}.isdisjoint((*self.kinds.images, *(x.labels[RESULT] for x in self.windows)))

    def has_features(self, labels: Labels) -> bool:
        return not {*labels}.isdisjoint((*self.kinds.shared, *self.kinds.features))

    def why_unfused(self, graph: Graph) -> str | None:
        """Returns why a kernel writes plain sums, and leaves the epilogue to XLA, if it does."""
        if self.convolution.is_wgrad:
            return "the pass that adds the blocks' sums can take it in"
        for output in (x for x in graph.outputs if x.reduction):
            if self.has_pixels(output.labels):
                return "a direct kernel reduces only over all pixels"
            if output.reduction not in STATES or graph.nodes[output.nodes[0]].dtype not in DTYPES:
                return "a direct kernel reduces only floats of up to 32 bits"
        return None


@dataclass(frozen=True)
class Problem:
    """The extents of a convolution, and the work for each element of its result."""

    windows: tuple[Window, ...]
    images: int
    channels: int  # These are those of one group, as the features are.
    features: int
    groups: int
    item_size: int
    is_wgrad: bool
    loads: tuple[int, ...] = ()  # The item size of each input of the epilogue that varies with the pixels.
    stores: tuple[int, ...] = ()
    held: int = 0  # The floats that a thread keeps for each feature, of other inputs and of reductions.
    work: int = 0
    reduces: bool = False

    @classmethod
    def of(cls, oriented: Oriented, draft: Draft) -> Self:
        graph, size, is_wgrad = draft.graph, draft.fused.math.item_size, oriented.convolution.is_wgrad
        images, channels, features, groups = oriented.kinds.extents(draft.layout.sizes)
        plain = oriented.windows, images, channels, features, groups, size, is_wgrad
        if oriented.why_unfused(graph):
            return cls(*plain, loads=(size,)) if is_wgrad else cls(*plain, stores=(4,))
        loads = tuple(jnp.dtype(x.dtype).itemsize for x in graph.inputs if oriented.has_pixels(x.labels))
        stores = tuple(jnp.dtype(x.dtype).itemsize for x in graph.outputs if not x.reduction)
        states = [STATES[x.reduction] for x in graph.outputs if x.reduction]
        held = len(graph.inputs) - len(loads) + sum(state.words for state in states)
        return cls(*plain, loads, stores, held, work(graph) + sum(state.work for state in states), bool(states))

    def count(self, part: int) -> int:
        """Returns how many items the image, the filter or the result has."""
        others = {IMAGE: self.images * self.channels, FILTER: self.channels * self.features}
        outside = others.get(part, self.images * self.features)
        return outside * self.groups * math.prod(window.extents[part] for window in self.windows)

    @property
    def multiplications(self) -> float:
        return (
            self.count(RESULT) * self.channels * math.prod(x.extents[FILTER] / x.image_dilation for x in self.windows)
        )

    @property
    def image_bytes(self) -> float:
        """The bytes of the image that some window covers."""
        return self.count(IMAGE) * self.item_size * math.prod(window.share_read for window in self.windows)
