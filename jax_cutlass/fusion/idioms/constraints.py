"""Keeps sharding annotations from ending an epilogue, and keeps their effect.

They are lifted out of a program while its regions are formed. One on a value that then exists only inside a kernel
is put on the results that the kernel computes from that value, which are divided between the devices alike.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_cutlass.epilogue.operations import REDUCTIONS, STACK, UNSTACK
from jax_cutlass.fusion.idioms.steps import CONSTRAINT, emitted, is_fused, is_product, lineage
from jax_cutlass.ir import views
from jax_cutlass.ir.program import Program, Step, Value
from jax_cutlass.primitives.product import Product, padded, product_p
from jax_cutlass.primitives.region import region_p
from jax_cutlass.primitives.variant import DENSE

Lifted = Mapping[Value, Step]  # This gives the constraint that was on each value.
_STACKED = -1  # This stands for an axis that the constrained value lacked.


def without_idle_ones(program: Program) -> tuple[Program, list[Step]]:
    """Drops each `reshard` that moves nothing, and each constraint to one device.

    Returns one of those constraints for each device too, since they can decide where the program runs.
    """
    if not any(step.name in ("reshard", CONSTRAINT) for step in program.steps):
        return program, []
    dropped: dict[Any, Step] = {}

    def source(step: Step, _: list[Step]) -> Sequence[Value] | None:
        if step.name == "reshard" and is_fused(step) and step.inputs[0].aval == step.outputs[0].aval:
            return step.inputs
        if _is_plain(step) and step.params["sharding"].num_devices == 1 and _anchor(program, step) is not None:
            dropped[getattr(step.params["sharding"], "mesh", step.params["sharding"])] = step
            return step.inputs
        return None

    return program.substituted(source), list(dropped.values())


def without_auto_axes(program: Program) -> Program:
    """Gives each product that is alone in an `auto_axes` the Explicit types of the arrays around it.

    The `reshard` that ends the `auto_axes` becomes the product's `out_sharding`, which an epilogue can follow.
    """
    if not any(step.name == "reshard" for step in program.steps):
        return program
    makers, readers = program.makers(), program.readers()

    def explicit(step: Step) -> Step:
        product = makers.get(step.inputs[0]) if step.name == "reshard" and readers[step.inputs[0]] == 1 else None
        if not (product and is_product(product) and _is_plain_dot(product.params["spec"])):
            return step
        openings = [makers[x] for x in product.inputs if x in makers and makers[x].name == "reshard"]
        if len(openings) != 2 or not all(_encloses(each, product, step) for each in openings):
            return step
        assert product.origin and step.origin
        result = step.outputs[0].aval
        spec = replace(product.params["spec"], sharding=padded(result.sharding, result.ndim))
        origin = product.origin.replace(ctx=step.origin.ctx)
        return Step(product_p, {"spec": spec}, [each.inputs[0] for each in openings], step.outputs, origin)

    return replace(program, steps=list(map(explicit, program.steps))).pruned()


def _is_plain_dot(spec: Product) -> bool:
    """Returns whether XLA would compute the product with no transpose, which it cannot fold under Explicit axes."""
    first, second = (spec.rhs, spec.lhs) if spec.commuted else (spec.lhs, spec.rhs)
    free = [label for label in first + second if (label in first) != (label in second)]
    return spec.variant == DENSE and [*spec.out[len(spec.out) - len(free) :]] == free


def _encloses(opening: Step, product: Step, closing: Step) -> bool:
    """Returns whether one `reshard` takes an operand from a mesh's Explicit axes, and the other returns to them."""
    assert product.origin and opening.origin and closing.origin
    before, after = opening.inputs[0].aval.sharding, closing.outputs[0].aval.sharding
    is_switch = after.mesh.are_all_axes_explicit and opening.outputs[0].aval.sharding.mesh.are_all_axes_auto
    is_plain = not any(each.spec.unreduced or each.spec.reduced for each in (before, after))
    # The product is to run in the context of `closing`, so it must have set no option of its own, such as metadata.
    is_alike = opening.origin.ctx == product.origin.ctx and is_fused(opening) and is_fused(closing)
    return is_switch and is_plain and is_alike and (before.mesh.empty or before.mesh == after.mesh)


def anchored(program: Program, dropped: Sequence[Step]) -> Program:
    """Returns the program with one of its results held to the device of each constraint that was dropped."""
    steps, outputs = list(program.steps), list(program.outputs)
    for step in dropped:
        index = _anchor(program, step)
        assert index is not None
        outputs[index] = _constrained(outputs[index], step, (), steps)
    return Program(program.inputs, steps, outputs)


def lifted(program: Program) -> tuple[Program, Lifted]:
    """Takes out the constraints that follow a product. One for a second sharding moves data, and stays."""
    if not any(step.name == CONSTRAINT for step in program.steps):
        return program, {}
    products, readers = lineage(program), program.readers()
    shardings: dict[Step, Any] = {}  # The first constraint after each product gives this.
    liftable: set[Value] = set()
    for step in filter(_is_plain, program.steps):
        (value,), sharding = step.inputs, step.params["sharding"]
        if value in products and readers[value] == 1 and isinstance(sharding, NamedSharding):
            own = value.aval.shape, padded(sharding, value.aval.ndim)
            liftable.update(step.outputs if shardings.setdefault(products[value], own) == own else ())
    found: dict[Value, Step] = {}

    def source(step: Step, _: list[Step]) -> Sequence[Value] | None:
        if liftable.isdisjoint(step.outputs):
            return None
        found[step.inputs[0]] = step
        return step.inputs

    return program.substituted(source), found


def restored(program: Program, constraints: Lifted) -> Program:
    """Puts lifted constraints back, on their own values or on the results of the regions that hold those."""

    def constrained(step: Step, steps: list[Step]) -> Sequence[Value] | None:
        wanted = _carried(step.params["program"], constraints) if step.primitive is region_p else {}
        wanted |= {x: (constraints[x], tuple(range(x.aval.ndim))) for x in step.outputs if x in constraints}
        if wanted.keys().isdisjoint(step.outputs):
            return None
        steps.append(step)
        return [_constrained(x, *wanted[x], steps) if x in wanted else x for x in step.outputs]

    return program.substituted(constrained) if constraints else program


def _carried(region: Program, constraints: Lifted) -> dict[Value, tuple[Step, views.Axes]]:
    """Returns the constraint that reaches each value of an epilogue, with its axis for each of the value's."""
    own = region.downstream(step.outputs[0] for step in region.steps if step.primitive is product_p)
    found: dict[Value, tuple[Step, views.Axes]] = {}
    for step in region.steps:
        if reached := [x for x in step.inputs if x in found]:
            source = max(reached, key=lambda value: value.aval.size)
            constraint, axes = found[source]
            if views.is_view(step):
                axes = views.forward(step, axes) or ()
            elif views.is_reshape(step):
                axes = _reshaped(axes, source.aval.shape, step.outputs[0].aval.shape)
            elif step.name in (STACK, "stack"):
                axes = views.inserted(axes, step.params["axis"], _STACKED)
            elif step.name in (UNSTACK, "unstack", *REDUCTIONS):
                gone = step.params["axes"] if step.name in REDUCTIONS else [step.params["axis"]]
                axes = tuple(axis for index, axis in enumerate(axes) if index not in gone)
            if len(axes) == step.outputs[0].aval.ndim:  # A scalar that is broadcast has nothing to divide.
                found.update(dict.fromkeys(step.outputs, (constraint, axes)))
        for value in own.intersection(step.outputs).intersection(constraints):
            found[value] = constraints[value], views.label(value, range(value.aval.ndim))
    return found


def _reshaped(axes: views.Axes, before: Sequence[int], after: Sequence[int]) -> views.Axes:
    """Returns the axes after a reshape. Each is divided as the one that started at the same place, if one did."""
    starting = {math.prod(before[:index]): axis for index, axis in enumerate(axes) if before[index] > 1}
    return tuple(starting.get(math.prod(after[:index])) if extent > 1 else None for index, extent in enumerate(after))


def _constrained(value: Value, constraint: Step, axes: views.Axes, steps: list[Step]) -> Value:
    """Appends a constraint on the value, whose axes are divided as these axes of the given constraint are."""
    sharding = constraint.params["sharding"]
    if isinstance(sharding, NamedSharding):
        spec = padded(sharding, constraint.outputs[0].aval.ndim).spec
        sharding = sharding.update(
            spec=PartitionSpec(*(None if axis is None or axis == _STACKED else spec[axis] for axis in axes))
        )
    return emitted(lambda x: lax.with_sharding_constraint(x, sharding), [value], constraint, steps)[0]


def _is_plain(step: Step) -> bool:
    """Returns whether the step is a constraint in a fused function that asks for a sharding and nothing else."""
    if step.name != CONSTRAINT or not is_fused(step):
        return False
    aval, sharding = step.outputs[0].aval, step.params["sharding"]
    is_auto = not (aval.sharding.mesh.manual_axes or aval.sharding.mesh.explicit_axes)
    is_plain = step.params["layout"] is None and sharding.memory_kind in (None, "device")
    return is_auto and is_plain and step.inputs[0].aval.update(sharding=aval.sharding) == aval


def _anchor(program: Program, constraint: Step) -> int | None:
    """Returns the index of the first result that the constraint can be put on, which is an array of no other mesh."""
    mesh = constraint.outputs[0].aval.sharding.mesh
    for index, aval in enumerate(value.aval for value in program.outputs):
        is_array = isinstance(aval, jax.core.ShapedArray) and not aval.weak_type and aval.dtype != jax.dtypes.float0
        if is_array and (aval.sharding.mesh.empty or aval.sharding.mesh == mesh):
            return index
    return None
