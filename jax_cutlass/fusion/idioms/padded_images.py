"""Folds zeros that a program puts around an image, and takes off its gradient, into a convolution with narrow groups.

Flax pads a causal convolution so. XLA folds that into its own convolutions, and a direct kernel is bound by memory, so
a pass for the padding would double its time.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral

from jax_cutlass.fusion.absorbing import is_zero
from jax_cutlass.ir.program import Program, Step, Value
from jax_cutlass.primitives.product import Product, product_p
from jax_cutlass.variants.conv.direct.choice import is_narrow
from jax_cutlass.variants.conv.variant import Conv
from jax_cutlass.variants.conv.windows import FILTER, IMAGE

Margins = Sequence[tuple[int, int]]  # Each axis has so many zeros before the image, and so many after it.


def without_padding(program: Program) -> Program:
    makers, consumers, readers = program.makers(), program.consumers(), program.readers()
    steps, folded = list[Step](), set[Step]()
    for step in program.steps:
        for side in _sides_of_pixels(step):
            # A pad of no width may already have become part of the convolution before it.
            while side < 2 and (maker := makers.get(step.inputs[side])) and maker not in folded:
                if not (found := _folded(step, side, _added(maker, makers))):
                    break
                step = found.reading([maker.inputs[0] if axis == side else x for axis, x in enumerate(step.inputs)])
            while side == 2 and readers[image := step.outputs[0]] == 1 and consumers[image]:
                (reader,) = consumers[image]
                if not (found := _folded(step, side, _cut(reader, image))):
                    break
                step = replace(found, outputs=reader.outputs)
                folded.add(reader)
        steps.append(step)
    is_same = all(new is old for new, old in zip(steps, program.steps))
    return program if is_same else replace(program, steps=[x for x in steps if x not in folded]).pruned()


def _sides_of_pixels(step: Step) -> list[int]:
    """Returns which of the operands and the product are not the filter, if the step is a convolution with narrow groups.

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


def _folded(step: Step, side: int, margins: Margins | None) -> Step | None:
    """Returns the step for an image without these margins, or None if they are not all padding of its windows."""
    spec: Product = step.params["spec"]
    assert isinstance(spec.variant, Conv)
    if margins is None or not all(isinstance(x, Integral) and x >= 0 for pair in margins for x in pair):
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
    if any(min(new.forwards.paddings) < min(0, *old.forwards.paddings) for new, old in zip(windows, convolution.windows)):
        return None  # XLA would slice the image instead, if it ran the convolution.
    variant = Conv(replace(convolution, windows=tuple(windows)))
    return replace(step, params={"spec": replace(spec, variant=variant)})
