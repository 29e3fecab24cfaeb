"""Runs attention under Auto mesh axes, by a custom call that XLA's partitioner hands back with its shardings.

As for products, the call names its work by a digest, so JAX's persistent cache hits.
"""

import functools
import hashlib
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend import core
from jax.interpreters import mlir
from jax.sharding import AbstractMesh

from jax_cutlass.attention.passes import HEADS, Pass
from jax_cutlass.attention.placing import Division, OnDevice
from jax_cutlass.ir import scopes
from jax_cutlass.lowering.meshes.partitioner import custom_call, package_digest, rule_along_labels
from jax_cutlass.lowering.meshes.shards import axes_of
from jax_cutlass.plan.layout import Labels
from jax_cutlass.runtime import environment, jax_internals, toolchain

TARGET = "jax_cutlass_partitioned_attention"

partitioned_p = core.Primitive(TARGET)
partitioned_p.multiple_results = True
partitioned_p.def_abstract_eval(lambda *avals, work, **_: work.result_types(*avals))


@dataclass(eq=False)
class _Call:
    """What the partitioner's callback needs in order to lower one pass on its shards."""

    work: Pass
    mesh: AbstractMesh
    on_device: OnDevice
    inputs: Sequence[Any]
    platforms: Sequence[str]
    backend: Any


# Each lowered program keeps its own entries alive.
_CALLS: weakref.WeakValueDictionary[bytes, _Call] = weakref.WeakValueDictionary()


def on_auto_axes(
    work: Pass, mesh: AbstractMesh, on_device: OnDevice, inputs: Sequence[jax.Array], route: str
) -> list[jax.Array]:
    """Runs a pass through the custom call that XLA's partitioner divides. `route` tells `on_device` from any other."""
    return partitioned_p.bind(*inputs, work=work, mesh=mesh, on_device=on_device, route=route)


def _lower(
    context: mlir.LoweringRuleContext, *operands: Any, work: Pass, mesh: AbstractMesh, on_device: OnDevice, route: str
) -> Any:
    avals: Sequence[Any] = context.avals_in
    module, inputs = context.module_context, [ShapedArray(x.shape, x.dtype) for x in avals]
    call = _Call(work, mesh, on_device, inputs, context.platforms or module.platforms, module.backend)
    key = _digest(call, route)
    module.add_keepalive(_CALLS.setdefault(key.encode(), call))
    return custom_call(context, TARGET, operands, key, _sharding_rule(work, inputs))


def _digest(call: _Call, route: str) -> str:
    """Returns a digest of everything that decides the code on the shards. The reference shows the score function."""
    with scopes.as_traced(call.inputs):
        meaning = jax.make_jaxpr(call.work.reference)(*call.inputs)
    surroundings = route, call.platforms, environment.batch_invariant(), toolchain.expected_nvrtc()
    text = f"{package_digest()} {call.work!r} {meaning} {surroundings!r}"
    return hashlib.sha256(text.encode()).hexdigest()


def _sharding_rule(work: Pass, inputs: Sequence[Any]) -> Any:
    """Tells Shardy that shardings propagate along the batch and the heads, and that all other axes are whole."""

    def labelled(labels: Labels, aval: Any) -> tuple[list[int | None], Any]:
        return [*(x if x in HEADS else None for x in labels), *[None] * (aval.ndim - len(labels))], aval

    results = map(labelled, work.result_labels, work.result_types(*inputs))
    return rule_along_labels(map(labelled, work.input_labels, inputs), results)


def shards_in(program: Any) -> Iterator[tuple[Pass, list[Any]]]:
    """Yields each pass in a lowered program with the types of its inputs on one device, as Shardy would divide them."""
    for key, operands, results in jax_internals.propagated_shardings(program, TARGET):
        call = _CALLS[key]
        wishes = map(axes_of, [*call.work.input_labels, *call.work.result_labels], (*operands, *results))
        yield call.work, Division.of(call.work, call.mesh, call.inputs[0], wishes).shards(call.inputs)


def _partition(shapes: Any, shardings: Any, result_shape: Any, result_sharding: Any, key: bytes) -> Any:
    """Answers XLA's partitioner with the module for one shard, and the shardings of its operands and its result."""
    call, is_tuple = _CALLS[key], result_shape.is_tuple()
    work, mesh = call.work, call.mesh
    given = [*shardings, *(result_sharding.tuple_elements() if is_tuple else [result_sharding])]
    labels, avals = [*work.input_labels, *work.result_labels], [*call.inputs, *work.result_types(*call.inputs)]
    wishes = (axes_of(own, jax_internals.spec_of(x, mesh)) for own, x in zip(labels, given))
    division = Division.of(work, mesh, call.inputs[0], wishes)
    specs = [division.spec(own, x.ndim) for own, x in zip(labels, avals)]
    shards = division.shards(call.inputs)
    with scopes.as_traced(shards):
        run = functools.partial(division.run, call.on_device)
        module = jax_internals.lower_on_shards(run, shards, mesh, call.platforms, call.backend)
    placed = [jax_internals.hlo_sharding(mesh, spec) for spec in specs]
    operands, results = placed[: len(shards)], placed[len(shards) :]
    return module, operands, type(result_sharding).tuple_sharding(result_shape, results) if is_tuple else results[0]


mlir.register_lowering(partitioned_p, _lower)
jax_internals.register_partitioner(TARGET, _partition)
