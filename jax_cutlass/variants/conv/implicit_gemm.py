"""Lays out a convolution as an implicit GEMM, whose A is the image in im2col order.

In an fprop or a dgrad, the rows are the result's pixels, K is one line of the image, and the first outer role has the
filter's taps. If the lines are packed, K has each tap's line in turn instead. In a wgrad, K has the pixels, and the
rows are each tap's line in turn.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

from jax_cutlass.plan import Config, Labels, Layout, Math, Needs, Placement, Problem, ceil_div
from jax_cutlass.plan.layout import CHANNEL, NEW_PAIR, OUTER, PAIR, TMA_ALIGNMENT, Array, Pad, ending_in, runs_of
from jax_cutlass.plan.maths import STAGE_LINE_BYTES, round_up
from jax_cutlass.plan.problem import Im2col
from jax_cutlass.variants.conv import images
from jax_cutlass.variants.conv.axes import Axis, axis_of, period, phase_count
from jax_cutlass.variants.conv.images import Form, Merge, Packing
from jax_cutlass.variants.conv.windows import FILTER, IMAGE, RESULT, Convolution, Kinds, Window

MAX_AXES = 3  # This is kMaxAxes in cuda/implicit_gemm.cuh.
IMAGES, LINE = "i", "c"  # These are the image's roles outside and inside those of its axes.
# If each image has tiles of its own, of about so many rows, then those may have this many times its pixels.
_TILE_ROWS, _MOST_PADDING = 128, 1.15


class Digit(NamedTuple):
    """One digit of a tile's row in a mixed radix, from which Scatter in cuda/scattered.cuh finds the array's row."""

    weight: int
    limit: int
    pitch: int
    step: int = 1
    start: int = 0
    phase_weight: int = 1


@dataclass(frozen=True, kw_only=True)
class ImplicitGemm(Layout):
    """The layout of a convolution, which also says how its A is read from the image."""

    image: Placement
    axes: tuple[Axis, ...]  # The innermost axis is first.
    images: int  # The images of one batch entry.
    form: Form
    digits: tuple[Digit, ...]  # There are none unless rows are scattered.
    batches_images: bool  # Whether each image is a batch entry, since the epilogue has an array for each.

    def place(self, array: Array) -> Placement:
        """Keeps each image's pixels outside its features, as they are where all images share the rows."""
        roles = self.roles_of(array.labels)
        if self.batches_images and {"m", "n"} <= {*roles}:
            return self.arrange(array, ending_in(ending_in(roles, "m"), "n"))
        return super().place(array)

    @property
    def image_pitch(self) -> int:
        """The distance between images, in bytes."""
        return self.image.pitch(IMAGES)

    @property
    def extents(self) -> dict[str, int]:
        """The implicit GEMM's extents, as fields of a `Problem`. `k_repeats` is the mean over the phases."""
        pixels = self.images * math.prod(axis.positions for axis in self.axes)  # Each phase has this many.
        taps = math.prod(sum(phase.taps for phase in axis.phases) for axis in self.axes)  # All phases share these.
        if self.im2col.is_wgrad:
            return {"m": taps * self.form.span, "k": pixels, "k_repeats": 1}
        if self.form.packed:
            return {"m": pixels, "k": taps * self.form.span, "k_repeats": 1}
        return {"m": pixels, "k": self.form.line, "k_repeats": max(1, ceil_div(taps, self.phases))}

    @property
    def im2col(self) -> Im2col:
        fits_tma = all(axis.fits_tma(len(self.axes)) for axis in self.axes)
        return Im2col(not self.sums_outer, self.phases > 1, fits_tma, self.form.packed)


@dataclass(frozen=True)
class ConvProblem(Problem):
    """A convolution's fprop, dgrad or wgrad, as the choice of a config sees it."""

    image: int = 0  # The count of items that one batch entry's A is read from.

    @property
    def items_of_a(self) -> int:
        return self.image

    def needs(self, config: Config) -> tuple[Needs, Needs]:
        return Needs(k_major=False, aligned=False), super().needs(config)[1]  # `lay_out` has placed the image.


def implicit_gemm_of(layout: Layout) -> ImplicitGemm:
    """Returns a layout that `lay_out` made as the subclass that it is."""
    return cast(ImplicitGemm, layout)


def lay_out(
    sizes: Mapping[int, int], given: Convolution, arrays: Sequence[Labels], math_: Math, wgmma: bool, may_pack: bool
) -> ImplicitGemm:
    """Returns the convolution's layout as an implicit GEMM.

    `arrays` are the operands, the result and then the epilogue's. `wgmma` says that a Hopper kernel may run it.
    """
    sizes = {**sizes, NEW_PAIR: 2, CHANNEL: 1}
    convolution = _oriented(given, sizes, arrays, math_)
    image, kinds = arrays[convolution.parts.index(IMAGE)], convolution.kinds(*arrays[:3])
    batched = batched_images(sizes, convolution, *arrays[:3])
    if batches := any(convolution.labels.isdisjoint(x) and not {*batched}.isdisjoint(x) for x in arrays[3:]):
        kinds = kinds._replace(images=(), shared=batched)
    count, channels, features, _ = kinds.extents(sizes)
    order = {label: axis for axis, label in enumerate(image)}
    windows = sorted(convolution.windows, key=lambda window: order.get(window.labels[IMAGE], -1))
    may_merge = len(kinds.channels) < 2 and not (convolution.is_wgrad and kinds.shared)
    packing = _packing(convolution, kinds, math_, wgmma) if may_pack else "never"
    form = images.form_of(windows, channels, features, math_, may_merge, packing)
    fills = list(map(images.filled, windows)) if images.needs_filling(convolution) else []
    windows, pads = [window for window, _ in fills] or windows, [pad for _, pad in fills]

    layout = _layout(sizes, convolution, kinds, windows, form, arrays)
    placement = _image(layout, Array(image, math_.item_size), windows, kinds, form, pads)
    axes = _axes(layout, placement, windows, form.merge)
    digits = _line_digits(windows, form, channels) if convolution.is_wgrad else _phase_digits(windows, count)
    layout = replace(layout, phases=math.prod(len(axis.phases) for axis in axes), scattered=bool(digits))
    return ImplicitGemm(
        **vars(layout), image=placement, axes=axes, images=count, form=form, digits=digits, batches_images=batches
    )


def batched_images(sizes: Mapping[int, int], convolution: Convolution, lhs: Labels, rhs: Labels, out: Labels) -> Labels:
    """Returns the labels of the images if each can be a batch entry at little cost, or else none.

    No tile then spans two images, so an epilogue can read a vector for each image, and sum over the pixels of each.
    """
    kinds = convolution.kinds(lhs, rhs, out)
    if convolution.is_wgrad or convolution.dilates_image or any(sizes[x] > 1 for x in kinds.shared):
        return ()
    pixels = math.prod(window.extents[RESULT] for window in convolution.windows)
    return kinds.images if round_up(pixels, _TILE_ROWS) <= _MOST_PADDING * pixels else ()


def _packing(convolution: Convolution, kinds: Kinds, math_: Math, wgmma: bool) -> Packing:
    """Returns when the lines of several taps should be packed into one stage."""
    summed, has_taps = convolution.is_wgrad, any(x.extents[FILTER] > 1 for x in convolution.windows)
    if not summed and (convolution.dilates_image or len(kinds.channels) > 1 or not has_taps):
        return "never"
    if wgmma and (math_.item_size == 2 or not summed):
        return "never" if math_.unit == "tf32" else "if thin"
    return "if smaller"


def _oriented(convolution: Convolution, sizes: Mapping[int, int], arrays: Sequence[Labels], math_: Math) -> Convolution:
    """Returns the convolution with the image among its operands.

    For a wgrad either operand can be the image. It is chosen so that there are no zeros to skip, and tiles are full.
    """
    if not convolution.is_wgrad:
        return convolution.oriented

    def demerits(each: Convolution) -> tuple[bool, bool]:
        _, channels, features, _ = each.kinds(*arrays[:3]).extents(sizes)
        return each.dilates_image, 2 * features <= min(channels, math_.tile_k)

    return min((convolution, convolution.mirrored), key=demerits)


def _layout(
    sizes: Mapping[int, int],
    convolution: Convolution,
    kinds: Kinds,
    windows: Sequence[Window],
    form: Form,
    arrays: Sequence[Labels],
) -> Layout:
    """Returns the layout of every array but the image."""
    summed = convolution.is_wgrad
    taps, positions = (tuple(x.labels[part] for x in windows if x.extents[part] > 1) for part in (FILTER, RESULT))
    *other_columns, columns = runs_of(kinds.features, arrays) or [()]
    outer = other_columns + runs_of(kinds.shared, arrays)
    if len(outer) > len(OUTER) - (not summed):
        columns, outer = kinds.features, [kinds.shared]
    pixels, pads = kinds.images + positions, list[Pad]()
    if summed:
        groups = {"m": taps + kinds.channels, "k": pixels}
    elif form.merge or form.packed:
        (channel,), width = kinds.channels or (CHANNEL,), form.merge.width if form.merge else form.span
        pads = [Pad(channel, high=width - sizes[channel])]
        if form.merge:
            beyond = form.span // width - sizes[taps[-1]] if form.packed else 0
            pads.append(Pad(taps[-1], high=beyond, reverses=form.merge.reversed))
        terms = taps if form.packed else taps[-1:]
        groups = {"m": pixels, "k": (*terms, *(x for x in (channel,) if x != CHANNEL or width > 1))}
    else:
        groups = {"m": pixels, "k": kinds.channels}
    if not summed:
        outer.insert(0, tuple(x for x in arrays[convolution.parts.index(FILTER)] if x in taps and x not in groups["k"]))
    groups |= {"n": columns, PAIR: (), **dict(zip(OUTER, [*outer, (), (), ()]))}
    return Layout(sizes, groups, convolution.parts[0] != IMAGE, not summed, pads=_effective(pads))


def _effective(pads: Sequence[Pad]) -> tuple[Pad, ...]:
    return tuple(pad for pad in pads if pad != Pad(pad.label))


def _image(
    layout: Layout, image: Array, windows: Sequence[Window], kinds: Kinds, form: Form, pads: Sequence[Pad]
) -> Placement:
    """Places the image, whose batch entries lie one after another or side by side in each pixel.

    TMA reads on beyond an entry's last pixel and the end of its line. Where that is along K, what it finds there must
    be zeros and not the next entry, which could hold a NaN.
    """
    channels, merge = kinds.channels or (CHANNEL,), form.merge
    if merge:
        pads = [*pads, merge.pad, Pad(channels[0], high=merge.width - layout.sizes[channels[0]])]
    pads = _effective(pads)
    kept = {*image.labels, *(pad.label for pad in pads)}
    groups = {IMAGES: kinds.images, **{str(axis): (x.labels[IMAGE],) for axis, x in enumerate(windows)}, LINE: channels}
    groups = {role: tuple(x for x in labels if x in kept) for role, labels in groups.items()}
    outer = [role for x in image.labels for role in OUTER if layout.groups[role][:1] == (x,)]
    own = replace(layout, groups={**layout.groups, **groups}, pads=pads)

    *pixels, _ = groups
    padding = 0 if merge else -own.extent(LINE) % (TMA_ALIGNMENT // image.item_size)
    beside = own.arrange(image, (*pixels, *outer, LINE), padding)
    reads_on = own.extent(LINE) * image.item_size % STAGE_LINE_BYTES and not form.packed
    if not layout.sums_outer or not (merge or beside.rearranged or reads_on):
        return beside
    return own.arrange(image, (*outer, *pixels, LINE), padding)


def _axes(layout: Layout, image: Placement, windows: Sequence[Window], merge: Merge | None) -> tuple[Axis, ...]:
    taps = layout.groups[OUTER[0]] if layout.sums_outer else ()
    axes = []
    for index, window in enumerate(windows):
        pitch, tap = image.pitch(str(index)), window.labels[FILTER]
        if merge and index == len(windows) - 1:
            window, pitch = merge.remainder, pitch * window.stride
        inner = taps[taps.index(tap) + 1 :] if tap in taps else ()
        axes.append(axis_of(window, pitch, math.prod(layout.sizes[x] for x in inner)))
    return tuple(axes[::-1])


def _line_digits(windows: Sequence[Window], form: Form, channels: int) -> tuple[Digit, ...]:
    """Returns the digits of a wgrad's rows, whose array leaves out the padding of lines and pixels."""
    merge, span = form.merge, form.span
    merged, width = (merge.window.extents[FILTER], merge.width) if merge else (1, channels)
    step, start = (-1, merged - 1) if merge and merge.reversed else (1, 0)
    if span == merged * channels and step == 1:
        return ()
    taps = math.prod(x.extents[FILTER] for x in windows) // merged
    return Digit(span, taps, merged * channels), Digit(width, merged, channels, step, start), Digit(1, channels, 1)


def _phase_digits(windows: Sequence[Window], count: int) -> tuple[Digit, ...]:
    """Returns the digits of the rows of a result whose phases take turns along each axis."""
    digits: list[Digit] = []
    weight = pitch = phases = 1
    for window in reversed(windows):
        positions = window.extents[RESULT]
        digits.insert(0, Digit(weight, positions, pitch, period(window), 0, phases))
        weight *= ceil_div(positions, period(window))
        pitch, phases = pitch * positions, phases * phase_count(window)
    return (Digit(weight, count, pitch, phase_weight=phases), *digits) if phases > 1 else ()
