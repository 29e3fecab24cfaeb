"""Describes a chain: its stages in order, what each one stores, and where every array lies."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from jax_cutlass.attention.planned import PlannedPass
from jax_cutlass.chains.updates import Update
from jax_cutlass.chains.weights import ThinProduct
from jax_cutlass.ir.program import Program, Step, Value
from jax_cutlass.plan import Gpu

WIDTHS = (64, 128, 256)  # A tile has one of these counts of columns.


class Ownership(NamedTuple):
    """Which tile of a product computes each element of a value.

    The value is taken as rows of `width` elements. Each tile from `first` on has the next `share` of every row.
    """

    width: int
    share: int
    first: int


@dataclass(eq=False)
class Outputs:
    """What some blocks write: whole values, and parts of arrays that they update in place."""

    stores: list[Value] = field(default_factory=list)
    updates: list[Update] = field(default_factory=list)


@dataclass(eq=False)
class Member:
    """One of a stage's products, with the outputs that its tiles compute from their sums."""

    product: ThinProduct
    outputs: Outputs = field(default_factory=Outputs)


@dataclass(eq=False)
class ProductStage:
    """One launch for the products of one left operand. With no members, it only writes its outputs."""

    members: list[Member] = field(default_factory=list)
    aside: Outputs = field(default_factory=Outputs)  # These follow from the results of earlier stages alone.
    widths: frozenset[int] = frozenset(WIDTHS)  # With tiles of these, each output needs the sums of only one.


class AttentionStage(NamedTuple):
    step: Step
    planned: PlannedPass


Stage = ProductStage | AttentionStage


class Place(NamedTuple):
    """Where a value lies: so many elements into an operand of the chain, or into a value that a stage stores."""

    array: Value
    start: int = 0


@dataclass(frozen=True, eq=False, repr=False)
class Chain:
    """Stages that compute a program. Each loads the placed values whose home it is not, and computes the others."""

    program: Program
    gpu: Gpu
    stages: Sequence[Stage]
    places: Mapping[Value, Place]
    homes: Mapping[Value, int]  # This is the first stage that computes a value.
    last_reads: Mapping[Value, int]  # This is the last stage that needs a stored value.
    ownerships: Mapping[Value, Mapping[int, Ownership]]  # A value of an epilogue has one for each width of tile.
    rounded: Collection[Value]  # Other 16-bit values may keep the precision of float32.
    updated: Sequence[Value]  # These operands are overwritten in part.

    def __repr__(self) -> str:
        return f"Chain({len(self.stages)} stages)"

    @cached_property
    def makers(self) -> Mapping[Value, Step]:
        return self.program.makers()

    @property
    def members(self) -> list[Member]:
        return [member for stage in self.stages if isinstance(stage, ProductStage) for member in stage.members]

    def loads(self, value: Value, stage: int) -> bool:
        return value in self.places and self.homes.get(value, -1) < stage
