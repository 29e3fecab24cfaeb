"""Says what `explain` lists of a pass of attention."""

import math
from collections.abc import Iterator

from jax_cutlass.attention.passes import Derivative, Pass
from jax_cutlass.attention.planned import PlannedPass
from jax_cutlass.attention.primitives import describe
from jax_cutlass.attention.spec import SCORES
from jax_cutlass.ir.program import Step
from jax_cutlass.lowering.dispatch import type_of
from jax_cutlass.runtime.compiler import build

_NAMES = dict(zip(SCORES, ("batch", "head", "group", "query", "key")))


def description(step: Step) -> str:
    return f"{describe(step.params['work'], [x.aval for x in step.inputs])} -> {', '.join(map(type_of, step.outputs))}"


def flops(step: Step) -> int:
    """Returns the FLOPs of the products that plain JAX would run, masked scores too, or 0 if a shape is symbolic."""
    work: Pass = step.params["work"]
    arrays = work.arrays([value.aval for value in step.inputs])
    count = 2 * math.prod(arrays.extents(work.spec).values()) * (arrays.query.shape[-1] + arrays.value.shape[-1])
    return count * (2 if isinstance(work, Derivative) else 1) if isinstance(count, int) else 0


def details(step: Step, compile: bool) -> Iterator[str]:
    """Yields the remarks about a pass that runs on kernels. With `compile`, it also builds them."""
    work: Pass = step.params["work"]
    score, mesh = work.spec.score, step.params["route"].mesh
    if names := [each.name for each in score.program.undifferentiable().steps if each.name != "convert_element_type"]:
        yield f"fused: {' '.join(names)}"
    for value, labels in zip(work.arrays(step.inputs).operands, score.operands):
        yield f"reads {type_of(value)}" + (f" by {', '.join(_NAMES[x] for x in labels)}" if labels else "")
    if score.fill is not None:
        yield "blocks that are wholly masked are skipped"
    if mesh:
        yield f"on the shards of {dict(mesh.shape)}"
    planned = step.params["planned"] or PlannedPass.of(work, [x.aval for x in step.inputs], step.params["route"].gpu)
    if not mesh:
        yield f"blocks: {planned.config}"
        if planned.tuned and planned.tuned.entry.config:
            yield f"tuned, as {planned.tuned.file} says"
    for source in planned.sources() if compile else ():
        binary = build(source)
        yield f"compiled: {source.name}, {len(binary.cubin)} bytes, {binary.spilled_bytes} bytes spilled"
