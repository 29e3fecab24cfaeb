"""Finds the kernels whose results a program may update in part, and that must be hidden from XLA's fusion of slices.

From jax 0.11 on, XLA fuses a custom call with a `dynamic_update_slice` that reads its result. It does so even where the
result is the array that is updated, or where that array depends on another result of the call, and then fails to
compile. A barrier prevents that. It also keeps a kernel from writing straight into a slice of a larger array, so only
the calls that may need one get it.
"""

import itertools
from typing import Any

from jax.extend import core

from jax_cutlass.fusion.buffers import LOOPS, WRITES, Buffers
from jax_cutlass.fusion.decisions import PRIMITIVES, Site
from jax_cutlass.ir.program import equations

# These can update any operand, by steps that the jaxpr does not show.
_OPAQUE = ("new_ref", "mutable_array", "swap", "addupdate", "run_state", "call_exported")
# XLA sees through a pair of these that gives an array back, such as a concatenation and a slice.
_REARRANGING = ("concatenate", "stack", "unstack", "pad", "broadcast_in_dim", "tile", "dynamic_slice")


def untouched_sites(jaxpr: core.Jaxpr) -> set[Site]:
    """Returns the sites of a whole program that are safe with no barrier, wherever they occur."""
    everything = list(equations([jaxpr]))
    calls = [each for each in everything if each.primitive in PRIMITIVES]
    others = [each for each in everything if each.primitive not in PRIMITIVES]
    buffers, targets, updates = Buffers(others), list[Any](), list[Any]()
    for equation in others:
        name = equation.primitive.name
        if name.startswith(WRITES):  # The names of all kinds of scatter start alike.
            # XLA folds a sum with an updated array of zeros into an update of the other term, so the result counts too.
            targets += equation.invars[0], equation.outvars[0]
            updates += equation.invars[1:]
        elif name in _OPAQUE:
            targets += equation.invars
        elif name in LOOPS:  # Once a loop is unrolled, a step's results are the next one's operands.
            results = {result.aval: result for result in equation.outvars}
            for atom in (*equation.invars, *equation.outvars):
                buffers.merge(atom, results.get(atom.aval, atom))
        elif name in _REARRANGING:
            arrays = [atom for atom in equation.invars if getattr(atom.aval, "ndim", 0)]
            for source, result in itertools.product(arrays, equation.outvars):
                buffers.merge(source, result)
    updated, inserted = set(map(buffers.of, targets)), set(map(buffers.of, updates))

    def needs_barrier(call: core.JaxprEqn) -> bool:
        steps = call.params["program"].steps if "program" in call.params else ()
        results = list(map(buffers.of, call.outvars))
        may_cycle = len(results) > 1 and not inserted.isdisjoint(results)
        return may_cycle or not updated.isdisjoint(results) or any(step.name.startswith(WRITES) for step in steps)

    return set(map(Site.at, calls)) - set(map(Site.at, filter(needs_barrier, calls)))
