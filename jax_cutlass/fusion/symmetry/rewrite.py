"""Gives the symmetric variant to the products of final regions, wherever its kernel is estimated to be faster."""

from collections.abc import Callable
from dataclasses import replace

from jax_cutlass.backends import estimate
from jax_cutlass.fusion.alternatives import Partition, call_of, inlined
from jax_cutlass.fusion.idioms.steps import target_of
from jax_cutlass.fusion.kernel_trials import KernelTrials
from jax_cutlass.fusion.symmetry.terms import Symmetries, square_labels
from jax_cutlass.ir.program import Program, Step
from jax_cutlass.lowering import dispatch
from jax_cutlass.lowering.dispatch import Decision
from jax_cutlass.lowering.target import Target
from jax_cutlass.plan import Labels
from jax_cutlass.primitives.product import Product, product_p, with_spec
from jax_cutlass.primitives.region import region_p
from jax_cutlass.variants.quantized.dequantize import dequantize_p
from jax_cutlass.variants.symmetric.variant import MAX_SIDE, Symmetric, refusal

MIN_SIDE = 256  # A smaller result has too few tiles for any to be saved.
_LEAST_GAIN = 1.15  # With a smaller one by the estimate, a last wave of a few tiles has made the triangle slower.


def with_symmetric_products(program: Program, target: Callable[[], Target], partition: Partition) -> Program:
    """Returns the program with kernels that compute one triangle of each symmetric product that gains by it."""
    if not (regions := list(filter(_may_be_symmetric, program.steps))):
        return program
    opened = {step: inlined(step).steps for step in program.steps if step.primitive is region_p}
    symmetries = Symmetries(each for step in program.steps for each in opened.get(step, [step]))
    trials, replacements = KernelTrials(partition), dict[Step, Step]()
    for region in regions:
        ((place, product),) = ((index, x) for index, x in enumerate(opened[region]) if x.primitive is product_p)
        if not symmetries.has_symmetric_sums(product):
            continue
        own = target_of(region, target())
        if own and own.allows_rewrites and own.gpu and _runs_on_wgmma(product, own):
            changed = _symmetric(region, place, product, symmetries)
            if _is_better(trials.decision(changed, own), trials.decision(region, own)):
                replacements[region] = changed
    return replace(program, steps=[replacements.get(step, step) for step in program.steps])


def _may_be_symmetric(region: Step) -> bool:
    """Returns whether the step is a region with one product, which is square and which a symmetric kernel could run."""
    if region.primitive is not region_p:
        return False
    products = [x for x in region.params["program"].steps if x.primitive in (product_p, dequantize_p)]
    if [x.primitive for x in products] != [product_p] or not dispatch.may_have_kernel(products[0]):
        return False
    spec, sizes, labels = products[0].params["spec"], dispatch.sizes_of(products[0]), square_labels(products[0])
    if not labels or (spec.config and (spec.config.family != "hopper" or refusal(spec.config))):
        return False
    return MIN_SIDE <= sizes[labels[0]] <= MAX_SIDE


def _runs_on_wgmma(product: Step, target: Target) -> bool:
    assert target.gpu
    return len({x.aval.dtype for x in product.inputs}) == 1 and dispatch.math_of(product, target.gpu).on_wgmma


def _symmetric(region: Step, place: int, product: Step, symmetries: Symmetries) -> Step:
    """Returns the region with the symmetric variant for its product, which is the step at this place."""
    spec: Product = product.params["spec"]
    labels, body = square_labels(product), region.params["program"]
    assert labels

    def read(side: int, own: Labels) -> Labels:
        """Returns an operand's labels, with the terms last if it is symmetric. Only 16-bit kernels read either way."""
        terms = [axis for axis, label in enumerate(own) if label not in spec.out]
        if (
            own[-1] != labels[side]
            or len(terms) != 1
            or not symmetries.is_symmetric(product.inputs[side], terms[0], len(own) - 1)
        ):
            return own
        return tuple({own[-1]: own[terms[0]], own[terms[0]]: own[-1]}.get(label, label) for label in own)

    variant = Symmetric(dispatch.sizes_of(product)[labels[0]])
    changed = with_spec(body.steps[place], lhs=read(0, spec.lhs), rhs=read(1, spec.rhs), variant=variant)
    steps = [*body.steps[:place], changed, *body.steps[place + 1 :]]
    return replace(region, params={**region.params, "program": replace(body, steps=steps)})


def _is_better(symmetric: Decision | None, dense: Decision | None) -> bool:
    """Returns whether the symmetric product is to replace the dense one. Its kernel must have all of the epilogue."""
    if not (symmetric and dense and (new := call_of(symmetric)) and (old := call_of(dense))):
        return False
    if new.kernel.tuned or old.kernel.tuned:  # A tuning entry keeps the form that it was timed in.
        return bool(new.kernel.tuned)
    is_whole = new.kernel.fused.steps == old.kernel.fused.steps
    return is_whole and symmetric.call is not None and _gains(estimate.cycles(new.kernel), estimate.cycles(old.kernel))


def _gains(symmetric: float, dense: float) -> bool:
    return symmetric * _LEAST_GAIN <= dense
