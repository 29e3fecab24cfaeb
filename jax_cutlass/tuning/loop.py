"""Runs several forms of one function again and again, as a training loop would, on copies of what it donates."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_cutlass.tuning.calls import Arrays


class Loop:
    """Holds a function's arguments. Each donated one is replaced by a result of its type after every call."""

    def __init__(self, function: Callable[[Arrays], Arrays], arrays: Arrays) -> None:
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(arrays)
        if any(type(effect).__name__ in ("ReadEffect", "WriteEffect", "AccumEffect") for effect in closed.effects):
            raise TypeError("fn closes over a jax.Ref, which compare's runs could change: pass an array in its place")
        inputs, outputs = dict(zip(arrays, closed.jaxpr.invars)), dict(zip(shapes, closed.jaxpr.outvars))
        # A program would copy any state that it returned unchanged.
        unchanged = {name for name, atom in outputs.items() if atom is inputs.get(name)}
        self._results = [name for name in outputs if name not in unchanged]
        donated = _donated(closed.jaxpr)
        self._successors = _successors(
            {name: arrays[name] for name, var in inputs.items() if id(var) in donated and name not in unchanged},
            {name: shapes[name] for name in self._results},
        )
        self._arrays = arrays
        self._kept = OrderedDict((name, x) for name, x in arrays.items() if name not in self._successors)
        self._carried: list[jax.Array] = []

    def compile(self, function: Callable[[Arrays], Arrays]) -> jax.stages.Compiled:
        """Compiles one form of the function."""

        def step(kept: Arrays, carried: list[jax.Array]) -> dict[str, jax.Array]:
            results = function(OrderedDict({**kept, **dict(zip(self._successors, carried))}))
            return {name: results[name] for name in self._results}

        carried = [self._arrays[name] for name in self._successors]
        return jax.jit(step, donate_argnums=1).lower(self._kept, carried).compile()

    def first(self, program: jax.stages.Compiled) -> dict[str, jax.Array]:
        """Starts again from the user's arguments, and returns the results of one call. A later call may delete them."""
        self._carried.clear()  # This frees the earlier copies before new ones are made.
        self._carried = [jnp.copy(self._arrays[name]) for name in self._successors]
        return self.run(program, 1)

    def run(self, program: jax.stages.Compiled, repeats: int) -> dict[str, jax.Array]:
        """Goes on for that many calls, and returns the results of the last when they are ready."""
        (_, shardings), _ = program.input_shardings
        results: dict[str, jax.Array] = {}
        for _ in range(repeats):
            results.clear()
            results = program(self._kept, list(map(_placed, self._carried, shardings)))
            self._carried = [results[name] for name in self._successors.values()]
        return jax.block_until_ready(results)


def _donated(jaxpr: Any) -> set[int]:
    """Returns the ids of the variables that are donated to a `jit`. JAX ignores that once it is inside another."""
    calls = (each for each in jaxpr.eqns if each.primitive.name == "jit")
    return {id(atom) for each in calls for atom, given in zip(each.invars, each.params["donated_invars"]) if given}


def _successors(donated: dict[str, Any], results: dict[str, Any]) -> dict[str, str]:
    """Pairs donated arguments with results of their types: that of the same name, or else the next in order."""
    free, found = defaultdict(list), {}
    for name, result in results.items():
        free[name if name in donated else None, result.shape, result.dtype].append(name)
    for name, array in donated.items():
        if candidates := free[name if name in results else None, array.shape, array.dtype]:
            found[name] = candidates.pop(0)
    return found


def _placed(array: jax.Array, sharding: Any) -> jax.Array:
    """Returns the array as the program takes it, since XLA may shard a result otherwise than the argument."""
    fits = sharding is None or array.sharding.is_equivalent_to(sharding, array.ndim)
    return array if fits else jax.device_put(array, sharding)
