"""Chooses what a kernel writes of a fused function's work along segments, if that work saves XLA a pass over memory.

It does where its result must be in memory, as RoPE's must for cuDNN, or where only small results are left.
A derivative also wants values on the way there. The kernel writes those that are small, and the array that the work
starts from. XLA computes the others again from these, which definitions.py allows only for factors.
"""

from collections.abc import Callable, Collection, Iterable, Sequence

from jax_cutlass.fusion import definitions
from jax_cutlass.fusion.absorbing import upstream
from jax_cutlass.fusion.segments.tracking import MOVES, SegmentEpilogue, along_segments
from jax_cutlass.fusion.stages import Stage
from jax_cutlass.fusion.surroundings import Surroundings
from jax_cutlass.ir import views
from jax_cutlass.ir.program import Step, Value
from jax_cutlass.primitives.product import product_p
from jax_cutlass.runtime import environment
from jax_cutlass.variants.quantized.matching import trail

_MAX_WHOLE, _MAX_SMALL = 3, 4  # A kernel writes at most so many results of the product's size, and so many others.
_SUMS = ("add_any", "reduce_sum")  # A derivative adds its terms by these, and no comparison can rely on their bits.

# Given a product and some of the steps after it, this returns the last values that all of their work passes through.
Waist = Callable[[Sequence[Value], Sequence[Step]], tuple[list[Value], int]]


def chosen(around: Surroundings, stage: Stage, waist_of: Waist) -> tuple[set[Step], list[Value]] | None:
    """Returns the steps and the results of the stage's kernel, or None if it is not to work along segments."""
    first = stage.products[0]
    if first.params["spec"].quantizer or any(trail(operand, around.makers) for operand in first.inputs[:2]):
        return None  # Partition will make it a quantized product.
    product, own = first.outputs[0], set(stage.values())
    # A bias is as large as one row, and XLA need not transpose one token. Under batch invariance, neither may matter.
    invariant = environment.batch_invariant()

    def may_join(step: Step) -> bool:
        is_plain = step in around.fusible or (step in around.fused and step.name in MOVES)
        return is_plain and all(invariant or x in own or around.is_small(x, product) for x in step.inputs)

    if not (epilogue := along_segments(stage, may_join)):
        return None
    offered = set(epilogue.steps.values())
    exits = _exits(around, epilogue, offered)
    stored = _unaliased(around, (x for x in exits if around.must_be_written(x, offered)))
    targets = [
        value for value in stored if value in epilogue.mixed and (invariant or not _is_transposed(around, value))
    ]
    if not any(map(epilogue.is_whole, targets)):
        targets = _unaliased(around, exits)
        if any(map(epilogue.is_whole, targets)):
            return None
    inside = upstream(targets, around.makers, offered.__contains__)
    if not any(epilogue.is_whole(x) and x in epilogue.mixed for step in inside for x in step.outputs):
        return None

    wanted = [value for value in _unaliased(around, _exits(around, epilogue, inside)) if value not in targets]
    results = targets + [value for value in wanted if value in stored or epilogue.is_small(value)]
    if again := [value for value in wanted if value not in results]:
        before = sorted((x for x in inside if epilogue.mixed.isdisjoint(x.outputs)), key=around.positions.__getitem__)
        results += _unaliased(around, waist_of([product], before)[0])
        if not all(_is_exact(around, value, results) or _is_factor(around, value, inside) for value in again):
            return None
    # A call gives all of its results at once.
    results = list(dict.fromkeys(x for value in results for x in around.makers[value].outputs))
    whole, small = (sum(map(test, results)) for test in (epilogue.is_whole, epilogue.is_small))
    return (inside, results) if whole + small == len(results) and whole <= _MAX_WHOLE and small <= _MAX_SMALL else None


def _exits(around: Surroundings, epilogue: SegmentEpilogue, steps: set[Step]) -> list[Value]:
    """Returns the values of the product and of these steps that something else reads."""
    values = (*epilogue.products, *(value for value, step in epilogue.steps.items() if step in steps))
    return [value for value in values if value in around.returned or not steps.issuperset(around.consumers[value])]


def _unaliased(around: Surroundings, values: Iterable[Value]) -> list[Value]:
    """Returns the distinct arrays of which the values are reshaped or broadcast forms."""
    found: dict[Value, None] = {}
    for value in values:
        while around.is_alias(value):
            value = around.makers[value].inputs[0]
        found[value] = None
    return list(found)


def _is_transposed(around: Surroundings, value: Value) -> bool:
    """Returns whether products read the value with a batch axis inside, as attention by `einsum` reads its heads.

    XLA transposes such an operand, in a pass that takes in the work along segments.
    """

    def transposes(step: Step) -> bool:
        if views.is_reshape(step) or around.is_free(step):
            return _is_transposed(around, step.outputs[0])
        if step.primitive is not product_p or value not in step.inputs[:2]:
            return False
        spec = step.params["spec"]
        labels = views.labels_of(views.label(value, spec.lhs if step.inputs[0] is value else spec.rhs))
        is_batch = [label in spec.lhs and label in spec.rhs and label in spec.out for label in labels]
        return is_batch != sorted(is_batch, reverse=True)

    return any(map(transposes, around.consumers[value]))


def _is_exact(around: Surroundings, value: Value, results: Collection[Value]) -> bool:
    """Returns whether XLA gets the kernel's very bits for the value, since nothing rounds between a result and it."""
    while value not in results:
        step = around.makers[value]
        if not (around.is_free(step) or views.is_reshape(step) or step.name in ("abs", "neg")):
            return False
        value = step.inputs[0]
    return True


def _is_factor(around: Surroundings, value: Value, inside: Collection[Step]) -> bool:
    """Returns whether multiples of the value only scale other arrays outside the kernel, or are summed."""
    found = [value]
    for each in found:
        if each in around.returned:
            return False
        for step in around.consumers[each]:
            moves = around.is_free(step) or views.is_reshape(step)
            if not moves and (step in inside or step.name in _SUMS or definitions.hides(step, each, around)):
                continue
            if not moves and step.name not in ("mul", "div", "neg", "convert_element_type"):
                return False
            found += [x for x in step.outputs if x not in found]
    return True
