"""Chooses the results of a scan's step that the rest of that step reads from their stacks.

Such a result is written once, straight into its stack. Otherwise it is written for its readers, and then copied or
computed again for the stack. That pays only if each reader takes a slice in place, which cuBLAS and cuDNN do not.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax.extend import core

from jax_cutlass.epilogue import operations
from jax_cutlass.fusion.decisions import PRIMITIVES, Site
from jax_cutlass.fusion.stacks import scans
from jax_cutlass.fusion.stacks.scans import Scan
from jax_cutlass.fusion.stored_results import is_kernel
from jax_cutlass.ir import views
from jax_cutlass.ir.program import Program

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
        if not all(_takes_slice(step, step.invars, var, plan) for step, var in uses):
            return False
        # XLA computes an elementwise value inside its own readers, so only a kernel needs that one in memory.
        is_needed = any(step.primitive in PRIMITIVES for step, _ in uses) or (uses and maker.primitive in PRIMITIVES)
        return bool(is_needed) and _takes_slice(maker, maker.outvars, value, plan)

    return tuple(index for index, link in enumerate(scan.stacked) if pays(scans.unreshaped(link.inner, makers)))


def _is_large(value: Any) -> bool:
    size = scans.size_in_bytes(value)
    return size >= scans.MIN_BYTES and size % _ALIGNMENT == 0


def _uses(value: Any, readers: Mapping[Any, Sequence[core.JaxprEqn]]) -> list[tuple[core.JaxprEqn, Any]]:
    """Returns each step that reads the value in some shape, with the variable that it reads."""
    found = []
    for step in readers.get(value, ()):
        found += _uses(step.outvars[0], readers) if scans.is_reshape(step) else [(step, value)]
    return found


def _takes_slice(step: core.JaxprEqn, atoms: Sequence[Any], var: Any, plan: Callable[[Site], Program]) -> bool:
    """Returns whether the step can read or write the variable, which is among these atoms of it, as a slice."""
    if step.primitive not in PRIMITIVES:
        return _is_fused_by_xla(step.primitive.name)
    positions = [index for index, atom in enumerate(atoms) if atom is var]
    if atoms is step.invars and not set(positions).isdisjoint(step.params.get("reuse", ())):
        return False  # The kernel would overwrite its operand, which XLA must then copy out of the stack.
    program = plan(Site.at(step))
    values = {(program.inputs if atoms is step.invars else program.outputs)[index] for index in positions}
    for each in program.steps if atoms is step.invars else reversed(program.steps):
        near, far = (each.inputs, each.outputs) if atoms is step.invars else (each.outputs, each.inputs)
        if values.isdisjoint(near):
            continue
        if views.is_reshape(each) or views.is_view(each):
            values.update(far)
        elif not (is_kernel(each) or _is_fused_by_xla(each.name)):
            return False
    return True


def _is_fused_by_xla(name: str) -> bool:
    return name in operations.OPERATIONS or name in operations.REDUCTIONS
