"""Says what runs for each operation of a function, and why."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax

from jax_cutlass.api.fuse import traceable
from jax_cutlass.api.reports import attention, chains, origins
from jax_cutlass.api.reports.blockers import Blockers
from jax_cutlass.api.reports.explanation import Explanation
from jax_cutlass.api.reports.flops import flops_of
from jax_cutlass.api.reports.operation import Operation
from jax_cutlass.api.reports.words import Vocabulary
from jax_cutlass.attention.primitives import ATTENTION
from jax_cutlass.backends import kernels
from jax_cutlass.backends.backend import backend_of
from jax_cutlass.chains.primitive import chain_p
from jax_cutlass.fusion.decisions import OUTSIDE, Located
from jax_cutlass.fusion.patterns.target import planned_arch
from jax_cutlass.ir.program import Step
from jax_cutlass.lowering import dispatch
from jax_cutlass.lowering.dispatch import Decision
from jax_cutlass.lowering.kernel_call import Call
from jax_cutlass.lowering.target import find_target
from jax_cutlass.runtime.compiler import build


def explain(
    fn: Callable[..., Any], *args: Any, arch: str | None = None, compile: bool = False, **kwargs: Any
) -> Explanation:
    """Lists the products, convolutions and attention in `fn(*args, **kwargs)`, with their paths. Nothing is run.

    >>> import jax.numpy as jnp, jax_cutlass as jc
    >>> x = jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16)
    >>> explanation = explain(jc.gemm, x, x, activation="gelu", arch="sm90")
    >>> explanation.operations[0].path, explanation.operations[0].epilogue, explanation.fused_share
    ('cutlass', ('gelu',), 1.0)

    Args:
      fn: Any function that JAX can trace.
      args, kwargs: Its arguments. `jax.ShapeDtypeStruct`s can stand for arrays. What is not an array is static.
      arch: The architecture to plan for, such as "sm90". By default JAX_CUTLASS_ARCH, or else that of the GPU
        on which the arguments or their mesh are placed, or else that of the default GPU.
      compile: Also compile each kernel, which needs no GPU, and report its size and its spills.
    """
    function = traceable(fn, args, kwargs)
    with jax.disable_jit(False), planned_arch(arch):
        target = find_target(function.destination(), arch)
        vocabulary, blockers = Vocabulary(function.traced.jaxpr), Blockers(function.traced.jaxpr)
        found = [_operation(decision, vocabulary, blockers, compile) for decision in function.decisions(target)]
    return Explanation(
        target=str(target.gpu or "no GPU"),
        operations=tuple(each for each in found if each.reason != OUTSIDE),
        outside=tuple(each for each in found if each.reason == OUTSIDE),
        notes=origins.notes_in(function.traced.jaxpr),
    )


def _operation(decision: Located, vocabulary: Vocabulary, blockers: Blockers, compile: bool) -> Operation:
    is_chained = decision.equation.primitive is chain_p
    equations = (*decision.nesting.callers, (is_chained and decision.products[0].origin) or decision.equation)
    is_rare = origins.is_repair(equations)
    repeats = 0 if is_rare else decision.nesting.repeats
    place = {"scope": origins.scope_of, "source": origins.source_of, "phase": origins.phase_of}
    common: dict[str, Any] = {name: read(equations) for name, read in place.items()} | {"repeats": repeats}
    if decision.products[0].primitive in ATTENTION:
        (step,) = decision.products
        return Operation(
            description=attention.description(step),
            path="xla" if decision.fallback else "cutlass",
            reason=decision.fallback,
            flops=repeats * attention.flops(step),
            details=() if decision.fallback else tuple(attention.details(step, compile)),
            **common,
        )
    if is_chained:
        return chains.operation(decision, vocabulary, compile, **common)
    words, reason = vocabulary.epilogue(decision), decision.fallback
    blocker = None if words else blockers.find(decision)
    operation = Operation(
        description=_description(decision),
        path="xla",
        reason=reason.replace("nothing fuses into it", blocker) if reason and blocker else reason,
        flops=repeats * sum(map(flops_of, decision.products)),
        is_rare=is_rare,
        blocker=blocker,
        **common,
    )
    if decision.call is None:
        return operation
    kernel: kernels.Kernel = decision.call.params["call"].kernel
    return replace(
        operation,
        path="cutlass",
        config=kernel.config,
        epilogue=() if kernel.unfused else words,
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
    yield from (f"{origins.primitive_name(step)}, since {reason}" for step, reason in decision.unfused)


def _description(decision: Decision) -> str:
    """Returns the heading of an operation, which shows its operand and result types."""
    products, step = decision.products, decision.call or decision.declined
    heading = dispatch.describe(products[0])
    if decision.call:
        heading = dispatch.describe(products[0], decision.call.outputs, gated=len(products) == 2)
    return step.params["call"].spec.variant.heading(heading, map(dispatch.describe, products)) if step else heading


def _copies(call: Step, kernel: kernels.Kernel) -> Iterator[str]:
    """Yields a remark for each array that XLA pads, rearranges or converts for the kernel."""
    yield from kernel.fused.variant.copied_buffers(kernel, [dispatch.type_of(x) for x in (*call.inputs, *call.outputs)])
    for side in call.params["call"].spec.widened:
        yield f"the {side} operand is converted to {kernel.problem.math.dtype}, since the operands' dtypes differ"
    yield from call.params["call"].spec.dequantized
    yield from kernel.fused.variant.copies(kernel)


def _details(call: Any, kernel: kernels.Kernel, compile: bool) -> Iterator[str]:
    """Yields the remarks about a kernel's plan. With `compile`, it also builds the kernel and reports its size."""
    backend, extents = backend_of(kernel.config), kernel.fused.variant.describe_extents(kernel)
    yield f"{extents}, {kernel.resources.stages} stages, {backend.describe_shared_memory(kernel)}"
    yield from backend.details(kernel)
    if kernel.tuned and kernel.tuned.entry.config and not call.params["mesh"]:
        yield f"tuned, as {kernel.tuned.file} says"
    if precision := backend.describe_precision(kernel):
        yield precision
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
    return dispatch.NATIVE if call.kernel.dequantizes_left and not call.kernel.tuned else None
