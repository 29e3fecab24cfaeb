"""Every use of JAX's private parts. Where one is missing, the library does without, and stays correct."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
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

_pxla: Any = sys.modules.get("jax._src.interpreters.pxla")
_core: Any = sys.modules.get("jax._src.core")
_INTERCEPTING = threading.Lock()
_interceptors: set[Callable[..., Any]] = set()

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


def _intercept(owner: Any, name: str, call: Callable[..., Any]) -> None:
    """Routes the calls of one of JAX's functions, if it exists, through `call(plain, *args, **kwargs)`."""
    if plain := getattr(owner, name, None):
        setattr(owner, name, functools.wraps(plain)(lambda *args, **kwargs: call(plain, *args, **kwargs)))


def intercept_lowering(call: Callable[..., Any]) -> None:
    """Routes the lowering of each whole program through `call(lower, jaxpr, others)`.

    `lower` takes the closed jaxpr, or an equivalent one. `others` are the leaves of JAX's other arguments, among which
    are the program's shardings and mesh. JAX tells a lowering rule of nothing but its own equation.
    """

    def intercepted(plain: Any, jaxpr: Any, /, *args: Any, **kwargs: Any) -> Any:
        return call(lambda each: plain(each, *args, **kwargs), jaxpr, jax.tree.leaves([args, kwargs]))

    _intercept(_pxla, "lower_sharding_computation", intercepted)


def check_shard_maps(check: Callable[[Any, Any, Mapping[int, tuple[Any, Any]]], None]) -> None:
    """Has each `shard_map` call `check` with its mesh, its arguments' tree, and each array with its spec by index."""

    def intercepted(plain: Any, /, *args: Any) -> None:
        plain(*args)
        _, mesh, tree, _, indices, specs, arrays = args
        check(mesh, tree, dict(zip(indices, zip(arrays, specs))))

    _intercept(sys.modules.get("jax._src.shard_map"), "_check_specs_vs_args", intercepted)


def is_differentiating() -> bool:
    """Returns whether the running code is inside `jvp`, `grad` or their kin. If JAX hides that, it may be."""
    trace = getattr(getattr(_core, "trace_ctx", None), "trace", None)
    if trace is None:
        return True
    while trace is not None and type(trace).__name__ not in ("JVPTrace", "LinearizeTrace"):
        trace = getattr(trace, "parent_trace", None)
    return trace is not None


@contextlib.contextmanager
def readable(tracers: Sequence[Any]) -> Iterator[None]:
    """Lets a jaxpr capture tracers whose transformation has ended, as constants that the caller will replace."""
    ended = [tracer._trace for tracer in tracers if getattr(tracer._trace, "_invalidated", False)]
    for trace in ended:
        trace._invalidated = False
    try:
        yield
    finally:
        for trace in ended:
            trace._invalidated = True


def intercept_custom_calls(call: Callable[..., Any]) -> None:
    """Routes each call of a `custom_jvp` or `custom_vjp` function through `call(plain, function, *args, **kwargs)`.

    `plain` is JAX's own `__call__`. JAX has no other place at which a rule can be seen before it is put into a jaxpr.
    """
    with _INTERCEPTING:
        for kind in () if call in _interceptors else (jax.custom_jvp, jax.custom_vjp):
            _intercept(kind, "__call__", call)
        _interceptors.add(call)
