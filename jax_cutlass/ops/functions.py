"""Traces a user's function as `jit` would, with all that is not an array static."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import partial_eval

from jax_cutlass.ops import survey
from jax_cutlass.ops.dispatch import Decision
from jax_cutlass.ops.target import Target
from jax_cutlass.plan.arch import Gpu


@dataclass(frozen=True)
class Function:
    call: Callable[[dict[int, Any]], list[Any]]
    arrays: dict[int, Any]  # its argument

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

    def decisions(self, gpu: Gpu | None) -> list[Decision]:
        jaxpr = jax.make_jaxpr(self.call)(self.arrays).jaxpr
        jaxpr = partial_eval.dce_jaxpr_consts(jaxpr, [True] * len(jaxpr.outvars))[0]
        shardings = [*(getattr(array, "sharding", None) for array in self.arrays.values()), *_shardings(jaxpr)]
        several = [each for each in shardings if isinstance(each, jax.sharding.Sharding) and each.num_devices > 1]
        meshes = [each.mesh.abstract_mesh for each in several if isinstance(each, jax.sharding.NamedSharding)]
        meshes += [mesh for mesh in [jax.sharding.get_abstract_mesh()] if mesh.size > 1]
        target = Target(gpu, partitioned=bool(several or meshes), mesh=meshes[0] if meshes else None)
        return list(survey.decisions(jaxpr, target))


def _shardings(jaxpr: core.Jaxpr) -> Iterator[Any]:
    """Those that a `jit` or a constraint names."""
    for equation in jaxpr.eqns:
        params = equation.params
        yield from (params.get("sharding"), *params.get("in_shardings", ()), *params.get("out_shardings", ()))
        for inner in core.jaxprs_in_params(params):
            yield from _shardings(inner)
