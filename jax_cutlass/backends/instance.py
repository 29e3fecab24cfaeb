"""Defines what a family tells source.py and launch.py about its part of a kernel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from jax_cutlass.runtime.recipe import Argument


@dataclass(frozen=True)
class Instance:
    """A family's part of a kernel's source: the template to instantiate, with its constants and parameters."""

    # This is also the name of its header, in lower case. Its `run` takes the extents, a tile list, a geometry,
    # `operands`, a workspace, a function and ports.
    template: str
    constants: Mapping[str, int | bool]  # The constants of the template's argument `C`.
    aliases: Sequence[str]  # The declarations of types in `C`.
    parameters: Sequence[str]  # The kernel's parameters for A and B.
    operands: str
    flags: tuple[str, ...] = ()


@dataclass(frozen=True)
class Grid:
    """A family's part of a launch: the size of its grid, and the arguments for its operands."""

    clusters: int
    persistent: bool
    arguments: Sequence[Argument]  # The arguments for `Instance.parameters`.


def capacity(members: int) -> int:
    """Returns the length of the arrays that a grouped product's parameters are. Like counts share a kernel."""
    return max(4, 1 << (members - 1).bit_length())


def several(parameter: str, members: int) -> str:
    """Returns the parameter's declaration as an array for this many members, or as it is if there are none."""
    kind, name = parameter.rsplit(" ", 1)
    return f"Several<{kind}, {capacity(members)}> {name}" if members else parameter


def declared(name: str, constants: Mapping[str, int], aliases: Sequence[str]) -> list[str]:
    """Returns the lines of a struct that holds only constants and types."""
    members = (f"static constexpr {type(x).__name__} k{key} = {str(x).lower()};" for key, x in constants.items())
    return [f"struct {name} {{", *(f"  {line}" for line in (*members, *aliases)), "};", ""]
