"""Reads where an equation comes from, in its name stack and its traceback.

JAX starts both afresh inside each call and each loop. So a place is given as the equations of those, outermost first,
followed by the equation itself.
"""

import functools
import re
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jax.extend import core

from jax_cutlass.api.reports.operation import Phase
from jax_cutlass.fusion import scope
from jax_cutlass.fusion.patterns.notes import Note, notes_of
from jax_cutlass.ir.program import REGION, Program, Step
from jax_cutlass.loss import cross_entropy

# Lines of these are not the user's: one in a library of layers would be the same for every layer of a model.
_LIBRARIES = ("jax", "jax_cutlass", "flax", "equinox", "haiku", "keras", "optax", "einops")
_RECOMPUTED = "rematted_computation"
_WRITTEN = "was recognised, but its logits are written for the gradient of an array in them, such as a temperature"


def scope_of(equations: Sequence[core.JaxprEqn]) -> str:
    """Returns the path of the named scopes, without JAX's transformations or the subscripts of an `einsum`."""
    names = re.sub(r"\w+\(|\)", "", _names(equations)).split("/")
    return "/".join(name for name in names if name not in ("", "checkpoint", _RECOMPUTED) and "," not in name)


def phase_of(equations: Sequence[core.JaxprEqn]) -> Phase:
    names = _names(equations)
    return "recomputed" if _RECOMPUTED in names else "backward" if "transpose(" in names else "forward"


def is_repair(equations: Sequence[core.JaxprEqn]) -> bool:
    """Returns whether the equation is in the branch of a loss that runs only for extreme logits."""
    return scope_of(equations[-1:]).startswith("repair") and is_of_loss(equations[-1])


def is_of_loss(equation: core.JaxprEqn | None) -> bool:
    """Returns whether the equation is one of the library's own cross-entropy."""
    return any(frame.file_name == cross_entropy.__file__ for frame in frames_of(equation))


def _names(equations: Sequence[core.JaxprEqn]) -> str:
    return "/".join(str(each.source_info.name_stack) for each in equations)


def source_of(equations: Sequence[core.JaxprEqn]) -> str:
    """Returns the innermost line of the user's code, or "" if there is none."""
    frames = (frame for each in reversed(equations) for frame in frames_of(each))
    frame = next((frame for frame in frames if package_of(frame.file_name) is None), None)
    return f"{Path(frame.file_name).name}:{frame.line_num} in {function_of(frame)}" if frame else ""


def frames_of(equation: core.JaxprEqn | None) -> Sequence[Any]:
    """Returns the frames of the equation's traceback, innermost first."""
    traceback: Any = equation and equation.source_info.traceback
    return traceback.frames if traceback else ()


def function_of(frame: Any) -> str:
    """Returns the name of the frame's function. That of a `__call__` is its class."""
    return frame.function_name.rpartition("<locals>.")[2].removesuffix(".__call__")


@functools.lru_cache(maxsize=1024)
def package_of(file: str) -> str | None:
    """Returns "python" or the library that a file belongs to, or None if it is the user's."""
    path = Path(file)
    for name in _LIBRARIES:
        if any(path.is_relative_to(folder) for folder in getattr(sys.modules.get(name), "__path__", ())):
            return name
    return "python" if path.parent == Path(sysconfig.get_path("stdlib")) else None


def jax_frame(equation: core.JaxprEqn | None) -> Any:
    """Returns the frame of the JAX function that the user called to make the equation, or None."""
    found = None
    for frame in frames_of(equation):
        if package_of(frame.file_name) != "jax":
            break
        path = Path(frame.file_name)
        if path.parent.name in ("lax", "nn", "numpy", "ops", "random", "scipy") or path.stem == "random":
            found = frame
    return found


def primitive_name(step: Step) -> str:
    """Returns the name of the step's primitive, with that of the JAX function that the user called for it."""
    frame = jax_frame(step.origin)
    called = frame.function_name.lstrip("_") if frame else ""
    return f"{step.name} in {called}" if called.isidentifier() and called != step.name else step.name


def notes_in(jaxpr: core.Jaxpr) -> tuple[str, ...]:
    """Returns a sentence for each pattern that `fuse` has met in a traced function, such as a loss."""
    equations = (step.origin for step, _ in walk(jaxpr) if step.origin)
    found: dict[tuple[Note, Any], list[core.JaxprEqn]] = {}
    for equation in equations:
        for note in notes_of(equation):
            found.setdefault((note, equation.source_info.traceback), []).append(equation)
    return tuple(dict.fromkeys(_sentence(note, noted) for (note, _), noted in found.items()))


def _sentence(note: Note, equations: Sequence[core.JaxprEqn]) -> str:
    """Words a note. Only JAX's derivative of a recognised loss shows whether that needs its logits after all."""
    bodies = (body for each in equations for body in core.jaxprs_in_params(each.params))
    scopes = (_names([step.origin]) for body in bodies for step, _ in walk(body) if step.origin)
    outcome = _WRITTEN if any("written_logits" in names for names in scopes) else note.outcome
    place = source_of(equations[-1:])
    return f"The {note.subject}{f' at {place}' if place else ''} {outcome}."


def walk(jaxpr: core.Jaxpr) -> Iterator[tuple[Step, bool]]:
    """Yields the steps of a jaxpr at every depth, those of regions too, and whether each is in a fused function."""
    seen: set[tuple[Any, bool]] = set()
    pending: list[tuple[Any, bool]] = [(jaxpr, False)]
    for code, inherited in pending:
        if (code, inherited) in seen:
            continue
        seen.add((code, inherited))
        is_program = isinstance(code, Program)
        for step in code.steps if is_program else (Step(x.primitive, x.params, (), (), x) for x in code.eqns):
            is_fused = inherited or scope.choice_of(step.origin) is not None
            yield step, is_fused
            inner = [step.params["program"]] if step.name == REGION else core.jaxprs_in_params(step.params)
            pending += ((each, is_fused) for each in inner)
