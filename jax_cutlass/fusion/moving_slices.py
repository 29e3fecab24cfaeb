"""Finds the kernels to which a loop may pass slices that need a copy on some of its steps only.

XLA passes slices to a kernel in place, and the launcher copies those that are misaligned or that overlap. A CUDA graph
must have the same nodes on every step, so such a call always carries two nodes for its copies, which cost two
launches. All other calls are steady: their first step shows what every step needs.

Where the search is unsure, a call counts as unsteady, which costs time and nothing else.
"""

import math
from collections import defaultdict
from typing import Any

from jax.extend import core

from jax_cutlass.fusion.buffers import LOOPS, STATIC_READS, WRITES, Buffers
from jax_cutlass.fusion.decisions import OPERATIONS, PRIMITIVES, Site
from jax_cutlass.ir.program import Step, equations
from jax_cutlass.plan.layout import TMA_ALIGNMENT

_READS = (*STATIC_READS, "dynamic_slice", "gather")
_REFERENCE_USES = ("get", "swap", "addupdate")  # JAX turns these into any of the reads and writes.


def steady_sites(jaxpr: core.Jaxpr, shards: int) -> set[Site]:
    """Returns the sites of a whole program that are steady wherever they occur.

    XLA may divide each array into so many `shards`, which shortens the distances between its slices.
    """
    everything = list(equations([jaxpr]))
    bodies = (
        body for each in everything if each.primitive.name in LOOPS for body in core.jaxprs_in_params(each.params)
    )
    looped = list(equations(bodies))
    slices = _Slices([each for each in looped if each.primitive not in PRIMITIVES], TMA_ALIGNMENT * shards)
    unsteady = {Site.at(each) for each in looped if each.primitive in OPERATIONS and slices.may_change(each)}
    return {Site.at(each) for each in everything if each.primitive in OPERATIONS} - unsteady


class _Slices:
    """Knows which buffers the equations in a program's loops read from, or write into, slices of other buffers."""

    def __init__(self, looped: list[core.JaxprEqn], alignment: int) -> None:
        self._buffers, self._alignment = Buffers(looped), alignment
        self._read_from, self._written_into = defaultdict[Any, set[Any]](set), defaultdict[Any, set[Any]](set)
        self._misaligned: set[Any] = set()
        for equation in looped:
            self._record(equation)

    def _record(self, equation: core.JaxprEqn) -> None:
        name = equation.primitive.name
        inputs: list[Any] = equation.invars
        outputs: list[Any] = equation.outvars
        if name in _REFERENCE_USES:
            self._misaligned.update(map(self._buffers.of, [*inputs[1:], *outputs]))
        elif name in _READS + WRITES and isinstance(inputs[0], core.Var):
            parts = outputs if name in _READS else [inputs[1 if name == "dynamic_update_slice" else 2]]
            for part in map(self._buffers.of, parts):
                (self._read_from if name in _READS else self._written_into)[part].add(self._buffers.of(inputs[0]))
                if self._misaligns(Step(equation.primitive, equation.params, inputs, outputs)):
                    self._misaligned.add(part)

    def may_change(self, call: core.JaxprEqn) -> bool:
        """Returns whether a call may get misaligned slices, or write a slice of an array that it reads."""
        operands, results = (list(map(self._buffers.of, atoms)) for atoms in (call.invars, call.outvars))
        read = {array for each in operands for array in self._read_from[each]}
        written = {array for each in results for array in self._written_into[each]}
        # An epilogue may read and write slices of its own.
        inner = (
            [x for x in call.params["program"].steps if x.name in _READS + WRITES] if "program" in call.params else []
        )
        if any(x.name in _READS for x in inner):
            read.update(operands)
        may_overlap = not read.isdisjoint(written) or bool(read and any(x.name in WRITES for x in inner))
        return may_overlap or not self._misaligned.isdisjoint(operands + results) or any(map(self._misaligns, inner))

    def _misaligns(self, step: Step) -> bool:
        return any(stride % self._alignment for stride in _strides(step))


def _strides(step: Step) -> list[int]:
    """Returns the distances in bytes by which the part that a step reads or writes can move in its first input."""
    whole = step.inputs[0].aval
    if step.name in STATIC_READS:  # It moves with its source, which may be one member of a stack under a scan.
        return [whole.size * whole.dtype.itemsize]
    if step.name == "scatter":
        axes = step.params["dimension_numbers"].scatter_dims_to_operand_dims
    else:
        part = step.inputs[1].aval.shape if step.name == "dynamic_update_slice" else step.params["slice_sizes"]
        axes = [axis for axis, extent in enumerate(whole.shape) if part[axis] != extent]
    return [math.prod(whole.shape[axis + 1 :]) * whole.dtype.itemsize for axis in axes]
