"""Turns JAX's ragged dots into products, and gives those the dtypes that kernels take."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jax_cutlass.ir.program import Program, Step, emit
from jax_cutlass.plan.layout import RUNS
from jax_cutlass.primitives.product import Choice, Product, padded, rewrite_products, spec_of_dot, with_spec
from jax_cutlass.variants.ragged import groups
from jax_cutlass.variants.ragged.variant import Ragged


def spec_of_ragged_dot(operands: Sequence[Any], dtype: np.dtype, params: Mapping[str, Any], choice: Choice) -> Product:
    """Returns the spec of a `ragged_dot_general`. A ragged batch is a dense product, which takes no sizes."""
    numbers = params["ragged_dot_dimension_numbers"]
    dense = {**params, "dimension_numbers": numbers.dot_dimension_numbers, "out_sharding": None}
    spec, axis = spec_of_dot(operands, dtype, dense, choice), int(numbers.lhs_ragged_dimensions[0])
    summed, batch = (tuple(map(int, lhs)) for lhs, _ in numbers.dot_dimension_numbers)
    if axis not in batch:
        if axis in summed:
            group, alike = len(spec.lhs) + len(spec.rhs), summed
            out = (group, *spec.out)
        else:
            group = spec.rhs[numbers.rhs_group_dimensions[0]]
            alike, out = tuple(x for x in spec.lhs if x not in spec.rhs), tuple(x for x in spec.out if x != group)
        outer = batch + alike[: alike.index(axis)] if operands[2].ndim > 1 else ()
        ragged = Ragged(axis, group, (*outer, RUNS), axis in summed, groups=operands[2].shape[-1])
        spec = replace(spec, out=out, variant=ragged)
    return replace(spec, sharding=params.get("out_sharding") and padded(params["out_sharding"], len(spec.out)))


def with_common_dtypes(program: Program) -> Program:
    """Gives ragged products sizes in int32, and operands in the dtypes that their variant asks for."""

    def converted(variant: Ragged, lhs: jax.Array, rhs: jax.Array, sizes: jax.Array) -> list[jax.Array]:
        dtypes = variant.converted_dtypes(lhs.dtype, rhs.dtype)
        if dtypes != (lhs.dtype, rhs.dtype):
            lhs, rhs = lhs.astype(dtypes[0]), rhs.astype(dtypes[1])
        return [lhs, rhs, groups.as_int32(sizes)]

    def rewrite(step: Step, spec: Product, steps: list[Step]) -> Step:
        if not isinstance(spec.variant, Ragged):
            return step
        inputs = [*emit(functools.partial(converted, spec.variant), step.inputs[:3], step, steps), *step.inputs[3:]]
        sides = zip(("left", "right"), step.inputs, inputs)
        widened = tuple(side for side, old, new in sides if old.aval.dtype != new.aval.dtype)
        return replace(with_spec(step, widened=widened), inputs=inputs)

    return rewrite_products(program, rewrite)
