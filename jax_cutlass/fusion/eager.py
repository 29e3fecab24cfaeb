"""Runs the primitives of products and regions outside `jit`, by compiling each distinct call once."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.extend import core

from jax_cutlass.ir.program import Program
from jax_cutlass.primitives.product import product_p
from jax_cutlass.primitives.region import region_p
from jax_cutlass.variants.grouped.primitive import grouped_p


@dataclass(frozen=True)
class _EagerCall:
    """A cache key for an eager call. It compares by what it computes, so a function traced anew is compiled once."""

    signature: Hashable
    bind: Callable[..., Any] = field(compare=False)


# JAX would keep every trace of a single jitted function, so each call has its own, which this cache can drop.
@functools.lru_cache(maxsize=1024)
def _compiled(call: _EagerCall) -> Callable[..., Any]:
    def gemm(*args: Any) -> Any:
        return call.bind(*args)

    return jax.jit(gemm)


def _run(primitive: core.Primitive, signature: Hashable, args: Sequence[Any], **params: Any) -> Any:
    with jax.disable_jit(False):  # A kernel can only run in compiled code.
        return _compiled(_EagerCall((primitive, signature), functools.partial(primitive.bind, **params)))(*args)


product_p.def_impl(lambda *args, spec: _run(product_p, spec, args, spec=spec))
grouped_p.def_impl(lambda *args, spec: _run(grouped_p, spec, args, spec=spec))


@region_p.def_impl
def _run_region(*args: Any, program: Program, reuse: tuple[int, ...]) -> Any:
    # The caller still holds the arrays, so overwriting one would only make XLA copy it first.
    program = program.undifferentiable()
    return _run(region_p, program.signature(), args, program=program, reuse=())
