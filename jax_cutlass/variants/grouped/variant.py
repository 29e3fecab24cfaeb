"""Defines the grouped variant: one launch runs several matrix products, whose work tiles the host lists.

Each member is planned as a product of its own, with labels for extents of 1 too, and call.py joins them.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from jax_cutlass.backends import key
from jax_cutlass.backends.instance import Binding
from jax_cutlass.backends.kernel import Draft, FusedProduct, Kernel
from jax_cutlass.backends.structs import ITEM
from jax_cutlass.backends.variant import Additions
from jax_cutlass.plan import Config, Gpu, Layout, Needs, Placement, Problem, ceil_div
from jax_cutlass.plan.geometry import geometry
from jax_cutlass.primitives.product import Product
from jax_cutlass.primitives.variant import Variant
from jax_cutlass.runtime.recipe import Pointer, Several

_MOST_STAND_INS = 4
_LEAST_PIECE = 256  # A narrower piece would overstate the waste of partial tiles.


@dataclass(frozen=True)
class Members(Problem):
    """A grouped problem. Its other fields are those of its largest member."""

    members: tuple[tuple[int, int, int], ...] = ()  # The m, n and k of each.

    def tiles(self, config: Config) -> int:
        height, width = geometry(config).cluster_tile
        return sum(ceil_div(m, height) * ceil_div(n, width) for m, n, _ in self.members)

    @functools.cached_property
    def stand_ins(self) -> tuple[tuple[float, Problem], ...]:
        # Members that differ only in their rows or in their columns are a batch of equal pieces.
        rows, columns, terms = piece = tuple(math.gcd(*extents) for extents in zip(*self.members))
        differing = [axis for axis, extents in enumerate(zip(*self.members)) if len({*extents}) > 1]
        if differing in ([0], [1]) and piece[differing[0]] >= _LEAST_PIECE:
            count = sum(m * n for m, n, _ in self.members) // (rows * columns)
            return ((1.0, self.as_dense(m=rows, n=columns, k=terms, batch=count)),)
        # Otherwise each of the shapes with the most work stands for a batch of such products that has all the work.
        work = Counter[tuple[int, int, int]]()
        for m, n, k in self.members:
            work[m, n, k] += m * n * k
        largest = dict(work.most_common(_MOST_STAND_INS))
        return tuple(
            (own / sum(largest.values()), self.as_dense(m=m, n=n, k=k, batch=round(work.total() / (m * n * k))))
            for (m, n, k), own in largest.items()
        )

    def needs(self, config: Config) -> tuple[Needs, Needs]:
        # The members must all lie alike, even where an extent is 1.
        lying = zip(super().needs(config), (self.k_major_a, self.k_major_b))
        a, b = (x._replace(k_major=x.k_major or lies) for x, lies in lying)
        return a._replace(k_minor=not a.k_major), b._replace(k_minor=not b.k_major)


@dataclass(frozen=True)
class Grouped(Variant):
    """The variant of a product that is one member of a grouped launch."""

    def folds(self, sizes: Mapping[int, int], fused: FusedProduct, gpu: Gpu, config: Config | None) -> list[Layout]:
        return [replace(super().folds(sizes, fused, gpu, config)[0], group_mode="grouped")]

    def problem(self, dense: Problem, layout: Layout) -> Problem:
        return Members.like(dense, members=((dense.m, dense.n, dense.k),))

    def place(self, draft: Draft, free: str, needs: Needs | None) -> tuple[Placement, bool, int]:
        layout, labels = draft.operand(free)
        k_major = labels[-1:] == layout.groups["k"]  # The labels say how it lies, since an extent may be 1.
        return super().place(draft, free, needs or Needs(k_major, False, not k_major))

    def key_words(self, draft: Draft) -> Iterable[str]:
        shapes = key.counted(Counter(cast(Members, draft.posed).members), lambda shape: "x".join(map(str, shape)))
        return key.product_words(draft.posed, "grouped", f"mnk={shapes}")

    def additions(self, kernel: Kernel) -> Additions:
        items = Pointer(2 * len(kernel.members), kernel.split.items * ITEM.itemsize, 4)
        pointers = Binding("list, nullptr", {"const ListedTile* list": items})
        return Additions("_members", {"HasTileList": True, "Grouped": True}, pointers)

    def bound(self, kernel: Kernel, bind: Callable[[Kernel], Binding]) -> Binding:
        # Each parameter is an array of the members' own values, which the last member's fill up.
        count, own = len(kernel.members), []
        for index, member in enumerate(kernel.members):
            buffers = (2 * index, 2 * index + 1, 2 * count + 1 + index)
            values: Any = bind(member).parameters.values()
            own.append([x if isinstance(x, bytes) else replace(x, buffer=buffers[x.buffer]) for x in values])
        length = max(4, 1 << (count - 1).bit_length())  # Like counts share a kernel.
        columns: Any = zip(*own, *own[-1:] * (length - count))
        arrays = (b"".join(x) if isinstance(x[0], bytes) else Several(x) for x in columns)
        arguments, single = bind(kernel)
        declarations = (f"Several<{kind}, {length}> {name}" for kind, name in (x.rsplit(" ", 1) for x in single))
        return Binding(arguments, dict(zip(declarations, arrays)))

    def heading(self, fused: str, products: Iterable[str]) -> str:
        return "; ".join(products)

    def copied_buffers(self, kernel: Kernel, types: Sequence[str]) -> Iterator[str]:
        results = types[2 * len(kernel.members) :]
        for member, *own in zip(kernel.members, types[::2], types[1::2], results):
            yield from super().copied_buffers(member, own)

    def describe_extents(self, kernel: Kernel) -> str:
        return f"{len(kernel.members)} products in one launch"

    def why_slower(self, spec: Product, kernel: Kernel, extents: tuple[int, ...]) -> str | None:
        return None

    def xla_is_native(self) -> bool:
        return False
