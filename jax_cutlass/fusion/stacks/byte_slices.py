"""Takes the layers of a stacked 4-bit weight as slices of its bytes.

XLA passes a slice to a kernel in place unless its items are narrower than a byte, and then copies it first. A change
of type between such items and bytes moves nothing, so the slice is taken between two of those. That is only for layers
that kernels alone read: XLA fuses a plain slice into its own products, and aborts on some that have the change.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jax_cutlass.fusion.decisions import PRIMITIVES, Site, plan
from jax_cutlass.fusion.stacks.splicing import is_stack_of, is_whole, traced
from jax_cutlass.lowering.target import Target

_DTYPES = frozenset(map(jnp.dtype, (jnp.int4, jnp.uint4, jnp.float4_e2m1fn)))
_EXTENTS = {"slice": "limit_indices", "dynamic_slice": "slice_sizes"}


def applies(equation: core.JaxprEqn) -> bool:
    """Returns whether the equation may take a layer from a stack of 4-bit items."""
    return equation.primitive.name in ("scan", *_EXTENTS) and any(map(_is_packed, equation.invars))


def replacement(equation: core.JaxprEqn, jaxpr: core.Jaxpr, target: Target) -> Iterator[core.JaxprEqn]:
    return _scan(equation, target) if equation.primitive.name == "scan" else _slice(equation, jaxpr, target)


def _feeds_kernels(var: Any, jaxpr: core.Jaxpr, target: Target) -> bool:
    """Returns whether everything that reads the variable, in any shape, is a product that runs on a kernel."""

    def is_kernel(reader: core.JaxprEqn, place: int) -> bool:
        if reader.primitive.name in ("squeeze", "reshape"):
            return _feeds_kernels(reader.outvars[0], jaxpr, target)
        if reader.primitive.name in ("jit", "remat2"):
            return _feeds_kernels(reader.params["jaxpr"].invars[place], reader.params["jaxpr"], target)
        return reader.primitive in PRIMITIVES and not any(each.fallback for each in plan(Site.at(reader), target)[1])

    readers = ((each, place) for each in jaxpr.eqns for place, atom in enumerate(each.invars) if atom is var)
    return all(atom is not var for atom in jaxpr.outvars) and all(is_kernel(*each) for each in readers)


def _is_packed(atom: Any) -> bool:
    """Returns whether the atom is a 4-bit array whose rows are whole bytes."""
    aval = atom.aval
    is_narrow = getattr(aval, "dtype", None) in _DTYPES and is_whole(atom)
    return is_narrow and aval.ndim >= 2 and aval.size > 0 and aval.shape[-1] % 2 == 0


def _slice(equation: Any, jaxpr: core.Jaxpr, target: Target) -> Iterator[core.JaxprEqn]:
    (stack, *starts), (layers,), name = equation.invars, equation.outvars, _EXTENTS[equation.primitive.name]
    is_stored = stack in jaxpr.invars or stack in jaxpr.constvars  # Of any other, XLA computes only the slice.
    is_contiguous = _is_packed(layers) and layers.aval.shape[1:] == stack.aval.shape[1:]
    if not (is_stored and is_contiguous and _feeds_kernels(layers, jaxpr, target)):
        yield equation
        return
    source, result, (*outer, last) = _bytes_of(stack), _bytes_of(layers), equation.params[name]
    yield from _packing(stack, source, equation)
    yield equation.replace([source, *starts], [result], params=equation.params | {name: (*outer, last // 2)})
    yield from _unpacking(result, layers, equation)


def _scan(equation: core.JaxprEqn, target: Target) -> Iterator[core.JaxprEqn]:
    body = equation.params["jaxpr"]
    operands, inputs, prologue = list(equation.invars), list(body.invars), []
    for index, (stack, layer) in enumerate(zip(equation.invars, body.invars, strict=True)):
        if (
            _is_packed(stack)
            and _is_packed(layer)
            and is_stack_of(stack, layer)
            and _feeds_kernels(layer, body, target)
        ):
            operands[index], inputs[index] = _bytes_of(stack), _bytes_of(layer)
            yield from _packing(stack, operands[index], equation)
            prologue += _unpacking(inputs[index], layer, equation)
    body = body.replace(invars=inputs, eqns=[*prologue, *body.eqns])
    yield equation.replace(operands, params=equation.params | {"jaxpr": body})


def _bytes_of(atom: Any) -> core.Var:
    *outer, last = atom.aval.shape
    return core.Var(atom.aval.update(shape=(*outer, last // 2), dtype=jnp.dtype(jnp.uint8)))


def _packing(items: Any, result: Any, like: core.JaxprEqn) -> list[core.JaxprEqn]:
    def pack(array: jax.Array) -> jax.Array:
        # Without the barrier, XLA would fold a constant's bytes into a second constant.
        return lax.bitcast_convert_type(lax.optimization_barrier(array).reshape(*result.aval.shape, 2), jnp.uint8)

    return traced(pack, [items], [result], like)


def _unpacking(source: Any, items: Any, like: core.JaxprEqn) -> list[core.JaxprEqn]:
    aval = items.aval
    return traced(lambda x: lax.bitcast_convert_type(x, aval.dtype).reshape(aval.shape), [source], [items], like)
