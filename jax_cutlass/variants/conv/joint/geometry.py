"""Recognises a short depthwise convolution and its two gradients, however their windows were written."""

from dataclasses import replace

from jax_cutlass.ir.program import Step, Value
from jax_cutlass.primitives.product import product_p
from jax_cutlass.variants.conv.direct.problem import DTYPES
from jax_cutlass.variants.conv.variant import Conv
from jax_cutlass.variants.conv.windows import FILTER, IMAGE, RESULT, Convolution, Window

MAX_TAPS = 8


def convolution_of(step: Step) -> Convolution | None:
    """Returns the convolution of a plain depthwise product along one axis, with its image among the operands."""
    spec = step.params["spec"] if step.primitive is product_p else None
    if spec is None or not isinstance(spec.variant, Conv) or spec.config or spec.implementation == "xla":
        return None
    given, avals = spec.variant.convolution, [value.aval for value in (*step.inputs, *step.outputs)]
    is_plain = all(x.ndim == 3 and x.dtype == avals[0].dtype and all(type(n) is int for n in x.shape) for x in avals)
    if not (is_plain and avals[0].dtype.name in DTYPES and given.grouping and given.grouping.extents == (1, 1)):
        return None
    window = given.windows[0]
    is_short = window.stride == window.image_dilation == abs(window.dilation) == 1 < window.extents[FILTER] <= MAX_TAPS
    return given.oriented if is_short and min(window.extents) > 1 else None


def operand(step: Step, part: int) -> Value | None:
    """Returns the operand that plays this part in the step's convolution, if it has one."""
    convolution = convolution_of(step)
    return dict(zip(convolution.parts, step.inputs)).get(part) if convolution else None


def window_of(step: Step) -> Window:
    """Returns the one window of a step that has a convolution, without its labels."""
    convolution = convolution_of(step)
    assert convolution
    return replace(convolution.windows[0], labels=(0, 0, 0))


def belong_together(fprop: Step, dgrad: Step, wgrad: Step) -> bool:
    """Returns whether the last two are the gradients of the first for one cotangent, with any filter in the dgrad."""
    steps = fprop, dgrad, wgrad
    if not (operand(fprop, FILTER) and operand(dgrad, FILTER) and (cotangent := operand(wgrad, RESULT))):
        return False
    if operand(wgrad, IMAGE) is not operand(fprop, IMAGE) or operand(dgrad, IMAGE) is not cotangent:
        return False
    window, adjoint, summed = map(window_of, steps)
    is_alike = len({_axes(step, part) for step, part in zip(steps, (RESULT, IMAGE, RESULT))}) == 1
    is_alike = is_alike and _axes(fprop, IMAGE) == _axes(wgrad, IMAGE)
    return is_alike and window.dilation == 1 and window == summed == adjoint.mirrored.forwards


def _axes(step: Step, part: int) -> tuple[int, ...]:
    """Returns the axes of the pixels and of the batch, in the image or the result of the step's convolution."""
    convolution, spec = convolution_of(step), step.params["spec"]
    assert convolution
    labels, filter = (convolution.by_parts(spec.lhs, spec.rhs, spec.out)[x] for x in (part, FILTER))
    other = convolution.by_parts(spec.lhs, spec.rhs, spec.out)[RESULT - part]
    batch = next(axis for axis, x in enumerate(labels) if x in other and x not in filter)
    return labels.index(convolution.windows[0].labels[part]), batch
