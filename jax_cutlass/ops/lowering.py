"""Runs the product and region primitives: lowered inside `jit`, or called eagerly."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import mlir

from jax_cutlass.epilogue.program import Program, Step, Value
from jax_cutlass.ops.fusion import fuse
from jax_cutlass.ops.product import Product, product_p, reference
from jax_cutlass.ops.region import region_p
from jax_cutlass.ops.target import Target, find_gpu

PRIMITIVES = (product_p, region_p)


def as_program(
    primitive: core.Primitive, inputs: Sequence[Any], outputs: Sequence[Any], params: dict[str, Any]
) -> tuple[Program, tuple[int, ...]]:
    """What a call of either primitive on these types computes, and the inputs that it may overwrite."""
    if primitive is region_p:
        return params["program"], params["reuse"]
    step = Step(primitive, params, [Value(aval) for aval in inputs], [Value(aval) for aval in outputs])
    return Program(step.inputs, [step], step.outputs), ()


def _cuda_target(context: mlir.LoweringRuleContext) -> Target:
    axes: Any = context.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        partitioned = any(size > 1 for name, size in axes.mesh.shape.items() if name not in axes.manual_axes)
    else:
        partitioned = getattr(axes, "num_devices", 1) > 1
    return Target(find_gpu(), partitioned=partitioned)


def _other_target(context: mlir.LoweringRuleContext) -> Target:
    platforms = [name for name in context.platforms or context.module_context.platforms if name != "cuda"]
    return Target(None, f"the platform is {' or '.join(platforms)}, not cuda")


def _lower(
    primitive: core.Primitive,
    find_target: Callable[[mlir.LoweringRuleContext], Target],
    context: mlir.LoweringRuleContext,
    *operands: Any,
    **params: Any,
) -> Any:
    program, reuse = as_program(primitive, context.avals_in, context.avals_out, params)
    fused, _ = fuse(program, find_target(context), reuse)
    return mlir.lower_fun(lambda *args: fused.run(args, {product_p: reference}))(context, *operands)


@dataclass(frozen=True)
class _EagerCall:
    """Compares by what it computes, so that a function traced anew at each call is compiled once."""

    signature: Hashable
    bind: Callable[..., Any] = field(compare=False)


@functools.lru_cache(maxsize=1024)
def _compiled(call: _EagerCall) -> Callable[..., Any]:
    def gemm(*args: Any) -> Any:
        return call.bind(*args)

    return jax.jit(gemm)


def _run_eagerly(call: _EagerCall, args: Sequence[Any]) -> Any:
    with jax.disable_jit(False):  # a kernel can only run compiled
        return _compiled(call)(*args)


@product_p.def_impl
def _run_product(*args: Any, spec: Product) -> Any:
    return _run_eagerly(_EagerCall(spec, functools.partial(product_p.bind, spec=spec)), args)


@region_p.def_impl
def _run_region(*args: Any, program: Program, reuse: tuple[int, ...]) -> Any:
    # The caller still holds the arrays, so overwriting one would only make XLA copy it first.
    program = program.undifferentiable()
    bind = functools.partial(region_p.bind, program=program, reuse=())
    return _run_eagerly(_EagerCall(program.signature(), bind), args)


for _primitive in PRIMITIVES:
    mlir.register_lowering(_primitive, functools.partial(_lower, _primitive, _other_target))
    mlir.register_lowering(_primitive, functools.partial(_lower, _primitive, _cuda_target), platform="cuda")
