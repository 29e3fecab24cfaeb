"""Opens the loops over layers and the checkpoints that would cut a chain apart."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from jax_cutlass.chains.primitive import chain_p
from jax_cutlass.chains.stages import Chain
from jax_cutlass.chains.weights import may_be_thin
from jax_cutlass.fusion.buffers import WRITES
from jax_cutlass.fusion.chaining.constants import Constants
from jax_cutlass.fusion.chaining.copies import needs_copies
from jax_cutlass.fusion.chaining.expansions import sliced, squeezed
from jax_cutlass.fusion.chaining.facts import SMALL, stays_resident
from jax_cutlass.fusion.chaining.rewrite import with_chains
from jax_cutlass.fusion.decisions import step_of
from jax_cutlass.fusion.rewriter import Flattener, Rewriter
from jax_cutlass.fusion.stacks.splicing import is_stack_of, is_whole
from jax_cutlass.ir.program import Program, Step, Value, enclose, equations
from jax_cutlass.lowering.target import Target
from jax_cutlass.primitives.product import Choice

_MAX_STEPS = 4096  # An unrolled loop has at most so many stages and equations for XLA.
Transform = Callable[[Program, Callable[[Program], Program]], Program]


class ChainingRewriter(Rewriter):
    """Gives `transform` each program together with the function that forms its chains.

    A loop whose steps chain their own layers of stacked weights is unrolled. Its layers are then launches of one call,
    which read them at fixed offsets. Left as a loop, XLA would record each step's launches anew.
    """

    def __init__(self, transform: Transform, target: Callable[[], Target]) -> None:
        super().__init__(lambda program: transform(program, functools.partial(with_chains, target=target)))
        self._target, self._plain = target, Rewriter(lambda program: transform(program, lambda same: same))

    def inlines(self, equation: core.JaxprEqn) -> bool:
        is_idle = equation.primitive.name == "remat2" and not (equation.params["differentiated"] or equation.effects)
        if is_idle and any(map(may_be_thin, _products(equation.params["jaxpr"]))):
            return self._target().allows_rewrites
        return super().inlines(equation)

    def opened(
        self, step: Step, choice: Choice | None, flatten: Flattener, steps: list[Step]
    ) -> Sequence[Value] | None:
        scan: Any = step.origin
        if step.name != "scan" or not any(x.primitive is chain_p for x in equations([step.params["jaxpr"].jaxpr])):
            return None
        body = step.params["jaxpr"].jaxpr
        layers = {x for stack, x in zip(scan.invars, body.invars) if is_stack_of(stack, x)}
        makers = {var: equation for equation in body.eqns for var in equation.outvars}
        chains = [equation for equation in body.eqns if equation.primitive is chain_p]
        if any(_source(x, makers) in layers for equation in chains for x in _held_in_place(equation)):
            sources = [_source(x, makers) for x in body.outvars]
            pairs = _pairs(scan, body, [x if x in layers else None for x in sources])
            if _may_unroll(scan, body, chains, pairs) and self._stays_in_place(step, pairs, flatten, steps):
                return _unrolled(step, pairs, flatten, steps)
        elif sum(x.primitive is chain_p for x in equations([body])) == len(chains) or not any(map(_is_large, layers)):
            return None
        # XLA would copy each layer for a chain, where it passes it to the other kernels in place.
        step.params = {**step.params, "jaxpr": self._plain.rewrite(scan.params["jaxpr"], choice)}
        return None

    def _stays_in_place(self, step: Step, pairs: dict[int, int], flatten: Flattener, steps: list[Step]) -> bool:
        """Returns whether unrolling a scan copies no large array, as its first two steps show when they are chained."""
        constants, made = Constants(), set[Value]()
        for earlier in steps:
            constants.add(earlier)
            if not earlier.inputs or earlier.inputs[0] in made or not stays_resident(earlier):
                made.update(earlier.outputs)
        if any(value.aval.size > SMALL for value in made.intersection(step.inputs)):
            return False
        operands, start = [Value(value.aval, constants.of(value)) for value in step.inputs], len(steps)
        results, layers = _steps_of(step.reading(operands), 2, pairs, flatten, steps)
        others = [x for layer in layers.values() for place, x in layer.items() if place not in pairs]
        trial, steps[start:] = enclose(steps[start:], [*results.values(), *others]), []
        return not needs_copies(self._transform(trial), operands[_first_stack(step.origin) :])


def _products(jaxpr: Any) -> Iterator[Step]:
    for equation in equations([getattr(jaxpr, "jaxpr", jaxpr)]):
        yield from equation.params["program"].steps if "program" in equation.params else [step_of(equation)]


def _is_large(var: Any) -> bool:
    return not isinstance(size := getattr(var.aval, "size", 0), int) or size >= 2**16


def _held_in_place(equation: core.JaxprEqn) -> list[Any]:
    """Returns the operands of a chain that are its weights, or that it updates."""
    chain: Chain = equation.params["chain"]
    held = {*chain.updated, *(chain.places[member.product.weight.values].array for member in chain.members)}
    return [atom for value, atom in zip(chain.program.inputs, equation.invars) if value in held]


def _source(atom: Any, makers: dict[Any, core.JaxprEqn]) -> Any:
    """Returns the variable of which the atom is an update, or the atom's own. A literal has none."""
    while not isinstance(atom, core.Literal) and (maker := makers.get(atom)):
        if maker.primitive is chain_p:
            program, places = maker.params["chain"].program, maker.params["chain"].places
            array = places[program.outputs[maker.outvars.index(atom)]].array
            if array not in program.inputs:
                break
            atom = maker.invars[program.inputs.index(array)]
        elif maker.primitive.name in (*WRITES, "reshape", "sharding_constraint"):
            atom = maker.invars[0]
        else:
            break
    return None if isinstance(atom, core.Literal) else atom


def _pairs(scan: Any, body: core.Jaxpr, sources: Sequence[Any]) -> dict[int, int]:
    """Maps each stacked result that is an update of a stacked operand to that operand, which it can overwrite."""
    found: dict[int, int] = {}
    for place, (stack, layer, source) in enumerate(zip(scan.outvars, body.outvars, sources)):
        operand = body.invars.index(source) if source is not None and is_stack_of(stack, layer) else None
        if operand is not None and operand not in found.values() and scan.invars[operand].aval == stack.aval:
            found[place] = operand
    return found


def _may_unroll(scan: Any, body: Any, chains: Sequence[core.JaxprEqn], pairs: dict[int, int]) -> bool:
    length, is_plain = scan.params["length"], not scan.effects and all(map(is_whole, (*scan.invars, *scan.outvars)))
    if not (is_plain and isinstance(length, int) and length > 0) or scan.params["jaxpr"].consts:
        return False
    results: list[Any] = body.outvars
    stacked = (x for place, x in enumerate(results) if is_stack_of(scan.outvars[place], x) and place not in pairs)
    count = len(body.eqns) + sum(len(equation.params["chain"].stages) for equation in chains)
    return length * count <= _MAX_STEPS and all(x.aval.size <= SMALL for x in stacked)


def _unrolled(step: Step, pairs: dict[int, int], flatten: Flattener, steps: list[Step]) -> list[Value]:
    """Appends every step of a scan. Returns its results."""
    results, layers = _steps_of(step, step.params["length"], pairs, flatten, steps)
    for place, result in enumerate(step.outputs):
        if place not in results:
            parts = [layers[index][place] for index in sorted(layers)]
            steps.append(Step(lax.concatenate_p, {"dimension": 0}, parts, [result], step.origin))
    return [results.get(place, result) for place, result in enumerate(step.outputs)]


def _first_stack(scan: Any) -> int:
    return sum(not is_stack_of(*pair) for pair in zip(scan.invars, scan.params["jaxpr"].jaxpr.invars))


def _steps_of(
    step: Step, count: int, pairs: dict[int, int], flatten: Flattener, steps: list[Step]
) -> tuple[dict[int, Value], dict[int, dict[int, Value]]]:
    """Appends the first steps of a scan. Returns its carries and paired stacks, and each step's layers, by place."""
    scan: Any = step.origin
    body, length, first_stack = scan.params["jaxpr"].jaxpr, scan.params["length"], _first_stack(scan)
    carries = sum(not is_stack_of(*pair) for pair in zip(scan.outvars, body.outvars))
    operands, layers = list(step.inputs), dict[int, dict[int, Value]]()
    for index in range(length)[:: -1 if scan.params["reverse"] else 1][:count]:
        parts = [_layer(stack, index, scan, steps) for stack in operands[first_stack:]]
        results = flatten(body, [*operands[:first_stack], *parts])
        operands[first_stack - carries : first_stack] = results[:carries]
        layers[index] = {place: _with_axis(results[place], scan, steps) for place in range(carries, len(results))}
        for place, operand in pairs.items():
            operands[operand] = _put_back(operands[operand], layers[index][place], index, scan, steps)
    carried = dict(enumerate(operands[first_stack - carries : first_stack]))
    return carried | {place: operands[operand] for place, operand in pairs.items()}, layers


def _layer(stack: Value, index: int, scan: core.JaxprEqn, steps: list[Step]) -> Value:
    shape = stack.aval.shape[1:]
    part = sliced(stack, (index, *[0] * len(shape)), (1, *shape), scan, steps)
    return squeezed(
        part, 0, stack.aval.update(shape=shape, sharding=stack.aval.sharding.update(spec=jax.P())), scan, steps
    )


def _with_axis(layer: Value, scan: core.JaxprEqn, steps: list[Step]) -> Value:
    shape = (1, *layer.aval.shape)
    params = {"shape": shape, "broadcast_dimensions": tuple(range(1, len(shape))), "sharding": None}
    aval = layer.aval.update(shape=shape, sharding=layer.aval.sharding.update(spec=jax.P()))
    steps.append(Step(lax.broadcast_in_dim_p, params, [layer], [Value(aval)], scan))
    return steps[-1].outputs[0]


def _put_back(stack: Value, layer: Value, index: int, scan: core.JaxprEqn, steps: list[Step]) -> Value:
    starts = (Value(jax.core.ShapedArray((), np.int32), np.int32(x)) for x in (index, *[0] * (stack.aval.ndim - 1)))
    steps.append(Step(lax.dynamic_update_slice_p, {}, [stack, layer, *starts], [Value(stack.aval)], scan))
    return steps[-1].outputs[0]
