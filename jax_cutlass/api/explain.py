"""Says what runs for each operation of a function, and why."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import jax

from jax_cutlass.backends import kernels
from jax_cutlass.backends.collective.planning import padded_shape
from jax_cutlass.fusion.functions import Function
from jax_cutlass.ir.program import Step, Value
from jax_cutlass.lowering import dispatch
from jax_cutlass.lowering.dispatch import Decision
from jax_cutlass.lowering.kernel_call import Call
from jax_cutlass.lowering.target import find_target
from jax_cutlass.plan.config import Config
from jax_cutlass.plan.operand import LEFT
from jax_cutlass.runtime.compiler import build


@dataclass(frozen=True, kw_only=True)
class Operation:
    """One product.

    Attributes:
      description: Its operands and its result.
      path: "cutlass" if it runs on a kernel, and "xla" if not.
      reason: Why it runs in XLA.
      config: The kernel's config.
      copies: Each array that XLA pads or rearranges for the kernel.
      unfused: Each operation of its epilogue that runs in XLA, with the reason.
      details: More about the kernel, for people to read.
    """

    description: str
    path: Literal["cutlass", "xla"]
    reason: str | None = None
    config: Config | None = None
    copies: tuple[str, ...] = ()
    unfused: tuple[str, ...] = ()
    details: tuple[str, ...] = ()

    def __str__(self) -> str:
        lines = [f"{self.path}: {self.config or self.reason}", *self.details]
        lines += [f"copy: {copy}" for copy in self.copies] + [f"in XLA: {step}" for step in self.unfused]
        return "\n".join([self.description, *(f"   {line}" for line in lines)])


@dataclass(frozen=True, kw_only=True, repr=False)
class Explanation:
    """The operations of a function, in order. Print it to read them."""

    target: str
    operations: tuple[Operation, ...]

    def __repr__(self) -> str:
        count = sum(operation.path == "cutlass" for operation in self.operations)
        head = f"Target: {self.target}. Operations on kernels: {count} of {len(self.operations)}."
        return "\n".join([head, *(f"{i}. {operation}" for i, operation in enumerate(self.operations, 1))])


def explain(fn: Callable[..., Any], *args: Any, arch: str | None = None, compile: bool = False) -> Explanation:
    """Lists the library's operations in `fn(*args)`, with the path that each takes. Nothing is run.

    >>> import jax.numpy as jnp, jax_cutlass as jc
    >>> x = jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16)
    >>> explain(jc.gemm, x, x, arch="sm90").operations[0].path
    'cutlass'

    Args:
      fn: Any function that JAX can trace.
      args: Its arguments. `jax.ShapeDtypeStruct`s can stand for arrays. What is not an array is static.
      arch: The architecture to plan for, such as "sm90". By default JAX_CUTLASS_ARCH, or else that of the GPU
        on which the arguments or their mesh are placed, or else that of the default GPU.
      compile: Also compile each kernel, which needs no GPU, and report its size and its spills.
    """
    function = Function(fn, args)
    target = find_target(function.placement(), arch)
    operations = tuple(_operation(decision, compile) for decision in function.decisions(target))
    return Explanation(target=str(target.gpu or "no GPU"), operations=operations)


def _operation(decision: Decision, compile: bool) -> Operation:
    if decision.call is None:
        return Operation(description=_description(decision), path="xla", reason=decision.fallback)
    kernel: kernels.Kernel = decision.call.params["call"].kernel
    return Operation(
        description=_description(decision),
        path="cutlass",
        config=kernel.config,
        copies=tuple(_copies(decision.call, kernel)),
        unfused=tuple(_unfused(decision, kernel)),
        details=tuple(_details(decision.call, kernel, compile)),
    )


def _work(kernel: kernels.Kernel) -> str:
    """Returns the names of the epilogue's operations and reductions, leaving out casts."""
    steps = [node.op for node in kernel.graph.nodes if node.args and node.op != "convert_element_type"]
    return " ".join(steps + [output.reduction for output in kernel.graph.outputs if output.reduction])


def _unfused(decision: Decision, kernel: kernels.Kernel) -> Iterator[str]:
    """Yields a remark for each part of the epilogue that runs in XLA, with the reason."""
    if kernel.unfused:
        yield f"{_work(kernel) or 'the conversion of the sums'}, since {kernel.unfused}"
    yield from (f"{_name(step)}, since {reason}" for step, reason in decision.unfused)


def _description(decision: Decision) -> str:
    """Returns the heading of an operation, which shows its operand and result types."""
    step = decision.call or decision.declined
    if step and step.params["call"].kernel.members:
        return "; ".join(map(dispatch.describe, decision.products))
    if decision.call is None:
        return dispatch.describe(decision.products[0])
    return dispatch.describe(decision.products[0], decision.call.outputs, gated=len(decision.products) == 2)


def _name(step: Step) -> str:
    """Returns the name of the step's primitive, with that of the JAX function that the user called for it."""
    traceback: Any = step.origin.source_info.traceback if step.origin else None
    called = ""
    for frame in traceback.frames if traceback else ():
        path = Path(frame.file_name)
        if Path(jax.__file__).parent not in path.parents:
            break
        if path.parent.name in ("lax", "nn", "numpy", "ops", "random", "scipy") or path.stem == "random":
            called = frame.function_name.lstrip("_")
    return f"{step.name} in {called}" if called.isidentifier() and called != step.name else step.name


def _copies(call: Step, kernel: kernels.Kernel) -> Iterator[str]:
    """Yields a remark for each array that XLA pads, rearranges or converts for the kernel."""
    for index, member in enumerate(kernel.members):
        yield from _copies_of([*call.inputs[2 * index : 2 * index + 2], call.outputs[index]], member)
    if kernel.config.family == "collective":
        yield from _collective_copies(kernel.summing or kernel)
    elif not kernel.members:
        values = [*call.inputs, *call.outputs]
        if _dequantizes_left(kernel):
            del values[min(call.params["call"].extras)]
            yield "the left operand is dequantized, since only collective kernels read two block-scaled operands"
        yield from _copies_of(values, kernel)
    for side in call.params["call"].spec.widened:
        yield f"the {side} operand is converted to {kernel.problem.math.dtype}, since the operands' dtypes differ"
    yield from call.params["call"].spec.dequantized
    yield from kernel.fused.variant.copies(kernel)


def _dequantizes_left(kernel: kernels.Kernel) -> bool:
    """Returns whether XLA applies the left operand's scale factors, since the kernel does not take them."""
    has_scales = any(x.side == LEFT for x in kernel.fused.scale_factors)
    return has_scales and all(x.factors.side != LEFT for x in kernel.scale_factors)


def _collective_copies(kernel: kernels.Kernel) -> Iterator[str]:
    names = ["the left operand", "the right operand", *["an input"] * len(kernel.inputs), "the result"]
    for name, placement in zip(names, (*kernel.operands, *(x.placement for x in (*kernel.inputs, *kernel.outputs)))):
        if placement.rearranged:
            yield f"{name} is rearranged to {list(placement.shape)}, since the kernel does not take its layout"
        if (shape := padded_shape(kernel, placement)) != placement.shape:
            yield f"{name} is padded to {list(shape)}, since CUTLASS takes only extents that its alignment divides"
    if kernel.scale_factors:
        yield "the scales are reordered into the tiles that the tensor cores read"


def _copies_of(values: Sequence[Value], kernel: kernels.Kernel) -> Iterator[str]:
    names = ["the left operand", *["the right operand"] * (len(kernel.operands) - 1)]
    scale_factors = dict(enumerate(kernel.scale_factors, len(names) + len(kernel.inputs)))
    names += ["an input"] * (len(kernel.operand_placements) - len(names)) + ["a result"] * len(kernel.outputs)
    placements = [*kernel.operand_placements, *(buffer.placement for buffer in kernel.outputs)]
    for index, (name, value, placement) in enumerate(zip(names, values, placements, strict=True)):
        if stored := scale_factors.get(index):
            if placement.copied or stored.dtype != stored.factors.dtype:
                factors = f"the table of {stored.factors.name.replace('_', ' ')} {dispatch.type_of(value)}"
                yield f"{factors} is written as {stored.dtype}{list(placement.shape)}, which is how the kernel reads it"
        elif placement.copied:
            size = f"{list(placement.shape)} ({placement.size_bytes} bytes)"
            how, why = "rearranged", "strides cannot express its axes"
            needs = kernel.problem.needs(kernel.config)[bool(index) != kernel.layout.swapped]
            if own := kernel.fused.variant.why_copied(kernel, index, placement):
                how, why = own
            elif not placement.rearranged:
                how, why = "padded", "the kernel copies rows that start at multiples of 16 bytes"
            elif index < len(kernel.operands) and needs.k_major:
                why = f"the kernel reads {kernel.problem.math.dtype} only with the summed axis contiguous"
            yield f"{name} {dispatch.type_of(value)} is {how} to {size}, since {why}"


def _details(call: Any, kernel: kernels.Kernel, compile: bool) -> Iterator[str]:
    """Yields the remarks about a kernel's plan. With `compile`, it also builds the kernel and reports its size."""
    problem, resources = kernel.problem, kernel.resources
    extents = kernel.fused.variant.describe_extents(kernel)
    about = "about " * (kernel.config.family == "collective")  # CUTLASS decides the exact size.
    yield f"{extents}, {resources.stages} stages, {about}{resources.shared_bytes // 1024} KiB of shared memory"
    if about:
        yield f"built by nvcc as {kernels.emit(kernel).name}"
    if kernel.tuned and kernel.tuned.entry.config and not call.params["mesh"]:
        yield f"tuned, as {kernel.tuned.file} says"
    if problem.math.dtype in ("float32", "complex64"):
        is_tf32 = problem.math.unit == "tf32" and kernel.config.schedule != "gemv"
        yield "multiplies in TF32" if is_tf32 else "multiplies at full precision"
    if problem.math.unit == "fp8" and kernel.config.collective not in ("sm100", "sm120"):  # Those need no promotion.
        scaled = ", each times its blocks' scales" if kernel.scale_factors else ""
        yield (
            f"promotes short sums to float32{scaled}" if problem.math.promotes else "accumulates fast, in about 14 bits"
        )
    yield from kernel.fused.variant.details(kernel)
    if hint := _hint(call.params["call"]):
        yield hint
    if kernel.split.spans:
        size = kernel.workspace_bytes
        yield f"{kernel.split.split_tiles} tiles are summed in parts, through a workspace of {size // 1024} KiB"
    if _work(kernel) and not kernel.unfused:
        yield f"fused: {_work(kernel)}"
    if mesh := call.params["mesh"]:
        yield f"on the shards of {dict(mesh.shape)}, each with a config for its own shape"
    if call.params["call"].aliases:
        yield "a result overwrites an input"
    if compile:
        source = kernels.emit(kernel)
        binary = build(source)
        yield f"compiled: {source.name}, {len(binary.cubin)} bytes, {binary.spilled_bytes} bytes spilled"


def _hint(call: Call) -> str | None:
    """Returns advice on getting CUTLASS's native kernels, if the call would gain from them."""
    if call.outmatched:
        return f"a shard whose extents are all 512 or more runs in XLA until it is tuned. {dispatch.NATIVE}"
    return dispatch.NATIVE if _dequantizes_left(call.kernel) and not call.kernel.tuned else None
