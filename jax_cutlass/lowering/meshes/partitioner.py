"""Runs kernels under Auto mesh axes, by a custom call that XLA's partitioner hands back with its shardings.

The call names its work by a digest, where `custom_partitioning` would put a pointer, so JAX's persistent cache hits.
"""

import contextlib
import functools
import hashlib
import uuid
import weakref
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend import core
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy, stablehlo
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, PartitionSpec

from jax_cutlass.backends import kernels
from jax_cutlass.backends.backend import backend_of
from jax_cutlass.ir import scopes
from jax_cutlass.lowering.kernel_call import Call
from jax_cutlass.lowering.meshes.shards import Division, axes_of
from jax_cutlass.plan import rates, tuning_file
from jax_cutlass.plan.config import Config
from jax_cutlass.plan.layout import Labels
from jax_cutlass.plan.operand import NEITHER
from jax_cutlass.runtime import compiler, jax_internals, toolchain

TARGET = "jax_cutlass_partitioned"

# Each array has one axis for each of its labels. The call's operands are followed by stand-ins.
partitioned_p = core.Primitive(TARGET)
partitioned_p.multiple_results = True


@dataclass(eq=False)
class _Work:
    """What the partitioner's callback needs in order to lower one call on its shards."""

    call: Call
    mesh: AbstractMesh
    platforms: Sequence[str]
    backend: Any
    program: Any  # This is the MLIR module that holds the call. It is cleared once its kernels have been compiled.


# Each lowered program keeps its own entries alive.
_WORK: weakref.WeakValueDictionary[bytes, _Work] = weakref.WeakValueDictionary()
_PROCESS = uuid.uuid4().hex


def on_auto_axes(operands: Sequence[jax.Array], call: Call, mesh: AbstractMesh) -> list[jax.Array]:
    """Runs the call through the custom call that XLA's partitioner divides.

    Shardy propagates shardings through a broadcast last of all. So each vector that the epilogue broadcasts gets a
    stand-in operand of the product's shape, which carries its sharding and is never computed.
    """
    out, stand_ins = call.spec.out, []
    for index in _vectors(call):
        labels = call.operand_labels[index]
        array = operands[index].transpose([labels.index(label) for label in out if label in labels])
        stand_ins.append(lax.broadcast_in_dim(array, call.shape(out), sorted(map(out.index, labels))))
    return partitioned_p.bind(*operands, *stand_ins, call=call, mesh=mesh)


def _vectors(call: Call) -> list[int]:
    """Returns the indices of the non-scalar operands that the epilogue broadcasts, such as a bias."""
    inputs = enumerate(call.traced.inputs, start=len(call.kernel.operands))
    return [index for index, array in inputs if array.labels and {*array.labels} < {*call.spec.out}]


@partitioned_p.def_abstract_eval
def _abstract_eval(*avals: Any, call: Call, mesh: AbstractMesh) -> list[Any]:
    return [ShapedArray(call.shape(output.labels), jnp.dtype(output.dtype)) for output in call.traced.outputs]


def _lower(context: mlir.LoweringRuleContext, *operands: Any, call: Call, mesh: AbstractMesh) -> Any:
    module = context.module_context
    work = _Work(call, mesh, context.platforms or module.platforms, module.backend, module.module)
    key = _digest(work)
    work = _WORK.setdefault(key.encode(), work)
    work.program = module.module
    module.add_keepalive(work)
    return custom_call(context, TARGET, operands, key, _sharding_rule(call))


def custom_call(context: mlir.LoweringRuleContext, target: str, operands: Sequence[Any], key: str, rule: Any) -> Any:
    """Returns the results of a call that Shardy propagates through by the rule, and that the partitioner hands back."""
    types = [ir.RankedTensorType.get(aval.shape, mlir.dtype_to_ir_type(aval.dtype)) for aval in context.avals_out]
    operation = stablehlo.CustomCallOp(
        types, operands, call_target_name=target, backend_config=ir.StringAttr.get(key), api_version=mlir.i32_attr(2)
    )
    operation.attributes["sdy.sharding_rule"] = rule
    return operation.results


def rule_along_labels(operands: Iterable[tuple[Any, Any]], results: Iterable[tuple[Any, Any]]) -> Any:
    """Returns a rule for Shardy, given each array's labels and type. An axis whose label is None stays whole."""
    factors: dict[Hashable, int] = {}  # Each factor maps to its extent.

    def mapping(labels: Iterable[int | None], aval: Any) -> Any:
        own = [object() if label is None else label for label in labels]
        factors.update(zip(own, aval.shape))
        return sdy.TensorMappingAttr.get([sdy.DimMappingAttr.get([[*factors].index(x)]) for x in own])

    of_operands, of_results = ([mapping(*each) for each in arrays] for arrays in (operands, results))
    return sdy.OpShardingRuleAttr.get(
        factor_sizes=list(factors.values()),
        operand_mappings=of_operands,
        result_mappings=of_results,
        need_replication_factors=[index for index, factor in enumerate(factors) if not isinstance(factor, int)],
        is_custom=True,
    )


def _sharding_rule(call: Call) -> Any:
    """Tells Shardy which axes are the same, so that shardings propagate as through a dot."""
    factors: dict[Hashable, int] = {}  # Each factor maps to its extent.
    vectors = _vectors(call)

    def mapping(labels: Labels, owner: int | None = None) -> Any:
        """Returns the factors of an array's axes. An array with an `owner` shares them with no other array."""
        factors.update({(owner, label): extent for label, extent in zip(labels, call.shape(labels))})
        return sdy.TensorMappingAttr.get([sdy.DimMappingAttr.get([[*factors].index((owner, x))]) for x in labels])

    owners = {*vectors, *(index for index, operand in call.extras.items() if operand.side != NEITHER)}
    operands = [mapping(x, index if index in owners else None) for index, x in enumerate(call.operand_labels)]
    operands += [mapping(call.spec.out) for _ in vectors]
    results = list(map(mapping, call.result_labels))
    labels = {*call.spec.lhs, *call.spec.rhs, *call.spec.out}
    windowed = labels.intersection(call.spec.variant.whole_labels())
    summed = labels.difference(windowed, *call.result_labels)
    return sdy.OpShardingRuleAttr.get(
        factor_sizes=list(factors.values()),
        operand_mappings=operands,
        result_mappings=results,
        reduction_factors=sorted([*factors].index((None, label)) for label in summed),
        need_replication_factors=sorted([*factors].index((None, label)) for label in windowed),
        is_custom=True,
    )


def _digest(work: _Work) -> str:
    """Returns a digest of everything that decides the code on the shards.

    A shard's library is loaded while XLA partitions the program, which a hit in the persistent cache skips. So a call
    whose shards could need one has a digest that no other process has.
    """
    call, kernel = work.call, work.call.kernel
    tuned = [[x for x in tuning_file.read(path).values() if x.gpu == kernel.gpu.model] for path in tuning_file.in_use()]
    configs = [kernel.config, *(_config_named(x.config) for entries in tuned for x in entries if x.config)]
    may_load = any(backend_of(config).loads_library(kernel.problem.demands) for config in configs if config)
    in_xla = call.spec.implementation == "xla"  # Then its kernel is never built, and may be over the limits.
    toolkit = None if in_xla else compiler.cache_key(kernels.emit(kernel), toolchain.expected_nvrtc())
    planned = call.spec, call.traced, call.aliases, kernel.fused.invariant, kernel.layout
    surroundings = kernel.gpu, work.mesh, work.platforms, tuned, _PROCESS if may_load else None
    return hashlib.sha256(f"{package_digest()} {toolkit} {planned!r} {surroundings!r}".encode()).hexdigest()


@functools.cache
def _config_named(name: str) -> Config | None:
    """Returns the config of a name from a tuning file, or None if this release cannot read it, so no shard gets it."""
    with contextlib.suppress(ValueError):
        return Config.parse(name)
    return None


@functools.cache
def package_digest() -> str:
    root = Path(__file__).parents[2]
    paths = [*sorted(root.rglob("*.py")), *sorted(root.rglob("*.cuh")), rates.FILE]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def _division(work: _Work, operands: Iterable[PartitionSpec], results: Iterable[PartitionSpec]) -> Division:
    call = work.call
    given, wanted = map(axes_of, call.operand_labels, operands), map(axes_of, call.result_labels, results)
    return Division.of(call, work.mesh, list(given), list(wanted))


def _lower_shard(work: _Work, division: Division, unused: Sequence[Any]) -> bytes:
    """Returns the serialized module that one device runs. `unused` are the types of the stand-in operands."""
    avals = division.operand_types
    with scopes.as_traced([*avals, *work.call.traced.nodes]):
        return jax_internals.lower_on_shards(
            lambda *arrays: division.run(*arrays[: len(avals)]),
            [*avals, *unused],
            work.mesh,
            work.platforms,
            work.backend,
        )


def lower_shards(program: Any) -> None:
    """Compiles the kernels for the shards of all the program's calls in parallel.

    The partitioner hands back one call at a time. Propagating shardings on a copy reveals all their shards at once.
    """
    calls = dict.fromkeys(jax_internals.propagated_shardings(program, TARGET))
    with compiler.threads() as pool:
        for key, operands, results in calls:
            if work := _WORK.get(key):
                work.program = None
                # Any error is raised again when the partitioner reaches this call.
                pool.submit(_lower_shard, work, _division(work, operands, results), ())


def _partition(shapes: Any, shardings: Any, result_shape: Any, result_sharding: Any, key: bytes) -> Any:
    """Answers XLA's partitioner with the module for one shard, and the shardings of its operands and its result."""
    work = _WORK[key]
    mesh, program, work.program = work.mesh, work.program, None
    if program is not None:
        lower_shards(program)
    is_tuple = result_shape.is_tuple()
    result_shardings = result_sharding.tuple_elements() if is_tuple else [result_sharding]
    division = _division(
        work, *([jax_internals.spec_of(x, mesh) for x in each] for each in (shardings, result_shardings))
    )
    operands, results = (
        [jax_internals.hlo_sharding(mesh, spec) for spec in each]
        for each in (division.operand_specs, division.result_specs)
    )
    stand_ins = shardings[len(operands) :]
    tiles = (sharding.tile(shape) for sharding, shape in zip(stand_ins, shapes[len(operands) :]))
    module = _lower_shard(work, division, [ShapedArray(tile.dimensions(), tile.numpy_dtype()) for tile in tiles])
    result = type(result_sharding).tuple_sharding(result_shape, results) if is_tuple else results[0]
    return module, [*operands, *stand_ins], result


mlir.register_lowering(partitioned_p, _lower)
jax_internals.register_partitioner(TARGET, _partition)
