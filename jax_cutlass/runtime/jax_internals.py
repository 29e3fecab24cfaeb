"""Every use of JAX's private parts. Where one is missing, the library does without, and stays correct."""

import contextlib
import functools
import itertools
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import checkify, hijax
from jax.extend import core
from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import sdy
from jax.interpreters import mlir, xla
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
_api_util: Any = sys.modules["jax._src.api_util"]
_checkify: Any = sys.modules["jax._src.checkify"]
_partial_eval: Any = sys.modules["jax._src.interpreters.partial_eval"]
_INTERCEPTING = threading.Lock()
_interceptors: set[Callable[..., Any]] = set()
_conversions: dict[type, Callable[[Any], jax.Array]] = {}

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


def unvarying(aval: Any) -> Any:
    """Returns the type of an array without the axes of a `shard_map` over which it varies."""
    return aval.update(manual_axis_type=aval.manual_axis_type.update(varying=frozenset()))


def with_one_device(context: mlir.LoweringRuleContext) -> mlir.LoweringRuleContext:
    """Returns a context in which `custom_partitioning` lowers to its plain function, as it does for one device.

    It asks for the program's devices, which JAX passes on only if it sees that primitive before lowering.
    """
    module = context.module_context
    if isinstance(module.axis_context, mlir.SPMDAxisContext):
        return context
    return context.replace(module_context=module.replace(axis_context=mlir.ShardingContext(1, (None,))))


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


def convert_operands(kind: type, to_array: Callable[[Any], jax.Array]) -> None:
    """Has JAX's primitives take objects of exactly this class as the arrays that `to_array` makes of them."""
    hijax.register_hitype(kind, lambda x: jax.typeof(jax.eval_shape(to_array, x)))
    xla.canonicalize_dtype_handlers[kind] = to_array
    _conversions[kind] = to_array


def _converted(plain: Callable[[Any], Any], operand: Any) -> Any:
    return _conversions.get(type(operand), plain)(operand)


# The primitives of jax 0.10.0 call this function, which looks up the handlers only for NumPy's and Python's types.
_intercept(_core, "canonicalize_value_dtype", _converted)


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


def _traces() -> list[str]:
    """Returns the class names of the traces that the running code is under, from the innermost outwards."""
    trace, names = getattr(getattr(_core, "trace_ctx", None), "trace", None), []
    while trace is not None:
        names.append(type(trace).__name__)
        trace = getattr(trace, "parent_trace", None)
    return names


def is_differentiating() -> bool:
    """Returns whether the running code is inside `jvp`, `grad` or their kin. If JAX hides that, it may be."""
    traces = _traces()
    return not traces or "JVPTrace" in traces or "LinearizeTrace" in traces


def is_eager() -> bool:
    """Returns whether operations run at once, perhaps under `grad` or `vmap`, and are not staged into a jaxpr."""
    traces = _traces()
    return "EvalTrace" in traces and "DynamicJaxprTrace" not in traces


def is_from_custom_rule(error: Exception) -> bool:
    """Returns whether the error arose while JAX traced the first rule of a `custom_jvp` or `custom_vjp` function.

    An error from running the function, or the jaxpr of its rule, does not count.
    """
    places = {(x.f_globals.get("__name__"), x.f_code.co_name) for x, _ in traceback.walk_tb(error.__traceback__)}
    return any(("jax._src.custom_derivatives", name) in places for name in ("_flatten_jvp", "_flatten_fwd"))


def is_sharding_error(error: Exception) -> bool:
    """Returns whether JAX raised the error because it has no rule for some Explicit shardings."""
    return isinstance(error, getattr(_core, "ShardingTypeError", ()))


def is_called_by_jit() -> bool:
    """Returns whether `jax.jit` has called the library, with no function of the user's or of Flax's in between."""
    stack = traceback.walk_stack(sys._getframe())
    frames = ((frame.f_globals.get("__name__", ""), frame.f_code.co_name) for frame, _ in stack)
    outside = itertools.dropwhile(lambda frame: re.match(r"jax_cutlass\.(?!tuning)", frame[0]), frames)
    callers = list(itertools.takewhile(lambda frame: frame[0].startswith("jax."), outside))
    only_traces = any(name in ("eval_shape", "make_jaxpr_f") for _, name in callers)
    return not only_traces and any(module == "jax._src.pjit" for module, _ in callers)


@contextlib.contextmanager
def locating_nans(function: Callable[[], Any]) -> Iterator[None]:
    """Calls the function, to find the faulty step, if `debug_nans` or `debug_infs` stops a bare `jit` equation."""
    try:
        yield
    except _api_util.InternalFloatingPointError as error:
        _api_util.maybe_recursive_nan_check(error, function, (), {})


def cached_by_context(function: Callable[..., Any]) -> Callable[..., Any]:
    """Caches a function that traces: by its arguments and by JAX's options, until `jax.clear_caches`."""
    return sys.modules["jax._src.util"].cache(max_size=512)(function)


def is_donating_jit(fn: Any) -> bool:
    """Returns whether the function is one of `jax.jit` that donates, and that is one equation when it is traced."""
    info: Any = getattr(fn, "_jit_info", None) if type(fn).__name__ == "PjitFunction" else None
    return bool(info and info.donate_argnums + info.donate_argnames) and info.inline == _jit_default_inline()


@functools.cache
def _jit_default_inline() -> Any:
    return getattr(jax.jit(lambda: None), "_jit_info").inline  # noqa: B009


def producer(array: Any) -> Any:
    """Returns the equation that computes a staged array, inside any calls and loops, or None for an input."""
    while (call := getattr(array, "parent", None)) is not None:
        found = _source(call, call.in_tracers, call.outvars.index(array.val))
        if not isinstance(found, int):
            return found
        array = call.in_tracers[found]
    return None


def _source(call: Any, inputs: Sequence[Any], output: int) -> Any:
    """Returns the innermost equation that computes an output of the call, or the index of the input that it is."""
    bodies = (x for x in core.jaxprs_in_params(call.params) if len(x.outvars) == len(call.outvars))
    if (body := next((x for x in bodies if len(x.invars) <= len(inputs)), None)) is None:
        return call
    atom = body.outvars[output]
    for equation in reversed(body.eqns):
        for index in [index for index, var in enumerate(equation.outvars) if var is atom]:
            if not isinstance(found := _source(equation, equation.invars, index), int):
                return found
            atom = equation.invars[found]
    return next((index for index, var in enumerate(body.invars, len(inputs) - len(body.invars)) if var is atom), call)


def passes_on(array: Any, given: Any) -> bool:
    """Returns whether the array is certain to be `given`, which `jit` or `checkpoint` may have returned untouched."""
    if not isinstance(array, _partial_eval.DynamicJaxprTracer) or array is given:
        return array is given
    if (call := array.parent) is not None:
        index = _forwarded(call, call.outvars.index(array.val))
        return index is not None and passes_on(call.in_tracers[index], given)
    constant = array.get_const()
    if isinstance(given, np.ndarray | np.generic | int | float) and not isinstance(constant, jax.core.Tracer | None):
        # JAX has converted this value, so it is known only by its bits.
        is_equal = np.asarray(constant, array.dtype).tobytes() == np.asarray(given, array.dtype).tobytes()
        return is_equal and array.shape == np.shape(given)
    return constant is given


def _forwarded(call: Any, output: int) -> int | None:
    """Returns the index of the input that a plain call returns as this output, or None if it may compute that."""
    if call.primitive.name not in ("jit", "remat2"):
        return None
    (body,) = core.jaxprs_in_params(call.params)
    atom: Any = body.outvars[output]
    for equation in reversed(body.eqns):
        if any(var is atom for var in equation.outvars):
            if (index := _forwarded(equation, equation.outvars.index(atom))) is None:
                return None
            atom = equation.invars[index]
    return next((index for index, var in enumerate(body.invars) if var is atom), None)


def expanded(closed: Any) -> Any:
    """Returns the closed jaxpr as lowering gets it: without high-level primitives, such as those of `jax_remat3`."""
    return _partial_eval.lower_jaxpr2(closed) if closed.is_high else closed


def scan_arity(constants: int, carries: int, sliced: int, stacked: int) -> dict[str, Any]:
    """Returns the parameters that give a scan so many operands and results of each kind, from jax 0.11 on."""
    trees = sys.modules["jax._src.flattree"]
    counts = {"ft_in": (constants, carries, sliced), "ft_out": (carries, stacked)}
    return {name: trees.pack(tuple(map(trees.nones, each))) for name, each in counts.items()}


def checkpoint_name_of(equation: core.JaxprEqn) -> str | None:
    """Returns the name that the equation gives its operand, if it is a `checkpoint_name` under `jax_remat3`."""
    high: Any = equation.params.get("_prim")
    return high.name if type(high).__name__ == "CheckpointName" else None


def _intercept_traces(primitive: core.Primitive, applies: Callable[[type], bool], rule: Callable[..., Any]) -> None:
    """Has `rule(trace, *args, **params)` stand in for the primitive under each class of trace that it applies to."""

    def intercepted(plain: Any, trace: Any, args: Any, avals: Any, params: Any) -> Any:
        if not applies(type(trace)):
            return plain(trace, args, avals, params)
        with core.set_current_trace(trace):
            return rule(trace, *args, **params)

    _intercept(primitive, "bind_with_trace", intercepted)


def expand_for_other_interpreters(primitive: core.Primitive, plain: Callable[..., Any]) -> None:
    """Shows the primitive as a plain function to the transformations outside JAX's core, such as `jet`.

    Those have tables of rules, and know only JAX's own primitives.
    """
    _intercept_traces(
        primitive, lambda kind: not kind.__module__.startswith("jax._src."), lambda _, *args, **own: plain(*args, **own)
    )


def register_remat3(primitive: core.Primitive, split: Callable[..., tuple[Sequence[Any], Callable[..., Any]]]) -> None:
    """Registers a rule for `jax_remat3`, whose own table of rules has another signature in each release of JAX.

    `split(policy, *args, **params)` returns a list of the results, and a function of the arguments that recomputes it.
    """

    def rule(trace: Any, *args: Any, **params: Any) -> Any:
        forward, backward = zip(*map(trace.to_val_tracer_pair, args))
        with core.set_current_trace(trace.parent_trace):
            results, recompute = split(trace.policy, *forward, **params)
        with core.set_current_trace(trace.jaxpr_trace):
            recomputed = recompute(*backward)
        tracers = [sys.modules[trace.__module__].RematTracer(trace, *pair) for pair in zip(results, recomputed)]
        return tracers if primitive.multiple_results else tracers[0]

    _intercept_traces(primitive, lambda kind: kind.__name__ == "RematTrace", rule)


def checkify_steps(primitive: core.Primitive, steps: Callable[..., Sequence[Any]]) -> None:
    """Has `checkify` add its automatic checks to a function that stands for a primitive with several results."""

    def rule(*args: Any, **params: Any) -> Any:
        context, (error, enabled, *operands) = _from_error_on(args)
        if enabled <= checkify.user_checks:
            return error, primitive.bind(*operands, **params)
        closed = jax.make_jaxpr(functools.partial(steps, **params))(*operands)
        return _checkify.checkify_jaxpr(*context, closed, enabled, error, *operands)

    _checkify.error_checks[primitive] = rule


def checkify_results(primitive: core.Primitive, named: Callable[..., core.Primitive]) -> None:
    """Has `checkify` look for NaNs in the primitive's results, and blame the one that `named(**params)` returns."""

    def rule(*args: Any, **params: Any) -> Any:
        context, (error, enabled, *operands) = _from_error_on(args)
        results = primitive.bind(*operands, **params)
        for result in jax.tree.leaves(results):
            error = _checkify.check_nans(named(**params), *context, error, enabled, result)
        return error, results

    _checkify.error_checks[primitive] = rule


def _from_error_on(args: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
    """Splits the arguments of a rule of `checkify` before its error. From jax 0.11 on, a context comes first."""
    count = int(not isinstance(args[0], checkify.Error))
    return args[:count], args[count:]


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


def is_softmax(primitive: str, params: Mapping[str, Any]) -> bool:
    """Returns whether an equation is a call of JAX's own `logsumexp` or `softmax`, with its custom derivative."""
    if primitive != "custom_jvp_call":
        return False
    source = params["call_jaxpr"].jaxpr.debug_info
    return source.func_name in ("_logsumexp_impl", "_softmax") and (source.func_filename or "").startswith(
        jax.__path__[0]
    )
