"""Turns the derivative of a gather by a permutation into a gather, as where tokens are sorted by expert.

JAX's derivative adds each row to its place with atomics, as `segment_sum` does. But the order of a sort has each index
once. So if the indices equal `order // copies` or `order % rows`, each row of the result can fetch its own terms.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutlass.fusion.idioms.orders import from_order
from jax_cutlass.fusion.idioms.steps import emitted, is_typed_whole, target_of
from jax_cutlass.ir.program import Program, Step, Value
from jax_cutlass.lowering.target import Target
from jax_cutlass.variants.gathered.primitives import inverse_of, totals

MIN_ROW_BYTES, MIN_BYTES = 64, 2**20  # With less, inverting the order takes about as long as the scatter.


class Spread(NamedTuple):
    """Indices that are `order // copies` if the copies are `adjacent`, and otherwise `order % rows`."""

    order: Value
    copies: int
    adjacent: bool


def with_gathers(program: Program, target: Callable[[], Target]) -> Program:
    """Returns the program with a gather and a sum in place of each such scatter of rows."""
    # XLA divides a scatter between devices otherwise than a gather.
    if not (scatters := [step for step in program.steps if adds_rows(step) and target_of(step, target())]):
        return program
    makers, positions = program.makers(), {step: index for index, step in enumerate(program.steps)}
    spreads = {step.outputs[0]: spread_of(step, makers, positions) for step in scatters}

    def gathered(step: Step, steps: list[Step]) -> list[Value] | None:
        if not (step.outputs and (spread := spreads.get(step.outputs[0]))):
            return None
        function = functools.partial(_gathered, spread.copies, spread.adjacent)
        return emitted(function, [step.inputs[0], spread.order, step.inputs[2]], step, steps)

    return program.substituted(gathered).pruned() if any(spreads.values()) else program


def _gathered(copies: int, adjacent: bool, start: jax.Array, order: jax.Array, rows: jax.Array) -> jax.Array:
    total = totals(rows, places_of(inverse_of(order), copies, adjacent))
    return (start.astype(total.dtype) + total).astype(rows.dtype)


def places_of(inverse: jax.Array, copies: int, adjacent: bool) -> jax.Array:
    """Returns the places among the sorted rows of each token's copies, given the inverse of a spread's order."""
    return inverse.reshape(-1, copies) if adjacent else inverse.reshape(copies, -1).T


def adds_rows(step: Step) -> bool:
    """Returns whether the step adds many whole rows of floats to the rows that a vector of indices names."""
    if step.name != "scatter-add" or not is_typed_whole(step) or step.outputs[0].aval.weak_type:
        return False
    start, indices, rows = (value.aval for value in step.inputs)
    if rows.ndim < 2 or rows.shape[0] < 2 or start.shape[1:] != rows.shape[1:] or indices.shape != (rows.shape[0], 1):
        return False
    by_rows = lax.ScatterDimensionNumbers(tuple(range(1, rows.ndim)), (0,), (0,))
    row_bytes = math.prod(rows.shape[1:]) * rows.dtype.itemsize
    is_large = row_bytes >= MIN_ROW_BYTES and row_bytes * rows.shape[0] >= MIN_BYTES
    is_float = jnp.issubdtype(rows.dtype, jnp.floating) and rows.dtype.itemsize > 1
    return bool(step.params["dimension_numbers"] == by_rows and is_float and is_large)


def spread_of(scatter: Step, makers: Mapping[Value, Step], positions: Mapping[Step, int]) -> Spread | None:
    """Returns how the scatter's indices follow from a permutation, or None if they are not known to."""
    indices, rows = scatter.inputs[1], scatter.inputs[0].aval.shape[0]
    found = from_order(indices, makers, positions)
    if found is None or (count := indices.aval.size) % rows:
        return None
    order, table = found
    for adjacent, wanted in ((True, np.arange(count) // (count // rows)), (False, np.arange(count) % rows)):
        if np.array_equal(table, wanted):
            return Spread(order, count // rows, adjacent)
    return None
