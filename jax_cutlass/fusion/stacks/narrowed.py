"""Moves a widening cast of a scan's results out of the loop, where XLA runs it inside the readers of the stack.

The gradient of a float32 weight that is used in bfloat16 is such a result. It is then stacked in half the memory.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from jax.extend import core

from jax_cutlass.epilogue import operations
from jax_cutlass.fusion import scope
from jax_cutlass.fusion.stacks import scans
from jax_cutlass.fusion.stacks.scans import Link, Scan, size_in_bytes


class Narrower:
    """Narrows stacks, up to so many `spare` bytes in a whole program.

    XLA may keep a wide stack in the buffer of a result that is computed from it, where a narrow one needs memory of its
    own. Whether it can depends on what the caller donates, so only memory that was saved elsewhere is put at risk.
    """

    def __init__(self, opened: Callable[[core.JaxprEqn], Scan], spare: int) -> None:
        """`opened` gives a scan with its calls inlined."""
        self._opened, self._spare = opened, spare

    def rewrite(self, jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
        """Yields the jaxpr's equations, with the casts after their scans."""
        for equation in jaxpr.eqns:
            if self._spare > 0 and scans.is_plain_scan(equation) and Scan.of(equation).stacked:
                yield from self._narrowed(self._opened(equation), _Readers(jaxpr)) or [equation]
            else:
                yield equation

    def _narrowed(self, scan: Scan, readers: "_Readers") -> list[core.JaxprEqn]:
        """Returns the scan and the casts after it, or nothing if it has no such result."""
        makers, stacked, casts = scan.makers(), list(scan.stacked), list[core.JaxprEqn]()
        for place, link in enumerate(scan.stacked):
            cast = makers.get(link.inner) if isinstance(link.inner, core.Var) else None
            if not (cast and _widens(cast) and readers.can_cast(link.outer)):
                continue
            (layer,) = scans.variables(cast.invars)
            stack = scan.stack_for(layer)
            if scans.MIN_BYTES <= size_in_bytes(stack) <= self._spare:
                self._spare -= size_in_bytes(stack)
                stacked[place] = Link(stack, layer)
                params = cast.params | {"sharding": None}
                casts.append(scan.equation.replace([stack], [link.outer], cast.primitive, params))
        return [replace(scan, stacked=stacked).joined(), *casts] if casts else []


def _widens(step: core.JaxprEqn) -> bool:
    """Returns whether the step is a fused function's cast from one floating type to a wider one."""
    if not (scans.is_widening(step) and scope.choice_of(step)):
        return False
    source, result = step.invars[0], step.outvars[0]
    is_plain = isinstance(source, core.Var) and scans.is_plain_array(source) and scans.is_float(source)
    return is_plain and scans.is_float(result)


class _Readers:
    """Knows which equations of a jaxpr read each of its variables."""

    def __init__(self, jaxpr: core.Jaxpr) -> None:
        self._readers, self._returned = scans.readers_of(jaxpr.eqns), set(scans.variables(jaxpr.outvars))

    def can_cast(self, var: Any) -> bool:
        """Returns whether XLA can cast the array inside each of its readers, and so never writes it."""
        return var not in self._returned and all(self._takes_cast(x, var) for x in self._readers.get(var, ()))

    def _takes_cast(self, reader: core.JaxprEqn, var: Any) -> bool:
        name = reader.primitive.name
        if name == "jit":
            body = reader.params["jaxpr"]
            return all(
                _Readers(body).can_cast(inner) for outer, inner in zip(reader.invars, body.invars) if outer is var
            )
        if scans.is_reshape(reader):
            return self.can_cast(reader.outvars[0])
        return name in operations.OPERATIONS or name in operations.REDUCTIONS
