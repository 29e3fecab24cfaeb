"""Factors the axes of each product, so that every reshape in the work after it only merges those factors.

For `(x @ w).reshape(8, 128, 16, 64) + bias`, where the product is 1024 by 1024, the factors are 8, 128, 16 and 64.
"""

from collections.abc import Hashable, Mapping, Sequence

from jax_cutlass.epilogue.operations import REDUCTIONS, STACK, UNSTACK
from jax_cutlass.fusion import stages
from jax_cutlass.fusion.axis_factors import Factor, leaves, regrouped
from jax_cutlass.fusion.idioms.steps import is_fused, is_product, is_typed_whole
from jax_cutlass.ir import views
from jax_cutlass.ir.program import DERIVATIVE_CALLS, Order, Program, Step, Value
from jax_cutlass.lowering.dispatch import sizes_of
from jax_cutlass.variants.quantized.matching import Match, trail

_FACTORS = ("mul", "div", "select_n")  # A derivative uses the values of the forward pass in these steps.


Axes = Sequence[Sequence[Factor]]  # These are the factors of each axis of an array. One of extent 1 has none.


def extents(axes: Axes) -> list[tuple[int, ...]]:
    """Returns the extents into which each axis is split."""
    return [tuple(leaf.extent for leaf in leaves(axis)) or (1,) for axis in axes]


def factored(program: Program) -> dict[Value, Axes]:
    """Returns the factors of each product, and of each value that its epilogue could hold."""
    found: dict[Value, Axes] = {}
    shared: dict[Hashable, Axes] = {}  # The two products of a gate must be split alike.
    order, useful, makers, count = Order(), _useful(program), program.makers(), 0
    for step in program.steps:
        if is_product(step):
            (result,), spec = step.outputs, step.params["spec"]
            order.latest[result] = count = count + 1
            if is_typed_whole(step) and spec.sharding is None:
                whole, labels = _whole_labels(step, makers), zip(result.aval.shape, spec.out)
                own = [[Factor(extent, label not in whole)] if extent > 1 else [] for extent, label in labels]
                keys = [(operand, spec, result.aval) for operand in step.inputs[:2]]
                found[result] = next((shared[key] for key in keys if key in shared), own)
                shared.update(dict.fromkeys(keys, found[result]))
            continue
        latest = order.place(step)
        held = [value for value in step.inputs if order.latest.get(value) == latest]
        if held and all(value in found for value in held) and is_fused(step) and is_typed_whole(step):
            is_useless = views.is_reshape(step) and not views.is_view(step) and step.outputs[0] not in useful
            if not is_useless and (axes := _followed(step, held, found)) is not None:
                found.update(dict.fromkeys(step.outputs, axes))
    return found


def _whole_labels(product: Step, makers: Mapping[Value, Step]) -> set[int]:
    """Returns the labels that must not be split: the variant's own, and those along which blocks share a scale."""
    spec = product.params["spec"]
    found = {label for label in spec.out if not spec.variant.may_split(label)}
    for side, labels in enumerate((spec.lhs, spec.rhs)):
        if (steps := trail(product.inputs[side], makers)) and (match := Match.of(steps, labels, sizes_of(product))):
            found.update(label for each in match.scale_factors(side) for label, block in each.blocks if block > 1)
    return found


def _useful(program: Program) -> set[Value]:
    """Returns the values that an epilogue could compute something from."""
    found: set[Value] = set()
    for step in filter(is_fused, reversed(program.steps)):
        if views.is_view(step) or views.is_reshape(step):
            found.update(step.inputs if step.outputs[0] in found else ())
        elif step.name in (*REDUCTIONS, STACK, UNSTACK) or stages.is_elementwise(step):
            found.update(step.inputs)
    return found


def _followed(step: Step, held: Sequence[Value], found: dict[Value, Axes]) -> Axes | None:
    """Returns the factors of the step's results, given its inputs that come from the latest product, or else None."""
    axes, source, shape = found[held[0]], held[0].aval, step.outputs[0].aval.shape if step.outputs else ()
    if any(list(map(leaves, found[value])) != list(map(leaves, axes)) for value in held[1:]):
        return None
    if step.name == UNSTACK:
        axis = step.params["axis"]
        axes[axis][0].is_pair = True
        return [*axes[:axis], *axes[axis + 1 :]]
    if step.name == STACK:
        return [*axes[: step.params["axis"]], [Factor(2)], *axes[step.params["axis"] :]]
    if step.name == "transpose":
        return [axes[axis] for axis in step.params["permutation"]]
    if step.name == "broadcast_in_dim" and list(order := step.params["broadcast_dimensions"]) != sorted(order):
        return None
    if step.name in DERIVATIVE_CALLS and not _has_one_shape(step):
        return None
    if views.is_reshape(step) or views.is_view(step):
        return regrouped(axes, shape) if step.outputs[0].aval.size == source.size else None
    if not stages.is_elementwise(step) or shape != source.shape:
        return None
    for value in step.inputs if step.name in _FACTORS else ():
        if value in found and value.aval.shape == shape:  # In the same shape, the kernel can compute the value again.
            regrouped(axes, [extent for axis in extents(found[value]) for extent in axis])
    return axes


def _has_one_shape(call: Step) -> bool:
    """Returns whether all the arrays in a call's body are scalars or have the shape of its result."""
    body = Program(call.inputs, [call], call.outputs).undifferentiable()
    return {getattr(aval, "shape", None) for aval in body.avals()} <= {(), call.outputs[0].aval.shape}
