"""Defines the primitive of a chain. Only lowering makes one, so it needs no rule for any transformation."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core

from jax_cutlass.attention.dispatch import Route
from jax_cutlass.chains.call import ChainCall
from jax_cutlass.chains.stages import AttentionStage, Chain
from jax_cutlass.ir.program import Program, Step
from jax_cutlass.lowering import outdated_entries
from jax_cutlass.lowering.dispatch import Decision
from jax_cutlass.lowering.target import Target
from jax_cutlass.plan import Problem

chain_p = core.Primitive("jax_cutlass_chain")  # Its one parameter is `chain`.
chain_p.multiple_results = True


@chain_p.def_abstract_eval
def _abstract_eval(*_: Any, chain: Chain) -> list[Any]:
    return [value.aval for value in chain.program.outputs]


def plan(chain: Chain, target: Target) -> tuple[Program, list[Decision]]:
    """Returns a program of one step, whose parameters are those of `run`, and a decision for each of its operations."""
    reason = target.why_none if target.gpu is None else None
    inputs, outputs = chain.program.inputs, chain.program.outputs
    step = Step(chain_p, {"chain": chain, "call": None if reason else ChainCall.of(chain)}, inputs, outputs)
    decisions = []
    for stage in chain.stages:
        if isinstance(stage, AttentionStage):
            own = stage.step
            params = {**own.params, "route": Route(chain.gpu, None), "planned": stage.planned}
            decisions.append(Decision([Step(own.primitive, params, own.inputs, own.outputs, own.origin)], reason))
        else:
            decisions += [Decision([member.product.step], reason) for member in stage.members]
    for rows, columns, terms in {member.product.shape for member in chain.members}:
        outdated_entries.warn_replanned(
            Problem(rows, columns, terms), chain.gpu, "fuse now runs the product in a chain"
        )
    return Program(inputs, [step], outputs), decisions


def run(*operands: jax.Array, chain: Chain, call: ChainCall | None, is_steady: bool) -> Sequence[jax.Array]:
    """Runs the chain's kernels, or on another platform the steps that it was made of."""
    return call.trace(operands, is_steady) if call else chain.program(*operands)
