"""Puts an unchanged function on kernels."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from jax_cutlass.ops import arguments
from jax_cutlass.ops.gemm import Implementation
from jax_cutlass.ops.product import Choice
from jax_cutlass.rewrite import jaxprs

P = ParamSpec("P")
T = TypeVar("T")


def fuse(fn: Callable[P, T], *, implementation: Implementation = "auto") -> Callable[P, T]:
    """Returns `fn` with each product, and the elementwise work that follows it, on a kernel.

    Use it inside `jit`, on either side of `grad`. Intermediates may keep more precision than their dtypes have.
    Nothing else about the result changes.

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
    if not callable(fn):
        raise TypeError(f"fn={arguments.shortened(fn)} is not callable: pass a function or a module")
    arguments.choice("implementation", implementation, arguments.IMPLEMENTATIONS)

    def fused(*args: P.args, **kwargs: P.kwargs) -> T:
        choice = Choice(*arguments.kernel_choice(implementation, None), loose=True)
        if "flax.nnx" in sys.modules:
            return _call_with_nnx(sys.modules["flax.nnx"], fn, args, kwargs, choice)
        return jaxprs.call(lambda: fn(*args, **kwargs), choice)

    return functools.wraps(fn, updated=())(fused)


def _call_with_nnx(nnx: Any, fn: Any, args: Any, kwargs: Any, choice: Choice) -> Any:
    """NNX objects may change only under the trace that made them. So they are taken apart, and rebuilt inside."""
    if isinstance(fn, functools.partial):
        fn, args, kwargs = fn.func, (*fn.args, *args), fn.keywords | kwargs
    if inspect.ismethod(fn) and isinstance(fn.__self__, nnx.Pytree):
        fn, args = fn.__func__, (fn.__self__, *args)

    def is_object(value: Any) -> bool:
        return isinstance(value, nnx.Pytree | nnx.Variable)

    leaves, structure = jax.tree.flatten((fn, args, kwargs), is_leaf=is_object)
    if not any(map(is_object, leaves)):
        return jaxprs.call(lambda: fn(*args, **kwargs), choice)

    def inside() -> Any:
        objects = nnx.from_tree(states, ctxtag=tag, is_inner=True)
        own = [x if is_object(leaf) else leaf for x, leaf in zip(objects, leaves)]
        function, own_args, own_kwargs = jax.tree.unflatten(structure, own)
        return nnx.to_tree((objects, function(*own_args, **own_kwargs)), ctxtag=tag)

    with nnx.update_context(tag := object()):
        states = nnx.to_tree([leaf if is_object(leaf) else None for leaf in leaves], ctxtag=tag)
        return nnx.from_tree(jaxprs.call(inside, choice), ctxtag=tag, is_inner=False)[1]
