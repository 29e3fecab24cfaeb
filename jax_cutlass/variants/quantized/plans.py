"""Holds the plan for a product of quantized values, and turns it into steps."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_cutlass.ir.program import Step, Value, conversion, emit
from jax_cutlass.plan import Labels
from jax_cutlass.plan.quantization import ScaleFactors
from jax_cutlass.primitives.product import Product, product, vary_alike
from jax_cutlass.variants.quantized.dequantize import repeat_blocks
from jax_cutlass.variants.quantized.matching import Blocks, Match
from jax_cutlass.variants.ragged import groups
from jax_cutlass.variants.ragged.group_broadcast import group_broadcast_p
from jax_cutlass.variants.ragged.variant import Ragged


class Plan(NamedTuple):
    """A product of values. Its left operand is a match too, unless it is a plain value."""

    spec: Product
    left: Match | Value
    right: Match
    # This may turn the product's operands and its spec into those of another that has the same sums.
    prepare: Callable[[Sequence[jax.Array], Product], tuple[Sequence[jax.Array], Product]] | None = None


def factors_in_loop(spec: Product, match: Match, side: int) -> tuple[ScaleFactors, ...]:
    """Returns what the main loop must apply to an operand: zero points, and scales that vary with the terms."""
    summed, given = {*spec.lhs} - {*spec.out}, match.scale_factors(side)
    return tuple(x for x in given if x.name == "zero_points" or not summed.isdisjoint(dict(x.blocks)))


def roles(spec: Product, sizes: Mapping[int, int]) -> tuple[Labels, Labels]:
    """Returns the labels of the terms and of the columns, in the order in which a kernel merges them."""
    terms, columns = ([x for x in own if x not in other] for own, other in ((spec.lhs, spec.out), (spec.out, spec.lhs)))
    return tuple(x for x in terms if sizes[x] != 1), tuple(x for x in columns if sizes[x] != 1)


def emit_plan(step: Step, plan: Plan, sizes: Sequence[Value], steps: list[Step]) -> Step:
    """Appends the planned product, and the scale factors that all its terms share. Returns the step that rounds."""
    result = step.outputs[0]
    sharding = result.aval.sharding if any(result.aval.sharding.spec) else plan.spec.sharding
    spec, operands = replace(plan.spec, sharding=sharding), (plan.left, plan.right)
    read = [x for each in operands for x in (each.arrays.values() if isinstance(each, Match) else [each])]
    inputs = list(dict.fromkeys([*read, *sizes]))
    matches = {side: each for side, each in enumerate(operands) if isinstance(each, Match)}
    owners = {factors: match for side, match in matches.items() for factors in match.scale_factors(side)}

    def scaled_sums(*arrays: jax.Array) -> list[jax.Array]:
        given = dict(zip(inputs, vary_alike(*arrays)))
        lhs, rhs = (x.values(given[x.arrays["values"]]) if isinstance(x, Match) else given[x] for x in operands)
        factors = {x: match.reshaped(x, given[match.arrays[x.name]]) for x, match in owners.items()}
        in_loop = [factors.pop(x) for x in owners if x in spec.variant.operands]
        own_sizes = [given[value] for value in sizes]
        multiplied = [lhs, rhs, *own_sizes, *in_loop]
        (lhs, rhs, *others), own = plan.prepare(multiplied, spec) if plan.prepare else (multiplied, spec)
        sums = product(lhs, rhs, own, *others).astype(jnp.float32)
        for scales, array in factors.items():
            sums *= _like_sums(array.astype(jnp.float32), scales.blocks, sums, spec, *own_sizes)
        return [sums]

    (sums,) = emit(scaled_sums, inputs, step, steps)
    return conversion(sums, result)


def _like_sums(scales: jax.Array, blocks: Blocks, sums: jax.Array, spec: Product, *sizes: jax.Array) -> jax.Array:
    """Returns the scales in a form that broadcasts to the sums. Ragged rows in no group get 0, whatever they hold."""
    labels, ragged = [label for label, _ in blocks], spec.variant if isinstance(spec.variant, Ragged) else None
    extents = dict(zip(spec.out, sums.shape)) | ({ragged.group: ragged.groups} if ragged else {})
    if any(block > 1 for _, block in blocks):
        for axis in range(scales.ndim):
            scales = groups.unsharded(scales, axis)
        scales = repeat_blocks(scales, [block for _, block in blocks], [extents[label] for label in labels])
    if ragged and ragged.group in labels:
        leading = ragged.sizes[:-1]
        wanted = (*leading, ragged.group, *(x for x in labels if x not in (*leading, ragged.group)))
        scales = jnp.broadcast_to(groups.aligned(scales, labels, wanted), [extents[label] for label in wanted])
        options = {"rows": extents[ragged.axis], "divided": None, "implementation": spec.implementation}
        scales = group_broadcast_p.bind(scales, *sizes, **options)
        labels = [ragged.axis if label == ragged.group else label for label in wanted]
    elif ragged and ragged.axis in labels:
        grouped = groups.of_rows(sizes[0], ragged.groups, extents[ragged.axis]) < ragged.groups
        mask = groups.aligned(grouped, (*ragged.sizes[:-1], ragged.axis), spec.out)
        scales, labels = jnp.where(mask, groups.aligned(scales, labels, spec.out), 0), list(spec.out)
    return groups.aligned(scales, labels, spec.out)
