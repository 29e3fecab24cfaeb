"""Narrows a small array before it is broadcast, so that an epilogue reads it in place of a full-size copy.

The derivative of a 16-bit `sum`, such as a softmax's, broadcasts its cotangent in float32 and rounds it afterwards.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from jax_cutlass.epilogue import operations
from jax_cutlass.fusion.idioms.steps import epilogue_values, is_fused, is_typed_whole
from jax_cutlass.ir.program import Program, Step, Value


def with_casts_before_broadcasts(program: Program) -> Program:
    """Returns the program with each such cast before its broadcast, where an epilogue could read the result."""
    makers = program.makers()
    late = {step.outputs[0] for step in program.steps if _casts_broadcast(step, makers)}
    if late:
        late &= {x for value in epilogue_values(program) for x in makers[value].inputs}

    def exchanged(cast: Step, steps: list[Step]) -> Sequence[Value] | None:
        if late.isdisjoint(cast.outputs):
            return None
        broadcast, result = makers[cast.inputs[0]], cast.outputs[0].aval
        small = Value(broadcast.inputs[0].aval.update(dtype=result.dtype, weak_type=result.weak_type))
        steps.append(replace(cast, params={**cast.params, "sharding": None}, inputs=broadcast.inputs, outputs=[small]))
        steps.append(replace(broadcast, inputs=[small], outputs=cast.outputs))
        return cast.outputs

    return program.substituted(exchanged).pruned() if late else program


def _casts_broadcast(step: Step, makers: Mapping[Value, Step]) -> bool:
    """Returns whether the step casts repeated elements to a dtype that is no wider. A kernel widens as it loads."""
    if step.name != "convert_element_type" or operations.widens(step):
        return False
    maker = makers.get(step.inputs[0])
    if maker is None or maker.name != "broadcast_in_dim":
        return False
    is_plain = all(is_fused(each) and is_typed_whole(each) for each in (maker, step))
    return is_plain and maker.inputs[0].aval.size < step.inputs[0].aval.size
