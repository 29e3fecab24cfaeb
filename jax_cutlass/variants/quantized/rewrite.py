"""Rewrites each product of dequantized arrays into a product of their values, which a kernel reads as they are.

Scales that are the same for all terms multiply the sums, and so join the epilogue. The others become operands.
"""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp

from jax_cutlass.epilogue.operations import NARROW_FLOATS
from jax_cutlass.ir.program import Program, Step, Value, conversion, emit, has_effects
from jax_cutlass.lowering import dispatch
from jax_cutlass.lowering.target import Target
from jax_cutlass.plan.maths import FLOAT8
from jax_cutlass.plan.quantization import BLOCK_UNIT, MICROSCALED, ScaleFactors
from jax_cutlass.primitives import precisions
from jax_cutlass.primitives.product import Product, Quantizer, product, product_p, vary_alike
from jax_cutlass.primitives.variant import DENSE
from jax_cutlass.variants.conv.variant import Conv
from jax_cutlass.variants.quantized.dequantize import dequantize_p, repeat_blocks
from jax_cutlass.variants.quantized.matching import Blocks, Match, trail
from jax_cutlass.variants.quantized.variant import Quantized
from jax_cutlass.variants.ragged import groups
from jax_cutlass.variants.ragged.group_broadcast import group_broadcast_p
from jax_cutlass.variants.ragged.variant import Ragged

_MAX_INT8_TERMS = 2**17 - 1  # A sum of this many cannot overflow int32.


def with_quantizers(program: Program) -> Program:
    """Quantizes the operands of the products that ask for it, with one scale for all the terms of a sum."""

    def rounded(array: jax.Array, quantizer: Quantizer, block: tuple[int, ...]) -> list[jax.Array]:
        return [quantizer(array, block)]

    makers, steps = program.makers(), list[Step]()
    for step in program.steps:
        spec = step.params["spec"] if step.primitive is product_p else None
        if spec and spec.quantizer:
            inputs = list(step.inputs)
            for side, (value, labels) in enumerate(zip(inputs, (spec.lhs, spec.rhs))):
                if jnp.issubdtype(value.aval.dtype, jnp.floating) and not trail(value, makers):
                    block = tuple(1 if label in spec.out else -1 for label in labels)
                    (inputs[side],) = emit(
                        functools.partial(rounded, quantizer=spec.quantizer, block=block), [value], step, steps
                    )
            step = replace(step, params={"spec": replace(spec, quantizer=None)}, inputs=inputs)
        steps.append(step)
    return program if steps == list(program.steps) else _merged(replace(program, steps=steps))


def on_values(program: Program, target: Target) -> Program:
    """Returns the program with each product of dequantized arrays reading their values, where a kernel can."""
    if not (target.gpu and any(step.primitive is dequantize_p for step in program.steps)):
        return program
    program = _with_narrow_cotangents(program)
    makers, steps = program.makers(), list[Step]()
    for step in program.steps:
        quantized = step.primitive is product_p and any(trail(value, makers) for value in step.inputs[:2])
        if quantized and dispatch.fallback_reason(_on_any_path(step), target) is None:
            _rewrite(step, makers, target, steps)
        else:
            steps.append(step)
    return _merged(replace(program, steps=steps))


def _with_narrow_cotangents(program: Program) -> Program:
    """Rounds the cotangent for a bfloat16 activation's gradient, so that XLA need not dequantize the weight."""
    makers, steps = program.makers(), list[Step]()
    for step in program.steps:
        spec = step.params["spec"] if step.primitive is product_p else None
        if spec and spec.derived and spec.implementation != "xla" and not precisions.is_full(spec.precision):
            cotangent, weight, *others = step.inputs
            plain = (
                cotangent.aval.dtype == jnp.float32
                and not trail(cotangent, makers)
                and not isinstance(spec.variant, Conv)
            )
            if plain and trail(weight, makers) and _ends_in_bfloat16(step.outputs[0], program):
                narrow = Value(cotangent.aval.update(dtype=jnp.dtype(jnp.bfloat16)))
                steps.append(conversion(cotangent, narrow))
                step = replace(step, inputs=[narrow, weight, *others])
        steps.append(step)
    return replace(program, steps=steps)


def _ends_in_bfloat16(value: Value, program: Program) -> bool:
    """Returns whether the value reaches its readers only in bfloat16, after casts, sums, transposes and reshapes."""
    if value.aval.dtype == jnp.bfloat16:
        return True
    readers = [step for step in program.steps if value in step.inputs]
    passes = (step.name in ("convert_element_type", "add_any", "transpose", "reshape") for step in readers)
    return (
        value not in program.outputs and all(passes) and all(_ends_in_bfloat16(x.outputs[0], program) for x in readers)
    )


def _on_any_path(step: Step) -> Step:
    """Returns the product with bfloat16 operands, which has a kernel wherever that of its values can have one."""
    operands = [Value(value.aval.update(dtype=jnp.dtype(jnp.bfloat16))) for value in step.inputs[:2]]
    return replace(step, inputs=[*operands, *step.inputs[2:]])


def _merged(program: Program) -> Program:
    """Merges equal steps, since the two products of a gate must share their left operand."""
    return program.merged(lambda step: not has_effects(step))


@dataclass(frozen=True)
class _Plan:
    """A product of values. Its operands are in the order of `spec`, and each is a match or a plain value."""

    spec: Product
    operands: Sequence[Match | Value]

    def scale_factors(self) -> Iterator[tuple[ScaleFactors, bool]]:
        """Yields each array of scale factors or zero points, and whether the main loop must apply it."""
        summed = {*self.spec.lhs} - {*self.spec.out}
        for side, match in enumerate(self.operands):
            for name, value in list(match.arrays.items())[1:] if isinstance(match, Match) else ():
                assert isinstance(match, Match)
                blocks, shifts = match.blocks(name), name == "zero_points"
                factors = ScaleFactors(side, name, value.aval.dtype.name, blocks, shifts and match.encoding.small)
                yield factors, shifts or any(label in summed for label, _ in blocks)

    def quantization(self, weights: str | None) -> Quantized:
        return Quantized(weights, tuple(factors for factors, in_loop in self.scale_factors() if in_loop))


def _rewrite(step: Step, makers: Mapping[Value, Step], target: Target, steps: list[Step]) -> None:
    """Appends the product of the quantized values, or else the original step with the reason why there is none."""
    spec: Product = step.params["spec"]
    sizes, inputs = dispatch.sizes_of(step), list(step.inputs)
    trails = [trail(value, makers) for value in inputs[:2]]
    matches = [Match.of(found, labels, sizes) if found else None for found, labels in zip(trails, (spec.lhs, spec.rhs))]
    if not trails[1] and spec.variant.commutes:
        spec, inputs, matches, trails = spec.permuted(1, 0, 2), inputs[::-1], matches[::-1], trails[::-1]
    left, right = matches
    if isinstance(spec.variant, Conv) or (isinstance(spec.variant, Ragged) and spec.variant.summed):
        plan: _Plan | str = "kernels for convolutions and for ragged sums take no quantized operand"
    elif not trails[1]:
        plan = "a ragged product's kernel takes quantized rows only with quantized weights"
    elif right is None:
        plan = "its axes are merged before the product"
    else:
        plan = _of_both(spec, left, right, target) if left else "it is not quantized"
        if isinstance(plan, str):
            why_left, plan = plan, _of_weights(spec, inputs[0], right, makers)
            if trails[0] and isinstance(plan, _Plan):
                plan = replace(
                    plan, spec=replace(plan.spec, dequantized=(f"the left operand is dequantized, since {why_left}",))
                )
    if isinstance(plan, _Plan):
        return _emit(step, plan, inputs[2:], steps)
    if spec.implementation == "cutlass" and not spec.derived:
        raise dispatch.Unsupported(
            f'implementation="cutlass" needs a kernel for {dispatch.describe(step)} that reads a quantized operand, '
            f'but {plan}. With implementation="auto" and no config, XLA dequantizes such an operand first.'
        )
    dequantized = (f"a quantized operand is dequantized, since {plan}",)
    steps.append(replace(step, params={"spec": replace(step.params["spec"], dequantized=dequantized)}))


def _roles(spec: Product, sizes: Mapping[int, int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the labels of the terms and of the columns, in the order in which a kernel merges them."""
    terms, columns = ([x for x in own if x not in other] for own, other in ((spec.lhs, spec.out), (spec.out, spec.lhs)))
    return tuple(x for x in terms if sizes[x] != 1), tuple(x for x in columns if sizes[x] != 1)


def _of_both(spec: Product, left: Match, right: Match, target: Target) -> _Plan | str:
    """Plans the product of two quantized operands on the tensor cores for 4 or 8 bits, or else returns why not."""
    assert target.gpu
    spec, dtypes, sizes = replace(spec, lhs=left.labels, rhs=right.labels), {left.dtype, right.dtype}, left.sizes
    plan, (terms, columns) = _Plan(spec, (left, right)), _roles(spec, sizes)
    quantization = plan.quantization(None)
    if target.gpu.architecture.microscales and spec.variant == DENSE and _is_microscaled(plan, terms, sizes):
        quantization = replace(quantization, weights=right.dtype, left=left.dtype)
        return replace(plan, spec=replace(spec, dtype=jnp.dtype(jnp.float32), variant=quantization, narrow_dtype=None))
    if dtypes == {"int8"}:
        if quantization.scale_factors:
            return "kernels for two int8 operands take neither zero points nor blocks of terms"
        if math.prod(sizes[label] for label in terms) > _MAX_INT8_TERMS:
            return f"a sum of more than {_MAX_INT8_TERMS} terms could overflow int32"
        return replace(plan, spec=replace(spec, dtype=jnp.dtype(jnp.int32), narrow_dtype=None))
    if not dtypes <= {*FLOAT8}:
        return f"no tensor core multiplies {left.dtype} by {right.dtype}"
    if "fp8" not in target.gpu.architecture.units:
        return f"sm{target.gpu.capability} does not multiply 8-bit floats"
    if quantization.form(left.dtype, terms, columns, sizes) is None:
        return "kernels for two 8-bit floats take blocks of a multiple of 128 terms"
    variant = quantization.over(spec.variant) if quantization.scale_factors else spec.variant
    spec = replace(spec, dtype=jnp.dtype(jnp.float32), variant=variant)
    return replace(plan, spec=replace(spec, narrow_dtype=None))


def _is_microscaled(plan: _Plan, terms: tuple[int, ...], sizes: Mapping[int, int]) -> bool:
    """Returns whether both operands are NVFP4, or both MXFP8, with their blocks along the terms."""
    matches, scale_factors = (
        [each for each in plan.operands if isinstance(each, Match)],
        plan.quantization(None).scale_factors,
    )
    if [(factors.side, factors.name) for factors in scale_factors] != [(0, "scales"), (1, "scales")]:
        return False
    found = {
        (x.encoding.widened or factors.dtype, factors.block(terms, sizes)) for x, factors in zip(matches, scale_factors)
    }
    return len(found | {MICROSCALED.get(each.dtype) for each in matches}) == 1


def _of_weights(spec: Product, left: Value, right: Match, makers: Mapping[Value, Step]) -> _Plan | str:
    """Plans a product whose right operand is dequantized in registers, or else returns why not."""
    maker, dtype = makers.get(left), left.aval.dtype.name
    source = maker.inputs[0] if maker and maker.name == "convert_element_type" else left
    # The default precision lets the weights be rounded as the activations were.
    if dtype == "float32" and source.aval.dtype == jnp.bfloat16 and not precisions.is_full(spec.precision):
        left, dtype = source, "bfloat16"
    if dtype not in NARROW_FLOATS:
        reason = f"the other operand is {dtype}, and weights are decoded only beside bfloat16 or float16"
        widened = source.aval.dtype == jnp.float16
        return reason + " (float16 was promoted with the weight's dtype: pass q.astype(jnp.float16))" * widened
    plan = _Plan(replace(spec, rhs=right.labels), (left, right))
    quantization = plan.quantization(right.dtype)
    unbounded = "factor" in right.arrays and not right.encoding.moderate
    if dtype == "float16" and unbounded and any(factors.name == "scales" for factors in quantization.scale_factors):
        return "its values times its scales could overflow float16 without its tensor_scale"
    if quantization.form(dtype, *_roles(spec, right.sizes), right.sizes) is None:
        return f"its blocks span a multiple of {BLOCK_UNIT} neither of the terms nor of the columns"
    return replace(plan, spec=replace(plan.spec, dtype=jnp.dtype(jnp.float32), variant=quantization.over(spec.variant)))


def _emit(step: Step, plan: _Plan, sizes: Sequence[Value], steps: list[Step]) -> None:
    """Appends the planned product, followed by the scale factors that are the same for all its terms."""
    result = step.outputs[0]
    sharding = result.aval.sharding if any(result.aval.sharding.spec) else plan.spec.sharding
    spec = replace(plan.spec, sharding=sharding)
    read = [x for each in plan.operands for x in (each.arrays.values() if isinstance(each, Match) else [each])]
    inputs = list(dict.fromkeys([*read, *sizes]))

    def scaled_sums(*arrays: jax.Array) -> list[jax.Array]:
        given = dict(zip(inputs, vary_alike(*arrays)))
        lhs, rhs = (x.values(given[x.arrays["values"]]) if isinstance(x, Match) else given[x] for x in plan.operands)
        scale_factors: dict[bool, list[tuple[ScaleFactors, jax.Array]]] = {True: [], False: []}
        for factors, in_loop in plan.scale_factors():
            match = plan.operands[factors.side]
            assert isinstance(match, Match)
            scale_factors[in_loop].append((factors, match.factors(factors.name, given[match.arrays[factors.name]])))
        own_sizes = [given[value] for value in sizes]
        sums = product(lhs, rhs, spec, *own_sizes, *(array for _, array in scale_factors[True])).astype(jnp.float32)
        for factors, array in scale_factors[False]:
            sums *= _like_sums(array.astype(jnp.float32), factors.blocks, sums, spec, *own_sizes)
        return [sums]

    (sums,) = emit(scaled_sums, inputs, step, steps)
    steps.append(conversion(sums, result))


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
