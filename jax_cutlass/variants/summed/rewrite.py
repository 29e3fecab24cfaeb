"""Rewrites a sum of two products as one. Either may be such a sum already.

Other terms of the sum are added after both products, and a scale on a short product, as in LoRA's
`x @ w + s * (t @ b)`, moves onto one of its operands.
"""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutlass.epilogue import operations
from jax_cutlass.ir import views
from jax_cutlass.ir.program import Program, Step, Value, cast, emit, reshaped
from jax_cutlass.lowering.dispatch import sizes_of
from jax_cutlass.plan import Labels
from jax_cutlass.plan.limits import MAX_EXTENT
from jax_cutlass.plan.operand import LEFT, RIGHT
from jax_cutlass.primitives import precisions
from jax_cutlass.primitives.product import Product, product_p
from jax_cutlass.primitives.variant import DENSE
from jax_cutlass.variants.summed.scales import can_move
from jax_cutlass.variants.summed.variant import MAX_PRODUCTS, Summand, Summed

# A short product has at most so many terms, and the one beside it has at least so many times as many.
_MAX_RANK, _MIN_RATIO = 128, 8
_ADDITIONS, _SCALINGS = ("add", "add_any"), {"mul": lax.mul, "div": lax.div}


class Term(NamedTuple):
    """One product of a sum."""

    operands: Sequence[Value]  # The operand with the rows, and the one with the columns.
    k_major: tuple[bool, bool]  # Whether the summed axis is innermost in each of those.
    k: int


class Matrices(NamedTuple):
    """A product whose arrays are matrices once neighbouring axes are merged. Its result has the rows outermost."""

    step: Step
    sides: tuple[int, int]  # The positions, among the step's inputs, of the operands with the rows and the columns.
    m: int
    n: int
    terms: Sequence[Term]  # There is one unless the product is a sum.

    @property
    def operands(self) -> list[Value]:
        return list(self.terms[0].operands)

    @property
    def k(self) -> int:
        return sum(term.k for term in self.terms)

    @property
    def spec(self) -> Product:
        return self.step.params["spec"]


def as_matrices(step: Step) -> Matrices | None:
    """Returns the step as matrices, if it is a product of a fused function that may share a kernel with another."""
    if step.primitive is not product_p:
        return None
    spec: Product = step.params["spec"]
    dtype, sizes = step.inputs[0].aval.dtype.name, sizes_of(step)
    is_dense = spec.variant == DENSE or isinstance(spec.variant, Summed)
    is_plain = is_dense and spec.loose and not (spec.config or spec.quantizer or spec.sharding)
    is_narrow = dtype in operations.NARROW_FLOATS and step.inputs[1].aval.dtype == dtype
    has_kernel = spec.implementation != "xla" and not precisions.refusal(dtype, spec.precision)
    is_static = all(isinstance(extent, int) for extent in sizes.values())
    if not (is_plain and is_narrow and has_kernel and is_static and spec.dtype.name in (dtype, "float32")):
        return None
    *labels, out = (tuple(x for x in each if sizes[x] != 1) for each in (spec.lhs, spec.rhs, spec.out))
    sides = (0, 1) if out and out[0] in labels[0] else (1, 0)
    lhs, rhs = (labels[side] for side in sides)
    rows, columns = (tuple(x for x in own if x not in other) for own, other in ((lhs, rhs), (rhs, lhs)))
    terms = tuple(x for x in lhs if x in rhs)
    m, n, k = (math.prod(sizes[x] for x in each) for each in (rows, columns, terms))
    in_order = lhs in (rows + terms, terms + rows) and rhs in (columns + terms, terms + columns)
    if not in_order or out != rows + columns or min(m, n, k) < 2 or k > MAX_EXTENT // MAX_PRODUCTS:
        return None
    found = [Term([step.inputs[side] for side in sides], (lhs[-1] in terms, rhs[-1] in terms), k)]
    for each, *operands in spec.variant.paired(step.inputs[2:]) if isinstance(spec.variant, Summed) else ():
        found.append(Term(operands, (each.lhs[-1] == each.summed, each.rhs[-1] == each.summed), sizes[each.summed]))
    return Matrices(step, sides, m, n, found)


def with_short(one: Matrices, other: Matrices) -> tuple[Matrices, Matrices] | None:
    """Returns a long product and then a short one, or None unless these are two such that can share a kernel."""
    short, long = sorted((one, other), key=lambda each: each.k)
    is_pair = _are_alike(one, other) and len(one.terms) == len(other.terms) == 1
    return (long, short) if is_pair and _is_short(short, long) else None


def with_long(one: Matrices, other: Matrices) -> tuple[Matrices, Matrices] | None:
    """Returns two products or sums, of which neither is short, if they can share a kernel that needs no copy."""
    terms, (shorter, longer) = [*one.terms, *other.terms], sorted((one, other), key=lambda each: each.k)
    as_stored = len({term.k_major for term in terms}) == 1 and not any((*one.spec.sources, *other.spec.sources))
    fits = _are_alike(one, other) and len(terms) <= MAX_PRODUCTS
    return (longer, shorter) if fits and as_stored and not _is_short(shorter, longer) else None


def _are_alike(*products: Matrices) -> bool:
    return len({(x.m, x.n, x.operands[0].aval.dtype, x.spec.implementation) for x in products}) == 1


def _is_short(product: Matrices, beside: Matrices) -> bool:
    return product.k <= min(_MAX_RANK, beside.k // _MIN_RATIO)


def merged(
    program: Program, long: Matrices, short: Matrices, is_rounded: bool, outer: Mapping[Value, Step]
) -> Program | None:
    """Returns the program with one product in place of these two, or None unless they are only added to each other.

    `short` is the one with fewer terms. `is_rounded` says whether an operand of it is the rounded result of
    another product. `outer` gives the steps that make the program's inputs.
    """
    paths = [list(_path(program, each.step.outputs[0])) for each in (long, short)]
    meeting = next((step for step, _ in paths[0] if step in dict(paths[1])), None)
    if meeting is None or meeting.name not in _ADDITIONS:
        return None
    of_long, of_short = (path[: [step for step, _ in path].index(meeting)] for path in paths)
    makers, (result,) = program.makers(), meeting.outputs
    # A scale must apply to the short product alone, so it must come before every addition on its way.
    first_addition = next((i for i, (step, _) in enumerate(of_short) if step.name in _ADDITIONS), len(of_short))
    if any(step.name in _SCALINGS for step, _ in (*of_long, *of_short[first_addition:])):
        return None
    scales = [(step, _source(other, makers)) for step, other in of_short if other and step.name in _SCALINGS]
    if scales and not (len(short.terms) == 1 and _is_short(short, long)):  # A pass over a long operand costs too much.
        return None
    addends = [(step, other) for step, other in (*of_long, *of_short) if other and step.name in _ADDITIONS]
    shape = result.aval.shape
    row_axes = next((count for count in range(len(shape)) if math.prod(shape[:count]) == long.m), None)
    # Rounding an operand again adds an error that plain JAX has too, however the terms cancel, if it was rounded
    # already. It may happen to be exact, as after a one-hot matrix, so plain JAX must round the short product as well.
    may_round, dtype = is_rounded and short.spec.dtype == jnp.bfloat16, short.operands[0].aval.dtype
    if row_axes is None or not can_move(
        [scale for _, scale in scales], dtype, may_round, lambda x: makers.get(x) or outer.get(x)
    ):
        return None
    shapes = [_addend_shape(step, other, shape, row_axes, makers) for step, other in addends]

    steps: list[Step] = []
    total = _product(long, short, scales, result, row_axes, steps)
    for (step, addend), own in zip(addends, shapes):
        if own is None:
            return None
        addend = reshaped(addend, own, step, steps)
        addend = addend if addend.aval.dtype == result.aval.dtype else cast(addend, result.aval.dtype, steps)
        steps.append(replace(step, inputs=[total, addend], outputs=[Value(result.aval)]))
        (total,) = steps[-1].outputs
    steps[-1] = replace(steps[-1], outputs=[result])
    return replace(
        program, steps=[x for step in program.steps for x in (steps if step is meeting else [step])]
    ).pruned()


def _path(program: Program, value: Value) -> Iterator[tuple[Step, Value | None]]:
    """Yields the sums, scalings, reshapes and exact casts that follow a value, for as long as nothing else reads it.

    Each comes with its other input, if it has one.
    """
    readers, consumers = program.readers(), program.consumers()
    while readers[value] == 1 and consumers[value]:
        (step,) = consumers[value]
        before, after = value.aval, step.outputs[0].aval
        is_exact = step.name == "convert_element_type" and after.dtype in (before.dtype, jnp.float32)
        is_linear = step.name in (*_ADDITIONS, "mul") or (step.name == "div" and step.inputs[0] is value)
        keeps_dtype = after.dtype == before.dtype and all(x.aval.dtype == before.dtype for x in step.inputs)
        if not (is_exact or views.is_reshape(step) or (is_linear and keeps_dtype)) or after.size != before.size:
            return
        yield step, next((x for x in step.inputs if x is not value), None)
        (value,) = step.outputs


def _source(value: Value, makers: Mapping[Value, Step]) -> Value:
    """Returns the value of which this one is a view."""
    while (maker := makers.get(value)) and views.is_view(maker):
        value = maker.inputs[0]
    return value


def _addend_shape(
    addition: Step, addend: Value, shape: tuple[int, ...], row_axes: int, makers: Mapping[Value, Step]
) -> tuple[int, ...] | None:
    """Returns the shape in which a term is added to a sum of this shape, or None if XLA would have to write it."""
    own, added_in = addend.aval.shape, addition.outputs[0].aval.shape
    if added_in == shape or not own:
        return own
    if own == added_in:
        return None if addend in makers else shape
    # What remains must be a bias, which has the sum's last axes and no others.
    is_trailing = any(own == (1,) * count + added_in[count:] for count in range(len(own)))
    is_bias = is_trailing and addend.aval.size == math.prod(shape[row_axes:])
    return (1,) * row_axes + shape[row_axes:] if is_bias else None


def _product(
    long: Matrices, short: Matrices, scales: Sequence[tuple[Step, Value]], like: Value, row_axes: int, steps: list[Step]
) -> Value:
    """Appends the sum of both products, with the type of `like`, whose first `row_axes` axes are rows. Returns it."""
    out = tuple(range(like.aval.ndim))
    sizes = dict(enumerate((*like.aval.shape, *(term.k for term in (*long.terms, *short.terms)))))

    def shaped(term: Term, like: Step, summed: int, kept: Labels) -> tuple[Summand, list[Value]]:
        free = tuple(x for x in kept if x < row_axes), tuple(x for x in kept if x >= row_axes)
        labels = [(*own, summed) if k_major else (summed, *own) for own, k_major in zip(free, term.k_major)]
        shapes = (tuple(sizes[x] for x in own) for own in labels)
        return Summand(*labels), [reshaped(x, shape, like, steps) for x, shape in zip(term.operands, shapes)]

    operands, smaller = short.operands, int(short.n <= short.m)
    written = [x for x, side in zip(operands, short.sides) if short.spec.sources[side]]
    if scales:
        written.append(operands[smaller])
        scaled = functools.partial(_scaled, [step.name for step, _ in scales])
        (operands[smaller],) = emit(scaled, [operands[smaller], *(x for _, x in scales)], short.step, steps)
    (lhs, rhs), first = shaped(long.terms[0], long.step, len(out), out)
    terms = enumerate((*long.terms[1:], short.terms[0]._replace(operands=operands), *short.terms[1:]), len(out) + 1)
    later = [shaped(term, short.step, summed, views.labels_of(views.label(like, out))) for summed, term in terms]
    passes = tuple(x.aval.size * x.aval.dtype.itemsize for x in dict.fromkeys(written))
    variant = Summed(tuple(summand for summand, _ in later), first[0].aval.dtype.name, passes)
    named = [pair[side] for side in (LEFT, RIGHT) for _, pair in later]
    sources = tuple(long.spec.sources[side] for side in long.sides)
    spec = replace(long.spec, lhs=lhs, rhs=rhs, out=out, dtype=like.aval.dtype, variant=variant, sources=sources)
    steps.append(Step(product_p, {"spec": spec}, [*first, *named], [Value(like.aval)], long.step.origin))
    return steps[-1].outputs[0]


def _scaled(names: Sequence[str], operand: jax.Array, *scales: jax.Array) -> list[jax.Array]:
    """Multiplies or divides the operand by each scale in float32, and rounds it once."""
    wide = operand.astype(jnp.float32)
    for name, scale in zip(names, scales):
        wide = _SCALINGS[name](wide, jnp.asarray(scale, jnp.float32).reshape(()))
    return [wide.astype(operand.dtype)]
