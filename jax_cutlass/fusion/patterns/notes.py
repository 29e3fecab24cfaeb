"""Records what became of a pattern, for `explain`.

Patterns are replaced while a function is traced, and JAX may reuse that trace. So a note is an entry of an equation's
name stack, as a mark is, and lasts as long as the equation does.
"""

from dataclasses import dataclass, replace
from typing import Any

from jax.extend import core
from jax.extend.source_info_util import NameStack

from jax_cutlass.fusion import scope
from jax_cutlass.ir.program import Step


@dataclass(frozen=True)
class Note:
    """An entry of a name stack. `explain` prints it as "The <subject> at <source line> <outcome>."."""

    subject: str
    outcome: str

    def wrap(self, names: list[str]) -> None:
        """Adds no name. JAX calls this to print a name stack."""


def noted(equation: core.JaxprEqn, note: Note) -> core.JaxprEqn:
    """Returns the equation with the note, in place of any that an inner fused function left on the same subject."""
    stack: Any = equation.source_info.name_stack.stack
    kept: Any = [entry for entry in stack if not (isinstance(entry, Note) and entry.subject == note.subject)]
    return scope.renamed(equation, NameStack((*kept, note)))  # type: ignore[arg-type]


def notes_of(equation: core.JaxprEqn) -> list[Note]:
    stack: Any = equation.source_info.name_stack.stack
    return [entry for entry in stack if isinstance(entry, Note)]


def with_note(step: Step, subject: str, outcome: str) -> Step:
    assert step.origin
    return replace(step, origin=noted(step.origin, Note(subject, outcome)))


def named(step: Step) -> str:
    """Returns the words for a step that is in a pattern's way."""
    if step.name in ("custom_jvp_call", "custom_vjp_call"):
        name = step.params["call_jaxpr"].jaxpr.debug_info.func_name
        return f"a function with a custom derivative, {name}: call its .fun instead, if the true derivative will do"
    return {"remat2": "a checkpoint", "name": "checkpoint_name", "jit": "a jit"}.get(step.name, step.name)
