"""Traces a user's function as `jit` would, with all that is not an array static."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.extend import core

from jax_cutlass.fusion.decisions import decisions, plan
from jax_cutlass.fusion.regroup import regrouped
from jax_cutlass.lowering.dispatch import Decision
from jax_cutlass.lowering.target import Placement, Target, named_places
from jax_cutlass.plan.arch import Gpu


@dataclass(frozen=True)
class Function:
    """A user's function with its static arguments bound, so that it takes and returns only arrays."""

    call: Callable[[dict[int, Any]], list[Any]]
    arrays: dict[int, Any]  # This is the argument of `call`: the arrays, by their positions among the leaves.

    @classmethod
    def of(cls, fn: Callable[..., Any], args: Sequence[Any]) -> "Function":
        if not callable(fn):
            raise TypeError(f"fn={fn!r} is not callable: pass the function, and then its arguments")
        leaves, tree = jax.tree.flatten(tuple(args))
        arrays = {
            i: leaf
            for i, leaf in enumerate(leaves)
            if hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not isinstance(leaf, type)
        }

        def call(traced: dict[int, Any]) -> list[Any]:
            given = jax.tree.unflatten(tree, [traced.get(i, leaf) for i, leaf in enumerate(leaves)])
            result = fn(*given)
            # Updates to NNX arguments are results too.
            return [leaf for leaf in jax.tree.leaves([result, given]) if isinstance(leaf, jax.Array)]

        return cls(call, arrays)

    def trace(self) -> "Traced":
        """Traces the function, and forms the regions that lowering would."""
        jaxpr = regrouped(jax.make_jaxpr(self.call)(self.arrays)).jaxpr
        return Traced(jaxpr, [*map(_committed_sharding, self.arrays.values()), *named_places(jaxpr)])

    def decisions(self, gpu: Gpu | None) -> list[Decision]:
        return self.trace().decisions(Target(gpu))


@dataclass(frozen=True)
class Traced:
    """The jaxpr of a user's function, with the shardings that say where it would run."""

    jaxpr: core.Jaxpr
    # These are the shardings of its arguments and those inside it. An entry is some other value where there is no
    # sharding.
    shardings: list[Any]

    def placement(self) -> Placement:
        """Returns where `jit` would run the function."""
        places = [*self.shardings, jax.sharding.get_abstract_mesh()]
        with contextlib.suppress(ValueError):  # JAX tells the concrete mesh only outside of a trace.
            places.append(jax.sharding.get_mesh())
        return Placement.of(places).or_default()

    def decisions(self, target: Target) -> list[Decision]:
        """Returns what lowering for the target's GPU would make of each product."""
        several = [each for each in self.shardings if isinstance(each, jax.sharding.Sharding) and each.num_devices > 1]
        meshes = [each.mesh.abstract_mesh for each in several if isinstance(each, jax.sharding.NamedSharding)]
        meshes += [mesh for mesh in [jax.sharding.get_abstract_mesh()] if mesh.size > 1]
        shards = max([1, *(each.num_devices for each in several), *(mesh.size for mesh in meshes)])
        target = replace(target, shards=shards, mesh=meshes[0] if meshes else None)
        return list(decisions(self.jaxpr, target, functools.cache(plan)))


def _committed_sharding(array: Any) -> Any:
    """Returns an argument's sharding, unless `jit` is free to move the argument to wherever the others are."""
    sharding = getattr(array, "sharding", None)
    return sharding if isinstance(array, jax.core.Tracer) or getattr(array, "committed", True) else None
