"""Has the backward pass of a short depthwise filter compute its sums again, in one region with both gradients.

Partition then gives that region one kernel, which reads the image and the activation's cotangent, and writes the image's
gradient. The sums are not kept, and their cotangent is not written.
"""

from collections.abc import Callable, Iterator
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
    for fprop, dgrad in ((x, y) for x in consumers[image] for y in consumers[cotangent]):
        if not geometry.belong_together(fprop, dgrad, wgrad):
            continue
        following = program.downstream(fprop.outputs)
        between = upstream([cotangent], makers, lambda step: _may_repeat(step) and step.outputs[0] in following)  # noqa: B023
        # The cotangent of the activation may follow from the sums too, by way of the layers after it.
        between = _reached(program, fprop, between)
        if makers.get(cotangent) in between and len(between) <= _MAX_STEPS:
            sums = list(_sums_of(cotangent, program))
            free = upstream((x for step in between for x in step.inputs), makers, lambda x: is_free(x) and x not in between)  # noqa: B023
            return _with_region(program, {fprop, *between, *free}, [dgrad, wgrad, *sums], cotangent)
    return None


def _may_repeat(step: Step) -> bool:
    """Returns whether a second copy of the step may differ from the first by a rounding."""
    return operations.is_elementwise(step) and len(step.outputs) == 1 and not operations.dtype_refusal(step) and not jumps(step)


def _reached(program: Program, fprop: Step, steps: set[Step]) -> set[Step]:
    """Returns those of the steps that follow from the product by way of no other step."""
    reached = Program((), [step for step in program.steps if step in steps], ()).downstream(fprop.outputs)
    return {step for step in steps if step.outputs[0] in reached}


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
    start = 1 + max((positions[makers[x]] for x in (*own.inputs, cotangent) if x in makers and makers[x] in positions), default=-1)
    if any(value in results for step in others[:start] for value in step.inputs):
        return None
    steps, inputs = list[Step](), [Value(value.aval) for value in own.inputs]
    body, origin = Program(inputs, steps, inline(own, inputs, steps)), moved[0].origin
    assert origin
    region = Step(region_p, {"program": body, "reuse": ()}, own.inputs, results, scope.renamed(origin, scope.names_of(origin)))
    return replace(program, steps=[*others[:start], region, *others[start:]]).pruned()
