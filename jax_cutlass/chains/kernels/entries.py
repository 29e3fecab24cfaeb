"""Defines what a stage adds to its chain's call."""

from collections.abc import Sequence
from typing import NamedTuple

from jax_cutlass.backends.instance import Binding
from jax_cutlass.runtime.recipe import Launch


class Entry(NamedTuple):
    """A kernel and its launches. Stages that differ only in their arguments share the kernel."""

    kind: str  # This becomes a part of the kernel's name.
    namespace: str
    header: str
    declarations: Sequence[str]
    launch_bounds: str
    function: str
    binding: Binding
    launches: Sequence[Launch]
