"""Calls a user's epilogue, and gives its results their dtypes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutlass.api import arguments
from jax_cutlass.ir import scopes
from jax_cutlass.ir.program import Program, trace


@dataclass(frozen=True)
class Preference:
    """A checked `preferred_element_type`: one `shared` dtype for all results, or one for `each` result."""

    shared: np.dtype | None = None
    each: tuple[np.dtype | None, ...] | None = None

    @classmethod
    def of(cls, value: Any) -> "Preference":
        if not isinstance(value, tuple | list | dict):
            return cls(shared=arguments.preferred_dtype(value))
        entries = jax.tree.leaves(value, is_leaf=lambda entry: entry is None)
        return cls(each=tuple(map(arguments.preferred_dtype, entries)))


def finish(
    epilogue: Callable[..., Any] | None, accumulators: Sequence[jax.Array], dtype: np.dtype, preference: Preference
) -> Any:
    """Calls the epilogue, if any, on the accumulators, and returns its results in their final dtypes.

    A result that is left in the accumulators' dtype gets `dtype`, unless it is a reduction.
    """
    structures = []

    def flat(*args: jax.Array) -> list[jax.Array]:
        returned = args[0] if epilogue is None else epilogue(*args)
        leaves, structure = jax.tree.flatten(returned)
        if not leaves:
            raise TypeError(f"epilogue returned {returned!r}, and must return an array, or a pytree of arrays")
        structures.append(structure)
        return [arguments.array("each result of epilogue", leaf) for leaf in leaves]

    program, captured = trace(flat, [jax.typeof(accumulator) for accumulator in accumulators])
    returned, types = program(*captured, *accumulators), [value.aval for value in program.outputs]
    chosen = (None,) * len(returned) if preference.each is None else preference.each
    if len(chosen) != len(returned):
        raise ValueError(
            f"preferred_element_type=({', '.join(map(str, chosen))}) has {len(chosen)} dtypes, and there are "
            f"{len(returned)} results: pass one dtype, or one for each result"
        )
    wide = {accumulator.dtype for accumulator in accumulators}
    full = _full_size(program.undifferentiable(), len(accumulators))
    with scopes.keeping_dtypes(types):
        results = [jnp.asarray(result) for result in returned]
        defaults = [dtype if is_full and x.dtype in wide else x.dtype for x, is_full in zip(results, full)]
        leaves = [x.astype(default if own is None else own) for x, own, default in zip(results, chosen, defaults)]
    return jax.tree.unflatten(structures[0], leaves)


def _full_size(program: Program, accumulators: int) -> list[bool]:
    """Returns, for each result, whether it is not a reduction.

    The shapes cannot tell, since a sum over one row is as large as that row.
    """
    shape = program.inputs[-1].aval.shape
    full = set(program.inputs[-accumulators:])
    derived = program.downstream(full)
    for step in program.steps:
        reduces = step.name.startswith("reduce") and step.name not in ("reduce_precision", "reduce_window")
        reduces |= step.name == "dot_general" and step.outputs[0].aval.ndim < len(shape)
        if not (reduces or full.isdisjoint(step.inputs)):
            full.update(step.outputs)
        elif all(value.aval.size != program.inputs[-1].aval.size for value in step.inputs if value in derived):
            full.update(value for value in step.outputs if value.aval.shape == shape)
    return [value in full or (value not in derived and value.aval.shape == shape) for value in program.outputs]
