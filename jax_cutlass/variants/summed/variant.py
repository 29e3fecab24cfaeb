"""Defines the variant for `A1 @ B1 + A2 @ B2 + ...`. Only lowering makes one, so it has no rules for JAX or shards."""

import itertools
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jax_cutlass.backends import key
from jax_cutlass.backends.hopper import launch
from jax_cutlass.backends.instance import Binding
from jax_cutlass.backends.kernel import Draft, Kernel
from jax_cutlass.backends.variant import Additions
from jax_cutlass.ir.program import Value
from jax_cutlass.plan import Labels, Layout, Needs, Placement, Problem
from jax_cutlass.plan.maths import round_up
from jax_cutlass.plan.operand import LEFT, RIGHT, Operand
from jax_cutlass.plan.problem import OwnPolicies
from jax_cutlass.primitives.product import Product
from jax_cutlass.primitives.variant import DENSE, DrawSizes, Variant
from jax_cutlass.runtime.recipe import Argument, TensorMap

T = TypeVar("T")
_ORDINALS = "second", "third", "fourth"
MAX_PRODUCTS = 1 + len(_ORDINALS)


class Summand(NamedTuple):
    """The labels of a later product's operands, which have no axes of extent 1."""

    lhs: Labels
    rhs: Labels

    @property
    def summed(self) -> int:
        """The label that it sums over."""
        (label,) = {*self.lhs} & {*self.rhs}
        return label


@dataclass(frozen=True)
class Summed(Variant):
    """The variant of a dense product to which its kernel adds others, whose operands are its named operands.

    Each product sums over one label of its own. They have the same labels for rows and columns, and no batch. The named
    operands are the later products' left ones, and then their right ones.
    """

    later: tuple[Summand, ...]
    dtype: str  # All operands have this dtype.
    passes: tuple[int, ...] = ()  # The bytes of each operand of a later product that XLA first scales or converts.

    commutes = can_gate = False
    policies = OwnPolicies("sums of products", "variants/summed/cuda", ("hopper",))

    def paired(self, others: Sequence[T]) -> Iterator[tuple[Summand, T, T]]:
        """Yields each later product with its left and right operand, given the named operands."""
        return zip(self.later, others[: len(self.later)], others[len(self.later) :], strict=True)

    # Planning, the source and the launch.

    @property
    def operands(self) -> tuple[Operand, ...]:
        return tuple(
            Operand(side, f"{ordinal}_{name}", self.dtype, tuple((x, 1) for x in summand[side]))
            for side, name in ((LEFT, "lhs"), (RIGHT, "rhs"))
            for ordinal, summand in zip(_ORDINALS, self.later)
        )

    def _terms(self, layout: Layout) -> list[int]:
        """Returns the K of each product."""
        return [layout.extent("k"), *(layout.sizes[each.summed] for each in self.later)]

    def _starts(self, layout: Layout, tile_k: int) -> list[int]:
        """Returns the K coordinate of each later product's first term, which starts a step."""
        return list(itertools.accumulate(round_up(k, tile_k) for k in self._terms(layout)[:-1]))

    def problem(self, dense: Problem, layout: Layout) -> Problem:
        """Returns the problem whose K is that of each product in turn."""
        return replace(dense, k=self._starts(layout, dense.math.tile_k)[-1] + self._terms(layout)[-1])

    def complete(self, kernel: Kernel) -> Kernel:
        # One main loop reads all products, so the later ones' operands must lie as the first's do.
        majors, pairs = (kernel.problem.k_major_a, kernel.problem.k_major_b), []
        for summand in self.later:
            needs = (Needs(k_major, aligned=True, k_minor=not k_major) for k_major in majors)
            placed, a, b = _alone(kernel, summand).place_operands(*needs)
            assert (placed.k_major_a, placed.k_major_b) == majors
            pairs.append((b, a) if kernel.layout.swapped else (a, b))
        return replace(kernel, others=tuple(pair[side] for side in (LEFT, RIGHT) for pair in pairs))

    def additions(self, kernel: Kernel) -> Additions:
        parameters: dict[str, Argument] = {}
        count, starts = len(self.later), self._starts(kernel.layout, kernel.problem.math.tile_k)
        for index, (summand, *placements) in enumerate(self.paired(kernel.others)):
            maps = launch.operands(_alone(kernel, summand, *placements)).parameters.values()
            for name, found in zip("ab", maps, strict=True):
                assert isinstance(found, TensorMap)
                buffer = len(kernel.operands) + len(kernel.inputs) + found.buffer * count + index
                parameters[f"TensorMap {_ORDINALS[index]}_{name}"] = replace(found, buffer=buffer)
            parameters[f"int {_ORDINALS[index]}_start"] = struct.pack("<i", starts[index])
        summands = ", ".join(f"Summand{{&{x}_a, &{x}_b, {x}_start}}" for x in _ORDINALS[:count])
        arguments = f"nullptr, LaterSummands<{count}>{{{{{summands}}}}}.address()"
        return Additions("_summed", {"LaterSummands": count}, Binding(arguments, parameters))

    def key_words(self, draft: Draft) -> Iterable[str]:
        return key.product_words(draft.posed, "summed", self.extents_of(draft))

    def describe_extents(self, kernel: Kernel) -> str:
        return f"{self.extents_of(kernel)} batch={kernel.problem.batch}"

    def extents_of(self, draft: Draft) -> str:
        """Returns the extents as keys and `explain` show them."""
        return f"m={draft.posed.m} n={draft.posed.n} k={'+'.join(map(str, self._terms(draft.layout)))}"

    def details(self, kernel: Kernel) -> Iterator[str]:
        yield f"one main loop sums {'both' if len(self.later) == 1 else f'all {len(self.later) + 1}'} products"

    def why_copied(self, kernel: Kernel, buffer: int, placement: Placement) -> tuple[str, str]:
        index = buffer - len(kernel.operands) - len(kernel.inputs)
        if 0 <= index < len(kernel.others) and placement.rearranged:
            return (
                "rearranged",
                f"the {_ORDINALS[index % len(self.later)]} product's operands must lie as the first's do",
            )
        return super().why_copied(kernel, buffer, placement)

    # The reference and dispatch.

    def extents(self, others: Sequence[Value]) -> dict[int, int]:
        return {x.summed: lhs.aval.shape[x.lhs.index(x.summed)] for x, lhs, _ in self.paired(others)}

    def reference(self, operands: Sequence[jax.Array], spec: Product) -> jax.Array:
        total = super().reference(operands[:2], spec)
        for (lhs, rhs), *own in self.paired(operands[2:]):
            out = tuple(label for label in spec.out if label in lhs + rhs)
            total += super().reference(own, replace(spec, lhs=lhs, rhs=rhs, out=out)).reshape(total.shape)
        return total

    def for_tuning(self, arrays: list[jax.Array], sizes: Mapping[int, int], draw: DrawSizes) -> list[jax.Array]:
        """Rounds the tuner's operands for the later products, so that its checks still have exact sums."""
        count = len(self.later)
        lefts, rights = arrays[-2 * count : -count], arrays[-count:]
        return [*arrays[: -2 * count], *(jnp.round(x) / 16 for x in lefts), *map(jnp.round, rights)]

    def describe(self, lhs: str, rhs: str, others: Sequence[str]) -> str:
        return " + ".join([f"{lhs} @ {rhs}", *(f"{left} @ {right}" for _, left, right in self.paired(others))])

    def multiplications(self, spec: Product, sizes: Mapping[int, int]) -> int:
        rows, columns, terms, _ = spec.extents(sizes)
        return rows * columns * (terms + sum(sizes[each.summed] for each in self.later))

    def why_slower(self, spec: Product, kernel: Kernel, extents: tuple[int, ...]) -> str | None:
        """Returns None, since fusion/sums.py keeps the products apart wherever that is estimated to be faster."""
        return None


def _alone(kernel: Kernel, summand: Summand, *operands: Placement) -> Kernel:
    """Returns the kernel as it would be for one later product alone, with the same tiles and the same roles."""
    layout = replace(kernel.layout, groups={**kernel.layout.groups, "k": (summand.summed,)})
    fused = replace(kernel.fused, lhs=summand.lhs, rhs=summand.rhs, variant=DENSE)
    return replace(kernel, layout=layout, fused=fused, operands=operands)
