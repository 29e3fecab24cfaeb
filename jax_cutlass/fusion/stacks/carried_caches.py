"""Updates a stacked cache in place, where a scan takes it apart, writes to each layer, and stacks it again.

As written, XLA fills a second stack with zeros, copies every layer into that, and gives attention a third copy. With
the stack among the values that the loop carries, only the new places are written, and a kernel reads its slice.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jax_cutlass.attention.primitives import forward_p
from jax_cutlass.fusion.stacks.splicing import is_stack_of, is_whole, traced


def applies(equation: core.JaxprEqn) -> bool:
    """Returns whether the equation is a scan whose steps attend, and which has such a cache."""
    if equation.primitive.name != "scan" or equation.effects or not equation.params["length"]:
        return False
    attends = any(each.primitive is forward_p for each in equation.params["jaxpr"].eqns)
    return attends and all(map(is_whole, (*equation.invars, *equation.outvars))) and bool(_updates(equation))


def _updates(scan: Any) -> list[core.JaxprEqn]:
    """Returns each update of a layer that nothing else reads, and whose result is stacked once."""
    body = scan.params["jaxpr"]
    reads = Counter(map(id, (*(atom for each in body.eqns for atom in each.invars), *body.outvars)))
    results = Counter(map(id, body.outvars))
    taken = {id(x): stack for stack, x in zip(scan.invars, body.invars) if is_stack_of(stack, x) and reads[id(x)] == 1}
    stacked = {id(x) for stack, x in zip(scan.outvars, body.outvars) if is_stack_of(stack, x) and results[id(x)] == 1}
    updates = (each for each in body.eqns if each.primitive is lax.dynamic_update_slice_p and len(each.invars) > 2)
    found = (each for each in updates if id(each.invars[0]) in taken and id(each.outvars[0]) in stacked)
    with scan.ctx.manager:
        context = jax.sharding.get_abstract_mesh()

    def is_on_one_mesh(update: Any) -> bool:
        """A stack that was made before a mesh was set has none in its type, and JAX would refuse to update it."""
        meshes = {atom.aval.sharding.mesh for atom in (taken[id(update.invars[0])], *update.invars[:2])}
        return len(meshes if context.empty else meshes | {context}) == 1

    return list(filter(is_on_one_mesh, found))


def replacement(scan: core.JaxprEqn, *_: Any) -> Iterator[core.JaxprEqn]:
    body, length, reverse = (scan.params[name] for name in ("jaxpr", "length", "reverse"))
    updates = _updates(scan)
    sources = [body.invars.index(each.invars[0]) for each in updates]
    targets = [[*map(id, body.outvars)].index(id(each.outvars[0])) for each in updates]
    on_stacks = _on_stacks(scan, updates, sources, targets)
    first_stack = sum(not is_stack_of(*pair) for pair in zip(scan.invars, body.invars))
    carries = sum(not is_stack_of(*pair) for pair in zip(scan.outvars, body.outvars))

    def run(*operands: jax.Array) -> list[jax.Array]:
        def step(carry: Any, layers: dict[int, jax.Array]) -> Any:
            index, carried, caches = carry
            given = layers | dict(zip(sources, caches))
            fixed = operands[: first_stack - carries]
            results = jax.core.eval_jaxpr(on_stacks, (), *fixed, *carried, *(given[x] for x in sorted(given)), index)
            carry = index + (-1 if reverse else 1), tuple(results[:carries]), [results[x] for x in targets]
            return carry, {place: x for place, x in enumerate(results[carries:], carries) if place not in targets}

        stacks = dict(enumerate(operands[first_stack:], first_stack))
        index = jnp.int32(length - 1 if reverse else 0)
        first = index, operands[first_stack - carries : first_stack], [stacks.pop(x) for x in sources]
        (_, carried, caches), stacked = lax.scan(step, first, stacks, length, reverse, scan.params["unroll"])
        stacked |= dict(zip(targets, caches))
        # JAX hands back the operand for a value that is carried unchanged, and each result needs an equation.
        return [lax.copy_p.bind(x) for x in (*carried, *(stacked[x] for x in sorted(stacked)))]

    yield from traced(run, scan.invars, scan.outvars, scan)


def _on_stacks(scan: core.JaxprEqn, updates: list[Any], sources: list[int], targets: list[int]) -> core.Jaxpr:
    """Returns the body with whole stacks in place of the caches' layers, and the step's index as its last input."""

    def write(stack: jax.Array, index: jax.Array, update: jax.Array, *starts: jax.Array) -> tuple[jax.Array, jax.Array]:
        dtype = (
            starts[0].dtype if starts[0].dtype.itemsize >= 4 else jnp.int32
        )  # A narrower one may not hold the index.
        stack = lax.dynamic_update_slice_p.bind(stack, update[None], *(x.astype(dtype) for x in (index, *starts)))
        return stack, lax.dynamic_index_in_dim(stack, index, keepdims=False, allow_negative_indices=False)

    body, index = scan.params["jaxpr"], core.Var(jax.core.ShapedArray((), jnp.int32))
    inputs, outputs, replaced = list(body.invars), list(body.outvars), {}
    for update, source, target in zip(updates, sources, targets):
        inputs[source], outputs[target] = (core.Var(scan.invars[source].aval) for _ in range(2))
        operands = [inputs[source], index, *update.invars[1:]]
        replaced[id(update)] = traced(write, operands, [outputs[target], *update.outvars], update)
    steps = [new for old in body.eqns for new in replaced.get(id(old), [old])]
    return body.replace(invars=[*inputs, index], outvars=outputs, eqns=steps)  # type: ignore[no-any-return]
