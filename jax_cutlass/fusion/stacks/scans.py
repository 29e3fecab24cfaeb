"""Takes a scan's equation apart, and puts it together again with other stacks."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jax_cutlass.fusion.stacks.splicing import is_stack_of, is_whole
from jax_cutlass.runtime import jax_internals

# A pass over fewer bytes takes less time than a launch does, so nothing is rewritten for their sake.
MIN_BYTES = 2**20


class Link(NamedTuple):
    """An operand or a result of a scan, with the atom that stands for it in the body."""

    outer: Any
    inner: Any


@dataclass(frozen=True)
class Scan:
    """A scan's operands and results by their roles, and the equations of its body."""

    equation: core.JaxprEqn
    constants: Sequence[Link]
    starts: Sequence[Link]  # These are the first values of the carry.
    sliced: Sequence[Link]
    ends: Sequence[Link]  # These are its last values.
    stacked: Sequence[Link]
    steps: Sequence[core.JaxprEqn]

    @classmethod
    def of(cls, equation: core.JaxprEqn) -> "Scan":
        body = equation.params["jaxpr"]
        operands, results = (
            list(map(Link, equation.invars, body.invars)),
            list(map(Link, equation.outvars, body.outvars)),
        )
        whole, carried = (sum(not is_stack_of(*link) for link in links) for links in (operands, results))
        parts = operands[: whole - carried], operands[whole - carried : whole], operands[whole:]
        return cls(equation, *parts, results[:carried], results[carried:], body.eqns)

    def joined(self) -> core.JaxprEqn:
        """Returns the equation of a scan with these parts."""
        operands, results = [*self.constants, *self.starts, *self.sliced], [*self.ends, *self.stacked]
        params = self.equation.params
        inputs, outputs = [link.inner for link in operands], [link.inner for link in results]
        counts = jax_internals.scan_arity(*map(len, (self.constants, self.starts, self.sliced, self.stacked)))
        params = (
            params | counts | {"jaxpr": params["jaxpr"].replace(invars=inputs, outvars=outputs, eqns=[*self.steps])}
        )
        return self.equation.replace([x.outer for x in operands], [x.outer for x in results], params=params)

    @property
    def length(self) -> int:
        return int(self.equation.params["length"])

    def makers(self) -> dict[Any, core.JaxprEqn]:
        """Maps each variable that the body computes to its equation."""
        return {var: step for step in self.steps for var in step.outvars}

    def sources(self, places: Iterable[int]) -> list[Any]:
        """Returns the body's atoms that go into the stacks at these places, from before any reshapes."""
        makers = self.makers()
        return [unreshaped(self.stacked[place].inner, makers) for place in places]

    def stack_for(self, layer: core.Var) -> core.Var:
        """Returns a new variable for the stack of a value of the body."""
        aval: Any = layer.aval
        sharding = aval.sharding.update(spec=jax.P(*[None] * (aval.ndim + 1)))
        return core.Var(aval.update(shape=(self.length, *aval.shape), sharding=sharding))


def is_plain_scan(equation: core.JaxprEqn) -> bool:
    """Returns whether the equation is a scan of several steps with no effects, on whole arrays in a device's memory."""
    if equation.primitive is not lax.scan_p or equation.effects or equation.params["jaxpr"].constvars:
        return False
    if any(isinstance(atom, core.Literal) and jnp.ndim(atom.val) for atom in equation.invars):
        return False
    length = equation.params["length"]
    return isinstance(length, int) and length > 1 and all(map(is_plain_array, (*equation.invars, *equation.outvars)))


def is_plain_array(atom: Any) -> bool:
    return is_whole(atom) and atom.aval.memory_space == jax.memory.Space.Device


def is_float(atom: Any) -> bool:
    return bool(jnp.issubdtype(atom.aval.dtype, jnp.floating))


def size_in_bytes(atom: Any) -> int:
    return int(atom.aval.size * atom.aval.dtype.itemsize)


def variables(atoms: Sequence[Any]) -> list[Any]:
    """Returns the atoms that are not literals."""
    return [atom for atom in atoms if isinstance(atom, core.Var)]


def readers_of(steps: Sequence[core.JaxprEqn]) -> dict[Any, list[core.JaxprEqn]]:
    """Maps each variable that the equations read to those that read it."""
    found: dict[Any, list[core.JaxprEqn]] = {}
    for step in steps:
        for var in dict.fromkeys(variables(step.invars)):
            found.setdefault(var, []).append(step)
    return found


def renamed(atoms: Sequence[Any], names: Mapping[Any, Any]) -> list[Any]:
    """Returns the atoms, with its new name in place of each variable that has one."""
    return [names.get(atom, atom) if isinstance(atom, core.Var) else atom for atom in atoms]


def unreshaped(atom: Any, makers: Mapping[Any, core.JaxprEqn]) -> Any:
    """Returns the atom of which this one is the same elements in the same order."""
    while isinstance(atom, core.Var) and atom in makers and is_reshape(makers[atom]):
        atom = makers[atom].invars[0]
    return atom


def is_widening(equation: core.JaxprEqn) -> bool:
    """Returns whether the equation is a cast to a type of more bytes."""
    is_cast = equation.primitive is lax.convert_element_type_p
    return is_cast and size_in_bytes(equation.invars[0]) < size_in_bytes(equation.outvars[0])


def is_reshape(equation: core.JaxprEqn) -> bool:
    """Returns whether the equation gives an array another shape, and moves none of its elements."""
    name = equation.primitive.name
    if name == "broadcast_in_dim":
        source, result = (atom.aval for atom in (equation.invars[0], equation.outvars[0]))
        is_in_order = [*equation.params["broadcast_dimensions"]] == sorted(equation.params["broadcast_dimensions"])
        return is_in_order and getattr(source, "size", None) == getattr(result, "size", 0)
    return name == "squeeze" or (name == "reshape" and equation.params["dimensions"] is None)
