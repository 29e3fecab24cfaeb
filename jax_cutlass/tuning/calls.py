"""Turns a user's call into a function of named arrays, which never changes the objects that it was given."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutlass.runtime import flax_internals

# Arrays by their paths, such as "args[0]['w']". Unlike a dict, this keeps its order as a pytree.
Arrays = OrderedDict[str, Any]
RESULT = "result"


class FlatCall:
    """A call whose arrays are those among its arguments, and those of the function if it is a module."""

    def __init__(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        # As pytrees, NNX objects would lose the variables that they share, such as tied weights.
        self._nnx: Any = sys.modules.get("flax.nnx")
        kinds = (self._nnx.Pytree, self._nnx.Variable) if self._nnx else ()
        call = OrderedDict(fn=fn, args=tuple(args), kwargs=dict(kwargs))
        self._leaves, self._tree = _named(call, is_leaf=lambda leaf: isinstance(leaf, kinds))
        objects = {name: leaf for name, leaf in self._leaves.items() if isinstance(leaf, kinds)}
        parts: Any = self._nnx.split(objects) if self._nnx and objects else (None, {})
        self._graph, state = parts
        self._state, self._state_tree = _named(state)
        self.arrays: Arrays = OrderedDict(
            (name, _concrete(name, leaf))
            for name, leaf in (self._leaves | self._state).items()
            if name not in objects and _is_array(leaf)
        )

    def __call__(self, arrays: Arrays) -> Arrays:
        """Returns the arrays among the results, and then those of the NNX objects as the call leaves them."""
        state = self._state_tree.unflatten(arrays.get(name, leaf) for name, leaf in self._state.items())
        objects = self._nnx.merge(self._graph, state) if self._graph else {}
        given = {**arrays, **objects}
        call = self._tree.unflatten(given.get(name, leaf) for name, leaf in self._leaves.items())
        with flax_internals.guarding_objects():
            results, _ = _named({RESULT: call["fn"](*call["args"], **call["kwargs"])})
        results |= _named(self._nnx.state(objects))[0] if objects else {}
        found = ((name, leaf) for name, leaf in results.items() if isinstance(leaf, jax.Array))
        return OrderedDict((name, leaf) for name, leaf in found if leaf.dtype != jax.dtypes.float0)


def _named(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> tuple[dict[str, Any], Any]:
    """Flattens a mapping of pytrees. Each leaf's name is its key in the mapping, followed by the rest of its path."""
    leaves, structure = jax.tree.flatten_with_path(tree, is_leaf)
    return {path[0].key + jax.tree_util.keystr(path[1:]): leaf for path, leaf in leaves}, structure


def _is_array(leaf: Any) -> bool:
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not isinstance(leaf, type)


def _concrete(name: str, leaf: Any) -> jax.Array:
    """Returns the leaf as an array on a device, or raises if it has no values that a call can only read."""
    if isinstance(leaf, jax.core.Tracer):
        raise TypeError(f"{name} is a traced array: call compare outside jit, grad and vmap, on the whole function")
    if not isinstance(leaf, jax.Array | np.ndarray | np.generic):
        raise TypeError(f"{name} is a {type(leaf).__name__}, and compare runs the function: pass a JAX or NumPy array")
    return leaf if isinstance(leaf, jax.Array) else jnp.asarray(leaf)
