"""Judges by their shapes which products may gain from a kernel that decodes an operand that is dequantized by hand."""

import itertools
import math
from collections.abc import Sequence

from jax_cutlass.fusion.idioms.steps import is_typed_whole
from jax_cutlass.ir.program import Step, Value
from jax_cutlass.lowering.dispatch import sizes_of
from jax_cutlass.lowering.target import find_gpu
from jax_cutlass.plan.arch import ARCHITECTURES, HOPPER
from jax_cutlass.plan.layout import TMA_ALIGNMENT
from jax_cutlass.plan.quantization import BLOCK_UNIT
from jax_cutlass.primitives.product import Product
from jax_cutlass.primitives.variant import DENSE
from jax_cutlass.runtime import environment
from jax_cutlass.variants.quantized import wide_rows
from jax_cutlass.variants.quantized.rewrite import why_decoding_loses

_FEW_ROWS = 64  # A transposed copy of so many rows costs little beside the weight.


def may_gain(product: Step, side: int, order: Sequence[int], bits: int, is_pair: bool, block: Sequence[int]) -> bool:
    """Returns whether the operand on this side is like a weight, which a kernel reads in place.

    Its values have so many bits, and its axes lie in this order. In a pair, the other operand is quantized too. Along
    each of the operand's axes, `block` has the extent of the values that share a scale.
    """
    spec: Product = product.params["spec"]
    sizes = sizes_of(product)
    if environment.batch_invariant() or not all(isinstance(extent, int) for extent in sizes.values()):
        return False
    labels = spec.lhs, spec.rhs
    own, other = ([x for x in each if sizes[x] > 1] for each in ([labels[side][i] for i in order], labels[1 - side]))
    terms, batch = ([x for x in own if x in other and (x in spec.out) == is_kept] for is_kept in (False, True))
    columns, rows = [x for x in own if x not in other], [x for x in other if x not in own]

    def count(labels: Sequence[int]) -> int:
        return math.prod(sizes[label] for label in labels)

    line = max(count([*itertools.takewhile(role.__contains__, own[::-1])]) for role in (terms, columns))
    if count(terms) < BLOCK_UNIT or line * bits % (8 * TMA_ALIGNMENT):  # The values would be padded or rearranged.
        return False
    if spec.variant == DENSE and batch and not rows:  # XLA decodes in its own loop, as for the keys of one query.
        return False
    if is_pair:
        return True
    is_lesser = count(other) <= count(own) and (other[-1] not in rows or count(rows) <= _FEW_ROWS)
    gpu = find_gpu()  # Lowering asks again, for the GPU that the program is placed on.
    known = gpu if gpu and gpu.capability in ARCHITECTURES else None
    has_blocks = any(size < sizes[label] for label, size in zip(labels[side], block) if label in terms)
    is_alike = has_blocks and known is not None and known.capability == HOPPER
    return is_lesser and (is_alike or not why_decoding_loses(product, count(own), known))


def may_gain_in_pieces(product: Step, other: Value, bits: int) -> bool:
    """Returns whether the operand beside a weight is a few rows of float32, which Hopper multiplies in pieces."""
    spec, sizes, gpu = product.params["spec"], sizes_of(product), find_gpu()
    if other.aval.dtype.name != "float32" or spec.variant != DENSE or not is_typed_whole(product):
        return False
    *sides, terms, batch = spec.extents(sizes)
    rows, columns = sides if other is product.inputs[0] else sides[::-1]
    is_hopper = gpu is not None and gpu.capability == HOPPER
    return is_hopper and batch == 1 and wide_rows.may_gain(rows, columns * terms, bits, by_hand=True)


def is_strided(maker: Step | None, values: Value) -> bool:
    """Returns whether the values are a slice with gaps. XLA reads that in place, and a kernel would need a copy."""
    if not maker or maker.name not in ("slice", "dynamic_slice", "split"):
        return False
    first = next((axis for axis, extent in enumerate(values.aval.shape) if extent > 1), 0)
    has_steps = {*(maker.params.get("strides") or ())} - {1}
    return bool(has_steps) or values.aval.shape[first + 1 :] != maker.inputs[0].aval.shape[first + 1 :]
