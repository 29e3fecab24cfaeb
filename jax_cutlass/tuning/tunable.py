"""Defines what the search needs to know of a problem."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import jax

from jax_cutlass.plan.tuning_file import Tuned
from jax_cutlass.runtime.compiler import Source
from jax_cutlass.tuning.configs import AnyConfig


class Tunable(Protocol):
    """One problem to tune: its candidates, its test inputs and its reference. It takes the configs that it offers."""

    key: str  # This names it in the tuning file.
    tuned: Tuned | None  # This is its current entry there.
    may_use_xla: bool  # Whether XLA may win.
    times_xla: bool  # Whether XLA is timed at all.
    flops: float
    arguments: list[jax.ShapeDtypeStruct]
    results: list[jax.ShapeDtypeStruct]
    roundings: list[float]  # Each result may have this relative error on a probe.

    def settings(self) -> AbstractContextManager[Any]:
        """Returns a context with the JAX settings that its functions need."""

    def shortlist(self, collective: bool = False) -> Sequence[AnyConfig]:
        """Returns the configs to time, the untuned choice first."""

    def neighbours(self, config: Any) -> Sequence[AnyConfig]:
        """Returns the variations of a config that are worth timing if it does well."""

    def on_kernel(self, config: Any) -> tuple[Callable[..., Any], Collection[Source]]:
        """Returns a function of the arguments that runs this config, and the sources that it needs compiled."""

    def in_xla(self, *arrays: jax.Array) -> Any:
        """Computes the results as the library does where no kernel runs."""

    def sample(self) -> list[jax.Array]:
        """Returns new random arguments for timing."""

    def probes(self) -> Iterator[list[jax.Array]]:
        """Yields sets of arguments for checking, the most revealing first."""

    def reference(self, *arrays: jax.Array) -> list[tuple[jax.Array, jax.Array]]:
        """Returns each right result for a probe, with each element's absolute slack."""
