"""Gives one launch to the products that share an operand and have no epilogue, where that is estimated to be faster.

The projections to queries, keys and values are such products, and so are the gradients of their weights. Each may be
too small to fill the GPU. XLA would merge them by copying their other operands side by side, where a grouped kernel
reads each operand and writes each result in its own place.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from jax_cutlass.backends import cost
from jax_cutlass.epilogue import operations
from jax_cutlass.fusion import alternatives
from jax_cutlass.fusion.idioms.steps import is_typed_whole
from jax_cutlass.fusion.waiting import Waiting
from jax_cutlass.ir.program import Program, Step, Value, reshaped
from jax_cutlass.lowering.dispatch import Decision
from jax_cutlass.primitives import gain
from jax_cutlass.primitives.product import Product, product_p, with_spec
from jax_cutlass.primitives.region import region_p
from jax_cutlass.primitives.variant import DENSE
from jax_cutlass.variants.grouped.primitive import COLUMNS, ROWS, TERMS, grouped_p
from jax_cutlass.variants.summed.rewrite import Matrices, as_matrices

_MAX_MEMBERS = 4
# A grouped kernel cannot split K or swap its operands, which thinner products need. Its lines must need no padding.
MIN_EXTENT, _ALIGNMENT = 256, 8


class _Member(NamedTuple):
    """A region that writes its product as it is."""

    region: Step
    matrices: Matrices  # Its step reads and makes the values of the program around the region.
    rest: Sequence[Step]  # These take the squared norm of the result, if the region has that too.


def with_shared_launches(program: Program, grouper: alternatives.Grouper) -> Program:
    """Returns the program with one region in place of each family of products that one launch could compute."""
    members = {step: member for step in program.steps if (member := _as_member(step))}
    groups = list(_families(program, members)) if len(members) > 1 else []
    if not groups:
        return program
    merge = alternatives.Merge(_gains, "fuse now runs it and other products in one launch")
    return grouper.with_groups(program, groups, lambda group, _: [_merged([members[x] for x in group])], merge)


def _as_member(region: Step) -> _Member | None:
    """Returns the region as a member, if it only transposes or widens its product, and perhaps reduces that."""
    if (
        region.primitive is not region_p
        or not is_typed_whole(region)
        or sum(x.aval.size > 1 for x in region.outputs) != 1
    ):
        return None
    own: Program = region.params["program"]
    if sum(x.primitive is product_p for x in own.steps) != 1 or any(not x.sharding.mesh.empty for x in own.avals()):
        return None
    own = alternatives.inlined(region)
    (result,) = (x for x in own.outputs if x.aval.size > 1)
    product, *moves = own.returning([result]).steps
    if product.primitive is not product_p or not all(x.name == "transpose" or operations.widens(x) for x in moves):
        return None
    spec: Product = product.params["spec"]
    out = spec.out
    for step in moves:
        out = tuple(out[axis] for axis in step.params.get("permutation", range(len(out))))
    # What else the region computes must follow from the result, since that is all that the launch writes.
    rest = own.returning([x for x in own.outputs if x is not result], given=[result])
    if spec.variant != DENSE or any(spec.sources) or any(x is not result for x in rest.inputs):
        return None
    matrices = as_matrices(replace(with_spec(product, out=out, dtype=result.aval.dtype), outputs=[result]))
    extents = (matrices.m, matrices.n, matrices.k) if matrices else (0,)
    if not matrices or min(extents) < MIN_EXTENT or any(extent % _ALIGNMENT for extent in extents):
        return None
    return _Member(region, matrices, rest.steps)


def _families(program: Program, members: dict[Step, _Member]) -> Iterator[list[Step]]:
    """Yields the regions of products that are alike, share an operand, and can run together in no more memory.

    So their operands must all wait for the same product, few may be written only for the launch, and no result may be
    consumed before the last one is made.
    """
    waiting, families = Waiting(program), defaultdict[tuple[Hashable, int, Value], list[Step]](list)
    for step, member in members.items():
        assert step.origin
        matrices = member.matrices
        form = _spec(matrices), matrices.operands[0].aval.dtype, step.origin.ctx, waiting.waits[step]
        for side, operand in enumerate(matrices.operands):
            families[form, side, operand].append(step)
    positions, consumers = {step: index for index, step in enumerate(program.steps)}, program.consumers()
    returned, taken = set(program.outputs), set[Step]()

    def outlives(region: Step, last: Step) -> bool:
        """Returns whether the result, or an array of at least its size that follows from it, is read after `last`."""
        (result,) = members[region].matrices.step.outputs
        between = Program((), list(filter(is_typed_whole, program.steps[positions[region] + 1 : positions[last]])), ())
        kept = (x for x in between.downstream([result]) if x.aval.size >= result.aval.size)
        return any(x in returned or any(positions[y] > positions[last] for y in consumers[x]) for x in kept)

    def is_held(array: Value, region: Step) -> bool:
        """Returns whether the array is written for the region alone. One after the last product replaces its result."""
        follows = waiting.ready(array) == waiting.waits[region] != -1
        return waiting.is_made(array) and not (follows or waiting.is_made_with_others(array) or waiting.is_kept(array))

    def holds_more(family: Sequence[Step], side: int) -> bool:
        """Returns whether the operands on this side that must wait for the last one are larger than any result."""
        products = [members[region].matrices for region in family]
        arrays = {waiting.array(each.operands[side], {}) for each in products}
        held = sorted(x.aval.size for x in arrays if is_held(x, family[0]))
        return sum(held[:-1]) > max(each.m * each.n for each in products)

    for (_, shared, _), family in families.items():
        # A product that outweighs all its siblings fills the GPU alone, and their tiles would only add a partial wave.
        sizes = [members[region].matrices.m * members[region].matrices.n for region in family]
        family = [region for region, size in zip(family, sizes) if 2 * size <= sum(sizes)]
        is_free = 1 < len(family) <= _MAX_MEMBERS and taken.isdisjoint(family)
        if (
            is_free
            and not holds_more(family, 1 - shared)
            and all(outlives(region, family[-1]) for region in family[:-1])
        ):
            taken.update(family)
            yield family


def _spec(matrices: Matrices) -> Product:
    """Returns the product's spec as a member of a grouped launch, without what tells it from its siblings."""
    (term,), own = matrices.terms, matrices.spec
    lhs, rhs = ((x, TERMS) if k_major else (TERMS, x) for x, k_major in zip((ROWS, COLUMNS), term.k_major))
    return Product(lhs, rhs, (ROWS, COLUMNS), own.dtype, own.precision, own.implementation, loose=True)


def _merged(members: Sequence[_Member]) -> Step:
    """Returns a region that computes the members' products in one launch, and leaves the rest to XLA."""
    like, spec, steps = members[0].region, _spec(members[0].matrices), list[Step]()
    operands, results = list[Value](), list[Value]()
    for each in (member.matrices for member in members):
        sizes = {ROWS: each.m, COLUMNS: each.n, TERMS: each.k}
        shapes = (tuple(sizes[label] for label in own) for own in (spec.lhs, spec.rhs))
        operands += [reshaped(x, shape, like, steps) for x, shape in zip(each.operands, shapes)]
        results.append(Value(each.step.outputs[0].aval.update(shape=(each.m, each.n))))
    steps.append(Step(grouped_p, {"spec": spec}, operands, results, like.origin))
    for member, result in zip(members, results):
        (original,) = member.matrices.step.outputs
        shaped = reshaped(result, original.aval.shape, like, steps)
        steps[:] = [replace(x, outputs=[original if y is shaped else y for y in x.outputs]) for x in steps]
        steps += member.rest
    inputs = list(dict.fromkeys(x for member in members for x in member.region.inputs))
    program = Program(inputs, steps, [x for member in members for x in member.region.outputs])
    return Step(region_p, {"program": program, "reuse": ()}, program.inputs, program.outputs, like.origin)


def _gains(merged: Sequence[Decision], apart: Sequence[Decision]) -> bool:
    """Returns whether one launch, with XLA's passes for any squared norms, is estimated to be faster."""
    calls = [call for each in (*merged, *apart) if (call := alternatives.call_of(each))]
    if len(merged) != 1 or len(calls) != 1 + len(apart):
        return False
    kernel = alternatives.untuned(calls[0])
    reduced = (x.products[0].outputs[0].aval for x, call in zip(apart, calls[1:]) if len(call.kernel.outputs) > 1)
    passes = sum(cost.copying(aval.size * aval.dtype.itemsize / 2, kernel.gpu) for aval in reduced)
    own = cost.cycles(kernel.problem, kernel.config, kernel.gpu, kernel.resources)
    return (own + passes) * gain.LEAST_GAIN <= sum(map(alternatives.cycles, apart))
