"""Runs the primitives of products and regions outside `jit`, by compiling each distinct call once."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jax_cutlass.attention.primitives import ATTENTION
from jax_cutlass.epilogue import operations
from jax_cutlass.fusion.decisions import Site, plan
from jax_cutlass.fusion.interpreters import EXPANSIONS
from jax_cutlass.ir import scopes
from jax_cutlass.ir.program import Program, Step, Value
from jax_cutlass.lowering.target import Destination, find_target
from jax_cutlass.plan import tuning_file
from jax_cutlass.primitives.product import product_p
from jax_cutlass.primitives.region import region_p
from jax_cutlass.runtime import jax_internals
from jax_cutlass.variants.grouped.primitive import grouped_p

_MAX_SCALARS = 6  # Each one counts towards the arrays that a kernel can read.
# A kernel has a short form of GELU and of its derivative, which it recognises by these constants.
_GELU_CUBIC = 0.044715
_GELU_CONSTANTS = (_GELU_CUBIC, (2 / np.pi) ** 0.5, 0.5, 2, 3)


@dataclass(frozen=True)
class _EagerCall:
    """A cache key for an eager call. It compares by what it computes, so a function traced anew is compiled once."""

    primitive: core.Primitive
    signature: Hashable
    params: dict[str, Any] = field(compare=False)


# JAX would keep every trace of a single jitted function, so each call has its own, which this cache can drop.
@functools.lru_cache(maxsize=1024)
def _compiled(call: _EagerCall) -> Callable[..., Any]:
    def gemm(*args: Any) -> Any:
        # When `debug_nans` has found a NaN, it calls the function on the arrays themselves, to see which step makes it.
        run = call.primitive.bind if isinstance(args[0], jax.core.Tracer) else EXPANSIONS[call.primitive]
        return run(*args, **call.params)

    return jax.jit(gemm)


def _run(primitive: core.Primitive, signature: Hashable, args: Sequence[Any], **params: Any) -> Any:
    with jax.disable_jit(False):  # A kernel can only run in compiled code.
        return _compiled(_EagerCall(primitive, signature, params))(*args)


product_p.def_impl(lambda *args, spec: _run(product_p, spec, args, spec=spec))
grouped_p.def_impl(lambda *args, spec: _run(grouped_p, spec, args, spec=spec))


def _run_attention(primitive: core.Primitive, *args: Any, work: Hashable) -> Any:
    return _run(primitive, work, args, work=work)


for _primitive in ATTENTION:
    _primitive.def_impl(functools.partial(_run_attention, _primitive))


@region_p.def_impl
def _run_region(*args: Any, program: Program, reuse: tuple[int, ...]) -> Any:
    program = program.undifferentiable()
    general, scalars = _with_scalar_inputs(program)
    signature = general.signature()
    if scalars and _is_tuned(_EagerCall(region_p, signature, {"program": program, "reuse": ()})):
        general, scalars, signature = program, [], program.signature()
    with jax.transfer_guard_host_to_device("allow") if scalars else contextlib.nullcontext():
        # The caller still holds the arrays, so overwriting one would only make XLA copy it first.
        return _run(region_p, signature, [*args, *scalars], program=general, reuse=())


def is_checking_values() -> bool:
    """Returns whether JAX looks for NaNs or infinities after each operation, even one that is masked later."""
    return (jax.debug_nans.value or jax.debug_infs.value) and jax_internals.is_eager()


def _with_scalar_inputs(program: Program) -> tuple[Program, list[np.ndarray]]:
    """Returns the program with its epilogues' numbers as further inputs, and their values.

    Another number then compiles nothing, as in JAX's own eager operations.
    """
    operands = [value for step in program.steps if step.primitive is product_p for value in step.inputs]
    steps = set(filter(operations.is_elementwise, program.steps)).difference(program.returning(operands).steps)
    numbers = [x for step in program.steps if step in steps for x in step.inputs if _is_number(x)]
    kept = _GELU_CONSTANTS if any(_is_near(x, [_GELU_CUBIC]) for x in numbers) else ()
    chosen = list({x.key(): x for x in numbers if not _is_near(x, kept)}.items())[:_MAX_SCALARS]
    inputs = {key: Value(value.aval) for key, value in chosen}

    def generalized(step: Step) -> Step:
        return replace(step, inputs=[inputs.get(x.key(), x) for x in step.inputs]) if step in steps else step

    general = Program([*program.inputs, *inputs.values()], list(map(generalized, program.steps)), program.outputs)
    return general, [np.asarray(value.constant, value.aval.dtype) for _, value in chosen]


def _is_number(value: Value) -> bool:
    """Returns whether the value is a constant scalar other than 0 and 1, which `jit` would pass on unchanged."""
    is_narrowed = scopes.is_wide(value.aval) and not jax.enable_x64.value
    return value.constant is not None and not (value.aval.ndim or is_narrowed) and value.constant not in (0, 1)


def _is_near(value: Value, numbers: Sequence[float]) -> bool:
    """Returns whether the constant is one of the numbers, to the precision of bfloat16."""
    return any(abs(complex(value.constant) - number) < number / 128 for number in numbers)


def _is_tuned(call: _EagerCall) -> bool:
    """Returns whether a region has a tuning entry, which would not apply to it with further inputs."""
    try:
        entries = frozenset(key for path in tuning_file.in_use() for key in tuning_file.read(path))
    except tuning_file.TuningFileError:  # Lowering reports a damaged file, and only if it plans a kernel.
        return False
    return bool(entries) and _has_entry(call, entries)


@functools.lru_cache(maxsize=1024)
def _has_entry(call: _EagerCall, entries: frozenset[tuple[str, str]]) -> bool:
    """Plans the region, and returns whether a kernel has used one of the tuning entries, which only key the cache."""
    program = call.params["program"]
    inputs, outputs = ([value.aval for value in values] for values in (program.inputs, program.outputs))
    _, decisions = plan(Site.of(region_p, inputs, outputs, call.params), find_target(Destination().or_default()))
    return any(step.params["call"].kernel.tuned for each in decisions if (step := each.call or each.declined))
