"""Multiplies a few rows of float32 by a quantized weight, on the kernels that decode it beside bfloat16.

Each row is cut into pieces of bfloat16 that add up to it, which become rows of their own. The kernel's weights must be
exact too. So unless the weight is rounded to bfloat16 anyway, each block of terms is a product of its own, whose scales
multiply its float32 sums. XLA adds the sums of the pieces and the blocks.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutlass.ir.program import Step, Value, conversion, emit
from jax_cutlass.lowering import accuracy
from jax_cutlass.lowering.target import Target
from jax_cutlass.plan import Labels
from jax_cutlass.plan.operand import RIGHT
from jax_cutlass.plan.quantization import BITS, BLOCK_UNIT
from jax_cutlass.primitives.product import Product, product_p
from jax_cutlass.primitives.variant import DENSE
from jax_cutlass.variants.quantized.matching import Match
from jax_cutlass.variants.quantized.plans import Plan, emit_plan, roles
from jax_cutlass.variants.quantized.variant import Quantized
from jax_cutlass.variants.ragged.groups import aligned

MAX_ROWS = 64
# With fewer weights, the launches that cut the rows and add the sums take longer than a dequantized copy. XLA needs no
# such copy for the simplest code that dequantizes by hand, and reads values of 8 bits nearly as fast as a kernel.
MIN_WEIGHTS, MIN_WEIGHTS_BY_HAND = 2**20, {4: 2**24, 8: 2**26}
_EXACT_TERMS = 256  # Tensor cores cut off their sums, which shows in float32 over more terms than these.
_BFLOAT16_BITS = 0xFFFF0000


class Pieces(NamedTuple):
    """How a product becomes one of pieces and blocks."""

    given: Product
    rows: Labels  # The given product's labels, which the other merges into one with that of the pieces.
    per_row: int  # A row has so many pieces.
    spec: Product
    right: Match


def may_gain(rows: int, weights: int, bits: int, by_hand: bool) -> bool:
    """Returns whether so many rows and weights could be faster in pieces, in a product that need not have a kernel."""
    return rows <= MAX_ROWS and weights >= (MIN_WEIGHTS_BY_HAND[bits] if by_hand else MIN_WEIGHTS)


def plan(spec: Product, left: Value, right: Match, trail: Sequence[Step], target: Target) -> Pieces | None:
    """Returns the product of pieces for float32 rows, or None if that would be less exact or no faster."""
    sizes, factors = dict(right.sizes), right.scale_factors(RIGHT)
    rows, (terms, _) = tuple(x for x in spec.lhs if x not in spec.rhs), roles(spec, sizes)
    height, _, _, batch = spec.extents(sizes)
    is_demanded = spec.implementation == "cutlass" and not right.encoding.by_hand and height <= MAX_ROWS
    values = right.arrays["values"].aval
    is_wanted = is_demanded or may_gain(height, values.size, BITS[values.dtype.name], right.encoding.by_hand)
    has_mesh = any(not value.aval.sharding.mesh.empty for value in (left, *trail[0].outputs)) or spec.sharding
    if spec.variant != DENSE or not target.allows_rewrites or has_mesh or spec.config:
        return None
    if batch > 1 or not terms or not is_wanted or spec.dtype != jnp.float32:
        return None
    assert target.gpu
    dtypes = {step.outputs[0].aval.dtype.name for step in trail} - {"float32"}
    is_rounded = dtypes == {"bfloat16"}
    is_literal = right.encoding.by_hand or spec.precision is not None  # Then each cast of the weight must round.
    if is_literal and dtypes and (not is_rounded or "factor" in right.arrays):
        return None
    if (right.encoding.by_hand or not is_rounded) and any(x.name == "zero_points" and not x.small for x in factors):
        return None

    is_full, last = accuracy.math_of("float32", spec, sizes, target.gpu.architecture).unit != "tf32", terms[-1]
    count, (merged, block) = 3 if is_full else 2, (max(spec.lhs + spec.rhs) + offset for offset in (1, 2))
    varying = [dict(x.blocks) for x in factors if x.name != "zero_points" and not {*terms}.isdisjoint(dict(x.blocks))]
    kept: Labels = ()
    if is_full or (varying and not is_rounded):
        length = math.gcd(sizes[last], *(x[last] for x in varying if last in x), _EXACT_TERMS * is_full)
        # The sums of the blocks must take less memory than half of a dequantized copy.
        if length % BLOCK_UNIT or 2 * count * height > length:
            return None
        kept, sizes[block], sizes[last] = (*terms[:-1], block), sizes[last] // length, length
        axes = [tuple(x for own in axis for x in ((block, last) if own == last else (own,))) for axis in right.axes]
        right, terms = replace(right, axes=axes), (*kept, last)
        if sizes[block] == 1:
            right = replace(
                right, axes=[tuple(x for x in axis if x != block) for axis in axes], units=(*right.units, block)
            )
    right = replace(right, sizes=sizes | {merged: count * height})
    in_loop = (x for x in right.scale_factors(RIGHT) if x.name == "zero_points" or (is_rounded and x.name == "scales"))
    variant, columns = Quantized(right.dtype, tuple(in_loop)), (x for x in spec.out if x not in spec.lhs)
    units = tuple(x for x in spec.lhs if x in spec.rhs and x not in terms)
    own = replace(spec, lhs=(merged, *units, *terms), rhs=right.labels, out=(*kept, merged, *columns), variant=variant)
    own = replace(own, precision=None, widened=(), narrow_dtype=None, by_hand=right.encoding.by_hand)
    return (
        Pieces(spec, rows, count, own, right)
        if variant.form("bfloat16", *roles(own, right.sizes), right.sizes)
        else None
    )


def emit_pieces(step: Step, pieces: Pieces, left: Value, steps: list[Step]) -> Step:
    """Appends the steps that compute the product from pieces. Returns the last, which defines its result."""
    spec, sizes = pieces.spec, pieces.right.sizes
    (cut,) = emit(functools.partial(_cut, pieces), [left], step, steps)
    sums = Value(step.outputs[0].aval.update(shape=tuple(sizes[label] for label in spec.out)))
    inner = Step(product_p, step.params, step.inputs, [sums], step.origin)
    steps.append(emit_plan(inner, Plan(spec, cut, pieces.right), [], steps))
    return conversion(emit(functools.partial(_added, pieces), [sums], step, steps)[0], step.outputs[0])


def _cut(pieces: Pieces, rows: jax.Array) -> list[jax.Array]:
    """Returns the pieces of all rows. Cutting bits off cannot overflow, and an infinity or a NaN stays in the first."""
    labels, found = pieces.given.lhs, []
    rest = aligned(rows, labels, (*pieces.rows, *(x for x in labels if x not in pieces.rows)))
    for _ in range(pieces.per_row - 1):
        bits, is_finite = lax.bitcast_convert_type(rest, jnp.uint32) & jnp.uint32(_BFLOAT16_BITS), jnp.isfinite(rest)
        found.append(jnp.where(is_finite, lax.bitcast_convert_type(bits, jnp.float32), rest))
        rest = jnp.where(is_finite, rest - found[-1], 0)
    shape = [pieces.right.sizes[label] for label in pieces.spec.lhs]
    return [jnp.stack([*found, rest]).astype(jnp.bfloat16).reshape(shape)]


def _added(pieces: Pieces, sums: jax.Array) -> list[jax.Array]:
    """Returns the given product's result, from the sums of each block and piece."""
    given, sizes = pieces.given, pieces.right.sizes
    labels = (*pieces.rows, *(x for x in given.out if x not in given.lhs))
    return [aligned(sums.reshape(-1, *(sizes[label] for label in labels)).sum(0), labels, given.out)]
