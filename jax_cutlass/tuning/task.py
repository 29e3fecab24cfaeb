"""What an operation tells the tuner about one problem."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import jax

from jax_cutlass.plan.choice import Tuned
from jax_cutlass.plan.config import Config
from jax_cutlass.runtime.compiler import Source


class Function(Protocol):
    def __call__(self, *arrays: jax.Array) -> Any: ...


class Task(Protocol):
    key: str  # in the tuning file
    flops: float
    arguments: Sequence[jax.ShapeDtypeStruct]
    results: Sequence[jax.ShapeDtypeStruct]
    may_use_xla: bool
    tuned: Tuned | None  # the entry that it has now

    def settings(self) -> AbstractContextManager[Any]:
        """Those of JAX that it was found under."""

    def shortlist(self) -> list[Config]:
        """The heuristic's choice first."""

    def neighbours(self, config: Config) -> list[Config]:
        """What else to try if the config does well."""

    def on_kernel(self, config: Config) -> tuple[Function, Collection[Source]]: ...

    def in_xla(self, *arrays: jax.Array) -> Any:
        """A candidate, and also the reference."""

    def sample(self) -> list[jax.Array]:
        """New random arguments, for timing."""

    def probe(self) -> tuple[list[jax.Array], list[float]]:
        """Arguments to check with, and the rounding error that each result then has."""
