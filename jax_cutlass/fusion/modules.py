"""Calls a function of NNX objects under the rewrite, and keeps its updates to them.

NNX objects may change only under the trace that made them. So they are taken apart, and rebuilt inside.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jax_cutlass.fusion import capture, switch
from jax_cutlass.primitives.product import Choice
from jax_cutlass.runtime import flax_internals, jax_internals


def call(fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], choice: Choice) -> Any:
    """Calls `fn` with its products rewritten, and keeps its updates to any NNX objects among its arguments."""
    if switch.off.value:
        return fn(*args, **kwargs)
    if "flax.nnx" not in sys.modules:
        return capture.call(lambda: fn(*args, **kwargs), choice, jax_internals.is_donating_jit(fn))
    with flax_internals.guarding_objects():
        return _call(sys.modules["flax.nnx"], fn, args, kwargs, choice)


def _call(nnx: Any, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any], choice: Choice) -> Any:
    if isinstance(fn, functools.partial):
        fn, args, kwargs = fn.func, (*fn.args, *args), {**fn.keywords, **kwargs}
    if inspect.ismethod(fn) and isinstance(fn.__self__, nnx.Pytree):
        fn, args = fn.__func__, (fn.__self__, *args)

    def is_object(value: Any) -> bool:
        return isinstance(value, nnx.Pytree | nnx.Variable)

    def objects_in(tree: Any) -> list[Any]:
        return list(filter(is_object, jax.tree.leaves(tree, is_leaf=is_object)))

    given = [fn, *args, *kwargs.values()]
    if not (objects := objects_in(given)):
        return capture.call(lambda: fn(*args, **kwargs), choice, jax_internals.is_donating_jit(fn))
    is_jitted = jax_internals.is_called_by_jit()
    paths: list[Any] | None = None  # These are the paths of the changed values, unless the structure changed too.

    def inside() -> Any:
        nonlocal paths
        copies = nnx.from_tree(states, ctxtag=tag, is_inner=True)
        remaining = iter(copies)
        function, *own = (
            jax.tree.map(lambda x: next(remaining) if is_object(x) else x, tree, is_leaf=is_object)
            if objects_in(tree)
            else tree
            for tree in given
        )
        old_form, old = _snapshot(nnx, copies)
        result = function(*own[: len(args)], **dict(zip(kwargs, own[len(args) :])))
        new_form, new = _snapshot(nnx, copies)
        if is_jitted:
            _check_returned(nnx, fn, old, new, result)
        if new_form != old_form or objects_in(result):
            return nnx.to_tree((copies, result), ctxtag=tag)
        paths = [x for x in new if any(a is not b for a, b in zip(jax.tree.leaves(new[x]), jax.tree.leaves(old[x])))]
        if jax.check_tracer_leaks.value:  # NNX holds the copies, and so their tracers, until they are taken apart.
            nnx.to_tree(copies, ctxtag=tag)
        return [new[path] for path in paths], result

    with nnx.update_context(tag := object()):
        states = nnx.to_tree(objects, ctxtag=tag)
        updates, result = capture.call(inside, choice)
        if paths is None:
            return nnx.from_tree((updates, result), ctxtag=tag, is_inner=False)[1]
    nnx.update(objects, nnx.from_flat_state(zip(paths, updates)))
    return result


def _check_returned(nnx: Any, fn: Any, old: Mapping[Any, Any], new: Mapping[Any, Any], result: Any) -> None:
    """Raises if a function under `jax.jit` steps an optimizer among its arguments, and returns nothing that it trained.

    Other updates are dropped in silence, as they are in plain JAX, since a forward pass may rewrite a parameter too.
    """

    def producers(tree: Any) -> list[Any]:
        return [found for leaf in jax.tree.leaves(tree) if (found := jax_internals.producer(leaf)) is not None]

    def changed(kind: type) -> dict[Any, list[Any]]:
        paths = (path for path in new if path in old and isinstance(new[path], kind))
        found = {path: (producers(new[path]), set(map(id, producers(old[path])))) for path in paths}
        return {path: after for path, (after, before) in found.items() if set(map(id, after)) - before}

    state = changed(nnx.OptState)
    if not any(path[-1] == "step" and state[path][0].primitive.name == "add" for path in state):
        return
    trained, returned = changed(nnx.Param) or state, set(map(id, producers(result)))
    if not any(id(each) in returned for equations in trained.values() for each in equations):
        name, variable = getattr(fn, "__name__", type(fn).__name__), ".".join(map(str, next(iter(trained))[1:]))
        raise TypeError(
            f"fn={name} updates {variable} of an NNX argument, and the jax.jit around it would drop that "
            "update: use nnx.jit in its place, or fuse only the loss, as in loss = jax_cutlass.fuse(loss)"
        )


def _snapshot(nnx: Any, objects: Sequence[Any]) -> tuple[Any, dict[Any, Any]]:
    """Returns the objects' static structure, and a copy of each of their variables by its path."""
    graph, state = nnx.split(objects)
    leaves, structure = jax.tree.flatten(state)
    return (graph, structure), dict(nnx.to_flat_state(jax.tree.unflatten(structure, leaves)))
