"""Folds zeros that a program puts around an image, and takes off its gradient, into a convolution with narrow groups.

Flax pads a causal convolution so. XLA folds that into its own convolutions, and a direct kernel is bound by memory, so
a pass for the padding would double its time.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral

from jax_cutlass.fusion.absorbing import is_zero
from jax_cutlass.ir import views
from jax_cutlass.ir.program import Program, Step, Value, reshaped
from jax_cutlass.primitives.product import Product, product_p
from jax_cutlass.variants.conv.direct.choice import is_narrow
from jax_cutlass.variants.conv.variant import Conv
from jax_cutlass.variants.conv.windows import FILTER, IMAGE

Margins = Sequence[tuple[int, int]]  # Each axis has so many zeros before the image, and so many after it.


def without_padding(program: Program) -> Program:
    makers, consumers, readers = program.makers(), program.consumers(), program.readers()
    steps, folded = list[Step](), set[Step]()

    def reader_of(value: Value) -> Step | None:
        return consumers[value][0] if readers[value] == 1 and consumers[value] else None

    def on_unpadded(step: Step, side: int) -> Step | None:
        image = step.inputs[side]
        if _is_unit_reshape(maker := makers.get(image)) and maker:
            maker = makers.get(maker.inputs[0])
        # A pad of no width may already have become part of the convolution before it.
        if maker is None or maker in folded or not (margins := _along(image, maker.outputs[0], _added(maker, makers))):
            return None
        if not (found := _folded(step, side, margins)):
            return None
        inner = reshaped(maker.inputs[0], _inner_shape(image, margins), step, steps)
        return found.reading([inner if axis == side else x for axis, x in enumerate(step.inputs)])

    def with_cut(step: Step, last: Value) -> tuple[Step, Value] | None:
        """Returns the step with the cut that follows `last`, its result in some shape, and the result of that cut."""
        passed = [reader] if _is_unit_reshape(reader := reader_of(last)) and reader else []
        if not (reader := reader_of(source := passed[0].outputs[0] if passed else last)):
            return None
        if not (margins := _along(step.outputs[0], source, _cut(reader, source))) or not (
            found := _folded(step, 2, margins)
        ):
            return None
        folded.update((*passed, reader))
        result = Value(step.outputs[0].aval.update(shape=_inner_shape(step.outputs[0], margins)))
        return replace(found, outputs=[result]), reader.outputs[0]

    for step in program.steps:
        sides, last = _sides_of_pixels(step), None
        for side in (each for each in sides if each < 2):
            while unpadded := on_unpadded(step, side):
                step = unpadded
        while 2 in sides and (cut := with_cut(step, last or step.outputs[0])):
            step, last = cut
        steps.append(step)
        if last:
            reshaped(step.outputs[0], last.aval.shape, step, steps)
            steps[-1] = replace(steps[-1], outputs=[last])
    is_same = all(new is old for new, old in zip(steps, program.steps))
    return program if is_same else replace(program, steps=[x for x in steps if x not in folded]).pruned()


def _is_unit_reshape(step: Step | None) -> bool:
    """Returns whether the step only adds or removes axes of extent 1, as `vmap` does around a convolution."""
    return step is not None and views.is_reshape(step) and views.is_view(step)


def _along(value: Value, other: Value, margins: Margins | None) -> Margins | None:
    """Returns the margins along the value's axes, given those of the same array with other axes of extent 1."""
    pairs = list(zip(margins or (), other.aval.shape))
    if not pairs or any(extent == 1 and any(pair) for pair, extent in pairs):
        return None
    long = (pair for pair, extent in pairs if extent != 1)
    return [(0, 0) if extent == 1 else next(long) for extent in value.aval.shape]


def _inner_shape(value: Value, margins: Margins) -> tuple[int, ...]:
    return tuple(int(extent - low - high) for extent, (low, high) in zip(value.aval.shape, margins))


def _sides_of_pixels(step: Step) -> list[int]:
    """Returns which of the operands and the product are not the filter, for a convolution with narrow groups.

    The gradient of an image is the result of a convolution, if JAX has differentiated the program.
    """
    variant = step.params["spec"].variant if step.primitive is product_p else None
    if not isinstance(variant, Conv) or not (grouping := variant.convolution.grouping) or step.params["spec"].sharding:
        return []
    is_static = all(isinstance(extent, int) for value in (*step.inputs, *step.outputs) for extent in value.aval.shape)
    sides = [side for side, part in enumerate(variant.convolution.parts) if part != FILTER]
    return sides if is_static and is_narrow(*grouping.extents) else []


def _added(step: Step, makers: Mapping[Value, Step]) -> Margins | None:
    if step.name != "pad" or any(between for *_, between in step.params["padding_config"]):
        return None
    value = step.inputs[1]
    while (maker := makers.get(value)) and maker.name in ("convert_element_type", "pvary"):
        value = maker.inputs[0]
    return [(low, high) for low, high, _ in step.params["padding_config"]] if is_zero(value) else None


def _cut(step: Step, image: Value) -> Margins | None:
    if step.name == "pad" and step.inputs[0] is image and not any(x for *_, x in step.params["padding_config"]):
        return [(-low, -high) for low, high, _ in step.params["padding_config"]]
    if step.name == "slice" and {*(step.params["strides"] or ())} <= {1}:
        bounds = zip(step.params["start_indices"], step.params["limit_indices"], image.aval.shape)
        return [(start, extent - limit) for start, limit, extent in bounds]
    return None


def _folded(step: Step, side: int, margins: Margins) -> Step | None:
    """Returns the step for an image without these margins, or None if they are not all padding of its windows."""
    spec: Product = step.params["spec"]
    assert isinstance(spec.variant, Conv)
    if not all(isinstance(x, Integral) and x >= 0 for pair in margins for x in pair):
        return None
    convolution, left = spec.variant.convolution, dict(zip((spec.lhs, spec.rhs, spec.out)[side], margins))
    is_image, windows = convolution.parts[side] == IMAGE, []
    for window in (x if is_image else x.mirrored for x in convolution.windows):
        (low, high), (extent, *others) = map(int, left.pop(window.labels[IMAGE])), window.extents
        padding = window.padding + low * window.image_dilation
        windows.append(replace(window, extents=(extent - low - high, *others), padding=padding))  # type: ignore[arg-type]
    if any(map(any, left.values())) or any(window.extents[IMAGE] < 1 for window in windows):
        return None
    windows = [x if is_image else x.mirrored for x in windows]
    if any(
        min(new.forwards.paddings) < min(0, *old.forwards.paddings) for new, old in zip(windows, convolution.windows)
    ):
        return None  # XLA would slice the image instead, if it ran the convolution.
    variant = Conv(replace(convolution, windows=tuple(windows)))
    return replace(step, params={"spec": replace(spec, variant=variant)})
