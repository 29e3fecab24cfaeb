"""Leaves an attention to JAX as it is traced, where no GPU could change that.

JAX then saves what it would for its own attention. A primitive's backward pass would compute the scores again.
"""

from dataclasses import dataclass
from typing import Any

from jax.extend import core, source_info_util

from jax_cutlass.attention import reference, scalars
from jax_cutlass.attention.spec import Arrays, Attention, Results
from jax_cutlass.ir import scopes


@dataclass(frozen=True)
class _Mark:
    """An entry of a name stack, which JAX's transformations keep. It says why an attention was left to JAX."""

    reason: str

    def wrap(self, names: list[str]) -> None:
        """Adds no name. JAX calls this to print a name stack."""


def why_unfused(spec: Attention, arrays: Arrays) -> str | None:
    """Returns why the attention runs in XLA on every device, or None if it may not."""
    if spec.implementation == "xla":
        return 'implementation="xla" was asked for'
    dtypes = {x.dtype.name for x in (arrays.query, arrays.key, arrays.value)}
    if dtypes not in ({"bfloat16"}, {"float16"}):
        return f"its arrays are {' and '.join(sorted(dtypes))}, and kernels take bfloat16 or float16"
    if any(x.ndim > len(labels) for x, labels in zip(arrays.operands, spec.score.operands)):
        return "its score function reads a whole array at a place that depends on the score"
    return next(filter(None, map(scalars.refusal, spec.score.program.steps)), None)


def attend(spec: Attention, arrays: Arrays, reason: str) -> Results:
    """Runs the reference, and marks its equations with the reason."""
    stack: Any = (*source_info_util.current_name_stack().stack, _Mark(reason))
    with source_info_util.set_name_stack(source_info_util.NameStack(stack)), scopes.keeping_dtypes([arrays.query]):
        return reference.attend(spec, arrays)


def reason_of(equation: core.JaxprEqn | None) -> str | None:
    """Returns why the equation runs in XLA, if it is part of an attention that was left to JAX."""
    stack: Any = equation.source_info.name_stack.stack if equation else ()
    return next((f"it is part of an attention, and {x.reason}" for x in stack if isinstance(x, _Mark)), None)
