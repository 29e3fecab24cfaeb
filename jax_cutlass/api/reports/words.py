"""Names the work of an epilogue as the user wrote it, such as "bias" and "gelu" for a dozen primitives."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from pathlib import Path
from typing import Any

from jax.extend import core

from jax_cutlass.api.reports import origins
from jax_cutlass.epilogue import operations
from jax_cutlass.fusion.decisions import Located
from jax_cutlass.ir import views
from jax_cutlass.ir.program import Program, Step, Value

_SILENT = ("convert_element_type", "reduce_precision", "reshape", operations.STACK, operations.UNSTACK)
_PLAIN_NAMES = {"add_any": "add", "mul": "multiply", "sub": "subtract", "div": "divide", "select_n": "where"}
_PLAIN_NAMES |= {"logistic": "sigmoid", "integer_pow": "power"}
_PLAIN_NAMES |= {operations.EXPONENTIALS: "logsumexp", operations.MOMENTS: "variance"}


class Vocabulary:
    """Names the epilogues of one traced function."""

    def __init__(self, traced: core.Jaxpr) -> None:
        # The steps of a function with a custom derivative, such as relu, do not have its name in their tracebacks.
        self._calls: dict[Hashable, set[str]] = defaultdict(set)
        for step, _ in origins.walk(traced):
            if step.name in ("custom_jvp_call", "custom_vjp_call"):
                name = step.params["call_jaxpr"].jaxpr.debug_info.func_name
                self._calls[_call_site(step)].add(name)

    def epilogue(self, decision: Located) -> tuple[str, ...]:
        """Returns the words for the epilogue of the decision's kernel, whether that runs or was declined."""
        if (call := decision.call or decision.declined) is None:
            return ()
        words = self.words(decision.products, Program((), decision.stage, ()).returning(call.outputs).steps)
        is_loss = (
            origins.is_of_loss(decision.products[0].origin) and origins.phase_of([decision.equation]) != "backward"
        )
        return ("cross_entropy",) if words and is_loss else words

    def words(self, products: Sequence[Step], steps: Sequence[Step]) -> tuple[str, ...]:
        """Returns the words for the steps that the kernel of these products runs too."""
        own = {value for step in (*products, *steps) for value in step.outputs}
        around = {frame.function_name for step in products for frame in origins.frames_of(step.origin)}
        working = (step for step in steps if step.name not in _SILENT and not views.is_view(step))
        return tuple(dict.fromkeys(self._word(step, own, around) for step in working))

    def _word(self, step: Step, own: Collection[Value], around: Collection[str]) -> str:
        """Names a step by the function that it comes from, unless the product comes from inside that too.

        `own` holds the values that depend on the product, and `around` the functions of the product's traceback.
        """
        if step.name in ("argmax", "argmin"):
            return step.name
        frame = origins.jax_frame(step.origin)
        called = _as_word(frame.function_name) if frame else None
        if called and Path(frame.file_name).parent.name == "nn":
            return called
        if len(calls := self._calls.get(_call_site(step), ())) == 1 and (word := _as_word(*calls)):
            return word
        others = [value.aval for value in step.inputs if value not in own]
        is_small = len(others) == 1 and others[0].size != step.outputs[0].aval.size
        if step.name == "add" and len(others) == 1 and others[0].ndim:
            return "bias" if is_small else "residual"
        if helper := _helper(step, around):
            return helper
        if is_small and (step.name == "mul" or (step.name == "div" and step.inputs[0] in own)):
            return "scale"
        return _PLAIN_NAMES.get(step.name) or called or step.name.removeprefix("reduce_")


def _helper(step: Step, around: Collection[str]) -> str | None:
    """Returns the name of the function or the layer that called JAX for the step, unless it is around the product."""
    for frame in origins.frames_of(step.origin):
        if (package := origins.package_of(frame.file_name)) != "jax":
            is_helper = frame.function_name not in around and package not in ("jax_cutlass", "python")
            return _as_word(origins.function_of(frame)) if is_helper else None
    return None


def _call_site(step: Step) -> Hashable:
    """Returns a key that is equal for all steps that one call into JAX made, with their derivatives."""
    traceback: Any = step.origin and step.origin.source_info.traceback
    frames = tuple(zip(*traceback.raw_frames())) if traceback else ()
    outer = itertools.dropwhile(lambda x: origins.package_of(x[0].co_filename) in ("jax", "jax_cutlass"), frames)
    return tuple(outer) or frames


def _as_word(function: str) -> str | None:
    """Returns a function's name, unless it is a lambda's or that of one of JAX's wrappers for operators."""
    return function.strip("_") if function.isidentifier() else None
