"""Turns JAX's dots, dense or ragged, and its convolutions into products."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jax.extend.core import primitives

from jax_cutlass.fusion import cotangents
from jax_cutlass.ir.program import DOTS, Program, Step, Value
from jax_cutlass.primitives.product import Choice, product_p, spec_of_dot
from jax_cutlass.variants.conv import from_lax
from jax_cutlass.variants.ragged import from_lax as ragged
from jax_cutlass.variants.ragged.from_lax import spec_of_ragged_dot

_PARAMS = {"dimension_numbers", "ragged_dot_dimension_numbers", "precision", "preferred_element_type", "out_sharding"}


def with_products(program: Program, choice_of: Callable[[Step], Choice | None]) -> Program:
    """Replaces the dots and convolutions that have a choice by products, where a product can express them."""
    steps = [_converted(step, choice) if (choice := choice_of(step)) else step for step in program.steps]
    return without_transposes(replace(program, steps=steps), choice_of)


def refusal(operands: Sequence[Any], result: Any, params: Mapping[str, Any]) -> str | None:
    """Returns why no product can stand for a dot of these types and parameters, or None if one can."""
    known = _PARAMS | from_lax.PARAMS
    if unknown := [name for name, value in params.items() if name not in known and value is not None]:
        return f"it has the option {unknown[0]}, which kernels lack"
    # The ragged dot of jax 0.10.0 has no out_sharding.
    shardings = (params.get("out_sharding"), *(aval.sharding for aval in operands))
    if any(each is not None and (each.spec.unreduced or each.spec.reduced) for each in shardings):
        return "it has an unreduced or a reduced sharding"
    if "padding" in params and not all(isinstance(x, int | np.integer) for each in params["padding"] for x in each):
        return "its padding is symbolic"
    if "padding" in params and not all(isinstance(x, int) for x in from_lax.spatial_extents(operands, params)):
        return "a spatial extent is symbolic"
    return "its result is weakly typed" if result.weak_type else None


def _converted(step: Step, choice: Choice) -> Step:
    if step.name not in DOTS:
        return step
    operands, result = [value.aval for value in step.inputs], step.outputs[0].aval
    if refusal(operands, result, step.params):
        return step
    if step.name == from_lax.NAME:
        spec = from_lax.spec_of_convolution(operands, result, step.params, choice)
    else:
        spec = (spec_of_dot if len(operands) == 2 else spec_of_ragged_dot)(operands, result.dtype, step.params, choice)
    return replace(
        step, primitive=product_p, params={"spec": spec}, inputs=step.inputs[: 2 + len(spec.variant.operands)]
    )


def without_transposes(program: Program, is_chosen: Callable[[Step], object] = lambda _: True) -> Program:
    """Folds transposes of operands, and reversals of filters, into the chosen products, which read them in place."""
    makers = program.makers()
    transposes = {step.outputs[0]: step for step in program.steps if step.primitive is primitives.transpose_p}

    def folded(step: Step) -> Step:
        return _folded(from_lax.without_reversal(_folded(step, transposes), makers), transposes)

    steps = [folded(step) if step.primitive is product_p and is_chosen(step) else step for step in program.steps]
    return replace(program, steps=steps).pruned()


def _folded(step: Step, transposes: Mapping[Value, Step]) -> Step:
    """Returns the product with the transposes that make its operands folded into its axis labels."""
    spec = step.params["spec"]
    operands, labels = list(step.inputs), [spec.lhs, spec.rhs]
    for side in range(2):
        while transpose := transposes.get(operands[side]):
            operands[side] = transpose.inputs[0]
            labels[side] = tuple(label for _, label in sorted(zip(transpose.params["permutation"], labels[side])))
    return replace(step, params={"spec": replace(spec, lhs=labels[0], rhs=labels[1])}, inputs=operands)


def without_conjugates(program: Program) -> Program:
    """Folds conjugations of operands into the products. The result can no longer be differentiated."""
    sources = {
        x.outputs[0]: x.inputs[0] for x in program.steps if x.name == "conj" and x.inputs[0].aval.dtype.kind == "c"
    }

    def folded(step: Step) -> Step:
        spec = step.params["spec"]
        conjugates = tuple(done != (x in sources) for x, done in zip(step.inputs, spec.conjugates))
        return replace(
            step, params={"spec": replace(spec, conjugates=conjugates)}, inputs=[sources.get(x, x) for x in step.inputs]
        )

    steps = [folded(step) if step.primitive is product_p else step for step in program.steps]
    return without_transposes(replace(program, steps=steps))


def with_kernel_dtypes(program: Program) -> Program:
    """Converts operands to the dtypes that kernels take. The gradients of float16 products get float16 cotangents."""
    return ragged.with_common_dtypes(cotangents.in_float16(program))
