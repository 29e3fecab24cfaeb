"""Has the ragged products of a region gather their own rows, so that XLA does not write those."""

import math
from dataclasses import replace

from jax_cutlass.epilogue.operations import NARROW_FLOATS
from jax_cutlass.ir.program import Program, Step, Value
from jax_cutlass.lowering import dispatch
from jax_cutlass.lowering.target import Target
from jax_cutlass.primitives.product import Product, product_p, rewrite_products
from jax_cutlass.variants.gathered.primitives import gather_p
from jax_cutlass.variants.gathered.variant import Gathered, refusal_of_b
from jax_cutlass.variants.ragged import kinds

MAX_ITEMS = 2**31 - 1  # A kernel counts the tokens' chunks of 16 bytes in 32 bits, with any padding.


def with_gathered_operands(program: Program, target: Target) -> Program:
    """Returns the program without each gather whose readers are all products that can do it themselves."""
    for index in range(sum(step.primitive is gather_p for step in program.steps) - 1, -1, -1):
        program = _without(program, [step for step in program.steps if step.primitive is gather_p][index], target)
    return program


def _without(program: Program, gather: Step, target: Target) -> Program:
    (tokens, indices, *_), (rows,) = gather.inputs, gather.outputs
    if not (is_read_by_kernels(program, rows, target) and tokens.aval.shape[0] > 1 and tokens.aval.size <= MAX_ITEMS):
        return program

    def gathering(step: Step, spec: Product, _: list[Step]) -> Step:
        if rows not in step.inputs:
            return step
        side, label = list(step.inputs).index(rows), max(spec.lhs + spec.rhs + spec.out) + 1
        lhs, rhs = ((label, x[1]) if index == side else x for index, x in enumerate((spec.lhs, spec.rhs)))
        spec = replace(spec, lhs=lhs, rhs=rhs, variant=Gathered(**vars(spec.variant), side=side, tokens=label))
        return replace(
            step, params={"spec": spec}, inputs=[*(tokens if x is rows else x for x in step.inputs), indices]
        )

    return rewrite_products(program, gathering).pruned()


def is_read_by_kernels(program: Program, rows: Value, target: Target) -> bool:
    """Returns whether the program reads the matrix only in ragged products whose kernels could gather it."""
    readers = program.consumers()[rows]
    return rows not in program.outputs and bool(readers) and all(_can_gather(x, rows, target) for x in readers)


def _can_gather(step: Step, rows: Value, target: Target) -> bool:
    if step.primitive is not product_p or not (ragged := kinds.plain_on_hopper(step, target)):
        return False
    spec: Product = step.params["spec"]
    if list(step.inputs).count(rows) != 1 or rows.aval.ndim != 2 or rows.aval.dtype.name not in NARROW_FLOATS:
        return False
    side, sizes = list(step.inputs).index(rows), dispatch.sizes_of(step)
    own, other = (spec.rhs, spec.lhs) if side else (spec.lhs, spec.rhs)
    has_batch = not {*own}.isdisjoint({*other} & {*spec.out})
    if own[0] != ragged.axis or has_batch or sizes[own[1]] == 1:
        return False
    if spec.config and (spec.config.family != "hopper" or refusal_of_b(spec.config)):
        return False
    columns = math.prod(sizes[label] for label in other if label not in (*own, ragged.group))
    return columns > 1
