"""Says what runs for each operation of a function, and why."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import jax
from jax.extend import core
from jax.interpreters import partial_eval

from jax_cutlass.epilogue.program import Step
from jax_cutlass.kernels import hopper
from jax_cutlass.ops import dispatch, lowering
from jax_cutlass.ops.effects import why_outside
from jax_cutlass.ops.fusion import Decision, fuse
from jax_cutlass.ops.region import region_p
from jax_cutlass.ops.target import Target, find_gpu
from jax_cutlass.plan.config import Config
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
        kernels = sum(operation.path == "cutlass" for operation in self.operations)
        head = f"Target: {self.target}. Operations on kernels: {kernels} of {len(self.operations)}."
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
      arch: The architecture to plan for, such as "sm90". By default JAX_CUTLASS_ARCH, or else the GPU's own.
      compile: Also compile each kernel, which needs no GPU, and report its size and its spills.
    """
    if not callable(fn):
        raise TypeError(f"fn={fn!r} is not callable: pass the function, and then its arguments")
    leaves, tree = jax.tree.flatten(args)
    arrays = {
        i: leaf
        for i, leaf in enumerate(leaves)
        if hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not isinstance(leaf, type)
    }

    def call(traced: dict[int, Any]) -> list[Any]:
        result = fn(*jax.tree.unflatten(tree, [traced.get(i, leaf) for i, leaf in enumerate(leaves)]))
        return [leaf for leaf in jax.tree.leaves(result) if isinstance(leaf, jax.Array)]

    jaxpr = jax.make_jaxpr(call)(arrays).jaxpr
    jaxpr = partial_eval.dce_jaxpr_consts(jaxpr, [True] * len(jaxpr.outvars))[0]
    gpu = find_gpu(arch)
    shardings = [*(getattr(array, "sharding", None) for array in arrays.values()), *_shardings(jaxpr)]
    partitioned = any(isinstance(each, jax.sharding.Sharding) and each.num_devices > 1 for each in shardings)
    decisions = _decisions(jaxpr, Target(gpu, partitioned=partitioned))
    return Explanation(target=str(gpu or "no GPU"), operations=tuple(_operation(d, compile) for d in decisions))


def _shardings(jaxpr: core.Jaxpr) -> Iterator[Any]:
    """Those that a `jit` or a constraint names."""
    for equation in jaxpr.eqns:
        params = equation.params
        yield from (params.get("sharding"), *params.get("in_shardings", ()), *params.get("out_shardings", ()))
        for inner in core.jaxprs_in_params(params):
            yield from _shardings(inner)


def _decisions(jaxpr: core.Jaxpr, target: Target) -> Iterator[Decision]:
    for equation in jaxpr.eqns:
        if equation.primitive not in lowering.PRIMITIVES:
            yield from _nested_decisions(equation.primitive, equation.params, target)
            continue
        inputs, outputs = ([atom.aval for atom in atoms] for atoms in (equation.invars, equation.outvars))
        program, reuse = lowering.as_program(equation.primitive, inputs, outputs, equation.params)
        fused, decisions = fuse(program, target, reuse)
        if equation.primitive is region_p and decisions:
            decisions[-1].unfused += _effects_on(equation, jaxpr)
        yield from decisions
        for step in fused.steps:
            yield from _nested_decisions(step.primitive, step.params, target)


def _effects_on(region: core.JaxprEqn, jaxpr: core.Jaxpr) -> Iterator[tuple[Step, str]]:
    for equation in jaxpr.eqns:
        step = Step(equation.primitive, equation.params, (), (), equation)
        if (reason := why_outside(step)) and any(x is result for x in equation.invars for result in region.outvars):
            yield step, reason


def _nested_decisions(primitive: core.Primitive, params: Any, target: Target) -> Iterator[Decision]:
    if primitive.name == "shard_map":
        manual = params.get("manual_axes") or params["newly_manual_axes"]
        automatic = any(size > 1 for name, size in params["mesh"].shape.items() if name not in manual)
        target = Target(target.gpu, partitioned=automatic)
    for inner in core.jaxprs_in_params(params):
        yield from _decisions(inner, target)


def _operation(decision: Decision, compile: bool) -> Operation:
    if decision.call is None:
        return Operation(description=dispatch.describe(decision.products[0]), path="xla", reason=decision.fallback)
    kernel: hopper.Kernel = decision.call.params["kernel"]
    results = ", ".join(dispatch.type_of(value) for value in decision.call.outputs)
    lhs, rhs = map(dispatch.type_of, decision.products[0].inputs)
    return Operation(
        description=f"{lhs} @ {rhs if len(decision.products) == 1 else f'({rhs}, {rhs})'} -> {results}",
        path="cutlass",
        config=kernel.config,
        copies=tuple(_copies(decision.call, kernel)),
        unfused=tuple(f"{_name(step)}, since {reason}" for step, reason in decision.unfused),
        details=tuple(_details(decision.call, kernel, compile)),
    )


def _name(step: Step) -> str:
    """The primitive, and the function of JAX's that the user called for it."""
    traceback: Any = step.origin.source_info.traceback if step.origin else None
    called = ""
    for frame in traceback.frames if traceback else ():
        path = Path(frame.file_name)
        if Path(jax.__file__).parent not in path.parents:
            break
        if path.parent.name in ("lax", "nn", "numpy", "ops", "random", "scipy") or path.stem == "random":
            called = frame.function_name.lstrip("_")
    return f"{step.name} in {called}" if called.isidentifier() and called != step.name else step.name


def _copies(call: Any, kernel: hopper.Kernel) -> Iterator[str]:
    names = ["the left operand", *["the right operand"] * (len(kernel.operands) - 1)]
    names += ["an input"] * len(kernel.inputs) + ["a result"] * len(kernel.outputs)
    placements = [*kernel.operand_placements, *(buffer.placement for buffer in kernel.outputs)]
    for name, value, placement in zip(names, [*call.inputs, *call.outputs], placements, strict=True):
        if placement.padding or placement.rearranged:
            size = f"{list(placement.shape)} ({placement.size_bytes} bytes)"
            how = "padded" if placement.padding else "rearranged"
            why = (
                "TMA needs rows that start at multiples of 16 bytes"
                if placement.padding
                else "strides cannot express its axes"
            )
            yield f"{name} {dispatch.type_of(value)} is {how} to {size}, since {why}"


def _details(call: Any, kernel: hopper.Kernel, compile: bool) -> Iterator[str]:
    problem, resources = kernel.problem, kernel.resources
    yield (
        f"m={problem.m} n={problem.n} k={problem.k * problem.k_repeats} batch={problem.batch}, "
        f"{resources.stages} stages, {resources.shared_bytes // 1024} KiB of shared memory"
    )
    fused = [node.op for node in kernel.graph.nodes if node.args and node.op != "convert_element_type"]
    if fused := fused + [output.reduction for output in kernel.graph.outputs if output.reduction]:
        yield f"fused: {' '.join(fused)}"
    if call.params["aliases"]:
        yield "a result overwrites an input"
    if compile:
        source = hopper.emit(kernel)
        binary = build(source)
        yield f"compiled: {source.name}, {len(binary.cubin)} bytes, {binary.spilled_bytes} bytes spilled"
