"""Runs the primitives of products and regions outside `jit`, by compiling each distinct call once."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from jax_cutlass.ir.program import Program
from jax_cutlass.primitives.product import Product, product_p
from jax_cutlass.primitives.region import region_p
from jax_cutlass.variants.grouped.primitive import grouped_p


@dataclass(frozen=True)
class _EagerCall:
    """A cache key for an eager call. It compares by what it computes, so a function traced anew is compiled once."""

    signature: Hashable
    bind: Callable[..., Any] = field(compare=False)


@functools.lru_cache(maxsize=1024)
def _compiled(call: _EagerCall) -> Callable[..., Any]:
    def gemm(*args: Any) -> Any:
        return call.bind(*args)

    return jax.jit(gemm)


def _run_eagerly(call: _EagerCall, args: Sequence[Any]) -> Any:
    with jax.disable_jit(False):  # A kernel can only run in compiled code.
        return _compiled(call)(*args)


@product_p.def_impl
def _run_product(*args: Any, spec: Product) -> Any:
    return _run_eagerly(_EagerCall(spec, functools.partial(product_p.bind, spec=spec)), args)


@grouped_p.def_impl
def _run_grouped(*args: Any, spec: Product) -> Any:
    return _run_eagerly(_EagerCall((grouped_p, spec), functools.partial(grouped_p.bind, spec=spec)), args)


@region_p.def_impl
def _run_region(*args: Any, program: Program, reuse: tuple[int, ...]) -> Any:
    # The caller still holds the arrays, so overwriting one would only make XLA copy it first.
    program = program.undifferentiable()
    bind = functools.partial(region_p.bind, program=program, reuse=())
    return _run_eagerly(_EagerCall(program.signature(), bind), args)
