"""Names a pass of attention for the tuning file. Stored files hold these names, so a change needs a migration."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_cutlass.attention.passes import FIRST_OPERAND, Backward, Forward, Pass
from jax_cutlass.attention.spec import BATCH, GROUP, HEAD, KEY, QUERY, SCORES
from jax_cutlass.backends.key import counted
from jax_cutlass.ir.program import Program
from jax_cutlass.plan.layout import Labels
from jax_cutlass.runtime import environment

_LETTERS = dict(zip(SCORES, "bhgqk"))


def key_of(work: Pass, inputs: Sequence[Any]) -> str:
    """Returns a key such as "attention bfloat16 batch=2 heads=8 key_heads=8 queries=64 keys=64 width=64 ... mask=ge".

    As in a product's key, the score function counts by its arrays and operations. A mask also counts by its whole
    numbers, such as the size of a window, since they decide how many blocks are skipped.
    """
    spec, arrays = work.spec, work.arrays(inputs)
    extents, width, value_width = arrays.extents(spec), arrays.query.shape[-1], arrays.value.shape[-1]

    def axes(labels: Labels) -> str:
        return "".join(_LETTERS[label] for label in labels if extents[label] > 1)

    program = spec.score.program.undifferentiable()
    score, mask = program.returning(program.outputs[:1]), program.returning(program.outputs[1:])
    operands = [f"{x.dtype.name}[{axes(labels)}]" for x, labels in zip(arrays.operands, spec.score.operands)]
    moving = work.moving if isinstance(work, Backward) else ()
    gradients = [name for index, name in enumerate(operands, FIRST_OPERAND) if index in moving]
    parts = (
        "attention_backward" if isinstance(work, Backward) else "attention",
        arrays.query.dtype.name,
        f"batch={extents[BATCH]} heads={extents[HEAD] * extents[GROUP]} key_heads={extents[HEAD]}",
        f"queries={extents[QUERY]} keys={extents[KEY]} width={width}",
        value_width != width and f"value_width={value_width}",
        f"layout={','.join(map(axes, (spec.query, spec.key, spec.value, spec.out)))}",
        environment.batch_invariant() and "invariant",
        isinstance(work, Forward) and work.has_remainder and "training",
        isinstance(work, Backward) and spec.is_precise and "precise",
        work.has_sinks and "sinks",
        operands and f"in={','.join(sorted(operands))}",
        _operations(score) and f"ops={_operations(score)}",
        spec.score.fill is not None and f"mask={_operations(mask) or 'given'}",
        _integers(mask) and f"limits={_integers(mask)}",
        gradients and f"gradients={','.join(sorted(gradients))}",
    )
    return " ".join(part for part in parts if part and isinstance(part, str))


def _operations(program: Program) -> str:
    return counted(Counter(step.name for step in program.steps if step.name != "convert_element_type"))


def _integers(program: Program) -> str:
    constants = (x for x in program.readers() if x.constant is not None and jnp.issubdtype(x.aval.dtype, jnp.integer))
    return ",".join(map(str, sorted({np.asarray(x.constant).item() for x in constants})))
