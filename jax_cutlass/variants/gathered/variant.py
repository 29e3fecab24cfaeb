"""Defines the variant that gathers an operand's rows. Only lowering makes one, so it has no rules for JAX or shards."""

import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from jax_cutlass.backends.instance import Binding, braced
from jax_cutlass.backends.kernel import Draft, FusedProduct, Kernel
from jax_cutlass.backends.variant import Additions
from jax_cutlass.ir.program import Value
from jax_cutlass.plan import Config, Gpu, Labels, Layout, Needs, Placement, Problem
from jax_cutlass.plan.layout import TMA_ALIGNMENT, Array
from jax_cutlass.plan.operand import LEFT, Operand
from jax_cutlass.plan.problem import OwnPolicies
from jax_cutlass.primitives.product import Product
from jax_cutlass.primitives.variant import DrawSizes
from jax_cutlass.runtime.recipe import Argument, Pointer
from jax_cutlass.variants.gathered.primitives import gather_p
from jax_cutlass.variants.ragged.variant import Ragged


def _refusal(config: Config) -> str | None:
    if config.schedule == "swapped":
        return "cannot gather rows: use one with schedule='cooperative' or 'pingpong'"
    return None


def refusal_of_b(config: Config) -> str | None:
    """Returns why a config of the Hopper family cannot gather B. One that can do so can gather A too."""
    if config.schedule != "swapped" and config.tile_n % 64:
        return f"has tile_n={config.tile_n}, and gathers 64 columns at a time: use a multiple of 64"
    return _refusal(config)


_OF_A = OwnPolicies("products that gather rows", "variants/gathered/cuda", ("hopper",), _refusal)
_OF_B = _OF_A._replace(refusal=refusal_of_b)


@dataclass(frozen=True)
class Gathered(Ragged):
    """The variant of a 16-bit ragged product with no batch, one of whose operands is `tokens[indices]`.

    That operand is `tokens`, a matrix whose first axis has the label `tokens` in place of the ragged axis. The indices
    follow the group sizes among the named operands.
    """

    side: int
    tokens: int

    policies = _OF_A

    @property
    def can_gate(self) -> bool:  # type: ignore[override]
        return self.side == LEFT

    def _plain(self, labels: Labels) -> Labels:
        """Returns the labels that an array has once its rows are gathered."""
        return tuple(self.axis if label == self.tokens else label for label in labels)

    def _free(self, layout: Layout) -> str:
        """Returns "m" if the gathered operand is A, and "n" if it is B."""
        return "n" if bool(self.side) != layout.swapped else "m"

    # Planning, the source and the launch.

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (*super().operands, Operand(LEFT, "indices", "int32", ((self.axis, 1),)))

    def folds(self, sizes: Mapping[int, int], fused: FusedProduct, gpu: Gpu, config: Config | None) -> list[Layout]:
        return super().folds(sizes, replace(fused, lhs=self._plain(fused.lhs), rhs=self._plain(fused.rhs)), gpu, config)

    def problem(self, dense: Problem, layout: Layout) -> Problem:
        free = self._free(layout)
        demands = replace(dense.demands, policies=_OF_A if free == "m" else _OF_B, gathered=free)
        return super().problem(replace(dense, demands=demands), layout)

    def place(self, draft: Draft, free: str, needs: Needs | None) -> tuple[Placement, bool, int]:
        if free == self._free(draft.layout):
            groups = {role: (self.tokens,) if own == (self.axis,) else own for role, own in draft.layout.groups.items()}
            draft = replace(draft, layout=replace(draft.layout, groups=groups))
        return super().place(draft, free, needs)

    def complete(self, kernel: Kernel) -> Kernel:
        return super().complete(replace(kernel, others=(kernel.layout.place(Array((self.axis,), 4)),)))

    def additions(self, kernel: Kernel) -> Additions:
        ragged, tokens, is_a = super().additions(kernel), kernel.operands[self.side], self._free(kernel.layout) == "m"
        parameters: dict[str, Argument] = {
            **ragged.pointers.parameters,
            "const int* indices": Pointer(len(kernel.operand_placements) - 2, kernel.others[0].size_bytes, 4),
            "unsigned pitch": struct.pack("<I", tokens.pitch(tokens.roles[0]) // TMA_ALIGNMENT),
            "int tokens": struct.pack("<i", tokens.shape[0]),
        }
        maps = [f"&b{part}" for part in range(len(kernel.operand_parts) - 1)] if is_a else ["&a"]
        operands = braced([braced(["a" if is_a else "b", "indices", "pitch", "tokens"]), braced(maps)])
        address: dict[str, Any] = {"tma_a" if is_a else "tma_b": Pointer(self.side, tokens.size_bytes, TMA_ALIGNMENT)}
        return replace(
            ragged,
            suffix=f"_gathered{ragged.suffix}",
            constants={**ragged.constants, "GathersA": is_a},
            pointers=Binding(f"list, GatheredOperands{operands}.address()", parameters),
            **address,
        )

    def key_words(self, draft: Draft) -> Iterable[str]:
        return [*super().key_words(draft), f"gathered={self._free(draft.layout)},{draft.layout.sizes[self.tokens]}"]

    def details(self, kernel: Kernel) -> Iterator[str]:
        yield f"the rows of the {'right' if self.side else 'left'} operand are gathered as they are loaded"
        yield from super().details(kernel)

    # The reference and dispatch.

    def extents(self, others: Sequence[Value]) -> dict[int, int]:
        return super().extents(others) | {self.axis: others[1].aval.size}

    def dequantized(self, operands: Sequence[jax.Array], spec: Product) -> tuple[Sequence[jax.Array], Product]:
        """Returns the operands once XLA has gathered the rows, and the spec of their ragged product."""
        *arrays, indices = operands
        arrays[self.side] = gather_p.bind(arrays[self.side], indices)
        return arrays, self._ungathered(spec)

    def _ungathered(self, spec: Product) -> Product:
        return replace(spec, lhs=self._plain(spec.lhs), rhs=self._plain(spec.rhs), variant=self.ragged_part())

    def for_tuning(self, arrays: list[jax.Array], sizes: Mapping[int, int], draw: DrawSizes) -> list[jax.Array]:
        """Spreads the indices over the tokens in a random order."""
        *others, _, own = super().for_tuning(arrays, sizes, draw)
        order = jax.random.permutation(jax.random.key(0), jnp.arange(sizes[self.axis], dtype=jnp.int32))
        return [*others, order % sizes[self.tokens], own]

    def describe(self, lhs: str, rhs: str, others: Sequence[str]) -> str:
        operands = (f"{x}[{others[1]}]" if side == self.side else x for side, x in enumerate((lhs, rhs)))
        return super().describe(next(operands), next(operands), others)

    def multiplications(self, spec: Product, sizes: Mapping[int, int]) -> Any:
        return super().multiplications(self._ungathered(spec), sizes)

    def why_unsupported(self, spec: Product, sizes: Mapping[int, int], dtype: str) -> str | None:
        return super().why_unsupported(self._ungathered(spec), sizes, dtype)
