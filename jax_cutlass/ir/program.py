"""A traced function as a flat list of steps, which is easier to cut and rejoin than a jaxpr."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core, source_info_util
from jax.extend.core import primitives

from jax_cutlass.ir import closures, scopes
from jax_cutlass.runtime import jax_internals

REGION = "jax_cutlass_region"  # This names the primitive of primitives/region.py, which calls a program.
# These calls mean no more than their body once nothing is left to differentiate.
DERIVATIVE_CALLS = ("custom_jvp_call", "custom_vjp_call", "remat2")
IDENTITIES = ("copy", "name", "stop_gradient")  # These too mean nothing once JAX's transformations are done.
DOTS = ("dot_general", "ragged_dot_general", "conv_general_dilated")
SCALED_MATMUL = "scaled_matmul_wrapper"  # This names the primitive of `jax.nn.scaled_matmul`.
PRODUCTS = (REGION, "jax_cutlass_product", "jax_cutlass_grouped")
_PLAIN_CALLS = ("jit", "closed_call")


@dataclass(eq=False, slots=True)
class Value:
    """An array in a program, compared by identity. `aval` is its type, and `constant` its value if that is known."""

    aval: Any
    constant: Any = None

    def key(self) -> Hashable:
        """Returns the value itself, or a key that is equal for equal constants. Those on a device are not read."""
        if self.constant is None:
            return self
        if isinstance(self.constant, jax.Array):
            return self.aval, id(self.constant)
        return self.aval, np.asarray(self.constant).tobytes()


@dataclass(eq=False, slots=True)
class Step:
    """One application of a primitive. `origin` is the jaxpr equation that it came from, if there is one."""

    primitive: core.Primitive
    params: Mapping[str, Any]
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    origin: core.JaxprEqn | None = field(default=None, repr=False)

    @property
    def name(self) -> str:
        return self.primitive.name

    def reading(self, inputs: Sequence[Value]) -> "Step":
        """Returns a copy of the step that has these inputs. It takes a fraction of the time of `replace`."""
        return type(self)(self.primitive, self.params, inputs, self.outputs, self.origin)

    def bind(self, *args: Any) -> Any:
        """Applies the primitive to the arguments, in the context in which the step was traced."""
        params = self.primitive.get_bind_params(dict(self.params))
        with scopes.keeping_dtypes(value.aval for value in (*self.inputs, *self.outputs)):
            if self.origin is None:
                return self.primitive.bind(*args, **params)
            with self.origin.ctx.manager, source_info_util.user_context(self.origin.source_info.traceback):
                return self.primitive.bind(*args, **params)

    def operation(self) -> Hashable:
        """Returns a key that is equal for steps that compute the same from the same inputs."""
        if self.name in DERIVATIVE_CALLS:  # JAX traces the body anew for each call.
            inputs = [Value(value.aval) for value in self.inputs]
            call = Step(self.primitive, self.params, inputs, self.outputs)
            return Program(inputs, [call], self.outputs).undifferentiable().signature()
        return self.primitive, tuple(self.params.items())


@dataclass(frozen=True, eq=False)
class Program:
    """A function as a list of steps, in an order in which they can run."""

    inputs: Sequence[Value]
    steps: Sequence[Step]
    outputs: Sequence[Value]

    def __repr__(self) -> str:
        return f"Program({' '.join(step.name for step in self.steps)})"

    def __call__(self, *args: Any) -> list[Any]:
        return self.run(args, {})

    def run(self, args: Sequence[Any], overrides: Mapping[core.Primitive, Callable[..., Any]]) -> list[Any]:
        """Evaluates the steps. An override is called in place of its primitive, with the same arguments."""
        known = dict(zip(self.inputs, args, strict=True))
        for step in self.steps:
            operands = [known.get(value, value.constant) for value in step.inputs]
            override = overrides.get(step.primitive)
            result = override(*operands, **step.params) if override else step.bind(*operands)
            known.update(zip(step.outputs, result if step.primitive.multiple_results else [result]))
        return [known.get(value, value.constant) for value in self.outputs]

    def returning(self, outputs: Sequence[Value], given: Collection[Value] = (), effects: bool = False) -> "Program":
        """Returns a program with only the steps and inputs that `outputs` need.

        Values in `given` become inputs if they are needed. With `effects`, the steps that have effects stay too.
        """
        needed, steps, cut = set(outputs), [], set(given)
        for step in reversed(self.steps):
            is_read = not needed.isdisjoint(step.outputs) and not (cut and cut >= needed.intersection(step.outputs))
            if is_read or (effects and has_effects(step)):
                steps.append(step)
                needed.update(step.inputs)
        inputs = [value for value in dict.fromkeys([*self.inputs, *given]) if value in needed]
        return Program(inputs, steps[::-1], outputs)

    def pruned(self) -> "Program":
        """Returns the program without its dead steps, and with the same inputs."""
        return Program(self.inputs, self.returning(self.outputs, effects=True).steps, self.outputs)

    def downstream(self, sources: Iterable[Value]) -> set[Value]:
        """Returns the sources and every value that depends on one of them."""
        reached = set(sources)
        for step in self.steps:
            if not reached.isdisjoint(step.inputs):
                reached.update(step.outputs)
        return reached

    def consumers(self) -> Mapping[Value, list[Step]]:
        """Maps each value to the steps that read it."""
        found = defaultdict(list)
        for step in self.steps:
            for value in dict.fromkeys(step.inputs):
                found[value].append(step)
        return found

    def readers(self) -> Counter[Value]:
        """Counts how many times each value is read or returned."""
        return Counter([*(value for step in self.steps for value in step.inputs), *self.outputs])

    def avals(self) -> list[Any]:
        """Returns the types of all the values that the program reads or computes."""
        return [value.aval for step in self.steps for value in (*step.inputs, *step.outputs)]

    def makers(self) -> dict[Value, Step]:
        """Maps each computed value to the step that computes it."""
        return {value: step for step in self.steps for value in step.outputs}

    def substituted(self, substitute: Callable[[Step, list[Step]], Sequence[Value] | None]) -> "Program":
        """Returns the program with `substitute(step, steps)` in place of each step's results. None keeps the step.

        The function sees the step with its inputs already substituted, and appends any steps that it needs to `steps`.
        """
        steps: list[Step] = []
        renamed: dict[Value, Value] = {}
        for step in self.steps:
            step = step.reading([renamed.get(value, value) for value in step.inputs])
            if (results := substitute(step, steps)) is None:
                steps.append(step)
            else:
                renamed.update(zip(step.outputs, results))
        return Program(self.inputs, steps, [renamed.get(value, value) for value in self.outputs])

    def undifferentiable(self) -> "Program":
        """Returns an equivalent program in which each function with a custom derivative is replaced by its body.

        An iota becomes a broadcast vector, which a kernel can read in place of a matrix.
        """

        def expanded(step: Step, steps: list[Step]) -> list[Value] | None:
            if step.name == "iota" and len(step.params["shape"]) > 1 and step.params["sharding"] is None:
                with scopes.keeping_dtypes([step.outputs[0].aval]):
                    return _flatten(_broadcast_iota(**step.params), [], steps, ())
            if step.name in DERIVATIVE_CALLS:
                return _flatten(_body(step.params), step.inputs, steps, _PLAIN_CALLS + DERIVATIVE_CALLS)
            return None

        return self.substituted(expanded).pruned()

    def merged(self, kind: Callable[[Step], Hashable]) -> "Program":
        """Returns the program with common subexpressions eliminated among steps of one `kind`, unless that is false."""
        seen: dict[Hashable, Step] = {}

        def earlier(step: Step, _: list[Step]) -> Sequence[Value] | None:
            operands = map(Value.key, step.inputs)
            first = seen.setdefault((own, step.operation(), *operands), step) if (own := kind(step)) else step
            return None if first is step else first.outputs

        return self.substituted(earlier).pruned()

    def signature(self) -> Hashable:
        """Returns a key that is equal for programs that were traced separately and have the same steps and options."""
        numbers: dict[Value, int] = {}

        def describe(value: Value) -> Hashable:
            return (numbers.setdefault(value, len(numbers)), value.aval) if value.constant is None else value.key()

        inputs = tuple(map(describe, self.inputs))
        steps = tuple(
            (x.primitive, tuple(x.params.items()), x.origin and x.origin.ctx, *map(describe, (*x.inputs, *x.outputs)))
            for x in self.steps
        )
        return inputs, steps, tuple(map(describe, self.outputs))


class Order:
    """Tracks the last of some numbered events that each value waits for. An effect also waits for the previous one."""

    def __init__(self) -> None:
        self.latest: dict[Value, int] = {}
        self._effect = -1

    def place(self, step: Step) -> int:
        """Records the step, and returns the number of the last event that it waits for, or -1 if there is none."""
        index = max([self.latest.get(value, -1) for value in step.inputs] or [-1])
        if has_effects(step):
            index = self._effect = max(index, self._effect)
        self.latest.update(dict.fromkeys(step.outputs, index))
        return index


def equations(jaxprs: Iterable[core.Jaxpr]) -> Iterator[core.JaxprEqn]:
    """Yields the equations of the jaxprs and of all that are nested in them, visiting each jaxpr once."""
    pending, seen = list(jaxprs), set[core.Jaxpr]()
    for jaxpr in pending:
        for equation in () if jaxpr in seen else jaxpr.eqns:
            yield equation
            pending += core.jaxprs_in_params(equation.params)
        seen.add(jaxpr)


def holds(jaxprs: Iterable[core.Jaxpr], names: Collection[str]) -> bool:
    """Returns whether a primitive with one of the names occurs in the jaxprs, at any depth."""
    return any(equation.primitive.name in names for equation in equations(jaxprs))


def enclose(steps: Sequence[Step], outputs: Sequence[Value]) -> Program:
    """Returns a program of these steps, whose inputs are the non-constant values that they read and do not make."""
    made = {value for step in steps for value in step.outputs}
    read = (value for step in steps for value in step.inputs if value not in made and value.constant is None)
    return Program(list(dict.fromkeys(read)), steps, outputs)


def has_effects(step: Step) -> bool:
    return bool(step.origin and step.origin.effects)


def conversion(source: Value, result: Value) -> Step:
    """Returns a step that casts `source` to the dtype of `result`."""
    params = {"new_dtype": result.aval.dtype, "weak_type": False, "sharding": None}
    return Step(primitives.convert_element_type_p, params, [source], [result])


def cast(source: Value, dtype: Any, steps: list[Step]) -> Value:
    """Appends a step that casts the value to the dtype. Returns its result."""
    steps.append(conversion(source, Value(source.aval.update(dtype=np.dtype(dtype), weak_type=False))))
    return steps[-1].outputs[0]


def trace(function: Callable[..., Sequence[Any]], avals: Sequence[Any]) -> tuple[Program, list[Any]]:
    """Returns the function as a program, and the arrays that it closed over, which are the program's first inputs."""
    closed = closures.make_jaxpr(function, avals)
    inputs = [Value(aval) for aval in closed.in_avals]
    steps: list[Step] = []
    outputs = _flatten(closed, inputs, steps, _PLAIN_CALLS)
    program = Program(inputs, steps, outputs).pruned()

    used = dict.fromkeys([*(value for step in program.steps for value in step.inputs), *outputs])
    captured = [value for value in used if isinstance(value.constant, jax.Array) or np.ndim(value.constant)]
    arrays = [value.constant for value in captured]
    for value in captured:
        value.constant = None
    return replace(program, inputs=captured + inputs), arrays


def _broadcast_iota(dtype: Any, shape: tuple[int, ...], dimension: int, **_: Any) -> Any:
    return jax.make_jaxpr(lambda: lax.broadcast_in_dim(lax.iota(dtype, shape[dimension]), shape, [dimension]))()


def _body(params: Mapping[str, Any]) -> Any:
    body = params["jaxpr" if "jaxpr" in params else "call_jaxpr"]
    return body if hasattr(body, "consts") else core.ClosedJaxpr(body, ())


def _is_light_checkpoint(equation: core.JaxprEqn) -> bool:
    """Returns whether the equation is a `jax.checkpoint` that holds no product and has not been differentiated.

    Such a checkpoint can be inlined, since a region recomputes all work but its products anyway.
    """
    is_new = equation.primitive.name == "remat2" and not equation.params["differentiated"]
    return is_new and not holds(core.jaxprs_in_params(equation.params), DOTS + PRODUCTS)


def _with_plain_name(equation: core.JaxprEqn) -> core.JaxprEqn:
    """Returns the equation, with the primitive `name` in place of the `checkpoint_name` of `jax_remat3`."""
    if (name := jax_internals.checkpoint_name_of(equation)) is None:
        return equation
    return equation.replace(primitive=primitives.name_p, params={"name": name})


def inline(program: Program, inputs: Sequence[Value], steps: list[Step]) -> list[Value]:
    """Appends a copy of the program's steps. Returns its outputs."""
    values = dict(zip(program.inputs, inputs, strict=True))

    def copies(originals: Sequence[Value]) -> list[Value]:
        return [values.get(x) or values.setdefault(x, Value(x.aval, x.constant)) for x in originals]

    steps += [type(x)(x.primitive, x.params, copies(x.inputs), copies(x.outputs), x.origin) for x in program.steps]
    return copies(program.outputs)


def emit(function: Callable[..., Any], inputs: Sequence[Value], like: Step, steps: list[Step]) -> list[Value]:
    """Appends the steps of one of the library's own functions, traced in the context of `like`. Returns its outputs."""
    avals = [value.aval for value in inputs]
    with like.origin.ctx.manager if like.origin else contextlib.nullcontext(), scopes.as_traced(avals):
        traced, captured = trace(function, avals)
    return inline(traced, [*(Value(jax.typeof(x), x) for x in captured), *inputs], steps)


def reshaped(value: Value, shape: tuple[int, ...], like: Step, steps: list[Step]) -> Value:
    """Returns the value in this shape. If that takes a step, it is appended in the context of `like`."""
    return value if value.aval.shape == shape else emit(lambda x: [lax.reshape(x, shape)], [value], like, steps)[0]


def _flatten(closed: Any, inputs: Sequence[Value], steps: list[Step], calls: Collection[str]) -> list[Value]:
    """Appends the steps of a closed jaxpr, and of the regions and `calls` in it. Returns its outputs."""
    jaxpr = closed.jaxpr
    values = {var: Value(var.aval, constant) for var, constant in zip(jaxpr.constvars, closed.consts)}
    values.update(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> Value:
        return Value(atom.aval, atom.val) if isinstance(atom, core.Literal) else values[atom]

    for equation in map(_with_plain_name, jaxpr.eqns):
        operands = [read(atom) for atom in equation.invars]
        if equation.primitive.name in calls or _is_light_checkpoint(equation):
            results = _flatten(_body(equation.params), operands, steps, calls)
        elif equation.primitive.name == REGION:
            results = inline(equation.params["program"], operands, steps)
        else:
            results = [Value(var.aval) for var in equation.outvars]
            steps.append(Step(equation.primitive, equation.params, operands, results, equation))
        values.update(zip(equation.outvars, results))
    return [read(atom) for atom in jaxpr.outvars]
