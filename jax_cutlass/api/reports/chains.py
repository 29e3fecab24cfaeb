"""Says what `explain` lists of a product in a chain."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

from jax_cutlass.api.reports.flops import flops_of
from jax_cutlass.api.reports.operation import Operation
from jax_cutlass.api.reports.words import Vocabulary
from jax_cutlass.chains import steps
from jax_cutlass.chains.call import ChainCall
from jax_cutlass.chains.kernels.tiling import tiling_of
from jax_cutlass.chains.stages import Chain, ProductStage
from jax_cutlass.fusion.decisions import Located
from jax_cutlass.ir.program import Step, Value
from jax_cutlass.lowering import dispatch
from jax_cutlass.runtime.compiler import Source, build


def operation(decision: Located, vocabulary: Vocabulary, compile: bool, **common: Any) -> Operation:
    """Returns the operation, given the fields that say where it is in the program."""
    chain, (step,) = decision.equation.params["chain"], decision.products
    stage = chain.stages[number := chain.homes[step.outputs[0]]]
    (member,) = (each for each in stage.members if each.product.step is step)
    outputs, others = member.outputs, len(stage.members) - 1
    after = vocabulary.words([step], _computing(chain, number, [*outputs.stores, *(x.source for x in outputs.updates)]))
    before = vocabulary.words([step], _computing(chain, number, [member.product.left]))
    launch = f"in a chain of {len(chain.stages)} stages" + (f", in one launch with {others} more" if others else "")
    return Operation(
        description=dispatch.describe(step),
        path="cutlass",
        chain=launch + (f", after {', '.join(before)}" if before else ""),
        flops=common["repeats"] * flops_of(step),
        epilogue=(*after, "an update in place") if outputs.updates else after,
        details=tuple(_details(chain, stage, compile)),
        **common,
    )


def _computing(chain: Chain, number: int, values: Iterable[Value]) -> list[Step]:
    """Returns the steps by which a stage computes the values, other than its products and those that only move."""
    found: dict[Step, None] = {}

    def visit(value: Value) -> None:
        step = chain.makers.get(value)
        if step and step not in found and not chain.loads(value, number) and steps.is_computable(step):
            for source in step.inputs:
                visit(source)
            found[step] = None

    for value in values:
        visit(value)
    # An argmax has become several steps, all of which have its traceback.
    traceback = {step: step.origin and step.origin.source_info.traceback for step in found}
    divided = [traceback[step] for step in found if step.name.startswith("arg")]
    own = (step for step in found if step.name.startswith("arg") or traceback[step] not in divided)
    return [step for step in own if not steps.is_move(step)]


@functools.lru_cache(maxsize=1)
def _source_of(chain: Chain) -> Source:
    return ChainCall.of(chain).source


def _details(chain: Chain, stage: ProductStage, compile: bool) -> Iterator[str]:
    tiling = tiling_of(stage, chain.gpu)
    yield f"{tiling}, on {tiling.weight.dtype} weights"
    if compile:
        source = _source_of(chain)
        binary = build(source)
        yield f"compiled: {source.name}, {len(binary.cubin)} bytes, {binary.spilled_bytes} bytes spilled"
