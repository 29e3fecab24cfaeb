"""Rewrites each product of dequantized arrays into a product of their values, which a kernel reads as they are.

Scales that are the same for all terms multiply the sums, and so join the epilogue. The others become operands.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp

from jax_cutlass.epilogue.operations import NARROW_FLOATS
from jax_cutlass.ir.program import Program, Step, Value, cast, emit, has_effects
from jax_cutlass.lowering import dispatch
from jax_cutlass.lowering.target import Target
from jax_cutlass.plan import Gpu, Labels, Problem
from jax_cutlass.plan.maths import FLOAT8
from jax_cutlass.plan.operand import LEFT, RIGHT
from jax_cutlass.plan.quantization import BLOCK_UNIT, MICROSCALED, ScaleFactors
from jax_cutlass.primitives import gain, precisions
from jax_cutlass.primitives.product import Product, Quantizer, rewrite_products, with_spec
from jax_cutlass.primitives.variant import DENSE
from jax_cutlass.runtime import environment
from jax_cutlass.variants.conv.variant import Conv
from jax_cutlass.variants.quantized import many_rows, wide_rows
from jax_cutlass.variants.quantized.dequantize import dequantize_p
from jax_cutlass.variants.quantized.matching import Match, trail
from jax_cutlass.variants.quantized.plans import Plan, emit_plan, factors_in_loop, roles
from jax_cutlass.variants.quantized.variant import Quantized
from jax_cutlass.variants.ragged.variant import Ragged

_MAX_INT8_TERMS = 2**17 - 1  # A sum of this many cannot overflow int32.
_ROUNDS_OTHERWISE = "a kernel would not round it as the code does, which a result of this dtype would show"


def with_quantizers(program: Program) -> Program:
    """Quantizes the operands of the products that ask for it, with one scale for all the terms of a sum."""
    makers = program.makers()

    def rounded(quantizer: Quantizer, block: tuple[int, ...], array: jax.Array) -> list[jax.Array]:
        return [quantizer(array, block)]

    def quantized(step: Step, spec: Product, steps: list[Step]) -> Step:
        if not spec.quantizer:
            return step
        inputs = list(step.inputs)
        for side, (value, labels) in enumerate(zip(inputs, (spec.lhs, spec.rhs))):
            if jnp.issubdtype(value.aval.dtype, jnp.floating) and not trail(value, makers):
                block = tuple(1 if label in spec.out else -1 for label in labels)
                (inputs[side],) = emit(functools.partial(rounded, spec.quantizer, block), [value], step, steps)
        return replace(with_spec(step, quantizer=None), inputs=inputs)

    rewritten = rewrite_products(program, quantized)
    return program if rewritten.steps == list(program.steps) else _merged(rewritten)


def on_values(program: Program, target: Target) -> Program:
    """Returns the program with each product of dequantized arrays reading their values, where a kernel can."""
    if not (target.gpu and any(step.primitive is dequantize_p for step in program.steps)):
        return program
    program = _with_narrow_cotangents(program)
    return _merged(
        rewrite_products(program, functools.partial(_rewrite, program.makers(), _read_wide(program), target))
    )


def _with_narrow_cotangents(program: Program) -> Program:
    """Rounds the cotangent for a bfloat16 activation's gradient, so that XLA need not dequantize the weight."""
    makers, wide = program.makers(), _read_wide(program)

    def narrowed(step: Step, spec: Product, steps: list[Step]) -> Step:
        cotangent, weight, *others = step.inputs
        may_round = spec.derived and spec.implementation != "xla" and not precisions.is_full(spec.precision)
        is_plain = may_round and cotangent.aval.dtype == jnp.float32 and not trail(cotangent, makers)
        if not (is_plain and trail(weight, makers)) or isinstance(spec.variant, Conv) or step in wide:
            return step
        return replace(step, inputs=[cast(cotangent, jnp.bfloat16, steps), weight, *others])

    return rewrite_products(program, narrowed)


def _read_wide(program: Program) -> set[Step]:
    """Returns the steps whose result reaches a reader in another dtype than bfloat16.

    Casts, sums, transposes and reshapes only pass a value on.
    """
    read, wide = set(program.outputs), set()
    for step in reversed(program.steps):
        if any(x in read and getattr(x.aval, "dtype", None) != jnp.bfloat16 for x in step.outputs):
            wide.add(step)
        if step in wide or step.name not in ("convert_element_type", "add_any", "transpose", "reshape"):
            read.update(step.inputs)
    return wide


def _on_any_path(step: Step) -> Step:
    """Returns the product with bfloat16 operands, which has a kernel wherever that of its values can have one."""
    operands = [Value(value.aval.update(dtype=jnp.dtype(jnp.bfloat16))) for value in step.inputs[:2]]
    return replace(step, inputs=[*operands, *step.inputs[2:]])


def _merged(program: Program) -> Program:
    """Merges equal steps, since the two products of a gate must share their left operand."""
    return program.merged(lambda step: not has_effects(step))


def _sums_tensor_scales(spec: Product, match: Match) -> bool:
    return any(factors.name == "factor" for factors in factors_in_loop(spec, match, RIGHT))


def _rewrite(
    makers: Mapping[Value, Step], wide: set[Step], target: Target, step: Step, spec: Product, steps: list[Step]
) -> Step:
    """Computes a product from its quantized values, or else returns its own step with the reason why not."""
    trails = [trail(value, makers) for value in step.inputs[:2]]
    if not any(trails) or dispatch.fallback_reason(_on_any_path(step), target):
        return step
    sizes, inputs = dispatch.sizes_of(step), list(step.inputs)
    matches = [Match.of(found, labels, sizes) if found else None for found, labels in zip(trails, (spec.lhs, spec.rhs))]
    if not trails[1] and spec.variant.commutes:
        spec, inputs, matches, trails = spec.permuted(1, 0, 2), inputs[::-1], matches[::-1], trails[::-1]
    left, right = matches
    by_hand = any(found[-1].params["encoding"].by_hand for found in trails if found)
    # A result hides one more or one less rounding of the weights, unless it is finer than that rounding.
    dtype, passed = step.outputs[0].aval.dtype, {x.outputs[0].aval.dtype.name for found in trails for x in found}
    is_strict = by_hand and step in wide and (dtype.itemsize > 2 or (dtype == jnp.float16 and "bfloat16" in passed))
    if isinstance(spec.variant, Conv) or (isinstance(spec.variant, Ragged) and spec.variant.summed):
        plan: Plan | str = "kernels for convolutions and for ragged sums take no quantized operand"
    elif not trails[1]:
        plan = "a ragged product's kernel takes quantized rows only with quantized weights"
    elif right is None:
        plan = "its axes are merged before the product"
    elif _sums_tensor_scales(spec, right):
        plan = "its tensor_scale differs along a summed axis"
    elif (
        not trails[0]
        and _is_wide(spec, inputs[0], makers)
        and (pieces := wide_rows.plan(spec, inputs[0], right, trails[1], target))
    ):
        return wide_rows.emit_pieces(step, pieces, inputs[0], steps)
    else:
        is_pair = left and not _sums_tensor_scales(spec, left)
        plan = _of_both(spec, left, right, target) if left and is_pair else "no kernel reads it beside the right one"
        if is_strict and isinstance(plan, Plan) and not getattr(plan.spec.variant, "left", None):
            plan = _ROUNDS_OTHERWISE
        if isinstance(plan, str):
            why_left, plan = plan, _of_weights(spec, inputs[0], right, makers)
            if is_strict and right.encoding.by_hand and isinstance(plan, Plan) and not _rounds_alike(plan, trails[1]):
                plan = _ROUNDS_OTHERWISE
            # XLA writes out a weight with scales for its blocks, so that is treated as a `QuantizedArray` is.
            is_alike = target.allows_rewrites and any(x.name == "scales" for x in factors_in_loop(spec, right, RIGHT))
            if right.encoding.by_hand and spec.implementation == "auto" and isinstance(plan, Plan) and not is_alike:
                plan = why_decoding_loses(step, right.arrays["values"].aval.size, target.gpu) or plan
            if trails[0] and isinstance(plan, Plan):
                remark = f"the left operand is dequantized, since {why_left}"
                plan = plan._replace(spec=replace(plan.spec, dequantized=(remark,)))
    if isinstance(plan, Plan) and many_rows.gains_by_copy(step, plan, target):
        plan = plan._replace(prepare=many_rows.dequantized_once)
    if isinstance(plan, Plan):
        return emit_plan(step, plan._replace(spec=replace(plan.spec, by_hand=by_hand)), inputs[2:], steps)
    if spec.implementation == "cutlass" and not (spec.derived or by_hand):
        raise dispatch.Unsupported(
            f'implementation="cutlass" needs a kernel for {dispatch.describe(step)} that reads a quantized operand, '
            f'but {plan}. With implementation="auto" and no config, XLA dequantizes such an operand first.'
        )
    return with_spec(step, dequantized=(f"a quantized operand is dequantized, since {plan}",))


def why_decoding_loses(step: Step, weights: int, gpu: Gpu | None) -> str | None:
    """Returns why code that dequantizes so many weights by hand should keep doing so, or None if a kernel may gain."""
    if environment.batch_invariant():
        return "the faster way depends on the row count, which batch invariance rules out"
    sizes, spec = dispatch.sizes_of(step), step.params["spec"]
    if isinstance(spec.variant, Ragged):  # Each row meets one group.
        sizes = {**sizes, spec.variant.group: 1}
    rows, columns, terms, batch = spec.extents(sizes)
    product = Problem(rows, columns, terms, batch)
    if gpu is None or gain.gains_by_decoding(product, weights, gpu):
        return None
    return "with so many rows, decoding it in the kernel would take longer"


def _rounds_alike(plan: Plan, steps: Sequence[Step]) -> bool:
    """Returns whether the kernel rounds the weights if a cast in their trail does, and only if the code does."""
    assert isinstance(plan.left, Value)
    dtypes, in_loop = [step.outputs[0].aval.dtype for step in steps], factors_in_loop(plan.spec, plan.right, RIGHT)
    casts = {after for after, before in itertools.pairwise(dtypes) if after not in (before, jnp.float32)}
    if casts:
        return casts == {plan.left.aval.dtype} and len(in_loop) == len(plan.right.scale_factors(RIGHT))
    return dtypes[-1] == plan.left.aval.dtype or all(factors.small for factors in in_loop)


def _of_both(spec: Product, left: Match, right: Match, target: Target) -> Plan | str:
    """Plans the product of two quantized operands on the tensor cores for 4 or 8 bits, or else returns why not."""
    assert target.gpu
    spec = replace(spec, lhs=left.labels, rhs=right.labels, dtype=jnp.dtype(jnp.float32), narrow_dtype=None)
    dtypes, sizes, (terms, columns) = {left.dtype, right.dtype}, left.sizes, roles(spec, left.sizes)
    in_loop = factors_in_loop(spec, left, LEFT) + factors_in_loop(spec, right, RIGHT)
    if target.gpu.architecture.microscales and spec.variant == DENSE and _is_microscaled((left, right), in_loop, terms):
        return Plan(replace(spec, variant=Quantized(right.dtype, in_loop, left.dtype)), left, right)
    if dtypes == {"int8"}:
        if in_loop:
            return "kernels for two int8 operands take neither zero points nor blocks of terms"
        if math.prod(sizes[label] for label in terms) > _MAX_INT8_TERMS:
            return f"a sum of more than {_MAX_INT8_TERMS} terms could overflow int32"
        return Plan(replace(spec, dtype=jnp.dtype(jnp.int32)), left, right)
    if not dtypes <= {*FLOAT8}:
        return f"no tensor core multiplies {left.dtype} by {right.dtype}"
    if "fp8" not in target.gpu.architecture.units:
        return f"sm{target.gpu.capability} does not multiply 8-bit floats"
    variant = Quantized(None, in_loop)
    if variant.form(left.dtype, terms, columns, sizes) is None:
        return "kernels for two 8-bit floats take blocks of a multiple of 128 terms"
    return Plan(replace(spec, variant=variant.over(spec.variant)) if in_loop else spec, left, right)


def _is_microscaled(matches: Sequence[Match], in_loop: Sequence[ScaleFactors], terms: Labels) -> bool:
    """Returns whether both operands are NVFP4, or both MXFP8, with their blocks along the terms."""
    if [(factors.side, factors.name) for factors in in_loop] != [(LEFT, "scales"), (RIGHT, "scales")]:
        return False
    found = {(x.encoding.widened or scales.dtype, scales.block(terms, x.sizes)) for x, scales in zip(matches, in_loop)}
    return len(found | {MICROSCALED.get(each.dtype) for each in matches}) == 1


def _source(value: Value, makers: Mapping[Value, Step]) -> Value:
    maker = makers.get(value)
    return maker.inputs[0] if maker and maker.name == "convert_element_type" else value


def _is_wide(spec: Product, left: Value, makers: Mapping[Value, Step]) -> bool:
    """Returns whether the activations need float32. The default precision lets weights be rounded as those were."""
    was_narrow = _source(left, makers).aval.dtype == jnp.bfloat16 and not precisions.is_full(spec.precision)
    return left.aval.dtype == jnp.float32 and not was_narrow


def _of_weights(spec: Product, left: Value, right: Match, makers: Mapping[Value, Step]) -> Plan | str:
    """Plans a product whose right operand is dequantized in registers, or else returns why not."""
    source, dtype = _source(left, makers), left.aval.dtype.name
    if dtype == "float32" and not _is_wide(spec, left, makers):
        left, dtype, spec = source, "bfloat16", replace(spec, widened=())
    if dtype not in NARROW_FLOATS:
        reason = f"the other operand is {dtype}, and weights are decoded only beside bfloat16 or float16"
        reason += ", or a few rows of float32" if dtype == "float32" else ""
        widened = source.aval.dtype == jnp.float16
        return reason + " (float16 was promoted with the weight's dtype: pass q.astype(jnp.float16))" * widened
    variant = Quantized(right.dtype, factors_in_loop(spec, right, RIGHT))
    unbounded = "factor" in right.arrays and not right.encoding.moderate
    if dtype == "float16" and unbounded and any(factors.name == "scales" for factors in variant.scale_factors):
        return "its values times its scales could overflow float16 without its tensor_scale"
    only_shifts = [(x.name, x.small or x.dtype == dtype) for x in variant.scale_factors] == [("zero_points", False)]
    if dtype == "float16" and right.encoding.by_hand and only_shifts:
        return "its values less its zero points could overflow float16 without its scales"
    if variant.form(dtype, *roles(spec, right.sizes), right.sizes) is None:
        return f"its blocks span a multiple of {BLOCK_UNIT} neither of the terms nor of the columns"
    spec = replace(spec, rhs=right.labels, dtype=jnp.dtype(jnp.float32), variant=variant.over(spec.variant))
    return Plan(spec, left, right)
