"""Every use of JAX's private parts. Where one is missing, the library does without, and stays correct."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import sdy
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

try:
    from jax._src.core import extend_axis_env_nd
    from jax._src.interpreters.mlir import build_mlir_module_helper
    from jax._src.sharding_impls import parse_flatten_op_sharding
    from jax._src.xla_bridge import register_plugin_callbacks
    from jaxlib.xla_client import register_custom_call_partitioner

    _MISSING = None
except ImportError as error:
    _MISSING = f"it is partitioned over Auto axes, which needs a part that jax {jax.__version__} lacks ({error.name})"


Specs = tuple[PartitionSpec, ...]


def why_no_partitioner() -> str | None:
    if not getattr(jax.config, "jax_use_shardy_partitioner", True):
        return "it is partitioned over Auto axes, and Shardy is switched off"
    return _MISSING


def register_partitioner(target: str, partition: Callable[..., Any]) -> None:
    """For the CPU now, and for each plugin when JAX finds it. Shardy propagates by a rule, and needs no callback."""
    if _MISSING is None:
        register = functools.partial(
            register_custom_call_partitioner, target, lambda sharding, *_: sharding, partition, lambda *_: None
        )
        register()
        register_plugin_callbacks(register)


def spec_of(sharding: Any, mesh: AbstractMesh) -> PartitionSpec:
    """XLA's sharding on this mesh. One that the mesh cannot express counts as replicated."""
    try:
        return parse_flatten_op_sharding(sharding, mesh)[0]
    except (ValueError, AssertionError, NotImplementedError, KeyError, StopIteration):
        return PartitionSpec()


def hlo_sharding(mesh: AbstractMesh, spec: PartitionSpec) -> Any:
    return NamedSharding(mesh, spec)._to_xla_hlo_sharding(len(spec))


def lower_on_shards(
    function: Callable[..., Any], avals: Sequence[Any], mesh: Any, platforms: Sequence[str], backend: Any
) -> bytes:
    """The module of a function that each device runs on its own shards, and that may use the mesh's axes."""
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())), extend_axis_env_nd(mesh.shape.items()):
        module = build_mlir_module_helper(
            jax.make_jaxpr(function)(*avals),
            name="shard",
            platforms=platforms,
            backend=backend,
            axis_context=mlir.SPMDAxisContext(mesh, frozenset(mesh.axis_names)),
        )
    return mlir.module_to_bytecode(module)


def propagated_shardings(module: ir.Module, target: str) -> list[tuple[bytes, Specs, Specs]]:
    """Each custom call's configuration, with the shardings that Shardy would give its operands and results."""
    calls = []

    def visit(operation: Any) -> ir.WalkResult:
        if operation.name == "stablehlo.custom_call" and operation.attributes["call_target_name"].value == target:
            operands, results = (tuple(map(_spec_of_value, each)) for each in (operation.operands, operation.results))
            calls.append((operation.attributes["backend_config"].value.encode(), operands, results))
        return ir.WalkResult.ADVANCE

    with module.context, contextlib.suppress(ValueError, KeyError, AttributeError, ir.MLIRError):
        copy: Any = module.operation.clone()
        passmanager.PassManager.parse("builtin.module(sdy-propagation-pipeline)").run(copy)
        copy.walk(visit)
    return calls


def _spec_of_value(value: Any) -> PartitionSpec:
    is_argument = isinstance(value.owner, ir.Block)
    owner = value.owner.owner if is_argument else value.owner
    index = ir.BlockArgument(value).arg_number if is_argument else ir.OpResult(value).result_number
    attributes = owner.attributes
    if "arg_attrs" in attributes and is_argument:
        attributes = attributes["arg_attrs"][index]
    name = next((name for name in ("sdy.sharding", "sharding") if name in attributes), None)
    if name is None:
        return PartitionSpec()
    sharding: Any = attributes[name]
    if sdy.TensorShardingPerValueAttr.isinstance(sharding):
        sharding = sdy.TensorShardingPerValueAttr(sharding).shardings[index]
    axes = (sdy.DimensionShardingAttr(each).axes for each in sdy.TensorShardingAttr(sharding).dimension_shardings)
    return PartitionSpec(*(tuple(sdy.AxisRefAttr(axis).name for axis in each) or None for each in axes))


def jaxpr_being_lowered() -> Any:
    """The whole program, from inside a lowering rule, or None. JAX tells a rule only of its own equation."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "lower_jaxpr_to_module":
        frame = frame.f_back
    return frame and frame.f_locals.get("jaxpr")
