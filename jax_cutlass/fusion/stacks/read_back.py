"""Chooses the results of a scan's step that the rest of that step reads from their stacks.

Such a result is written once, straight into its stack. Otherwise it is written for its readers, and then copied or
computed again for the stack. That pays only if each reader takes a slice in place, which cuBLAS and cuDNN do not.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jax.extend import core

from jax_cutlass.epilogue import operations
from jax_cutlass.fusion.decisions import PRIMITIVES, Site
from jax_cutlass.fusion.stacks import scans
from jax_cutlass.fusion.stacks.scans import Scan
from jax_cutlass.fusion.stored_results import is_kernel
from jax_cutlass.ir import views
from jax_cutlass.ir.program import Program, Step, Value

# Layers that are multiples of this many bytes are all aligned alike, so no call of a kernel becomes unsteady.
_ALIGNMENT = 256


def chosen(scan: Scan, plan: Callable[[Site], Program]) -> tuple[int, ...]:
    """Returns the positions of those results among the stacked ones. `plan` gives the steps that a site runs."""
    makers, readers = scan.makers(), scans.readers_of(scan.steps)
    returned = Counter(id(scans.unreshaped(link.inner, makers)) for link in (*scan.ends, *scan.stacked))

    def pays(value: Any) -> bool:
        if not isinstance(value, core.Var) or value not in makers or returned[id(value)] > 1 or not _is_large(value):
            return False
        maker, uses = makers[value], _uses(value, readers)
        if not all(_reads_slice(step, var, plan) for step, var in uses):
            return False
        # XLA computes an elementwise value inside its own readers, so only a kernel needs that one in memory.
        is_needed = any(step.primitive in PRIMITIVES for step, _ in uses) or (uses and maker.primitive in PRIMITIVES)
        return bool(is_needed) and _writes_slice(maker, value, plan)

    return tuple(place for place, value in enumerate(scan.sources(range(len(scan.stacked)))) if pays(value))


def _is_large(value: Any) -> bool:
    size = scans.size_in_bytes(value)
    return size >= scans.MIN_BYTES and size % _ALIGNMENT == 0


def _uses(value: Any, readers: Mapping[Any, Sequence[core.JaxprEqn]]) -> list[tuple[core.JaxprEqn, Any]]:
    """Returns each step that reads the value in some shape, with the variable that it reads."""
    found = []
    for step in readers.get(value, ()):
        found += _uses(step.outvars[0], readers) if scans.is_reshape(step) else [(step, value)]
    return found


def _reads_slice(reader: core.JaxprEqn, var: Any, plan: Callable[[Site], Program]) -> bool:
    """Returns whether the equation can read this operand from a stack in place."""
    if reader.primitive not in PRIMITIVES:
        return _is_fused_by_xla(reader.primitive.name)
    program = plan(Site.at(reader))
    values = {value for value, atom in zip(program.inputs, reader.invars) if atom is var}
    return _take_slices(values, ((step, step.inputs, step.outputs) for step in program.steps))


def _writes_slice(maker: core.JaxprEqn, var: Any, plan: Callable[[Site], Program]) -> bool:
    """Returns whether the equation can write this result into a stack in place."""
    if maker.primitive not in PRIMITIVES:
        return _is_fused_by_xla(maker.primitive.name)
    if maker.params.get("reuse"):  # The result may take an operand's buffer.
        return False
    program = plan(Site.at(maker))
    values = {program.outputs[maker.outvars.index(var)]}
    return _take_slices(values, ((step, step.outputs, step.inputs) for step in reversed(program.steps)))


def _take_slices(values: set[Value], sides: Iterable[tuple[Step, Sequence[Value], Sequence[Value]]]) -> bool:
    """Follows the values through views, from each step's near side to its far one, and judges the steps they meet."""
    for step, near, far in sides:
        if values.isdisjoint(near):
            continue
        if views.is_reshape(step) or views.is_view(step):
            values.update(far)
        elif not (is_kernel(step) or _is_fused_by_xla(step.name)):
            return False
    return True


def _is_fused_by_xla(name: str) -> bool:
    return name in operations.OPERATIONS or name in operations.REDUCTIONS
