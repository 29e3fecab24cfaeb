"""Has pointwise convolutions compute their image as they load it, so that XLA makes no pass for a norm's elements.

A forward convolution and its filter's gradient read the same image, and either both take its function or neither does.
Other filters would compute each element once for each tap, which takes longer than the pass.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp

from jax_cutlass.backends import cost, estimate
from jax_cutlass.backends.kernel import Kernel
from jax_cutlass.chains.steps import jumps
from jax_cutlass.epilogue import operations
from jax_cutlass.fusion.absorbing import upstream
from jax_cutlass.fusion.alternatives import Partition
from jax_cutlass.fusion.idioms.steps import emitted, is_local
from jax_cutlass.fusion.kernel_trials import KernelTrials
from jax_cutlass.fusion.pixel_sums.reading import is_in_memory, small_of
from jax_cutlass.fusion.surroundings import Surroundings
from jax_cutlass.ir import views
from jax_cutlass.ir.program import Program, Step, Value, enclose, inline
from jax_cutlass.lowering.target import Target
from jax_cutlass.plan.layout import TMA_ALIGNMENT
from jax_cutlass.plan.maths import FLOAT8
from jax_cutlass.primitives.product import Product, product_p
from jax_cutlass.primitives.region import region_p
from jax_cutlass.primitives.variant import DENSE
from jax_cutlass.variants.conv import to_gemm
from jax_cutlass.variants.conv.variant import Conv
from jax_cutlass.variants.prologue.function import Function, function_of
from jax_cutlass.variants.prologue.variant import Prologue

MIN_BYTES = 2**24  # A pass finds a smaller image in L2, and takes too little time to pay for a prologue.
_MAX_STEPS = 24
_SPARED = 0.8  # The kernels may take so much of the pass's time longer. The rest allows for the estimates' error.


def with_prologues(program: Program, target: Callable[[], Target], partition: Partition) -> Program:
    """Returns the program with the function of an image in all the regions that read it, wherever that gains."""
    images = dict.fromkeys(x for step in program.steps if _convolution_of(step) for x in step.inputs if _is_image(x))
    if not images or not target().allows_rewrites:
        return program
    around, trials, replacements = Surroundings(program), KernelTrials(partition), dict[Step, list[Step]]()
    for image in images:
        regions = around.consumers[image]
        if image in around.returned or any(x in replacements or not _convolution_of(x) for x in regions):
            continue
        if function := _function_of(around, image):
            changed = [_with_prologue(region, image, function) for region in regions]
            if all(changed) and _gain(trials, target(), image, regions, [steps[-1] for steps in changed]):
                replacements.update(zip(regions, changed))
    return replace(program, steps=[x for step in program.steps for x in replacements.get(step, [step])]).pruned()


def _is_image(value: Value) -> bool:
    """Returns whether the value is a large 16-bit array whose last axis a tensor map reads as it lies."""
    aval = value.aval
    if aval.dtype.name not in operations.NARROW_FLOATS or not aval.ndim:
        return False
    return bool(2 * aval.size >= MIN_BYTES and 2 * aval.shape[-1] % TMA_ALIGNMENT == 0)


def _convolution_of(region: Step) -> Step | None:
    """Returns the only product of a region of `fuse`, if it is a convolution whose config the heuristic chooses."""
    if region.primitive is not region_p or not is_local(region):
        return None
    products = [step for step in region.params["program"].steps if step.primitive is product_p]
    if len(products) != 1:
        return None
    spec: Product = products[0].params["spec"]
    return products[0] if isinstance(spec.variant, Conv) and spec.loose and not spec.config else None


def _function_of(around: Surroundings, image: Value) -> Function | None:
    """Returns the function by which XLA would compute the image from an array in memory, if it has no jumps."""
    shape = image.aval.shape

    def small(value: Value) -> Value | None:
        found = small_of(around, value, shape)
        return found.source if found.source.aval.size in (1, shape[-1]) and {*found.shape[:-1]} <= {1} else None

    def is_inside(step: Step) -> bool:
        (value, *others), moves = step.outputs, views.is_view(step) and step.name != "copy"
        is_whole = step in around.elementwise and value.aval.shape == shape and not (others or moves)
        return is_whole and (value is image or not (is_in_memory(around, value) or value in around.returned))

    steps = sorted(upstream([image], around.makers, is_inside), key=around.positions.__getitem__)
    if not 0 < len(steps) <= _MAX_STEPS:
        return None
    function = function_of(enclose(steps, [image]), small)
    # XLA's backward pass has its own copy of the function's values, which may differ from a kernel's by a rounding.
    nodes = function.traced.nodes if function else ()
    if not function or any(x.dtype in FLOAT8 or (x.step and jumps(x.step)) for x in nodes):
        return None
    return function if is_in_memory(around, function.source) else None


def _with_prologue(region: Step, image: Value, function: Function) -> list[Step]:
    """Returns the steps for the vectors, and then the region with a prologue. There are none if it cannot have one."""
    if region.inputs.count(image) != 1:
        return []
    original, steps = region.params["program"], list[Step]()
    inputs = [Value(value.aval) for value in original.inputs]
    program, _ = to_gemm.prepared(Program(inputs, steps, inline(original, inputs, steps)), ())
    operand = inputs[region.inputs.index(image)]
    if program.readers()[operand] != 1 or operand in program.outputs:
        return []
    (product,) = program.consumers()[operand]
    if product.primitive is not product_p or not (spec := _spec_with(product, operand, function)):
        return []
    before: list[Step] = []
    as_vector = functools.partial(_as_vector, image.aval.shape[-1])
    vectors = [emitted(as_vector, [value], region, before)[0] for value in function.vectors]
    named = [Value(value.aval) for value in vectors]
    operands = [operand, *(value for value in product.inputs if value is not operand), *named]
    changed = replace(product, params={"spec": spec}, inputs=operands)
    body = Program([*inputs, *named], [changed if x is product else x for x in program.steps], program.outputs)
    given = [*(function.source if value is image else value for value in region.inputs), *vectors]
    return [*before, replace(region, params={**region.params, "program": body}, inputs=given)]


def _spec_with(product: Step, operand: Value, function: Function) -> Product | None:
    """Returns the product's spec with the operand on the left and the function as its prologue, if that is possible."""
    spec: Product = product.params["spec"]
    if spec.variant != DENSE or spec.quantizer or any(x.aval.dtype != operand.aval.dtype for x in product.inputs):
        return None
    side = product.inputs.index(operand)
    spec, sources = spec.commute() if side else spec, (None, spec.sources[1 - side])
    labels, channel = views.labels_of(views.label(operand, spec.lhs)), spec.lhs[-1]
    # The channels must be the only summed axis or the only one of the rows, and no axis may be a batch.
    is_alone = [x for x in labels if (x in spec.rhs) == (channel in spec.rhs)] == [channel]
    if not is_alone or {*labels} & {*spec.rhs} & {*spec.out}:
        return None
    return replace(spec, variant=Prologue(function.traced, channel), sources=sources)


def _as_vector(channels: int, array: jax.Array) -> jax.Array:
    return jnp.broadcast_to(array.reshape(-1), (channels,)).astype(jnp.float32)


def _gain(trials: KernelTrials, target: Target, image: Value, regions: Sequence[Step], changed: Sequence[Step]) -> bool:
    """Returns whether the changed regions take less time than the others with the pass that writes their image."""

    def kernel_of(region: Step) -> Kernel | None:
        decision = trials.decision(region, target)
        return decision.call.params["call"].kernel if decision and decision.call else None

    longer = 0.0
    for old, new in zip(map(kernel_of, regions), map(kernel_of, changed)):
        if not (old and new) or (old.tuned and not new.tuned) or old.fused.steps != new.fused.steps:
            return False
        # A tuning entry keeps the form that it was timed in.
        longer += 0 if new.tuned else estimate.cycles(new) - estimate.cycles(old)
    assert target.gpu
    return _gains(longer, cost.copying(2 * image.aval.size, target.gpu))


def _gains(longer: float, passing: float) -> bool:
    return longer <= _SPARED * passing
