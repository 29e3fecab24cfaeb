"""Decides whether a product runs on a kernel or in XLA."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from jax.sharding import AbstractMesh

from jax_cutlass.backends.backend import backend_of
from jax_cutlass.ir.program import Step, Value
from jax_cutlass.lowering import accuracy
from jax_cutlass.lowering.kernel_call import Call
from jax_cutlass.lowering.target import Target
from jax_cutlass.plan import arch, maths
from jax_cutlass.primitives import precisions
from jax_cutlass.primitives.product import Product
from jax_cutlass.runtime import environment, jax_internals

NATIVE = "For CUTLASS's native kernels, run autotune(fn, *args, collective=True) once, or pass a collective config."
_FLOATS = ("bfloat16", "float16", "float32")
# What each kind of accumulator is rounded to.
_RESULT_DTYPES = {
    "float32": (*_FLOATS, *maths.FLOAT8),
    "float64": (*_FLOATS, "float64"),
    "complex64": ("complex64",),
    "complex128": ("complex64", "complex128"),
    "int32": tuple(f"{sign}int{bits}" for bits in (8, 16, 32) for sign in ("", "u")),
}


class Unsupported(NotImplementedError):
    """Raised when a kernel was demanded and there is none."""


@dataclass(eq=False)
class Decision:
    """Records what became of one product, or of several that share a kernel."""

    products: list[Step]
    fallback: str | None  # Why it runs in XLA, if it does.
    call: Step | None = None  # Its kernel, if it runs on one.
    declined: Step | None = None  # The kernel that it would have had, if XLA is taken to be faster.
    # The steps that stayed out of the kernel, each with the reason.
    unfused: list[tuple[Step, str]] = field(default_factory=list)
    stage: Sequence[Step] = ()  # The steps that follow the products, of which its epilogue is a part.


def sizes_of(step: Step) -> dict[int, int]:
    """Returns the extent of each of the product's axis labels."""
    spec: Product = step.params["spec"]
    sizes = dict(zip(spec.lhs + spec.rhs, step.inputs[0].aval.shape + step.inputs[1].aval.shape))
    return sizes | spec.variant.extents(step.inputs[2:])


def sides_of(step: Step) -> tuple[int, ...]:
    """Returns how many rows and columns each matrix of the product's result has."""
    spec: Product = step.params["spec"]
    extents = dict(zip(spec.out, step.outputs[0].aval.shape))
    pairs = (spec.lhs, spec.rhs), (spec.rhs, spec.lhs)
    return tuple(math.prod(extents.get(x, 1) for x in own if x not in other) for own, other in pairs)


def type_of(value: Value) -> str:
    return f"{value.aval.dtype.name}[{','.join(map(str, value.aval.shape))}]"


def describe(step: Step, results: Sequence[Value] = (), gated: bool = False) -> str:
    """Returns the product's operand and result types as messages show them."""
    lhs, rhs, *others = map(type_of, step.inputs)
    rhs = f"({rhs}, {rhs})" if gated else rhs
    if "spec" in step.params:
        operation = step.params["spec"].variant.describe(lhs, rhs, others)
    else:  # It is one of JAX's own primitives, which `fuse` has left as it was.
        operation = " in groups ".join([f"{lhs} {'conv' if 'padding' in step.params else '@'} {rhs}", *others])
    return f"{operation} -> {', '.join(map(type_of, results or step.outputs))}"


def math_of(step: Step, gpu: arch.Gpu) -> maths.Math:
    """Returns how a kernel on this GPU multiplies the product's operands."""
    spec: Product = step.params["spec"]
    lhs, rhs = spec.variant.multiplied_dtypes(*(value.aval.dtype.name for value in step.inputs[:2]))
    if lhs in maths.FLOAT8:
        return maths.float8_math(lhs, rhs, fast=precisions.is_fast(spec.precision) and spec.variant.accumulates_fast)
    return accuracy.math_of(lhs, spec, sizes_of(step), gpu.architecture)


def fallback_reason(step: Step, target: Target) -> str | None:
    """Returns why the product runs in XLA, or None if it runs on a kernel. Raises if it must and cannot."""
    spec: Product = step.params["spec"]
    if environment.disabled():
        return "JAX_CUTLASS_DISABLE is set"
    if spec.implementation == "xla":
        return 'implementation="xla" was asked for'
    if _is_empty(step):
        return "an extent is 0, so there is nothing to multiply"
    reason = _unless_demanded(step, _unsupported(step, target))
    if not reason and spec.implementation == "auto" and target.partitioned and (whole := why_whole(step, target)):
        return f"{whole}, so each device would compute the whole product"
    return reason


def may_have_kernel(step: Step) -> bool:
    """Returns whether some GPU's kernels take the product's extents, and its dtypes after any conversion."""
    dtypes = step.params["spec"].variant.converted_dtypes(*(value.aval.dtype for value in step.inputs[:2]))
    return _is_static(step) and not _is_empty(step) and _can_multiply(*dtypes)


@functools.cache  # NumPy works out a dtype's name anew each time.
def _can_multiply(*dtypes: np.dtype) -> bool:
    return maths.can_multiply(*(dtype.name for dtype in dtypes))


def _is_static(step: Step) -> bool:
    return all(isinstance(extent, int) for extent in sizes_of(step).values())


def _is_empty(step: Step) -> bool:
    return any(extent == 0 for extent in sizes_of(step).values())


def why_too_large(step: Step, call: Call) -> str | None:
    """Returns which limit the planned kernel exceeds, or None. Raises if it exceeds one and a kernel was demanded."""
    kernel = call.kernel  # It holds these counts in 32 bits, and docs/limits.md states them.
    for name, count, limit in (*kernel.fused.variant.counts(kernel), *backend_of(kernel.config).counts(kernel)):
        if count > limit:
            return _unless_demanded(step, f"it has {count} {name}, which is over the limit of {limit}")
    return None


def _unless_demanded(step: Step, reason: str | None) -> str | None:
    """Returns the reason for a fallback, or raises `Unsupported` with it if a kernel was demanded."""
    if reason and step.params["spec"].implementation == "cutlass":
        raise Unsupported(
            f'implementation="cutlass" needs a kernel for {describe(step)}, but {reason}. '
            'With implementation="auto" and no config, XLA computes such a product.'
        )
    return reason


def _unsupported(step: Step, target: Target) -> str | None:
    """Returns why no kernel can run the product on this target, or None if one can."""
    spec: Product = step.params["spec"]
    lhs, rhs = spec.variant.multiplied_dtypes(*(value.aval.dtype.name for value in step.inputs[:2]))
    if target.gpu is None:
        return target.why_none
    if target.gpu.capability not in arch.ARCHITECTURES:
        return f"the GPU is sm{target.gpu.capability}, and kernels exist for {arch.NAMES}"
    if (own := spec.variant.policies) and {*own.families}.isdisjoint(target.gpu.architecture.families):
        return f"the GPU is sm{target.gpu.capability}, which has no kernels for {own.work}"
    if not maths.can_multiply(lhs, rhs):
        return f"the operands are {lhs} and {rhs}, and kernels take two of one of {', '.join(maths.DTYPES)}"
    if math_of(step, target.gpu).unit not in target.gpu.architecture.units:
        return f"the operands are {lhs}, which needs sm89 or later, and the GPU is sm{target.gpu.capability}"
    if reason := precisions.refusal(lhs, spec.precision):
        return reason
    if spec.dtype.name not in (results := _RESULT_DTYPES[math_of(step, target.gpu).accumulator]):
        return f"the result is {spec.dtype.name}, and kernels for {lhs} give {', '.join(results)}"
    if not _is_static(step):
        return "a shape is symbolic"
    if reason := spec.variant.why_unsupported(spec, sizes_of(step), lhs):
        return reason
    values = (*step.inputs, *step.outputs)
    if any(value.aval.sharding.spec.unreduced or value.aval.sharding.spec.reduced for value in values):
        return "it has an unreduced or a reduced sharding"
    sharded = any(axis for value in values for axis in value.aval.sharding.spec)
    return why_whole(step, target) if sharded else None


def mesh_of(step: Step, target: Target) -> AbstractMesh | None:
    """Returns the mesh on whose shards the kernel runs, or None if each device runs it on what it is given."""
    mesh = _mesh(step, target)
    is_split = mesh is not None and (target.partitioned or mesh.explicit_axes)
    return mesh if is_split and why_whole(step, target) is None else None


def _mesh(step: Step, target: Target) -> AbstractMesh | None:
    meshes = (value.aval.sharding.mesh for value in (*step.outputs, *step.inputs))
    return next((mesh for mesh in meshes if not mesh.empty), target.mesh)


def why_whole(step: Step, target: Target) -> str | None:
    """Returns why the product cannot be divided between the devices, if it cannot."""
    mesh = _mesh(step, target)
    if mesh is None:
        return "the program is partitioned with no mesh"
    if mesh.manual_axes:
        return "it is partitioned inside a shard_map that is manual over only some axes"
    if mesh.explicit_axes:
        return "it is partitioned over both Auto and Explicit axes" if mesh.auto_axes else None
    if target.exporting:
        return "it is partitioned over Auto axes, and an exported function cannot hold the partitioner"
    return jax_internals.why_no_partitioner()


def why_slower(step: Step, call: Call, sharded: bool) -> str | None:
    """Returns why a product is best left to XLA, given its kernel. Shards look up their own shapes when tuned."""
    kernel = call.kernel
    if not call.may_use_xla:
        return None
    if reason := accuracy.why_less_accurate(call.spec, kernel):
        return reason
    if kernel.tuned and kernel.tuned.entry.failed and not sharded:
        return f"no kernel was right when it was tuned, as {kernel.tuned.file} says"
    if kernel.tuned and not sharded:
        return f"XLA was faster when it was tuned, as {kernel.tuned.file} says" if call.tuned_to_xla else None
    if call.outmatched and not sharded:
        return (
            f"XLA uses the matrix instructions of sm{kernel.gpu.capability} for large products, and the warp family "
            f"does not. {NATIVE}"
        )
    if kernel.tuned:  # No cost model judges a tuned config, which may be of any family.
        return None
    return call.spec.variant.why_slower(call.spec, kernel, step.params["spec"].extents(sizes_of(step)))
