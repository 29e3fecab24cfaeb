"""Gives each of a chain's arrays its place among the operands and the results of the custom call."""

from collections import defaultdict

import jax
import numpy as np

from jax_cutlass.chains.stages import Chain
from jax_cutlass.ir.program import Value
from jax_cutlass.plan.layout import TMA_ALIGNMENT
from jax_cutlass.plan.maths import round_up
from jax_cutlass.runtime.recipe import Pointer

_GRANULE = 256


def bytes_of(value: Value, items: int) -> int:
    """Returns the size of so many items of the value's dtype."""
    return items * (8 if value.aval.dtype == bool else jax.dtypes.itemsize_bits(value.aval.dtype)) // 8


class Buffers:
    """The buffers of a chain's call. The last result is a workspace for what only the chain reads.

    Stages must ask in order. A stage writes nothing until all before it have ended, so it may reuse what they read.
    """

    def __init__(self, chain: Chain) -> None:
        self._chain, operands = chain, chain.program.inputs
        self.results = list(dict.fromkeys([*chain.updated, *(chain.places[x].array for x in chain.program.outputs)]))
        self._starts = {x: (number, 0) for number, x in [*enumerate(operands), *enumerate(self.results, len(operands))]}
        numbers = {value: number for number, value in enumerate(operands)}
        self.aliases = {numbers[value]: number for number, value in enumerate(chain.updated)}
        self._workspace, self._size = len(operands) + len(self.results), 0
        self._parts = defaultdict[int, dict[int, int]](dict)  # For each size, its offsets and their last readers.

    @property
    def types(self) -> list[jax.ShapeDtypeStruct]:
        workspace = jax.ShapeDtypeStruct((max(self._size, _GRANULE),), np.uint8)
        return [*(jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in self.results), workspace]

    def pointer(self, value: Value, stage: int) -> Pointer:
        """Returns the address of a value that the stage reads or writes."""
        array, start = self._chain.places[value]
        size, offset = bytes_of(value, value.aval.size), bytes_of(value, start)
        if array not in self._starts:
            self._starts[array] = self._workspace, self.scratch(size, stage, self._chain.last_reads[array]).offset
        number, first = self._starts[array]
        return Pointer(number, size, int(np.gcd(offset, TMA_ALIGNMENT)), first + offset)

    def scratch(self, size: int, first: int, last: int) -> Pointer:
        """Returns a part of the workspace that is free from one stage to another."""
        parts = self._parts[round_up(size, _GRANULE)]
        offset = next((offset for offset, reader in parts.items() if reader < first), self._size)
        parts[offset], self._size = last, max(self._size, offset + round_up(size, _GRANULE))
        return Pointer(self._workspace, size, TMA_ALIGNMENT, offset)
