"""Sums two ragged products of the same rows in one kernel, as the input gradient of gated experts needs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax

from jax_cutlass.backends import key
from jax_cutlass.backends.instance import Binding
from jax_cutlass.backends.kernel import Draft, Kernel
from jax_cutlass.backends.variant import Additions
from jax_cutlass.ir.program import Program, Step, Value
from jax_cutlass.lowering import dispatch, outdated_entries
from jax_cutlass.lowering.target import Target
from jax_cutlass.plan import Layout, Problem
from jax_cutlass.plan.operand import Operand
from jax_cutlass.primitives.product import Product, product_p
from jax_cutlass.primitives.variant import DrawSizes
from jax_cutlass.variants.ragged import kinds
from jax_cutlass.variants.ragged.variant import Ragged
from jax_cutlass.variants.summed.variant import Summand, Summed

_ALIKE = "lhs", "rhs", "out", "dtype", "precision", "implementation", "config", "variant"  # These are fields of specs.


@dataclass(frozen=True)
class SummedRagged(Ragged):
    """An M-grouped product to which its kernel adds a second. That one's operands follow the group sizes."""

    second: Summed

    can_gate = False
    policies = Summed.policies

    # Planning, the source and the launch.

    @property
    def operands(self) -> tuple[Operand, ...]:
        return super().operands + self.second.operands

    def problem(self, dense: Problem, layout: Layout) -> Problem:
        return super().problem(self.second.problem(dense, layout), layout)

    def complete(self, kernel: Kernel) -> Kernel:
        return super().complete(self.second.complete(kernel))

    def additions(self, kernel: Kernel) -> Additions:
        ragged, summed = super().additions(kernel), self.second.additions(replace(kernel, others=kernel.others[:-1]))
        arguments = summed.pointers.arguments.replace("nullptr", "list", 1)
        pointers = Binding(arguments, {**ragged.pointers.parameters, **summed.pointers.parameters})
        constants = {**ragged.constants, **summed.constants}
        return replace(ragged, suffix=summed.suffix + ragged.suffix, constants=constants, pointers=pointers)

    def key_words(self, draft: Draft) -> Iterable[str]:
        return key.product_words(draft.posed, "ragged", f"{self.second.extents_of(draft)} groups={self.groups}")

    def describe_extents(self, kernel: Kernel) -> str:
        return f"{self.second.describe_extents(kernel)}, m in {self.groups} groups"

    def details(self, kernel: Kernel) -> Iterator[str]:
        yield from self.second.details(kernel)
        yield from super().details(kernel)

    # The reference and dispatch.

    def extents(self, others: Sequence[Value]) -> dict[int, int]:
        return super().extents(others) | self.second.extents(others[1:])

    def reference(self, operands: Sequence[jax.Array], spec: Product) -> jax.Array:
        first, second = (own.variant.reference(arrays, own) for arrays, own in self._apart(operands, spec))
        return first + second

    def lean_reference(self, operands: Sequence[jax.Array], spec: Product) -> jax.Array:
        first, second = (own.variant.lean_reference(arrays, own) for arrays, own in self._apart(operands, spec))
        return first + second

    def _apart(self, operands: Sequence[jax.Array], spec: Product) -> Iterator[tuple[list[jax.Array], Product]]:
        """Yields the operands and the spec of each product."""
        spec = replace(spec, variant=self.ragged_part())
        ((lhs, rhs),) = self.second.later
        yield list(operands[:3]), spec
        yield [*operands[3:], operands[2]], replace(spec, lhs=lhs, rhs=rhs)

    def for_tuning(self, arrays: list[jax.Array], sizes: Mapping[int, int], draw: DrawSizes) -> list[jax.Array]:
        *others, own = super().for_tuning(arrays, sizes, draw)
        return [*self.second.for_tuning(others, sizes, draw), own]

    def describe(self, lhs: str, rhs: str, others: Sequence[str]) -> str:
        return f"{self.second.describe(lhs, rhs, others[1:])} in groups {others[0]}"

    def multiplications(self, spec: Product, sizes: Mapping[int, int]) -> Any:
        return self.second.multiplications(spec, {**sizes, self.group: 1})


def with_summed_products(program: Program, target: Target) -> Program:
    """Returns the program with one product in place of each sum of two ragged ones that nothing else reads."""
    makers, readers = program.makers(), program.readers()

    def summed(step: Step, steps: list[Step]) -> list[Value] | None:
        if step.name not in ("add", "add_any") or any(readers[x] != 1 or x not in makers for x in step.inputs):
            return None
        first, second = (next(x for x in reversed(steps) if value in x.outputs) for value in step.inputs)
        if not _can_sum(first, second, target):
            return None
        spec: Product = first.params["spec"]
        assert target.gpu
        (rows, columns), terms = step.outputs[0].aval.shape, first.inputs[0].aval.shape[1]
        problem = Problem(rows, columns, terms)
        outdated_entries.warn_replanned(problem, target.gpu, "one kernel now sums it and another ragged product")
        term, new = spec.lhs[1], max(spec.lhs + spec.rhs + spec.out) + 1
        later = Summand(*(tuple(new if x == term else x for x in labels) for labels in (spec.lhs, spec.rhs)))
        variant = SummedRagged(**vars(spec.variant), second=Summed((later,), first.inputs[0].aval.dtype.name))
        params = {"spec": replace(spec, variant=variant)}
        steps.append(Step(product_p, params, [*first.inputs, *second.inputs[:2]], step.outputs, first.origin))
        return list(step.outputs)

    is_ragged = (x.primitive is product_p and isinstance(x.params["spec"].variant, Ragged) for x in program.steps)
    return program.substituted(summed).pruned() if sum(is_ragged) > 1 else program


def _can_sum(first: Step, second: Step, target: Target) -> bool:
    """Returns whether two steps are like M-grouped products of the same sizes, which gain from sharing a kernel."""
    if not all(x.primitive is product_p and kinds.plain_on_hopper(x, target) for x in (first, second)):
        return False
    spec, other = first.params["spec"], second.params["spec"]
    is_alike = all(getattr(spec, name) == getattr(other, name) for name in _ALIKE)
    if not is_alike or spec.variant.summed or first.inputs[2] is not second.inputs[2] or not target.allows_rewrites:
        return False
    sizes, ragged = dispatch.sizes_of(first), spec.variant
    is_plain = spec.lhs[0] == ragged.axis and len(spec.lhs) == len(spec.out) == 2 and len(spec.rhs) == 3
    if not is_plain or sizes != dispatch.sizes_of(second) or 1 in sizes.values():
        return False
    if first.inputs[0].aval.dtype != second.inputs[0].aval.dtype or (spec.config and spec.config.family != "hopper"):
        return False
    # Longer sums have little to gain, and their rows would wait in more memory than the first result takes.
    is_short = sizes[spec.lhs[1]] <= sizes[spec.out[1]]
    return spec.out[0] == ragged.axis and is_short
