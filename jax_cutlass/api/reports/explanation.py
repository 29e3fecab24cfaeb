"""Holds the operations of a function, and prints them on one screen with equal ones grouped."""

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from jax_cutlass.api.reports.operation import Operation

SCREEN = 50  # A printed explanation has at most this many lines.
_LISTED = 3  # A group shows this many of its scopes, and of its sources.
_REMARKS = 6  # A group shows this many lines on how it runs, unless details are asked for.
_SOURCE = re.compile(r" at \S+:\d+ in [^\s,]+")
_NOT_FUSED = "The function was not fused, so XLA runs all of it. Pass jax_cutlass.fuse(fn) to see what would change."


@dataclass(frozen=True, kw_only=True, repr=False)
class Explanation:
    """The operations of a function. Print it to read the largest ones.

    Attributes:
      target: The GPU that they were planned for.
      operations: The library's operations, and the dots in fused functions, in the program's order.
      outside: The dots and convolutions that no fused function holds.
      notes: A sentence for each loss in a fused function, which says that it was recognised or why it was not fused.
    """

    target: str
    operations: tuple[Operation, ...]
    outside: tuple[Operation, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def flops(self) -> int:
        """The FLOPs of all products and convolutions, those outside fused functions too."""
        return _flops((*self.operations, *self.outside))

    @property
    def fused_share(self) -> float:
        """The share of `flops` that runs on kernels, from 0 to 1."""
        return self._share(each for each in self.operations if each.path == "cutlass")

    def text(self, details: bool = False) -> str:
        """Returns every group of equal operations, however long that is, and with `details` all about their kernels."""
        return "\n".join(
            [*self._head(), *(line for group in self._groups(details) for line in self._rows(group, details))]
        )

    def __repr__(self) -> str:
        for text in map(self.text, (True, False)):
            if text.count("\n") < SCREEN:
                return text
        lines, groups = self._head(), self._groups(details=False)
        while len(lines) + len(rows := self._rows(groups[0], details=False)) < SCREEN:
            lines += rows
            del groups[0]
        rest = [each for group in groups for each in group.values()]
        last = f"{len(rest)} more have {self._share(rest):.1%} of the FLOPs."
        return "\n".join([*lines, f"{last} Print .text() for all, or .operations[i] for the details of [i]."])

    def _share(self, operations: Iterable[Operation]) -> float:
        return _flops(operations) / max(self.flops, 1)

    def _head(self) -> list[str]:
        count, total = sum(each.path == "cutlass" for each in self.operations), len(self.operations) + len(self.outside)
        head = (
            f"Target: {self.target}. Operations on kernels: {count} of {total}, "
            f"with {self.fused_share:.1%} of {_with_prefix(self.flops)}FLOP."
        )
        if self.operations:
            return [head, *_cut(self.notes, _REMARKS)]
        return [head, _NOT_FUSED if self.outside else "The function has no product or convolution."]

    def _groups(self, details: bool) -> list[dict[int, Operation]]:
        """Returns the operations that differ only in their places, by their indices, with the most FLOPs first."""
        groups: dict[tuple[str, ...], dict[int, Operation]] = {}
        for index, each in enumerate((*self.operations, *self.outside)):
            remarks = (_SOURCE.sub("", line) for line in each.remarks(details))
            groups.setdefault((each.description, each.phase, *remarks), {})[index] = each
        return sorted(groups.values(), key=lambda group: -_flops(group.values()))

    def _rows(self, group: dict[int, Operation], details: bool) -> list[str]:
        (index, first), members = next(iter(group.items())), group.values()
        number = f"[{index}]" if index < len(self.operations) else ""
        numbers = f"{self._share(members):6.1%} {sum(each.repeats for each in members):>4}×"
        phase = "" if first.phase == "forward" else f"({first.phase})"
        place = [number, _merged([each.scope for each in members]), _listed([each.source for each in members]), phase]
        remarks = first.remarks(details)
        rows = ["  ".join(filter(None, place)), *(remarks if details else _cut(remarks, _REMARKS))]
        return [f"{numbers} {_shortened(first.description)}", *(" " * (len(numbers) + 1) + row for row in rows if row)]


def _flops(operations: Iterable[Operation]) -> int:
    return sum(each.flops for each in operations)


def _with_prefix(count: int) -> str:
    """Returns the number with an SI prefix, for a unit to follow."""
    power = min((len(str(count)) - 1) // 3, 6)
    return f"{count / 1000**power:.4g} {' kMGTPE'[power].strip()}"


def _merged(scopes: Sequence[str]) -> str:
    """Returns one path for several, such as "layer_*/{k,v}", or else lists them."""
    paths = [scope.split("/") for scope in scopes]
    if len({*map(len, paths)}) > 1:
        return _listed([re.sub(r"\d+", "*", scope) for scope in scopes])
    parts = []
    for names in zip(*paths):
        distinct, patterns = [*dict.fromkeys(names)], [*dict.fromkeys(re.sub(r"\d+", "*", name) for name in names)]
        distinct = distinct if len(distinct) == len(patterns) else patterns
        parts.append(distinct[0] if len(distinct) == 1 else f"{{{_listed(distinct, ',')}}}")
    return "/".join(parts)


def _listed(texts: Sequence[str], separator: str = "; ") -> str:
    return separator.join(_cut([*dict.fromkeys(filter(None, texts))], _LISTED))


def _cut(texts: Sequence[str], count: int) -> Sequence[str]:
    return texts if len(texts) <= count else [*texts[:count], "..."]


def _shortened(description: str) -> str:
    """Returns the description with a count for each run of equal results, and only the first of many products."""
    products = []
    for product in description.split("; "):
        operands, _, results = product.partition(" -> ")
        runs = ((name, len([*run])) for name, run in itertools.groupby(results.split(", ")))
        products.append(
            f"{operands} -> {', '.join(name if count == 1 else f'{count} × {name}' for name, count in runs)}"
        )
    return "; ".join(_cut(products, _LISTED))
