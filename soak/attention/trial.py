"""Lowers a random attention, runs it twice and checks it."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np

from jax_cutlass.attention.kernels import launches
from jax_cutlass.runtime import environment, ffi
from jax_cutlass.runtime.compiler import Source
from jax_cutlass.runtime.recipe import Recipe
from soak import bounds
from soak.attention.decoding import DecodingProblem
from soak.attention.problem import AttentionProblem
from soak.cases import Case
from soak.draws import Draw
from soak.problems import lowered, on_two_clusters, run_and_check


class AttentionTrial:
    """One run of a case's attention on the kernels, checked against NumPy.

    With `crowded`, each kernel is launched with only two blocks, so that even a small problem reuses shared memory
    from one work tile to the next, as the sanitizers need.
    """

    def __init__(self, case: Case, crowded: bool = False) -> None:
        self.draw, self._crowded, self.calls = Draw(case), crowded, list[tuple[Source, Recipe]]()
        self.problem = {"attention": AttentionProblem, "decoding": DecodingProblem}[case.operation](self.draw)
        is_drawn = case.operation == "attention" and bool(self.draw.rng.random() < 0.5)
        self.draw.chosen["as_if_large"] = self._as_if_large = case.fixed.get("as_if_large", is_drawn)

    @property
    def facts(self) -> dict[str, Any]:
        names = [source.name + x.suffix for source, recipe in self.calls for x in recipe.launches]
        traits = {
            self.draw.case.operation + (x.suffix or "_forward") for _, recipe in self.calls for x in recipe.launches[1:]
        }
        return {"about": str(self.draw), "names": sorted({*names}), "traits": sorted(traits)}

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        """Collects the calls. As if it were large, a problem has several sections, and sums its groups in a tile."""
        launch = ffi.launch

        def watched(source: Source, recipe: Recipe, *args: Any, **options: Any) -> Any:
            self.calls.append((source, recipe))
            return launch(source, on_two_clusters(recipe) if self._crowded else recipe, *args, **options)

        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(ffi, "launch", watched))
            if self._as_if_large:
                stack.enter_context(mock.patch.multiple(launches, _LEAST_SECTION=4, _SECTION_BYTES=0))
                stack.enter_context(mock.patch.object(environment, "batch_invariant", lambda: True))
            yield

    def run(self, launching: bool = True) -> list[np.ndarray]:
        """Returns the results, which have passed."""
        arguments, function = self.problem.arguments, jax.jit(self.problem.function)
        types = jax.tree.leaves(function.eval_shape(*arguments))
        overwriting = jax.jit(lambda x, _: jax.tree.leaves(function(*x)), donate_argnums=1, keep_unused=True)
        self.calls.clear()
        with self._watching():
            program = lowered(overwriting.trace(arguments, types), launching)
        if len(self.calls) != self.problem.calls:
            raise bounds.Wrong(f"it has {len(self.calls)} calls of kernels, not {self.problem.calls}")
        return run_and_check(program, self.problem, types, 1 if self._crowded else 2) if launching else []
