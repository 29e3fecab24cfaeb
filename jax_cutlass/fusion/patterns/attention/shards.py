"""Estimates a recognised attention's gain on a mesh, from the little that tracing knows of its shardings."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from jax.sharding import AbstractMesh, PartitionSpec

from jax_cutlass.attention import gain
from jax_cutlass.attention.spec import KEY, QUERY, Arrays
from jax_cutlass.fusion.axis_factors import leaves
from jax_cutlass.fusion.patterns.attention import factors
from jax_cutlass.fusion.patterns.attention.factors import Axes, Placed
from jax_cutlass.fusion.patterns.attention.match import Match
from jax_cutlass.fusion.patterns.attention.reading import is_constraint
from jax_cutlass.ir.program import Step, Value
from jax_cutlass.plan import Gpu


def why_slower(match: Match, arrays: Arrays, makers: Mapping[Value, Step], mesh: AbstractMesh, gpu: Gpu) -> str | None:
    """Returns why the attention is best left to XLA, which can divide more of its axes between devices, or None."""
    free = {name for name, size in mesh.shape.items() if size > 1 and name not in mesh.manual_axes}
    if free and sum(map(bool, (mesh.manual_axes, mesh.explicit_axes, mesh.auto_axes))) > 1:
        return "its mesh has axes of several kinds, over which kernels cannot be divided"
    lengths = {*leaves((*match.labelling.factors[QUERY], *match.labelling.factors[KEY]))}
    used = free.intersection(mesh.auto_axes)  # XLA may use any of these.
    given = (each for array in (match.query, match.key, match.value) for each in _shardings(array, makers))
    for axes, sharding in (*match.constraints, *given):
        for axis, entry in zip(axes, sharding.spec):
            names = set() if entry is PartitionSpec.UNCONSTRAINED else {*_names(entry)} & free
            if names and lengths.intersection(leaves(axis)[:1]):
                return "its queries or its keys are sharded along their length, and every device would compute them all"
            used |= names
    return gain.why_slower(match.spec, arrays, gpu, math.prod(mesh.shape[name] for name in used))


def _names(entry: Any) -> tuple[Any, ...]:
    return entry if isinstance(entry, tuple) else (entry,)


def _shardings(array: Placed, makers: Mapping[Value, Step]) -> Iterator[tuple[Axes, Any]]:
    """Yields the sharding of the array's type, and that of a constraint on an array that it is a view of."""
    yield array.axes, array.value.aval.sharding
    while (step := makers.get(array.value)) and (axes := factors.before(step, array.axes)) is not None:
        array = Placed(step.inputs[0], axes)
    if step and is_constraint(step):
        yield array.axes, step.params["sharding"]
