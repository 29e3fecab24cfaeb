"""Keeps Flax from damaging an NNX object that a function closes over, while the library traces that function.

A transformation such as `nnx.jit` ends by emptying each object that it was given, and filling it with the results. If
the object belongs to another trace, Flax raises between the two steps, or else fills it with tracers.
"""

import contextlib
import contextvars
import functools
import sys
from collections.abc import Iterator
from typing import Any

_GUARDING = contextvars.ContextVar("guarding", default=False)
_REMEDY = (
    "jax_cutlass traces the function, so an NNX object that changes or goes to nnx.jit must be an argument, and not "
    "closed over: write compare(step, model, x) in place of compare(lambda x: step(model, x), x), and likewise for "
    "explain, autotune and a fused function."
)


@contextlib.contextmanager
def guarding_objects() -> Iterator[None]:
    """Makes Flax raise before it rewrites an NNX object of another trace, and adds the remedy to its error."""
    if _GUARDING.get() or (nnx := sys.modules.get("flax.nnx")) is None:
        yield
        return
    _check_before_unflattening(nnx)
    token = _GUARDING.set(True)
    try:
        yield
    except sys.modules["flax.errors"].TraceContextError as error:
        error.add_note(_REMEDY)
        raise
    finally:
        _GUARDING.reset(token)


@functools.cache
def _check_before_unflattening(nnx: Any) -> None:
    """Wraps the one function by which Flax rewrites objects. Outside `guarding_objects`, the wrapper does nothing."""
    graphs: Any = sys.modules[nnx.GraphDef.__module__]
    plain = graphs.unflatten

    @functools.wraps(plain)
    def unflatten(graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _GUARDING.get() and (given := kwargs.get("outer_index_outer_ref")):
            indices = (getattr(node, "outer_index", None) for node in graph.nodes)
            for each in (given[index] for index in indices if index is not None and index in given):
                if isinstance(each, nnx.Pytree):
                    message = f"Cannot mutate {type(each).__name__} from a different trace level"
                    each._check_valid_context(functools.partial(str, message))
        return plain(graph, *args, **kwargs)

    graphs.unflatten = unflatten
