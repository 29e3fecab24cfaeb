"""Puts an unchanged function on kernels."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar, get_args

from jax_cutlass.api import arguments
from jax_cutlass.api.arguments import Implementation
from jax_cutlass.fusion import modules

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
    if "flax.linen" in sys.modules and isinstance(fn, sys.modules["flax.linen"].Module):
        raise TypeError(f"fn is the Linen module {type(fn).__name__}, whose variables would be lost: pass its apply")
    arguments.choice("implementation", implementation, get_args(Implementation))

    def fused(*args: P.args, **kwargs: P.kwargs) -> T:
        choice = arguments.kernel_choice(implementation, None, loose=True, for_gain=True)
        return modules.call(fn, args, kwargs, choice)

    return functools.wraps(fn, updated=())(fused) if inspect.isfunction(fn) else fused
