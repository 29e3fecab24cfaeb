"""Finds the kernels' results that a program both stores in a slice and reads, and puts a barrier after them.

XLA lets a kernel write straight into a slice, such as a `scan`'s stack of results. If the result has another reader,
XLA runs the kernel a second time for that one. Behind a barrier, the kernel runs once and the slice gets a copy.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.extend import core

from jax_cutlass.fusion.buffers import LOOPS, WRITES, Buffers
from jax_cutlass.fusion.decisions import PRIMITIVES, Site
from jax_cutlass.fusion.stacks.scans import Scan
from jax_cutlass.ir.program import Program, Step, Value, equations
from jax_cutlass.lowering.meshes.sharding import kernel_p
from jax_cutlass.variants.grouped.primitive import grouped_p

Stored = Mapping[int, int]  # Maps the index of each result that may be stored in a slice to its count of readers.
_NEUTRAL = {"add": 0, "add_any": 0, "sub": 0, "mul": 1, "div": 1}


def stored_results(jaxpr: core.Jaxpr) -> dict[Site, Stored]:
    """Returns what a whole program stores of each site's results. A site that recurs has its greatest counts."""
    everything = list(equations([jaxpr]))
    arrays, read, updates = Buffers(()), list[Any](jaxpr.outvars), list[Any]()
    numbers: dict[Any, Any] = {}  # This maps each variable that repeats one known number to that number.
    read_back = set[Any]()  # The readers of these results get them from a stack, and not from their kernels.
    for equation in everything:
        name, bodies = equation.primitive.name, list(core.jaxprs_in_params(equation.params))
        if name == "broadcast_in_dim" and (number := _number(equation.invars[0], numbers)) is not None:
            numbers[equation.outvars[0]] = number
        if bodies and name not in (*LOOPS, "cond"):  # XLA inlines a call.
            for body in bodies:
                for pair in (*zip(equation.invars[::-1], body.invars[::-1]), *zip(equation.outvars, body.outvars)):
                    arrays.merge(*pair)
        elif not bodies and equation.primitive not in PRIMITIVES and _may_be_view(equation.invars, equation.outvars):
            arrays.merge(equation.invars[0], equation.outvars[0])
        elif (source := _passed_on(equation, numbers)) is not None:
            arrays.merge(source, equation.outvars[0])
        else:
            read += [*equation.invars, *(atom for body in bodies for atom in body.outvars)]
        if name == "scan":
            updates += [part for part, whole in zip(bodies[0].outvars, equation.outvars) if part.aval != whole.aval]
            if places := equation.params.get("read_back"):
                read_back.update(Scan.of(equation).sources(places))
        elif name.startswith(WRITES):
            updates += equation.invars[1:]
    readers, stored = Counter(map(arrays.of, read)), set(map(arrays.of, updates))
    found = defaultdict[Site, dict[int, int]](dict)
    for call in (each for each in everything if each.primitive in PRIMITIVES):
        for index, result in enumerate(call.outvars):
            if (array := arrays.of(result)) in stored:
                counts = found[Site.at(call)]
                counts[index] = max(counts.get(index, 0), 1 if result in read_back else readers[array])
    return dict(found)


def with_barriers(program: Program, stored: Stored) -> Program:
    """Returns a site's partitioned program, with a barrier after each kernel's result that is stored and also read."""
    arrays, read = Buffers(()), list[Value]()
    for step in program.steps:
        if not is_kernel(step) and _may_be_view(step.inputs, step.outputs):
            arrays.merge(step.inputs[0], step.outputs[0])
        else:
            read += step.inputs
    read += [value for index, value in enumerate(program.outputs) for _ in range(stored.get(index, 1))]
    readers = Counter(map(arrays.of, read))
    shared = {array for index in stored if readers[array := arrays.of(program.outputs[index])] > 1}

    def hidden(step: Step, steps: list[Step]) -> list[Value] | None:
        if not is_kernel(step):
            return None
        steps.append(step)
        return [_behind_barrier(each, steps) if arrays.of(each) in shared else each for each in step.outputs]

    return program.substituted(hidden)


def is_kernel(step: Step) -> bool:
    return step.primitive in (kernel_p, grouped_p)


def _may_be_view(inputs: Sequence[Any], outputs: Sequence[Any]) -> bool:
    """Returns whether an operation makes one array of another as large. XLA may drop it, as it drops two casts."""
    sizes = {getattr(each.aval, "size", None) for each in (*inputs, *outputs)}
    return len(inputs) == len(outputs) == len(sizes) == 1


def _passed_on(equation: Any, numbers: Mapping[Any, Any]) -> Any:
    """Returns the operand that XLA puts in place of an operation such as `y * 1`, or None."""
    name, operands = equation.primitive.name, equation.invars
    if name in ("pad", "dynamic_slice"):
        candidates = operands[:1]
    elif name in _NEUTRAL:
        pairs = [operands] if name in ("sub", "div") else [operands, operands[::-1]]
        candidates = [array for array, other in pairs if _number(other, numbers) == _NEUTRAL[name]]
    else:
        return None
    return next((array for array in candidates if array.aval.shape == equation.outvars[0].aval.shape), None)


def _number(atom: Any, numbers: Mapping[Any, Any]) -> Any:
    """Returns the number that all of an atom's elements are known to equal, or None."""
    if isinstance(atom, core.Literal):
        return None if np.ndim(atom.val) else atom.val
    return numbers.get(atom)


def _behind_barrier(value: Value, steps: list[Step]) -> Value:
    steps.append(Step(lax.optimization_barrier_p, {}, [value], [Value(value.aval)]))
    return steps[-1].outputs[0]
