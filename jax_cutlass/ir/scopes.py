"""Sets JAX's options for work that happens after a function was traced.

An equation records its dtypes and its precision, but not the `with` blocks that it was traced in. Transformation rules
and lowering run when those blocks have ended, and perhaps inside others.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

_WIDE_DTYPES = frozenset(map(np.dtype, ("float64", "complex128", "int64", "uint64")))


def is_wide(aval: Any) -> bool:
    """Returns whether JAX needs `enable_x64` to compute with this type."""
    return getattr(aval, "dtype", None) in _WIDE_DTYPES


def keeping_dtypes(avals: Iterable[Any]) -> contextlib.AbstractContextManager[Any]:
    """Returns a scope in which JAX narrows none of these types to 32 bits."""
    if jax.enable_x64.value or not any(map(is_wide, avals)):
        return contextlib.nullcontext()
    return jax.enable_x64(True)


def in_current_scope(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function that calls this one with the options that are in force now, whenever it is called."""
    options: Any = jax.enable_x64, jax.default_matmul_precision, jax.numpy_dtype_promotion, jax.numpy_rank_promotion
    values = [option.value for option in options]

    def scoped(*args: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for option, value in zip(options, values):
                stack.enter_context(option(value))
            return function(*args)

    return scoped


@contextlib.contextmanager
def as_traced(avals: Iterable[Any]) -> Iterator[None]:
    """Lets the library compute on values of these types, whatever options the caller has set.

    No function of the user's may be traced inside, since that must see the user's options.
    """
    with (
        keeping_dtypes(avals),
        jax.default_matmul_precision(None),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield
