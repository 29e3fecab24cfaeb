"""Describes one attention without its extents: where its axes lie, and the function that gives its scores."""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from jax_cutlass.ir.program import Program
from jax_cutlass.plan.layout import Labels

# These label the axes. HEAD counts the key heads, and GROUP the query heads that share one.
BATCH, HEAD, GROUP, QUERY, KEY = SCORES = tuple(range(5))
ROWS = SCORES[:-1]  # Each row of scores has one softmax.


@dataclass(frozen=True, eq=False)
class Score:
    """The function from one product of a query and a key to its score, as a program of scalars.

    The program's inputs are the product, the int32 indices of the query and of the key, and one element of each
    operand. Its first output is the score, in any float dtype. With a mask, a second one says whether that score is
    kept, and does not depend on the product. The score is `fill` elsewhere.
    """

    program: Program
    operands: tuple[Labels, ...] = ()  # Each operand has these axes, which are any of `SCORES` in any order.
    fill: float | None = None  # This is None if there is no mask.
    loose: bool = False  # Whether its 16-bit arithmetic may be done in float32, as under `fuse`.

    @functools.cached_property
    def _key(self) -> Hashable:
        return self.program.signature(), self.operands, self.fill, self.loose

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Score) and self._key == other._key


class Standard(NamedTuple):
    """The arguments with which `jax.nn.dot_product_attention` computes an attention, whose statistics nobody reads."""

    scale: float
    is_causal: bool


@dataclass(frozen=True)
class Attention:
    """The parameters of attention's primitives.

    The query and the result have the axes of `ROWS`, and the key and the value those of BATCH, HEAD and KEY, each in
    the order given here. Their last axis is their width, which has no label.
    """

    query: Labels
    key: Labels
    value: Labels
    out: Labels
    score: Score
    implementation: str = "auto"
    standard: Standard | None = None  # With this, cuDNN may run it.
    is_precise: bool = False  # Whether the query's gradient must be as if the products' cotangents were not rounded.
    has_lengths: bool = False


class Arrays(NamedTuple):
    """The arrays that attention reads, or their types or their gradients."""

    query: Any
    key: Any
    value: Any
    operands: Sequence[Any] = ()  # These are the score function's.
    sinks: Any = None  # One more float32 score in each row, which has no value. Its axes are BATCH, HEAD and GROUP.
    # An int32 for each BATCH. The score function masks the keys from there on, and those places may hold anything.
    lengths: Any = None

    def extents(self, spec: Attention) -> dict[int, int]:
        """Returns the extent of each label."""
        return dict(zip(spec.query, self.query.shape)) | dict(zip(spec.key, self.key.shape))


class Results(NamedTuple):
    """Attention's result, and two float32 statistics with the axes of `ROWS`.

    A weight is `exp(score - maximum - log_sum)`. Their sum would lose the second in a row that is wholly masked.
    """

    out: jax.Array
    maximum: jax.Array
    log_sum: jax.Array
    # This is what rounding took from `out`. Without it, the cotangents of a row's scores would not sum to zero in the
    # backward pass, and the query's gradient would err by that sum times whatever the keys have in common.
    remainder: Any = None
