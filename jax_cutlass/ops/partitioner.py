"""Kernels under Auto mesh axes: a custom call that XLA's partitioner hands back once it knows the shardings.

The call names its work by a digest, where `custom_partitioning` would put a pointer, so JAX's persistent cache hits.
"""

import functools
import hashlib
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend import core
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy, stablehlo
from jax.interpreters import mlir
from jax.sharding import AbstractMesh

from jax_cutlass.kernels import hopper
from jax_cutlass.ops.kernel_call import Call
from jax_cutlass.ops.shards import Division, axes_of
from jax_cutlass.plan.layout import Labels
from jax_cutlass.runtime import compiler, jax_internals, toolchain

TARGET = "jax_cutlass_partitioned"

# Each array has one axis for each of its labels.
partitioned_p = core.Primitive(TARGET)
partitioned_p.multiple_results = True


@dataclass(eq=False)
class _Work:
    call: Call
    mesh: AbstractMesh
    platforms: Sequence[str]
    backend: Any


# Each lowered program keeps its own alive.
_WORK: weakref.WeakValueDictionary[bytes, _Work] = weakref.WeakValueDictionary()


@partitioned_p.def_abstract_eval
def _abstract_eval(*avals: Any, call: Call, mesh: AbstractMesh) -> list[Any]:
    return [ShapedArray(call.shape(output.labels), jnp.dtype(output.dtype)) for output in call.traced.outputs]


def _lower(context: mlir.LoweringRuleContext, *operands: Any, call: Call, mesh: AbstractMesh) -> Any:
    module = context.module_context
    work = _Work(call, mesh, context.platforms or module.platforms, module.backend)
    key = _digest(work)
    module.add_keepalive(_WORK.setdefault(key.encode(), work))
    types = [ir.RankedTensorType.get(aval.shape, mlir.dtype_to_ir_type(aval.dtype)) for aval in context.avals_out]
    operation = stablehlo.CustomCallOp(
        types, operands, call_target_name=TARGET, backend_config=ir.StringAttr.get(key), api_version=mlir.i32_attr(2)
    )
    operation.attributes["sdy.sharding_rule"] = _sharding_rule(call)
    return operation.results


def _sharding_rule(call: Call) -> Any:
    """Tells Shardy which axes are the same, so that shardings propagate as through a dot."""
    factors = list(dict.fromkeys(x for labels in (*call.operand_labels, *call.result_labels) for x in labels))

    def mapping(labels: Labels) -> Any:
        return sdy.TensorMappingAttr.get([sdy.DimMappingAttr.get([factors.index(label)]) for label in labels])

    return sdy.OpShardingRuleAttr.get(
        factor_sizes=call.shape(tuple(factors)),
        operand_mappings=list(map(mapping, call.operand_labels)),
        result_mappings=list(map(mapping, call.result_labels)),
        reduction_factors=[index for index, x in enumerate(factors) if not any(x in y for y in call.result_labels)],
        is_custom=True,
    )


def _digest(work: _Work) -> str:
    """Of everything that decides the code on the shards."""
    call = work.call
    toolkit = compiler.cache_key(hopper.emit(call.kernel), toolchain.expected_nvrtc())
    parts = (call.spec, call.traced, call.aliases, call.kernel.layout, call.kernel.gpu, work.mesh, work.platforms)
    return hashlib.sha256(f"{_package_digest()} {toolkit} {parts!r}".encode()).hexdigest()


@functools.cache
def _package_digest() -> str:
    paths = sorted(Path(__file__).parent.parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def _partition(shapes: Any, shardings: Any, result_shape: Any, result_sharding: Any, key: bytes) -> Any:
    work = _WORK[key]
    call, mesh = work.call, work.mesh
    is_tuple = result_shape.is_tuple()
    result_shardings = result_sharding.tuple_elements() if is_tuple else [result_sharding]
    given, wanted = (
        [axes_of(labels, jax_internals.spec_of(sharding, mesh)) for labels, sharding in zip(*each)]
        for each in ((call.operand_labels, shardings), (call.result_labels, result_shardings))
    )
    division = Division.of(call, mesh, given, wanted)
    operands, results = (
        [jax_internals.hlo_sharding(mesh, division.spec(labels)) for labels in each]
        for each in (call.operand_labels, call.result_labels)
    )
    tiles = (sharding.tile(shape) for sharding, shape in zip(operands, shapes))
    avals = [ShapedArray(tile.dimensions(), tile.numpy_dtype()) for tile in tiles]
    module = jax_internals.lower_on_shards(division.run, avals, mesh, work.platforms, work.backend)
    return module, operands, type(result_sharding).tuple_sharding(result_shape, results) if is_tuple else results[0]


mlir.register_lowering(partitioned_p, _lower)
jax_internals.register_partitioner(TARGET, _partition)
