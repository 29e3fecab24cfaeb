"""Has the backward pass of a short depthwise filter compute its sums again, in one region with both gradients.

Partition then gives that region one kernel, which reads the image and the activation's cotangent, and writes the
image's gradient. The sums are not kept, and their cotangent is not written.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from jax_cutlass.chains.steps import jumps
from jax_cutlass.epilogue import operations
from jax_cutlass.fusion import scope
from jax_cutlass.fusion.absorbing import is_free, upstream
from jax_cutlass.ir.program import Program, Step, Value, enclose, inline
from jax_cutlass.lowering.target import Target
from jax_cutlass.primitives.region import region_p
from jax_cutlass.variants.conv.joint import geometry
from jax_cutlass.variants.conv.windows import IMAGE, RESULT

MIN_ELEMENTS = 2**20  # Under this many, launches take most of the time.
_MAX_STEPS = 64


def with_joint_gradients(program: Program, target: Callable[[], Target]) -> Program:
    for wgrad in [step for step in program.steps if geometry.operand(step, RESULT) and scope.choice_of(step.origin)]:
        image = geometry.operand(wgrad, IMAGE)
        if image and image.aval.size >= MIN_ELEMENTS and target().allows_rewrites:
            program = _joined(program, wgrad) or program
    return program


def _joined(program: Program, wgrad: Step) -> Program | None:
    makers, consumers = program.makers(), program.consumers()
    image, cotangent = (geometry.operand(wgrad, part) for part in (IMAGE, RESULT))
    assert image and cotangent
    pairs = ((x, y) for x in consumers[image] for y in consumers[cotangent] if geometry.belong_together(x, y, wgrad))
    for fprop, dgrad in pairs:
        if repeated := _repeated(program, makers, fprop, cotangent):
            return _with_region(program, repeated, [dgrad, wgrad, *_sums_of(cotangent, program)], cotangent)
    return None


def _repeated(program: Program, makers: Mapping[Value, Step], fprop: Step, cotangent: Value) -> set[Step]:
    """Returns the steps that compute the cotangent again from the image, or none if it needs no sums that way."""
    # The activation's cotangent follows from the sums too, but by way of the later layers' products.
    leading = upstream([cotangent], makers, _may_repeat)
    reached = Program((), [step for step in program.steps if step in leading], ()).downstream(fprop.outputs)
    between = {step for step in leading if step.outputs[0] in reached}
    if cotangent not in reached or len(between) > _MAX_STEPS:
        return set()
    return {fprop, *between, *upstream((value for step in between for value in step.inputs), makers, is_free)}


def _may_repeat(step: Step) -> bool:
    """Returns whether a second copy of the step may differ from the first by a rounding."""
    is_plain = operations.is_elementwise(step) and len(step.outputs) == 1 and not operations.dtype_refusal(step)
    return is_plain and not jumps(step)


def _sums_of(value: Value, program: Program) -> Iterator[Step]:
    """Yields the steps that sum the value, as the gradient of a bias does."""
    for step in program.consumers()[value]:
        if step.name == "reduce_sum":
            yield step
        elif operations.widens(step) and program.readers()[step.outputs[0]] == 1:
            yield from (x for each in _sums_of(step.outputs[0], program) for x in (step, each))


def _with_region(program: Program, copied: set[Step], moved: list[Step], cotangent: Value) -> Program | None:
    """Returns the program with a region that has copies of some steps, and takes the place of others."""
    inner = {value for step in moved for value in step.inputs}
    others = [step for step in program.steps if step not in moved]
    results = [value for step in moved for value in step.outputs if value not in inner]
    own = enclose([step for step in program.steps if step in copied or step in moved], results)
    # The region stands after the last of its inputs, which must precede all readers of its results.
    makers, positions = program.makers(), {step: index for index, step in enumerate(others)}
    start = 1 + max(positions[makers[x]] for x in (*own.inputs, cotangent) if makers.get(x) in positions)
    if any(value in results for step in others[:start] for value in step.inputs):
        return None
    steps, inputs = list[Step](), [Value(value.aval) for value in own.inputs]
    body, origin = Program(inputs, steps, inline(own, inputs, steps)), moved[0].origin
    assert origin
    unmarked = scope.renamed(origin, scope.names_of(origin))  # So it is not provisional, and stays in one piece.
    region = Step(region_p, {"program": body, "reuse": ()}, own.inputs, results, unmarked)
    return replace(program, steps=[*others[:start], region, *others[start:]]).pruned()
