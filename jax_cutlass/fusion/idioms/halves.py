"""Finds a gate that has one weight, in each way that it is written, and gives it the primitives for gate halves.

The halves come from a split, from two slices, or from the entries of a stacked axis. Their cotangents are joined by a
concatenation, a stack, or a sum of two arrays that are padded with zeros.
"""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jax_cutlass.fusion.idioms.steps import emitted, is_fused, is_typed_whole, lineage, passes_elements
from jax_cutlass.ir import views
from jax_cutlass.ir.program import Program, Step, Value
from jax_cutlass.lowering.dispatch import sides_of
from jax_cutlass.primitives.gate_halves import stack_p, unstack


class _Cut(NamedTuple):
    """How an array falls into halves: along this axis, into two runs or into alternate entries."""

    axis: int
    interleaved: bool = False


class _Half(NamedTuple):
    array: Value  # This is the whole array where it is cut, and the half where two are joined.
    cut: _Cut
    number: int


def with_gate_halves(program: Program) -> Program:
    """Returns the program with `unstack` for halves of a product that meet again, and `stack` for joined results."""
    products, makers = lineage(program), program.makers()
    gates, joins = _gates(program, products), dict[Value, tuple[Sequence[Value], _Cut]]()
    for step in program.steps:
        if is_fused(step) and (found := _joined(step, makers)) and is_typed_whole(step):
            first, second = map(products.get, found[0])
            is_one = first and first is second and first.params["spec"].variant.can_gate
            if first and is_one and found[0][0].aval.size == first.outputs[0].aval.size:
                joins[step.outputs[0]] = found
    if not (gates or joins):
        return program
    renamed: dict[Value, Value] = {}
    unstacked: dict[tuple[Value, _Cut], list[Value]] = {}

    def half_of(result: Value, step: Step, steps: list[Step]) -> Value:
        whole, cut, number = gates[result]
        if (whole, cut) not in unstacked:
            unstacked[whole, cut] = emitted(functools.partial(_unstacked, cut), step.inputs, step, steps)
        return emitted(lambda half: half.reshape(result.aval.shape), [unstacked[whole, cut][number]], step, steps)[0]

    def rewritten(step: Step, steps: list[Step]) -> Sequence[Value] | None:
        if step.outputs and step.outputs[0] in gates:
            results = [half_of(result, step, steps) for result in step.outputs]
        elif step.outputs and step.outputs[0] in joins:
            halves, cut = joins[step.outputs[0]]
            stacked = functools.partial(_stacked, cut, step.outputs[0].aval.shape)
            results = emitted(stacked, [renamed.get(half, half) for half in halves], step, steps)
        else:
            return None
        renamed.update(zip(step.outputs, results))
        return results

    return program.substituted(rewritten).pruned()


def _unstacked(cut: _Cut, whole: jax.Array) -> Sequence[jax.Array]:
    half = whole.shape[cut.axis] // 2
    extents = (2,) if half == 1 else (half, 2) if cut.interleaved else (2, half)
    both = whole.reshape(*whole.shape[: cut.axis], *extents, *whole.shape[cut.axis + 1 :])
    return unstack(both, cut.axis + (cut.interleaved and half > 1))


def _stacked(cut: _Cut, shape: tuple[int, ...], *halves: jax.Array) -> jax.Array:
    return stack_p.bind(*halves, axis=cut.axis + cut.interleaved).reshape(shape)


def _gates(program: Program, products: Mapping[Value, Step]) -> dict[Value, _Half]:
    """Returns the halves of products that meet in elementwise work."""
    halves: dict[Value, _Half] = {}
    reached: dict[Value, set[_Half]] = {}  # These are the halves that each value comes from, until they meet.
    met: set[_Half] = set()
    for step in program.steps:
        if step.inputs and step.inputs[0] in products and is_fused(step) and is_typed_whole(step):
            for result, half in zip(step.outputs, halves_of(step)):
                if _halves_a_side(half, products[half.array]):
                    halves[result], reached[result] = half, {half}
        if (found := {half for x in step.inputs for half in reached.get(x, ())}) and passes_elements(step):
            met.update(half for half in found if half._replace(number=1 - half.number) in found)
            reached.update(dict.fromkeys(step.outputs, found - met))
    return {value: half for value, half in halves.items() if half in met}


def halves_of(step: Step) -> Iterator[_Half]:
    """Yields the half that each of the step's results is, if they are halves of its operand."""
    whole, params = step.inputs[0], step.params
    if step.name in ("split", "unstack"):
        if len(step.outputs) == 2 and step.outputs[0].aval.shape == step.outputs[1].aval.shape:
            yield from (_Half(whole, _Cut(int(params["axis"])), number) for number in range(2))
    elif step.name == "slice" and 2 * step.outputs[0].aval.size == whole.aval.size:
        extents = zip(whole.aval.shape, step.outputs[0].aval.shape)
        for axis in (axis for axis, (extent, half) in enumerate(extents) if extent == 2 * half):
            half, start = step.outputs[0].aval.shape[axis], int(params["start_indices"][axis])
            stride = params["strides"][axis] if params["strides"] and half > 1 else 1
            if stride == 2 or (stride == 1 and start in (0, half)):
                yield _Half(whole, _Cut(axis, stride == 2), min(start, 1))


def _halves_a_side(half: _Half, product: Step) -> bool:
    """Returns whether the cut halves all of the product's columns or rows, and not each head, as RoPE's does.

    A kernel's tiles could be no wider than half of such a head.
    """
    shape, axis = half.array.aval.shape, half.cut.axis
    if not product.params["spec"].variant.can_gate:
        return False
    beside = (*shape[max(axis - 1, 0) : axis], *shape[axis + 1 : axis + 2], shape[-1])
    extents = {2 * extent for extent in (1, *beside)} if shape[axis] == 2 else {shape[axis]}
    rows, columns = sides_of(product)
    is_along_columns = any(math.prod(shape[start:]) == columns for start in range(axis + 1))
    return columns in extents or (rows in extents and not is_along_columns)


def _joined(step: Step, makers: Mapping[Value, Step]) -> tuple[Sequence[Value], _Cut] | None:
    """Returns the two arrays of one type that the step joins, and how, if it joins two."""
    if len(step.inputs) != 2 or step.inputs[0].aval != step.inputs[1].aval:
        return None
    if step.name in ("concatenate", "stack"):
        return step.inputs, _Cut(int(step.params["dimension" if step.name == "concatenate" else "axis"]))
    if step.name != "add_any":
        return None
    halves = sorted(filter(None, (padded_half(value, makers) for value in step.inputs)), key=lambda half: half.number)
    if [half.number for half in halves] != [0, 1] or len({(half.cut, half.array.aval) for half in halves}) != 1:
        return None
    return [half.array for half in halves], halves[0].cut


def padded_half(value: Value, makers: Mapping[Value, Step]) -> _Half | None:
    """Returns the half that the value holds, if its other half is zeros that were padded on."""
    while (step := makers.get(value)) and views.is_reshape(step):
        value = step.inputs[0]
    if not step or step.name != "pad" or step.inputs[1].constant is None or np.any(step.inputs[1].constant):
        return None
    padded = [(axis, tuple(each)) for axis, each in enumerate(step.params["padding_config"]) if any(each)]
    if len(padded) != 1 or not is_typed_whole(step):
        return None
    (axis, config), extent = padded[0], step.inputs[0].aval.shape[padded[0][0]]
    forms = {(0, 1, 1): (True, 0), (1, 0, 1): (True, 1), (0, extent, 0): (False, 0), (extent, 0, 0): (False, 1)}
    return _Half(step.inputs[0], _Cut(axis, forms[config][0]), forms[config][1]) if config in forms else None
