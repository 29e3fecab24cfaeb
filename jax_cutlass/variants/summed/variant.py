"""Defines the variant for `A1 @ B1 + A2 @ B2`. Only lowering makes one, so it has no rules for JAX or for shards."""

import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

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


@dataclass(frozen=True)
class Summed(Variant):
    """The variant of a dense product to which its kernel adds a second one, whose operands are its named operands.

    Each product sums over one label of its own. They have the same labels for rows and columns, and no batch.
    """

    lhs: Labels  # The labels of the second product's operands, which have no axes of extent 1.
    rhs: Labels
    dtype: str  # All four operands have this dtype.
    passes: tuple[int, ...] = ()  # The bytes of each operand of the second product that XLA first scales or converts.

    commutes = can_gate = False
    policies = OwnPolicies("sums of two products", "variants/summed/cuda", ("hopper",))

    @property
    def summed(self) -> int:
        """The label that the second product sums over."""
        (label,) = {*self.lhs} & {*self.rhs}
        return label

    # Planning, the source and the launch.

    @property
    def operands(self) -> tuple[Operand, ...]:
        named = (LEFT, "second_lhs", self.lhs), (RIGHT, "second_rhs", self.rhs)
        return tuple(Operand(side, name, self.dtype, tuple((x, 1) for x in labels)) for side, name, labels in named)

    def problem(self, dense: Problem, layout: Layout) -> Problem:
        """Returns the problem whose K is the first product's, rounded up to whole steps, and then the second's."""
        return replace(dense, k=round_up(dense.k, dense.math.tile_k) + layout.sizes[self.summed])

    def complete(self, kernel: Kernel) -> Kernel:
        # One main loop reads both products, so the second's operands must lie as the first's do.
        majors = kernel.problem.k_major_a, kernel.problem.k_major_b
        needs = (Needs(k_major, aligned=True, k_minor=not k_major) for k_major in majors)
        placed, a, b = self._second(kernel).place_operands(*needs)
        assert (placed.k_major_a, placed.k_major_b) == majors
        return replace(kernel, others=(b, a) if kernel.layout.swapped else (a, b))

    def _second(self, kernel: Kernel) -> Kernel:
        """Returns the kernel as it would be for the second product alone, with the same tiles and the same roles."""
        layout = replace(kernel.layout, groups={**kernel.layout.groups, "k": (self.summed,)})
        fused = replace(kernel.fused, lhs=self.lhs, rhs=self.rhs, variant=DENSE)
        return replace(kernel, layout=layout, fused=fused, operands=kernel.others)

    def additions(self, kernel: Kernel) -> Additions:
        parameters: dict[str, Argument] = {}
        for name, found in zip("ab", launch.operands(self._second(kernel)).parameters.values(), strict=True):
            assert isinstance(found, TensorMap)
            buffer = len(kernel.operands) + len(kernel.inputs) + found.buffer
            parameters[f"TensorMap second_{name}"] = replace(found, buffer=buffer)
        parameters["int second_start"] = struct.pack("<i", kernel.problem.k - kernel.layout.sizes[self.summed])
        arguments = "nullptr, SecondProduct{&second_a, &second_b, second_start}.address()"
        return Additions("_summed", pointers=Binding(arguments, parameters))

    def key_words(self, draft: Draft) -> Iterable[str]:
        return key.product_words(draft.posed, "summed", self._extents(draft))

    def describe_extents(self, kernel: Kernel) -> str:
        return f"{self._extents(kernel)} batch={kernel.problem.batch}"

    def _extents(self, draft: Draft) -> str:
        return f"m={draft.posed.m} n={draft.posed.n} k={draft.layout.extent('k')}+{draft.layout.sizes[self.summed]}"

    def details(self, kernel: Kernel) -> Iterator[str]:
        yield "one main loop sums both products"

    def why_copied(self, kernel: Kernel, buffer: int, placement: Placement) -> tuple[str, str]:
        is_second = 0 <= buffer - len(kernel.operands) - len(kernel.inputs) < len(kernel.others)
        if is_second and placement.rearranged:
            return "rearranged", "the second product's operands must lie as the first's do"
        return super().why_copied(kernel, buffer, placement)

    # The reference and dispatch.

    def extents(self, others: Sequence[Value]) -> dict[int, int]:
        return {self.summed: others[0].aval.shape[self.lhs.index(self.summed)]}

    def reference(self, operands: Sequence[jax.Array], spec: Product) -> jax.Array:
        first = super().reference(operands[:2], spec)
        out = tuple(label for label in spec.out if label in self.lhs + self.rhs)
        second = super().reference(operands[2:], replace(spec, lhs=self.lhs, rhs=self.rhs, out=out))
        return first + second.reshape(first.shape)

    def for_tuning(self, arrays: list[jax.Array], sizes: Mapping[int, int], draw: DrawSizes) -> list[jax.Array]:
        """Rounds the tuner's operands for the second product, so that its checks still have exact sums."""
        *others, lhs, rhs = arrays
        return [*others, jnp.round(lhs) / 16, jnp.round(rhs)]

    def describe(self, lhs: str, rhs: str, others: Sequence[str]) -> str:
        return f"{lhs} @ {rhs} + {' @ '.join(others)}"

    def multiplications(self, spec: Product, sizes: Mapping[int, int]) -> int:
        rows, columns, terms, _ = spec.extents(sizes)
        return rows * columns * (terms + sizes[self.summed])

    def why_slower(self, spec: Product, kernel: Kernel, extents: tuple[int, ...]) -> str | None:
        """Returns None, since fusion/sums.py keeps the products apart wherever that is estimated to be faster."""
        return None
