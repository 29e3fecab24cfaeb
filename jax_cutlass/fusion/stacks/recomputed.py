"""Has a backward scan compute the factors of its derivative again, from fewer bytes than the forward scan stacked.

JAX saves each factor as it is: for an RMSNorm, three float32 arrays that all follow from its 16-bit input. Without a
loop, XLA computes them inside their readers and never writes them. It cannot do so from one loop to the next.

An operand of a product stays stacked. The forward pass writes it anyway, and the backward pass would have to.
"""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from jax.extend import core

from jax_cutlass.fusion import scope
from jax_cutlass.fusion.stacks import scans
from jax_cutlass.fusion.stacks.cancellation import BOUNDED, SUMS, may_cancel
from jax_cutlass.fusion.stacks.cuts import cheapest_cut
from jax_cutlass.fusion.stacks.scans import Link, Scan, renamed, size_in_bytes, variables
from jax_cutlass.plan.arch import Gpu

# XLA may skip the rounding of a value in the forward pass, and the stack then holds a slightly different one. These
# steps do not magnify that difference, as an exponential of a difference or a comparison would, unless a sum cancels.
_STEADY = (*SUMS, *BOUNDED, "neg", "mul", "square", "convert_element_type", "broadcast_in_dim", "reshape", "squeeze")


def with_fewer_residuals(jaxpr: core.Jaxpr, opened: Callable[[core.JaxprEqn], Scan], gpu: Gpu) -> list[core.JaxprEqn]:
    """Returns the jaxpr's equations with each pair of scans rewritten. What is no longer needed is left as dead code.

    `opened` gives a scan whose body shows the steps of its regions and calls.
    """
    current = {id(each): each for each in jaxpr.eqns}
    readers, returned = scans.readers_of(jaxpr.eqns), set(variables(jaxpr.outvars))
    for forward in filter(scans.is_plain_scan, jaxpr.eqns):
        # A stack can be dropped only if one scan is its only reader.
        stacks = [x.outer for x in Scan.of(forward).stacked if len(readers.get(x.outer, ())) == 1]
        private = {stack for stack in stacks if stack not in returned}
        for backward in {id(readers[x][0]): readers[x][0] for x in stacks}.values():
            if _is_backward_of(backward, forward):
                pair = _rewritten(opened(current[id(forward)]), opened(current[id(backward)]), private, gpu)
                current.update(zip((id(forward), id(backward)), pair))
    return list(current.values())


def _is_backward_of(backward: core.JaxprEqn, forward: core.JaxprEqn) -> bool:
    is_alike = scans.is_plain_scan(backward) and backward.params["length"] == forward.params["length"]
    return is_alike and scope.is_transposed(backward)


def _rewritten(forward: Scan, backward: Scan, private: Collection[Any], gpu: Gpu) -> list[core.JaxprEqn]:
    """Returns the new equations of both scans, or none if too little would be saved."""
    layers = {x.outer: x.inner for x in (*forward.sliced, *forward.stacked) if isinstance(x.inner, core.Var)}
    given = [x for x in backward.sliced if x.outer in layers]
    outers = variables([x.outer for x in (*backward.constants, *backward.starts, *backward.sliced)])
    optional = [x for x in given if x.outer in private and outers.count(x.outer) == 1]
    residuals = {x.inner: layers[x.outer] for x in given}  # This maps the backward body's names to the forward body's.
    every = forward.makers()
    makers = {var: step for var, step in every.items() if _can_repeat(step) and not may_cancel(step, every, gpu)}
    factors = _factors(backward, {x.inner for x in optional}, residuals)
    kept: dict[Any, Any] = {}  # This maps the forward body's values that stay stacked to their backward names.
    roots, dropped = set[Any](), list[Link]()
    # A value whose exact bits may matter is only replaced by another shape of itself, so the plain ones come first.
    for link in sorted(given, key=lambda x: scans.unreshaped(residuals[x.inner], makers) is not residuals[x.inner]):
        root = scans.unreshaped(residuals[link.inner], makers)
        if link.inner in factors or (link in optional and root in roots):
            dropped.append(link)
        else:
            kept[residuals[link.inner]] = link.inner
            roots.add(residuals[link.inner])
    wanted = [residuals[link.inner] for link in dropped]
    cut, traffic = _cut(wanted, makers, kept)
    if (2 * sum(map(size_in_bytes, wanted)) - traffic) * forward.length < scans.MIN_BYTES:
        return []

    names = kept | {value: core.Var(value.aval) for value in cut if value not in kept}
    constants, sliced = list(backward.constants), [x for x in backward.sliced if x not in dropped]
    stacked, stacks = list(forward.stacked), {layer: stack for stack, layer in layers.items()}
    fixed = {x.inner: x.outer for x in forward.constants}
    for value in (value for value in cut if value not in kept):
        if value in fixed:
            constants.append(Link(fixed[value], names[value]))
            continue
        if value not in stacks:
            stacks[value] = forward.stack_for(value)
            stacked.append(Link(stacks[value], value))
        sliced.append(Link(stacks[value], names[value]))
    again = _repeated(forward.steps, wanted, names)
    uses = {link.inner: names[residuals[link.inner]] for link in dropped}
    steps = [*again, *(x.replace(invars=renamed(x.invars, uses)) for x in backward.steps)]
    ends, results = (
        [Link(x.outer, *renamed([x.inner], uses)) for x in links] for links in (backward.ends, backward.stacked)
    )
    backward = replace(backward, constants=constants, sliced=sliced, ends=ends, stacked=results, steps=steps)
    return [replace(forward, stacked=stacked).joined(), backward.joined()]


def _can_repeat(step: core.JaxprEqn) -> bool:
    """Returns whether the step belongs to a fused function, and costs next to nothing inside its readers."""
    is_steady = step.primitive.name in _STEADY or (step.primitive.name == "integer_pow" and 0 < step.params["y"] < 4)
    if not (is_steady and scope.choice_of(step)):
        return False
    if not all(map(scans.is_plain_array, (*step.invars, *step.outvars))) or not scans.is_float(step.outvars[0]):
        return False
    if step.primitive.name == "convert_element_type":  # XLA may skip a rounding that is not stored.
        return scans.is_widening(step)
    return step.params.get("dimensions") is None


def _factors(backward: Scan, candidates: Collection[Any], residuals: Collection[Any]) -> set[Any]:
    """Returns the candidates that only ever scale a cotangent, so that nothing can compare two copies of them."""
    cotangents = {x.inner for x in (*backward.starts, *backward.sliced) if x.inner not in residuals}
    found = set(candidates).difference(variables([x.inner for x in (*backward.ends, *backward.stacked)]))
    for step in backward.steps:
        operands = variables(step.invars)
        is_linear = not cotangents.isdisjoint(operands)
        cotangents.update(step.outvars if is_linear else ())
        if not (is_linear and step.primitive.name == "mul"):
            found.difference_update(operands)
    return found


def _cut(wanted: Sequence[Any], makers: Mapping[Any, core.JaxprEqn], kept: Collection[Any]) -> tuple[list[Any], int]:
    """Returns the values from which the wanted ones are to be computed, and the bytes that a step moves for those."""
    costs: dict[Hashable, int] = {}
    sources: dict[Hashable, Sequence[Hashable]] = {}
    pending = list(wanted)
    for value in pending:
        if value not in costs:
            # A new stack is written and read, and one that is there anyway is only read.
            costs[value] = size_in_bytes(value) * (1 if value in kept else 2)
            if value in makers and value not in kept:
                sources[value] = variables(makers[value].invars)
                pending += sources[value]
    cut = cheapest_cut(wanted, sources, costs)
    return cut, sum(costs[value] for value in cut)


def _repeated(steps: Sequence[core.JaxprEqn], wanted: Sequence[Any], names: dict[Any, Any]) -> list[core.JaxprEqn]:
    """Returns copies of the steps that lead from the values in `names` to the wanted ones, and adds their names."""
    needed, chosen = set(wanted).difference(names), list[core.JaxprEqn]()
    for step in reversed(steps):
        if not needed.isdisjoint(step.outvars):
            chosen.append(step)
            needed.update(x for x in variables(step.invars) if x not in names)
    names.update({var: core.Var(var.aval) for step in chosen for var in step.outvars})
    copies = (step.replace(renamed(step.invars, names), renamed(step.outvars, names)) for step in reversed(chosen))
    # With this mark, an epilogue runs the steps as it does those of a provisional region's derivative.
    return [scope.marked(step, scope.PROVISIONAL) for step in copies]
