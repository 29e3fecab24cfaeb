"""Puts an unchanged function on kernels."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar, get_args, overload

import jax

from jax_cutlass.api import arguments
from jax_cutlass.api.arguments import Implementation
from jax_cutlass.fusion import eager, modules
from jax_cutlass.fusion.functions import Function

P = ParamSpec("P")
T = TypeVar("T")


@overload
def fuse(fn: Callable[P, T], *, implementation: Implementation = "auto") -> Callable[P, T]: ...
@overload
def fuse(*, implementation: Implementation = "auto") -> Callable[[Callable[P, T]], Callable[P, T]]: ...
def fuse(fn: Any = ..., *, implementation: Implementation = "auto") -> Any:
    """Returns `fn` with each product, and the elementwise work that follows it, on a kernel.

    Use it inside `jit`, on either side of `grad`, as in `loss = fuse(loss)`. Intermediates may keep more precision than
    their dtypes have. Nothing else about the result changes. Without `fn`, it returns a decorator with these options.

    >>> def layer(x, w):
    ...     return jax.nn.gelu(x @ w)
    >>> x = jnp.ones((512, 512), jnp.bfloat16)
    >>> jc.explain(fuse(layer), x, x, arch="sm90").operations[0].path
    'cutlass'

    Args:
      fn: Any function that JAX can trace. It may take pytrees and Flax or Equinox modules, and what is not an array
        is static. Updates to NNX arguments are kept.
      implementation: "auto" leaves a product to XLA where there is no kernel or no gain is expected, and `explain`
        says why. "cutlass" puts every product on a kernel or raises. "xla" runs plain JAX.
    """
    arguments.choice("implementation", implementation, get_args(Implementation))
    if fn is ...:
        return functools.partial(fuse, implementation=implementation)
    if not callable(fn):
        raise TypeError(f"fn={arguments.shortened(fn)} is not callable: pass a function or a module")
    if "flax.linen" in sys.modules and isinstance(fn, sys.modules["flax.linen"].Module):
        raise TypeError(f"fn is the Linen module {type(fn).__name__}, whose variables would be lost: pass its apply")

    def fused(*args: Any, **kwargs: Any) -> Any:
        is_debugging = jax.config.values["jax_disable_jit"] or eager.is_checking_values()
        if is_debugging and implementation != "cutlass":  # The user wants to see the value of each operation.
            return fn(*args, **kwargs)
        choice = arguments.kernel_choice(implementation, None, loose=True, for_gain=True)
        return modules.call(fn, args, kwargs, choice)

    return _wraps(fn, fused)


def traceable(fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Function:
    """Returns the call as a function of its arrays, among which are those of the NNX objects that `fn` holds."""
    if not callable(fn):
        raise TypeError(f"fn={arguments.shortened(fn)} is not callable: pass the function, and then its arguments")
    return Function(lambda held, args, kwargs: (held or fn)(*args, **kwargs), (exposing_objects(fn), args, kwargs))


def exposing_objects(fn: Callable[..., Any]) -> jax.tree_util.Partial | None:
    """Returns a module, a partial, a method or a fused function as a pytree of the NNX objects that it holds, or None.

    A caller that traces the function can then give it copies, since Flax lets no other trace update an object.
    """
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return None

    def is_object(value: Any) -> bool:
        return isinstance(value, nnx.Pytree | nnx.Variable)

    def call(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return (fuse(fn, implementation=implementation) if implementation else fn)(*args, **kwargs)

    implementation: Implementation | None = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = {}
    if isinstance(fn, functools.partial):
        args, kwargs, fn = fn.args, fn.keywords, fn.func
    elif inspect.ismethod(fn):
        args, fn = (fn.__self__,), fn.__func__
    elif inspect.isfunction(fn) and fn.__code__ in fuse.__code__.co_consts:  # This is what `fuse` returns.
        own = inspect.getclosurevars(fn).nonlocals
        fn, implementation = own["fn"], own["implementation"]
    else:
        return jax.tree_util.Partial(call, fn) if is_object(fn) else None
    inner = fn if is_object(fn) else exposing_objects(fn) or fn
    exposed = jax.tree_util.Partial(call, inner, *args, **kwargs)
    return exposed if any(map(is_object, jax.tree.leaves(exposed, is_leaf=is_object))) else None


def _wraps(fn: Callable[..., Any], wrapper: Any) -> Any:
    """Gives the wrapper the name, source line and signature that JAX would find for `fn`."""
    named = fn
    while isinstance(named, functools.partial):
        named = named.func
    if not inspect.isfunction(fn):
        with contextlib.suppress(ValueError):  # A built-in function may have no signature.
            wrapper.__signature__ = inspect.signature(fn)
    # A module is left out, since Equinox takes a function that wraps one for a mistake.
    is_function = inspect.isroutine(inspect.unwrap(named)) and jax.tree_util.all_leaves([named])
    return functools.update_wrapper(wrapper, named, updated=()) if is_function else wrapper
