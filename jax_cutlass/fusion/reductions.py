"""Decides which reductions save XLA a pass over a kernel's result."""

import math
from collections.abc import Collection

from jax_cutlass.fusion.absorbing import is_square
from jax_cutlass.fusion.surroundings import Surroundings
from jax_cutlass.ir.program import Step, Value
from jax_cutlass.lowering.dispatch import sides_of
from jax_cutlass.variants.ragged.variant import Ragged


def sums_rows(around: Surroundings, reduction: Step, product: Step, results: Collection[Value]) -> bool:
    """Returns whether the reduction runs over the rows of a result that no other elementwise step reads.

    A bias's gradient is such a reduction: XLA would read the result for nothing else.
    """
    step = reduction
    while (value := step.inputs[0]) not in results:
        step = around.makers[value]
        if not around.is_free(step) or around.uses(value) > 1:
            return False
    axes, shape = {*reduction.params["axes"]}, reduction.inputs[0].aval.shape
    is_a_side = math.prod(shape[axis] for axis in axes) in sides_of(product)
    over_rows = axes >= {*range(len(shape) - 1)} or (is_a_side and axes == {*range(len(axes))})
    return over_rows and all(each is step or each not in around.elementwise for each in around.consumers[value])


def sums_for_router(around: Surroundings, reduction: Step, product: Step) -> bool:
    """Returns whether the reduction is a dot along each row of a ragged product, as the gradient of its weight is.

    XLA would read the product for it, and the activation's inputs once more.
    """
    spec = product.params["spec"]
    is_of_rows = isinstance(spec.variant, Ragged) and not spec.variant.summed and spec.out[:1] == (spec.variant.axis,)
    is_alone = reduction.inputs[0].aval.ndim == 2 and tuple(reduction.params["axes"]) == (1,)
    terms = around.makers[reduction.inputs[0]]
    is_dot = reduction.name == "reduce_sum" and terms.name == "mul" and around.uses(terms.outputs[0]) == 1
    return is_of_rows and is_alone and is_dot


def sums_squares(around: Surroundings, reduction: Step, results: Collection[Value]) -> bool:
    """Returns whether the reduction gives the squared norm of a result.

    Gradient clipping needs that of every weight's gradient before it can update any, so it takes a pass of its own.
    """
    if reduction.name != "reduce_sum" or reduction.outputs[0].aval.size != 1:
        return False
    value, squares = reduction.inputs[0], 0
    while value not in results:
        step = around.makers[value]
        if not (is_square(step) or around.is_free(step)):
            return False
        value, squares = step.inputs[0], squares + is_square(step)
    return squares == 1
