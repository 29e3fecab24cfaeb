"""Finds which products have symmetric sums, by the formulas of their terms.

The term of `x @ x.T` at row i and column j is x[i, k] · x[j, k], which stays the same if i and j change places. So does
that of `(c * a) @ a` if `a` is known to be symmetric. A formula follows elementwise steps and views back to the arrays
that they start from, and is a number that equal formulas share. Floats are taken to multiply in any order, except
before a step such as a comparison, which could turn a rounding into a jump. There formulas are `exact`.
"""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any

import jax.numpy as jnp
from jax.extend import core

from jax_cutlass.epilogue import operations
from jax_cutlass.fusion import stages
from jax_cutlass.fusion.absorbing import is_zero
from jax_cutlass.ir import views
from jax_cutlass.ir.program import DERIVATIVE_CALLS, IDENTITIES, Step, Value, equations
from jax_cutlass.ir.views import Axes
from jax_cutlass.lowering.dispatch import sizes_of
from jax_cutlass.primitives.product import Product, product_p
from jax_cutlass.primitives.variant import DENSE

_MAX_DEPTH = 24  # A value that lies further back counts as an array of its own.
_COMMUTATIVE = ("add", "add_any", "mul", "max", "min", "eq", "ne", "and", "or", "xor")
_CONTINUOUS = (
    *("add", "add_any", "sub", "mul", "div", "neg", "abs", "max", "min", "clamp", "select_n", "convert_element_type"),
    *("exp", "exp2", "expm1", "log", "log1p", "sqrt", "rsqrt", "square", "integer_pow", "tanh", "logistic", "erf"),
    *("jit", "broadcast_in_dim", *DERIVATIVE_CALLS, *IDENTITIES),
)


def square_labels(product: Step) -> tuple[int, int] | None:
    """Returns the labels of the rows and the columns of a dense real product, if those are one each, of one extent."""
    spec: Product = product.params["spec"]
    if spec.variant != DENSE or spec.quantizer or any(x.aval.dtype.kind == "c" for x in product.inputs):
        return None
    sizes, pairs = sizes_of(product), ((spec.lhs, spec.rhs), (spec.rhs, spec.lhs))
    rows, columns = ([x for x in own if x not in other and sizes[x] != 1] for own, other in pairs)
    return (rows[0], columns[0]) if len(rows) == len(columns) == 1 and sizes[rows[0]] == sizes[columns[0]] else None


class Symmetries:
    """Knows the products of a flat list of steps whose sums are symmetric."""

    def __init__(self, steps: Iterable[Step]) -> None:
        self._makers: dict[Value, Step] = {}
        self._pairs: dict[Value, tuple[int, int]] = {}  # The two axes of each symmetric product's result.
        self._numbers: dict[Hashable, int] = {}
        self._known: dict[tuple[Value, Axes, bool], Counter[int]] = {}
        for step in steps:
            self._makers.update(dict.fromkeys(step.outputs, step))
            if step.primitive is product_p and (labels := square_labels(step)):
                spec: Product = step.params["spec"]
                if self._is_unchanged(zip(step.inputs, (spec.lhs, spec.rhs)), *labels):
                    self._pairs[step.outputs[0]] = spec.out.index(labels[0]), spec.out.index(labels[1])

    def has_symmetric_sums(self, product: Step) -> bool:
        return product.outputs[0] in self._pairs

    def is_symmetric(self, value: Value, first: int, second: int) -> bool:
        """Returns whether the value stays the same, but for roundings, if these two axes change places."""
        shape = value.aval.shape
        return shape[first] == shape[second] and self._is_unchanged([(value, tuple(range(len(shape))))], first, second)

    def _is_unchanged(self, arrays: Iterable[tuple[Value, Axes]], one: int, other: int) -> bool:
        """Returns whether the elementwise product of the labelled arrays is the same with the two labels exchanged."""
        given, exchanged, swap = Counter[int](), Counter[int](), {one: other, other: one}
        for value, labels in arrays:
            given += self._factors(value, views.label(value, labels), 0, False)
            exchanged += self._factors(value, views.label(value, [swap.get(x, x) for x in labels]), 0, False)  # type: ignore[arg-type]
        return given == exchanged

    def _factors(self, value: Value, axes: Axes, depth: int, exact: bool) -> Counter[int]:
        """Returns the formulas whose product is the value's element at these labels, each with its power."""
        if (value, axes, exact) not in self._known:
            self._known[value, axes, exact] = self._expanded(value, axes, depth + 1, exact)
        return self._known[value, axes, exact]

    def _expanded(self, value: Value, axes: Axes, depth: int, exact: bool) -> Counter[int]:
        step = self._makers.get(value)
        if step and step.name == "iota":
            return self._formula("iota", value.aval.dtype, axes[step.params["dimension"]])
        if not step or depth > _MAX_DEPTH or not _is_pointwise(step):
            return self._formula(value.key(), axes) if exact else self._array(value, axes)
        if views.is_view(step):
            return self._factors(step.inputs[0], views.backward(step, axes), depth, exact)
        exact = exact or not _is_continuous(step)
        operands = [self._factors(each, views.label(each, axes), depth, exact) for each in step.inputs]
        if step.name == "add" and is_zero(step.inputs[1]):  # `jnp.eye` adds its offset to the rows.
            return operands[0]
        formulas = [self._number(frozenset(each.items())) for each in operands]
        if not exact:
            if step.name == "mul":
                return operands[0] + operands[1]
            if step.name == "div":
                return operands[0] + self._formula("reciprocal", formulas[1])
            if step.name == "neg":
                return operands[0] + self._formula("minus one")
        arguments = sorted(formulas) if step.name in _COMMUTATIVE else formulas
        return self._formula(step.operation(), step.outputs.index(value), *arguments)

    def _array(self, value: Value, axes: Axes) -> Counter[int]:
        if pair := self._pairs.get(value):
            others = (label for axis, label in enumerate(axes) if axis not in pair)
            return self._formula(value, frozenset(axes[axis] for axis in pair), *others)
        return self._formula(value.key(), axes)

    def _formula(self, *parts: Hashable) -> Counter[int]:
        return Counter([self._number(parts)])

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))


def _is_pointwise(step: Step) -> bool:
    return stages.is_elementwise(step) and step.name not in (operations.STACK, operations.UNSTACK)


def _is_continuous(step: Step) -> bool:
    """Returns whether a rounding of the step's inputs moves its results about as little."""
    inner = equations(core.jaxprs_in_params(step.params))
    parts: list[tuple[str, Any]] = [(step.name, step.outputs), *((x.primitive.name, x.outvars) for x in inner)]
    dtypes = (each.aval.dtype for _, results in parts for each in results)
    is_fine = all(jnp.issubdtype(each, jnp.floating) and each.itemsize > 1 for each in dtypes)
    return is_fine and all(name in _CONTINUOUS for name, _ in parts)
