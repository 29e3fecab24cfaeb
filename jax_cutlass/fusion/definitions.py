"""Keeps a value to one definition where XLA computes part of a kernel's epilogue again.

What XLA computes differs from the kernel's own value by a rounding. A maximum, a sort or a comparison can show that
difference: `h == h.max()` holds nowhere if its two sides come from different copies of `h`. A second copy is harmless
only as a factor, which is how a derivative uses the intermediates of an activation, or as a term of the loss.

The examples below are for `z = x @ w` and `h = gelu(z)`. The kernel writes its waist `z`, and `h` as an extra result.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from jax_cutlass.fusion.surroundings import Surroundings
from jax_cutlass.ir import views
from jax_cutlass.ir.program import Step, Value
from jax_cutlass.primitives.product import product_p


@dataclass(frozen=True)
class Recomputation:
    """What XLA does with the steps beyond a kernel's waist."""

    # Whether nothing can compare one of the kernel's values with one of XLA's.
    is_consistent: bool
    # The steps that XLA runs from the waist alone, with its own copies of the kernel's extra results.
    own: Collection[Step] = ()


def recomputation(
    around: Surroundings,
    beyond: Sequence[Step],
    fused: Collection[Step],
    waist: Collection[Value],
    extra: Collection[Value],
) -> Recomputation:
    """Plans for a kernel that writes its `waist` and the `extra` results of the elementwise steps `beyond` it.

    `fused` holds those steps, and the reductions that the kernel runs.
    """
    makers = {value: step for step in beyond for value in step.outputs}
    # XLA computes the values that are wanted outside the kernel and not written by it. Some are only factors, as
    # gelu'(z) is. The others are exposed to comparisons, as the float32 copy of h whose maximum is taken would be.
    factors, exposed = list[Value](), list[Value]()
    for value in makers:
        readers = [step for step in around.consumers[value] if step not in fused]
        is_wanted = value not in extra and (readers or value in around.returned)
        # A view or a widened copy of the waist has the kernel's very bits.
        if is_wanted and around.source(value) not in waist:
            is_hidden = value not in around.returned and all(hides(step, value, around) for step in readers)
            (factors if is_hidden and around.source(value) not in extra else exposed).append(value)

    behind_exposed, behind_factors = _reads(exposed, makers, extra), _reads(factors, makers, extra)
    # The derivative of softplus, exp(z - h), relates the two. So it needs an h that comes from that very z.
    factors_need_own = not behind_factors.isdisjoint(waist) and not behind_factors.isdisjoint(extra)
    if not behind_exposed.isdisjoint(extra):
        # An exposed value reads the kernel's h. Then none may start from z too, and XLA cannot have an h of its own.
        return Recomputation(behind_exposed.isdisjoint(waist) and not factors_need_own)
    if not behind_exposed.isdisjoint(waist) and not all(_is_only_multiplied(value, around, fused) for value in extra):
        # An exposed value starts from z. It could be gelu(z) written a second time, and be compared with top_k(h).
        return Recomputation(False)
    own = {makers[value] for value in _reads(factors, makers, ()) if value in makers} if factors_need_own else set()
    return Recomputation(True, own)


def can_repeat(around: Surroundings, repeated: Collection[Value], steps: Collection[Step]) -> bool:
    """Returns whether a later kernel of these steps may compute the `repeated` values of an earlier epilogue again.

    It may if it uses them only as factors, or if nothing else reads them.
    """
    uses = [(step, x) for step in steps if step.outputs[0] not in repeated for x in step.inputs if x in repeated]
    is_private = all(x not in around.returned and {*around.consumers[x]} <= {*steps} for x in repeated)
    return is_private or all(hides(step, value, around) for step, value in uses)


def hides(step: Step, value: Value, around: Surroundings) -> bool:
    """Returns whether the step only scales or masks another full-size array by the value, or sums all of it."""
    if step.name == "select_n":
        return step.inputs[0] is value
    if step.name == "reduce_sum":
        return step.outputs[0].aval.size == 1
    others = [each for each in step.inputs if each is not value]
    return step.name in ("mul", "div") and len(others) == 1 and not around.is_small(others[0], value)


def _reads(values: Iterable[Value], makers: Mapping[Value, Step], written: Collection[Value]) -> set[Value]:
    """Returns the values and all that they are computed from, up to those that are `written` or have no maker."""
    found, pending = set[Value](), list(values)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += makers[value].inputs if value in makers and value not in written else ()
    return found


def _is_only_multiplied(value: Value, around: Surroundings, fused: Collection[Step]) -> bool:
    """Returns whether every reader outside the kernel is a product, which reads the value as it is or reshaped."""
    return value not in around.returned and all(
        step in fused
        or step.primitive is product_p
        or ((step.name == "reshape" or views.is_view(step)) and _is_only_multiplied(step.outputs[0], around, fused))
        for step in around.consumers[value]
    )
