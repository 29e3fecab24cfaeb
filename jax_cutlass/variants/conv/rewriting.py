"""Keeps a convolution in the form of a plain product only where that product's kernel is expected to beat cuDNN."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from jax_cutlass.ir.program import Program, Step
from jax_cutlass.lowering import accuracy, dispatch
from jax_cutlass.lowering.dispatch import Decision
from jax_cutlass.lowering.kernel_call import Call
from jax_cutlass.primitives import gain
from jax_cutlass.primitives.product import Product, rewrite_products, with_spec
from jax_cutlass.variants.conv import timing, to_gemm
from jax_cutlass.variants.conv.to_gemm import Rewrite
from jax_cutlass.variants.conv.variant import Conv, why_unmeasured

Plan = tuple[Program, list[Decision]]


def planned(program: Program, plan: Callable[[Program, Mapping[Step, Decision]], Plan]) -> Plan:
    """Plans the program with each convolution in its fastest form on a GPU.

    `plan` takes a program, and the decisions for those of its products that must stay with XLA. Whether a plain product
    gains depends on its kernel and its epilogue. So it is planned first, and if it is declined, the program is planned
    again with the convolution as it was written.
    """
    program, declined = _with_rounding(program), dict[Step, Decision]()
    while True:
        rewritten, rewrites = to_gemm.prepared(program, declined)
        fused, decisions = plan(rewritten, declined)
        count = len(declined)
        for decision in decisions:
            own = [rewrites[x] for x in decision.products if x in rewrites]
            if own and (reason := _why_declined(decision, own)):
                # The tuner can still time the kernel, and an entry for it then decides.
                calls = iter([decision.call or decision.declined])
                for each in own:
                    left = Decision([each.original], reason, declined=next(calls, None), stage=decision.stage)
                    declined[each.original] = left
        if len(declined) == count:
            return fused, decisions


def _with_rounding(program: Program) -> Program:
    """Lets XLA round each convolution's sums to 16 bits, unless a wider result depends on them.

    One that follows from a 16-bit result, as a norm's sums do, sees them rounded anyway.
    """
    results = [x for x in program.outputs if hasattr(x.aval, "dtype") and x.aval.dtype.itemsize > 2]
    exact = set(program.returning(results, given=[x for x in program.outputs if x not in results]).steps)

    def rewrite(step: Step, spec: Product, steps: list[Step]) -> Step:
        if not isinstance(spec.variant, Conv):
            return step
        return with_spec(step, rounds=spec.implementation != "xla" and step not in exact)

    return rewrite_products(program, rewrite)


def _why_declined(decision: Decision, rewrites: list[Rewrite]) -> str | None:
    """Returns why XLA is to have the convolutions that one kernel stands for, which are two for a gate, or None."""
    step, (original, passes) = decision.call or decision.declined, rewrites[0]
    if original.inputs[0].aval.dtype.itemsize == 1:  # XLA would not call cuDNN, and has no better form than the dot.
        return None
    if step is None:
        return decision.fallback
    call: Call = step.params["call"]
    if call.kernel.tuned:  # Its entry chose between the kernel and XLA's dot, and the faster of those is to run.
        return None
    if not call.may_use_xla or accuracy.why_less_accurate(call.spec, call.kernel):
        return decision.fallback
    spec, sizes = original.params["spec"], dispatch.sizes_of(original)
    judged = replace(call.spec, for_gain=spec.for_gain)
    times = timing.times_as_product(call.spec, call.kernel, passes, spec, spec.variant.convolution, sizes)
    # Few channels or features, which are what needs passes, suit cuDNN badly on any GPU.
    unknown = None if passes else why_unmeasured(judged, call.kernel)
    # If the kernel beats cuDNN and was declined all the same, XLA's dot is clearly faster than both, and stays.
    return unknown or gain.judge(judged, call.kernel, times)
