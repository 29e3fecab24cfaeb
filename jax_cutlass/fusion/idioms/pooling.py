"""Keeps in rows the arrays that are pooled into a product's operand, as in `x.mean(1) @ w`.

XLA follows a kernel's layout back through a reduction before it looks at anything else, and makes the reduced axes the
minor ones. That layout then spreads through all elementwise work, such as a model's whole residual stream, which is
transposed before and after every other kernel. A layout constraint on the pooled array stops it there.
"""

from typing import Any

import jax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.extend import core
from jax.interpreters import mlir

from jax_cutlass.epilogue.operations import REDUCTIONS
from jax_cutlass.fusion import stages
from jax_cutlass.fusion.idioms.steps import CONSTRAINT, is_fused, is_product
from jax_cutlass.ir.program import Program, Step, Value

_KEEP_ORDER = ("reshape", "slice", CONSTRAINT)

# It returns its operand, and exists only while a program is lowered.
_in_rows_p = core.Primitive("jax_cutlass_in_rows")


def pooled_operands(program: Program) -> set[Value]:
    """Returns the results of reductions over leading axes from which elementwise steps make a product's operand."""
    operands, pooled = set[Value](), set[Value]()
    for step in reversed(program.steps):
        if is_product(step):
            operands.update(step.inputs[:2])
        elif not is_fused(step) or operands.isdisjoint(step.outputs):
            continue
        elif step.name in REDUCTIONS and _keeps_later_axis(step):
            pooled.update(step.outputs)
        elif stages.is_elementwise(step):
            operands.update(x for x in step.inputs if x.aval.size == step.outputs[0].aval.size)
    return pooled


def constrained(program: Program, pooled: set[Value]) -> Program:
    """Returns the program with a constraint before each of those reductions that no region has taken."""
    steps, transposed = list[Step](), _transposed(program) if pooled else set[Value]()
    for step in program.steps:
        if step.name in REDUCTIONS and step.outputs[0] in pooled and step.inputs[0] not in transposed:
            steps.append(Step(_in_rows_p, {}, step.inputs, [Value(step.inputs[0].aval)], step.origin))
            step = step.reading(steps[-1].outputs)
        steps.append(step)
    return Program(program.inputs, steps, program.outputs)


def _transposed(program: Program) -> set[Value]:
    """Returns the values whose full-size sources are all transposed.

    XLA reduces such a value where its sources lie. To have it in rows, XLA would write a transposed copy.
    """
    found = set[Value]()
    for step in program.steps:
        if step.name == "transpose" and _reorders(step):
            found.update(step.outputs)
        elif not found.isdisjoint(step.inputs) and (step.name in _KEEP_ORDER or stages.is_elementwise(step)):
            is_moved = all(x in found or x.aval.size != step.outputs[0].aval.size for x in step.inputs)
            found.update(step.outputs if is_moved else ())
    return found


def _reorders(transpose: Step) -> bool:
    order = [axis for axis in transpose.params["permutation"] if transpose.inputs[0].aval.shape[axis] != 1]
    return order != sorted(order)


def _keeps_later_axis(reduction: Step) -> bool:
    """Returns whether the reduction removes an axis, and keeps a later one. Axes of extent 1 do not count."""
    shape, axes = reduction.inputs[0].aval.shape, reduction.params["axes"]
    reduced = [axis in axes for axis, extent in enumerate(shape) if extent != 1]
    return reduced != sorted(reduced)


def _lower(context: mlir.LoweringRuleContext, array: Any) -> Any:
    if context.module_context.lowering_parameters.for_export:  # JAX refuses to export a layout constraint.
        return [array]

    def in_rows(x: jax.Array) -> list[jax.Array]:
        return [with_layout_constraint(x, Layout(major_to_minor=tuple(range(x.ndim))))]

    return mlir.lower_fun(in_rows)(context, array)


_in_rows_p.def_abstract_eval(lambda aval: aval)
mlir.register_lowering(_in_rows_p, lambda _, array: [array])
mlir.register_lowering(_in_rows_p, _lower, platform="cuda")
