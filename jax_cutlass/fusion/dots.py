"""Turns JAX's dots, dense or ragged, and its convolutions into products."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jax_cutlass.attention import unfused
from jax_cutlass.fusion import cotangents
from jax_cutlass.ir.program import DOTS, Program, Step, Value, cast
from jax_cutlass.lowering.target import Target
from jax_cutlass.primitives import precisions, references
from jax_cutlass.primitives.product import Choice, Product, product_p, rewrite_products, spec_of_dot, with_spec
from jax_cutlass.primitives.variant import DENSE
from jax_cutlass.variants.conv import from_lax
from jax_cutlass.variants.ragged.from_lax import spec_of_ragged_dot, with_common_dtypes

_PARAMS = {"dimension_numbers", "ragged_dot_dimension_numbers", "precision", "preferred_element_type", "out_sharding"}


def with_products(program: Program, choice_of: Callable[[Step], Choice | None]) -> Program:
    """Replaces the dots and convolutions that have a choice by products, where a product can express them."""
    steps = [_converted(step, choice) if (choice := choice_of(step)) else step for step in program.steps]
    makers = program.makers()
    steps = [_in_place(step, makers) if step.primitive is product_p and choice_of(step) else step for step in steps]
    return replace(program, steps=steps).pruned()


def with_kernel_operands(program: Program, target: Target) -> Program:
    """Gives the products operands in the dtypes that kernels take, and folds in what kernels do as they read them.

    That includes conjugations, so the result can no longer be differentiated.
    """
    program = with_common_dtypes(cotangents.in_float16(program))
    program = rewrite_products(program, _in_one_dtype) if target.gpu else program
    makers = program.makers()

    def folded(step: Step, spec: Product, steps: list[Step]) -> Step:
        return _in_place(_without_conjugates(_in_place(step, makers), makers), makers)

    return rewrite_products(program, folded).pruned()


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
    if step.name not in DOTS or unfused.reason_of(step.origin):
        return step
    operands, result = [value.aval for value in step.inputs], step.outputs[0].aval
    if refusal(operands, result, step.params):
        return step
    if step.name == from_lax.NAME:
        spec = from_lax.spec_of_convolution(operands, result, step.params, choice)
    else:
        spec = (spec_of_dot if len(operands) == 2 else spec_of_ragged_dot)(operands, result.dtype, step.params, choice)
    return Step(product_p, {"spec": spec}, step.inputs[: 2 + len(spec.variant.operands)], step.outputs, step.origin)


def _in_one_dtype(step: Step, spec: Product, steps: list[Step]) -> Step:
    """Converts the operands of a dense product of two dtypes, as JAX would when it lowers the dot."""
    lhs, rhs = (value.aval.dtype for value in step.inputs[:2])
    if spec.variant != DENSE or spec.implementation == "xla" or DENSE.converted_dtypes(lhs, rhs) == (lhs, rhs):
        return step
    named = (each for each in (lhs, rhs) if precisions.rounds_to(each.name, spec.precision))
    dtype = next(named, references.computed_dtype(lhs, rhs, spec))
    if dtype not in (lhs, rhs) or precisions.refusal(dtype.name, spec.precision):
        return step
    inputs = [value if value.aval.dtype == dtype else cast(value, dtype, steps) for value in step.inputs]
    return replace(with_spec(step, widened=("left" if lhs != dtype else "right",)), inputs=inputs)


def _in_place(step: Step, makers: Mapping[Value, Step]) -> Step:
    """Folds transposes of the operands, and a reversal of a filter, into the product, which reads them in place."""
    return without_transposes(from_lax.without_reversal(without_transposes(step, makers), makers), makers)


def without_transposes(step: Step, makers: Mapping[Value, Step]) -> Step:
    """Returns the product with the transposes that make its operands folded into its axis labels."""
    spec = step.params["spec"]
    operands, labels = list(step.inputs), [spec.lhs, spec.rhs]
    for side in range(2):
        while (maker := makers.get(operands[side])) and maker.name == "transpose":
            operands[side] = maker.inputs[0]
            labels[side] = tuple(label for _, label in sorted(zip(maker.params["permutation"], labels[side])))
    is_same = operands == list(step.inputs)
    return (step if is_same else with_spec(step, lhs=labels[0], rhs=labels[1])).reading(operands)


def _without_conjugates(step: Step, makers: Mapping[Value, Step]) -> Step:
    """Returns the product with the conjugations that make its operands folded into its spec."""
    operands, conjugates = list(step.inputs), list(step.params["spec"].conjugates)
    for side in range(2):
        if (maker := makers.get(operands[side])) and maker.name == "conj" and maker.inputs[0].aval.dtype.kind == "c":
            operands[side], conjugates[side] = maker.inputs[0], not conjugates[side]
    return replace(with_spec(step, conjugates=tuple(conjugates)), inputs=operands)
