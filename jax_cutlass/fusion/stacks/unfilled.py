"""Runs a scan of kernels as a loop whose stacks start unfilled, and whose steps read their results back from those.

JAX fills each stack with zeros before the loop overwrites all of it. The primitive here takes the place of such a scan
once the program's regions are final, and becomes a `while` only as it is lowered.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import mlir

from jax_cutlass.fusion.decisions import OPERATIONS, plan
from jax_cutlass.fusion.stacks import read_back, scans
from jax_cutlass.fusion.stacks.scans import Scan
from jax_cutlass.fusion.stacks.splicing import traced
from jax_cutlass.ir import closures, scopes
from jax_cutlass.ir.program import equations
from jax_cutlass.lowering.dispatch import Unsupported
from jax_cutlass.lowering.target import Target

# It has a scan's parameters and name, so that each search of the whole program takes it for the scan that it is.
unfilled_scan_p = core.Primitive("scan")
unfilled_scan_p.multiple_results = True
unfilled_scan_p.def_effectful_abstract_eval(
    lambda *avals, read_back, **params: lax.scan_p.abstract_eval(*avals, **params)
)

_INDEX = jax.core.ShapedArray((), jnp.int32)


def applies(equation: core.JaxprEqn) -> bool:
    """Returns whether the equation is a scan that holds operations of the library, and has a large stack of results."""
    if not scans.is_plain_scan(equation) or equation.params["unroll"] != 1 or equation.params["length"] >= 2**31:
        return False
    stacks = [link.outer for link in Scan.of(equation).stacked]
    if not all(map(_has_plain_bytes, stacks)) or all(scans.size_in_bytes(x) < scans.MIN_BYTES for x in stacks):
        return False
    return any(each.primitive in OPERATIONS for each in equations([equation.params["jaxpr"]]))


def _has_plain_bytes(stack: Any) -> bool:
    """Returns whether the elements are booleans, or numbers that fill whole bytes."""
    dtype = stack.aval.dtype
    return dtype == jnp.bool_ or (jnp.issubdtype(dtype, jnp.number) and jax.dtypes.itemsize_bits(dtype) >= 8)


def replacement(equation: core.JaxprEqn, _: core.Jaxpr, target: Target) -> list[core.JaxprEqn]:
    chosen: tuple[int, ...] = ()
    with contextlib.suppress(Unsupported, ValueError):  # The faulty equation raises it again, with a traceback.
        chosen = read_back.chosen(Scan.of(equation), functools.cache(lambda site: plan(site, target)[0]))
    return [equation.replace(primitive=unfilled_scan_p, params=equation.params | {"read_back": chosen})]


def _lower(context: mlir.LoweringRuleContext, *operands: Any, read_back: Sequence[int], **params: Any) -> Any:
    with scopes.as_traced([*context.avals_in, *(context.avals_out or ())]):
        # An exported program must hold only calls that every later XLA has, and may be run on a mesh.
        if context.module_context.lowering_parameters.for_export:
            return mlir.lower_fun(functools.partial(lax.scan_p.bind, **params))(context, *operands)
        inputs, outputs = (list(map(core.Var, avals)) for avals in (context.avals_in, context.avals_out or ()))
        equation = core.new_jaxpr_eqn(inputs, outputs, lax.scan_p, params, core.no_effects)
        return mlir.lower_fun(functools.partial(_run, Scan.of(equation), read_back))(context, *operands)


def _run(scan: Scan, read_back: Sequence[int], *operands: jax.Array) -> Sequence[jax.Array]:
    """Runs the scan as a `while`. That has one counter, from which XLA works out the slices of its kernels."""
    first, last = len(scan.constants), len(scan.constants) + len(scan.starts)
    fixed, stacks = [*operands[:first], *operands[last:]], [_allocated(link.outer.aval) for link in scan.stacked]
    body = _body(scan, read_back)
    goes_on = closures.make_jaxpr(lambda count, *_: [count < scan.length], [x.aval for x in body.invars[len(fixed) :]])
    state = jnp.int32(0), *operands[first:last], *stacks
    return lax.while_p.bind(  # type: ignore[no-any-return]
        *fixed, *state, cond_jaxpr=goes_on, cond_nconsts=0, body_jaxpr=body, body_nconsts=len(fixed)
    )[1:]


def _allocated(aval: Any) -> jax.Array:
    with jax.sharding.use_abstract_mesh(aval.sharding.mesh):
        return lax.empty(aval.shape, aval.dtype)


def _body(scan: Scan, read_back: Sequence[int]) -> core.Jaxpr:
    """Returns the body of the `while`. It takes the constants, the operands' stacks, and then the loop's state."""
    steps = list[core.JaxprEqn]()

    def emit(function: Any, inputs: Sequence[Any], *outputs: Any) -> None:
        def on_own_mesh(*arrays: jax.Array) -> Any:
            """An array that was made before a mesh was set has none in its type, and JAX would refuse to slice it."""
            with jax.sharding.use_abstract_mesh(inputs[0].aval.sharding.mesh):
                return function(*arrays)

        steps.extend(traced(on_own_mesh, inputs, outputs, scan.equation))

    count, following = core.Var(_INDEX), core.Var(_INDEX)
    index = core.Var(_INDEX) if scan.equation.params["reverse"] else count
    if index is not count:
        emit(lambda count: [scan.length - 1 - count], [count], index)
    sources = [core.Var(link.outer.aval) for link in scan.sliced]
    for source, link in zip(sources, scan.sliced):
        emit(lambda *args: [_layer(*args)], [source, index], link.inner)

    before, after = ([core.Var(link.outer.aval) for link in scan.stacked] for _ in range(2))
    positions = dict(zip(scan.sources(read_back), read_back))
    for step in scan.steps:
        written = {var: core.Var(var.aval) for var in step.outvars if var in positions}
        steps.append(step.replace(outvars=scans.renamed(step.outvars, written)))
        for var, new in written.items():
            emit(_stored_and_read, [before[positions[var]], new, index], after[positions[var]], var)
    for place, link in enumerate(scan.stacked):
        if place not in read_back:
            emit(lambda *args: [_stored(*args)], [before[place], link.inner, index], after[place])
    emit(lambda count: [count + 1], [count], following)
    inputs = [*(x.inner for x in scan.constants), *sources, count, *(x.inner for x in scan.starts), *before]
    outputs = [following, *(x.inner for x in scan.ends), *after]
    return scan.equation.params["jaxpr"].replace(invars=inputs, outvars=outputs, eqns=steps)  # type: ignore[no-any-return]


def _layer(stack: jax.Array, index: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(stack, index, keepdims=False, allow_negative_indices=False)


def _stored(stack: jax.Array, layer: jax.Array, index: jax.Array) -> jax.Array:
    return lax.dynamic_update_index_in_dim(
        stack, layer.reshape(stack.shape[1:]), index, 0, allow_negative_indices=False
    )


def _stored_and_read(stack: jax.Array, layer: jax.Array, index: jax.Array) -> list[jax.Array]:
    """Returns the updated stack, and the layer as read from it.

    The barrier keeps XLA from handing the readers the original. It must not come between the update and the end of the
    step, or XLA no longer lets a kernel write in place.
    """
    stack = _stored(stack, layer, index)
    return [stack, _layer(lax.optimization_barrier(stack), index).reshape(layer.shape)]


mlir.register_lowering(unfilled_scan_p, _lower)
