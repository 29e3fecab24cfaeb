"""Moves a gather of rows into the regions whose ragged products read it, so that their kernels gather as they load.

The forward product and the weight's gradient then each read the tokens, and nothing keeps the sorted rows between them.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jax_cutlass.fusion.alternatives import inlined, with_steps
from jax_cutlass.fusion.idioms.orders import from_order
from jax_cutlass.fusion.idioms.steps import emitted, target_of
from jax_cutlass.fusion.softmax_calls import with_closed_calls, with_open_calls
from jax_cutlass.fusion.surroundings import Surroundings
from jax_cutlass.ir import views
from jax_cutlass.ir.program import Program, Step, Value, holds
from jax_cutlass.lowering.target import Target
from jax_cutlass.primitives.product import product_p
from jax_cutlass.primitives.region import region_p
from jax_cutlass.variants.gathered.primitives import BY_ROWS, gather_p
from jax_cutlass.variants.gathered.rewrite import is_read_by_kernels
from jax_cutlass.variants.ragged import groups
from jax_cutlass.variants.ragged.variant import Ragged

_CLAMPING = lax.GatherScatterMode.CLIP, lax.GatherScatterMode.PROMISE_IN_BOUNDS


class _Repeated(NamedTuple):
    """A matrix that has so many `copies` of each run of the tokens' rows, one after another."""

    tokens: Value
    copies: int = 1
    run: int = 1


def with_gathers_in_regions(program: Program, target: Callable[[], Target]) -> Program:
    """Returns the program with each such gather in all the regions that read it, if their kernels can all do it."""
    if not any(map(_ragged_operands, program.steps)):
        return program
    opened, calls = with_open_calls(program, _is_gathering_call)
    around, before, inside = Surroundings(opened), dict[Step, list[Step]](), dict[Step, list[Step]]()
    for rows in dict.fromkeys(value for step in opened.steps for value in _ragged_operands(step)):
        regions, steps = around.consumers[rows], _trail(around, rows)
        if not steps or not all(rows in _ragged_operands(region) for region in regions):
            continue
        own = target_of(steps[0], target())
        if own and all(is_read_by_kernels(inlined(region), rows, own) for region in regions):
            source = _repeated(around, steps[0].inputs[0])
            dtypes = [step.outputs[0].aval.dtype for step in steps]
            prepare = functools.partial(_prepared, source, steps[0].inputs[0].aval.shape, dtypes)
            if source.tokens.aval.size <= rows.aval.size:  # Otherwise the tokens would take more memory than the rows.
                operands = emitted(
                    prepare, [source.tokens, steps[0].inputs[1]], steps[0], before.setdefault(steps[0], [])
                )
                for region in regions:
                    inside.setdefault(region, []).append(Step(gather_p, {}, operands, [rows], steps[0].origin))
    steps = []
    for step in opened.steps:
        steps += before.get(step, ())
        steps.append(with_steps(step, inside[step]) if step in inside else step)
    return with_closed_calls(replace(opened, steps=steps).pruned(), calls) if inside else program


def _ragged_operands(region: Step) -> list[Value]:
    """Returns those of a region's inputs that are matrices, and that a ragged product multiplies."""
    if region.primitive is not region_p:
        return []
    program = region.params["program"]
    products = (x for x in program.steps if x.primitive is product_p and isinstance(x.params["spec"].variant, Ragged))
    operands = {value for step in products for value in step.inputs[:2] if value.aval.ndim == 2}
    return [outer for outer, inner in zip(region.inputs, program.inputs) if inner in operands]


def _is_gathering_call(step: Step) -> bool:
    """Returns whether the step is a function with a custom derivative that gathers, as MaxText's sort of rows is."""
    is_custom = step.name in ("custom_vjp_call", "custom_jvp_call") and not (step.origin and step.origin.effects)
    return is_custom and holds(core.jaxprs_in_params(step.params), ["gather"])


def _trail(around: Surroundings, rows: Value) -> list[Step]:
    """Returns a gather of whole rows, and the casts that lead from it to this value alone, or else no steps."""
    steps, value = list[Step](), rows
    while (step := around.makers.get(value)) in around.fused and value not in around.returned:
        assert step
        if steps and around.uses(value) > 1:
            break
        steps.insert(0, step)
        if step.primitive is gather_p:
            return steps
        if step.name == "gather":
            return steps if _takes_rows(around, step) else []
        if step.name not in ("convert_element_type", "copy"):
            break
        value = step.inputs[0]
    return []


def _takes_rows(around: Surroundings, gather: Step) -> bool:
    """Returns whether the gather takes whole rows of a matrix, and needs no value for an index that is out of range."""
    (tokens, indices), params = gather.inputs, gather.params
    if params["dimension_numbers"] != BY_ROWS or params["slice_sizes"] != (1, *tokens.aval.shape[1:]):
        return False
    if params["mode"] in _CLAMPING:
        return True
    found = from_order(indices, around.makers, around.positions)
    return found is not None and bool(found[1].min() >= 0 and found[1].max() < tokens.aval.shape[0])


def _repeated(around: Surroundings, matrix: Value) -> _Repeated:
    """Looks through `jnp.repeat` and `jnp.tile` along the rows."""
    value = matrix
    while (step := around.makers.get(value)) in around.fused and step and views.is_reshape(step):
        value = step.inputs[0]
    if step and step in around.fused and step.name == "broadcast_in_dim":
        (source,), shape, kept = step.inputs, value.aval.shape, step.params["broadcast_dimensions"]
        extents = dict(zip(kept, source.aval.shape))
        grown = [axis for axis, extent in enumerate(shape) if extent != extents.get(axis, 1)]
        if len(grown) == 1 and list(kept) == sorted(kept):
            run, rest = divmod(math.prod(shape[grown[0] + 1 :]), matrix.aval.shape[1])
            if not rest:
                return _Repeated(source, shape[grown[0]], run)
    return _Repeated(matrix)


def _prepared(
    source: _Repeated, shape: tuple[int, int], dtypes: list[Any], tokens: jax.Array, indices: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the tokens as a matrix that has passed through the dtypes, and the indices of its rows."""
    indices = groups.as_int32(indices.reshape(-1))
    if source.copies > 1:
        indices = jnp.clip(indices, 0, shape[0] - 1)
        indices = indices // (source.copies * source.run) * source.run + indices % source.run
    return functools.reduce(lax.convert_element_type, dtypes, tokens.reshape(-1, shape[1])), indices
